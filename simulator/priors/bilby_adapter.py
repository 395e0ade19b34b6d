"""Adapters from bilby prior files to `JointPrior`. Parameters that a file omits get their default priors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from bilby.core import prior as core
from bilby.gw import conversion
from bilby.gw import prior as gw
from scipy.stats import qmc
from torch import Tensor

from chirpsift.errors import InputError
from chirpsift.simulator import binary, cosmology
from chirpsift.simulator.calibration import DetectorCalibration
from chirpsift.simulator.detectors import DEFAULT_NETWORK, SUPPORTED_DETECTORS, compute_arrival_delay
from chirpsift.simulator.numerics import TAU, index_parameters
from chirpsift.simulator.priors.coordinates import decode_intrinsic
from chirpsift.simulator.priors.detector_frame import DETECTOR_TIMES, compute_detector_frame, resolve_sky_entries
from chirpsift.simulator.priors.joint import (
    DISTANCE_CELLS,
    BinaryPrior,
    ExtrinsicPrior,
    GlitchPrior,
    Marginal,
    NativePrior,
    Uniform,
    get_support,
)
from chirpsift.simulator.priors.prior_file import read_priors
from chirpsift.simulator.priors.prior_text import PriorText
from chirpsift.simulator.priors.source import (
    MAX_SPIN,
    PERIODS,
    PHYSICAL_RANGES,
    Bounds,
    SourcePrior,
    get_named_prior,
    remove_physical_limits,
)
from chirpsift.simulator.waveforms import REFERENCE_FREQUENCY
from chirpsift.types import Array, Parameters

_MASS_SCALES = ("mass_1", "mass_2", "chirp_mass", "total_mass")
_MASSES = (*_MASS_SCALES, *(f"{name}_source" for name in _MASS_SCALES), "mass_ratio", "symmetric_mass_ratio")
_SPINS = tuple(f"{name}_{i}" for i in (1, 2) for name in ("a", "chi", "tilt", "cos_tilt"))
_SAMPLED_NAMES = (*_MASSES, *_SPINS, "phi_12", "phi_jl", "theta_jn", "cos_theta_jn")
_CONSTRAINT_NAMES = (*_SAMPLED_NAMES, "chi_eff", "chi_p", "redshift", "luminosity_distance")
_EXTRINSIC_NAMES = (
    "ra",
    "dec",
    "azimuth",
    "zenith",
    "psi",
    "phase",
    "luminosity_distance",
    "geocent_time",
    *DETECTOR_TIMES,
)
_CALIBRATION_PREFIXES = tuple(f"recalib_{detector}_" for detector in SUPPORTED_DETECTORS)
_ANGLE_TOLERANCE = 0.02  # admits 3.15 for pi, and 6.3 for 2 pi
# From bilby-antiglitch's parameter names.
ANTIGLITCH_NAMES = {"A": "snr", "f": "frequency", "gamma": "gamma", "phi": "phase", "tc": "time"}


@dataclass(frozen=True)
class BilbyMarginal:
    """The distribution of factor * (x - origin), where x follows a bilby prior."""

    prior: Any
    factor: float = 1.0
    origin: float = 0.0

    def rescale(self, val: Array) -> Array:
        return self.factor * (np.asarray(self.prior.rescale(val), float) * np.ones_like(val) - self.origin)

    def cdf(self, val: Array) -> Array:
        if self.prior.is_fixed:
            return np.full_like(val, 0.5)
        unscaled = np.clip(val / self.factor + self.origin, self.prior.minimum, self.prior.maximum)
        return np.asarray(self.prior.cdf(unscaled), float)


def build_joint_prior(
    file: PriorText,
    glitches: list[GlitchPrior],
    gps: float,
    duration: float | None,
    reference_frequency: float = REFERENCE_FREQUENCY,
    higher_modes: bool = False,
) -> tuple[BinaryPrior, list[GlitchPrior]]:
    """The file's prior on the binary, and `glitches`, one for each analysed detector, updated with its entries."""
    entries = {name: prior for name, prior in read_priors(file).items() if not name.startswith(_CALIBRATION_PREFIXES)}
    _check_angles(file.origin, entries)
    # Entries for a supported detector that is not analysed are ignored.
    detectors = (*SUPPORTED_DETECTORS, *(glitch.detector for glitch in glitches))
    glitch_names = [name for name in entries if name.startswith(detectors) and name not in DETECTOR_TIMES]
    glitch_entries = {name: entries.pop(name) for name in glitch_names}
    binary_prior = FilePrior(file.origin, entries, gps, [glitch.detector for glitch in glitches])
    duration = duration or binary_prior.enclosing_prior.duration
    glitches = [_build_glitch_prior(file.origin, glitch, glitch_entries, gps, duration) for glitch in glitches]
    if FlowCoordinateFilePrior.is_applicable(binary_prior):
        return FlowCoordinateFilePrior(binary_prior, reference_frequency, higher_modes), glitches
    return binary_prior, glitches


def build_calibration(file: PriorText, bands: Mapping[str, tuple[float, float]]) -> dict[str, DetectorCalibration]:
    """The priors of the file's `recalib_*` entries, for the detectors that have a band in `bands`."""
    entries, calibration = read_priors(file) if "recalib_" in file.text else {}, {}
    for detector, band in bands.items():
        if own := {name: prior for name, prior in entries.items() if name.startswith(f"recalib_{detector}_")}:
            calibration[detector] = DetectorCalibration(detector, own, band, file.origin)
    return calibration


def get_antiglitch_factor(name: str, duration: float) -> float:
    """Our parameter over bilby-antiglitch's parameter `name`, for a segment of `duration` seconds."""
    return {"A": 2 / math.sqrt(duration), "phi": 2.0}.get(name, 1.0)


def _build_glitch_prior(
    origin: str, glitch: GlitchPrior, entries: dict[str, Any], gps: float, duration: float
) -> GlitchPrior:
    detector, probability = glitch.detector, glitch.probability
    marginals = dict(glitch.marginals)
    for key, prior in entries.items():
        if not key.startswith(detector):
            continue
        suffix = key.removeprefix(f"{detector}_")
        name = ANTIGLITCH_NAMES.get(suffix, suffix.removeprefix("glitch_") if suffix.startswith("glitch_") else "")
        if suffix == "glitch" and prior.is_fixed and 0 <= prior.peak <= 1:
            glitch = replace(glitch, probability=prior.peak if probability == 0.5 else probability)
        elif name in marginals and not isinstance(prior, core.Constraint):
            factor = get_antiglitch_factor(suffix, duration)
            marginals[name] = (
                _build_time_marginal(origin, key, prior, gps) if name == "time" else BilbyMarginal(prior, factor)
            )
        else:
            known = ", ".join(f"{detector}_glitch_{name}" for name in marginals)
            raise InputError(
                f"{origin}: cannot use {key}. Give priors for {known}, or a probability for {detector}_glitch."
            )
    if any(get_support(marginals[name])[0] <= 0 for name in ("snr", *glitch.model.shape_ranges)):
        raise InputError(
            f"{origin}: the priors of {detector}'s glitch must have a positive minimum for its SNR and shape."
        )
    return replace(glitch, marginals=marginals)


def _build_time_marginal(origin: str, key: str, prior: Any, gps: float) -> Marginal:
    marginal = BilbyMarginal(prior, origin=gps)
    if max(map(abs, get_support(marginal))) > 128:
        raise InputError(f"{origin}: {key} must be a GPS time near the trigger, {gps}.")
    return marginal


def _build_default_entries(origin: str, entries: dict[str, Any]) -> dict[str, Any]:
    """The default priors of the mass, spin and orientation parameters that `entries` does not determine."""
    base, defaults = get_named_prior("bbh"), {}
    sampled = [name for name, prior in entries.items() if not isinstance(prior, core.Constraint)]
    masses = [name for name in sampled if name in _MASSES]
    ratios = [name for name in masses if name.endswith("ratio")]
    if (
        len(masses) > 2
        or len(ratios) > 1
        or len({name.endswith("_source") for name in masses if name not in ratios}) > 1
    ):
        raise InputError(f"{origin}: give priors for two mass parameters of one frame, not {', '.join(masses)}.")

    def get_range(name: str) -> tuple[float, float]:
        return (entries[name].minimum, entries[name].maximum) if name in entries else getattr(base, name)

    if len(masses) == len(ratios):
        defaults["chirp_mass"] = gw.UniformInComponentsChirpMass(*get_range("chirp_mass"))
    if len(masses) < 2 and not ratios:
        defaults["mass_ratio"] = gw.UniformInComponentsMassRatio(*get_range("mass_ratio"))
    aligned = [f"chi_{i}" in sampled for i in (1, 2)]
    for i in (1, 2):
        spin_names = [name for name in sampled if name in _SPINS and name.endswith(str(i))]
        if aligned[i - 1] and len(spin_names) > 1:
            raise InputError(
                f"{origin}: chi_{i} makes that spin aligned, so it conflicts with {', '.join(spin_names)}."
            )
        if not aligned[i - 1]:
            defaults[f"a_{i}"] = core.Uniform(0, MAX_SPIN)
            defaults |= {} if f"cos_tilt_{i}" in sampled else {f"tilt_{i}": core.Sine()}
    defaults |= dict.fromkeys(("phi_12", "phi_jl"), core.DeltaFunction(0.0) if all(aligned) else core.Uniform(0, TAU))
    return defaults | ({} if "cos_theta_jn" in sampled else {"theta_jn": core.Sine()})


class FilePrior:
    """A `BinaryPrior` whose cube has an axis for each parameter that the file samples."""

    def __init__(self, origin: str, entries: dict[str, Any], gps: float, detectors: Sequence[str] = DEFAULT_NETWORK):
        self.gps = gps
        self.constraints = {
            name: (prior.minimum, prior.maximum)
            for name, prior in entries.items()
            if isinstance(prior, core.Constraint)
        }
        sampled = {name: prior for name, prior in entries.items() if name not in self.constraints}
        priors = _build_default_entries(origin, entries) | resolve_sky_entries(origin, sampled)
        self.entries = dict(priors)  # as bilby's objects, with the defaults of masses, spins and orientation
        extrinsic: dict[str, Any] = {name: priors.pop(name) for name in _EXTRINSIC_NAMES if name in priors}
        if unknown := [
            *(name for name in priors if name not in _SAMPLED_NAMES),
            *(name for name in self.constraints if name not in _CONSTRAINT_NAMES),
        ]:
            raise InputError(
                f"{origin}: unknown parameter {unknown[0]}. The documentation lists those that a prior may have."
            )
        self.extrinsic = _build_extrinsic_prior(origin, extrinsic, gps, detectors)
        self.fixed = {name: float(prior.peak) for name, prior in priors.items() if prior.is_fixed}
        self.marginals: dict[str, Marginal] = {
            name: BilbyMarginal(prior) for name, prior in priors.items() if not prior.is_fixed
        }
        # Where the masses or a constraint depend on the distance, it is sampled instead of marginalised.
        self.samples_distance = any(
            name.endswith("_source") or name in ("redshift", "luminosity_distance")
            for name in [*priors, *self.constraints]
        )
        self.size, self.log_acceptance = max(len(self.marginals) + self.samples_distance, 1), 0.0
        self._ln_distance = np.linspace(*self.extrinsic.ln_distance, DISTANCE_CELLS + 1)

        source, _, log_density = self.decode(qmc.Sobol(self.size, rng=0).random_base2(18).clip(1e-9, 1 - 1e-9))
        is_allowed = np.isfinite(log_density)
        if is_allowed.sum() < 100:
            raise InputError(
                f"{origin}: its constraints leave almost none of its prior. Narrow the sampled ranges to match."
            )
        self.log_acceptance = math.log(is_allowed.mean())
        ranges = {name: source[name].numpy()[is_allowed] for name in ("chirp_mass", "mass_ratio")}
        min_distance, max_distance = np.exp(self.extrinsic.ln_distance)
        self.enclosing_prior = SourcePrior(
            chirp_mass=(0.999 * ranges["chirp_mass"].min(), 1.001 * ranges["chirp_mass"].max()),
            mass_ratio=(0.999 * ranges["mass_ratio"].min(), min(1.001 * ranges["mass_ratio"].max(), 1)),
            mass_1=(1e-3, 1e5),
            mass_2=(1e-3, 1e5),
            distance=(0.999 * min_distance, 1.001 * max_distance),
        )

    def get_bounds(self, gps: float) -> Bounds:
        extrinsic = self.extrinsic
        names = ("ra", "dec", "psi", "phase") if extrinsic.sky_frame is None else ("psi", "phase")
        angles = {name: marginal for name in names if (marginal := getattr(extrinsic, name))}
        ranges = {name: get_support(marginal) for name, marginal in (self.marginals | angles).items()}
        min_distance, max_distance = np.exp(extrinsic.ln_distance)
        earliest, latest = get_support(extrinsic.time)
        time_name = f"{extrinsic.time_detector or 'geocent'}_time"
        ranges |= {"luminosity_distance": (min_distance, max_distance), time_name: (gps + earliest, gps + latest)}
        for name, (low, high) in self.constraints.items():
            sampled_range = ranges.get(name, (low, high))
            ranges[name] = max(low, sampled_range[0]), min(high, sampled_range[1])
        return remove_physical_limits(ranges)

    def decode(self, unit_points: Array) -> tuple[Parameters, Array, Array]:
        values = {
            name: marginal.rescale(unit_points[:, i]) for i, (name, marginal) in enumerate(self.marginals.items())
        }
        values |= {name: np.full(len(unit_points), value) for name, value in self.fixed.items()}
        log_distance_bounds = np.tile(self.extrinsic.ln_distance, (len(unit_points), 1))
        if self.samples_distance:
            ln_distance = np.interp(unit_points[:, -1], self.extrinsic.distance_cdf, self._ln_distance)
            log_distance_bounds[:] = ln_distance[:, None]
        distance = torch.from_numpy(np.exp(log_distance_bounds[:, 0]))
        redshift_factor = 1 + cosmology.compute_redshift(distance).numpy()
        masses = {
            name.removesuffix("_source"): value * (redshift_factor if name.endswith("_source") else 1)
            for name, value in values.items()
            if name in _MASSES
        }
        with np.errstate(invalid="ignore"):
            masses = conversion.generate_component_masses(masses, require_add=True)
        mass_1, mass_2 = torch.from_numpy(masses["mass_1"]), torch.from_numpy(masses["mass_2"])
        for i in (1, 2):
            if f"chi_{i}" in values:
                values |= {f"a_{i}": np.abs(values[f"chi_{i}"]), f"tilt_{i}": math.pi * (values[f"chi_{i}"] < 0)}
        values |= {
            name.removeprefix("cos_"): np.arccos(value) for name, value in values.items() if name.startswith("cos_")
        }
        names = ("a_1", "a_2", "tilt_1", "tilt_2", "phi_12", "phi_jl", "theta_jn")
        source = {name: torch.from_numpy(values[name]) for name in names}
        source |= {"chirp_mass": binary.compute_chirp_mass(mass_1, mass_2), "mass_ratio": mass_2 / mass_1}
        return source, log_distance_bounds, self.compute_log_constraint(source, distance)

    def compute_log_constraint(self, source: Parameters, distance: Tensor) -> Array:
        """The log of the constraints' normalised indicator function."""
        is_allowed = (
            (source["mass_ratio"] <= 1 + 1e-12)
            & (source["mass_ratio"] > 0)
            & (source["a_1"].maximum(source["a_2"]) <= 1)
        )
        if self.constraints:
            parameters = binary.convert_parameters(source | {"luminosity_distance": distance})
            for name, (low, high) in self.constraints.items():
                is_allowed &= (parameters[name] >= low) & (parameters[name] <= high)
        return np.where(is_allowed, -self.log_acceptance, -np.inf)

    def sample(self, count: int, rng: np.random.Generator) -> Parameters:
        candidate_count = math.ceil((2 * count + 8) * math.exp(-self.log_acceptance))
        source, log_distance_bounds, log_density = self.decode(rng.random((candidate_count, self.size)))
        rows, extrinsic = np.flatnonzero(np.isfinite(log_density))[:count], self.extrinsic
        if len(rows) < count:
            return self.sample(count, rng)
        marginals = {
            name: getattr(extrinsic, name) or Uniform(0, TAU) for name in ("ra", "dec", "psi", "time", "phase")
        }
        samples = {name: marginal.rescale(rng.random(count)) for name, marginal in marginals.items()}
        samples |= extrinsic.convert_sky(samples["ra"], samples["dec"], self.gps, samples["time"])
        if extrinsic.time_detector:
            samples["time"] -= compute_arrival_delay(extrinsic.time_detector, samples["ra"], samples["dec"], self.gps)
        ln_distance = (
            log_distance_bounds[rows, 0]
            if self.samples_distance
            else np.interp(rng.random(count), extrinsic.distance_cdf, self._ln_distance)
        )
        samples["luminosity_distance"] = np.exp(ln_distance)
        intrinsic = index_parameters(source, torch.from_numpy(rows))
        return intrinsic | {name: torch.from_numpy(value) for name, value in samples.items()}

    def encode(self, source: Parameters) -> Array:
        parameters = binary.convert_parameters(source)
        columns = [marginal.cdf(parameters[name].numpy()) for name, marginal in self.marginals.items()]
        if self.samples_distance or not columns:
            ln_distance = source["luminosity_distance"].log()
            columns.append(np.asarray(np.interp(ln_distance, self._ln_distance, self.extrinsic.distance_cdf)))
        return np.column_stack(columns)


class FlowCoordinateFilePrior(NativePrior):
    """A file's prior in the flow's coordinates, where the network can propose and posteriors are less curved."""

    _MASSES = "chirp_mass", "mass_ratio"

    def __init__(self, file: FilePrior, reference_frequency: float = REFERENCE_FREQUENCY, higher_modes: bool = False):
        super().__init__(file.enclosing_prior, reference_frequency, higher_modes)
        self.file, self.entries, self.constraints = file, file.entries, file.constraints
        self.extrinsic = file.extrinsic

    def get_bounds(self, gps: float) -> Bounds:
        return self.file.get_bounds(gps)

    @classmethod
    def is_applicable(cls, file: FilePrior) -> bool:
        """Whether it is broad in chirp mass and mass ratio, and has the default spins and orientation."""
        broad_types = core.Uniform, gw.UniformInComponentsChirpMass, gw.UniformInComponentsMassRatio
        if file.samples_distance or not all(type(file.entries.get(name)) in broad_types for name in cls._MASSES):
            return False
        return all(
            type(file.entries.get(name)) is type(default)
            and np.allclose(
                get_support(BilbyMarginal(file.entries[name])), get_support(BilbyMarginal(default)), rtol=0, atol=1e-9
            )
            for name, default in _build_default_entries("", {}).items()
            if name not in cls._MASSES
        )

    def decode(self, unit_points: Array) -> tuple[Parameters, Array, Array]:
        source = decode_intrinsic(self.map_to_coordinates(unit_points), self.reference_frequency, self.higher_modes)
        log_distance_bounds = np.tile(self.extrinsic.ln_distance, (len(unit_points), 1))
        density = np.ones(len(unit_points))
        for name in self._MASSES:
            values = source[name].numpy()
            density *= self.entries[name].prob(values) * values * np.ptp(self.ranges[f"ln_{name}"])
        with np.errstate(divide="ignore"):
            log_constraint = self.file.compute_log_constraint(source, torch.ones(len(unit_points)).double())
            return source, log_distance_bounds, np.log(density) + log_constraint

    def sample(self, count: int, rng: np.random.Generator) -> Parameters:
        return self.file.sample(count, rng)


def _check_angles(origin: str, entries: dict[str, Any]) -> None:
    """Raise InputError if an angle's prior exceeds its range in radians, as one in degrees does."""
    for name, prior in entries.items():
        is_periodic = name in (*PERIODS, "azimuth") or name.endswith(("_phase", "_phi"))
        if not (is_periodic or name.removeprefix("cos_") in ("tilt_1", "tilt_2", "theta_jn", "dec", "zenith")):
            continue
        ranges = PHYSICAL_RANGES | {"zenith": (0, math.pi)}
        minimum, maximum = (-TAU, TAU) if is_periodic else ranges.get(name, (-1, 1))
        low, high = (
            (prior.minimum, prior.maximum) if isinstance(prior, core.Constraint) else get_support(BilbyMarginal(prior))
        )
        if low < minimum - _ANGLE_TOLERANCE or high > maximum + _ANGLE_TOLERANCE:
            raise InputError(
                f"{origin}: {name} spans {low:g} to {high:g}, outside its range of {minimum:.4g} to {maximum:.4g}. "
                "Give angles in radians, with priors that end within that range."
            )


def _build_extrinsic_prior(
    origin: str, entries: dict[str, Any], gps: float, detectors: Sequence[str]
) -> ExtrinsicPrior:
    extrinsic = NativePrior(get_named_prior("bbh")).extrinsic
    if "luminosity_distance" in entries:
        distance = BilbyMarginal(entries["luminosity_distance"])
        min_distance, max_distance = get_support(distance)
        if not 0 <= min_distance <= max_distance < math.inf or max_distance == 0:
            raise InputError(f"{origin}: luminosity_distance must be positive.")
        ln_min = math.log(max(min_distance, 1e-5 * max_distance))
        ln_distance = np.linspace(ln_min, math.log(max_distance), DISTANCE_CELLS + 1)
        is_fixed = min_distance == max_distance
        cdf = np.linspace(0, 1, DISTANCE_CELLS + 1) if is_fixed else distance.cdf(np.exp(ln_distance))
        extrinsic = ExtrinsicPrior((ln_distance[0], ln_distance[-1]), (cdf - cdf[0]) / (cdf[-1] - cdf[0]))
    changes: dict[str, Any] = {
        name: BilbyMarginal(entries[name]) for name in ("ra", "dec", "psi", "phase") if name in entries
    }
    if type(entries.get("phase")) is core.Uniform and math.isclose(entries["phase"].width, TAU, rel_tol=1e-4):
        del changes["phase"]
    if "zenith" in entries:
        changes["ra"], changes["dec"] = BilbyMarginal(entries["azimuth"]), BilbyMarginal(entries["zenith"], -1, TAU / 4)
        changes["sky_frame"] = compute_detector_frame(origin, detectors)
    if len(times := [name for name in entries if name.endswith("_time")]) > 1:
        raise InputError(f"{origin}: give a prior for only one of {' and '.join(times)}.")
    for name in times:
        changes |= {
            "time": _build_time_marginal(origin, name, entries[name], gps),
            "time_detector": DETECTOR_TIMES.get(name),
        }
    return replace(extrinsic, **changes)
