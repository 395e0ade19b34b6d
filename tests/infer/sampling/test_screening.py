import numpy as np
from sampling_problems import BIMODAL, GaussianModes, assert_matches_posterior, compute_identity_features, run_sampler
from scipy import stats

from chirpsift.infer.sampling.importance_sampler import run_importance_sampler
from chirpsift.infer.sampling.proposal_fitting import fit_proposal
from chirpsift.infer.sampling.proposals import LatentPrior
from chirpsift.infer.sampling.screening import build_screened_proposal
from chirpsift.infer.sampling.target import LikelihoodOutput, Target
from chirpsift.infer.sampling.weighted_samples import NoAuxiliary


def evaluate_curved_likelihood(points, rng=None, log_ratio=None):
    """The second coordinate is a function of the first, to within 0.05."""
    first, second = points.x[:, :2].T
    log_likelihood = stats.norm.logpdf(second, np.sin(2 * first), 0.05)
    return LikelihoodOutput(log_likelihood, NoAuxiliary())


def test_run_importance_sampler_with_screening():
    grid = np.linspace(-6, 6, 10001)
    density = stats.norm.pdf(grid) * stats.norm.pdf(np.sin(2 * grid), 0, np.hypot(1, 0.05))
    target = Target(
        LatentPrior.from_dimensions(6),
        evaluate_curved_likelihood,
        build_features=lambda samples: compute_identity_features,
        likelihood_cost=100,
    )
    output = run_importance_sampler(target, target.prior, 2000, np.random.default_rng(0))
    draws = output.draws
    assert draws.is_screened
    assert abs(draws.log_evidence - np.log(np.trapezoid(density, grid))) < 4 * output.log_evidence_error
    order = np.argsort(draws.points.x[:, 0])
    cdf = np.interp(draws.points.x[order, 0], grid, np.cumsum(density) / density.sum())
    assert np.abs(np.cumsum(draws.weight[order]) - cdf).max() < 2.2 / np.sqrt(draws.ess)


def test_build_screened_proposal_with_exact_surrogate(rng):
    target = Target(LatentPrior.from_dimensions(6), evaluate_curved_likelihood)
    initial_draws = target.draw_samples(target.prior, 3000, rng)
    unscreened = fit_proposal(target.prior, initial_draws.points, initial_draws.weight, rng)
    screened = build_screened_proposal(
        target.prior,
        lambda points: evaluate_curved_likelihood(points).log_likelihood,
        initial_draws.points,
        initial_draws.weight,
        [],
        25,
        rng,
    )
    assert target.draw_samples(screened, 2000, rng).ess > 2 * target.draw_samples(unscreened, 2000, rng).ess


def test_build_screened_proposal_with_inaccurate_surrogate(rng):
    """The surrogate's modes are too wide, displaced and wrongly weighted. The evidence and its error stay valid."""
    surrogate = GaussianModes([[1.05] * 4, [-0.95] * 4], [0.2, 0.3], [0.7, 0.3])
    initial_draws = run_sampler(BIMODAL, BIMODAL.prior, seed=0).draws
    proposal = build_screened_proposal(
        BIMODAL.prior,
        lambda points: surrogate(points, rng).log_likelihood,
        initial_draws.points,
        initial_draws.weight,
        [],
        10,
        rng,
    )
    runs = [Target(BIMODAL.prior, BIMODAL).draw_samples(proposal, 1000, rng) for _ in range(100)]
    z_scores = np.array([(r.log_evidence - BIMODAL.log_evidence) / r.log_evidence_error for r in runs])
    assert 0.001 < stats.chi2.sf((z_scores**2).sum(), 100) < 0.999
    pooled = sum(runs[1:], runs[0])
    assert_matches_posterior(BIMODAL, pooled, pooled.log_evidence_error)
