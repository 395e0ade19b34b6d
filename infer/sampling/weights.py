"""The effective sample size (ESS), resampling and truncation of importance weights."""

import numpy as np

from chirpsift.types import Array, Indices


def compute_ess(weight: Array) -> float:
    """Kish's effective sample size of unnormalised weights; 0 if none is positive."""
    largest = weight.max(initial=0)
    return float((weight / largest).sum() ** 2 / ((weight / largest) ** 2).sum()) if largest > 0 else 0.0


def resample_systematically(weight: Array, count: int, rng: np.random.Generator) -> Indices:
    """`count` indices in proportion to `weight`, in random order."""
    cumulative = np.cumsum(weight)
    positions = (np.arange(count) + rng.random()) / count * cumulative[-1]
    return rng.permutation(np.searchsorted(cumulative, positions, side="right"))


def truncate_importance_weights(weight: Array, min_ess: float) -> Array:
    """Cap the largest weights until the ESS reaches `min_ess` or all positive weights are equal. The cap becomes 1."""
    ranked = np.sort(weight[weight > 0])[::-1]
    cap_index = 0
    while compute_ess(np.minimum(ranked, ranked[cap_index])) < min_ess and cap_index < len(ranked) - 1:
        cap_index = min(2 * cap_index + 1, len(ranked) - 1)
    return np.minimum(weight, ranked[cap_index]) / ranked[cap_index]
