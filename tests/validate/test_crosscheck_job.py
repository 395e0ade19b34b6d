"""`chirpsift crosscheck` with short runs of bilby's samplers."""

import json

import numpy as np
import pytest
from events import build_blip_parameters, run_command, simulate_event

from chirpsift.infer.results.result import Result

# All but four parameters are fixed, so that dynesty finishes in seconds.
NARROW_PRIOR = """
chirp_mass = Uniform(26, 30)
mass_ratio = 0.6
chi_1 = 0.27
chi_2 = -0.12
theta_jn = 0.7
psi = 2.1
ra = 1.2
dec = -0.9
luminosity_distance = {luminosity_distance}
geocent_time = Uniform({geocent_time} - 0.003, {geocent_time} + 0.003)
L1_A = Uniform(5, 25)
L1_f = 90
L1_gamma = 4
L1_phi = Uniform(0.8, 1.2)
L1_tc = {L1_glitch_time}
"""


@pytest.fixture(scope="module")
def result_directory(model, tmp_path_factory):
    result_directory, injection = (
        tmp_path_factory.mktemp("narrow"),
        simulate_event(10, {"L1": build_blip_parameters(15, 0.0)}, detectors=("L1",)),
    )
    (result_directory / "narrow.prior").write_text(NARROW_PRIOR.format(**injection.truth))
    options = {"duration": 4, "fmax": 250, "ess": 100, "seed": 0}
    model.infer(injection.strain, injection.gps, injection.psd, result_directory / "narrow.prior", **options).save(
        result_directory
    )
    (result_directory / "narrow.prior").unlink()
    return result_directory


def test_crosscheck_with_dynesty_and_stored_result(result_directory, tmp_path):
    options = [f"--sampler-option={setting}" for setting in ("nlive=60", "naccept=4", "print_progress=false")]
    status = run_command("crosscheck", result_directory, *options, "--workers", 2, "--out", tmp_path)
    summary = json.loads((tmp_path / "crosscheck.json").read_text())
    assert status == (0 if summary["agrees"] else 3)
    expected_parameters = {"chirp_mass", "geocent_time", "phase", "L1_glitch_snr", "L1_glitch_phase"}
    assert set(summary["exact"]["parameters"]) == expected_parameters
    assert abs(summary["evidence"]["in_errors"]) < 3
    assert summary["exact"]["largest_excess"] < 0.02  # a few hundred samples
    assert summary["exact"]["c2st"] < 0.62

    options = ["--against", tmp_path / "classical.json", "--no-glitch"]
    assert run_command("crosscheck", result_directory, *options, "--out", tmp_path / "other") == 3
    assert json.loads((tmp_path / "other" / "crosscheck.json").read_text())["evidence"]["in_errors"] < -10


def test_crosscheck_with_parallel_tempering(result_directory, tmp_path):
    """bilby_mcmc tests convergence every `printdt` s. `fixed_tau` avoids estimating the autocorrelation time."""
    settings = ["ntemps=2", "nsamples=50", "printdt=3", "L1steps=5", "proposal_cycle=default_noNFnoGMnoKD"]
    settings += ["fixed_tau=4", "adapt=false"]
    options = [f"--sampler-option={setting}" for setting in settings]
    status = run_command(
        "crosscheck", result_directory, "--sampler", "bilby_mcmc", *options, "--workers", 1, "--out", tmp_path
    )
    assert status == (0 if json.loads((tmp_path / "crosscheck.json").read_text())["agrees"] else 3)
    samples = json.loads((tmp_path / "classical.json").read_text())["posterior"]["content"]
    expected = Result.read(result_directory).posterior["L1_glitch_snr"].median()
    assert np.median(samples["L1_glitch_snr"]) == pytest.approx(expected, abs=2)
