"""The hierarchical search of a bank: a subset is matched-filtered over time, and the best of it is refined."""

import math
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from chirpsift.infer.compression.bank import GLITCH_LIKE_CHIRP_MASS, TemplateBank
from chirpsift.infer.compression.correlation import get_correlator
from chirpsift.infer.compression.filters import KNOTS, DetectorFilter, get_grid_tables
from chirpsift.jit import compile_kernel
from chirpsift.simulator.detectors import DetectorNetwork
from chirpsift.simulator.simd import (
    LANE_COUNT,
    VECTOR_SIZE,
    build_zero_vector,
    load_vector,
    pack_vectors,
    store_vector,
)
from chirpsift.simulator.vector_math import ONE, ZERO, compute_rotation, scale_complex
from chirpsift.types import Array, Complex64Array, Float32Array, Indices

_FIRST_SHIFT, _SHIFT_STEP = -0.003, 0.006 / (LANE_COUNT - 1)  # s, of the time shifts that a refinement tries
_SHIFT_PHASORS = pack_vectors(np.exp(2j * np.pi * np.outer(_FIRST_SHIFT + _SHIFT_STEP * np.arange(LANE_COUNT), KNOTS)))
_KNOTS = KNOTS.astype(np.float32)
_TURNS_PER_RADIAN = np.float32(1 / math.tau)


class Candidate(NamedTuple):
    template: int  # index in the bank
    times: list[float]  # of the merger in each detector


class Coincidence(NamedTuple):
    """The score is the squared network SNR plus twice the template's log prior."""

    candidate: Candidate  # of the highest score
    template_scores: Float32Array  # the maximum for each template
    time_scores: Float32Array  # the maximum at every second time of the first detector


class TemplateSearch:
    """Matched filters over the search window for the templates `selected` of `bank.searched`, by increasing mass."""

    def __init__(self, bank: TemplateBank, selected: Indices, max_rank: int | None = None):
        """`max_rank` limits the basis, at a loss of SNR for the lightest templates."""
        arrays, domain = bank.arrays, bank.domain
        self.bank, self.selected, self.indices = bank, selected, arrays.searched[selected]
        self.masses, self.log_prior = arrays.chirp_mass[self.indices], 2 * arrays.log_share[selected]
        self.correlator = get_correlator(domain.grid, domain.search_window, domain.search_rate)
        basis, mixing, amplitudes_squared = _get_search_tables(bank)
        self.amplitudes_squared = amplitudes_squared[selected]
        # Heavy templates use only the first basis vectors, so they have a smaller matrix of their own.
        self.light_count = int(np.searchsorted(self.masses, GLITCH_LIKE_CHIRP_MASS, "right"))
        self.blocks = [
            _build_mixing_matrix(mixing[part, :max_rank])
            for part in np.split(selected, [self.light_count])
            if len(part)
        ]
        self.basis = basis[: max(map(len, self.blocks)) // VECTOR_SIZE]

    @cached_property
    def heavy_search(self) -> "TemplateSearch | None":
        """Of the templates that a glitch can resemble."""
        heavy = self.selected[self.light_count :]
        return TemplateSearch(self.bank, heavy) if len(heavy) else None

    def compute_snr_series(self, data: Sequence[Complex64Array], filters: Sequence[DetectorFilter]) -> Float32Array:
        """The squared SNR, shape (detectors, times, templates), of whitened data on the domain's grid."""
        node_count, time_count = self.basis.shape[1], len(self.correlator.times)
        projections = np.empty((len(data), time_count, len(self.basis), VECTOR_SIZE), np.float32)
        norms_squared = np.empty((len(data), len(self.indices)), np.float32)
        for i, (series, detector) in enumerate(zip(data, filters, strict=True)):
            self.correlator.write_series(series[:node_count] * detector.values[:node_count], self.basis, projections[i])
            self.amplitudes_squared.dot(detector.squared[:node_count], norms_squared[i])
        scales, first = 1 / (norms_squared + 1e-30), 0
        snr_squared = np.empty((len(data), time_count, len(self.indices)), np.float32)
        for matrix in self.blocks:
            snr = projections.reshape(len(data) * time_count, -1)[:, : len(matrix)] @ matrix
            _write_power(snr, scales, first, snr_squared)
            first += matrix.shape[1] // 2
        return snr_squared

    def find_coincidence(
        self, snr_squared: Float32Array, detectors: DetectorNetwork, uses_prior: bool = True
    ) -> Coincidence:
        """Maximise the score over templates, and over times within the light travel time from the first detector."""
        template_scores = np.empty((3, len(self.indices)), np.float32)
        time_scores, samples = np.empty(snr_squared.shape[1] // 2, np.float32), np.zeros(len(detectors), np.int64)
        max_lags = _get_max_lags(detectors, self.bank.domain.search_rate)
        log_prior = self.log_prior if uses_prior else np.zeros_like(self.log_prior)
        _compute_scores(snr_squared, log_prior, max_lags, template_scores, time_scores)
        template = int(template_scores[0].argmax())
        _find_coincident_samples(snr_squared, template, max_lags, samples)
        candidate = Candidate(self.indices.item(template), self.correlator.times[samples].tolist())
        return Coincidence(candidate, template_scores[0], time_scores)


@lru_cache(16)
def get_template_search(bank: TemplateBank, chirp_mass: tuple[float, float]) -> TemplateSearch:
    return TemplateSearch(bank, bank.select_templates(chirp_mass))


def refine_template(
    bank: TemplateBank, candidate: Candidate, data: Sequence[Complex64Array], filters: Sequence[DetectorFilter]
) -> tuple[Candidate, list[float]]:
    """Maximise the network SNR over the candidate's neighbours and nearby times. Also returns the squared SNRs."""
    arrays, tables, index = bank.arrays, filters[0].tables, candidate.template
    phase = tables.interpolate_spline(arrays.phase[index])
    heterodyned = [
        tables.compress_to_knots(tables.heterodyne(series * detector.values, time, phase))
        for series, detector, time in zip(data, filters, candidate.times, strict=True)
    ]
    weights = np.array([detector.squared_on_knots for detector in filters])
    neighbours = arrays.neighbours[index]
    peaks = np.empty((2, len(neighbours), len(data)))
    best = _match_neighbours(
        arrays.amplitude,
        arrays.phase,
        index,
        neighbours,
        arrays.lag[index],
        _KNOTS,
        _SHIFT_PHASORS,
        np.array(heterodyned),
        weights,
        np.empty(len(KNOTS), np.complex64),
        np.empty((len(data) * len(KNOTS) + 1, VECTOR_SIZE), np.float32),
        peaks,
    )
    (earliest, latest), (snr_squared, shifts) = bank.domain.search_window, peaks[:, best].tolist()
    times = [min(max(time + shift, earliest), latest) for time, shift in zip(candidate.times, shifts, strict=True)]
    return Candidate(neighbours.item(best), times), snr_squared


@lru_cache(4)
def _get_search_tables(bank: TemplateBank) -> tuple[Float32Array, Complex64Array, Float32Array]:
    """The packed basis, and each searched template's coefficients and squared amplitude on the basis's nodes."""
    arrays, tables = bank.arrays, get_grid_tables(bank.domain.grid)
    basis, mixing = (values.view(np.complex64)[..., 0] for values in (arrays.basis, arrays.mixing))
    spline_matrix = np.stack([tables.interpolate_spline(row) for row in np.eye(len(KNOTS), dtype=np.float32)])
    amplitudes = arrays.amplitude[arrays.searched] @ spline_matrix[:, : basis.shape[1]]
    return pack_vectors(basis), np.pad(mixing, ((0, 0), (0, -len(basis) % LANE_COUNT))), amplitudes**2


def _build_mixing_matrix(coefficients: Complex64Array) -> Float32Array:
    """The real matrix from packed projections to the real parts of the SNRs, followed by their imaginary parts."""
    groups = coefficients.T.reshape(-1, 1, LANE_COUNT, len(coefficients))
    groups = groups[: np.flatnonzero(groups.any((1, 2, 3))).max(initial=0) + 1]
    products = np.concatenate([groups, 1j * groups], 1).reshape(-1, len(coefficients))
    return np.concatenate([products.real, products.imag], 1)


@cache
def _get_max_lags(detectors: DetectorNetwork, rate: float) -> Indices:
    """The light travel time from the first detector to each, in samples."""
    locations = detectors.locations.numpy()
    return np.rint(np.linalg.norm(locations - locations[0], axis=1) * rate).astype(np.int64)


@compile_kernel
def _write_power(snr: Float32Array, scales: Float32Array, first: int, snr_squared: Float32Array) -> None:
    count, time_count = np.uint64(snr.shape[1] // 2), snr_squared.shape[1]
    for detector in range(len(snr_squared)):
        for time in range(time_count):
            row = detector * time_count + time
            for i in range(count):
                real, imaginary, column = snr[row, i], snr[row, count + i], np.uint64(first) + i
                snr_squared[detector, time, column] = (real * real + imaginary * imaginary) * scales[detector, column]


@compile_kernel
def _compute_scores(
    snr_squared: Float32Array, log_prior: Float32Array, max_lags: Indices, rows: Float32Array, time_scores: Float32Array
) -> None:
    """Writes each template's maximum to rows[0]. The other two rows are scratch space."""
    template_scores, scores, maxima = rows[0], rows[1], rows[2]
    template_scores[:] = -1e30
    for pair in range(len(time_scores)):
        for i in range(len(scores)):
            scores[i] = log_prior[i]
        for detector in range(len(snr_squared)):
            radius = (max_lags[detector] + 1) // 2
            maxima[:] = 0
            for other in range(max(pair - radius, 0), min(pair + radius + 1, len(time_scores))):
                even, odd = snr_squared[detector, 2 * other], snr_squared[detector, 2 * other + 1]
                for i in range(len(scores)):
                    maxima[i] = max(maxima[i], max(even[i], odd[i]))
            for i in range(len(scores)):
                scores[i] += maxima[i]
        peak = np.float32(-1e30)
        for i in range(len(scores)):
            template_scores[i], peak = max(template_scores[i], scores[i]), max(peak, scores[i])
        time_scores[pair] = peak


@compile_kernel
def _find_coincident_samples(snr_squared: Float32Array, template: int, max_lags: Indices, samples: Indices) -> None:
    time_count, best_total, best_time = snr_squared.shape[1], -1.0, 0
    for trial in range(time_count + 1):
        time, total = (trial if trial < time_count else best_time), 0.0  # the last trial writes the result
        for detector in range(len(samples)):
            peak = -ONE
            for other in range(max(time - max_lags[detector], 0), min(time + max_lags[detector] + 1, time_count)):
                if snr_squared[detector, other, template] > peak:
                    peak, samples[detector] = snr_squared[detector, other, template], other
            total += peak
        if total > best_total:
            best_total, best_time = total, time


@compile_kernel
def _match_neighbours(
    amplitudes: Float32Array,
    phases: Float32Array,
    index: int,
    neighbours: Indices,
    lags: Float32Array,
    knots: Float32Array,
    shift_phasors: Float32Array,
    heterodyned: Complex64Array,
    weights: Float32Array,
    ratio: Complex64Array,
    work: Float32Array,
    peaks: Array,
) -> int:
    """Write each neighbour's squared SNRs and time shifts to `peaks`, and return the best one's position.

    A Gaussian through three shifts interpolates each peak. `ratio` and `work` are scratch space.
    """
    knot_count, best, best_total, power = len(knots), 0, -1.0, work[len(work) - 1]
    for detector in range(len(heterodyned)):
        for k in range(knot_count):
            store_vector(work, detector * knot_count + k, load_vector(shift_phasors, k) * heterodyned[detector, k])
    for i in range(len(neighbours)):
        amplitude, phase, reference, lag, total = (
            amplitudes[neighbours[i]],
            phases[neighbours[i]],
            phases[index],
            lags[i],
            0.0,
        )
        for k in range(knot_count):
            turns = (reference[k] - phase[k]) * _TURNS_PER_RADIAN + lag * knots[k]
            ratio[k] = scale_complex(compute_rotation(turns), amplitude[k])
        for detector in range(len(heterodyned)):
            snr, other_snr, norm_squared = build_zero_vector(), build_zero_vector(), ZERO
            for k in range(knot_count):  # alternating between two sums halves the dependency between steps
                snr, other_snr = other_snr, snr + load_vector(work, detector * knot_count + k) * ratio[k]
            for k in range(knot_count):
                norm_squared += amplitude[k] * amplitude[k] * weights[detector, k]
            store_vector(power, 0, snr + other_snr)
            middle = 0
            for lane in range(LANE_COUNT):
                value = power[lane] * power[lane] + power[LANE_COUNT + lane] * power[LANE_COUNT + lane]
                power[lane] = max(value / (norm_squared + np.float32(1e-30)), np.float32(1e-10))
                middle = lane if power[lane] > power[middle] else middle
            middle = min(max(middle, 1), LANE_COUNT - 2)
            before, after = math.log(power[middle - 1] / power[middle]), math.log(power[middle + 1] / power[middle])
            slope, curvature = (after - before) / 2, after + before
            offset = min(max(-slope / min(curvature, -1e-6), -1.0), 1.0)
            peaks[0, i, detector] = power[middle] * math.exp(offset * (slope + offset * curvature / 2))
            peaks[1, i, detector] = lag + _FIRST_SHIFT + (middle + offset) * _SHIFT_STEP
            total += peaks[0, i, detector]
        if total > best_total:
            best, best_total = i, total
    return best
