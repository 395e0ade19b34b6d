"""The Pareto tail index of importance weights (Vehtari et al., "Pareto smoothed importance sampling")."""

import math

import numpy as np
from scipy.special import softmax

from chirpsift.infer.sampling.weighted_samples import WeightedSamples
from chirpsift.types import Array

MAX_PARETO_K = 0.7
_MIN_TAIL_SIZE = 5
_MAX_WEIGHT, _MAX_VARIANCE_FRACTION = 0.01, 0.15  # the largest weight's, of the sum and the sum of squares


def estimate_pareto_k(weight: Array) -> float | None:
    """The shape of a generalised Pareto fit to the largest weights. None if too few exceed the threshold.

    The fit is Zhang and Stephens's posterior mean, shrunk towards 0.5 by ten pseudo-observations.
    """
    tail_size = math.ceil(min(len(weight) / 5, 3 * math.sqrt(len(weight))))
    largest = np.sort(weight)[-tail_size - 1 :]
    excess = largest[1:] - largest[:1]
    excess = excess[excess > 1e-100 * excess.max(initial=0)]
    if (count := len(excess)) < _MIN_TAIL_SIZE:
        return None
    grid_size, quartile = 30 + math.isqrt(count), excess[int(count / 4 + 0.5) - 1]
    # The grid is over theta = -k / scale, for which the likelihood's maximum over k has a closed form.
    theta = 1 / excess[-1] + (1 - np.sqrt(grid_size / (np.arange(grid_size) + 0.5))) / (3 * quartile)
    theta = theta[theta != 0]
    shapes = np.log1p(-theta[:, None] * excess).mean(1)
    mean_theta = softmax(count * (np.log(-theta / shapes) - shapes - 1)) @ theta
    return float((np.log1p(-mean_theta * excess).sum() + 10 * 0.5) / (count + 10))


def has_heavy_tail(draws: WeightedSamples) -> bool:
    """Whether k exceeds MAX_PARETO_K and the largest weight matters to both the estimate and its variance.

    k alone is also large for bounded weights with a shoulder, whose largest values are many and each negligible.
    """
    largest = draws.weight.max(initial=0)
    if largest <= _MAX_WEIGHT or largest**2 * draws.ess <= _MAX_VARIANCE_FRACTION:
        return False
    pareto_k = estimate_pareto_k(draws.weight)
    return pareto_k is None or pareto_k > MAX_PARETO_K
