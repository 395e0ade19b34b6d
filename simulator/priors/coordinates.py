"""Coordinates for the masses, spins and orientation, in which the prior on spins and angles is uniform."""

from collections.abc import Sequence

import torch
from torch import Tensor

from chirpsift.simulator.binary import (
    compute_averaged_precession_angle,
    compute_chi_eff,
    compute_chi_p,
    compute_precession_angle,
    compute_spin_components,
)
from chirpsift.simulator.numerics import TAU
from chirpsift.simulator.priors.source import MAX_SPIN
from chirpsift.simulator.waveforms import REFERENCE_FREQUENCY
from chirpsift.types import Parameters

_EPSILON = 1e-12


def compute_aligned_spin_cdf(spin_z: Tensor) -> Tensor:
    """The prior CDF of one spin's component along the orbital angular momentum."""
    s = spin_z / MAX_SPIN
    return (1 + s * (1 - s.abs().clamp(min=_EPSILON).log())) / 2


def invert_aligned_spin_cdf(cdf: Tensor) -> Tensor:
    """The inverse of `compute_aligned_spin_cdf`: with y = -ln|s|, Newton's method on y - ln(1 + y) = c."""
    signed = 2 * cdf.double() - 1
    c = -signed.abs().clamp(_EPSILON, 1 - _EPSILON).log()
    y = c + torch.log1p(c + (2 * c).sqrt())
    for _ in range(3):
        y = y - (y - y.log1p() - c) * (1 + y) / y
    return (MAX_SPIN * torch.copysign((-y).exp(), signed)).to(cdf)


def compute_spin_magnitude(spin_z: Tensor, cdf: Tensor) -> Tensor:
    """Given its aligned component, a spin's magnitude is log-uniform from there up to MAX_SPIN."""
    return spin_z.abs() ** (1 - cdf) * MAX_SPIN**cdf


def estimate_peak_frequency(chirp_mass: Tensor) -> Tensor:
    """The approximate frequency in Hz of a whitened signal's peak, at which the data constrain phi_jl."""
    return 65 * (1 + (chirp_mass / 35) ** 2) ** -0.25


def compute_model_precession(
    chirp_mass: Tensor,
    q: Tensor,
    spins: Sequence[Sequence[Tensor]],
    frequencies: tuple[Tensor | float, Tensor],
    higher_modes: Tensor | float,
) -> Tensor:
    """The precession angle between two `frequencies`: IMRPhenomXPHM's where `higher_modes` is 1, else IMRPhenomPv2's.

    `spins` is as `compute_spin_components` returns it.
    """
    aligned, in_plane = spins
    effective_spins = compute_chi_eff(q, *aligned), compute_chi_p(q, *in_plane)
    single_spin = compute_precession_angle(chirp_mass, q, *effective_spins, *frequencies)
    averaged = compute_averaged_precession_angle(chirp_mass, q, aligned, in_plane, *frequencies)
    return single_spin * (1 - higher_modes) + averaged * higher_modes


def _compute_in_band_precession(source: Parameters, reference_frequency: float, higher_modes: Tensor | float) -> Tensor:
    chirp_mass, spins = source["chirp_mass"], compute_spin_components(source)
    frequencies = reference_frequency, estimate_peak_frequency(chirp_mass)
    return compute_model_precession(chirp_mass, source["mass_ratio"], spins, frequencies, higher_modes)


def encode_intrinsic(
    source: Parameters, reference_frequency: float = REFERENCE_FREQUENCY, higher_modes: Tensor | float = 0.0
) -> Parameters:
    """Map masses, spins and orientation to log masses, spin CDFs, and phi_jl at the peak frequency."""
    coordinates = {
        "ln_mass_ratio": source["mass_ratio"].log(),
        "ln_chirp_mass": source["chirp_mass"].log(),
        "cos_theta_jn": source["theta_jn"].cos(),
        "phi_12": source["phi_12"],
        "phi_jl": (source["phi_jl"] + _compute_in_band_precession(source, reference_frequency, higher_modes)) % TAU,
    }
    for i in (1, 2):
        spin_z = source[f"a_{i}"] * source[f"tilt_{i}"].cos()
        log_range = (MAX_SPIN / spin_z.abs().clamp(min=_EPSILON)).log().clamp(min=1e-7)
        coordinates[f"spin_{i}z"] = compute_aligned_spin_cdf(spin_z)
        coordinates[f"spin_{i}"] = (1 - (MAX_SPIN / source[f"a_{i}"]).log() / log_range).clamp(0, 1)
    return coordinates


def decode_intrinsic(
    coordinates: Parameters, reference_frequency: float = REFERENCE_FREQUENCY, higher_modes: Tensor | float = 0.0
) -> Parameters:
    """The inverse of `encode_intrinsic`."""
    source = {
        "chirp_mass": coordinates["ln_chirp_mass"].exp(),
        "mass_ratio": coordinates["ln_mass_ratio"].exp(),
        "theta_jn": coordinates["cos_theta_jn"].arccos(),
        "phi_12": coordinates["phi_12"],
    }
    for i in (1, 2):
        spin_z = invert_aligned_spin_cdf(coordinates[f"spin_{i}z"])
        source[f"a_{i}"] = compute_spin_magnitude(spin_z, coordinates[f"spin_{i}"])
        source[f"tilt_{i}"] = (spin_z / source[f"a_{i}"]).clamp(-1, 1).arccos()
    precession = _compute_in_band_precession(source, reference_frequency, higher_modes)
    return source | {"phi_jl": (coordinates["phi_jl"] - precession) % TAU}
