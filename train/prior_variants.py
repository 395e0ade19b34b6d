"""Random variants of priors. The network is conditioned on a prior's bounds, and learns them from these."""

import math

import numpy as np

from chirpsift.infer.compression.merger_search import DETECTION_SNR, Merger
from chirpsift.infer.default_prior import (
    CHIRP_MASS_LIMITS,
    MAX_DISTANCE,
    MAX_TRAINED_MIN_MASS_RATIO,
    MIN_TRAINED_DISTANCE_RANGE,
    DefaultPrior,
)
from chirpsift.simulator.priors.source import SourcePrior
from chirpsift.simulator.waveforms import HIGHER_MODE_APPROXIMANT
from chirpsift.train.selection import Selection
from chirpsift.types import Float32Array

_MASS_QUANTILES = (0.0, 0.87, 1.0), (5.8, 55.0, 180.0)  # of the chirp mass, which is log-uniform between them
_USER_PRIOR_FRACTION = 0.3  # of the default prior's draws, whose bounds are moved at random


def narrow_prior(prior: SourcePrior, rng: np.random.Generator) -> SourcePrior:
    """`prior` with randomly reduced upper bounds on the chirp mass and the distance.

    The network is conditioned on the bounds, and a high-SNR posterior is independent of bounds far from it. So this
    oversamples a wide prior's rare high-SNR and low-mass events without importance weights.
    """
    min_mass, max_mass = prior.chirp_mass_range
    if rng.random() < 0.6:
        max_mass = _sample_log_uniform(min(1.4 * min_mass, max_mass), max_mass, rng)
    typical_range = 450 * (min(max_mass, 55) / 10) ** 0.7  # Mpc: approximate O1 range of a typical binary
    min_distance, max_distance = prior.distance
    max_distance = min(max(typical_range * _sample_log_uniform(0.3, 1.5, rng), 3 * min_distance), max_distance)
    bounds = {"chirp_mass": (min_mass, max_mass), "distance": (min_distance, max_distance)}
    try:
        return SourcePrior.model_validate(prior.model_dump() | bounds)
    except ValueError:  # with source-frame bounds, the reduced support can be empty
        return prior


def _sample_log_uniform(low: float, high: float, rng: np.random.Generator) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def sample_snr_factor(max_factor: float, rng: np.random.Generator) -> float:
    """For a `Selection`: usually 1, and otherwise larger, which oversamples the rare loud signals."""
    return 1.0 if rng.random() < 0.6 else _sample_log_uniform(1, max_factor, rng)


def sample_default_prior(
    filter_on_knots: Float32Array, detector_count: int, rng: np.random.Generator
) -> tuple[SourcePrior, Selection]:
    """The bounds for a random merger, and a selection of the events that resemble it."""
    snr_factor = sample_snr_factor(5, rng)
    mass = math.exp(np.interp(rng.random(), _MASS_QUANTILES[0], np.log(_MASS_QUANTILES[1])))
    snr = snr_factor * DETECTION_SNR[detector_count] * rng.uniform(1.1, 1.8)
    bounds = DefaultPrior.from_merger(Merger(0, snr, mass, True, filter_on_knots), 0, HIGHER_MODE_APPROXIMANT)
    chirp_mass, distance, min_mass_ratio = bounds.chirp_mass, bounds.distance, bounds.min_mass_ratio
    if rng.random() < _USER_PRIOR_FRACTION:
        low, high = np.clip(mass * (np.array(chirp_mass) / mass) ** rng.uniform(0.15, 1.5, 2), *CHIRP_MASS_LIMITS)
        max_distance = min(distance[1] * _sample_log_uniform(0.4, 1.3, rng), MAX_DISTANCE)
        chirp_mass, distance = (
            (low, high),
            (max_distance / _sample_log_uniform(MIN_TRAINED_DISTANCE_RANGE, 500, rng), max_distance),
        )
        min_mass_ratio = _sample_log_uniform(min_mass_ratio, MAX_TRAINED_MIN_MASS_RATIO, rng)
    prior = SourcePrior(chirp_mass=chirp_mass, mass_ratio=(min_mass_ratio, 1), distance=distance)
    # Most of the prior's volume is at its heaviest masses. The taper moves the events towards the merger's.
    centre = max(mass, chirp_mass[1] / 4)
    return prior, Selection(snr_factor, (centre, math.log(chirp_mass[1] / centre) / 7))
