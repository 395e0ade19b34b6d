"""Periodograms of many frames of a series, two in each SIMD lane of an FFT."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from chirpsift.jit import compile_kernel
from chirpsift.simulator.data.grid import STRAIN_UNIT
from chirpsift.simulator.data.strain import Strain
from chirpsift.simulator.simd import VECTOR_SIZE, get_workspace, load_vector, multiply_parts, store_vector, swap_parts
from chirpsift.simulator.vector_fft import find_fast_length, get_fft_plan, transform_vectors
from chirpsift.types import Array, Float32Array, Indices

HANN, BLACKMAN = (0.5, -0.5), (0.42, -0.5, 0.08)  # the coefficients of a window's cosine series
POWER_UNIT = STRAIN_UNIT**2  # 1/Hz
_MIN_POWER = 1e-25  # in POWER_UNIT, so that a frame of zeros has a logarithm
_CHUNK_LENGTH = 4096  # vectors that fit the L2 cache


class FrameWindow(NamedTuple):
    coefficients: tuple[float, ...]
    size: int  # samples. A frame is padded if this is not a fast FFT length

    def get_frequencies(self, rate: float) -> Array:
        length = find_fast_length(self.size)
        return np.arange(length // 2 + 1) * (rate / length)


def compute_periodograms(strain: Strain, starts: Indices, window: FrameWindow, bins: slice) -> Float32Array:
    """In POWER_UNIT and positive, shape (bins, frames), of the frames that begin at the samples `starts`."""
    if starts.min() < 0 or starts.max() + window.size > len(strain.values):
        raise ValueError(f"Frames of {window.size} samples from {starts} exceed {len(strain.values)} samples.")
    length = find_fast_length(window.size)
    plan, weights = get_fft_plan(length), _build_scaled_window(window, strain.rate)
    first_bin, stop_bin, _ = bins.indices(length // 2 + 1)
    lane_starts = np.concatenate([starts, np.full(-len(starts) % VECTOR_SIZE, starts[-1])]).reshape(-1, VECTOR_SIZE)
    power, chunk_size = np.empty((stop_bin - first_bin, lane_starts.size), np.float32), max(_CHUNK_LENGTH // length, 1)
    for first in range(0, len(lane_starts), chunk_size):
        chunk = lane_starts[first : first + chunk_size]
        work = get_workspace(len(chunk), length)
        _load_frames(np.ascontiguousarray(strain.values, float), chunk, weights, work)
        work[:, window.size :] = 0
        transform_vectors(work, plan.passes, plan.twiddles)
        _write_powers(work, plan.positions, first_bin, first, power)
    power += _MIN_POWER
    return power[:, : len(starts)]


@lru_cache(8)
def _build_scaled_window(window: FrameWindow, rate: float) -> Array:
    """The periodic window, with the scale that makes the result of `_write_powers` a one-sided PSD in POWER_UNIT."""
    angles = np.arange(window.size) * (2 * np.pi / window.size)
    values = np.cos(np.outer(angles, range(len(window.coefficients)))) @ window.coefficients
    return values / np.sqrt(2 * POWER_UNIT * rate * (values @ values))


@compile_kernel
def _load_frames(values: Array, starts: Indices, window: Array, work: Float32Array) -> None:
    for group in range(len(starts)):
        for i in range(len(window)):
            weight = window[i]
            for lane in range(VECTOR_SIZE):
                work[group, i, lane] = values[np.uint64(starts[group, lane] + i)] * weight


@compile_kernel
def _write_powers(
    work: Float32Array, positions: Indices, first_bin: int, first_group: int, power: Float32Array
) -> None:
    """Separate the frames in the real parts from those in the imaginary parts, by their symmetry in frequency."""
    length, group_count = len(positions), power.shape[1] // VECTOR_SIZE
    for group in range(len(work)):
        for i in range(len(power)):
            value = load_vector(work, group * length + positions[first_bin + i])
            mirrored = load_vector(work, group * length + positions[-first_bin - i])
            total, difference = value + mirrored, value - mirrored
            squares = multiply_parts(total, total) + swap_parts(multiply_parts(difference, difference))
            store_vector(power, i * group_count + first_group + group, squares)
