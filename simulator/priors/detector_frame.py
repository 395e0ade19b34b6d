"""bilby's detector-based parameters: `azimuth` and `zenith` about a baseline, and the arrival time in a detector."""

import math
from collections.abc import Sequence
from typing import Any

import lal
import numpy as np
import torch
from bilby.core import prior as core
from bilby.gw.detector import InterferometerList
from bilby.gw.utils import zenith_azimuth_to_theta_phi

from chirpsift.errors import InputError
from chirpsift.simulator.detectors import SUPPORTED_DETECTORS, compute_direction, compute_sidereal_time, rotate_sky
from chirpsift.simulator.numerics import TAU
from chirpsift.types import Array

DETECTOR_TIMES = {f"{detector}_time": detector for detector in SUPPORTED_DETECTORS}
_FRAME_ORDER = ("H1", "L1", "V1", "K1")  # as analysts write bilby's reference_frame


def resolve_sky_entries(origin: str, entries: dict[str, Any]) -> dict[str, Any]:
    """`entries` with both `azimuth` and `zenith`, or with neither if they are isotropic, which any frame is."""
    if "azimuth" not in entries and "zenith" not in entries:
        return entries
    if conflicts := [name for name in ("ra", "dec") if name in entries]:
        raise InputError(f"{origin}: give ra and dec, or azimuth and zenith, but not {conflicts[0]} with those.")
    entries = {"azimuth": core.Uniform(0, TAU, boundary="periodic"), "zenith": core.Sine()} | entries
    azimuth, zenith = entries["azimuth"], entries["zenith"]
    is_isotropic = (type(azimuth), type(zenith)) == (core.Uniform, core.Sine) and np.allclose(
        [azimuth.width, zenith.width], [TAU, math.pi], rtol=1e-4
    )
    return {name: prior for name, prior in entries.items() if not (is_isotropic and name in ("azimuth", "zenith"))}


def select_frame_detectors(detectors: Sequence[str]) -> tuple[str, ...]:
    """The two analysed detectors whose baseline is the frame's axis."""
    return tuple(name for name in _FRAME_ORDER if name in detectors)[:2]


def compute_detector_frame(origin: str, detectors: Sequence[str]) -> Array:
    """The rotation to the Earth-fixed frame from that in which the longitude is `azimuth` and the pole `zenith` = 0."""
    if len(pair := select_frame_detectors(detectors)) < 2:
        raise InputError(f"{origin}: azimuth and zenith need two detectors, unless they are isotropic.")
    return _compute_baseline_frame(pair)


def check_reference_frame(origin: str, entries: dict[str, Any], frame: Sequence[str], detectors: Sequence[str]) -> None:
    """Raise InputError if `entries` are anisotropic in bilby's `frame`, and the analysis would use another frame."""
    if "zenith" in resolve_sky_entries(origin, entries) and tuple(frame) != (pair := select_frame_detectors(detectors)):
        raise InputError(f"{origin}: anisotropic priors on azimuth and zenith need reference_frame={''.join(pair)}.")


def convert_to_detector_frame(ra: Array, dec: Array, gps: Array, pair: Sequence[str]) -> dict[str, Array]:
    """`azimuth` and `zenith` about the baseline of `pair`, for signals at the times `gps`."""
    sidereal_time = compute_sidereal_time(gps[0]) + (gps - gps[0]) * TAU / lal.DAYSID_SI
    azimuth, latitude = rotate_sky(*map(torch.tensor, (ra - sidereal_time, dec, _compute_baseline_frame(pair).T)))
    return {"azimuth": azimuth.numpy() % TAU, "zenith": TAU / 4 - latitude.numpy()}


def _compute_baseline_frame(pair: Sequence[str]) -> Array:
    interferometers = InterferometerList(list(pair))
    axes = [(TAU / 4, 0.0), (TAU / 4, TAU / 4), (0.0, 0.0)]  # the zenith and azimuth of x, y and z
    angles = np.array([zenith_azimuth_to_theta_phi(*axis, interferometers) for axis in axes], float)
    colatitude, longitude = torch.from_numpy(angles).T
    return compute_direction(longitude, TAU / 4 - colatitude).T.contiguous().numpy()
