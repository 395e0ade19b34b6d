"""The numba decorators, lookup tables and primitives of the extrinsic marginalisation."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from chirpsift.jit import FAST_MATH, NO_RUNTIME
from chirpsift.types import Array

jit = njit(**FAST_MATH)
jit_without_allocation = njit(**NO_RUNTIME)
jit_inline = njit(**NO_RUNTIME, forceinline=True)


class KernelTables(NamedTuple):
    """The extrinsic prior, and the time axis of the SNR series. Times are in seconds from the trigger.

    The sky table's rows are cells of equal prior probability, on a grid of the quantiles of longitude and latitude in
    the prior's frame. It is sorted by lag, which is the delay from detector 0 to `second_detector` in time bins, and
    then by azimuth on that lag's ring. Distances are in REFERENCE_DISTANCE.
    """

    start_time: float  # of the series' first sample
    time_step: float
    carrier: float  # Hz: the series are demodulated at this frequency
    bins_per_step: int
    second_detector: int  # 1, or 0 if there is only one detector
    locations: Array  # (detectors, 3), in light seconds
    response_tensors: Array  # (detectors, 3, 3)
    sky_rotation: Array  # (3, 3): from the prior's frame to the Earth-fixed one
    time_location: Array  # (3,), in light seconds: where the prior on time applies
    sky_quantiles: Array  # (2, steps + 1): longitude and sin latitude at equal steps of their CDFs
    cell_corners: NDArray[np.int32]  # (rows, 2): each cell's lower edges, in cells
    cell_size: tuple[float, float]  # in steps of `sky_quantiles`
    other_responses: NDArray[np.float32]  # (detectors after the first two, rows, 5): see `_add_other_detector`
    min_lag: int
    lag_starts: NDArray[np.int64]  # the first row of each lag, then the number of sky positions
    sector_antenna: Array  # (lags, 2 * detectors, sectors): `antenna` at the centres of equal sectors of each ring
    psi: Array  # (quantiles, 3): psi, cos 2 psi, sin 2 psi
    time_quantiles: Array
    time_density: Array  # in equal cells from the first to the last quantile. Empty if they span under 4 steps
    log_min_distance: float
    log_distance_step: float
    distance_cdf: Array  # (1, cells + 1), at equal steps of ln distance
    has_analytic_phase: bool  # whether the phase only rotates the signal, and is marginalised in closed form


@jit_inline
def compute_squared_modulus(z: complex) -> float:
    return z.real * z.real + z.imag * z.imag


@jit_inline
def select_maximum(a: Any, b: Any) -> Any:
    """Unlike `max`, this compiles to a vector instruction."""
    return a if a > b else b


@jit_inline
def approximate_negative_exp(x: float) -> float:
    """(1 + x / 8)^-6: a vectorisable, heavy-tailed substitute for exp(-x) in proposals."""
    root = 1 / (1 + x / 8)
    return (root * root * root) * (root * root * root)


@jit_inline
def select_bin(cumulative: Array, row: int, first: int, stop: int, u: float) -> tuple[int, float, float]:
    """Invert `cumulative[row]` over the bins in range(first, stop) at the quantile `u`.

    Returns the bin's index, its probability, and the fractional position within it.
    """
    total = cumulative[row, stop] - cumulative[row, first]
    threshold, count = cumulative[row, first] + total * u, stop - first
    while count > 1:
        half = count // 2
        first += half * (cumulative[row, first + half] <= threshold)
        count -= half
    mass = max(cumulative[row, first + 1] - cumulative[row, first], 1e-300)
    return first, mass / total, min((threshold - cumulative[row, first]) / mass, 1.0)


@jit_inline
def evaluate_spline(series: NDArray[np.complex64], d: int, position: float) -> tuple[complex, complex]:
    """The plus and cross series of detector `d` at a fractional index, from their quintic B-spline coefficients."""
    j = math.floor(position)
    x = position - j
    y = 1 - x
    plus = cross = 0j
    weights = (
        y * y * y * y * y,
        26 + x * (-50 + x * (20 + x * (20 + x * (-20 + 5 * x)))),
        66 + x * x * (-60 + x * x * (30 - 10 * x)),
        66 + y * y * (-60 + y * y * (30 - 10 * y)),
        26 + y * (-50 + y * (20 + y * (20 + y * (-20 + 5 * y)))),
        x * x * x * x * x,
    )
    for k in range(6):
        plus += weights[k] * series[d, 0, j - 2 + k]
        cross += weights[k] * series[d, 1, j - 2 + k]
    return plus * (1 / 120), cross * (1 / 120)


@jit_inline
def _dot(row: Array, vector: tuple[float, float, float]) -> float:
    return row[0] * vector[0] + row[1] * vector[1] + row[2] * vector[2]


@jit_inline
def _draw_in_cell(tables: KernelTables, row: int, axis: int) -> float:
    position = (tables.cell_corners[row, axis] + np.random.random()) * tables.cell_size[axis]
    step = min(int(position), tables.sky_quantiles.shape[1] - 2)
    low = tables.sky_quantiles[axis, step]
    return low + (position - step) * (tables.sky_quantiles[axis, step + 1] - low)


@jit_inline
def draw_sky_position(tables: KernelTables, row: int, responses: Array) -> tuple[float, float, float]:
    """Longitude and sin latitude from the prior within one cell of the sky table, and the delay at `time_location`.

    `responses`, (detectors, 3), receives F+ and Fx at psi = 0 and the delay from the geocentre, as `DetectorNetwork`
    defines them.
    """
    longitude, sin_latitude = _draw_in_cell(tables, row, 0), _draw_in_cell(tables, row, 1)
    cos_latitude, rotation = math.sqrt(max(1 - sin_latitude * sin_latitude, 0.0)), tables.sky_rotation
    vector = cos_latitude * math.cos(longitude), cos_latitude * math.sin(longitude), sin_latitude
    direction = _dot(rotation[0], vector), _dot(rotation[1], vector), _dot(rotation[2], vector)
    cos_dec = math.sqrt(direction[0] * direction[0] + direction[1] * direction[1])
    cos, sin = (direction[0] / cos_dec, direction[1] / cos_dec) if cos_dec > 0 else (1.0, 0.0)
    west, north = (sin, -cos, 0.0), (-direction[2] * cos, -direction[2] * sin, cos_dec)
    for d in range(len(responses)):
        plus = cross = 0.0
        for i in range(3):
            westward, northward = _dot(tables.response_tensors[d, i], west), _dot(tables.response_tensors[d, i], north)
            plus += west[i] * westward - north[i] * northward
            cross += 2 * west[i] * northward
        responses[d, 0], responses[d, 1], responses[d, 2] = plus, cross, -_dot(tables.locations[d], direction)
    return longitude, sin_latitude, -_dot(tables.time_location, direction)


@jit_inline
def locate_arrival(tables: KernelTables, arrival_time: float) -> tuple[float, complex]:
    """A time's fractional index in the SNR series, and the phasor that remodulates their values there."""
    angle = 2 * math.pi * tables.carrier * arrival_time
    return (arrival_time - tables.start_time) / tables.time_step, complex(math.cos(angle), math.sin(angle))


@jit_inline
def compute_response_terms(
    x: float, y: float, plus: complex, cross: complex, gram: tuple[float, float, float]
) -> tuple:
    """One detector's contribution to the response terms (a, b, p, q, r).

    With c = cos 2 psi and s = sin 2 psi, <d|h> = c a + s b and <h|h> = c c p + s s q + 2 c s r. `x` and `y` are F+ and
    Fx at psi = 0, `plus` and `cross` are <d|h+> and <d|hx>, and `gram` is (<h+|h+>, <hx|hx>, <h+|hx>).
    """
    return (
        x * plus + y * cross,
        y * plus - x * cross,
        x * x * gram[0] + y * y * gram[1] + 2 * x * y * gram[2],
        y * y * gram[0] + x * x * gram[1] - 2 * x * y * gram[2],
        x * y * (gram[0] - gram[1]) + (y * y - x * x) * gram[2],
    )
