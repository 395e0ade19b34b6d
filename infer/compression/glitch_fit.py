"""Maximum-likelihood fit of one AntiGlitch to a series: a matched-filter scan, then Gauss-Newton steps.

With u = ln(f / PIVOT_FREQUENCY), the model's log-amplitude is slope * u - gamma * u^2 / 2. It is linear in slope and
gamma, and the phase is linear in the time, so each step is a weighted regression of data / model.
"""

import math
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from chirpsift.infer.compression.correlation import get_correlator
from chirpsift.infer.compression.filters import KNOTS, DetectorFilter, GridTables
from chirpsift.jit import compile_inline, compile_kernel
from chirpsift.simulator.glitches import AntiGlitch
from chirpsift.simulator.simd import pack_vectors
from chirpsift.simulator.vector_math import HALF, ZERO, compute_exp, compute_rotation, scale_complex
from chirpsift.types import Array, Complex64Array, Float32Array

PIVOT_FREQUENCY = 100.0  # Hz
GLITCH_MODEL = AntiGlitch()

# (frequency, gamma) of the shapes that are scanned, one for each SIMD lane
_SCAN_SHAPES = (
    (18.0, 12.0),
    (28.0, 5.0),
    (50.0, 8.0),
    (45.0, 1.5),
    (100.0, 8.0),
    (130.0, 1.2),
    (230.0, 7.0),
    (550.0, 5.0),
)
_DENSE_SHAPES = tuple((10 * 60 ** (i / 19), gamma) for i in range(20) for gamma in (0.5, 2.0, 5.0, 9.0, 14.0, 20.0))
_SCAN_RATE = 1024  # Hz
_LOG_KNOTS = np.log(KNOTS).astype(np.float32)
_MIN_LOG_AMPLITUDE = np.float32(-22)  # relative to the peak: avoids subnormal numbers
# Wider than the prior, so that a fit near the prior's edge still converges
_MIN_GAMMA, _FREQUENCY_RANGE = 0.1, (6.0, 1000.0)


class GlitchFit(NamedTuple):
    snr: float
    frequency: float
    gamma: float
    phase: float
    time: float


class StepLimits(NamedTuple):
    max_gamma: float = 30.0
    max_peak_shift: float = 1e3  # per step, in spectral widths. Steps overshoot from a distant initial shape.
    snr_tolerance: float = 0.0  # the steps stop when the SNR changes by less


DEFAULT_STEP_LIMITS = StepLimits()


class SpectralMoments(NamedTuple):
    """Moments of a glitch's whitened power spectrum, which determine its Fisher matrix at unit SNR."""

    mean_frequency: float
    bandwidth: float
    variance_u: float
    regression: float  # of v = -u^2 / 2 on u: along the degeneracy, slope decreases by this per unit of gamma
    variance_v: float  # conditional on u


class GlitchFitter(DetectorFilter):
    """Fits glitches to one detector's whitened data."""

    def scan_shapes(self, data: Complex64Array, window: tuple[float, float]) -> GlitchFit:
        """The maximum-SNR shape of _SCAN_SHAPES and time in `window`. The phase is not fitted."""
        correlator = get_correlator(self.tables.grid, window, _SCAN_RATE)
        snr, shape, time = correlator.find_peak(data * self.values, _get_scan_filters(self.tables)[0], self._scan_norms)
        return GlitchFit(snr, *_SCAN_SHAPES[shape], 0.0, time)

    def refine_on_knots(
        self, glitch: GlitchFit, data: Complex64Array, step_count: int, limits: StepLimits = DEFAULT_STEP_LIMITS
    ) -> GlitchFit:
        """Apply up to `step_count` approximate Gauss-Newton steps."""
        series = self.tables.compress_to_knots(self.tables.heterodyne(data * self.values, glitch.time))
        arrays = KNOTS, _LOG_KNOTS, series, self.squared_on_knots
        return GlitchFit(*_apply_steps(*arrays, glitch.time, *glitch, step_count, *limits)[0])

    def refine_on_grid(
        self, glitch: GlitchFit, data: Complex64Array, step_count: int, limits: StepLimits = DEFAULT_STEP_LIMITS
    ) -> GlitchFit:
        """Apply up to `step_count` exact Gauss-Newton steps."""
        arrays = self.tables.frequencies, self.tables.log_frequencies, data * self.values, self.squared
        return GlitchFit(*_apply_steps(*arrays, 0.0, *glitch, step_count, *limits)[0])

    def refit_from_shape_grid(
        self, time: float, data: Complex64Array, limits: StepLimits = DEFAULT_STEP_LIMITS
    ) -> GlitchFit:
        """Fit with bounded steps from the best of _DENSE_SHAPES at `time`.

        Steps from _SCAN_SHAPES diverge if the glitch's spectrum falls much more steeply from the band's lower edge.
        """
        heterodyned, snrs = self.tables.heterodyne(data * self.values, time), []
        for shape in _DENSE_SHAPES:
            spectrum = _compute_spectrum(self.tables, *shape)
            snrs.append(_compute_real_filter_snr(spectrum, heterodyned, self.squared))
        start = GlitchFit(max(snrs), *_DENSE_SHAPES[snrs.index(max(snrs))], 0.0, time)
        return self.refine_on_grid(start, data, 10, limits._replace(max_peak_shift=1.0))

    def compute_unit_glitch(self, glitch: GlitchFit) -> Complex64Array:
        """The whitened glitch at unit SNR and zero phase."""
        spectrum = _compute_spectrum(self.tables, glitch.frequency, glitch.gamma)
        return self.compute_unit_waveform(spectrum, glitch.time)[0]

    def compute_spectral_moments(self, glitch: GlitchFit, data: Complex64Array) -> SpectralMoments:
        """They do not depend on `data`, which only sets the SNR of the step that measures them."""
        arrays = self.tables.frequencies, self.tables.log_frequencies, data, self.squared
        return SpectralMoments(*_apply_steps(*arrays, 0.0, *glitch, 1, *DEFAULT_STEP_LIMITS)[1])

    @cached_property
    def _scan_norms(self) -> Float32Array:
        return np.sqrt(_get_scan_filters(self.tables)[1].dot(self.squared) + 1e-30)


def has_diverged(start: GlitchFit, fit: GlitchFit) -> bool:
    """Whether `fit` has a lower SNR than `start`, or a frequency well below the prior's lower bound."""
    return fit.snr < start.snr or fit.frequency < 0.8 * GLITCH_MODEL.shape_ranges["frequency"][0]


@lru_cache(8)
def _get_scan_filters(tables: GridTables) -> tuple[Float32Array, Float32Array]:
    """The spectra of _SCAN_SHAPES as vectors, and their squares as rows."""
    spectra = np.stack([_compute_spectrum(tables, *shape) for shape in _SCAN_SHAPES])
    return pack_vectors(spectra), spectra**2


def _compute_spectrum(tables: GridTables, frequency: float, gamma: float) -> Float32Array:
    spectrum = np.empty(len(tables.frequencies), np.float32)
    _fill_spectrum(tables.log_frequencies, math.log(frequency), gamma, spectrum)
    return spectrum


@compile_inline
def _locate_spectrum(log_frequencies: Float32Array, log_peak: float, gamma: float) -> tuple[np.float32, np.float32]:
    """The ln frequency of the model's maximum within the grid, and the slope of its log-amplitude there."""
    centre = min(max(np.float32(log_peak), log_frequencies[0]), log_frequencies[len(log_frequencies) - 1])
    return centre, np.float32(gamma * (log_peak - centre))


@compile_inline
def _evaluate_spectrum(offset: np.float32, slope: np.float32, gamma: np.float32) -> np.float32:
    """The model at `offset` in ln frequency from its maximum, which is 1."""
    return compute_exp(max(offset * (slope - HALF * gamma * offset), _MIN_LOG_AMPLITUDE))


@compile_kernel
def _fill_spectrum(log_frequencies: Float32Array, log_peak: float, gamma: float, spectrum: Float32Array) -> None:
    centre, slope = _locate_spectrum(log_frequencies, log_peak, gamma)
    for i in range(len(spectrum)):
        spectrum[i] = _evaluate_spectrum(log_frequencies[i] - centre, slope, np.float32(gamma))


@compile_kernel
def _compute_real_filter_snr(spectrum: Float32Array, overwhitened: Complex64Array, weights: Float32Array) -> float:
    total, norm_squared = np.complex64(0), ZERO
    for i in range(len(spectrum)):
        total += scale_complex(overwhitened[i], spectrum[i])
        norm_squared += weights[i] * spectrum[i] * spectrum[i]
    return math.sqrt((total.real * total.real + total.imag * total.imag) / (norm_squared + 1e-30))


@compile_kernel
def _apply_steps(
    frequencies: Array,
    log_frequencies: Float32Array,
    overwhitened: Complex64Array,
    filter_squared: Float32Array,
    origin: float,
    snr: float,
    frequency: float,
    gamma: float,
    phase: float,
    time: float,
    step_count: int,
    max_gamma: float,
    max_peak_shift: float,
    snr_tolerance: float,
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Damped Gauss-Newton steps. Returns the fields of GlitchFit, and those of SpectralMoments before the last step.

    The time origin of `overwhitened` is `origin`. f and u are measured from the model's maximum, which keeps the
    cancellation in their variances within single precision.
    """
    mean_frequency = bandwidth = variance_u = pivot_regression = variance_v = 0.0
    for step in range(step_count):
        log_peak = math.log(frequency)
        centre, slope = _locate_spectrum(log_frequencies, log_peak, gamma)
        centre_frequency = math.exp(centre)
        total = sum_f = sum_u = sum_v = sum_ff = sum_uv = sum_vv = ZERO
        z = z_f = z_u = z_v = np.complex64(0)
        for i in range(len(frequencies)):
            f, u = np.float32(frequencies[i]) - centre_frequency, log_frequencies[i] - centre
            v, model = -HALF * u * u, _evaluate_spectrum(u, slope, np.float32(gamma))
            power = filter_squared[i] * model * model
            total, sum_f, sum_u, sum_v = total + power, sum_f + power * f, sum_u + power * u, sum_v + power * v
            sum_ff, sum_uv, sum_vv = sum_ff + power * f * f, sum_uv + power * u * v, sum_vv + power * v * v
            term = scale_complex(overwhitened[i] * compute_rotation(frequencies[i] * (time - origin)), model)
            z, z_f = z + term, z_f + scale_complex(term, f)
            z_u, z_v = z_u + scale_complex(term, u), z_v + scale_complex(term, v)
        if total == 0:
            return (1e-3, frequency, gamma, 0.0, time), (0.0, 1.0, 1e-6, 0.0, 1e-10)

        scale = 1.0 / total
        mean_f, mean_u, mean_v = sum_f * scale, sum_u * scale, sum_v * scale
        variance_u = max(-2 * mean_v - mean_u * mean_u, 1e-6)
        regression = (sum_uv * scale - mean_u * mean_v) / variance_u
        variance_v = max(sum_vv * scale - mean_v * mean_v - regression * regression * variance_u, 1e-10)
        bandwidth = math.sqrt(max(sum_ff * scale - mean_f * mean_f, 1.0))
        mean_frequency, pivot_regression = mean_f + centre_frequency, regression - centre + math.log(PIVOT_FREQUENCY)
        real, imaginary = z.real * scale, z.imag * scale
        snr_squared = max(real * z.real + imaginary * z.imag, 1e-6)
        gradient_u = real * (z_u.real - z.real * mean_u) + imaginary * (z_u.imag - z.imag * mean_u)
        gradient_v = real * (z_v.real - z.real * mean_v) + imaginary * (z_v.imag - z.imag * mean_v)

        time_step = (imaginary * z_f.real - real * z_f.imag) / (math.tau * snr_squared * bandwidth)
        time_step = min(max(time_step, -0.15), 0.15) / bandwidth
        gamma_step = (gradient_v - regression * gradient_u) / (snr_squared * variance_v + 0.5 / (gamma * gamma))
        new_gamma = min(max(min(max(gamma + gamma_step, gamma / 2.5), gamma * 2.5), _MIN_GAMMA), max_gamma)
        new_slope = slope - regression * (new_gamma - gamma) + gradient_u / (snr_squared * variance_u + 0.05)
        max_shift = min(max_peak_shift / math.sqrt(gamma), 10.0)  # 10 exceeds the width of _FREQUENCY_RANGE
        frequency *= math.exp(min(max(centre + new_slope / new_gamma - log_peak, -max_shift), max_shift))
        frequency = min(max(frequency, _FREQUENCY_RANGE[0]), _FREQUENCY_RANGE[1])
        phase = math.atan2(imaginary, real) + math.tau * mean_frequency * time_step
        snr_change, snr = math.sqrt(snr_squared) - snr, math.sqrt(snr_squared)
        gamma, time = new_gamma, time + time_step
        if step > 0 and -snr_tolerance < snr_change < snr_tolerance:
            break
    return (snr, frequency, gamma, phase, time), (mean_frequency, bandwidth, variance_u, pivot_regression, variance_v)
