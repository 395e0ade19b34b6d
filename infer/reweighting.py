"""The fast mode under a prior file: the network's samples, weighted by that prior over the network's own."""

import math

import numpy as np
import torch

from chirpsift.infer.default_prior import CHIRP_MASS_LIMITS, MAX_DISTANCE, MIN_MASS_RATIO
from chirpsift.simulator import cosmology
from chirpsift.simulator.binary import compute_component_masses
from chirpsift.simulator.detectors import compute_arrival_delay, compute_sidereal_time, rotate_sky
from chirpsift.simulator.numerics import TAU
from chirpsift.simulator.priors.bilby_adapter import FilePrior, FlowCoordinateFilePrior
from chirpsift.simulator.priors.joint import GlitchPrior, JointPrior, Marginal, get_support
from chirpsift.simulator.priors.source import MAX_SPIN, MERGER_WINDOW, PERIODS
from chirpsift.types import Array, Parameters

_INTRINSIC_NAMES = ("chirp_mass", "mass_ratio", "a_1", "a_2", "tilt_1", "tilt_2", "phi_12", "phi_jl", "theta_jn")
_NAMES = (*_INTRINSIC_NAMES, "luminosity_distance", "ra", "dec", "psi", "time")
_STEPS = dict.fromkeys(_NAMES, 1e-6) | {"luminosity_distance": 1e-3, "time": 1e-4}  # GPS times have 2e-7 s resolution
_TOLERANCE = 1.002  # `FilePrior.enclosing_prior` has a margin


def find_reweighting_limit(prior: JointPrior) -> str | None:
    """A description of the first way in which a file's `prior` exceeds the network's, or None."""
    file = _get_file_prior(prior)
    enclosing, extrinsic = file.enclosing_prior, file.extrinsic
    ranges = [get_support(marginal) for marginal in (extrinsic.ra, extrinsic.dec, extrinsic.psi, extrinsic.time)]
    has_fixed = any(low == high for low, high in (*ranges, extrinsic.ln_distance))
    spins = [get_support(file.marginals[name])[1] for name in ("a_1", "a_2") if name in file.marginals]
    (min_mass, max_mass), (low, high) = enclosing.chirp_mass_range, CHIRP_MASS_LIMITS
    limits = {
        "needs precessing spins, and no fixed parameter": has_fixed or len(file.marginals) < len(_INTRINSIC_NAMES),
        f"supports chirp_mass from {low:g} to {high:g}": min_mass * _TOLERANCE < low or max_mass > high * _TOLERANCE,
        f"supports mass_ratio from {MIN_MASS_RATIO:g}": enclosing.mass_ratio[0] * _TOLERANCE < MIN_MASS_RATIO,
        f"supports luminosity_distance to {MAX_DISTANCE:g} Mpc": enclosing.distance[1] > MAX_DISTANCE * _TOLERANCE,
        f"supports spins to {MAX_SPIN:g}": max(spins, default=0) > MAX_SPIN * _TOLERANCE,
        f"supports times within {MERGER_WINDOW:g} s of the trigger": np.abs(ranges[3]).max() > 1.01 * MERGER_WINDOW,
        "supports only a uniform phase": extrinsic.phase is not None,
        "supports only the default prior of a glitch's parameters": any(
            glitch.marginals != GlitchPrior.build_default("", 1).marginals for glitch in prior.glitches
        ),
    }
    return next((description for description, is_exceeded in limits.items() if is_exceeded), None)


def compute_prior_weights(prior: JointPrior, source: Parameters) -> Array:
    """The file's density over that of a detector-frame `SourcePrior` uniform in volume, up to a constant.

    A file may use any parameters. Its density in ours is the Jacobian of the map to its unit cube.
    """
    file, source = _get_file_prior(prior), {name: source[name] for name in _NAMES}
    cube = _map_to_unit_cube(file, source)
    jacobian = [
        (cube - _map_to_unit_cube(file, source | {name: source[name] - step})) / step for name, step in _STEPS.items()
    ]
    distance, step = source["luminosity_distance"], _STEPS["luminosity_distance"]
    volume = cosmology.compute_comoving_distance(distance) ** 3
    density = (volume - cosmology.compute_comoving_distance(distance - step) ** 3) * source["dec"].cos()
    masses = compute_component_masses(source["chirp_mass"], source["mass_ratio"])
    density *= masses[0] * masses[1] / (source["chirp_mass"] * source["mass_ratio"])
    density *= source["tilt_1"].sin() * source["tilt_2"].sin() * source["theta_jn"].sin()
    # A step across the seam of a periodic parameter has a spurious derivative.
    is_valid = (np.abs(jacobian) * np.array(list(_STEPS.values()))[:, None, None] < 0.5).all((0, 2))
    is_valid &= np.isfinite(file.compute_log_constraint(source, distance)) & (density.numpy() > 0)
    return np.divide(np.abs(np.linalg.det(np.stack(jacobian, 1))), density.numpy(), np.zeros(len(cube)), where=is_valid)


def _get_file_prior(prior: JointPrior) -> FilePrior:
    file = prior.binary.file if isinstance(prior.binary, FlowCoordinateFilePrior) else prior.binary
    assert isinstance(file, FilePrior)
    return file


def _map_to_unit_cube(file: FilePrior, source: Parameters) -> Array:
    extrinsic, values = file.extrinsic, {name: source[name].numpy() for name in ("ra", "dec", "psi", "time")}
    if extrinsic.time_detector:
        delay = compute_arrival_delay(extrinsic.time_detector, values["ra"], values["dec"], file.gps)
        values["time"] = values["time"] + delay
    if extrinsic.sky_frame is not None:
        longitude = source["ra"] - compute_sidereal_time(file.gps)
        rotated = rotate_sky(longitude, source["dec"], torch.tensor(extrinsic.sky_frame).T)
        values |= {"ra": rotated[0].numpy(), "dec": rotated[1].numpy()}
    columns = [_compute_cdf(getattr(extrinsic, name), x, PERIODS.get(name, math.inf)) for name, x in values.items()]
    if not file.samples_distance:
        nodes = np.linspace(*extrinsic.ln_distance, len(extrinsic.distance_cdf))
        columns.append(np.interp(source["luminosity_distance"].log().numpy(), nodes, extrinsic.distance_cdf))
    origins = {name: get_support(file.marginals[name])[0] for name in ("phi_12", "phi_jl")}
    wrapped = {name: origin + (source[name] - origin) % TAU for name, origin in origins.items()}
    return np.column_stack([file.encode(source | wrapped), *columns])


def _compute_cdf(marginal: Marginal, values: Array, period: float) -> Array:
    low = get_support(marginal)[0]
    return marginal.cdf(low + (values - low) % period if math.isfinite(period) else values).clip(0, 1)
