"""The zero-phase Butterworth high-pass filter that removes seismic noise before any transform."""

import math

import numpy as np

from chirpsift.jit import NO_RUNTIME, compile_with_cache
from chirpsift.types import Array

_ORDER = 8  # four second-order sections, as in `_filter_in_place`
_CORNER_RATIO = 0.65  # of the corner frequency to the band's lower edge
_PADDING = 0.25  # s of odd extension at each end


def apply_highpass(values: Array, low: float, rate: float) -> Array:
    """Filter forwards and backwards, as `scipy.signal.sosfiltfilt` does. It is flat to 0.1% above `low` Hz."""
    corner, count = _warp_frequency(_CORNER_RATIO * low, rate), min(round(_PADDING * rate), len(values) - 1)
    damping = 2 * corner * np.sin(np.pi * (np.arange(_ORDER // 2) + 0.5) / _ORDER)
    scales = 1 / (1 + damping + corner**2)
    feedback = np.stack([2 * (1 - corner**2) * scales, (damping - 1 - corner**2) * scales], 1)
    before, after = 2 * values[0] - values[count:0:-1], 2 * values[-1] - values[-2 : -count - 2 : -1]
    padded = np.concatenate([before, values, after], dtype=float)
    for first, step in ((0, 1), (len(padded) - 1, -1)):
        _filter_in_place(padded, first, step, math.prod(scales), tuple(feedback.ravel().tolist()))
    return padded[count : count + len(values)]


def compute_highpass_gain(frequencies: Array, low: float, rate: float) -> Array:
    """The response of `apply_highpass`."""
    return 1 / (1 + (_warp_frequency(_CORNER_RATIO * low, rate) / np.tan(np.pi / rate * frequencies)) ** (2 * _ORDER))


def _warp_frequency(frequency: float, rate: float) -> float:
    return math.tan(math.pi * frequency / rate)


# Reassociation would lengthen the dependency between consecutive samples.
@compile_with_cache(**NO_RUNTIME | {"fastmath": {"contract"}}, nogil=True)
def _filter_in_place(values: Array, first: int, step: int, gain: float, feedback: tuple[float, ...]) -> None:
    """Direct form II, from the steady state for a constant input. Every section has a double zero at 0 Hz."""
    a1, a2, b1, b2, c1, c2, d1, d2 = feedback
    p1 = p2 = values[first] / (1 - a1 - a2)
    q1 = q2 = r1 = r2 = s1 = s2 = 0.0
    for i in range(len(values)):
        index = np.uint64(first + i * step)
        p = values[index] + a2 * p2 + a1 * p1
        q = (p - p1) - (p1 - p2) + b2 * q2 + b1 * q1
        r = (q - q1) - (q1 - q2) + c2 * r2 + c1 * r1
        s = (r - r1) - (r1 - r2) + d2 * s2 + d1 * s1
        values[index] = gain * ((s - s1) - (s1 - s2))
        p1, p2, q1, q2, r1, r2, s1, s2 = p, p1, q, q1, r, r1, s, s1
