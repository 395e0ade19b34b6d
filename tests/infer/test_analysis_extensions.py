"""Exact analyses with calibration errors, and with another glitch model."""

import numpy as np
import oracles
import pytest
from events import SOURCE, covers_truth, simulate_event, write_envelope

from chirpsift import InputError
from chirpsift.infer.results.result import Result
from chirpsift.simulator.glitches import get_glitch_model
from chirpsift.simulator.injection.simulator import Simulator
from chirpsift.simulator.numerics import to_parameter_batch
from chirpsift.simulator.priors.source import SourcePrior, get_named_prior

PRIOR = SourcePrior(chirp_mass=(20, 40), mass_ratio=(0.3, 1), distance=(100, 2000))


def test_infer_with_calibration_envelope(model, tmp_path):
    injection, calibration = simulate_event(14), {"L1": write_envelope(tmp_path / "envelope.txt", 0.15, 0.11)}
    options = {"glitch": False, "ess": 300, "seed": 0, "duration": 4, "calibration": calibration}
    result = model.infer(injection.strain, injection.gps, injection.psd, PRIOR, **options)
    rows = result.posterior.drop_duplicates()[:10]
    np.testing.assert_allclose(rows["log_likelihood"], oracles.compute_log_likelihoods(result, rows), rtol=0, atol=0.1)
    unmeasured = result.posterior["recalib_L1_amplitude_9"]
    assert (unmeasured.mean(), unmeasured.std()) == pytest.approx((1 / 1.02 - 1, 0.147), abs=0.03)
    result.save(tmp_path / "out")
    assert Result.read(tmp_path / "out").envelopes == {"L1": (tmp_path / "envelope.txt").read_text()}
    with pytest.raises(InputError, match="knows no calibration"):
        model.infer(injection.strain, injection.gps, fast=True, calibration=calibration)


def test_infer_with_sine_gaussian_glitch(model, rng, tmp_path):
    glitch = {"snr": 40.0, "frequency": 120.0, "quality": 9.0, "phase": 0.0, "time": -0.05}
    simulator = Simulator(get_named_prior("bbh"), ("L1",), glitch_model=get_glitch_model("sine-gaussian"))
    injection, clean = (
        simulator.inject(to_parameter_batch(SOURCE), glitches, np.random.default_rng(0))
        for glitches in ({"L1": to_parameter_batch(glitch)}, {})
    )
    added, time = injection.strain["L1"].values - clean.strain["L1"].values, np.arange(32 * 4096) / 4096 - 15.95
    expected = np.cos(2 * np.pi * 120 * time) * np.exp(-((2 * np.pi * 120 * time / 9) ** 2))
    assert np.corrcoef(added, expected)[0, 1] > 0.9999

    result = model.infer(
        injection.strain, injection.gps, injection.psd, PRIOR, ess=200, seed=0, glitch_model="sine-gaussian"
    )
    assert {flag["code"] for flag in result.summary["flags"]} <= {"prior_edge"}
    glitch_parameters = [f"L1_glitch_{name}" for name in ("snr", "frequency", "quality", "time")]
    assert covers_truth(result, injection.truth, ["chirp_mass", *glitch_parameters])
    result.save(tmp_path)
    assert "Quality: " in (tmp_path / "report.html").read_text()
