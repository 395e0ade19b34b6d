"""Correlation over time of one series with many filters, which share the lanes of an FFT."""

import math
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

from chirpsift.jit import compile_kernel
from chirpsift.simulator.data.grid import Band, Grid
from chirpsift.simulator.simd import (
    LANE_COUNT,
    build_zero_vector,
    find_max_power,
    get_workspace,
    load_vector,
    multiply_parts,
    store_vector,
)
from chirpsift.simulator.vector_fft import FftPlan, find_fast_length, get_fft_plan, transform_vectors
from chirpsift.simulator.vector_math import ZERO
from chirpsift.types import Array, Complex64Array, Float32Array, Indices


@dataclass(frozen=True, eq=False)
class Correlator:
    """Computes the sum over frequency of series * filter * exp(2 pi i f t), up to a phase, at `times`.

    Filters are packed by `pack_vectors`. They may end below the grid's highest frequency.
    """

    plan: FftPlan
    resampling: Complex64Array  # (nodes of the finer bands, their nodes at the last band's spacing), block diagonal
    block_columns: Indices  # the first and the stop column of each row's block
    times: Array  # s
    positions: Indices  # of `times` in the FFT's output
    storage_order: Indices  # sorts `positions`

    def write_series(self, series: Complex64Array, filters: Float32Array, result: Float32Array) -> None:
        """`result` has shape (times, filter groups, VECTOR_SIZE)."""
        _gather_samples(self._transform(series, filters), self.positions, result)

    def find_peak(self, series: Complex64Array, filters: Float32Array, norms: Float32Array) -> tuple[float, int, float]:
        """The largest magnitude over `norms` within one group of filters, with its filter's index and its time."""
        work = self._transform(series, filters)
        power, lane, index = _find_peak(work, self.positions, self.storage_order, 1 / np.concatenate([norms, norms]))
        return math.sqrt(power), lane, self.times.item(index)

    def _transform(self, series: Complex64Array, filters: Float32Array) -> Float32Array:
        if not len(series) == filters.shape[1] >= len(self.resampling):
            raise ValueError(f"A series of {len(series)} nodes does not match filters of shape {filters.shape}.")
        work = get_workspace(len(filters), len(self.plan.positions))
        _fill_products(series, filters, self.resampling, self.block_columns, work)
        transform_vectors(work, self.plan.passes, self.plan.twiddles)
        return work


@lru_cache(64)
def get_correlator(grid: Grid, window: tuple[float, float], rate: float) -> Correlator:
    """The times span `window`, in seconds, at `rate` Hz or slightly above."""
    period = grid.bands[-1].duration
    length = find_fast_length(round(rate * period))
    plan, first = get_fft_plan(length), round(window[0] * length / period)
    samples = np.arange(first, max(round(window[1] * length / period), first + 1))
    positions = plan.positions[samples % length]
    return Correlator(plan, *_get_resampling(grid), samples * (period / length), positions, positions.argsort())


@cache
def _get_resampling(grid: Grid) -> tuple[Complex64Array, Indices]:
    """The matrix that resamples the finer bands to the last band's frequency spacing, and so to its duration."""
    *bands, last = grid.bands
    targets = [Band(band.low, band.high, last.duration, last.end) for band in bands]
    matrix = np.zeros((sum(band.size for band in bands), sum(band.size for band in targets)), np.complex64)
    columns, row, column = np.zeros((len(matrix), 2), np.int64), 0, 0
    for band, target in zip(bands, targets, strict=True):
        block = target.crop(np.eye(band.size)) * math.sqrt(band.duration / last.duration)
        matrix[row : row + band.size, column : column + target.size] = block
        columns[row : row + band.size] = column, column + target.size
        row, column = row + band.size, column + target.size
    return matrix, columns


@compile_kernel
def _fill_products(
    series: Complex64Array, filters: Float32Array, resampling: Complex64Array, columns: Indices, work: Float32Array
) -> None:
    input_count, output_count = resampling.shape
    length, node_count = work.shape[1], filters.shape[1]
    copy_count = min(node_count - input_count, length - output_count)
    for group in range(len(work)):
        source, target = group * node_count, group * length
        for j in range(output_count):
            store_vector(work, target + j, build_zero_vector())
        for i in range(input_count):
            product = load_vector(filters, source + i) * series[i]
            for j in range(columns[i, 0], columns[i, 1]):
                store_vector(work, target + j, load_vector(work, target + j) + product * resampling[i, np.uint64(j)])
        for i in range(copy_count):
            product = load_vector(filters, source + input_count + i) * series[np.uint64(input_count + i)]
            store_vector(work, target + output_count + i, product)
        for j in range(output_count + copy_count, length):
            store_vector(work, target + j, build_zero_vector())


@compile_kernel
def _gather_samples(work: Float32Array, positions: Indices, result: Float32Array) -> None:
    for i in range(len(positions)):
        for group in range(len(work)):
            store_vector(result, i * len(work) + group, load_vector(work, group * work.shape[1] + positions[i]))


@compile_kernel
def _find_peak(work: Float32Array, positions: Indices, order: Indices, scales: Float32Array) -> tuple[float, int, int]:
    peak, peak_index, scale = ZERO, 0, load_vector(scales, 0)
    for i in range(len(order)):
        power = find_max_power(multiply_parts(load_vector(work, positions[np.uint64(order[i])]), scale))
        if power > peak:
            peak, peak_index = power, order[i]
    peak, peak_lane, position = ZERO, 0, positions[peak_index]
    for lane in range(LANE_COUNT):
        real, imaginary = work[0, position, lane] * scales[lane], work[0, position, LANE_COUNT + lane] * scales[lane]
        if real * real + imaginary * imaginary > peak:
            peak, peak_lane = real * real + imaginary * imaginary, lane
    return peak, peak_lane, peak_index
