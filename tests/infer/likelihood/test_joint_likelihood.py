"""The relative-binning likelihood against full-resolution references."""

import numpy as np
import oracles
import pytest
from events import build_blip_parameters, covers_truth, simulate_event
from exact_runs import run_exact


@pytest.mark.parametrize(
    ("approximant", "snr", "glitches", "source"),
    [
        (
            "IMRPhenomPv2",
            50,
            {"L1": build_blip_parameters(500, 0.0), "H1": build_blip_parameters(20, -0.3, 400, 18)},
            {},
        ),
        ("IMRPhenomPv2", 20, {"H1": build_blip_parameters(500, -0.2, 14, 2)}, {"chirp_mass": 9.0}),
        ("IMRPhenomXPHM", 50, {"L1": build_blip_parameters(500, -0.06)}, {"chirp_mass": 45.0}),
    ],
)
def test_log_likelihood_against_bilby_antiglitch(approximant, snr, glitches, source, model):
    injection = simulate_event(snr, glitches, approximant=approximant, **source)
    result = run_exact(model, injection, approximant=approximant, ess=100)
    rows = result.posterior.drop_duplicates()[:25]
    np.testing.assert_allclose(rows["log_likelihood"], oracles.compute_log_likelihoods(result, rows), rtol=0, atol=0.1)
    assert result.summary["flags"] == []
    assert covers_truth(result, injection.truth)
    assert all(result.summary["glitch"][name]["bound"] == "lower" for name in glitches)


def test_log_likelihood_error_with_low_fmax(model):
    result = run_exact(model, simulate_event(30), prior="gw150914", glitch=False, fmax=260.0, ess=50)
    assert result.summary["log_likelihood_err"] < 0.05
