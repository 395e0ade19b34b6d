"""From strain to a result. `analyse_event` is the entry point."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace

import torch

from chirpsift.infer.compression.merger_search import SEARCH_DURATION, Merger, find_merger
from chirpsift.infer.compression.roles import assign_roles
from chirpsift.infer.compression.search_bank import load_search_bank
from chirpsift.infer.compression.segment_fit import SegmentFit, fit_segments
from chirpsift.infer.default_prior import DefaultPrior, compute_segment_duration
from chirpsift.infer.diagnostics.flags import Flag
from chirpsift.infer.diagnostics.prior_edges import check_merger_in_prior, check_prior_edges
from chirpsift.infer.fast import run_fast_inference
from chirpsift.infer.network.checkpoint import Checkpoint
from chirpsift.infer.request import AnalysisRequest
from chirpsift.infer.results.inference_output import InferenceOutput
from chirpsift.infer.results.result import Result
from chirpsift.infer.results.segment_analysis import SegmentAnalysis
from chirpsift.infer.results.summary import ResultSummary
from chirpsift.progress import Progress
from chirpsift.simulator.data.conditioning import PreparedStrain, Segment, prepare_strain
from chirpsift.simulator.data.grid import POST_TRIGGER_DURATION
from chirpsift.simulator.data.spectra import Spectrum
from chirpsift.simulator.data.strain import Strain

_MIN_DURATION = 4.0  # s
_CENTRING_TOLERANCE = 0.02  # s: the light travel time from the geocentre, within which a trigger is already centred
_MAX_WIDENING_COUNT = 6
_STORED_STRAIN_MARGIN = 32.0  # s of unconditioned strain that a result stores on each side of the window centre


def analyse_event(
    checkpoint: Checkpoint,
    model_sha256: str,
    strain: Mapping[str, Strain],
    spectra: Mapping[str, Spectrum],
    request: AnalysisRequest,
    progress: Progress,
) -> Result:
    """Condition the strain, locate the merger, choose the prior and the segment, and sample the posterior."""
    start_time, config = time.perf_counter(), request.config
    prepared = prepare_strain(strain, config.gps, spectra, request.bands, request.max_duration)
    analyse = _analyse_with_adaptive_prior if request.has_adaptive_prior else _analyse_with_fixed_prior
    analysis, merger = analyse(checkpoint, prepared, request, progress)
    analysis = _flag_merger_outside_prior(analysis, merger)
    summary = ResultSummary.from_analysis(analysis, config, model_sha256, time.perf_counter() - start_time, merger)
    return Result.from_analysis(analysis, summary, _crop_strain(strain, analysis.segment))


def analyse_segment(
    checkpoint: Checkpoint, segment: Segment, request: AnalysisRequest, progress: Progress
) -> SegmentAnalysis:
    """Fit the reference and sample the posterior of a conditioned segment, under `request.prior`."""
    [fit] = fit_references(checkpoint, [segment], request)
    [output] = sample_posteriors(checkpoint, [segment], [fit], request, progress)
    return SegmentAnalysis(request, segment, fit, output)


def fit_references(checkpoint: Checkpoint, segments: list[Segment], request: AnalysisRequest) -> list[SegmentFit]:
    """The reference fit and the data summary of each segment. The segments must have one duration."""
    config = request.config
    detectors = request.detectors
    if set(detectors) <= set(checkpoint.detectors):
        detectors = assign_roles(detectors)
    observations = [segment.whiten(detectors).to_default_band() for segment in segments]
    with torch.inference_mode(config.fast):  # the exact mode takes gradients through the data summary
        allows_narrowband = not config.fast and request.joint_prior.allows_narrowband
        uses_model_bank = config.fast or checkpoint.bank.covers_mass_range(request.enclosing_prior.chirp_mass_range)
        bank = checkpoint.bank if uses_model_bank else load_search_bank()
        prior, higher_modes = request.enclosing_prior, config.waveform.has_higher_modes
        return fit_segments(
            bank, observations, prior, config.glitch, narrow=allows_narrowband, higher_modes=higher_modes
        )


def sample_posteriors(
    checkpoint: Checkpoint,
    segments: list[Segment],
    fits: list[SegmentFit],
    request: AnalysisRequest,
    progress: Progress,
) -> list[InferenceOutput]:
    """Each segment's posterior and flags under `request.prior`, in the fast or the exact mode."""
    if request.config.fast:
        outputs = run_fast_inference(checkpoint.flow, segments, fits, request)
    else:
        from chirpsift.infer.exact.analysis import run_exact_inference  # slow to import

        outputs = [
            run_exact_inference(checkpoint, segment, fit, request, progress)
            for segment, fit in zip(segments, fits, strict=True)
        ]
    bounds = request.get_bounds()
    for segment, output in zip(segments, outputs, strict=True):
        output.flags.extend(check_prior_edges(output.posterior, bounds))
        output.flags.extend(Flag("data_quality", issue) for issue in segment.quality_issues)
    return outputs


def _analyse_with_fixed_prior(
    checkpoint: Checkpoint, strain: PreparedStrain, request: AnalysisRequest, progress: Progress
) -> tuple[SegmentAnalysis, Merger]:
    """A user's prior is centred on the trigger. Without one it is `bbh`, centred on a detected merger."""
    trigger = request.config.gps
    segment = strain.cut_segment(trigger, request.duration)
    merger = _find_merger(segment, request)
    if request.config.prior is None and merger.detected and abs(merger.gps - trigger) > _CENTRING_TOLERANCE:
        request = request.with_config(gps=_limit_centre(strain, merger.gps, trigger, request.duration))
        segment = strain.move_segment(segment, request.config.gps)
    return analyse_segment(checkpoint, segment, request, progress), merger


def _analyse_with_adaptive_prior(
    checkpoint: Checkpoint, strain: PreparedStrain, request: AnalysisRequest, progress: Progress
) -> tuple[SegmentAnalysis, Merger]:
    """Choose the bounds from the merger, and repeat the analysis with wider ones while any truncates the posterior."""
    config = request.config
    deadline = time.monotonic() + config.max_time
    searched = strain.cut_segment(config.gps, _limit_duration(strain, config.gps, SEARCH_DURATION))
    merger = _find_merger(searched, request)
    prior = DefaultPrior.from_merger(merger, config.gps, config.waveform.approximant)
    for widening_count in range(_MAX_WIDENING_COUNT + 1):  # noqa: B007 - it is returned
        start_time = time.monotonic()
        gps = _limit_centre(strain, prior.gps, config.gps, config.duration or _MIN_DURATION)
        required_duration = compute_segment_duration(prior.chirp_mass[0], request.band[0])
        duration = config.duration or _limit_duration(strain, gps, required_duration)
        request = replace(request, prior=prior.source_prior)
        request = request.with_config(gps=gps, duration=duration, max_time=deadline - start_time)
        is_reusable = duration == searched.duration
        segment = strain.move_segment(searched, gps) if is_reusable else strain.cut_segment(gps, duration)
        analysis = analyse_segment(checkpoint, segment, request, progress)
        previous_prior, prior = prior, prior.widen_bounds(analysis.output.posterior)
        has_time = deadline - time.monotonic() > time.monotonic() - start_time
        if prior == previous_prior or not has_time or any(flag.code == "no_signal" for flag in analysis.output.flags):
            break
    return replace(analysis, widening_count=widening_count), merger


def _find_merger(segment: Segment, request: AnalysisRequest) -> Merger:
    if request.config.fast or not request.config.glitch:
        return find_merger(segment)
    from chirpsift.infer.exact.glitch_selection import find_merger_among_glitches  # slow to import

    return find_merger_among_glitches(segment, request)


def _flag_merger_outside_prior(analysis: SegmentAnalysis, merger: Merger) -> SegmentAnalysis:
    """A merger outside the prior explains the absence of a signal inside it, so its flag replaces `no_signal`."""
    request, output = analysis.request, analysis.output
    chirp_mass_range = request.enclosing_prior.chirp_mass_range
    if flags := check_merger_in_prior(merger, analysis.reference_snr, chirp_mass_range, request.merger_window):
        output = replace(output, flags=flags + [flag for flag in output.flags if flag.code != "no_signal"])
    return replace(analysis, output=output)


def _limit_duration(strain: PreparedStrain, gps: float, duration: float) -> float:
    """Limit `duration` to the whole seconds of gap-free strain that are available to a segment for `gps`."""
    return max(min(duration, float(math.floor(gps + POST_TRIGGER_DURATION - strain.span[0] + 1e-5))), _MIN_DURATION)


def _limit_centre(strain: PreparedStrain, centre: float, trigger: float, duration: float) -> float:
    """The time nearest to `centre`, towards `trigger`, whose segment of `duration` seconds the strain covers."""
    earliest, latest = strain.span[0] + duration - POST_TRIGGER_DURATION, strain.span[1] - POST_TRIGGER_DURATION
    return min(max(centre, min(earliest, trigger)), max(latest, trigger))


def _crop_strain(strain: Mapping[str, Strain], segment: Segment) -> dict[str, Strain]:
    """A copy of the unconditioned strain around `segment`, which it always includes."""
    span = segment.gps - max(_STORED_STRAIN_MARGIN, segment.duration), segment.gps + _STORED_STRAIN_MARGIN
    return {name: series.slice_samples(*map(series.get_index, span)).copy() for name, series in strain.items()}
