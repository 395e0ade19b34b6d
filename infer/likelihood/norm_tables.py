"""A signal's norm beside marginalised glitches, which depends on its arrival time, inside the extrinsic integral."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from chirpsift.infer.likelihood.kernels import KernelTables, compute_response_terms, jit_inline
from chirpsift.types import Array, Float32Array, Indices

GRAM_STRIDE = 2  # samples of the SNR series for each Gram matrix


class NormTables(NamedTuple):
    """The integral's own Gram matrices are those at one time, and its SNR series are divided by `scales`."""

    scales: Float32Array  # (samples, detectors, times): the approximate norm, over that at that one time
    grams: NDArray[np.complex64]  # (samples, detectors, window + 1, templates, templates), the integral's own last
    first_indices: Indices  # (samples, detectors): the window's start in units of GRAM_STRIDE, or -1 without one

    @classmethod
    def build_empty(cls, count: int) -> Self:
        """For norms that are constant."""
        grams = np.empty((count, 0, 0, 0, 0), np.complex64)
        return cls(np.empty((count, 0, 0), np.float32), grams, np.empty((count, 0), np.int64))


@jit_inline
def _interpolate_scale(scales: Float32Array, detector: int, position: float) -> float:
    index = min(max(int(position), 0), scales.shape[1] - 2)
    return scales[detector, index] + (position - index) * (scales[detector, index + 1] - scales[detector, index])


@jit_inline
def scale_responses(responses: Array, scales: Float32Array, tables: KernelTables, time: float) -> None:
    """Multiply each detector's antenna patterns by its scale at its arrival time."""
    for d in range(len(scales)):
        scale = _interpolate_scale(scales, d, (time + responses[d, 2] - tables.start_time) / tables.time_step)
        responses[d, 0], responses[d, 1] = scale * responses[d, 0], scale * responses[d, 1]


@jit_inline
def compute_norm_changes(
    responses: Array, norm_tables: tuple, tables: KernelTables, time: float, factors: Array, phase_index: int
) -> tuple[float, float, float]:
    """What the Gram matrices at the arrival times add to the terms p, q and r of `compute_response_terms`.

    `responses` are scaled, `norm_tables` has one sample's fields, and `factors` is as in a `PhaseGrid`.
    """
    scales, grams, first_indices = norm_tables
    p = q = r = 0.0
    for d in range(len(grams)):
        position = (time + responses[d, 2] - tables.start_time) / tables.time_step
        offset, last = position / GRAM_STRIDE - first_indices[d], grams.shape[1] - 1
        if first_indices[d] < 0 or not 0 <= offset < last - 1:
            continue
        index, inverse = int(offset), 1 / _interpolate_scale(scales, d, position) ** 2
        plus = cross = overlap = 0.0
        for m in range(grams.shape[2] // 2):
            for n in range(grams.shape[2] // 2):
                factor = 1 + 0j
                if m != n:
                    factor = complex(factors[m, 0, phase_index], -factors[m, 1, phase_index])
                    factor *= complex(factors[n, 0, phase_index], factors[n, 1, phase_index])
                for k in range(3):
                    row = index + k if k < 2 else last
                    weight = inverse * (1 - abs(offset - row)) if k < 2 else -1.0
                    plus += weight * (factor * grams[d, row, 2 * m, 2 * n]).real
                    cross += weight * (factor * grams[d, row, 2 * m + 1, 2 * n + 1]).real
                    overlap += weight * (factor * grams[d, row, 2 * m, 2 * n + 1]).real
        terms = compute_response_terms(responses[d, 0], responses[d, 1], 0j, 0j, (plus, cross, overlap))
        p, q, r = p + terms[2], q + terms[3], r + terms[4]
    return p, q, r
