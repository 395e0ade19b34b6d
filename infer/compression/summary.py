"""The summary statistics that condition the network: the reference fit, and binned residuals about it."""

import cmath
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from chirpsift.infer.compression.bank import FitDomain, TemplateBank
from chirpsift.infer.compression.filters import get_grid_tables
from chirpsift.infer.compression.glitch_fit import GlitchFit, GlitchFitter, SpectralMoments
from chirpsift.infer.compression.higher_modes import compute_mode_snrs
from chirpsift.infer.compression.profile_likelihood import BIN_EDGES, QUANTILE_EDGES, compute_profile_likelihood
from chirpsift.infer.compression.reference import ReferenceFit, fit_reference
from chirpsift.infer.compression.roles import ROLE_NAMES, ROLE_ORDERS, find_role_order
from chirpsift.infer.compression.template_search import TemplateSearch, get_template_search
from chirpsift.jit import compile_kernel
from chirpsift.simulator.data.grid import Grid, Observation
from chirpsift.simulator.numerics import index_parameters
from chirpsift.simulator.priors.source import SourcePrior
from chirpsift.simulator.vector_math import ZERO, scale_complex, square_magnitude
from chirpsift.types import Array, Complex64Array, Float32Array, Indices

DELAY_MARGIN = 1.0187  # the largest lag of `DataSummary.cross_snr`, over the light travel time: 10.2 ms for H1 and L1
MAX_THIRD_DELAY = 0.028  # s: that of `DataSummary.third_snr`

_LAGS = np.linspace(-1, 1, 35)
_PSD_EDGES = np.array([20, 27, 38, 55, 80, 130, 220, 450, 1000])
_MASS_EDGES = np.array([0, 9, 10, 11.5, 13.5, 16, 20, 25, 32, 42, 55, 75, np.inf], np.float32)
_BIN_EDGES = BIN_EDGES.double().numpy()
_OVERLAP_EDGES = [0, 9, 14, 19, 28]  # indices into BIN_EDGES
_TIME_PROFILE_SIZE = 16
_DETECTOR_FIELDS = (
    "present",
    "psd_shape",
    "snr",
    "time",
    "sensitivity",
    "mean_frequency",
    "bandwidth",
    "transient_snr",
)


@dataclass(frozen=True)
class DataSummary:
    """float32 tensors with events on the first axis. The comments give the other axes; a leading 2 is the detector's.

    The exceptions are `ridge_spin` and `ridge`, which describe the profile likelihood. A trailing 2 holds real and
    imaginary parts. `cross_snr` and `incoherent` describe the first two detectors. The field names are keys of stored
    shards.
    """

    prior: Tensor  # (12,), a `Support`'s vector
    glitches: Tensor  # 1 if glitches are modelled, 0 under the signal-only hypothesis
    higher_modes: Tensor  # 1 if the signal is modelled by IMRPhenomXPHM, 0 by IMRPhenomPv2
    role_order: Tensor  # an index into ROLE_ORDERS
    present: Tensor  # (2,)
    psd_shape: Tensor  # (2, bands): ln of the whitening filter, minus its mean over bands and detectors

    chirp_mass: Tensor  # this and the next two are the template's
    mass_ratio: Tensor
    chi_eff: Tensor
    snr: Tensor  # (2,)
    time: Tensor  # (2,)
    sensitivity: Tensor  # (2,), the template's SNR face-on and overhead at the reference distance
    mean_frequency: Tensor  # (2,)
    bandwidth: Tensor  # (2,)
    quantiles: Tensor  # (7,), ln frequency at fixed fractions of the template's power
    cross_snr: Tensor  # (lags, 2): z[1] * conj(z[0]) / max |z| of the complex SNRs z, without the carrier
    third_snr: Tensor  # (lags, 2): the third detector's z, by its lag behind the louder of those two
    coherent: Tensor  # (28, 2): the binned residual, heterodyned by the template and summed over detectors
    incoherent: Tensor  # (7, 2): its difference between the detectors
    ridge_spin: Tensor  # (2, mass ratios): the best-fit spin, and ln of its standard error
    ridge: Tensor  # (2, mass ratios, spin offsets): squared SNR and ln chirp mass, minus the template's
    ridge_residual: Tensor  # (28, 2): as `coherent`, for the profile likelihood's best fit
    mass_profile: Tensor  # (12,), the search's score relative to its peak, by chirp mass
    time_profile: Tensor  # (16,), the same by time
    mode_snr: Tensor  # (MODES, 2), from `compute_mode_snrs`, as is the next
    mode_sensitivity: Tensor

    transient_snr: Tensor  # (2,), as are the rest
    glitch_subtracted: Tensor
    glitch_snr: Tensor
    glitch_frequency: Tensor
    glitch_gamma: Tensor
    glitch_phase: Tensor
    glitch_time: Tensor
    glitch_mean_frequency: Tensor
    glitch_bandwidth: Tensor
    glitch_variance_u: Tensor  # this and the next two are as in SpectralMoments
    glitch_regression: Tensor
    glitch_variance_v: Tensor
    glitch_overlap: Tensor  # (2, 4, 2): complex overlap of the glitch with four parts of the template

    def get_tensors(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def to(self, device: torch.device) -> "DataSummary":
        return DataSummary(**{name: value.to(device) for name, value in self.get_tensors().items()})

    def select_event(self, event: int) -> "DataSummary":
        return DataSummary(**index_parameters(self.get_tensors(), slice(event, event + 1)))

    def pad_detectors(self) -> "DataSummary":
        """A copy with an absent detector in each remaining role. Its other fields repeat the last detector's."""
        count = self.present.shape[1]
        if count == len(ROLE_NAMES):
            return self
        index, padded = torch.arange(len(ROLE_NAMES)).clamp(max=count - 1).to(self.present.device), {}
        for name, value in self.get_tensors().items():
            if name in _DETECTOR_FIELDS or name.startswith("glitch_"):
                padded[name] = value.index_select(1, index)
        for name in ("present", "psd_shape", "snr", "sensitivity", "transient_snr", "glitch_subtracted"):
            padded[name][:, count:] = 0
        return replace(self, **padded)

    @classmethod
    def from_summaries(cls, parts: Sequence["DataSummary"]) -> "DataSummary":
        return cls(*(torch.cat([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    @property
    def network_snr(self) -> Tensor:
        return self.snr.norm(dim=-1)


def compress_observation(
    bank: TemplateBank, observation: Observation, prior: SourcePrior, glitches: bool, higher_modes: bool = False
) -> DataSummary:
    """Fit and summarise a batch of events on the grid of the bank's domain."""
    grid, search = bank.domain.grid, get_template_search(bank, prior.chirp_mass_range)
    data = np.ascontiguousarray(observation.data.numpy(force=True), np.complex64)
    if observation.grid != grid or not data.shape[1:] == observation.whitening_filter.shape[1:] == (
        len(observation.detectors),
        len(grid.frequencies),
    ):
        raise ValueError(f"The observation of shape {data.shape} is not on the model's grid, {grid.bands}.")
    fits = [
        fit_reference(search, list(series), [GlitchFitter(grid, row) for row in rows], observation.detectors, glitches)
        for series, rows in zip(data, observation.whitening_filter.numpy(force=True), strict=True)
    ]
    return summarise_fits(search, fits, prior, glitches, higher_modes)


def summarise_fits(
    search: TemplateSearch, fits: Sequence[ReferenceFit], prior: SourcePrior, glitches: bool, higher_modes: bool
) -> DataSummary:
    bank, indices = search.bank, [fit.candidate.template for fit in fits]
    detectors = [detector for fit in fits for detector in fit.detectors]

    def stack_by_event(rows: Sequence) -> np.ndarray:
        """The shape is (fields, events, detectors), for one row of fields for each of `detectors`."""
        return np.array(rows).T.reshape(-1, len(fits), len(fits[0].detectors))

    snr, sensitivity, is_present, is_subtracted, transient_snr = stack_by_event(
        [(abs(d.amplitude), d.sensitivity, d.fitter.is_observing, d.is_subtracted, d.transient_snr) for d in detectors]
    )
    glitch_fields = stack_by_event([d.glitch + d.fitter.compute_spectral_moments(d.glitch, d.data) for d in detectors])
    filters_squared = np.array([detector.fitter.squared for detector in detectors]).reshape(*snr.shape, -1)
    role_order = find_role_order(fits[0].network)
    values = {
        "prior": np.tile(prior.support.vector.numpy(), (len(fits), 1)),
        "glitches": np.full(len(fits), glitches),
        "higher_modes": np.full(len(fits), higher_modes),
        "role_order": np.full(len(fits), role_order),
        "present": is_present,
        "transient_snr": transient_snr,
        "psd_shape": _compute_psd_shape(bank.domain, filters_squared, is_present[..., None]),
        **{name: getattr(bank.arrays, name)[indices] for name in ("chirp_mass", "mass_ratio", "chi_eff")},
        "snr": snr,
        "time": np.array([fit.candidate.times for fit in fits]),
        "sensitivity": sensitivity,
        **_compute_binned_residuals(fits, snr),
        **_compute_score_profiles(search, fits),
        "glitch_subtracted": is_subtracted,
    }
    values |= zip(
        (f"glitch_{name}" for name in GlitchFit._fields + SpectralMoments._fields), glitch_fields, strict=True
    )
    values["glitch_overlap"] *= (np.exp(1j * values["glitch_phase"]) * (values["glitch_snr"] > 0))[..., None]
    values |= _compute_snr_series(
        fits, values["mean_frequency"], DELAY_MARGIN * ROLE_ORDERS[role_order].baseline_length
    )
    modes = zip(*map(compute_mode_snrs, fits, values["chirp_mass"].tolist()), strict=True)
    values |= zip(("mode_snr", "mode_sensitivity"), map(np.array, modes), strict=True)
    values |= compute_profile_likelihood(bank, fits, values["coherent"], values["quantiles"])
    return DataSummary(**{name: torch.from_numpy(_to_real_array(value)) for name, value in values.items()})


def _to_real_array(values: np.ndarray) -> Float32Array:
    if values.dtype.kind == "c":
        return values.astype(np.complex64, order="C")[..., None].view(np.float32)
    return values.astype(np.float32, order="C")


def _compute_psd_shape(domain: FitDomain, filters_squared: Float32Array, is_present: Array) -> Array:
    starts = np.searchsorted(get_grid_tables(domain.grid).frequencies, _PSD_EDGES[:-1])
    level = 0.5 * np.log(np.maximum(np.add.reduceat(filters_squared, starts, -1) / np.diff(_PSD_EDGES), 1e-12))
    mean = (level * is_present).sum((1, 2), keepdims=True) / (is_present.sum(1, keepdims=True) * len(starts))
    return (level - mean) * is_present


def _compute_binned_residuals(fits: Sequence[ReferenceFit], snr: Array) -> dict[str, np.ndarray]:
    """Sums over bins that contain fixed fractions of the template's power, normalised to unit noise variance."""
    frequencies = fits[0].detectors[0].fitter.tables.frequencies
    weights = snr / np.maximum(np.linalg.norm(snr, axis=1, keepdims=True), 1e-12)
    nodes, fractions = np.empty((len(fits), len(_BIN_EDGES)), np.int64), np.empty(len(_BIN_EDGES), np.float32)
    integrals, moments = np.empty((*snr.shape, 2, len(_BIN_EDGES)), np.complex64), []
    for fit, event_weights, event_nodes, event_integrals in zip(fits, weights.tolist(), nodes, integrals, strict=True):
        power = np.zeros(len(frequencies), np.float32)
        for detector, weight in zip(fit.detectors, event_weights, strict=True):
            moments.append(_add_template_power(detector.template, frequencies, weight**2, power))
        _locate_edges(power, _BIN_EDGES, event_nodes, fractions)
        for detector, result in zip(fit.detectors, event_integrals, strict=True):
            series = detector.template, detector.cleaned, detector.unit_glitch
            _integrate_to_edges(*series, detector.amplitude, event_nodes, fractions, result)
    # Each detector's data are heterodyned by the template, at that detector's fitted phase.
    integrals *= np.exp(-1j * np.angle([[detector.amplitude for detector in fit.detectors] for fit in fits]))[
        ..., None, None
    ]
    residual, weights = integrals[:, :, 0], weights[..., None]
    second = min(1, snr.shape[1] - 1)
    difference = residual[:, 0] * weights[:, second] - residual[:, second] * weights[:, 0]
    mean_frequency, mean_square = np.array(moments).T.reshape(2, *snr.shape)
    return {
        "mean_frequency": mean_frequency,
        "bandwidth": np.sqrt(np.maximum(mean_square - mean_frequency**2, 1)),
        "quantiles": np.log(frequencies[nodes[:, QUANTILE_EDGES]]).astype(np.float32),
        "coherent": np.diff((residual * weights).sum(1)) / np.sqrt(np.diff(_BIN_EDGES)),
        "incoherent": np.diff(difference[:, ::4]) / np.sqrt(np.diff(_BIN_EDGES[::4])),
        "glitch_overlap": np.diff(integrals[:, :, 1, _OVERLAP_EDGES]),
    }


@cache
def _get_lag_phasors(grid: Grid, max_lag: float) -> Complex64Array:
    return np.exp(2j * np.pi * np.outer(get_grid_tables(grid).frequencies, max_lag * _LAGS)).astype(np.complex64)


def _compute_snr_series(fits: Sequence[ReferenceFit], mean_frequency: Array, max_delay: float) -> dict[str, np.ndarray]:
    """The other detectors' SNR series around the peak in the louder of the first two, which constrain the sky."""
    tables, events = fits[0].detectors[0].fitter.tables, np.arange(len(fits))
    zeros, detector_count = np.zeros((len(fits), len(_LAGS)), np.complex64), mean_frequency.shape[1]
    if detector_count < 2:
        return {"cross_snr": zeros, "third_snr": zeros}
    quieter = np.array([int(fit.snrs[0] >= fit.snrs[1]) for fit in fits])

    def compute_series(indices: Indices, max_lag: float) -> np.ndarray:
        terms, phases = [], []
        for fit, i, louder in zip(fits, indices.tolist(), (1 - quieter).tolist(), strict=True):
            detector, times = fit.detectors[i], fit.candidate.times
            terms.append(tables.heterodyne(detector.cleaned * detector.template.conj(), times[louder] - times[i]))
            phases.append([cmath.phase(fit.detectors[louder].amplitude)])
        carrier = math.tau * np.outer(mean_frequency[events, indices], max_lag * _LAGS)
        return np.array(terms) @ _get_lag_phasors(tables.grid, max_lag) * np.exp(-1j * (carrier + phases))

    series = compute_series(quieter, max_delay)
    return {
        "cross_snr": np.where(quieter[:, None], series, series[:, ::-1].conj()),
        "third_snr": compute_series(np.full(len(fits), 2), MAX_THIRD_DELAY) if detector_count > 2 else zeros,
    }


def _compute_score_profiles(search: TemplateSearch, fits: Sequence[ReferenceFit]) -> dict[str, np.ndarray]:
    template_scores, time_scores = np.array([f.template_scores for f in fits]), np.array([f.time_scores for f in fits])
    starts = np.searchsorted(search.masses, _MASS_EDGES, "right")
    is_searched, by_mass = starts[1:] > starts[:-1], np.full((len(fits), len(starts) - 1), -1e4)
    by_mass[:, is_searched] = np.maximum.reduceat(template_scores, starts[:-1][is_searched], 1)
    by_time = time_scores[:, _get_pooling_indices(time_scores.shape[1])].max(-1)
    return {"mass_profile": np.maximum(by_mass, -1e4), "time_profile": by_time}


@cache
def _get_pooling_indices(count: int) -> Indices:
    """The indices below `count` that overlap each of _TIME_PROFILE_SIZE equal intervals, with the last repeated."""
    edges = np.arange(_TIME_PROFILE_SIZE + 1)[:, None] * count / _TIME_PROFILE_SIZE
    return np.minimum(np.floor(edges[:-1]) + np.arange(count // _TIME_PROFILE_SIZE + 2), np.ceil(edges[1:]) - 1).astype(
        int
    )


@compile_kernel
def _add_template_power(
    template: Complex64Array, frequencies: Array, weight: float, total_power: Float32Array
) -> tuple[float, float]:
    """Add the weighted power to `total_power`, and return its mean frequency and mean squared frequency."""
    mean = mean_square = ZERO
    for i in range(len(template)):
        power, frequency = square_magnitude(template[i]), np.float32(frequencies[i])
        total_power[i] += np.float32(weight) * power
        mean, mean_square = mean + power * frequency, mean_square + power * frequency * frequency
    return mean, mean_square


@compile_kernel
def _locate_edges(power: Float32Array, edges: Array, nodes: Indices, fractions: Float32Array) -> None:
    """Write the node, from 1, and the fraction of it at which the cumulative power reaches each of `edges`."""
    node, cumulative = 1, 0.0 + power[0]
    for i in range(len(edges)):
        while node < len(power) - 1 and cumulative + power[np.uint64(node)] < edges[i]:
            node, cumulative = node + 1, cumulative + power[np.uint64(node)]
        nodes[i], fractions[i] = node, min(max((edges[i] - cumulative) / (power[node] + 1e-12), 0.0), 1.0)


@compile_kernel
def _integrate_to_edges(
    template: Complex64Array,
    cleaned: Complex64Array,
    unit_glitch: Complex64Array,
    amplitude: complex,
    nodes: Indices,
    fractions: Float32Array,
    integrals: Complex64Array,
) -> None:
    """Write the template's cumulative inner products with the residual and with the glitch, at each edge."""
    residual_sum = glitch_sum = np.complex64(0)
    first, snr = np.uint64(0), np.complex64(amplitude)
    for edge in range(len(nodes)):
        node = np.uint64(nodes[edge])
        for i in range(first, node):
            residual_sum += (cleaned[i] - snr * template[i]) * template[i].conjugate()
            glitch_sum += unit_glitch[i] * template[i].conjugate()
        first, weight = node, scale_complex(template[node].conjugate(), fractions[edge])
        integrals[0, edge] = residual_sum + (cleaned[node] - snr * template[node]) * weight
        integrals[1, edge] = glitch_sum + unit_glitch[node] * weight
