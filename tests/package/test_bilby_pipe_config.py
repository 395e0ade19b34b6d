"""infer --config FILE.ini"""

import pytest
from events import run_command, simulate_event

from chirpsift.cli.bilby_pipe_config import BilbyPipeConfig
from chirpsift.errors import InputError
from chirpsift.infer.event_files import EventFiles
from chirpsift.infer.results.result import Result
from chirpsift.simulator.injection.simulator import write_injections

CONFIG = """
label = test
accounting = none
request-cpus = 16
sampler-kwargs = {{'nlive': 1000}}
trigger-time = 1126259462
detectors = [H1, L1]
data-dict = {{H1: {directory}/0000-H1.hdf5, L1: {directory}/0000-L1.hdf5}}
psd-dict = {{H1: {directory}/0000-H1-psd.txt, L1: {directory}/0000-L1-psd.txt}}
duration = 4
minimum-frequency = {{H1: 20, L1: 30}}
maximum-frequency = 300
reference-frequency = 50
waveform-approximant = IMRPhenomXPHM
reference-frame = H1L1
time-reference = H1
deltaT = 0.3
prior-file = 4s
sampling-seed = 7
"""


def test_infer_with_bilby_pipe_config(tmp_path):
    write_injections([simulate_event(15)], tmp_path)
    (path := tmp_path / "event.ini").write_text(CONFIG.format(directory=tmp_path))
    typed = "--approximant IMRPhenomPv2 --fmin H1:25 --ess 30 --samples 100 --no-glitch --no-report --workers 1"
    assert run_command("infer", "--config", path, "--out", tmp_path / "result", *typed.split()) == 3
    result = Result.read(tmp_path / "result")
    assert [flag["code"] for flag in result.summary["flags"]] == ["prior_edge"]  # its spins end at 0.88
    settings = result.summary["settings"]
    expected = {"gps": 1126259462, "duration": 4, "reference_frequency": 50, "approximant": "IMRPhenomPv2", "seed": 7}
    assert {name: settings[name] for name in expected} == expected
    request = result.build_request()
    assert request.bands == {"H1": (25, 300), "L1": (30, 300)}
    assert request.get_bounds()["H1_time"] == pytest.approx((1126259461.85, 1126259462.15), abs=1e-4)
    assert {"log_prior", "final_mass", "final_spin", "H1_time"} <= set(result.posterior)


@pytest.mark.parametrize("line", ["injection = True", "post-trigger-duration = 4", "cosmology = WMAP9", "tide = 3"])
def test_bilby_pipe_config_with_unsupported_key(tmp_path, line):
    (path := tmp_path / "event.ini").write_text(f"{CONFIG.format(directory=tmp_path)}{line}\n")
    with pytest.raises(InputError, match=f"cannot honour {line}"):
        BilbyPipeConfig(path)


def test_bilby_pipe_config_with_published_files(data):
    config = BilbyPipeConfig(data / "bilby" / "bilby_gwtc1_GW170814.ini")
    assert config.get_defaults()["approximant"] == "IMRPhenomPv2"
    files = config.complete_files(EventFiles(name="GW170814", asd={"V1": data}))
    assert (files.gps, files.detectors, list(files.psd)) == (1186741861.5, ("H1", "L1", "V1"), ["H1", "L1"])
    options = config.complete_options({"calibration": {}}, files.detectors, None, None)
    assert (options["fmin"], options["fmax"], len(options["calibration"])) == (20, 1024, 3)
    assert "H1_time = Uniform" in config.build_prior(files.gps, files.detectors).text
    with pytest.raises(InputError, match="reweighting-configuration"):
        BilbyPipeConfig(data / "bilby" / "nessai_GW191109.ini")
