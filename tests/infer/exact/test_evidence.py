import numpy as np
import pytest
import torch
from events import build_blip_parameters, get_flag_codes, simulate_event
from exact_runs import run_exact
from sampling_problems import GaussianModes
from scipy import stats
from scipy.special import i0e, logsumexp

from chirpsift.infer.exact.evidence import compute_glitch_evidence
from chirpsift.infer.sampling.importance_sampler import run_importance_sampler
from chirpsift.infer.sampling.proposals import LatentPrior, Points
from chirpsift.infer.sampling.target import LikelihoodOutput, Target
from chirpsift.infer.sampling.weighted_samples import NoAuxiliary
from chirpsift.simulator.glitches import AntiGlitch


def test_compute_glitch_only_evidence_against_monte_carlo(model, rng):
    injection = simulate_event(1, {"L1": build_blip_parameters(4, -0.1)}, detectors=("L1",))
    result = run_exact(model, injection, prior="gw151012", duration=4.0, fmax=300.0)
    observation = result.segment.whiten(result.segment.detectors)
    data, whitening_filter = observation.data[0, 0].cfloat(), observation.whitening_filter[0, 0].float()
    glitches, snr = AntiGlitch().sample((1500,), 1, rng), np.geomspace(5, 1000, 2001)[:400]
    snr = np.sqrt(snr[1:] * snr[:-1])
    unit = AntiGlitch().compute_whitened(
        glitches | {"snr": torch.ones(1500), "time": torch.zeros(1500)}, observation.grid.frequencies, whitening_filter
    )
    series = torch.fft.ifft(data * unit.conj(), 4000, norm="forward").abs().numpy()
    matches = np.linspace(0, series.max(), 500)[:, None] * snr
    by_match = (i0e(matches) * np.exp(matches - snr**2 / 2)).sum(1) / 2000
    terms = np.interp(series[:, np.r_[-500:200]], np.linspace(0, series.max(), 500), by_match)
    summary = result.summary
    assert summary["log_bayes_factor"] - summary["log_bayes_factor_signal"] == pytest.approx(
        np.log(0.5 + 0.5 * terms.mean()), abs=0.25
    )
    assert "no_signal" in get_flag_codes(result)


def test_evidence_with_optional_glitch(model):
    """The evidence at glitch_probability=0.5 is the mean of those at 0 and 1."""
    injection = simulate_event(14, {"L1": build_blip_parameters(5.5, -0.15)}, detectors=("L1",), seed=3)
    optional, without, required = (
        run_exact(model, injection, ess=1000, **config).summary
        for config in ({}, {"glitch": False}, {"glitch_probability": 1})
    )
    evidences = [without["log_bayes_factor"], required["log_bayes_factor"]]
    assert optional["log_bayes_factor"] == pytest.approx(logsumexp(evidences) - np.log(2), abs=0.15)
    odds = optional["glitch"]["L1"]
    assert odds["log_bayes_factor"] == pytest.approx(
        evidences[1] - evidences[0], abs=4 * odds["log_bayes_factor_err"] + 0.1
    )
    assert (without["glitch"]["L1"]["probability"], required["glitch"]["L1"]["probability"]) == (0, 1)
    assert without["log_bayes_factor_signal"] == without["log_bayes_factor"]


def test_compute_glitch_odds_with_known_bayes_factor():
    """An optional second block, whose Bayes factor is known."""
    optional = GaussianModes([[1.0, -1.0]], [0.1], [3.0])
    prior = LatentPrior(
        np.array([0.8, 0.2]), np.array([[True, False, False], [True] * 3]), (np.array([0]), np.array([1, 2]))
    )

    def evaluate_likelihood(points, rng, log_ratio):
        optional_term = optional(Points(points.state, points.x[:, 1:]), rng).log_likelihood
        return LikelihoodOutput(stats.norm.logpdf(points.x[:, 0], 0, 0.1) + points.state * optional_term, NoAuxiliary())

    draws = run_importance_sampler(Target(prior, evaluate_likelihood), prior, 4000, np.random.default_rng(0)).draws
    odds = compute_glitch_evidence(draws, draws.points.state == 1, 0.2)
    assert odds.bound is None
    assert abs(odds.log_bayes_factor - optional.log_evidence) < 4 * odds.log_bayes_factor_err
    assert compute_glitch_evidence(draws, np.ones(len(draws), bool), 0.2).bound == "lower"
    assert compute_glitch_evidence(draws, np.zeros(len(draws), bool), 0.2).bound == "upper"
