"""The joint prior of exact inference, split into sampled and marginalised parameters."""

import math
from dataclasses import dataclass, field
from typing import Protocol

import lal
import numpy as np
import torch
from torch import Tensor

from chirpsift.simulator import cosmology
from chirpsift.simulator.binary import compute_component_masses
from chirpsift.simulator.detectors import MAX_GEOCENTRE_DELAY, compute_sidereal_time, rotate_sky
from chirpsift.simulator.glitches import GLITCH_WINDOW, AntiGlitch, GlitchModel
from chirpsift.simulator.numerics import TAU, interpolate_linear
from chirpsift.simulator.priors.coordinates import decode_intrinsic, encode_intrinsic
from chirpsift.simulator.priors.source import MERGER_WINDOW, Bounds, SourcePrior
from chirpsift.simulator.waveforms import REFERENCE_FREQUENCY
from chirpsift.types import Array, Parameters

DISTANCE_CELLS = 4096


class Marginal(Protocol):
    """The prior of one parameter. bilby's priors implement this protocol."""

    def rescale(self, val: Array) -> Array:
        """The quantile function."""

    def cdf(self, val: Array) -> Array: ...


@dataclass(frozen=True)
class Uniform:
    low: float
    high: float

    def rescale(self, val: Array) -> Array:
        return self.low + (self.high - self.low) * val

    def cdf(self, val: Array) -> Array:
        return (val - self.low) / (self.high - self.low)


@dataclass(frozen=True)
class LogUniform:
    low: float
    high: float

    def rescale(self, val: Array) -> Array:
        return self.low * (self.high / self.low) ** val

    def cdf(self, val: Array) -> Array:
        return np.log(val / self.low) / math.log(self.high / self.low)


class Declination:
    def rescale(self, val: Array) -> Array:
        return np.arcsin(2 * val - 1)

    def cdf(self, val: Array) -> Array:
        return (1 + np.sin(val)) / 2


def get_support(marginal: Marginal) -> tuple[float, float]:
    """The 1e-9 and 1 - 1e-9 quantiles."""
    low, high = marginal.rescale(np.array([1e-9, 1 - 1e-9]))
    return float(low), float(high)


@dataclass(frozen=True)
class ExtrinsicPrior:
    """The prior of the marginalised parameters. The phase is either marginalised or sampled."""

    ln_distance: tuple[float, float]
    distance_cdf: Array  # at DISTANCE_CELLS + 1 even steps of ln distance
    ra: Marginal = Uniform(0, TAU)
    dec: Marginal = field(default_factory=Declination)
    psi: Marginal = Uniform(0, math.pi)
    time: Marginal = Uniform(-MERGER_WINDOW, MERGER_WINDOW)
    phase: Marginal | None = None  # None: uniform on [0, 2 pi)
    # A rotation to the Earth-fixed frame. If it is set, `ra` and `dec` are the longitude and latitude before it.
    sky_frame: Array | None = None
    time_detector: str | None = None  # if it is set, `time` is the arrival time there, and not at the geocentre

    def get_geocentric_window(self) -> tuple[float, float]:
        """Bounds on the time at the geocentre, in s from the trigger."""
        (earliest, latest), margin = get_support(self.time), MAX_GEOCENTRE_DELAY * bool(self.time_detector)
        return earliest - margin, latest + margin

    def compute_sky_rotation(self, gps: float) -> Array:
        """The matrix from the frame of `ra` and `dec` to the Earth-fixed one."""
        if self.sky_frame is not None:
            return self.sky_frame
        cos, sin = math.cos(angle := compute_sidereal_time(gps)), math.sin(angle)
        return np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])

    def convert_sky(self, longitude: Array, latitude: Array, gps: float, time: Array) -> dict[str, Array]:
        """Right ascension and declination, from draws of the marginals `ra` and `dec`, `time` s after `gps`."""
        if self.sky_frame is not None:
            rotated = rotate_sky(*map(torch.tensor, (longitude, latitude, self.sky_frame)))
            sidereal_time = compute_sidereal_time(gps) + time * TAU / lal.DAYSID_SI
            longitude, latitude = (rotated[0].numpy() + sidereal_time) % TAU, rotated[1].numpy()
        return {"ra": longitude, "dec": latitude}


class BinaryPrior(Protocol):
    """Masses, spins and orientation as a map from the unit cube."""

    size: int
    extrinsic: ExtrinsicPrior
    enclosing_prior: SourcePrior  # the approximation that conditions the network

    def get_bounds(self, gps: float) -> Bounds:
        """The bounds that are not physical limits, for a trigger at `gps`."""

    def decode(self, unit_points: Array) -> tuple[Parameters, Array, Array]:
        """Returns the parameters, the ln distance bounds of shape (n, 2), and the log density in the unit cube."""

    def encode(self, source: Parameters) -> Array: ...

    def sample(self, count: int, rng: np.random.Generator) -> Parameters:
        """Draw all 15 parameters."""


class NativePrior:
    """A `SourcePrior`, over a cube whose axes are the flow's coordinates."""

    def __init__(
        self, prior: SourcePrior, reference_frequency: float = REFERENCE_FREQUENCY, higher_modes: bool = False
    ):
        self.reference_frequency, self.higher_modes = reference_frequency, float(higher_modes)
        self.enclosing_prior, support = prior, prior.support
        self.ranges = {
            "ln_mass_ratio": tuple(math.log(bound) for bound in support.mass_ratio),
            **dict.fromkeys(("spin_2z", "spin_1z"), (0, 1)),
            "cos_theta_jn": (-1, 1),
            **dict.fromkeys(("spin_1", "spin_2"), (0, 1)),
            "phi_12": (0, TAU),
            "ln_chirp_mass": tuple(math.log(bound) for bound in support.chirp_mass),
            "phi_jl": (0, TAU),
        }
        self.size = len(self.ranges)
        self.low, self.high = np.array(list(self.ranges.values()), float).T

        # At fixed detector-frame masses, a prior uniform in source masses has a factor (1 + z)^-2.
        ln_min, ln_max = np.log(prior.distance)
        self._ln_distance = torch.linspace(ln_min, ln_max, DISTANCE_CELLS + 1, dtype=torch.float64)
        comoving = cosmology.compute_comoving_distance(self._ln_distance.exp())
        cell_weights = (comoving**3 if prior.distance_law == "volume" else comoving.log()).diff()
        cell_centres = (self._ln_distance[:-1] + self._ln_distance.diff() / 2).exp()
        cell_weights = cell_weights / support.compute_mass_frame_factor(cell_centres) ** 2
        self._distance_cdf = torch.nn.functional.pad(cell_weights.cumsum(0), (1, 0)) / cell_weights.sum()
        self.extrinsic = ExtrinsicPrior((ln_min, ln_max), self._distance_cdf.numpy())

        midpoints = (torch.arange(300, dtype=torch.float64) + 0.5) / 300
        ln_mass, ln_q = (
            Uniform(*self.ranges[name]).rescale(midpoints.numpy()) for name in ("ln_chirp_mass", "ln_mass_ratio")
        )
        mass_grid = torch.cartesian_prod(*map(torch.from_numpy, (ln_mass, ln_q))).exp().T
        self._normalisation = self._compute_mass_density(*mass_grid)[1].mean()

    def _compute_mass_density(self, chirp_mass: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
        """The range of ln distance, and the density over ln chirp mass and ln q up to a constant."""
        support = self.enclosing_prior.support
        low, high = support.compute_chirp_mass_range(q)
        log_distance_bounds = torch.stack(support.compute_distance_range(chirp_mass, q), -1).log()
        mass_1, mass_2 = compute_component_masses(chirp_mass, q)
        cdf_bounds = interpolate_linear(log_distance_bounds, self._ln_distance, self._distance_cdf)
        distance_probability = cdf_bounds.diff()[:, 0]
        in_support = (chirp_mass >= low) & (chirp_mass <= high) & (distance_probability > 1e-12)
        return log_distance_bounds, mass_1 * mass_2 * distance_probability * in_support

    def get_bounds(self, gps: float) -> Bounds:
        return self.enclosing_prior.get_bounds(gps)

    def map_to_coordinates(self, unit_points: Array) -> Parameters:
        return dict(zip(self.ranges, torch.from_numpy(self.low + (self.high - self.low) * unit_points).T, strict=True))

    def map_to_unit_cube(self, coordinates: Parameters) -> Array:
        points = np.column_stack([coordinates[name].double() for name in self.ranges])
        return (points - self.low) / (self.high - self.low)

    def decode(self, unit_points: Array) -> tuple[Parameters, Array, Array]:
        source = decode_intrinsic(self.map_to_coordinates(unit_points), self.reference_frequency, self.higher_modes)
        log_distance_bounds, density = self._compute_mass_density(source["chirp_mass"], source["mass_ratio"])
        return source, log_distance_bounds.numpy(), (density.abs() / self._normalisation).log().numpy()

    def encode(self, source: Parameters) -> Array:
        return self.map_to_unit_cube(encode_intrinsic(source, self.reference_frequency, self.higher_modes))

    def sample(self, count: int, rng: np.random.Generator) -> Parameters:
        return self.enclosing_prior.sample(count, rng)


@dataclass(frozen=True)
class GlitchPrior:
    """The prior of one optional glitch in one detector."""

    detector: str
    probability: float
    marginals: dict[str, Marginal]  # snr, the model's own parameters, phase and time
    model: GlitchModel

    @property
    def min_feature_width(self) -> float:
        """The width in ln f of the narrowest spectral feature that the prior allows."""
        return self.model.narrowest({name: get_support(marginal) for name, marginal in self.marginals.items()})

    @property
    def allows_narrowband(self) -> bool:
        """Whether it allows glitches much narrower in frequency than the default prior does."""
        return self.min_feature_width < 0.8 * GlitchPrior.build_default(self.detector, 1).min_feature_width

    @classmethod
    def build_default(
        cls,
        detector: str,
        probability: float,
        window: tuple[float, float] = GLITCH_WINDOW,
        model: GlitchModel | None = None,
    ) -> "GlitchPrior":
        model = model or AntiGlitch()
        marginals: dict[str, Marginal] = {
            name: LogUniform(*bounds) for name, bounds in model.log_uniform_ranges.items()
        }
        return cls(detector, probability, marginals | {"phase": Uniform(0, TAU), "time": Uniform(*window)}, model)


@dataclass(frozen=True)
class JointPrior:
    binary: BinaryPrior
    glitches: tuple[GlitchPrior, ...]

    @property
    def allows_narrowband(self) -> bool:
        return any(glitch.allows_narrowband for glitch in self.glitches)
