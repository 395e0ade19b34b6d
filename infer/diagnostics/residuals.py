"""Tests of whether a residual is Gaussian noise, for both the fast and the exact mode."""

import math
from collections.abc import Collection, Sequence

import numpy as np
from torch import Tensor

from chirpsift.infer.compression.glitch_fit import GlitchFitter
from chirpsift.infer.compression.reference import project_series
from chirpsift.infer.compression.transients import Transient, fit_transients, get_segment_window
from chirpsift.simulator.data.conditioning import TAPER_DURATION
from chirpsift.simulator.data.grid import POST_TRIGGER_DURATION, Grid
from chirpsift.simulator.data.quantiles import compute_quantile
from chirpsift.simulator.glitches import GLITCH_WINDOW
from chirpsift.simulator.vector_fft import compute_ifft, find_fast_length
from chirpsift.types import Complex64Array, Float32Array

_MIN_TRANSIENT_SNR = 6.2
_MAX_TRANSIENTS = 8  # per detector
_VARIANCE_RANGE = (0.7, 1.35)  # relative to the PSD


def find_residual_anomalies(
    grid: Grid,
    detectors: Sequence[str],
    residual: Tensor,
    signal: Tensor,
    whitening_filter: Tensor,
    snr_error_fraction: float = 0.0,
    noise_free: Sequence[Collection[str]] = (),
) -> list[list[str]]:
    """Describe each event's departures from Gaussian noise that can affect `signal`.

    The tensors are (events, detectors, frequencies), and `residual` and `signal` are whitened. `snr_error_fraction` is
    the fraction of the signal's SNR that waveform error may leave in the residual. `noise_free` has each event's
    detectors whose strain is a zero-noise injection, for which the variance is not tested.
    """
    residuals, signals = (values.numpy(force=True).astype(np.complex64, copy=False) for values in (residual, signal))
    anomalies: list[list[str]] = [[] for _ in residuals]
    for event, i in np.ndindex(residuals.shape[:2]):
        fitter, name = GlitchFitter(grid, whitening_filter.numpy(force=True)[event, i]), detectors[i]
        if not fitter.is_observing:
            continue
        snr = math.sqrt(project_series(signals[event, i], signals[event, i]).real)
        unit_signal, allowed_snr = signals[event, i] * (1 / max(snr, 1e-30)), snr_error_fraction * snr
        threshold = math.hypot(_MIN_TRANSIENT_SNR, allowed_snr)
        for fit in fit_transients(fitter, residuals[event, i], get_segment_window(grid), threshold, _MAX_TRANSIENTS):
            transient = Transient(i, fit)
            if transient.in_window or abs(project_series(transient.compute_series(fitter), unit_signal)) > 1.5:
                message = (
                    f"{name} has an unexplained transient of SNR {fit.snr:.1f}, {fit.time:+.2f} s from the trigger"
                )
                anomalies[event].append(message)
                break
        else:
            if noise_free and name in noise_free[event]:
                continue
            if message := _check_variance(grid, residuals[event, i], np.abs(unit_signal), allowed_snr):
                anomalies[event].append(f"{name}'s {message}")
    return anomalies


def _check_variance(grid: Grid, residual: Complex64Array, signal_amplitude: Float32Array, allowed_snr: float) -> str:
    """Test the variance over the segment and around the trigger. Returns a description of a failure, or "".

    The residual is filtered by `signal_amplitude`, which has unit norm.
    """
    duration, filtered = grid.bands[0].duration, np.zeros(find_fast_length(len(residual)), np.complex64)
    np.multiply(residual, signal_amplitude * (len(filtered) / math.sqrt(2)), filtered[: len(residual)])
    power = np.square(np.abs(compute_ifft(filtered)))

    def select_power(start: float, end: float) -> Float32Array:
        """For an interval that contains time 0."""
        first, stop = (math.ceil(time * len(power) / duration) for time in (start, end))
        return np.concatenate([power[len(power) + first :], power[:stop]])

    spectrum = np.square(signal_amplitude)
    bandwidth = 1 / max(float(spectrum @ spectrum) * duration, 1e-6)  # independent samples per second
    untapered = select_power(POST_TRIGGER_DURATION - duration + TAPER_DURATION, POST_TRIGGER_DURATION - TAPER_DURATION)
    variance = compute_quantile(untapered, 0.5) / math.log(2)  # the power is exponential
    error = 1.44 / math.sqrt(bandwidth * (duration - 2 * TAPER_DURATION))
    if not min(_VARIANCE_RANGE[0], 1 - 4 * error) < variance < max(_VARIANCE_RANGE[1], 1 + 4.5 * error):
        return f"noise has {variance:.2f} times the variance that its PSD states"
    sample_count = bandwidth * (GLITCH_WINDOW[1] - GLITCH_WINDOW[0])
    window_power = float(select_power(*GLITCH_WINDOW).mean()) / max(variance, 1)
    # 5.5 standard deviations in the Wilson-Hilferty approximation to a chi-squared distribution
    if window_power > (1 + 5.5 / 3 / math.sqrt(sample_count)) ** 3 + allowed_snr**2 / sample_count:
        return f"residual around the trigger has {window_power:.1f} times the power of noise"
    return ""
