"""Operations of the matched filter on one detector's series: waveforms from knots, and compression to knots."""

import math
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from chirpsift.jit import compile_kernel
from chirpsift.simulator.data.grid import DEFAULT_BAND, Grid
from chirpsift.simulator.splines import compute_curvature_matrix
from chirpsift.simulator.vector_math import ONE, ZERO, compute_rotation, scale_complex
from chirpsift.types import Array, Complex64Array, Float32Array, Indices

KNOTS = np.geomspace(*DEFAULT_BAND, 80)
"""Frequencies in Hz that resolve a template after the data are heterodyned by its phase."""

_CURVATURE_MATRIX = (compute_curvature_matrix(np.arange(len(KNOTS), dtype=float), False) / 6).astype(np.float32)


@dataclass(frozen=True, eq=False)
class GridTables:
    """A grid's frequencies, and their positions between KNOTS."""

    grid: Grid
    frequencies: Array
    log_frequencies: Float32Array
    knot_starts: Indices  # the first node from each knot. The last entry is the number of nodes
    knot_fractions: Float32Array  # of the distance in ln frequency to the next knot
    zero_phase: Float32Array

    def interpolate_spline(self, values: Float32Array) -> Float32Array:
        """The not-a-knot cubic spline in ln frequency through `values` on KNOTS."""
        result = np.empty(len(self.frequencies), np.float32)
        _evaluate_spline(values, _CURVATURE_MATRIX.dot(values), self.knot_starts, self.knot_fractions, result)
        return result

    def compress_to_knots(self, series: Complex64Array) -> Complex64Array:
        """Coefficients c with sum(c * g(KNOTS)) = sum(series * g(frequencies)) for a smooth g."""
        coefficients = np.zeros(len(KNOTS), np.complex64)
        _sum_between_knots(series, self.knot_starts, self.knot_fractions, coefficients)
        return coefficients

    def heterodyne(self, series: Complex64Array, time: float, phase: Float32Array | None = None) -> Complex64Array:
        """`series` times exp(2 pi i f time - i phase). It may end below the grid's highest frequency."""
        result = np.empty(len(series), np.complex64)
        _heterodyne(series, self.frequencies, time, self.zero_phase if phase is None else phase, result)
        return result


@cache
def get_grid_tables(grid: Grid) -> GridTables:
    frequencies = grid.frequencies.numpy()
    position = np.interp(np.log(frequencies), np.log(KNOTS), np.arange(len(KNOTS)))
    knot = position.astype(int).clip(max=len(KNOTS) - 2)
    return GridTables(
        grid,
        frequencies,
        np.log(frequencies).astype(np.float32),
        np.searchsorted(knot, np.arange(len(KNOTS))),
        (position - knot).astype(np.float32),
        np.zeros(len(frequencies), np.float32),
    )


class DetectorFilter:
    """One detector's whitening filter on a grid."""

    def __init__(self, grid: Grid, values: np.ndarray):
        self.tables, self.values = get_grid_tables(grid), np.ascontiguousarray(values, np.float32)
        self.squared = self.values * self.values

    @cached_property
    def is_observing(self) -> bool:
        return bool(self.values[0] > 0 or self.values.any())

    @cached_property
    def squared_on_knots(self) -> Float32Array:
        return self.tables.compress_to_knots(self.squared.astype(np.complex64)).real.copy()

    def compute_unit_waveform(
        self, amplitude: Float32Array, time: float, phase: Float32Array | None = None
    ) -> tuple[Complex64Array, float]:
        """Whiten and normalise max(amplitude, 0) exp(i phase - 2 pi i f time). Also returns its norm."""
        tables, waveform = self.tables, np.empty(len(self.values), np.complex64)
        phase = tables.zero_phase if phase is None else phase
        return waveform, _fill_unit_waveform(amplitude, self.values, tables.frequencies, time, phase, waveform)


@compile_kernel
def _evaluate_spline(
    values: Float32Array, curvatures: Float32Array, starts: Indices, fractions: Float32Array, result: Float32Array
) -> None:
    for knot in range(len(values) - 1):
        value, before, after = values[knot], curvatures[knot], curvatures[knot + 1]
        slope = values[knot + 1] - value
        for i in range(np.uint64(starts[knot]), np.uint64(starts[knot + 1])):
            x = fractions[i]
            result[i] = value + x * (slope + (x - ONE) * (before * (ONE + ONE - x) + after * (ONE + x)))


@compile_kernel
def _sum_between_knots(series: Complex64Array, starts: Indices, fractions: Float32Array, sums: Complex64Array) -> None:
    for knot in range(len(sums) - 1):
        total = upper = np.complex64(0)
        for i in range(np.uint64(starts[knot]), np.uint64(starts[knot + 1])):
            total += series[i]
            upper += scale_complex(series[i], fractions[i])
        sums[knot] += total - upper
        sums[knot + 1] = upper


@compile_kernel
def _heterodyne(
    series: Complex64Array, frequencies: Array, time: float, phase: Float32Array, result: Complex64Array
) -> None:
    for i in range(len(series)):
        result[i] = series[i] * compute_rotation(frequencies[i] * time - phase[i] * (1 / math.tau))


@compile_kernel
def _fill_unit_waveform(
    amplitude: Float32Array,
    whitening_filter: Float32Array,
    frequencies: Array,
    time: float,
    phase: Float32Array,
    waveform: Complex64Array,
) -> float:
    total = ZERO
    for i in range(len(waveform)):
        value = max(amplitude[i], ZERO) * whitening_filter[i]
        total += value * value
    norm = math.sqrt(total)
    scale = np.float32(1 / norm) if norm > 0 else ZERO
    for i in range(len(waveform)):
        rotation = compute_rotation(phase[i] * (1 / math.tau) - frequencies[i] * time)
        waveform[i] = scale_complex(rotation, max(amplitude[i], ZERO) * whitening_filter[i] * scale)
    return norm
