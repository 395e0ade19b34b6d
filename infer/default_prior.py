"""The prior of an analysis without `--prior`: the form of `bbh`, within bounds chosen from the data."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch

from chirpsift.infer.compression.merger_search import DETECTION_SNR, Merger
from chirpsift.infer.diagnostics.prior_edges import WIDENING_TEST, find_truncating_bounds
from chirpsift.simulator.binary import compute_time_to_merger
from chirpsift.simulator.data.conditioning import TAPER_DURATION
from chirpsift.simulator.data.grid import POST_TRIGGER_DURATION
from chirpsift.simulator.priors.source import SourcePrior, get_named_prior

CHIRP_MASS_LIMITS = (5.5, 500.0)  # a 16 s segment contains the lightest from 20 Hz; the heaviest merges below 20 Hz
MAX_DISTANCE = 50_000.0  # Mpc, a redshift of 5.2
MIN_MASS_RATIO = 0.05
# The network has seen no larger lower bound on the mass ratio, and no smaller ratio of the distance's bounds.
MAX_TRAINED_MIN_MASS_RATIO, MIN_TRAINED_DISTANCE_RANGE = 0.3, 20.0
_MIN_MASS_RATIOS = {"NRSur7dq4": 1 / 6, "NRSur7dq2": 1 / 2}  # of the models that are not valid down to it

# The factor on either side of a template's chirp mass, by that mass. A short signal constrains it only loosely.
_CHIRP_MASSES, _CHIRP_MASS_FACTORS = (6.0, 10.0, 20.0, 30.0, 60.0), (1.12, 1.25, 1.9, 2.4, 4.0)
_UNAMBIGUOUS_SNR = 9.0  # below it, a likelihood peak at a very different mass can match the best template
_HORIZON_SNR_FRACTION = 2 / 3  # of the recovered SNR: no template exceeds it at the largest distance
_DISTANCE_RANGE = 300.0  # the largest distance over the smallest
_WIDENING_FACTOR = 1.6
_MIN_SAMPLE_SNR = 4.0  # samples of lower SNR follow the prior, and extend to any distance bound


@dataclass(frozen=True)
class DefaultPrior:
    gps: float  # the centre of the merger-time and glitch windows
    chirp_mass: tuple[float, float]  # detector-frame solar masses
    distance: tuple[float, float]  # Mpc
    min_mass_ratio: float

    @classmethod
    def from_merger(cls, merger: Merger, trigger: float, approximant: str) -> "DefaultPrior":
        bbh = get_named_prior("bbh")
        factor = float(np.interp(merger.chirp_mass, _CHIRP_MASSES, _CHIRP_MASS_FACTORS))
        low, high = (merger.chirp_mass / factor, merger.chirp_mass * factor) if merger.detected else bbh.chirp_mass
        if merger.snr < _UNAMBIGUOUS_SNR:
            low, high = min(low, bbh.chirp_mass[0]), max(high, bbh.chirp_mass[1])
        chirp_mass = round_outwards(low, high, CHIRP_MASS_LIMITS)
        horizon = merger.compute_horizon(chirp_mass, _HORIZON_SNR_FRACTION * max(merger.snr, DETECTION_SNR[2]))
        distance = round_outwards(min(horizon, MAX_DISTANCE) / _DISTANCE_RANGE, horizon, (0, MAX_DISTANCE))
        min_mass_ratio = _MIN_MASS_RATIOS.get(approximant, MIN_MASS_RATIO)
        return cls(merger.gps if merger.detected else trigger, chirp_mass, distance, min_mass_ratio)

    @cached_property
    def source_prior(self) -> SourcePrior:
        """The default upper bound of 1,000 on each mass keeps IMRPhenomPv2's cutoff frequency above 20 Hz."""
        return SourcePrior(chirp_mass=self.chirp_mass, mass_ratio=(self.min_mass_ratio, 1), distance=self.distance)

    def widen_bounds(self, posterior: pd.DataFrame) -> "DefaultPrior":
        """A copy with each bound that truncates `posterior` widened, within the limits. Equal to `self` if none is."""
        snr = posterior.get("network_optimal_snr")  # the fast mode has none
        detectable = posterior if snr is None else posterior[snr > _MIN_SAMPLE_SNR]
        if len(detectable) < len(posterior) / 2:
            return self
        truncating_bounds = set(
            find_truncating_bounds(detectable, self.source_prior.get_bounds(self.gps), WIDENING_TEST)
        )

        def widen_range(name: str, bounds: tuple[float, float], limits: tuple[float, float]) -> tuple[float, float]:
            low, high = (_WIDENING_FACTOR if (name, index) in truncating_bounds else 1 for index in (0, 1))
            return round_outwards(bounds[0] / low, bounds[1] * high, limits)

        is_off_centre = any(name == "geocent_time" for name, _ in truncating_bounds)
        return replace(
            self,
            gps=round(float(detectable["geocent_time"].median()), 3) if is_off_centre else self.gps,
            chirp_mass=widen_range("chirp_mass", self.chirp_mass, CHIRP_MASS_LIMITS),
            distance=widen_range("luminosity_distance", self.distance, (0, MAX_DISTANCE)),
        )


def compute_segment_duration(chirp_mass: float, fmin: float) -> float:
    """The shortest multiple of 4 s, from 8 to 128, whose untapered part contains the inspiral from `fmin`."""
    inspiral_duration = float(compute_time_to_merger(torch.tensor(chirp_mass), torch.tensor(fmin)))
    required_duration = 0.98 * inspiral_duration + POST_TRIGGER_DURATION + TAPER_DURATION
    return float(np.clip(4 * math.ceil(required_duration / 4), 8, 128))


def round_outwards(low: float, high: float, limits: tuple[float, float]) -> tuple[float, float]:
    """Round `low` down and `high` up to two significant digits, within `limits`."""

    def round_bound(value: float, direction: int) -> float:
        digits = 1 - math.floor(math.log10(value))
        return round(direction * math.ceil(direction * value * 10.0**digits - 1e-9) / 10.0**digits, digits)

    return max(round_bound(low, -1), limits[0]), min(round_bound(high, 1), limits[1])
