"""Bayes factors other than the sampler's own: for a glitch in a detector, and for glitches without a signal."""

import math
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy.special import logsumexp

from chirpsift.infer.exact.glitch_search import find_glitch_peaks
from chirpsift.infer.likelihood.glitch_component import GlitchComponent
from chirpsift.infer.likelihood.glitch_terms import GlitchTerms
from chirpsift.infer.likelihood.joint import JointLikelihood
from chirpsift.infer.results.inference_output import GlitchEvidence
from chirpsift.infer.sampling.importance_sampler import run_importance_sampler
from chirpsift.infer.sampling.proposals import FactorisedProposal, LatentPrior, Points
from chirpsift.infer.sampling.target import LikelihoodOutput, Target
from chirpsift.infer.sampling.weighted_samples import NoAuxiliary, WeightedSamples
from chirpsift.infer.sampling.weights import compute_ess
from chirpsift.simulator.priors.joint import GlitchPrior
from chirpsift.types import Array

_MIN_HYPOTHESIS_ESS = 5  # under each hypothesis. Below it the Bayes factor is reported as a bound
_PILOT_SIZE = 1000
_TARGET_ERROR = 0.1  # of one glitch component's log evidence without a signal


def compute_glitch_evidence(
    draws: WeightedSamples, is_present: NDArray[np.bool_], prior_probability: float
) -> GlitchEvidence:
    """One glitch's posterior probability and Bayes factor, from the weights of the draws with and without it."""
    probability = float(np.clip(draws.weight[is_present].sum(), 0, 1))
    if prior_probability in (0, 1):
        return GlitchEvidence(prior_probability)
    log_weights = [draws.log_weight[is_present], draws.log_weight[~is_present]]
    sizes = [compute_ess(np.exp(w - w.max())) if np.isfinite(w).any() else 0.0 for w in log_weights]
    log_prior_odds = math.log(prior_probability / (1 - prior_probability))
    if min(sizes) >= _MIN_HYPOTHESIS_ESS:
        log_odds = float(logsumexp(log_weights[0]) - logsumexp(log_weights[1]))
        return GlitchEvidence(probability, log_odds - log_prior_odds, math.sqrt(sum(1 / ess for ess in sizes)))
    # The rule of three: a hypothesis with no effective sample has a probability under 3 / ESS, at 95% confidence.
    upper_limit = min(3 * min(probability, 1 - probability) + 3 / draws.ess, 0.999)
    log_odds = math.log((1 - upper_limit) / upper_limit)
    if probability > 0.5:
        return GlitchEvidence(probability, log_odds - log_prior_odds, bound="lower")
    return GlitchEvidence(probability, -log_odds - log_prior_odds, bound="upper")


def compute_glitch_only_evidence(
    likelihood: JointLikelihood, rng: np.random.Generator, deadline: float
) -> tuple[float, float]:
    """The log Bayes factor against noise of the glitch model without a signal, and its standard error.

    Noise includes any marginalised glitches. Those were fitted beside the signal, so one more may take its place.
    """
    problem, total, variance = likelihood.problem, 0.0, 0.0
    glitches = {c.prior.detector: c.prior for c in problem.parameterisation.glitch_components}
    sampled_terms = dict(zip(problem.glitch_detector_indices, likelihood.glitch_terms, strict=True))
    time_step = likelihood.extrinsic.tables.time_step
    for glitch in problem.marginalised_glitches:
        if glitch.fills_window:
            glitches[glitch.detector] = GlitchPrior.build_default(glitch.detector, 0.5)
            total += math.log(2)  # the signal hypothesis has no such glitch, and no factor for its absence
    for detector, glitch_prior in glitches.items():
        row = problem.detectors.index(detector)
        data, whitening_filter = problem.data[row], problem.whitening_filter[row]
        # Without a signal, the best glitch fit may be the merger itself.
        fits = find_glitch_peaks(problem.grid, data, whitening_filter, glitch_prior)
        component = GlitchComponent.from_fits(glitch_prior, f"{detector}_glitch", fits)
        terms = sampled_terms.get(row) or GlitchTerms(component, likelihood.binning, data, whitening_filter, time_step)
        prior = LatentPrior.from_dimensions(component.size)
        approximation = component.build_laplace_approximation(problem.grid.frequencies, whitening_filter)
        proposal = FactorisedProposal.from_independent_blocks(prior, prior.probability, [approximation])
        target = Target(prior, partial(_evaluate_glitch_only, component, terms), deadline)
        pilot = target.draw_samples(proposal, _PILOT_SIZE, rng)
        probability = _marginalise_presence(pilot, component.prior.probability)[1]
        # An improbable glitch contributes little to the error, and needs few draws.
        if probability * pilot.log_evidence_error < _TARGET_ERROR:
            draws = target.draw_samples(proposal, _PILOT_SIZE, rng)
            error = draws.log_evidence_error
        else:
            output = run_importance_sampler(target, proposal, max(probability / _TARGET_ERROR, 4) ** 2, rng)
            draws, error = output.draws, output.log_evidence_error
        log_evidence, probability = _marginalise_presence(draws, component.prior.probability)
        total, variance = total + log_evidence, variance + (probability * error) ** 2
    return total, math.sqrt(variance)


def _marginalise_presence(draws: WeightedSamples, prior_probability: float) -> tuple[float, float]:
    """The log evidence summed over a glitch's presence and absence, and the posterior probability of its presence."""
    log_present = math.log(prior_probability) + draws.log_evidence
    log_absent = math.log(1 - prior_probability) if prior_probability < 1 else -np.inf
    log_evidence = float(np.logaddexp(log_present, log_absent))
    return log_evidence, math.exp(log_present - log_evidence)


def _evaluate_glitch_only(
    component: GlitchComponent, terms: GlitchTerms, points: Points, rng: np.random.Generator, log_ratio: Array | None
) -> LikelihoodOutput[NoAuxiliary]:
    return LikelihoodOutput(terms.compute_glitch_only_log_likelihood(component.decode(points.x)).numpy(), NoAuxiliary())
