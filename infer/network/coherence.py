"""How well the template's complex SNRs in the detectors fit a sky position, an inclination and a polarisation."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from chirpsift.infer.compression.summary import DELAY_MARGIN, MAX_THIRD_DELAY
from chirpsift.infer.network.complex_pairs import Complex, compute_norm, compute_sum
from chirpsift.infer.network.event_fields import Event, Field
from chirpsift.infer.network.geometry import Geometry, Vector, compute_scalar_product
from chirpsift.infer.network.profile_features import locate_on_grid
from chirpsift.simulator.numerics import TAU

_RING_SIZE = 64  # azimuths in the scan of one ring
_SKY_SIZE = 192  # positions in the scan of the rings near the fitted delay
_INCLINATION_COSINES = (-0.95, -0.65, 0.0, 0.65, 0.95)
_GOLDEN_RATIO = (1 + 5**0.5) / 2


def compute_relative_sensitivities(event: Event) -> list[Tensor]:
    norm = compute_norm(event.sensitivity).clamp(min=1e-12)
    return [sensitivity / norm for sensitivity in event.sensitivity]


def compute_bloch_vector(pair: Sequence[Complex]) -> list[Tensor]:
    """The relative amplitude and phase of two complex numbers, as a point on the unit sphere."""
    first, second = pair
    total = (first.power + second.power).clamp(min=1e-20)
    cross = second * first.conj() * (2 / total)
    return [(first.power - second.power) / total, cross.real, cross.imag]


def _interpolate_series(series: Field, lag: Tensor, max_lag: Tensor | float, carrier: Tensor) -> Complex:
    index, weight = locate_on_grid((lag / max_lag + 1) / 2, len(series))
    envelope = Complex(*series[index]) * (1 - weight) + Complex(*series[index + 1]) * weight
    return envelope * Complex.from_angle(TAU * carrier * lag)


def _correlate(first: Sequence[Complex], second: Sequence[Complex]) -> Complex:
    return Complex.from_sum(a * b.conj() for a, b in zip(first, second, strict=True))


class Response:
    """Without precession, the signal in each detector is right * exp(2 i psi) + left * exp(-2 i psi)."""

    def __init__(self, antenna: list[Complex], complex_snrs: list[Complex], cos_inclination: Tensor | float):
        self.right = [f.conj() * ((1 + cos_inclination) ** 2 / 4) for f in antenna]
        self.left = [f * ((1 - cos_inclination) ** 2 / 4) for f in antenna]
        right_overlap, left_overlap = _correlate(complex_snrs, self.right), _correlate(complex_snrs, self.left)
        self.mean = compute_sum(z.power for z in self.right + self.left)
        self.modulation = _correlate(self.right, self.left) * 2
        self.mean_power = right_overlap.power + left_overlap.power
        self.power_modulation = left_overlap * right_overlap.conj() * 2

    def compute_coherent_snr(self, cos: Tensor | float, sin: Tensor | float) -> tuple[Tensor, Tensor]:
        """Return the squared response and the squared coherent SNR, given the cosine and sine of 4 psi."""
        response = (self.mean + self.modulation.real * cos - self.modulation.imag * sin).clamp(min=1e-6)
        power = self.mean_power + self.power_modulation.real * cos - self.power_modulation.imag * sin
        return response, (power / response).clamp(min=1)


class Coherence:
    """One event's SNR series and geometry. Phases are relative to the louder of the first two detectors."""

    def __init__(self, event: Event):
        self.event, self.geometry = event, Geometry(event.role_order)
        self.sensitivities = compute_relative_sensitivities(event)
        self.is_first_louder = event.snr[0] >= event.snr[1]
        self.is_coincident = event.present[0] * event.present[1]
        self.has_virgo_baseline = event.present[2].maximum(event.role_order.clamp(max=1) * self.is_coincident)
        first, second, third = self.geometry.locations
        self.third_baseline = [
            a.where(self.is_first_louder, b) - c for a, b, c in zip(first, second, third, strict=True)
        ]
        self.time_errors = [
            1 / (TAU * bandwidth.clamp(min=10) * snr.clamp(min=1))
            for bandwidth, snr in zip(event.bandwidth, event.snr, strict=True)
        ]
        _ = self.geometry.frame, self.geometry.response_tensors  # a loop must not be the first to emit them

    def estimate_delay(self) -> tuple[Tensor, Tensor]:
        """The fitted value of the coordinate `delay`, and its standard error."""
        event, travel_time = self.event, self.geometry.baseline_length
        centre = ((event.time[1] - event.time[0]) / travel_time).clamp(-1, 1) * self.is_coincident
        return centre, (compute_norm(self.time_errors[:2]) / travel_time).clamp(max=0.4)

    def interpolate_pair_snrs(self, lag: Tensor) -> list[Complex]:
        """The complex SNRs in the first two detectors, if the signal reaches the second `lag` seconds later."""
        event, peak_snr = self.event, self.event.snr[0].maximum(self.event.snr[1])
        carrier = event.mean_frequency[1].where(self.is_first_louder, event.mean_frequency[0])
        cross = _interpolate_series(event.cross_snr, lag, DELAY_MARGIN * self.geometry.baseline_length, carrier)
        peak = Complex(peak_snr, 0 * peak_snr)
        return [peak.where(self.is_first_louder, cross.conj()), cross.where(self.is_first_louder, peak)]

    def interpolate_third_snr(self, direction: Vector) -> Complex:
        lag = compute_scalar_product(direction, self.third_baseline)
        return _interpolate_series(self.event.third_snr, lag, MAX_THIRD_DELAY, self.event.mean_frequency[2])

    def compute_antenna_patterns(self, direction: Vector) -> list[Complex]:
        """Each multiplied by its detector's relative sensitivity."""
        return [
            f * s for f, s in zip(self.geometry.compute_antenna_patterns(direction), self.sensitivities, strict=True)
        ]

    def _compute_weights(
        self, direction: Vector, pair_snrs: list[Complex], cosines: Sequence[Tensor | float]
    ) -> list[Tensor]:
        """At each inclination, a heavy-tailed approximation of the likelihood marginalised over psi and volume."""
        antenna, snrs = self.compute_antenna_patterns(direction), [*pair_snrs, self.interpolate_third_snr(direction)]
        weights = []
        for cosine in cosines:
            response, terms = Response(antenna, snrs, cosine), []
            for cos, sin in ((1, 0), (0, 1), (-1, 0), (0, -1)):
                power, snr_squared = response.compute_coherent_snr(cos, sin)
                deficit = (self.event.network_snr**2 - snr_squared).clamp(-4, 2000)
                terms.append(power * power.sqrt() * (1 / (1 + deficit / 16)).square().square().square())
            weights.append(compute_sum(terms))
        return weights

    def scan_ring(
        self, delay: Tensor, pair_snrs: list[Complex], cos_inclination: Tensor
    ) -> tuple[tuple[Tensor, Tensor], Tensor, list[Tensor]]:
        """The azimuth's anchor, half the separation of its two modes, and features. All are 0 without Virgo."""
        origin, half = self.geometry.plane_azimuth * self.event.present[2], _RING_SIZE // 2

        def compute_terms(index: Tensor) -> list[Tensor]:
            angle = (index + 0.5) * (TAU / _RING_SIZE)
            direction = self.geometry.decode_direction(delay, origin + angle)
            [weight] = self._compute_weights(direction, pair_snrs, [cos_inclination])
            halves = (
                (weight.where(index < half, 0), angle - TAU / 4),
                (weight.where(index >= half, 0), angle - 0.75 * TAU),
            )
            return [term for part, x in halves for term in (part, part * x, part * x * x)]

        sums, mask = (
            self.event.sum_terms(_RING_SIZE, compute_terms, self.has_virgo_baseline > 0),
            self.has_virgo_baseline,
        )
        masses = [sums[i] + 1e-30 for i in (0, 3)]
        means = [sums[i + 1] / mass for i, mass in zip((0, 3), masses, strict=True)]
        variances = [
            (sums[i + 2] / mass - mean**2).clamp(min=0) + 0.04**2
            for i, mass, mean in zip((0, 3), masses, means, strict=True)
        ]
        fraction = masses[1] / (masses[0] + masses[1])
        anchor = origin + math.pi + (means[0] + means[1]) / 2, variances[0].lerp(variances[1], fraction).sqrt()
        features = [
            3 * fraction - 1.5,
            torch.asinh((masses[1] / masses[0]).log() / 2),
            (masses[0] + masses[1]).log().clamp(min=-25) / 4,
            *means,
            *(variance.log() / 2 + 1.5 for variance in variances),
        ]
        return anchor, (math.pi + means[1] - means[0]) / 2, [mask, *(value * mask for value in features)]

    def scan_sky(self) -> list[Tensor]:
        """Features of the posteriors of the inclination and of the delay. They are 0 without Virgo."""
        centre, width = self.estimate_delay()
        travel_time = self.geometry.baseline_length

        def compute_terms(index: Tensor) -> list[Tensor]:
            offset = (index + 0.5) * (5 / _SKY_SIZE) - 2.5
            delay = centre + width * offset
            direction = self.geometry.decode_direction(delay.clamp(-1, 1), index * (TAU / _GOLDEN_RATIO))
            weights = self._compute_weights(
                direction, self.interpolate_pair_snrs(delay * travel_time), _INCLINATION_COSINES
            )
            weights = [weight.where(delay.abs() < 1, 0) for weight in weights]
            total = compute_sum(weights)
            return [*weights, total * offset, total * offset**2]

        *masses, first_moment, second_moment = self.event.sum_terms(
            _SKY_SIZE, compute_terms, self.has_virgo_baseline > 0
        )
        total = compute_sum(masses) + 1e-30
        features = [(mass / total + 1e-3).log() for mass in masses]
        features += [first_moment / total, (second_moment / total).sqrt(), total.log().clamp(min=-25) / 4]
        return [value * self.has_virgo_baseline for value in features]
