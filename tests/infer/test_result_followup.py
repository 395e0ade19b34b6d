"""Operations on a saved result: reconstruction, subtraction, and reading it in other tools and commands."""

from dataclasses import replace

import bilby
import h5py
import numpy as np
import pycbc.frame
import pycbc.types
import pytest
from events import build_blip_parameters, run_command, simulate_event
from gwpy.timeseries import TimeSeries

from chirpsift.infer.results import storage
from chirpsift.infer.results.result import Result
from chirpsift.simulator.data.conditioning import condition_strain
from chirpsift.simulator.data.strain import Strain
from chirpsift.simulator.detectors import DEFAULT_NETWORK
from chirpsift.simulator.injection.timeseries import add_glitch
from chirpsift.simulator.priors.source import SourcePrior

PRIOR = SourcePrior(chirp_mass=(20, 40), mass_ratio=(0.3, 1), distance=(100, 2000))

READERS = {
    "hdf5": lambda path, channel: TimeSeries.read(path),
    "hdf": lambda path, channel: pycbc.types.load_timeseries(path),
    "gwf": pycbc.frame.read_frame,
}


@pytest.fixture(scope="module")
def injection():
    injection = simulate_event(20, {"L1": build_blip_parameters(80, -0.15)})
    injection.strain["H1"] = add_glitch(
        injection.strain["H1"], build_blip_parameters(100, 0.8, 200), injection.gps, injection.psd["H1"]
    )
    return injection


@pytest.fixture(scope="module")
def result_directory(injection, model, tmp_path_factory):
    result_directory = tmp_path_factory.mktemp("result")
    model.infer(injection.strain, injection.gps, injection.psd, PRIOR, ess=300, seed=0, duration=4).save(
        result_directory
    )
    return result_directory


def test_reconstruct_exact_result(result_directory, injection):
    result = Result.read(result_directory)
    reconstructions = result.reconstruct(20)
    models = [
        (reconstruction.signal + reconstruction.glitch, reconstruction.data - reconstruction.subtracted)
        for reconstruction in reconstructions.values()
    ]
    log_likelihood = sum((data * model.conj()).real.sum(1) - model.norm(dim=1) ** 2 / 2 for model, data in models)
    np.testing.assert_allclose(log_likelihood, result.posterior["log_likelihood"][:20], atol=0.1)
    snr = np.sqrt(sum(reconstruction.signal.norm(dim=1).numpy() ** 2 for reconstruction in reconstructions.values()))
    np.testing.assert_allclose(snr, result.posterior["network_optimal_snr"][:20], atol=0.02)
    assert reconstructions["L1"].snr["glitch"][1] == pytest.approx(80, abs=3)

    series = reconstructions["L1"].over_time((-1, 1))
    assert (series["data"] - series["signal"][1] - series["glitch"][1]).std() == pytest.approx(1, abs=0.06)
    assert series["time"][np.abs(series["glitch"][1]).argmax()] == pytest.approx(-0.15, abs=0.005)
    before, after = (reconstructions["H1"].q_scan((0.3, 1), cleaned) for cleaned in (False, True))
    row, column = np.unravel_index(before["energy"].argmax(), before["energy"].shape)
    assert (before["frequency"][row], before["time"][column]) == pytest.approx((220, 0.8), rel=0.2)
    assert after["energy"].mean() == pytest.approx(1, abs=0.15)


def test_reconstruct_fast_result(model, injection):
    reconstruction = model.infer(injection.strain, injection.gps, injection.psd, fast=True, seed=0).reconstruct(20)[
        "H1"
    ]
    overlap = ((reconstruction.data - reconstruction.subtracted) * reconstruction.signal.conj()).real.sum(
        1
    ) / reconstruction.signal.norm(dim=1)
    assert overlap.median() > 0.75 * injection.truth["H1_snr"]


@pytest.mark.parametrize("file_format", READERS)
@pytest.mark.parametrize("options", [(), ("--draw", "--seed", 0)])
def test_subtract_in_each_format(file_format, options, result_directory, injection, tmp_path):
    assert run_command("subtract", result_directory, "--format", file_format, *options, "--out", tmp_path) == 0
    paths = {name: str(next(tmp_path.glob(f"{name}-subtracted*.{file_format}"))) for name in ("H1", "L1")}
    cleaned = {
        name: Strain.from_series(READERS[file_format](path, f"{name}:STRAIN-SUBTRACTED"), name)
        for name, path in paths.items()
    }
    actual, expected = (
        condition_strain(strain, injection.gps, injection.psd, 8).whiten(DEFAULT_NETWORK).data
        for strain in (cleaned, simulate_event(20).strain)
    )
    assert ((actual - expected).norm(dim=-1) < 6).all()  # five parameters, each with an error of one standard deviation
    assert run_command("subtract", result_directory, "--format", file_format, *options, "--out", tmp_path) == 2
    if file_format == "gwf":
        detector = bilby.gw.detector.get_empty_interferometer("L1")
        detector.set_strain_data_from_frame_file(paths["L1"], 4096, 4, injection.gps - 2, "L1:STRAIN-SUBTRACTED")
        np.testing.assert_array_equal(detector.time_domain_strain, cleaned["L1"].values[14 * 4096 : 18 * 4096])


def test_skymap_samples_table(result_directory):
    with h5py.File(result_directory / "skymap_samples.hdf5") as file:
        np.testing.assert_array_equal(
            file["posterior_samples"]["dist"], Result.read(result_directory).posterior["luminosity_distance"]
        )


@pytest.mark.parametrize("command", ["imr", "crosscheck"])
@pytest.mark.parametrize("line", ["a_1 = __import__('os').mkdir('{}')", "a_1 = Uniform(0, np.save('{}', 1))"])
def test_followup_command_with_untrusted_prior(command, line, result_directory, tmp_path, capsys):
    result, text = Result.read(result_directory), line.format(tmp_path / "side_effect")
    (tmp_path / "untrusted.prior").write_text(text)
    result.summary["settings"]["prior"] = str(tmp_path / "untrusted.prior")
    storage.write_result(replace(result, prior_text=text), tmp_path)
    assert run_command(command, tmp_path) == 2
    assert "more than a stored prior may hold" in capsys.readouterr().err
    assert not list(tmp_path.glob("side_effect*"))
