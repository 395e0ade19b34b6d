"""The fast mode: samples from the flow, without importance weights."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from chirpsift.errors import InputError
from chirpsift.infer.compression.segment_fit import SegmentFit
from chirpsift.infer.compression.summary import DataSummary
from chirpsift.infer.compression.transients import subtract_transients
from chirpsift.infer.default_prior import compute_segment_duration
from chirpsift.infer.diagnostics.flags import Flag
from chirpsift.infer.diagnostics.residuals import find_residual_anomalies
from chirpsift.infer.network.coordinates import decode_glitches, decode_source
from chirpsift.infer.network.decoding import get_decoder
from chirpsift.infer.network.flow import Flow, Posterior
from chirpsift.infer.request import AnalysisRequest
from chirpsift.infer.results.inference_output import GlitchEvidence, InferenceOutput
from chirpsift.infer.sampling.weights import compute_ess, resample_systematically
from chirpsift.simulator.columns import build_glitch_columns
from chirpsift.simulator.data.conditioning import Segment
from chirpsift.simulator.data.grid import DEFAULT_BAND
from chirpsift.simulator.detectors import compute_sidereal_time
from chirpsift.simulator.numerics import select_by_prefix
from chirpsift.simulator.priors.prior_text import PriorText
from chirpsift.types import Array, Parameters

_MIN_SIGNAL_SNR = {1: 6.2, 2: 7.0, 3: 7.7}  # by the number of detectors: a lower reference SNR is consistent with noise
_MAX_OVERSAMPLING, _MIN_REWEIGHTED_ESS = 10, 300  # under a prior file
_MAX_NOTCH_RATIO = 1.15  # of an excluded band's upper and lower frequency
_TEMPLATE_MISMATCH = 0.35  # fraction of a precessing signal's SNR that an aligned-spin template may not recover


@torch.inference_mode()
def run_fast_inference(
    flow: Flow, segments: list[Segment], fits: list[SegmentFit], request: AnalysisRequest
) -> list[InferenceOutput]:
    """Sample the posteriors of a batch of events that share `request`."""
    summary = DataSummary.from_summaries([fit.summary for fit in fits]) if len(fits) > 1 else fits[0].summary
    roles = fits[0].observation.detectors
    probabilities = {name: request.config.get_glitch_probability(name) for name in request.detectors}
    if isinstance(request.prior, PriorText):  # a file may set them
        probabilities = {glitch.detector: glitch.probability for glitch in request.joint_prior.glitches}
    glitch_prior = flow.mean.new_zeros(len(flow.detectors))
    glitch_prior[: len(roles)] = flow.mean.new_tensor([probabilities.get(name, 0) for name in roles])
    assert request.config.seed is not None
    generator = torch.Generator().manual_seed(request.config.seed)
    if isinstance(request.prior, PriorText):
        outputs = [_sample_with_prior_file(flow(fit.summary), roles, glitch_prior, request, generator) for fit in fits]
    else:
        posterior = flow(summary)
        columns = _sample_columns(posterior, roles, glitch_prior, request, request.config.samples, generator)
        outputs = [
            InferenceOutput(table, {name: GlitchEvidence(row[roles.index(name)]) for name in request.detectors}, [])
            for table, row in zip(
                _build_tables(columns), posterior.compute_glitch_probabilities(glitch_prior).tolist(), strict=True
            )
        ]
    for output, fit, anomalies, is_in_training_range in zip(
        outputs, fits, _find_anomalies(segments, fits), flow.is_in_training_range(summary).tolist(), strict=True
    ):
        output.flags.extend(_build_flags(fit.summary, anomalies, is_in_training_range))
    return outputs


def sample_parameters(
    posterior: Posterior,
    count: int,
    generator: torch.Generator,
    glitch_prior: Tensor | None = None,
    sidereal_time: float = 0.0,
) -> tuple[Parameters, Parameters]:
    """Sample source parameters, (count, events), and glitch parameters, (count, events, detectors), in float64.

    `glitch_prior` is each detector's prior probability of a glitch, by default 0.5.
    """
    coordinates = posterior.sample_coordinates(
        [count], generator, indicators=posterior.sample_indicators([count], generator, glitch_prior)
    )
    psi_branch = torch.randint(2, coordinates["time"].shape, generator=generator)
    coordinates = {name: values.cpu().double() for name, values in coordinates.items()}
    role_order, higher_modes = (
        posterior.summary.role_order.cpu().double(),
        posterior.summary.higher_modes.cpu().double(),
    )
    source = decode_source(coordinates, psi_branch, role_order, higher_modes, sidereal_time)
    return source, decode_glitches(coordinates, posterior.flow.detectors)


def _sample_with_prior_file(
    posterior: Posterior,
    roles: Sequence[str],
    glitch_prior: Tensor,
    request: AnalysisRequest,
    generator: torch.Generator,
) -> InferenceOutput:
    """Sample one event until the weights have `samples` effective samples, or up to a limit, and resample."""
    from chirpsift.infer.reweighting import compute_prior_weights  # imports bilby

    config, tables, weights = request.config, [], np.empty(0)
    batch_size = int(np.clip(1.5 * config.samples, 500, 50_000))
    while len(weights) < max(_MAX_OVERSAMPLING * batch_size, 2 * config.samples):
        tables += _build_tables(_sample_columns(posterior, roles, glitch_prior, request, batch_size, generator))
        source = {name: torch.tensor(values.to_numpy()) for name, values in tables[-1].items()}
        source["time"] = source["geocent_time"] - config.gps
        weights = np.append(weights, compute_prior_weights(request.joint_prior, source))
        if weights.any() and compute_ess(weights) >= config.samples:
            break
    if not weights.any():
        raise InputError(f"None of the network's {len(weights)} samples lies within the prior. Omit --fast.")
    table, probability, ess = pd.concat(tables), weights / weights.sum(), compute_ess(weights)
    rng = np.random.default_rng(int(torch.randint(2**62, (), generator=generator)))
    glitch = {name: GlitchEvidence(float(probability @ table[f"{name}_glitch"])) for name in request.detectors}
    message = f"Reweighting to the prior file left ess={ess:.0f} of {len(weights)} samples. Omit --fast."
    flags = [Flag("low_ess", message)] if ess < min(config.samples, _MIN_REWEIGHTED_ESS) else []
    rows = resample_systematically(weights, config.samples, rng)
    return InferenceOutput(table.iloc[rows].reset_index(drop=True), glitch, flags)


def _sample_columns(
    posterior: Posterior,
    roles: Sequence[str],
    glitch_prior: Tensor,
    request: AnalysisRequest,
    count: int,
    generator: torch.Generator,
) -> dict[str, Array]:
    """The columns of the posterior tables, each of shape (events, samples). `roles` has the detector in each."""
    config, flow = request.config, posterior.flow
    coordinates = posterior.sample_matrix(posterior.sample_indicators([count], generator, glitch_prior), generator)
    psi_branch = torch.randint(2, coordinates.shape[1:], generator=generator)
    decoder = get_decoder(flow.names, flow.detectors)
    parameters = decoder(coordinates, psi_branch, posterior.summary, compute_sidereal_time(config.gps))
    columns = {name: values.numpy() for name, values in parameters.items() if "." not in name}
    columns["geocent_time"] = config.gps + columns.pop("time")
    for name in request.detectors:
        glitch = select_by_prefix(parameters, flow.detectors[roles.index(name)])
        columns |= build_glitch_columns(f"{name}_glitch", glitch, config.gps)
    return columns


def _build_tables(columns: dict[str, Array]) -> list[pd.DataFrame]:
    """One table for each event. pandas takes several times longer over separate columns than over a matrix."""
    names, tables = pd.Index(columns), []
    integer_columns = {i: values for i, values in enumerate(columns.values()) if values.dtype.kind == "i"}
    for event, matrix in enumerate(np.stack(list(columns.values()), 1)):
        tables.append(pd.DataFrame(matrix.T, columns=names, copy=False))
        for i, values in integer_columns.items():
            tables[-1].isetitem(i, values[event])
    return tables


def _find_anomalies(segments: list[Segment], fits: list[SegmentFit]) -> list[list[str]]:
    """For each event, the ways in which its band or the reference fit's residual differs from the simulations."""
    signal = torch.stack([fit.signal for fit in fits])
    whitening_filter = torch.cat([fit.observation.whitening_filter for fit in fits]).float()
    cleaned = torch.stack(
        [subtract_transients(fit.observation, fit.out_of_window_glitches + fit.glitches).to(signal) for fit in fits]
    )
    grid, detectors = fits[0].observation.grid, fits[0].observation.detectors
    noise_free = [segment.noise_free_detectors for segment in segments]
    anomalies = find_residual_anomalies(
        grid, detectors, cleaned - signal, signal, whitening_filter, _TEMPLATE_MISMATCH, noise_free
    )
    for segment, fit, found in zip(segments, fits, anomalies, strict=True):
        if segment.duration < (
            required := compute_segment_duration(1.03 * float(fit.summary.chirp_mass), DEFAULT_BAND[0])
        ):
            found.append(f"the segment has {segment.duration:g} s, and this signal needs {required:g} s")
    return [_describe_filters(segment) + found for segment, found in zip(segments, anomalies, strict=True)]


def _describe_filters(segment: Segment) -> list[str]:
    """The excluded bands that are wider than the spectral lines of the training PSDs."""
    return [
        f"a filter has removed {low:g} to {high:g} Hz from {detector}'s strain"
        for detector, bands in segment.excluded_bands.items()
        for low, high in bands
        if high > _MAX_NOTCH_RATIO * low
    ]


def _build_flags(summary: DataSummary, anomalies: list[str], is_in_training_range: bool) -> list[Flag]:
    flags = []
    if not is_in_training_range:
        anomalies = [*anomalies, "the PSDs or the signal's SNR are outside the training range"]
    if anomalies:
        flags.append(Flag("unlike_training", f"The network was not trained on such data: {'; '.join(anomalies)}."))
    snr, threshold = float(summary.network_snr), _MIN_SIGNAL_SNR[int(summary.present.sum())]
    if snr < threshold:
        message = f"The best template has SNR={snr:.1f}. A value below {threshold:g} is consistent with noise."
        flags.append(Flag("no_signal", message))
    return flags
