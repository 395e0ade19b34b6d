"""Conversions among a binary's parameters, in bilby's names and conventions."""

import math
from collections.abc import Sequence

import lal
import torch
from torch import Tensor

from chirpsift.simulator.cosmology import compute_redshift
from chirpsift.types import Parameters


def compute_chirp_mass(mass_1: Tensor, mass_2: Tensor) -> Tensor:
    return (mass_1 * mass_2) ** 0.6 / (mass_1 + mass_2) ** 0.2


def compute_primary_mass_factor(mass_ratio: Tensor) -> Tensor:
    """mass_1 / chirp_mass."""
    return (1 + mass_ratio) ** 0.2 / mass_ratio**0.6


def compute_component_masses(chirp_mass: Tensor, mass_ratio: Tensor) -> tuple[Tensor, Tensor]:
    mass_1 = chirp_mass * compute_primary_mass_factor(mass_ratio)
    return mass_1, mass_1 * mass_ratio


def compute_chi_eff(mass_ratio: Tensor, spin_1z: Tensor, spin_2z: Tensor) -> Tensor:
    return (spin_1z + mass_ratio * spin_2z) / (1 + mass_ratio)


def compute_chi_p(mass_ratio: Tensor, in_plane_1: Tensor, in_plane_2: Tensor) -> Tensor:
    return torch.maximum(in_plane_1, in_plane_2 * mass_ratio * (4 * mass_ratio + 3) / (4 + 3 * mass_ratio))


def compute_spin_components(source: Parameters) -> tuple[list[Tensor], list[Tensor]]:
    """The two spins' components along the orbital angular momentum, and their magnitudes in the orbital plane."""
    aligned = [source[f"a_{i}"] * source[f"tilt_{i}"].cos() for i in (1, 2)]
    return aligned, [source[f"a_{i}"] * source[f"tilt_{i}"].sin() for i in (1, 2)]


def compute_effective_spins(source: Parameters) -> tuple[Tensor, Tensor]:
    """chi_eff and chi_p."""
    aligned, in_plane = compute_spin_components(source)
    return compute_chi_eff(source["mass_ratio"], *aligned), compute_chi_p(source["mass_ratio"], *in_plane)


def compute_phase_coefficients(q: Tensor, spin_1z: Tensor, spin_2z: Tensor) -> list[Tensor]:
    """The 1, 1.5 and 2 post-Newtonian phase coefficients at a fixed chirp mass, scaled to typical errors."""
    eta, chi = q / (1 + q) ** 2, compute_chi_eff(q, spin_1z, spin_2z)
    spin_orbit = 113 / 3 * chi - 38 / 3 * eta * (spin_1z + spin_2z)
    return [
        eta**-0.4 * (3715 / 756 + 55 / 9 * eta) / 1.5,
        eta**-0.6 * (spin_orbit - 16 * math.pi) / 25,
        eta**-0.8 * (30.1 + 53.9 * eta + 42.8 * eta**2 - 50 * chi**2) / 80,
    ]


def compute_derived_parameters(source: Parameters) -> Parameters:
    """Component masses, effective spins, the redshift and source-frame masses."""
    mass_1, mass_2 = compute_component_masses(source["chirp_mass"], source["mass_ratio"])
    z = compute_redshift(source["luminosity_distance"])
    return {
        "mass_1": mass_1,
        "mass_2": mass_2,
        **dict(zip(("chi_eff", "chi_p"), compute_effective_spins(source), strict=True)),
        "redshift": z,
        "mass_1_source": mass_1 / (1 + z),
        "mass_2_source": mass_2 / (1 + z),
        "chirp_mass_source": source["chirp_mass"] / (1 + z),
    }


def convert_parameters(source: Parameters) -> Parameters:
    """`source`, and every other form of its masses, spins and inclination that a prior file may name."""
    parameters = source | compute_derived_parameters(source)
    q = parameters["mass_ratio"]
    parameters |= {"total_mass": parameters["mass_1"] + parameters["mass_2"], "symmetric_mass_ratio": q / (1 + q) ** 2}
    parameters |= {"total_mass_source": parameters["total_mass"] / (1 + parameters["redshift"])}
    parameters |= {f"cos_{name}": parameters[name].cos() for name in ("tilt_1", "tilt_2", "theta_jn")}
    return parameters | {f"chi_{i}": parameters[f"a_{i}"] * parameters[f"cos_tilt_{i}"] for i in (1, 2)}


def compute_precession_angle(
    chirp_mass: Tensor,
    q: Tensor,
    chi_eff: Tensor,
    chi_p: Tensor,
    start_frequency: Tensor | float,
    end_frequency: Tensor,
) -> Tensor:
    """The approximate IMRPhenomPv2 precession angle accumulated between two wave frequencies in Hz.

    It uses the dominant terms of the post-Newtonian series in the orbital speed v.
    """
    prefactor, dq = 5 * (4 + 3 * q) / 192, q - 1
    m1_sq = 1 / (1 + q) ** 2  # (mass_1 / total mass)^2
    aligned = chi_eff * (1 + q)
    # The parallel and the squared perpendicular component of spin / (v * orbital angular momentum).
    s_par, s_perp_sq = aligned / q, (chi_p / q) ** 2
    coefficients = {  # by power of v
        -3: -prefactor,
        -2: -1.5 * prefactor * s_par,
        -1: -1.5 * prefactor * s_perp_sq - 1.795 - 0.635 * dq - q * m1_sq * (1.341 + 0.684 * dq),
        1: 4.319
        + 1.287 * dq
        + prefactor * (1.5 * s_perp_sq * s_par**2 - 0.375 * s_perp_sq**2 - 12 * math.pi * s_par)
        + m1_sq * aligned * s_par * (8.568 + 7.09 * dq + 1.465 * dq**2)
        + s_perp_sq * (0.077 - 0.034 * dq),
    }
    log_coefficient = m1_sq * aligned * (2.209 + 1.667 * dq + 0.313 * dq**2) + s_par * (0.325 + 0.095 * dq)
    log_coefficient = log_coefficient - prefactor * (4 * math.pi + s_perp_sq * s_par / 2)
    mass_time = math.pi * lal.MTSUN_SI * chirp_mass * compute_primary_mass_factor(q) * (1 + q)
    start_speed = (mass_time * start_frequency) ** (1 / 3)
    speed_ratio = end_frequency ** (1 / 3) / start_frequency ** (1 / 3)
    cubic, square, inverse, linear = (value * start_speed**power for power, value in coefficients.items())
    negative_powers = inverse.addcmul(square.addcdiv(cubic, speed_ratio), speed_ratio.reciprocal()) / speed_ratio
    end_angle = negative_powers.addcmul(linear, speed_ratio).addcmul(3 * log_coefficient, speed_ratio.log())
    return end_angle - (cubic + square + inverse + linear)


def compute_averaged_precession_angle(
    chirp_mass: Tensor,
    q: Tensor,
    aligned: Sequence[Tensor],
    in_plane: Sequence[Tensor],
    start_frequency: Tensor | float,
    end_frequency: Tensor,
) -> Tensor:
    """As `compute_precession_angle`, for IMRPhenomXPHM, given each spin's `aligned` and `in_plane` component.

    It is the leading-order precession rate times a cubic in v, integrated by two-point Gauss quadrature in v^-2. The
    cubic is a fit to LAL's angles: within 0.3 rad for two thirds of the binaries that the primary's spin makes precess.
    """
    eta, chi = q / (1 + q) ** 2, compute_chi_eff(q, *aligned)
    parallel, perpendicular = aligned[0] / q + q * aligned[1], (in_plane[0] / q) ** 2 + (q * in_plane[1]) ** 2
    linear = -chi * (0.754 + 0.618 * q) - 0.037 * (1 - q)
    square, cubic = 1.927 + 2.988 * eta - 1.368 * chi**2, 10.644 * chi - 9.944
    scale = (math.pi * lal.MTSUN_SI * chirp_mass * eta**-0.6) ** (-2 / 3)
    start, end = scale * start_frequency ** (-2 / 3), scale * end_frequency ** (-2 / 3)
    rates = []
    for node in (0.2113, 0.7887):
        v = (start + node * (end - start)).rsqrt()
        momentum_ratio = ((1 + v * parallel) ** 2 + v**2 * perpendicular).sqrt()  # J / L
        rates.append(momentum_ratio / v * (1 + v * (linear + v * (square + v * cubic))).clamp(min=0.1))
    return 5 / 256 * (4 + 3 * q) * (start - end) * (rates[0] + rates[1])


def compute_time_to_merger(chirp_mass: Tensor, frequency: Tensor) -> Tensor:
    """Seconds from a wave frequency in Hz to the merger, at leading post-Newtonian order."""
    return 5 / 256 * (lal.MTSUN_SI * chirp_mass) ** (-5 / 3) * (math.pi * frequency) ** (-8 / 3)
