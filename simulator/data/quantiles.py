"""Quantiles without the overhead of NumPy's and SciPy's general functions."""

import math

import numpy as np

from chirpsift.jit import compile_kernel
from chirpsift.types import Array, Float32Array


def compute_quantile(values: np.ndarray, probability: float) -> float:
    """As `np.quantile`, for one finite series. It is NaN if `values` is empty."""
    if not len(values):
        return math.nan
    ordered, position = np.sort(values), probability * (len(values) - 1)
    lower, upper = ordered.item(math.floor(position)), ordered.item(math.ceil(position))
    return lower + (upper - lower) * (position % 1)


def compute_running_median(values: Array, width: int) -> Array:
    """The median of an odd `width` of positive values around each, to single precision. The ends are mirrored."""
    scale = 1e-12 * values.max()
    padded = np.pad((values / scale).clip(min=1e-37).astype(np.float32), width // 2, "reflect")
    windows, medians = np.full((2, -(-width // 32) * 32 + 2), 3e38, np.float32), np.empty(len(values))
    windows[:, 0], windows[0, 1 : width + 1] = 0, np.sort(padded[:width])
    _slide_sorted_window(padded, width, windows, medians)
    return medians * scale


@compile_kernel
def _slide_sorted_window(values: Float32Array, width: int, windows: Float32Array, medians: Array) -> None:
    """The two rows of `windows` alternate in holding the sorted window, between values below and above all others."""
    for step in range(len(medians)):
        source, target = windows[step % 2], windows[1 - step % 2]
        medians[step] = source[1 + width // 2]
        leaving, entering = values[step], values[min(step + width, len(values) - 1)]
        for i in range(len(source) - 2):
            below, value, above = source[i], source[i + 1], source[i + 2]
            lower, upper = (below if below < leaving else value), (value if value < leaving else above)
            target[i + 1] = min(max(entering, lower), upper)
