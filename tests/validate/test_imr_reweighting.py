import numpy as np
import pytest

from chirpsift.infer.config import AnalysisConfig
from chirpsift.infer.request import AnalysisRequest
from chirpsift.validate.imr import sample_prior_deviations
from chirpsift.validate.imr_reweighting import compute_flat_prior_weights, compute_gr_quantile, resample_indices


@pytest.mark.parametrize("centre", [(0.0, 0.15), (0.24, -0.24), (0.4, 0.0)])
def test_compute_gr_quantile_with_gaussian_prior(centre, rng):
    """Under a flat prior the posterior is the Gaussian likelihood, whose credible levels are chi-squared."""
    sigma, prior_sigma = 0.15, 0.3
    shrinkage = prior_sigma**2 / (prior_sigma**2 + sigma**2)
    deviations = rng.normal(shrinkage * np.array(centre), sigma * shrinkage**0.5, (5000, 2))
    weights, _ = compute_flat_prior_weights(deviations, rng.normal(0, prior_sigma, (500_000, 2)))
    expected = 1 - np.exp(-np.sum(np.square(centre)) / (2 * sigma**2))
    assert compute_gr_quantile(deviations, weights) == pytest.approx(expected, abs=0.025)
    reweighted = deviations[resample_indices(weights)]
    np.testing.assert_allclose(reweighted.mean(0), centre, atol=0.012)
    np.testing.assert_allclose(reweighted.std(0), sigma, rtol=0.05)


def test_compute_flat_prior_weights_with_induced_prior(model, rng):
    """Prior draws accepted in proportion to a likelihood are a posterior, and reweight to that likelihood."""
    request = AnalysisRequest.from_config(AnalysisConfig(gps=1e9, prior="gw150914"), ("H1",), model.metadata)
    prior = sample_prior_deviations(request, request)
    centre, sigma = np.array([0.3, -0.2]), np.array([0.15, 0.15])
    posterior = prior[rng.random(len(prior)) < np.exp(-0.5 * (((prior - centre) / sigma) ** 2).sum(1))]
    weights, _ = compute_flat_prior_weights(posterior, prior)
    assert (abs(posterior.mean(0) - centre) > 0.025).all()
    np.testing.assert_allclose(weights @ posterior, centre, atol=0.006)
    np.testing.assert_allclose(np.sqrt(weights @ (posterior - centre) ** 2), sigma, rtol=0.03)


def test_compute_flat_prior_weights_outside_prior_support(rng):
    prior, deviations = rng.normal(0, 0.1, (500_000, 2)), rng.normal(0, 0.01, (2500, 2))
    deviations[0] = 1.5
    weights, ess = compute_flat_prior_weights(deviations, prior)
    assert 0.02 < weights[0] < 0.03  # the floor gives it up to 1000 / 3500, which is then truncated
    assert 10 < ess < 25  # the effective sample size still shows it
    weights, ess = compute_flat_prior_weights(deviations + 1, prior)
    assert ess == pytest.approx(2500)
    assert compute_gr_quantile(deviations + 1, weights) == 1
