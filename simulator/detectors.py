"""Detector networks: geometry from LAL, with antenna patterns and delays batched in torch.

Directions are in the Earth-fixed frame: `longitude` is right ascension minus sidereal time. Angles are in radians.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Self

import lal
import numpy as np
import torch
from torch import Tensor

from chirpsift.errors import InputError
from chirpsift.simulator.numerics import compute_phasor

MAX_GEOCENTRE_DELAY = 0.0215  # s, for any detector on Earth


class DetectorNetwork(tuple[str, ...]):
    """The names of one or more detectors that LAL defines, in the order of a tensor's detector axis."""

    __slots__ = ()

    def __new__(cls, names: Iterable[str]) -> Self:
        network = super().__new__(cls, names)
        if not network or len(set(network)) < len(network):
            raise InputError(f"detectors={network} must contain at least one detector, and no duplicates.")
        for name in network:
            if name not in lal.cached_detector_by_prefix:
                raise InputError(f"LAL defines no detector {name!r}. Use a prefix such as H1, L1, V1 or K1.")
        return network

    @property
    def locations(self) -> Tensor:
        """Vertex positions in light seconds from the geocentre, shape (detectors, 3)."""
        return _load_geometry(self)[0]

    @property
    def response_tensors(self) -> Tensor:
        """Shape (detectors, 3, 3)."""
        return _load_geometry(self)[1]

    @property
    def baseline_frame(self) -> Tensor:
        """Orthonormal Earth-fixed axes as rows, shape (3, 3). The last points from the second detector to the first."""
        return _compute_baseline(self)[0]

    @property
    def baseline_length(self) -> float:
        """The light travel time between the first two detectors, in seconds."""
        return _compute_baseline(self)[1]

    def compute_delays(self, longitude: Tensor, dec: Tensor) -> Tensor:
        """Arrival time at each detector minus that at the geocentre, in seconds, shape (..., detectors)."""
        return -compute_direction(longitude, dec) @ self.locations.to(dec).T

    def compute_antenna_patterns(self, longitude: Tensor, dec: Tensor, psi: Tensor) -> Tensor:
        """F+ + i Fx of each detector, shape (..., detectors)."""
        cos, sin, sin_dec = longitude.cos(), longitude.sin(), dec.sin()
        # The components of the complex polarisation vector, west + i north.
        x, y, z = torch.complex(sin, -sin_dec * cos), torch.complex(-cos, -sin_dec * sin), 1j * dec.cos()
        products = torch.stack([x * x, y * y, z * z, 2 * x * y, 2 * x * z, 2 * y * z])
        response = self.response_tensors[:, [0, 1, 2, 0, 0, 1], [0, 1, 2, 1, 2, 2]].to(dec)
        antenna_patterns = torch.view_as_complex(torch.tensordot(response, torch.view_as_real(products), 1))
        return (antenna_patterns * compute_phasor(-2 * psi)).movedim(0, -1)


DEFAULT_NETWORK = DetectorNetwork(("H1", "L1"))
"""The detectors that are simulated by default."""

SUPPORTED_DETECTORS = DetectorNetwork(("H1", "K1", "L1", "V1"))
"""The detectors that the commands and the public API accept."""


def check_detectors(names: Sequence[str]) -> None:
    """Raise InputError unless the detectors in a user's input are a non-empty subset of SUPPORTED_DETECTORS."""
    remedy = f"Give one or more of {', '.join(SUPPORTED_DETECTORS)}."
    if not names:
        raise InputError(f"No detector was given. {remedy}")
    for name in names:
        if name not in SUPPORTED_DETECTORS:
            raise InputError(f"Detector {name!r} is not supported. {remedy}")


def compute_sidereal_time(gps: float) -> float:
    """Greenwich mean sidereal time, in radians."""
    return float(lal.GreenwichMeanSiderealTime(gps)) % lal.TWOPI


def compute_direction(longitude: Tensor, dec: Tensor) -> Tensor:
    """The unit vector towards a source, shape (..., 3)."""
    return torch.stack([dec.cos() * longitude.cos(), dec.cos() * longitude.sin(), dec.sin()], -1)


def compute_arrival_delay(detector: str, ra: np.ndarray, dec: np.ndarray, gps: float) -> np.ndarray:
    """Arrival time at one detector minus that at the geocentre, in seconds, for signals near `gps`."""
    longitude = torch.tensor(ra) - compute_sidereal_time(gps)
    return DetectorNetwork([detector]).compute_delays(longitude, torch.tensor(dec))[..., 0].numpy()


def rotate_sky(longitude: Tensor, latitude: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor]:
    """The longitude and latitude of directions after the (3, 3) matrix `rotation`."""
    x, y, z = (compute_direction(longitude, latitude) @ rotation.T).unbind(-1)
    return torch.atan2(y, x), z.clamp(-1, 1).arcsin()


@cache
def _load_geometry(names: tuple[str, ...]) -> tuple[Tensor, Tensor]:
    detectors = [lal.cached_detector_by_prefix[name] for name in names]
    locations = torch.tensor(np.array([detector.location for detector in detectors]) / lal.C_SI)
    return locations, torch.tensor(np.array([detector.response for detector in detectors], dtype=float))


@cache
def _compute_baseline(network: DetectorNetwork) -> tuple[Tensor, float]:
    if len(network) < 2:
        raise ValueError(f"A baseline needs two detectors, but the network is {network}.")
    first, second = network.locations[:2]
    axial = torch.nn.functional.normalize(first - second, dim=0)
    horizontal = torch.nn.functional.normalize(torch.linalg.cross(first + second, axial), dim=0)
    return torch.stack([horizontal, torch.linalg.cross(axial, horizontal), axial]), float((first - second).norm())
