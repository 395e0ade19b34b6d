"""Reweighting the IMR test's two fractional deviations to a flat prior, and general relativity's credible level."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import RegularGridInterpolator
from scipy.ndimage import gaussian_filter
from scipy.stats import gaussian_kde

from chirpsift.types import Array

_BIN_COUNT = 160  # on each axis of the prior's histogram
_KERNEL_WIDTH = 1.5  # bins
_FLOOR_QUANTILE = 1e-3  # the prior mass at densities too low to estimate
_MAX_KDE_SAMPLES = 5000


class FlatPriorWeights(NamedTuple):
    weights: Array  # normalised to a sum of 1
    ess: float  # before truncation, which would hide a few dominant samples


def compute_flat_prior_weights(deviations: Array, prior_deviations: Array) -> FlatPriorWeights:
    """Weights inversely proportional to the density of `prior_deviations`. Both arrays have shape (samples, 2).

    That density vanishes towards the edge of the prior's support, so it is floored at the contour that encloses
    99.9% of the prior, and the weights are truncated at sqrt(samples) times their mean (Ionides 2008).
    """
    counts, edges = np.histogramdd(prior_deviations, _BIN_COUNT)
    centres = [(axis[1:] + axis[:-1]) / 2 for axis in edges]
    density = RegularGridInterpolator(centres, gaussian_filter(counts, _KERNEL_WIDTH))

    def evaluate_density(points: Array) -> Array:
        return density(points.clip([axis[0] for axis in centres], [axis[-1] for axis in centres]))

    weights = 1 / evaluate_density(deviations).clip(
        min=np.quantile(evaluate_density(prior_deviations), _FLOOR_QUANTILE)
    )
    truncated = weights.clip(max=weights.mean() * np.sqrt(len(weights)))
    return FlatPriorWeights(truncated / truncated.sum(), float(weights.sum() ** 2 / (weights**2).sum()))


def compute_gr_quantile(deviations: Array, weights: Array) -> float:
    """The posterior probability inside the isodensity contour through (0, 0)."""
    points, weights = deviations[:_MAX_KDE_SAMPLES].T, weights[:_MAX_KDE_SAMPLES]
    density = gaussian_kde(points, weights=weights)
    return float(np.average(density(points) > density([0, 0]), weights=weights))


def resample_indices(weights: Array) -> NDArray[np.intp]:
    """Systematic resampling to equal weights, without random numbers."""
    return np.searchsorted(np.cumsum(weights), (np.arange(len(weights)) + 0.5) / len(weights))
