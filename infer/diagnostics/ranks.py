"""Rank statistics of true values among posterior samples."""

import math

import numpy as np
from numpy.typing import ArrayLike

from chirpsift.simulator.numerics import TAU
from chirpsift.types import Array

_PERIODS = {"psi": math.pi, **dict.fromkeys(("ra", "phi_12", "phi_jl", "phase"), TAU)}


def get_period(name: str) -> float | None:
    """The period of the parameter `name` in rad, or None if it is not periodic."""
    return TAU if name.endswith("_phase") else _PERIODS.get(name)


def compute_rank(name: str, samples: Array, truth: ArrayLike, rng: np.random.Generator) -> Array:
    """The quantile of `truth` among `samples` (first axis), which is exactly uniform for a calibrated posterior.

    `truth` is counted as one more sample, and ties are broken at random.
    """
    values = _centre_periodic_values(name, np.concatenate([np.asarray(truth, float)[None], samples]))
    return ((values < values[0]).sum(0) + rng.random(values.shape[1:]) * (values == values[0]).sum(0)) / len(values)


def compute_ks_distance(ranks: Array) -> float:
    """The Kolmogorov-Smirnov statistic of `ranks` against the uniform distribution on [0, 1]."""
    differences = np.arange(1, len(ranks) + 1) / len(ranks) - np.sort(ranks)
    return float(max(differences.max(), 1 / len(ranks) - differences.min()))


def compute_interval_width(name: str, values: Array) -> float:
    """The width of the central 90% interval of the parameter `name`."""
    ordered = np.sort(_centre_periodic_values(name, values))
    tail_count = int(0.05 * len(ordered))
    return float(ordered[-1 - tail_count] - ordered[tail_count])


def _centre_periodic_values(name: str, values: Array) -> Array:
    """Shift a periodic parameter so that its branch cut is opposite its circular mean over the first axis."""
    if (period := get_period(name)) is None:
        return values
    circular_mean = np.angle(np.exp(1j * TAU / period * values).sum(0)) * period / TAU
    return (values - circular_mean + period / 2) % period
