"""Priors on a binary: the parametric family `SourcePrior`, and its named members."""

import math
import tomllib
from collections.abc import Mapping
from functools import cache, cached_property
from importlib.resources import files
from typing import Literal, Self

import numpy as np
import torch
from pydantic import PositiveFloat, model_validator
from torch import Tensor

from chirpsift.errors import InputError
from chirpsift.settings import Settings
from chirpsift.simulator import cosmology
from chirpsift.simulator.binary import compute_chirp_mass, compute_primary_mass_factor
from chirpsift.simulator.numerics import TAU
from chirpsift.types import Parameters

MAX_SPIN = 0.99
MERGER_WINDOW = 0.1  # s, on either side of the trigger

Range = tuple[PositiveFloat, PositiveFloat]
Bounds = dict[str, tuple[float | None, float | None]]
"""A prior's lower and upper bounds by parameter name. None denotes a physical limit."""

PHYSICAL_RANGES = {
    **dict.fromkeys(("mass_ratio", "a_1", "a_2", "chi_p"), (0.0, 1.0)),
    **dict.fromkeys(("chi_1", "chi_2", "chi_eff", "cos_tilt_1", "cos_tilt_2", "cos_theta_jn"), (-1.0, 1.0)),
    **dict.fromkeys(("tilt_1", "tilt_2", "theta_jn"), (0.0, math.pi)),
    "dec": (-math.pi / 2, math.pi / 2),
    "symmetric_mass_ratio": (0.0, 0.25),
}
PERIODS = {**dict.fromkeys(("ra", "phi_12", "phi_jl", "phase"), TAU), "psi": math.pi}


def remove_physical_limits(ranges: Mapping[str, tuple[float, float]]) -> Bounds:
    """A bound within 1% of a parameter's physical range counts as its limit, as a spin of 0.99 does."""
    bounds: Bounds = {}
    for name, (low, high) in ranges.items():
        minimum, maximum = PHYSICAL_RANGES.get(name, (-math.inf if name in PERIODS else 0.0, math.inf))
        margin = 0.0101 * (maximum - minimum) if name in PHYSICAL_RANGES else 0.0
        if low < high and high - low < 0.99 * PERIODS.get(name, math.inf):
            lower_threshold = minimum if "mass" in name else minimum + margin  # no margin: masses vary on a log scale
            bounds[name] = (low if low > lower_threshold else None, high if high < maximum - margin else None)
    return bounds


class SourcePrior(Settings):
    """Uniform in the component masses within bounds, with isotropic spins, sky position and orientation.

    Spin magnitudes are uniform up to MAX_SPIN, and the merger time within MERGER_WINDOW of the trigger.
    """

    mass_frame: Literal["detector", "source"] = "detector"
    mass_1: Range = (1.0, 1000.0)
    mass_2: Range = (1.0, 1000.0)
    chirp_mass: Range = (1.0, 1000.0)  # detector frame
    mass_ratio: Range = (0.05, 1.0)
    distance: Range
    distance_law: Literal["volume", "log_volume"] = "volume"  # uniform in comoving volume, or in its log

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        for name in ("mass_1", "mass_2", "chirp_mass", "mass_ratio", "distance"):
            if getattr(self, name)[0] >= getattr(self, name)[1]:
                raise ValueError(f"{name} must be [low, high] with low < high")
        if self.mass_ratio[1] > 1:
            raise ValueError("mass_ratio is mass_2 / mass_1 and cannot exceed 1")
        self.support  # noqa: B018 - raises if the support is empty
        return self

    def _build_vector(self, chirp_mass: Range, mass_ratio: Range) -> Tensor:
        ranges = [*chirp_mass, *mass_ratio, *self.mass_1, *self.mass_2, *self.distance]
        flags = [self.mass_frame == "source", self.distance_law == "log_volume"]
        return torch.tensor([*ranges, *flags], dtype=torch.float64)

    @cached_property
    def support(self) -> "Support":
        """The bounds, with the chirp mass and the mass ratio tightened to the range that the other bounds allow."""
        q = torch.from_numpy(np.geomspace(*self.mass_ratio, 4001))
        low, high = Support(self._build_vector(self.chirp_mass, self.mass_ratio)).compute_chirp_mass_range(q)
        valid_indices = (low < high).nonzero()[:, 0].tolist()
        if len(valid_indices) == 0:
            raise ValueError("no binary satisfies all of the mass bounds")
        q_range = q[max(valid_indices[0] - 1, 0)].item(), q[min(valid_indices[-1] + 1, len(q) - 1)].item()
        chirp_mass_range = low[valid_indices].min().item(), high[valid_indices].max().item()
        return Support(self._build_vector(chirp_mass_range, q_range))

    @property
    def chirp_mass_range(self) -> tuple[float, float]:
        low, high = self.support.chirp_mass
        return low.item(), high.item()

    def get_bounds(self, gps: float) -> Bounds:
        """The bounds that are not physical limits, for a trigger at `gps`."""
        frame = "_source" if self.mass_frame == "source" else ""
        ranges = {f"mass_1{frame}": self.mass_1, f"mass_2{frame}": self.mass_2, "luminosity_distance": self.distance}
        ranges |= {"chirp_mass": self.chirp_mass, "mass_ratio": self.mass_ratio}
        return remove_physical_limits(ranges | {"geocent_time": (gps - MERGER_WINDOW, gps + MERGER_WINDOW)})

    @property
    def duration(self) -> float:
        """The segment length, in seconds, for this prior's longest signal. 16 s still fit a 32 s file."""
        min_chirp_mass = self.chirp_mass_range[0]
        return 8.0 if min_chirp_mass >= 10 else 12.0 if min_chirp_mass >= 7.5 else 16.0

    def sample(self, count: int, rng: np.random.Generator) -> Parameters:
        """Draw the 15 parameters. `time` is the geocentric merger time minus the trigger."""

        def sample_uniform(low: float, high: float) -> Tensor:
            return torch.from_numpy(rng.uniform(low, high, count))

        return {
            **self._sample_masses_and_distance(count, rng),
            **{name: sample_uniform(0, MAX_SPIN) for name in ("a_1", "a_2")},
            **{name: sample_uniform(-1, 1).arccos() for name in ("tilt_1", "tilt_2", "theta_jn")},
            **{name: sample_uniform(0, TAU) for name in ("phi_12", "phi_jl", "phase", "ra")},
            "dec": sample_uniform(-1, 1).arcsin(),
            "psi": sample_uniform(0, math.pi),
            "time": sample_uniform(-MERGER_WINDOW, MERGER_WINDOW),
        }

    def _sample_masses_and_distance(self, count: int, rng: np.random.Generator) -> Parameters:
        """Draw from the box of component masses and distances, and reject what the other bounds exclude."""
        support = self.support
        min_comoving, max_comoving = cosmology.compute_comoving_distance(torch.stack(support.distance))
        box_1, box_2 = support.compute_mass_bounding_box()
        accepted = torch.empty(3, 0, dtype=torch.float64)
        while accepted.shape[1] < count:
            u = torch.from_numpy(rng.random((3, 8 * count + 64)))
            if self.distance_law == "volume":
                comoving = torch.lerp(min_comoving**3, max_comoving**3, u[0]) ** (1 / 3)
            else:
                comoving = min_comoving * (max_comoving / min_comoving) ** u[0]
            distance = cosmology.invert_comoving_distance(comoving)
            mass_1, mass_2 = torch.lerp(*box_1, u[1]), torch.lerp(*box_2, u[2])
            candidates = torch.stack(
                [compute_chirp_mass(mass_1, mass_2) * support.compute_mass_frame_factor(distance), mass_2 / mass_1]
            )
            in_bounds = _is_within(candidates[0], self.chirp_mass) & _is_within(candidates[1], self.mass_ratio)
            accepted = torch.cat([accepted, torch.cat([candidates, distance[None]])[:, in_bounds]], 1)
        return dict(zip(("chirp_mass", "mass_ratio", "luminosity_distance"), accepted[:, :count], strict=True))


class Support:
    """The support of one prior or a batch, as conditional ranges of mass ratio, chirp mass and distance.

    It is a view of `vector`, shape (..., 12), which is how a prior is stored with a simulation.
    """

    def __init__(self, vector: Tensor):
        self.vector = vector
        columns = vector.unbind(-1)
        self.chirp_mass = columns[0], columns[1]
        self.mass_ratio = columns[2], columns[3]
        self.mass_1 = columns[4], columns[5]
        self.mass_2 = columns[6], columns[7]
        self.distance = columns[8], columns[9]
        self.source_frame, self.log_volume = columns[10], columns[11]

    def compute_mass_frame_factor(self, distance: Tensor) -> Tensor:
        """Detector-frame masses over the masses that the prior is uniform in."""
        return 1 + self.source_frame * cosmology.compute_redshift(distance)

    def _compute_primary_mass_range(self, q: Tensor) -> tuple[Tensor, Tensor]:
        return self.mass_1[0].maximum(self.mass_2[0] / q), self.mass_1[1].minimum(self.mass_2[1] / q)

    def compute_chirp_mass_range(self, q: Tensor) -> tuple[Tensor, Tensor]:
        """The range of the chirp mass at a mass ratio, over all distances. Empty where low >= high."""
        min_primary, max_primary = self._compute_primary_mass_range(q)
        ratio = compute_primary_mass_factor(q)
        low = (min_primary / ratio * self.compute_mass_frame_factor(self.distance[0])).maximum(self.chirp_mass[0])
        high = (max_primary / ratio * self.compute_mass_frame_factor(self.distance[1])).minimum(self.chirp_mass[1])
        return low, torch.where(min_primary < max_primary, high, low)

    def compute_distance_range(self, chirp_mass: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
        """The range of the distance at given detector-frame masses."""
        min_primary, max_primary = self._compute_primary_mass_range(q)
        mass_1 = chirp_mass * compute_primary_mass_factor(q)
        min_distance = cosmology.compute_luminosity_distance(mass_1 / max_primary - 1).clamp(*self.distance)
        max_distance = cosmology.compute_luminosity_distance(mass_1 / min_primary - 1).clamp(*self.distance)
        is_source_frame = self.source_frame > 0
        return min_distance.where(is_source_frame, self.distance[0]), max_distance.where(
            is_source_frame, self.distance[1]
        )

    def compute_mass_bounding_box(self) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
        """Ranges of mass_1 and mass_2, in the prior's frame, that enclose it."""
        min_chirp_mass = self.chirp_mass[0] / self.compute_mass_frame_factor(self.distance[1])
        max_chirp_mass = self.chirp_mass[1] / self.compute_mass_frame_factor(self.distance[0])
        q_low, q_high = self.mass_ratio
        max_factor, min_factor = compute_primary_mass_factor(q_low), compute_primary_mass_factor(q_high)
        return (
            (self.mass_1[0].maximum(min_chirp_mass * min_factor), self.mass_1[1].minimum(max_chirp_mass * max_factor)),
            (
                self.mass_2[0].maximum(min_chirp_mass * max_factor * q_low),
                self.mass_2[1].minimum(max_chirp_mass * min_factor * q_high),
            ),
        )


def _is_within(x: Tensor, bounds: Range) -> Tensor:
    return (x >= bounds[0]) & (x <= bounds[1])


@cache
def load_named_priors() -> dict[str, SourcePrior]:
    tables = tomllib.loads((files("chirpsift.configs") / "priors.toml").read_text("utf-8"))
    return {name: SourcePrior(**table) for name, table in tables.items()}


def get_named_prior(name: str) -> SourcePrior:
    if name.lower() not in load_named_priors():
        raise InputError(f"Unknown prior {name!r}. The named priors are {', '.join(load_named_priors())}.")
    return load_named_priors()[name.lower()]
