"""The flow's coordinates, in which the prior is uniform for spins, angles and glitch parameters.

The phase has no coordinate. psi + pi / 2 shares the coordinate of psi: it changes the signal's sign, which only the
phases of the odd modes distinguish from a change of the orbital phase. The flow is not given those.
"""

import math

import torch
from torch import Tensor

from chirpsift.infer.network.geometry import Geometry, compute_scalar_product
from chirpsift.simulator.detectors import DetectorNetwork, compute_direction
from chirpsift.simulator.numerics import TAU
from chirpsift.simulator.priors.coordinates import decode_intrinsic, encode_intrinsic
from chirpsift.types import Parameters

_MIN_LOG_ARGUMENT = 1e-12
_LOG_PARAMETERS = ("snr", "frequency", "gamma")  # glitch parameters whose coordinate is their logarithm


def encode_source(
    source: Parameters, role_order: Tensor, higher_modes: Tensor | float, sidereal_time: float = 0.0
) -> Parameters:
    """Map source parameters to coordinates. The next two arguments are as in a `DataSummary`. Angles are in radians."""
    direction = compute_direction(source["ra"] - sidereal_time, source["dec"]).unbind(-1)
    horizontal, vertical, axial = (compute_scalar_product(direction, axis) for axis in Geometry(role_order).frame)
    return encode_intrinsic(source, higher_modes=higher_modes) | {
        "delay": axial,
        "azimuth": torch.atan2(vertical, horizontal) % TAU,
        "polarisation": 4 * source["psi"] % TAU,
        "ln_distance": source["luminosity_distance"].log(),
        "time": source["time"],
    }


def decode_source(
    coordinates: Parameters,
    psi_branch: Tensor,
    role_order: Tensor,
    higher_modes: Tensor | float,
    sidereal_time: Tensor | float = 0.0,
) -> Parameters:
    """The inverse of `encode_source`. `psi_branch`, 0 or 1, selects psi or psi + pi / 2, which share a coordinate."""
    x, y, z = Geometry(role_order).decode_direction(coordinates["delay"], coordinates["azimuth"])
    return decode_intrinsic(coordinates, higher_modes=higher_modes) | {
        "ra": (torch.atan2(y, x) + sidereal_time) % TAU,
        "dec": z.clamp(-1, 1).arcsin(),
        "psi": coordinates["polarisation"] / 4 + psi_branch.to(z) * (math.pi / 2),
        "luminosity_distance": coordinates["ln_distance"].exp(),
        "time": coordinates["time"],
    }


def encode_glitches(glitch: Parameters, detectors: DetectorNetwork) -> Parameters:
    """Map glitch parameters, shape (..., detectors), to coordinates. Those of an absent glitch are arbitrary."""
    coordinates = {}
    for i, detector in enumerate(detectors):
        coordinates[f"{detector}_glitch"] = (glitch["snr"][..., i] > 0).to(glitch["snr"])
        coordinates |= {
            f"{detector}_ln_{name}": glitch[name][..., i].clamp(min=_MIN_LOG_ARGUMENT).log() for name in _LOG_PARAMETERS
        }
        coordinates |= {f"{detector}_{name}": glitch[name][..., i] for name in ("time", "phase")}
    return coordinates


def decode_glitch(coordinates: Parameters, detector: str) -> Parameters:
    """One detector's glitch parameters. An absent glitch has an SNR of 0."""
    glitch = {name: coordinates[f"{detector}_ln_{name}"].exp() for name in _LOG_PARAMETERS}
    glitch["snr"] = glitch["snr"] * coordinates[f"{detector}_glitch"]
    return glitch | {name: coordinates[f"{detector}_{name}"] for name in ("time", "phase")}


def decode_glitches(coordinates: Parameters, detectors: DetectorNetwork) -> Parameters:
    """The inverse of `encode_glitches`."""
    glitches = [decode_glitch(coordinates, detector) for detector in detectors]
    return {name: torch.stack([glitch[name] for glitch in glitches], -1) for name in glitches[0]}
