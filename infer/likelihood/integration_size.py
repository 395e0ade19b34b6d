"""The size of the extrinsic integral, which trades its variance against its cost."""

import math

import numpy as np

from chirpsift.infer.likelihood.joint import JointLikelihood
from chirpsift.infer.likelihood.marginalisation import IntegrationSize
from chirpsift.infer.sampling.proposals import Points

PROBE_COUNT = 24  # points at which the variance is measured
_REPEAT_COUNT = 6  # integrals at each


def choose_integration_size(likelihood: JointLikelihood, snr: float) -> IntegrationSize:
    """A default for most events. Edge-on binaries, and unequal SNRs in the detectors, need more draws."""
    if likelihood.parameterisation.phase_multiplier:
        return IntegrationSize(50, min(int(5 + 0.7 * snr), 200) | 1)
    return IntegrationSize(100 if likelihood.parameterisation.harmonics else 250, min(int(6 + 2 * snr), 200) | 1)


def estimate_relative_cost(likelihood: JointLikelihood) -> int:
    """The cost per point, in surrogate evaluations. A measured time would make seeded results irreproducible."""
    return 25 if likelihood.parameterisation.phase_multiplier else 100


def tune_integration_size(
    likelihood: JointLikelihood, size: IntegrationSize, points: Points, rng: np.random.Generator, deadline: float
) -> IntegrationSize:
    """Set `draw_count` from the variance at `points`, which must be typical of the posterior."""
    repeated = points.take(np.arange(len(points.state)).repeat(_REPEAT_COUNT))
    log_likelihood, samples = likelihood(repeated, size, rng, None, deadline)
    # More draws do not reduce the variance of the correction.
    log_likelihood = (log_likelihood - samples.log_correction).reshape(-1, _REPEAT_COUNT)
    if np.isnan(log_likelihood).any():
        return size
    ratios = np.exp(log_likelihood - log_likelihood.max(1, keepdims=True).clip(min=-1e300)) + 1e-100
    variance = float(np.mean(ratios.var(1, ddof=1) / ratios.mean(1) ** 2)) * size.draw_count  # relative, of one draw
    angle_count = size.psi_count * (3 if likelihood.parameterisation.harmonics else 1)
    draw_cost = 60 + likelihood.extrinsic.tables.sector_antenna.shape[2] + angle_count
    point_to_draw_cost = 2400 * estimate_relative_cost(likelihood) / draw_cost
    return size._replace(
        draw_count=int(np.clip(max(math.sqrt(point_to_draw_cost * variance), 3 * variance), 30, 10000))
    )
