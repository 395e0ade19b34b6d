"""The embedding network's input: a DataSummary as one vector of values of order 1."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from chirpsift.infer.compression.summary import DELAY_MARGIN, DataSummary
from chirpsift.infer.network.coherence import Coherence, compute_bloch_vector, compute_relative_sensitivities
from chirpsift.infer.network.complex_pairs import Complex, compute_norm, compute_sum
from chirpsift.infer.network.domain import FlowDomain
from chirpsift.infer.network.event_fields import Event
from chirpsift.infer.network.profile_features import SUBDIVISION_COUNT
from chirpsift.infer.network.steps import compress_range, compute_glitch_overlap
from chirpsift.simulator.priors.source import Support
from chirpsift.simulator.waveforms import REFERENCE_DISTANCE


def generate_inputs(event: Event, domain: FlowDomain) -> Iterator[Tensor]:
    """Yield each input. Those of an absent detector or of an unmodelled glitch are 0.

    A new input must follow the existing ones, so that `expand_weights` can load an earlier model.
    """
    coherence, snr = Coherence(event), event.network_snr.clamp(min=3)
    is_coincident = coherence.is_coincident
    damping = (1 + (snr / 30) ** 2).rsqrt()  # the template's mismatch is proportional to the SNR
    yield from (compress_range(value * damping) for value in event.coherent.flatten())
    yield from (compress_range(value * damping) * is_coincident for value in event.incoherent.flatten())
    yield from (*event.psd_shape[0], *event.psd_shape[1])
    yield from event.quantiles
    yield from ((-score.clamp(-24, 0) / 4).sqrt() for score in (*event.mass_profile, *event.time_profile))
    cross_powers = [Complex(*value).power for value in event.cross_snr]
    peak_power = functools.reduce(torch.maximum, cross_powers)
    yield from (((power - peak_power) / 6).exp() * is_coincident for power in cross_powers[::2])
    max_delay = DELAY_MARGIN * coherence.geometry.baseline_length + 0.0018  # s: the fitted times have errors
    delay = (event.time[1] - event.time[0]).clamp(-max_delay, max_delay) * is_coincident
    yield from (value * is_coincident for value in compute_bloch_vector(coherence.interpolate_pair_snrs(delay)))
    yield from (event.chirp_mass.log(), event.mass_ratio.log(), event.chi_eff, snr.log(), snr.clamp(max=11))
    total_time = compute_sum(time * present for time, present in zip(event.time, event.present, strict=True))
    yield from (100 * delay, 10 * total_time / compute_sum(event.present), event.glitches)
    for compute_features in (_compute_detector_features, _compute_glitch_features):
        yield from (*compute_features(event, 0), *compute_features(event, 1))
    yield from _compute_prior_features(event, snr)
    yield from _generate_profile_features(event)
    yield from (compress_range(value * damping) for value in event.ridge_residual.flatten())
    yield from (*event.psd_shape[2], *_compute_detector_features(event, 2), *_compute_glitch_features(event, 2))
    yield from (*(weight * is_coincident for weight in coherence.geometry.weights[1:]), *coherence.scan_sky())
    yield from _compute_transient_features(event)
    yield from _compute_mode_features(event)


def compute_range_features(summary: DataSummary) -> Tensor:
    """The features in which the network cannot extrapolate: the PSDs' shapes, their level, and the signal's SNR."""
    summary = summary.pad_detectors()
    level = summary.sensitivity.amax(-1).log() - 5 / 6 * summary.chirp_mass.log()
    ln_snr = summary.network_snr.clamp(min=8).log()
    pair_shapes, third_shape = summary.psd_shape[:, :2].flatten(1), summary.psd_shape[:, 2]
    return torch.cat([pair_shapes, level[:, None], ln_snr[:, None], third_shape], -1)


def _compute_detector_features(event: Event, i: int) -> list[Tensor]:
    snr, sensitivity = event.snr[i], compute_relative_sensitivities(event)[i]
    features = [snr.log1p(), snr.clamp(max=8) / 3, 3 * sensitivity, event.bandwidth[i].log() - 4]
    return [event.present[i], *(value * event.present[i] for value in features)]


def _compute_glitch_features(event: Event, i: int) -> list[Tensor]:
    snr, time_offset = event.glitch_snr[i], event.glitch_time[i] - event.time[i]
    relative_snr = snr / (1 + 0.1 * event.snr[i])  # relative to the template's possible mismatch
    features = [
        event.glitch_subtracted[i],
        snr.log1p(),
        snr.clamp(3, 8),
        relative_snr.clamp(max=8),
        event.glitch_frequency[i].log() - 4.5,
        event.glitch_gamma[i].log(),
        event.glitch_mean_frequency[i].clamp(min=20).log() - 4.5,
        5 * event.glitch_time[i],
        torch.asinh(time_offset / 0.01),
        (-((time_offset / 0.03) ** 2)).exp(),
        3 * compute_glitch_overlap(event, i),
        *(5 * value for value in event.glitch_overlap[i].flatten()),
    ]
    return [value * (event.present[i] * event.glitches) for value in features]


def _compute_transient_features(event: Event) -> list[Tensor]:
    """In each detector, by how much the template fits better than a glitch that was not subtracted."""
    return [
        torch.asinh((snr**2 - transient_snr**2) / 8) * ((1 - is_subtracted) * event.glitches)
        for snr, transient_snr, is_subtracted in zip(
            event.snr, event.transient_snr, event.glitch_subtracted, strict=True
        )
    ]


def _compute_mode_features(event: Event) -> list[Tensor]:
    third, fourth = (Complex(*snr) for snr in event.mode_snr)
    closure = fourth * (third * third).conj() * (third.power + 1).rsqrt()  # independent of the orbital phase
    features = [
        *(compress_range(snr.power.sqrt()) - 1.2 for snr in (third, fourth)),
        *(torch.asinh(part / 3) for part in (closure.real, closure.imag)),
        *((event.network_snr * sensitivity).log1p() for sensitivity in event.mode_sensitivity),
    ]
    return [event.higher_modes, *(value * event.higher_modes for value in features)]


def _generate_profile_features(event: Event) -> Iterator[Tensor]:
    rows = range(0, len(event.log_evidence), SUBDIVISION_COUNT)
    yield from ((-event.log_evidence[row]).clamp(max=20).log1p() for row in rows)
    yield from (4 * (event.spin_mean[row] - event.chi_eff) for row in rows)
    yield from (event.spin_deviation[row].log() for row in rows)
    yield from (((event.peak_gain - gain).clamp(0, 60) / 3).log1p() for gain in event.ridge[0].flatten())
    yield torch.asinh(event.peak_gain / 3)


def _compute_prior_features(event: Event, snr: Tensor) -> list[Tensor]:
    """The prior's bounds relative to the reference fit, saturated where distant; at low SNR also their values."""
    support = Support(event.prior)
    ln_mass = event.chirp_mass.log()
    ln_horizon = (REFERENCE_DISTANCE * compute_norm(event.sensitivity)).log()
    ln_distance, low_snr_weight = ln_horizon - snr.log(), torch.sigmoid(1.5 * (9 - snr))
    ln_min_mass, ln_max_mass = (bound.log() for bound in support.chirp_mass)
    ln_min_distance, ln_max_distance = (bound.log() for bound in support.distance)
    is_source_frame = support.source_frame
    return [
        is_source_frame,
        support.log_volume,
        support.mass_ratio[0].log(),
        *(is_source_frame * bound.log() for bound in (*support.mass_1, *support.mass_2)),
        (2 * (ln_mass - ln_min_mass)).tanh(),
        (2 * (ln_max_mass - ln_mass)).tanh(),
        (ln_distance - ln_min_distance).clamp(-2, 2.5),
        (ln_max_distance - ln_distance).clamp(-2.5, 0.7),
        ln_distance,
        low_snr_weight * (ln_max_mass - 3.5),
        low_snr_weight * (ln_max_distance - 7),
        low_snr_weight * (ln_max_distance - ln_distance),
        low_snr_weight * (ln_horizon - 5 / 6 * ln_mass - 7),
    ]
