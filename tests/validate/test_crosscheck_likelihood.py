"""The joint likelihood on bilby's code, against independent implementations."""

import bilby
import numpy as np
import oracles
import pandas as pd
import pytest
from events import build_blip_parameters, simulate_event
from scipy import stats

from chirpsift.validate.crosscheck.likelihood import build_likelihood
from chirpsift.validate.crosscheck.priors import SampledGlitch, build_bilby_priors


@pytest.mark.parametrize("approximant", ["IMRPhenomPv2", "IMRPhenomXPHM"])
def test_build_likelihood_against_bilby_antiglitch(approximant, model):
    injection = simulate_event(
        15, {"H1": build_blip_parameters(300, -0.1), "L1": build_blip_parameters(20, 0.0, 40, 1)}
    )
    result = model.infer(injection.strain, injection.gps, injection.psd, "gw150914", fast=True, seed=0)
    result.summary["settings"]["approximant"] = approximant
    request, rows = result.build_request(fast=False), result.posterior[:10].assign(phase=1.0)
    likelihood = build_likelihood(
        result, request, [SampledGlitch(f"{prior.detector}_glitch", prior) for prior in request.joint_prior.glitches]
    )
    names = [*oracles.SOURCE_NAMES.split(), *rows.filter(like="_glitch_")]
    relative = rows[names].assign(**{name: rows[name] - injection.gps for name in rows.filter(like="glitch_time")})
    log_likelihoods = [likelihood.log_likelihood_ratio(row) for row in relative.to_dict("records")]
    np.testing.assert_allclose(log_likelihoods, oracles.compute_log_likelihoods(result, rows), rtol=0, atol=0.02)


def test_build_likelihood_with_detector_frame_sky(model):
    injection = simulate_event(15)
    result = model.infer(injection.strain, injection.gps, injection.psd, "gw150914", fast=True, glitch=False, seed=0)
    request = result.build_request(fast=False)
    priors = build_bilby_priors(request, [])
    likelihood, sky_likelihood = build_likelihood(result, request, [], priors), build_likelihood(result, request, [])
    bilby.core.utils.random.seed(0)
    rows = pd.DataFrame(priors.sample(2000)).to_dict("records")
    sky = pd.DataFrame(map(likelihood.get_sky_frame_parameters, rows))
    assert "zenith" in priors
    assert stats.kstest(sky["geocent_time"] - injection.gps, "uniform", (-0.1, 0.2)).pvalue > 1e-3
    assert (sky["geocent_time"] - injection.gps).abs().max() < 0.10001
    assert stats.kstest(np.sin(sky["dec"]), "uniform", (-1, 2)).pvalue > 1e-3
    likelihood.phase_marginalization = False
    log_likelihood = likelihood.log_likelihood_ratio(rows[0])
    assert log_likelihood == pytest.approx(
        sky_likelihood.log_likelihood_ratio(rows[0] | sky.iloc[0].to_dict()), abs=1e-6
    )
