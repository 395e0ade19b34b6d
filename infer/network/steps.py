"""The autoregressive order of the coordinates, and the physical features that each one's conditioner receives.

`generate_steps` reads a value from `coordinates` only after it has yielded that coordinate's step. So the same code
serves sampling, which inserts each value as it is sampled, and density evaluation, which has all of them. It
is elementwise, and so runs both in a traced kernel and on tensors.

A new feature must follow a step's existing ones, so that `expand_weights` can load an earlier model.
"""

import functools
import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from chirpsift.infer.compression.glitch_fit import PIVOT_FREQUENCY
from chirpsift.infer.network.coherence import Coherence, Response, compute_bloch_vector
from chirpsift.infer.network.complex_pairs import Complex, compute_norm, compute_sum
from chirpsift.infer.network.domain import FlowDomain
from chirpsift.infer.network.event_fields import Event
from chirpsift.infer.network.geometry import compute_scalar_product
from chirpsift.infer.network.profile_features import ProfileSlice, compute_precession_sidebands
from chirpsift.simulator.binary import compute_chi_eff, compute_chi_p, compute_phase_coefficients
from chirpsift.simulator.glitches import SNR_RANGE, AntiGlitch
from chirpsift.simulator.numerics import TAU
from chirpsift.simulator.priors.coordinates import (
    compute_aligned_spin_cdf,
    compute_spin_magnitude,
    invert_aligned_spin_cdf,
)
from chirpsift.simulator.priors.source import Support
from chirpsift.simulator.waveforms import REFERENCE_DISTANCE
from chirpsift.types import Parameters

CIRCLE = (0.0, TAU)


@dataclass(frozen=True)
class Step:
    """The inputs of one coordinate's conditional distribution."""

    name: str
    bounds: tuple[Tensor | float, Tensor | float]  # the object CIRCLE marks a periodic coordinate
    features: list[Tensor]
    anchor: tuple[Tensor, Tensor] | None = None  # mean and standard deviation of the reference fit's estimate
    is_large: bool = False  # whether the conditioner has the width FlowSettings.large
    indicator: str | None = None  # the glitch indicator that must be 1 for this coordinate to exist
    anchor_mask: Tensor | float = 1.0  # 0 for the events to which `anchor` does not apply
    anchor_split: Tensor | float = 0.0  # as in `StepValues`


def compute_glitch_overlap(event: Event, detector_index: int) -> Tensor:
    """The modulus of the fitted glitch's overlap with the whole template."""
    return Complex.from_sum(Complex(*part) for part in event.glitch_overlap[detector_index]).power.sqrt()


def compress_range(x: Tensor) -> Tensor:
    """Linear up to about 3, logarithmic beyond."""
    return 3 * torch.asinh(x / 3)


def generate_steps(event: Event, coordinates: Parameters, domain: FlowDomain) -> Iterator[Step]:
    """Yield the steps for masses, spins and orientation; for each glitch; then for sky, polarisation, distance, time.

    `coordinates` must already contain the glitch indicators.
    """
    indicators = [coordinates[name] for name in domain.indicator_names]
    indicator_residuals = [indicator - event.glitch_subtracted[i] for i, indicator in enumerate(indicators)]
    features = indicators[:2] + indicator_residuals[:2]
    shared = [indicators[2], indicator_residuals[2]]  # the last features of every later step of the signal
    intrinsic_steps = _generate_intrinsic_steps(event, coordinates, domain, features, shared)
    signal_features, template_offsets = yield from intrinsic_steps
    for i, detector in enumerate(domain.detectors):
        yield from _generate_glitch_steps(event, coordinates, domain, i, detector, template_offsets)
    yield from _generate_extrinsic_steps(event, coordinates, domain, signal_features, shared)


def _estimate_precision(event: Event) -> Tensor:
    """The posterior's typical inverse width, relative to SNR 12. Degeneracies make it sublinear in the SNR."""
    return (event.network_snr.clamp(min=6) / 12) ** 0.7


def _compute_primary_spin_weight(q: Tensor) -> Tensor:
    """The primary's weight in the spin-orbit phase term."""
    eta = q / (1 + q) ** 2
    return (113 / (1 + q) - 38 * eta) / (113 - 76 * eta)


def _compute_sideband_features(event: Event, sidebands: list[Complex]) -> list[Tensor]:
    above, below, overlap = (sideband.power for sideband in sidebands)
    return [
        above.log1p() - 1,
        below.log1p() - 1,
        (above.sqrt() - below.sqrt()) * 10 / event.network_snr.clamp(min=6),
        2 * overlap,
    ]


def _compute_mode_features(event: Event, q: Tensor) -> list[Tensor]:
    """The expected SNR of the higher modes edge-on, and their approximate log-likelihood at three inclinations."""
    eta = q / (1 + q) ** 2
    factors = 0.92 * (1 - q) / (1 + q) * eta**-0.2, 0.94 * (1 - 3 * eta) * eta**-0.4
    expected = [
        event.higher_modes * event.network_snr * a * b for a, b in zip(event.mode_sensitivity, factors, strict=True)
    ]
    features = [compress_range(value) for value in expected]
    for sine in (0.3, 0.6, 0.95):
        powers = [(value * sine ** (i + 1)) ** 2 for i, value in enumerate(expected)]
        terms = (
            (1 + power * Complex(*snr).power).sqrt() - 1 - power / 2
            for power, snr in zip(powers, event.mode_snr, strict=True)
        )
        features.append(torch.asinh(compute_sum(terms) / 2))
    return features


def _generate_intrinsic_steps(
    event: Event, coordinates: Parameters, domain: FlowDomain, features: list[Tensor], shared: list[Tensor]
) -> Generator[Step, None, tuple[list[Tensor], list[Tensor]]]:
    """Yield the intrinsic steps. Returns all features of the signal, and its offsets from the reference template."""
    support, precision = Support(event.prior), _estimate_precision(event)
    low, high = support.mass_ratio
    centre, width = event.mass_ratio.log(), 0.5 / precision
    yield Step("ln_mass_ratio", (low.log(), high.log()), features + shared, (centre, width), is_large=True)
    ln_q = coordinates["ln_mass_ratio"]
    q = ln_q.exp()
    eta_offset = 15 * precision * (q / (1 + q) ** 2 - event.mass_ratio / (1 + event.mass_ratio) ** 2)
    features = [
        *features,
        1 + ln_q,
        3 * q - 1.5,
        compress_range(eta_offset),
        compress_range(precision * (ln_q - event.mass_ratio.log())),
    ]

    mode_features = _compute_mode_features(event, q)
    profile = ProfileSlice(event, ln_q, domain)
    best_spin, spin_error = profile.spin_mean, profile.spin_deviation
    fit_features = [4 * best_spin, spin_error.log() + 2.5]
    yield Step("spin_2z", (0, 1), features + fit_features + shared)
    spin_2z = invert_aligned_spin_cdf(coordinates["spin_2z"])
    template_spin_1z = (event.chi_eff * (1 + q) - q * spin_2z).clamp(-0.8, 0.8)  # preserves the template's chi_eff
    features = [*features, 3 * spin_2z, 3 * q * spin_2z]
    anchor = compute_aligned_spin_cdf(template_spin_1z)
    primary_weight = _compute_primary_spin_weight(q)
    for spin in (best_spin - spin_error, best_spin, best_spin + spin_error):
        implied_spin_1z = ((spin - (1 - primary_weight) * spin_2z) / primary_weight).clamp(-0.98, 0.98)
        fit_features.append(compress_range(5 * precision * (compute_aligned_spin_cdf(implied_spin_1z) - anchor)))
    spin_features = [*features, 3 * template_spin_1z, 3 * anchor - 1.5, *fit_features]
    yield Step("spin_1z", (0, 1), spin_features + shared, (anchor, 0.2 / precision), is_large=True)
    spin_1z = invert_aligned_spin_cdf(coordinates["spin_1z"])
    chi_eff = compute_chi_eff(q, spin_1z, spin_2z)
    offsets = zip(
        compute_phase_coefficients(q, spin_1z, spin_2z),
        compute_phase_coefficients(event.mass_ratio, event.chi_eff, event.chi_eff),
        strict=True,
    )
    template_offsets = [
        compress_range(6 * precision * (chi_eff - event.chi_eff)),
        *(compress_range(precision * (a - b)) for a, b in offsets),
    ]
    features = [*features, 3 * spin_1z, 4 * chi_eff, *template_offsets]

    spin = torch.lerp(spin_2z, spin_1z, primary_weight)
    snr_squared_offset, mass_shift = profile.interpolate_spin(spin)
    best_mass = event.chirp_mass * mass_shift.exp()
    sidebands = compute_precession_sidebands(event, best_mass, q, ([spin_1z, spin_2z], [0 * q + 0.5, 0 * q]))
    fit_features = [
        (-snr_squared_offset / 3).clamp(min=0).log1p(),
        compress_range((spin - best_spin) / spin_error),
        *_compute_sideband_features(event, sidebands),
    ]
    yield Step("cos_theta_jn", (-1, 1), features + fit_features + shared + mode_features, is_large=True)
    cos_theta_jn = coordinates["cos_theta_jn"]
    features = [*features, 1.5 * cos_theta_jn, 3 * cos_theta_jn**2 - 1]
    in_plane = []
    for i, spin_z in ((1, spin_1z), (2, spin_2z)):
        yield Step(f"spin_{i}", (0, 1), [*features, 1 + spin_z.abs().clamp(min=1e-4).log() / 2, *fit_features, *shared])
        in_plane.append((compute_spin_magnitude(spin_z, coordinates[f"spin_{i}"]) ** 2 - spin_z**2).clamp(min=0).sqrt())
        features = [*features, 3 * in_plane[-1] - 1]
    chi_p = compute_chi_p(q, *in_plane)
    opening_angle = torch.atan2(chi_p, 3 * q + spin_1z + q**2 * spin_2z)  # approximate angle between L and J
    features = [
        *features,
        3 * chi_p - 1,
        2 * opening_angle,
        2 * opening_angle * (1 - cos_theta_jn**2).clamp(min=0).sqrt(),
    ]
    yield Step("phi_12", CIRCLE, features + shared)
    features = [*features, coordinates["phi_12"].cos() * in_plane[1] * q, coordinates["phi_12"].sin() * in_plane[1] * q]

    total_in_plane = compute_norm([in_plane[0] + q * features[-2], q * features[-1]])
    precession_features = [3 * total_in_plane - 1, compress_range(precision * total_in_plane**2 / q)]

    low, high = support.compute_chirp_mass_range(q)
    centre = event.chirp_mass.log()
    width = 0.1 * (event.chirp_mass / 30).square().tanh() ** 0.8 / precision
    bounds = low.log(), high.log()
    bound_offsets = [((bound - centre) / (5 * width)).tanh() for bound in bounds]
    best_ln_mass = (centre + mass_shift).clamp(*bounds)
    fit_features += [
        compress_range(mass_shift / width),
        *(((bound - best_ln_mass) / (2 * width)).tanh() for bound in bounds),
    ]
    mass_features = features + bound_offsets + fit_features + shared + precession_features
    yield Step("ln_chirp_mass", bounds, mass_features, (centre, width), is_large=True)
    offset = coordinates["ln_chirp_mass"] - centre
    template_offsets.append(compress_range(offset / width))
    features = [*features, template_offsets[-1], compress_range(5 * offset), coordinates["ln_chirp_mass"] - 3.2]
    sidebands = compute_precession_sidebands(
        event, coordinates["ln_chirp_mass"].exp(), q, ([spin_1z, spin_2z], in_plane)
    )
    fit_features = [
        *fit_features[:2],
        compress_range(2 * (coordinates["ln_chirp_mass"] - best_ln_mass) / width),
        *_compute_sideband_features(event, sidebands),
    ]
    directions = [z * (2 * (z.power + floor).rsqrt()) for z, floor in zip(sidebands, (2, 2, 0.3), strict=True)]
    fit_features += [z.real for z in directions] + [z.imag for z in directions]
    yield Step("phi_jl", CIRCLE, features + fit_features + shared + precession_features + mode_features, is_large=True)
    phasor = Complex.from_angle(coordinates["phi_jl"]) * (2 * opening_angle).tanh()
    return [*features, phasor.real, phasor.imag], template_offsets


def _generate_glitch_steps(
    event: Event, coordinates: Parameters, domain: FlowDomain, i: int, detector: str, template_offsets: list[Tensor]
) -> Iterator[Step]:
    """Yield one detector's glitch steps. Each anchor is the fit's Laplace approximation, given earlier coordinates."""
    snr = event.glitch_snr[i].clamp(min=4)
    time, gamma = event.glitch_time[i], event.glitch_gamma[i]
    indicator = f"{detector}_glitch"
    features = [snr.log() - 3, 4 / snr, 3 * compute_glitch_overlap(event, i), gamma.log(), *template_offsets]

    def generate_step(name: str, bounds: tuple[float, float], centre: Tensor, width: Tensor) -> Iterator[Step]:
        yield Step(f"{detector}_{name}", bounds, list(features), (centre, width), indicator=indicator)
        features.append(torch.asinh((coordinates[f"{detector}_{name}"] - centre) / width).clamp(-6, 6))
        features.append(features[-1].abs() - 1)

    def compute_log_bounds(bounds: tuple[float, float]) -> tuple[float, float]:
        return math.log(bounds[0]), math.log(bounds[1])

    yield from generate_step("time", domain.glitch_window, time, 1 / (TAU * event.glitch_bandwidth[i] * snr))
    yield from generate_step("ln_snr", compute_log_bounds(SNR_RANGE), snr.log(), 1 / snr)
    width = (snr**2 * event.glitch_variance_v[i] * gamma**2 + 1).rsqrt()
    yield from generate_step("ln_gamma", compute_log_bounds(AntiGlitch.shape_ranges["gamma"]), gamma.log(), width)
    sampled_gamma = coordinates[f"{detector}_ln_gamma"].exp()
    fitted_slope = gamma * (event.glitch_frequency[i] / PIVOT_FREQUENCY).log()
    slope = fitted_slope - event.glitch_regression[i] * (sampled_gamma - gamma)
    centre = (math.log(PIVOT_FREQUENCY) + slope / sampled_gamma).clamp(1.5, 7)
    features += [sampled_gamma.log(), centre - 4.4]
    width = (snr**2 * event.glitch_variance_u[i] * sampled_gamma**2 + 1).rsqrt()
    yield from generate_step("ln_frequency", compute_log_bounds(AntiGlitch.shape_ranges["frequency"]), centre, width)
    time_offset = coordinates[f"{detector}_time"] - time
    centre = event.glitch_phase[i] + TAU * event.glitch_mean_frequency[i] * time_offset
    yield Step(f"{detector}_phase", CIRCLE, features, (centre, 1 / snr), indicator=indicator)


def _generate_extrinsic_steps(
    event: Event, coordinates: Parameters, domain: FlowDomain, signal_features: list[Tensor], shared: list[Tensor]
) -> Iterator[Step]:
    coherence, snr = Coherence(event), event.network_snr.clamp(min=5)
    geometry, time_errors, sensitivities = coherence.geometry, coherence.time_errors, coherence.sensitivities
    yield Step("delay", (-1, 1), signal_features + shared, coherence.estimate_delay(), is_large=True)
    delay, cos_theta_jn = coordinates["delay"], coordinates["cos_theta_jn"]
    complex_snrs = coherence.interpolate_pair_snrs(delay * geometry.baseline_length)
    observed = compute_bloch_vector(complex_snrs)
    unweighted = compute_bloch_vector([complex_snrs[0] * sensitivities[1], complex_snrs[1] * sensitivities[0]])
    features = [
        *signal_features,
        2 * delay,
        3 * delay**2 - 1,
        *(2 * v for v in unweighted),
        2 * unweighted[2] * cos_theta_jn,
    ]

    anchor, split, ring_features = coherence.scan_ring(delay, complex_snrs, cos_theta_jn)
    mask = coherence.has_virgo_baseline
    yield Step("azimuth", CIRCLE, features + shared + ring_features, anchor, True, anchor_mask=mask, anchor_split=split)
    direction = geometry.decode_direction(delay, coordinates["azimuth"])
    complex_snrs = [*complex_snrs, coherence.interpolate_third_snr(direction)]
    signal = Response(coherence.compute_antenna_patterns(direction), complex_snrs, cos_theta_jn)
    mean_response, compute_coherent_snr = signal.mean, signal.compute_coherent_snr
    scan = [compute_coherent_snr(math.cos(i * TAU / 8), math.sin(i * TAU / 8)) for i in range(8)]
    max_snr_squared = functools.reduce(torch.maximum, (snr_squared for _, snr_squared in scan))
    features += [
        coordinates["azimuth"].cos(),
        coordinates["azimuth"].sin(),
        mean_response.clamp(min=1e-6).log() / 2 + 1,
    ]
    psi_features = [
        *(-((max_snr_squared - snr_squared) / 2).log1p() for _, snr_squared in scan),
        *((1.5 * (response / mean_response.clamp(min=1e-6)).log()).clamp(min=-4) for response, _ in scan),
    ]
    yield Step("polarisation", CIRCLE, features + psi_features + shared, is_large=True)
    response, snr_squared = compute_coherent_snr(coordinates["polarisation"].cos(), coordinates["polarisation"].sin())
    phasor = Complex.from_angle(coordinates["polarisation"] / 2)
    expected = compute_bloch_vector(
        [a * phasor + b * phasor.conj() for a, b in zip(signal.right, signal.left, strict=True)][:2]
    )
    features += [
        ((compute_sum(z.power for z in complex_snrs) - snr_squared).clamp(min=0) / 2).log1p(),
        (response / mean_response.clamp(min=1e-6)).log(),
    ]
    features += [2 * (predicted - measured) for predicted, measured in zip(expected, observed, strict=True)]

    chirp_mass, mass_ratio = coordinates["ln_chirp_mass"].exp(), coordinates["ln_mass_ratio"].exp()
    bounds = Support(event.prior).compute_distance_range(chirp_mass, mass_ratio)
    low, high = bounds[0].log(), bounds[1].log()
    centre = (REFERENCE_DISTANCE * compute_norm(event.sensitivity) * (response / snr_squared).sqrt()).log()
    width = (snr**-2 + 0.06**2).sqrt()
    bound_offsets = [(bound - centre).clamp(-2, 2) for bound in (low, high)]
    yield Step("ln_distance", (low, high), features + bound_offsets + shared, (centre, width), is_large=True)
    features = [*features, compress_range(3 * (coordinates["ln_distance"] - centre))]

    # The anchor is the geocentric time that the loudest detector implies.
    advances = [compute_scalar_product(direction, location) for location in geometry.locations]
    peak_snr, centre, error = event.snr[0], event.time[0] + advances[0], time_errors[0]
    for i in range(1, len(advances)):
        is_louder, peak_snr = event.snr[i] > peak_snr, event.snr[i].maximum(peak_snr)
        centre, error = (event.time[i] + advances[i]).where(is_louder, centre), time_errors[i].where(is_louder, error)
    width = error + 0.002 / _estimate_precision(event)
    yield Step("time", domain.merger_window, [*features, 10 * centre, *shared], (centre, width), is_large=True)
