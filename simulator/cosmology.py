"""Planck 2015 distances as tables, so that sampling and training need no astropy."""

import numpy as np
import torch
from torch import Tensor

from chirpsift.simulator.numerics import interpolate_linear

HUBBLE_DISTANCE = 299792.458 / 67.74  # Mpc
OMEGA_MATTER = 0.30893  # includes the massive neutrino
OMEGA_RADIATION = 7.9e-5

_z = np.concatenate([[0.0], np.geomspace(1e-5, 30, 4000)])
_scale = 1 + np.linspace(_z[:-1], _z[1:], 3)  # at the ends and the centre of each cell
_expansion = np.sqrt(OMEGA_MATTER * _scale**3 + OMEGA_RADIATION * _scale**4 + 1 - OMEGA_MATTER - OMEGA_RADIATION)
# Simpson's rule. scipy.integrate is slow to import.
_comoving = HUBBLE_DISTANCE * np.append(0, np.cumsum(np.diff(_z) * np.average(1 / _expansion, 0, [1, 4, 1])))
_REDSHIFT = torch.from_numpy(_z)
_COMOVING = torch.from_numpy(_comoving)
_LUMINOSITY = _COMOVING * (1 + _REDSHIFT)


def compute_redshift(distance: Tensor) -> Tensor:
    """The redshift at a luminosity distance in Mpc."""
    return interpolate_linear(distance, _LUMINOSITY, _REDSHIFT)


def compute_luminosity_distance(z: Tensor) -> Tensor:
    return interpolate_linear(z, _REDSHIFT, _LUMINOSITY)


def compute_comoving_distance(distance: Tensor) -> Tensor:
    """The comoving distance at a luminosity distance."""
    return interpolate_linear(distance, _LUMINOSITY, _COMOVING)


def invert_comoving_distance(comoving: Tensor) -> Tensor:
    """The luminosity distance at a comoving distance."""
    return interpolate_linear(comoving, _COMOVING, _LUMINOSITY)
