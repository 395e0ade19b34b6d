"""Cubic splines as linear maps of their values at the knots. scipy.interpolate is slow to import."""

import numpy as np

from chirpsift.types import Array


def compute_curvature_matrix(knots: Array, is_natural: bool) -> Array:
    """The map from values to second derivatives. The end condition is natural, or else not-a-knot."""
    steps, left, right = np.diff(knots), np.zeros((len(knots),) * 2), np.zeros((len(knots),) * 2)
    for i in range(1, len(knots) - 1):
        before, after = steps[i - 1 : i + 1]
        left[i, i - 1 : i + 2] = before, 2 * (before + after), after
        right[i, i - 1 : i + 2] = 6 / before, -6 / before - 6 / after, 6 / after
    left[0, :3], left[-1, -3:] = ((1, 0, 0), (0, 0, 1)) if is_natural else (right[1, :3], right[-2, -3:])
    return np.linalg.solve(left, right).astype(float)


def compute_spline_matrix(knots: Array, points: Array, is_natural: bool) -> Array:
    """The map from values at `knots` to values at `points`, shape (knots, points). The end pieces extrapolate."""
    index = (np.searchsorted(knots, points) - 1).clip(0, len(knots) - 2)
    steps, curvatures = np.diff(knots)[index], compute_curvature_matrix(knots, is_natural).T
    fraction, matrix = (points - knots[index]) / steps, np.zeros((len(knots), len(points)))
    for knot, weight in ((index, 1 - fraction), (index + 1, fraction)):
        matrix += curvatures[:, knot] * ((weight**3 - weight) * steps**2 / 6)
        matrix[knot, np.arange(len(points))] += weight
    return matrix
