"""The contract of every `Proposal`: `log_prob` is the density that `sample` draws from.

For a proposal q, a reference density r and any f, the integral of f q r / (q + r) can be estimated from the draws of
either. These bridge-sampling weights are bounded, so the comparison is also stable for high-dimensional proposals.
"""

import numpy as np
import pytest
from events import simulate_event
from scipy import stats
from scipy.special import expit

from chirpsift.infer.config import AnalysisConfig
from chirpsift.infer.exact.initialisation import build_initial_state
from chirpsift.infer.exact.network_proposal import NetworkProposal
from chirpsift.infer.request import AnalysisRequest
from chirpsift.infer.sampling.proposal_fitting import build_neighbour_state_proposal, fit_proposal, widen_proposal
from chirpsift.infer.sampling.proposals import FactorisedProposal, LatentPrior, Mixture, Points
from chirpsift.infer.sampling.screening import ScreenedProposal
from chirpsift.infer.sampling.student_t import StudentTMixture
from chirpsift.infer.sampling.tempering import temper_proposal
from chirpsift.simulator.data.conditioning import condition_strain

DRAW_COUNT = 10_000
MAX_Z_SCORE = 4.5
PRIOR = LatentPrior(
    np.array([0.7, 0.3]), np.array([[True, True, False, False], [True] * 4]), (np.arange(2), np.arange(2, 4))
)
BLOCK_DENSITY = StudentTMixture(
    np.array([0.6, 0.4]), np.array([[0.5, -0.5], [-0.3, 0.2]]), np.array([[[0.5, 0], [0.3, 0.4]], [[0.3, 0], [0, 0.6]]])
)
FACTORISED = FactorisedProposal.from_independent_blocks(PRIOR, np.array([0.4, 0.6]), [BLOCK_DENSITY] * 2)


def fit_weighted_points(rng):
    return fit_proposal(PRIOR, FACTORISED.sample(1000, rng), rng.exponential(size=1000), rng)


BUILDERS = {
    "prior": lambda rng: PRIOR,
    "factorised": lambda rng: FACTORISED,
    "mixture": lambda rng: Mixture([FACTORISED, PRIOR], [0.8, 0.2]),
    "fitted": fit_weighted_points,
    "widened": lambda rng: widen_proposal(fit_weighted_points(rng)),
    "neighbour state": lambda rng: build_neighbour_state_proposal(PRIOR, fit_weighted_points(rng), [BLOCK_DENSITY]),
    "tempered": lambda rng: temper_proposal(PRIOR, FACTORISED, rng),
    "screened": lambda rng: ScreenedProposal(PRIOR, lambda points: -(points.x[:, 0] ** 2), FACTORISED, 3, 0.5),
}


class GaussianReference:
    """In each state, SciPy's Gaussian with the mean and the covariance of `points`."""

    def __init__(self, prior, points):
        self.active = prior.active
        counts = np.bincount(points.state, minlength=len(prior.probability))
        counts[counts < 10 * prior.dimensions] = 0
        self.probability, self.gaussians = counts / counts.sum(), {}
        for state in np.flatnonzero(counts):
            x = points.x[np.ix_(points.state == state, self.active[state])]
            self.gaussians[state] = stats.multivariate_normal(x.mean(0), np.cov(x.T))

    def sample(self, count, rng):
        states = rng.choice(len(self.probability), count, p=self.probability)
        x = np.zeros((count, self.active.shape[1]))
        for state, gaussian in self.gaussians.items():
            x[np.ix_(states == state, self.active[state])] = gaussian.rvs((states == state).sum(), rng)
        return Points(states, x)

    def log_prob(self, points):
        log_prob = np.full(len(points.state), -np.inf)
        for state, gaussian in self.gaussians.items():
            x = points.x[np.ix_(points.state == state, self.active[state])]
            log_prob[points.state == state] = np.log(self.probability[state]) + gaussian.logpdf(x)
        return log_prob


def estimate_moments(prior, points, log_density_ratio):
    """The integrals for f = 1, each state's indicator, and each active x and x^2; and bounds on their variances."""
    x = points.x * prior.active[points.state]
    functions = np.column_stack([np.ones(len(x)), np.eye(len(prior.probability))[points.state], x, x**2])
    terms = functions * expit(log_density_ratio)[:, None] / DRAW_COUNT
    return terms.sum(0), (terms**2).sum(0)


def assert_density_matches_draws(prior, proposal, rng):
    reference = GaussianReference(prior, proposal.sample(2000, rng))
    points, reference_points = proposal.sample(DRAW_COUNT, rng), reference.sample(DRAW_COUNT, rng)
    log_ratio = reference.log_prob(points) - proposal.log_prob(points)
    reference_log_ratio = proposal.log_prob(reference_points) - reference.log_prob(reference_points)

    def compute_max_z_score(log_prob_error):
        actual, variance = estimate_moments(prior, points, log_ratio - log_prob_error)
        expected, expected_variance = estimate_moments(prior, reference_points, reference_log_ratio + log_prob_error)
        return np.max(abs(actual - expected) / np.sqrt(variance + expected_variance + 1e-300))

    assert compute_max_z_score(0) < MAX_Z_SCORE
    # The test has the power to detect a wrong normalisation.
    assert min(compute_max_z_score(-0.3), compute_max_z_score(0.3)) > MAX_Z_SCORE


@pytest.mark.parametrize("name", BUILDERS)
def test_proposal_log_prob_against_sample(name, rng):
    assert_density_matches_draws(PRIOR, BUILDERS[name](rng), rng)


def test_network_proposal_log_prob_against_sample(model, rng):
    """Both detectors have an optional glitch. A loud one would make the Gaussian reference too poor for any power."""
    injection = simulate_event(12)
    segment = condition_strain(injection.strain, injection.gps, injection.psd, 4.0)
    config = AnalysisConfig(gps=segment.gps, prior="bbh")
    request = AnalysisRequest.from_config(config, segment.detectors, model.metadata)
    state = build_initial_state(model.checkpoint, segment, model.fit_references([segment], request)[0], request, rng)
    assert isinstance(state.proposal, NetworkProposal)
    assert_density_matches_draws(state.problem.parameterisation.latent_prior, state.proposal, rng)
