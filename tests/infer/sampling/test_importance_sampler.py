"""The adaptive importance sampler, on problems with known answers."""

import time

import numpy as np
import pytest
from sampler_bias import Problem, measure_problem
from sampling_problems import BIMODAL, UNIMODAL, GaussianModes, assert_matches_posterior, run_sampler
from scipy import stats

from chirpsift.infer.diagnostics.exact import check_sampler_output
from chirpsift.infer.exact.evidence import compute_glitch_evidence
from chirpsift.infer.sampling import importance_sampler
from chirpsift.infer.sampling.adaptive_proposal import AdaptiveProposal
from chirpsift.infer.sampling.importance_sampler import run_importance_sampler
from chirpsift.infer.sampling.proposals import LatentPrior, Points
from chirpsift.infer.sampling.target import LikelihoodOutput, Target
from chirpsift.infer.sampling.weighted_samples import NoAuxiliary

CASES = {
    "good proposal": (UNIMODAL, UNIMODAL.build_proposal(0.5, 0.06)),
    "noisy likelihood": (GaussianModes([[0.5] * 8], [0.05], [1], noise=0.7), UNIMODAL.build_proposal(0.5, 0.06)),
    "the prior as proposal": (UNIMODAL, UNIMODAL.prior),
    "narrow and misplaced proposal": (UNIMODAL, UNIMODAL.build_proposal(-1.0, 0.02)),
    "two modes from the prior": (BIMODAL, BIMODAL.prior),
    "two modes, and a proposal between them": (BIMODAL, BIMODAL.build_proposal(0.0, 0.05)),
}


@pytest.mark.parametrize("case", CASES)
def test_run_importance_sampler_posterior_and_evidence(case):
    output = run_sampler(*CASES[case], seed=0)
    assert output.draws.ess >= 1000
    assert_matches_posterior(CASES[case][0], output.draws, output.log_evidence_error)
    assert check_sampler_output(output, 1000) == []


@pytest.mark.parametrize(
    "case",
    [
        "noisy likelihood",
        "the prior as proposal",
        "narrow and misplaced proposal",
        "two modes from the prior",
        "two modes, and a proposal between them",
    ],
)
def test_run_importance_sampler_evidence_error_calibration(case):
    runs = [run_sampler(*CASES[case], seed=seed, ess=500) for seed in range(20)]
    z_scores = np.array([(r.draws.log_evidence - CASES[case][0].log_evidence) / r.log_evidence_error for r in runs])
    assert 0.001 < stats.chi2.sf((z_scores**2).sum(), 20) < 0.999
    assert abs(z_scores.mean()) < 3.3 / np.sqrt(20)


def test_run_importance_sampler_with_under_covered_mode():
    """The initial proposal draws the mode of mass 0.2 once in 2,000, and reaches the target ESS in 600 draws.

    Stopping there would lose the mode in over half of the runs.
    """
    problem = Problem(2, [(0.8, 0.7, 0.2), (0.2, -0.9, 0.05)], [(0.9995, 0.67, 0.2), (0.0005, -0.9, 0.06)])
    statistics = measure_problem(problem, 500, range(20))
    assert statistics["lost unflagged"] <= 0.15
    assert statistics["flagged"] == 0
    assert statistics["evidence"] == pytest.approx(1, abs=0.03)
    assert statistics["95% coverage"] >= 0.8


def test_run_importance_sampler_evidence_excludes_pilot(rng):
    """The likelihood doubles after the pilot, so any use of the pilot's weights would lower the evidence."""
    batch_sizes = []

    def evaluate_likelihood(points, rng, log_ratio):
        batch_sizes.append(len(points.x))
        return LikelihoodOutput(np.full(len(points.x), np.log(2) * (len(batch_sizes) > 1)), NoAuxiliary())

    prior = LatentPrior.from_dimensions(2)
    output = run_importance_sampler(Target(prior, evaluate_likelihood), prior, 1000, rng)
    assert len(output.draws) == batch_sizes[0] + batch_sizes[-1]
    assert output.draws.log_evidence == pytest.approx(np.log(2))


def test_run_importance_sampler_with_persistent_disagreement(rng, monkeypatch):
    """With refits disabled, every replicate finds the mode that the proposal omits."""
    monkeypatch.setattr(AdaptiveProposal, "refit_proposal", lambda self: None)
    monkeypatch.setattr(AdaptiveProposal, "needs_smc", lambda self: False)
    monkeypatch.setattr("chirpsift.infer.sampling.adaptive_proposal._PRIOR_FRACTION", 1e-12)
    problem, prior = Problem(2, [(0.7, 1.0, 0.05), (0.3, -1.0, 0.2)], [(1, 1.0, 0.05)]), LatentPrior.from_dimensions(2)
    output = run_importance_sampler(Target(prior, problem), problem.build_proposal(prior), 300, rng)
    assert output.missed_fraction == pytest.approx(0.3, abs=0.15)
    assert [flag.code for flag in check_sampler_output(output, 300)] == ["halves_disagree"]


def test_run_importance_sampler_at_draw_limit(rng, monkeypatch):
    monkeypatch.setattr(importance_sampler, "MAX_DRAW_COUNT", 5000)
    problem, prior = Problem(2, [(1.0, 0.0, 2.0)], []), LatentPrior.from_dimensions(2)
    output = run_importance_sampler(Target(prior, problem), prior, 10_000, rng)
    assert (output.stop_reason, len(output.draws)) == ("draw_limit", 5000)
    assert [flag.code for flag in check_sampler_output(output, 10_000)] == ["low_ess"]


def test_run_importance_sampler_after_deadline(rng):
    output = run_importance_sampler(
        Target(UNIMODAL.prior, UNIMODAL, deadline=time.monotonic()), UNIMODAL.prior, 1000, rng
    )
    assert output.stop_reason == "deadline"
    assert len(output.draws) == 1000
    assert [flag.code for flag in check_sampler_output(output, 1000)] == ["low_ess", "heavy_tail"]


def test_run_importance_sampler_with_unsampled_optional_block():
    """The initial proposal is poor in block 0, and the optional block's mode is too narrow to be drawn by chance."""
    required, optional = GaussianModes([[0.5] * 4], [0.03], [1]), GaussianModes([[1.0] * 4], [0.01], [300.0])
    prior = LatentPrior(
        np.full(2, 0.5), np.array([[True] * 4 + [False] * 4, [True] * 8]), (np.arange(4), np.arange(4, 8))
    )

    def evaluate_likelihood(points, rng, log_ratio):
        required_term = required(Points(points.state, points.x[:, :4]), rng).log_likelihood
        optional_term = optional(Points(points.state, points.x[:, 4:]), rng).log_likelihood
        return LikelihoodOutput(required_term + points.state * optional_term, NoAuxiliary())

    def propose_blocks(samples):
        return [optional.build_proposal(1.0, 0.012).factors[0][0][1]]

    target = Target(prior, evaluate_likelihood, propose_optional_blocks=propose_blocks)
    draws = run_importance_sampler(target, prior, 1000, np.random.default_rng(0)).draws
    odds = compute_glitch_evidence(draws, draws.points.state == 1, 0.5)
    assert abs(odds.log_bayes_factor - optional.log_evidence) < 4 * odds.log_bayes_factor_err
