"""A kernel density estimate of the sky position, and the areas of its credible regions."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from chirpsift.types import Array

CREDIBLE_LEVELS = (50, 90)  # per cent
MIN_POSITION_COUNT = 20

_MAX_KERNEL_COUNT = 2000
_NEIGHBOUR_COUNT = 60
_DEGREES_OF_FREEDOM = 14  # of the Student t kernels, whose tails let an adaptive grid find a small region
_MIN_WIDTH = 1e-5  # rad: keeps a kernel invertible if the prior fixes one coordinate
_BANDWIDTHS = (0.35, 0.5, 0.7, 1.0)  # candidates, relative to the standard deviation of a kernel's neighbours
_CROSS_VALIDATION_COUNT = 300
_BATCH_SIZE = 100  # directions at a time, so that the kernel matrix stays in the CPU's cache
_SQUARE_DEGREES = (180 / math.pi) ** 2  # per steradian


def to_unit_vectors(ra: Array, dec: Array) -> Array:
    return np.column_stack([np.cos(dec) * np.cos(ra), np.cos(dec) * np.sin(ra), np.sin(dec)])


@dataclass(frozen=True)
class SkyDensity:
    """One kernel per distinct sample, in its tangent plane.

    Each has the covariance of its nearest neighbours, so it follows the narrow rings that two detectors give.
    """

    centres: Array  # unit vectors, (kernels, 3)
    weights: Array  # they sum to 1
    axes: Array  # the principal axes times their widths in rad, (kernels, 2, 3)
    distance_moments: Array  # the neighbours' mean distance and mean squared distance, in Mpc, (kernels, 2)

    @classmethod
    def fit(cls, posterior: pd.DataFrame) -> Self | None:
        """None if `posterior` has fewer than MIN_POSITION_COUNT distinct positions."""
        positions = posterior["ra"].to_numpy(float) + 1j * posterior["dec"].to_numpy(float)
        positions, rows, counts = np.unique(positions, return_index=True, return_counts=True)
        if len(positions) < MIN_POSITION_COUNT:
            return None
        selected = np.random.default_rng(0).permutation(len(positions))[:_MAX_KERNEL_COUNT]
        centres, counts = to_unit_vectors(positions[selected].real, positions[selected].imag), counts[selected]
        neighbour_count = min(_NEIGHBOUR_COUNT, len(centres) // 2)
        neighbours = np.concatenate(
            [
                np.argpartition(-centres[i : i + _BATCH_SIZE] @ centres.T, neighbour_count, 1)[:, :neighbour_count]
                for i in range(0, len(centres), _BATCH_SIZE)
            ]
        )

        east = np.column_stack([-np.sin(ra := positions[selected].real), np.cos(ra), np.zeros_like(ra)])
        tangents = np.stack([east, np.cross(centres, east)], 1)
        offsets = centres[neighbours] @ tangents.mT
        offsets -= offsets.mean(1, keepdims=True)
        variances, rotations = np.linalg.eigh(offsets.mT @ offsets / neighbour_count)
        axes = np.sqrt(variances.clip(_MIN_WIDTH**2))[..., None] * (rotations.mT @ tangents)

        distances = posterior["luminosity_distance"].to_numpy(float)[rows[selected]][neighbours]
        moments = np.column_stack([np.average(distances**power, 1, counts[neighbours]) for power in (1, 2)])
        candidates = [cls(centres, counts / counts.sum(), bandwidth * axes, moments) for bandwidth in _BANDWIDTHS]
        return max(candidates, key=cls._score_leave_one_out)

    def _score_leave_one_out(self) -> float:
        kernels = self._evaluate_kernels(self.centres[:_CROSS_VALIDATION_COUNT])
        np.fill_diagonal(kernels, 0)
        return float(self.weights[: len(kernels)] @ np.log(kernels.sum(1) + 1e-30))

    def _evaluate_kernels(self, directions: Array) -> Array:
        """Each kernel's weighted density per steradian, shape (directions, kernels)."""
        variances = (self.axes**2).sum(-1)
        inverse_axes = self.axes / (variances[..., None] * math.sqrt(_DEGREES_OF_FREEDOM))
        base = 1 / (1 + (directions @ inverse_axes[:, 0].T) ** 2 + (directions @ inverse_axes[:, 1].T) ** 2)
        # The cosine is the Jacobian of the projection on the tangent plane.
        cosines = (directions @ self.centres.T).clip(0)
        normalisation = self.weights / (2 * math.pi * np.sqrt(variances.prod(-1)))
        return np.square(np.square(np.square(base))) * cosines * normalisation  # the power is degrees / 2 + 1

    def compute_moments(self, directions: Array) -> Array:
        """The density per steradian, and its products with the mean and the mean squared distance: (directions, 3)."""
        values = np.column_stack([np.ones(len(self.weights)), self.distance_moments])
        starts = range(0, len(directions), _BATCH_SIZE)
        return np.concatenate([self._evaluate_kernels(directions[i : i + _BATCH_SIZE]) @ values for i in starts])

    def compute_areas(self) -> dict[str, float]:
        """The smallest region's area in square degrees at each of CREDIBLE_LEVELS, from one draw of each kernel."""
        rng, count = np.random.default_rng(0), len(self.weights)
        scale = np.sqrt(_DEGREES_OF_FREEDOM / rng.chisquare(_DEGREES_OF_FREEDOM, (count, 1)))
        offsets = scale * np.einsum("ka,kac->kc", rng.standard_normal((count, 2)), self.axes)
        directions = offsets + self.centres * np.sqrt((1 - (offsets**2).sum(1, keepdims=True)).clip(0))
        density = self.compute_moments(directions / np.linalg.norm(directions, axis=1, keepdims=True))[:, 0]
        order = np.argsort(-density)
        probability, area = self.weights[order].cumsum(), (self.weights / density)[order].cumsum() * _SQUARE_DEGREES
        return {str(level): float(np.interp(level / 100, probability, area)) for level in CREDIBLE_LEVELS}


def compute_sky_areas(posterior: pd.DataFrame) -> dict[str, float] | None:
    """Square degrees by credible level in per cent. None if there are too few distinct positions."""
    density = SkyDensity.fit(posterior)
    return None if density is None else density.compute_areas()
