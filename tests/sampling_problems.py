"""Test helpers: likelihoods whose posterior and evidence are known under a standard normal prior."""

import numpy as np
from scipy import stats
from scipy.special import logsumexp

from chirpsift.infer.sampling.importance_sampler import run_importance_sampler
from chirpsift.infer.sampling.proposals import FactorisedProposal, LatentPrior
from chirpsift.infer.sampling.student_t import StudentTMixture
from chirpsift.infer.sampling.target import LikelihoodOutput, Target
from chirpsift.infer.sampling.weighted_samples import NoAuxiliary, WeightedSamples


class GaussianModes:
    """A likelihood that is a sum of isotropic Gaussians, optionally estimated with log-normal noise."""

    def __init__(self, centres, widths, heights, noise=0.0):
        self.centres, self.widths, self.noise = np.array(centres, float), np.array(widths, float), noise
        self.log_heights, self.prior = np.log(heights), LatentPrior.from_dimensions(self.centres.shape[1])
        spread = np.sqrt(1 + self.widths**2)[:, None]
        log_masses = self.log_heights + stats.norm.logpdf(self.centres, 0, spread).sum(1)
        self.log_evidence = logsumexp(log_masses)
        self.masses = np.exp(log_masses - self.log_evidence)

    def __call__(self, points, rng, log_ratio=None):
        terms = stats.norm.logpdf(points.x[:, None], self.centres, self.widths[:, None]).sum(-1)
        noise = rng.normal(-(self.noise**2) / 2, self.noise, len(terms))
        return LikelihoodOutput(logsumexp(terms + self.log_heights, 1) + noise, NoAuxiliary())

    def compute_cdf(self, axis, x):
        shrink = 1 / (1 + self.widths**2)
        return stats.norm.cdf(x[:, None], self.centres[:, axis] * shrink, self.widths * shrink**0.5) @ self.masses

    def build_proposal(self, centre, width):
        d = self.prior.dimensions
        density = StudentTMixture(np.ones(1), np.broadcast_to(centre, (1, d)), width * np.eye(d)[None])
        return FactorisedProposal.from_independent_blocks(self.prior, np.ones(1), [density])


UNIMODAL = GaussianModes([[0.5] * 8], [0.05], [1])


BIMODAL = GaussianModes([[1] * 4, [-1] * 4], [0.15, 0.25], [0.3, 0.7])


def run_sampler(problem, proposal, seed, ess=1000):
    return run_importance_sampler(Target(problem.prior, problem), proposal, ess, np.random.default_rng(seed))


def assert_matches_posterior(problem, draws, log_evidence_error):
    assert abs(draws.log_evidence - problem.log_evidence) < 4 * log_evidence_error
    for axis, values in enumerate(draws.points.x.T):
        order = np.argsort(values)
        distance = np.abs(np.cumsum(draws.weight[order]) - problem.compute_cdf(axis, values[order])).max()
        assert distance < 2.2 / np.sqrt(draws.ess)


def compute_identity_features(points):
    return [points.x, points.x[:, :2]], np.zeros(len(points.x))


def build_draws(weight, rng):
    return WeightedSamples(LatentPrior.from_dimensions(1).sample(len(weight), rng), np.log(weight), NoAuxiliary())
