"""Estimating a PSD from strain."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from chirpsift.errors import InputError
from chirpsift.simulator.data.grid import DEFAULT_BAND
from chirpsift.simulator.data.periodograms import HANN, POWER_UNIT, FrameWindow, compute_periodograms
from chirpsift.simulator.data.quantiles import compute_quantile
from chirpsift.simulator.data.spectra import Spectrum
from chirpsift.simulator.data.spectrogram import Spectrogram
from chirpsift.simulator.data.strain import Interval, Strain
from chirpsift.types import Array, Float32Array, Indices

MIN_PSD_DURATION = 16.0  # s of strain that an estimate needs
_PERIODOGRAM_DURATION = 4.0  # s
_HALF_WIDTHS = (1, 2, 4, 7, 12, 20, 32)  # in frequency bins, of the averages that the smoothing tries
_CONFIDENCE_SIGMAS = 3.0  # standard deviations within which a wider average must agree with a narrower one
_HANN_CORRELATION_LENGTH = 35 / 18  # frequency bins per independent value
_TREND_WIDTH = 33  # frequency bins
_NORMALISATION_WIDTH = 24  # frequency bins, standard deviation


@dataclass(frozen=True)
class Periodogram:
    """A mean of overlapping Hann periodograms."""

    frequencies: Array
    psd: Array
    average_count: float  # the number of independent periodograms with the same variance


def estimate_median_mean_psd(strain: Strain, periodogram_duration: float = _PERIODOGRAM_DURATION) -> Spectrum:
    """The mean of the medians of the even and the odd half-overlapping Hann periodograms."""
    from scipy import signal  # slow to import

    check_estimation_duration([strain], strain.origin, max(MIN_PSD_DURATION, 2 * periodogram_duration))
    window = signal.windows.hann(round(periodogram_duration * strain.rate))
    overlap = len(window) - len(window) // 2
    frequencies, _, power = signal.spectrogram(strain.values, strain.rate, window, noverlap=overlap, detrend=False)
    periodograms = power.T + 1e-100

    def compute_unbiased_median(rows: Array) -> Array:
        # The mean of the k-th smallest of n exponential variables is 1/n + ... + 1/(n - k + 1).
        means = np.cumsum(1 / np.arange(len(rows), 0, -1))
        return np.median(rows, 0) / np.median(means)

    psd = (compute_unbiased_median(periodograms[::2]) + compute_unbiased_median(periodograms[1::2])) / 2
    return Spectrum(frequencies, psd, f"The PSD of {strain.origin}")


def estimate_psd(strain: Strain, band: Interval = DEFAULT_BAND) -> Spectrum:
    """A PSD under which matched filters have unit variance, from finite strain that may contain gates and glitches."""
    spectrogram = Spectrogram.compute(strain, band)
    gates = spectrogram.find_gates()
    check_estimation_duration(strain.exclude(gates), strain.origin)
    periodogram = average_periodograms(spectrogram.filtered, gates, spectrogram.find_transients(), band)
    return smooth_periodogram(periodogram, strain.origin)


def check_estimation_duration(parts: Sequence[Strain], origin: str, minimum: float = MIN_PSD_DURATION) -> None:
    """Raise InputError if the parts of at least one periodogram's duration total less than `minimum` seconds."""
    if (duration := sum(part.duration for part in parts if part.duration >= _PERIODOGRAM_DURATION)) < minimum:
        raise InputError(
            f"{origin} has only {duration:.3g} s without a gap, a gate or zeros, too little to estimate a PSD. "
            f"Give at least {minimum:g} s, or a spectrum with --asd or --psd."
        )


def average_periodograms(
    filtered: Strain, gates: Sequence[Interval], transients: Sequence[Interval], band: Interval, overlap_count: int = 4
) -> Periodogram:
    """Of high-passed strain with at least 4 s between `gates`. `transients` are avoided if 8 s remain without them.

    About `overlap_count` periodograms contain each sample.
    """
    window = FrameWindow(HANN, round(_PERIODOGRAM_DURATION * filtered.rate))
    parts = [part for part in filtered.exclude([*gates, *transients]) if len(part.values) >= window.size]
    if sum(part.duration for part in parts) < 2 * _PERIODOGRAM_DURATION:
        parts = [part for part in filtered.exclude(gates) if len(part.values) >= window.size]

    def place_frames(part: Strain) -> Indices:
        count = math.ceil(overlap_count * part.duration / _PERIODOGRAM_DURATION) - overlap_count + 1
        return filtered.get_index(part.start) + np.linspace(0, len(part.values) - window.size, count).astype(int)

    starts, frequencies = np.concatenate(list(map(place_frames, parts))), window.get_frequencies(filtered.rate)
    bins = slice(*np.searchsorted(frequencies, [0.85 * band[0], band[1] + 10]))
    periodograms = compute_periodograms(filtered, starts, window, bins)
    is_stationary = _find_stationary(frequencies[bins], periodograms)
    psd = (periodograms @ is_stationary.astype(np.float32)).astype(float) * (POWER_UNIT / is_stationary.sum())
    return Periodogram(frequencies[bins], psd, _count_independent(starts[is_stationary] / window.size))


def smooth_periodogram(periodogram: Periodogram, origin: str) -> Spectrum:
    """A PSD that is smooth between lines, and under which a matched filter in other noise has unit variance.

    That variance is the mean of S / estimate, weighted by the filter's power, which goes as 1 / estimate.
    """
    log_psd = ndimage.median_filter(np.log(periodogram.psd), _TREND_WIDTH, mode="nearest")
    trend = np.exp(ndimage.gaussian_filter1d(log_psd, _TREND_WIDTH / 3, mode="nearest"))
    detrended = periodogram.psd / trend  # a local mean of a convex spectrum would be too high
    smooth, counts = _smooth_adaptively(detrended, periodogram.average_count)
    # Local means are still too high in the wings of lines, so the weighted mean is normalised over several Hz.
    weighted_ratio, weight = ndimage.gaussian_filter1d([detrended / smooth**2, 1 / smooth], _NORMALISATION_WIDTH)
    # In noise that it was not taken from, a mean of n exponentials gives a variance of n / (n - 2).
    psd = trend * smooth * weighted_ratio / weight * counts / (counts - 2).clip(min=1)
    return Spectrum(periodogram.frequencies, psd, f"The PSD of {origin}")


def _count_independent(starts: Array) -> float:
    """The effective number of Hann periodograms that begin at `starts`, in units of the window's length."""
    lag = np.abs(starts[:, None] - starts)
    lag = lag[lag < 1]
    correlation = (1 - lag) * (2 + np.cos(2 * np.pi * lag)) / 3 + np.sin(2 * np.pi * lag) / (2 * np.pi)
    return float(len(starts) ** 2 / (correlation**2).sum())


def _find_stationary(frequencies: Array, periodograms: Float32Array) -> NDArray[np.bool_]:
    """The periodograms without excess power in any octave or run of octaves; at least half of them."""
    count = periodograms.shape[1]
    scales = 1 / np.sort(periodograms)[:, count // 2]
    edges = sorted(set(np.searchsorted(frequencies, frequencies[0] * 2.0 ** np.arange(12)).tolist()))
    octaves = [scales[first:stop] @ periodograms[first:stop] for first, stop in itertools.pairwise(edges)]
    total, sizes = np.cumsum([np.zeros(count), *octaves], 0), np.subtract.outer(edges, edges)
    sums = (total[:, None] - total)[sizes > 0]
    medians = np.sort(sums)[:, [(count - 1) // 2, count // 2]].mean(1, keepdims=True)
    # Correlated bins and the median's own scatter nearly double the scatter that independent bins would have.
    excess = ((sums / medians - 1) * np.sqrt(sizes[sizes > 0, None]) / 1.75).max(0)
    return excess <= max(3.5, compute_quantile(excess, 0.5))


def _smooth_adaptively(psd: Array, average_count: float) -> tuple[Array, Array]:
    """At each frequency, the widest local mean that agrees with all narrower ones, and its count of independent values.

    Lines stay narrow.
    """
    smooth, counts = psd.copy(), np.full(len(psd), average_count)
    lower_bound, upper_bound = (psd * np.exp(factor * _CONFIDENCE_SIGMAS / average_count**0.5) for factor in (-1, 1.5))
    is_consistent = np.ones(len(psd), bool)
    for half_width in _HALF_WIDTHS:
        mean = np.convolve(
            np.pad(psd, half_width, "edge"), np.full(2 * half_width + 1, 1 / (2 * half_width + 1)), "valid"
        )
        count = average_count * (2 * half_width + 1) / _HANN_CORRELATION_LENGTH
        is_consistent &= (mean >= lower_bound) & (mean <= upper_bound)
        smooth[is_consistent], counts[is_consistent] = mean[is_consistent], count
        margin = np.exp(_CONFIDENCE_SIGMAS / count**0.5)
        lower_bound, upper_bound = np.maximum(lower_bound, mean / margin), np.minimum(upper_bound, mean * margin)
    return smooth, counts
