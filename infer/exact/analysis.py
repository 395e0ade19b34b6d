"""One exact analysis, from the reference fit to weighted samples, evidences and checks."""

import math
import time
from dataclasses import dataclass
from functools import partial

import numpy as np

from chirpsift.errors import InputError
from chirpsift.infer.compression.segment_fit import SegmentFit
from chirpsift.infer.config import AnalysisConfig
from chirpsift.infer.diagnostics.exact import (
    LOG_LIKELIHOOD_TOLERANCE,
    UNFINISHED_SEARCH,
    FullResolutionCheck,
    check_sampler_output,
    check_signal,
    check_waveform_failures,
)
from chirpsift.infer.exact.coverage import needs_prior_search
from chirpsift.infer.exact.evidence import compute_glitch_evidence, compute_glitch_only_evidence
from chirpsift.infer.exact.glitch_search import build_residual_glitch_proposals
from chirpsift.infer.exact.glitch_selection import GlitchSelection, has_loud_tile, reselect_glitches, select_glitches
from chirpsift.infer.exact.initialisation import InitialState, build_initial_state
from chirpsift.infer.exact.likelihood_setup import BINNING_TOLERANCE, build_likelihood
from chirpsift.infer.exact.posterior_table import build_weighted_table
from chirpsift.infer.exact.prior_search import run_prior_smc
from chirpsift.infer.exact.signal_separation import Template
from chirpsift.infer.exact.surrogate_features import build_feature_function
from chirpsift.infer.likelihood.evaluator import BatchCounts, open_evaluator
from chirpsift.infer.likelihood.extrinsic_samples import ExtrinsicSamples, JointSamples
from chirpsift.infer.likelihood.integration_size import estimate_relative_cost
from chirpsift.infer.likelihood.joint import JointLikelihood
from chirpsift.infer.network.checkpoint import Checkpoint
from chirpsift.infer.request import AnalysisRequest
from chirpsift.infer.results.inference_output import ExactStatistics, GlitchEvidence, InferenceOutput
from chirpsift.infer.sampling.deadline import allocate_time, is_past
from chirpsift.infer.sampling.importance_sampler import SamplerOutput, run_importance_sampler
from chirpsift.infer.sampling.pareto import estimate_pareto_k
from chirpsift.infer.sampling.target import Target
from chirpsift.progress import Progress
from chirpsift.simulator.data.conditioning import Segment
from chirpsift.simulator.glitches import get_glitch_model

_CHECK_TIME_FRACTION, _MAX_CHECK_TIME = 0.1, 10.0  # of max_time, and in s: reserved for the steps after sampling
_SEARCH_TIME_FRACTION = 0.7  # of the remaining time, at most
_GLITCH_TIME_FRACTION = 0.3  # likewise


@dataclass(frozen=True)
class _SamplingPass:
    """One run of the sampler, on one set of relative-binning nodes."""

    likelihood: JointLikelihood
    output: SamplerOutput[ExtrinsicSamples]
    batches: list[BatchCounts]
    full_resolution: FullResolutionCheck


def run_exact_inference(
    checkpoint: Checkpoint, segment: Segment, fit: SegmentFit, request: AnalysisRequest, progress: Progress
) -> InferenceOutput:
    """Sample, and repeat with more glitch components if the best signal's residual calls for them."""
    rng, deadline = np.random.default_rng(request.config.seed), time.monotonic() + request.config.max_time
    progress("Fitting glitches", 0)
    glitches = select_glitches(segment, fit, request, allocate_time(deadline, _GLITCH_TIME_FRACTION))
    sample_posterior, start_time = partial(_sample_posterior, checkpoint, segment, fit, request), time.monotonic()
    output, best_signal, residual = sample_posterior(glitches, rng, deadline, progress)
    if not request.config.glitch or deadline - time.monotonic() < 2 * (time.monotonic() - start_time):
        return output
    if any(flag.code == "residual" for flag in output.flags) or has_loud_tile(residual, best_signal, segment.grid):
        progress("Fitting glitches", 0)
        is_ambiguous = any(glitch.fills_window for glitch in glitches.marginalised)
        search_deadline = allocate_time(deadline, _GLITCH_TIME_FRACTION)
        refitted = reselect_glitches(segment, fit, request, search_deadline, best_signal, is_ambiguous)
        if refitted.marginalised:
            return sample_posterior(refitted, rng, deadline, progress)[0]
    return output


def _sample_posterior(
    checkpoint: Checkpoint,
    segment: Segment,
    fit: SegmentFit,
    request: AnalysisRequest,
    glitches: GlitchSelection,
    rng: np.random.Generator,
    deadline: float,
    progress: Progress,
) -> tuple[InferenceOutput, Template, np.ndarray]:
    """The posterior for one selection of glitch components, its best signal, and that fit's residual."""
    config = request.config
    sampling_deadline = deadline - min(_CHECK_TIME_FRACTION * config.max_time, _MAX_CHECK_TIME)
    progress("Preparing the likelihood", 0)
    state = build_initial_state(checkpoint, segment, fit, request, rng, sampling_deadline, glitches)
    search_batches: list[BatchCounts] = []
    if needs_prior_search(checkpoint, state.fit, request, math.isfinite(state.problem.merger_time_bounds[0])):
        search_deadline = allocate_time(sampling_deadline, _SEARCH_TIME_FRACTION)
        particles, search_batches = run_prior_smc(
            state.problem, state.proposal, state.snr, config.workers, rng, search_deadline, progress
        )
        state = state.include_particles(particles, rng) if particles else state
    passes = _sample_until_accurate(state, config, rng, sampling_deadline, deadline, progress)
    batches = search_batches + [batch for sampling_pass in passes for batch in sampling_pass.batches]
    likelihood, output, draws = passes[-1].likelihood, passes[-1].output, passes[-1].output.draws

    progress("Checking", 1)
    log_null_evidence, null_error = compute_glitch_only_evidence(likelihood, rng, allocate_time(deadline, 1))
    log_bayes_factor_signal = draws.log_evidence - log_null_evidence
    weighted = build_weighted_table(likelihood, draws, get_glitch_model(config.glitch_model), rng)
    rows = draws.resample(config.samples, rng)
    posterior = weighted.drop(columns="log_weight").loc[rows].reset_index(drop=True)
    flags = check_sampler_output(output, config.ess) + check_waveform_failures(batches)
    if search_batches and not particles and all(flag.code != "low_ess" for flag in flags):
        flags.append(UNFINISHED_SEARCH)
    flags += passes[-1].full_resolution.get_flags(segment.noise_free_detectors)
    flags += check_signal(log_bayes_factor_signal, passes[-1].full_resolution.absorbed_fraction)

    initial_draws = passes[0].output.initial_draws
    steps = [step for sampling_pass in passes for step in sampling_pass.output.steps]
    statistics = ExactStatistics(
        ess=draws.ess,
        draws=len(draws),
        pareto_k=estimate_pareto_k(draws.weight),
        efficiency=initial_draws.ess / len(initial_draws),
        efficiency_draws=len(initial_draws),
        likelihood_evaluations=sum(batch.evaluated for batch in batches),
        failed_waveforms=sum(batch.failed for batch in batches),
        rescues=["anneal", *steps] if search_batches else steps,
        nodes=len(likelihood.binning.node_indices),
        log_likelihood_err=passes[-1].full_resolution.log_likelihood_error,
        log_bayes_factor=draws.log_evidence,
        log_bayes_factor_err=output.log_evidence_error,
        distinct_samples=len(np.unique(rows)),
        log_bayes_factor_signal=log_bayes_factor_signal,
        log_bayes_factor_signal_err=math.hypot(output.log_evidence_error, null_error),
        sampled_glitches={
            component.label: [segment.gps + edge for edge in component.window]
            for component in likelihood.parameterisation.glitch_components
        },
        glitch_components=[
            entry for glitch in glitches.marginalised for entry in glitch.to_summary_entries(segment.gps)
        ],
    )
    glitch_odds = _compute_detector_glitch_odds(likelihood, draws)
    reference_snr = float(state.fit.summary.network_snr) if glitches.marginalised else None
    check = passes[-1].full_resolution
    order = [likelihood.problem.detectors.index(name) for name in segment.detectors]
    return (
        InferenceOutput(posterior, glitch_odds, flags, statistics, weighted.reset_index(drop=True), reference_snr),
        Template(check.signal.numpy()[order], np.full(len(order), check.merger_time), is_exact=True),
        check.residual.numpy()[order],
    )


def sample_initial_proposal(
    checkpoint: Checkpoint, segment: Segment, fit: SegmentFit, request: AnalysisRequest, count: int
) -> JointSamples:
    """Importance sampling from the initial proposal alone, with no adaptation."""
    rng = np.random.default_rng(request.config.seed)
    state = build_initial_state(checkpoint, segment, fit, request, rng)
    likelihood = build_likelihood(state.problem, state.typical_points, state.snr, BINNING_TOLERANCE)
    with open_evaluator(likelihood, state.snr, request.config.workers) as evaluator:
        target = Target(likelihood.parameterisation.latent_prior, evaluator)
        batches = [
            target.draw_samples(state.proposal, min(count - start, 10000), rng) for start in range(0, count, 10000)
        ]
    return sum(batches[1:], batches[0])


def _sample_until_accurate(
    state: InitialState,
    config: AnalysisConfig,
    rng: np.random.Generator,
    sampling_deadline: float,
    deadline: float,
    progress: Progress,
) -> list[_SamplingPass]:
    """Sample, and repeat with finer nodes chosen from the posterior while the full-resolution check fails."""
    passes: list[_SamplingPass] = []
    for tolerance in BINNING_TOLERANCE / np.array([1, 2, 5]):
        likelihood = build_likelihood(state.problem, state.typical_points, state.snr, tolerance, sampling_deadline)
        with open_evaluator(likelihood, state.snr, config.workers, sampling_deadline) as evaluator:
            propose_glitches = partial(build_residual_glitch_proposals, likelihood, rng=rng)
            target = Target(
                likelihood.parameterisation.latent_prior,
                evaluator,
                sampling_deadline,
                progress,
                propose_optional_blocks=propose_glitches if likelihood.parameterisation.glitch_components else None,
                tune_likelihood=evaluator.tune_size,
                build_features=partial(build_feature_function, likelihood, rng=rng),
                likelihood_cost=estimate_relative_cost(likelihood),
            )
            output = run_importance_sampler(target, state.proposal, config.ess, rng)
        if output.draws.ess == 0:
            raise InputError(
                f"None of {len(output.draws)} draws had a finite likelihood within max_time={config.max_time:g} s. "
                "Check --prior and --approximant."
            )
        full_resolution = FullResolutionCheck(likelihood, output.draws, rng, allocate_time(deadline, 0.7))
        passes.append(_SamplingPass(likelihood, output, evaluator.batches, full_resolution))
        if full_resolution.log_likelihood_error <= 0.7 * LOG_LIKELIHOOD_TOLERANCE or is_past(sampling_deadline):
            break
        state = state.include_posterior(output.draws, float(full_resolution.signal.norm()), rng)
    return passes


def _compute_detector_glitch_odds(likelihood: JointLikelihood, draws: JointSamples) -> dict[str, GlitchEvidence]:
    """The probability is 1 where marginalised components fill the window, and 0 without a glitch model."""
    odds = dict.fromkeys(sorted(likelihood.problem.detectors), GlitchEvidence(0.0))
    odds |= {g.detector: GlitchEvidence(1.0) for g in likelihood.problem.marginalised_glitches if g.fills_window}
    is_present = likelihood.parameterisation.get_glitch_indicators(draws.points.state)
    for i, component in enumerate(likelihood.parameterisation.glitch_components):
        odds[component.prior.detector] = compute_glitch_evidence(draws, is_present[:, i], component.prior.probability)
    return odds
