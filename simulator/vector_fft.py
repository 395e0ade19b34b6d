"""Single-precision FFTs that use every SIMD lane. They are several times faster than SciPy's and torch's.

`transform_vectors` transforms LANE_COUNT series at once. A first pass splits one long series into as many.
"""

import math
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from scipy import fft

from chirpsift.jit import compile_kernel
from chirpsift.simulator.simd import (
    LANE_COUNT,
    build_zero_vector,
    get_workspace,
    interleave_parts,
    load_vector,
    pack_vectors,
    store_vector,
)
from chirpsift.simulator.vector_math import HALF, scale_complex
from chirpsift.types import Array, Complex64Array, Float32Array, Indices

_RADICES = (4, 2, 3, 5)
_LANE_RADICES = (8, 7, 6, 5, 4, 13, 11, 14)  # by decreasing speed
_MIN_VECTORISED_SIZE = 512
_BLOCK_LENGTH = 400  # vectors that fit the L1 cache
_I = np.complex64(1j)
_SIN_60 = np.complex64(1j * math.sin(math.tau / 3))
_COS_72, _COS_144 = (np.float32(math.cos(math.tau * k / 5)) for k in (1, 2))
_SIN_72, _SIN_144 = (np.complex64(1j * math.sin(math.tau * k / 5)) for k in (1, 2))


class FftPlan(NamedTuple):
    """An in-place decimation-in-frequency FFT, whose output is in digit-reversed order."""

    passes: Indices  # rows of (first vector, stop vector, transform length, radix, first twiddle factor)
    twiddles: Complex64Array
    positions: Indices  # of each output sample


def find_fast_length(minimum: int) -> int:
    """The smallest length from `minimum` that `get_fft_plan` accepts."""
    return fft.next_fast_len(minimum, real=True)


@lru_cache(64)
def get_fft_plan(length: int) -> FftPlan:
    if find_fast_length(length) != length:
        raise ValueError(f"length={length} has a prime factor above 5.")
    passes, twiddles, positions, remainder = [], [np.empty(0)], np.zeros(1, np.int64), length
    block_length = length
    while remainder > 1:
        radix = next(radix for radix in _RADICES if remainder % radix == 0)
        block_length = remainder if block_length > _BLOCK_LENGTH else block_length
        offset, stride = sum(map(len, twiddles)), remainder // radix
        passes += [(first, first + block_length, remainder, radix, offset) for first in range(0, length, block_length)]
        twiddles.append(np.exp(2j * np.pi / remainder * np.outer(np.arange(stride), np.arange(1, radix))).ravel())
        positions, remainder = np.add.outer(stride * np.arange(radix), positions).ravel(), stride
    passes.sort(key=lambda row: (row[0], -row[2]))  # depth first, so that a block stays in the cache
    return FftPlan(np.array(passes, np.int64).reshape(-1, 5), np.concatenate(twiddles).astype(np.complex64), positions)


@compile_kernel
def transform_vectors(work: Float32Array, passes: Indices, twiddles: Complex64Array) -> None:
    """Replace each lane x of `work`, shape (groups, length, VECTOR_SIZE), by sum_n x[n] exp(2 pi i n k / length)."""
    for index in range(len(work) * len(passes)):
        offset, row = index // len(passes) * work.shape[1], passes[index % len(passes)]
        length, radix = row[2], row[3]
        step = length // radix
        for first in range(offset + row[0], offset + row[1], length):
            w = np.uint64(row[4])  # an unsigned index needs no test for a negative value
            for i in range(first, first + step):
                a, b = load_vector(work, i), load_vector(work, i + step)
                if radix == 4:
                    c, d = load_vector(work, i + 2 * step), load_vector(work, i + 3 * step)
                    a, b, c, d = a + c, b + d, a - c, (b - d) * _I
                    store_vector(work, i, a + b)
                    store_vector(work, i + step, (c + d) * twiddles[w])
                    store_vector(work, i + 2 * step, (a - b) * twiddles[w + np.uint64(1)])
                    store_vector(work, i + 3 * step, (c - d) * twiddles[w + np.uint64(2)])
                elif radix == 2:
                    store_vector(work, i, a + b)
                    store_vector(work, i + step, (a - b) * twiddles[w])
                elif radix == 3:
                    c = load_vector(work, i + 2 * step)
                    even, odd = a - (b + c) * HALF, (b - c) * _SIN_60
                    store_vector(work, i, a + b + c)
                    store_vector(work, i + step, (even + odd) * twiddles[w])
                    store_vector(work, i + 2 * step, (even - odd) * twiddles[w + np.uint64(1)])
                else:
                    c, d = load_vector(work, i + 2 * step), load_vector(work, i + 3 * step)
                    e = load_vector(work, i + 4 * step)
                    b, c, d, e = b + e, c + d, c - d, b - e
                    store_vector(work, i, a + b + c)
                    even, odd = a + b * _COS_72 + c * _COS_144, e * _SIN_72 + d * _SIN_144
                    store_vector(work, i + step, (even + odd) * twiddles[w])
                    store_vector(work, i + 4 * step, (even - odd) * twiddles[w + np.uint64(3)])
                    even, odd = a + b * _COS_144 + c * _COS_72, e * _SIN_144 - d * _SIN_72
                    store_vector(work, i + 2 * step, (even + odd) * twiddles[w + np.uint64(1)])
                    store_vector(work, i + 3 * step, (even - odd) * twiddles[w + np.uint64(2)])
                w += np.uint64(radix - 1)


def compute_fft(series: np.ndarray) -> np.ndarray:
    """As `scipy.fft.fft`."""
    return _transform_series(series, False)


def compute_ifft(spectrum: np.ndarray) -> np.ndarray:
    """As `scipy.fft.ifft`."""
    return _transform_series(spectrum, True)


def compute_rfft(series: Float32Array | Array, bin_count: int) -> np.ndarray:
    """As `scipy.fft.rfft`, for one contiguous series, cropped or zero-padded to `bin_count` bins."""
    spectrum = np.zeros(bin_count, np.result_type(series, np.complex64))
    available = spectrum[: len(series) // 2 + 1]
    if len(series) % 2 or series.dtype != np.float32:
        available[:] = fft.rfft(series)[:bin_count]
    else:
        _separate_real_spectrum(compute_fft(series.view(np.complex64)), _get_half_turn(len(series) // 2), available)
    return spectrum


def _transform_series(series: np.ndarray, is_inverse: bool) -> np.ndarray:
    size = series.shape[-1]
    if series.dtype != np.complex64 or not (radix := _choose_lane_radix(size)):
        return fft.ifft(series) if is_inverse else fft.fft(series)
    matrix, twiddles, positions = _get_lane_pass(size, radix, is_inverse)
    plan, work = get_fft_plan(size // radix), get_workspace(len(matrix), size // radix)
    result = np.empty(series.size + LANE_COUNT, np.complex64)  # unused lanes are written beyond each row
    for i, row in enumerate(series.reshape(-1, size)):
        _apply_lane_pass(np.ascontiguousarray(row), matrix, twiddles, work)
        transform_vectors(work, plan.passes, plan.twiddles)
        _unpack_vectors(work, positions, radix, result[i * size :].view(np.float32))
    return result[: series.size].reshape(series.shape)


@cache
def _choose_lane_radix(size: int) -> int:
    """The radix of a first pass that leaves a fast length, or 0 if there is none or SciPy is as fast."""
    radices = (
        radix for radix in _LANE_RADICES if size % radix == 0 and find_fast_length(size // radix) == size // radix
    )
    return next(radices, 0) if size >= _MIN_VECTORISED_SIZE else 0


@lru_cache(16)
def _get_lane_pass(size: int, radix: int, is_inverse: bool) -> tuple[Float32Array, Float32Array, Indices]:
    """The DFT matrix and the twiddle factors of a first pass whose outputs are lanes, and the result's positions."""
    (sign, scale), length = (1, 1 / size) if is_inverse else (-1, 1), size // radix
    angles = np.arange(radix)[:, None] * (sign * 2j * np.pi / radix)
    return (
        pack_vectors(scale * np.exp(angles * np.arange(radix))),
        pack_vectors(np.exp(angles * np.arange(length) / length)),
        get_fft_plan(length).positions[sign * np.arange(length)],
    )


@lru_cache(16)
def _get_half_turn(length: int) -> Complex64Array:
    return np.exp(-1j * np.pi * (np.arange(length + 1) / length + 0.5)).astype(np.complex64)


@compile_kernel
def _apply_lane_pass(series: Complex64Array, matrix: Float32Array, twiddles: Float32Array, work: Float32Array) -> None:
    length, radix = work.shape[1], matrix.shape[1]
    for group in range(len(work)):
        for k in range(length):
            total = build_zero_vector()
            for part in range(radix):
                total = total + load_vector(matrix, group * radix + part) * series[np.uint64(part * length + k)]
            store_vector(work, group * length + k, total * load_vector(twiddles, group * length + k))


@compile_kernel
def _unpack_vectors(work: Float32Array, positions: Indices, radix: int, result: Float32Array) -> None:
    for k in range(len(positions)):
        for group in range(len(work)):
            vector = interleave_parts(load_vector(work, group * len(positions) + positions[k]))
            store_vector(result[np.uint64(2 * k * radix) :], group, vector)


@compile_kernel
def _separate_real_spectrum(packed: Complex64Array, twiddles: Complex64Array, spectrum: Complex64Array) -> None:
    """`packed` is the FFT of the even samples plus i times the odd ones."""
    length = len(packed)
    for k in range(1, min(len(spectrum), length)):
        value, mirrored = packed[np.uint64(k)], packed[np.uint64(length - k)].conjugate()
        spectrum[np.uint64(k)] = scale_complex(value + mirrored + (value - mirrored) * twiddles[np.uint64(k)], HALF)
    spectrum[0] = packed[0].real + packed[0].imag
    if len(spectrum) > length:
        spectrum[length] = packed[0].real - packed[0].imag
