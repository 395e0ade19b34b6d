"""The Fourier transform of a tapered segment, without the leakage of the PSD's spectral lines.

A taper spreads a narrow line into bins whose PSD is the noise floor's. Lines are therefore fitted as a Gaussian
process over a longer interval, and subtracted before the taper is applied. The fit gives no weight to the glitch
window, to gates or to loud transients, so that it subtracts nothing of them.

Times are in seconds from the segment's first sample. A spectrum contains the bins from 0 Hz to slightly above the
band, so its inverse FFT is a complex series whose sample rate does not depend on the input's.
"""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from scipy import fft, linalg

from chirpsift.jit import compile_kernel
from chirpsift.simulator.data.grid import POST_TRIGGER_DURATION, STRAIN_UNIT
from chirpsift.simulator.data.spectra import Spectrum
from chirpsift.simulator.data.strain import Interval, Strain
from chirpsift.simulator.glitches import GLITCH_WINDOW
from chirpsift.simulator.vector_fft import compute_fft, compute_ifft, compute_rfft
from chirpsift.types import Array, Complex64Array, Float32Array

TAPER_DURATION = 1.0  # s at each end of a segment
LONG_FIT_INTERVAL = (-20.0, 16.0)  # s from the trigger, as far as the strain covers it: for a PSD with sharp lines
_SHORT_FIT_INTERVAL = (-6.0, 3.0)  # for any other. Both are extended to the segment's start
_SHARP_LINE_THRESHOLD = 100.0  # ratio of the PSD to its slope-limited envelope
_MAX_SHARP_LINE_FREQUENCY = 480.0  # Hz; signals have too little power at the violin modes to need the long interval
_MASK_RAMP = 0.5  # s
_MAX_LOG_SLOPE = 4.0  # 1/Hz: the taper's leakage decays about this fast, so a shallower PSD needs no correction
_LINE_THRESHOLD = 4.0  # ratio of the PSD to its slope-limited envelope above which a bin is part of a line
_MAX_DYNAMIC_RANGE = 1e10  # of the PSD, which keeps the fit well conditioned beside an infinite value
_CLUSTER_SEPARATION = 3.0  # Hz between lines that are fitted independently
_MAX_CLUSTER_SIZE = 2048  # bins
_MATCHED_DURATION = 1.5  # s before the trigger, in which signals have most of their power
_MATCHING_ITERATIONS = 2
_MAX_SINGLE_PRECISION_CONTRAST = 1e4  # of a line to the floor. The fit's condition number is about this ratio


class LineSpectrum:
    """A PSD prepared for the fits of any number of segments over `band`."""

    def __init__(self, spectrum: Spectrum, band: Interval):
        frequencies, psd = spectrum.frequencies, spectrum.psd
        # Outside `band`, a file's PSD may be zero, infinite or missing.
        is_valid = (psd > 0) & ((psd < 1) | ((frequencies >= band[0]) & (frequencies < band[1])))
        self.band, self._table = band, (frequencies[is_valid], psd[is_valid].clip(max=1))
        self._by_period: dict[tuple[float, int], tuple[Float32Array, Float32Array]] = {}
        # A fit absorbs the noise beside a sharp line over a bandwidth that is inversely proportional to its duration.
        count = math.ceil(16 * max(min(band[1], _MAX_SHARP_LINE_FREQUENCY) - band[0], 1))
        values, floor = _interpolate_psd(self._table, band[0], 1 / 16, count, band)
        self.fit_interval = LONG_FIT_INTERVAL if (values > _SHARP_LINE_THRESHOLD * floor).any() else _SHORT_FIT_INTERVAL

    def get_psd_and_floor(self, period: float, bin_count: int) -> tuple[Float32Array, Float32Array]:
        if (period, bin_count) not in self._by_period:
            self._by_period[period, bin_count] = _interpolate_psd(self._table, 0, 1 / period, bin_count, self.band)
        return self._by_period[period, bin_count]


def transform_segment(
    strain: Strain, first: int, stop: int, spectrum: LineSpectrum, excluded: Sequence[Interval]
) -> Complex64Array:
    """The transform, in STRAIN_UNIT / Hz, of high-passed samples `first` to `stop`.

    The fit omits the GPS intervals `excluded`.
    """
    rate, duration = strain.rate, round(4 * (stop - first) / strain.rate) / 4
    trigger, band, fit_interval = duration - POST_TRIGGER_DURATION, spectrum.band, spectrum.fit_interval
    fit_start = max(min(0, trigger + fit_interval[0]), -first / rate)
    fit_end = min(trigger + fit_interval[1], (len(strain.values) - first) / rate)
    oversampling = math.ceil(1.8 * (fit_end - fit_start) / duration)  # a line is not periodic over the fit interval
    period, bandwidth = oversampling * duration, 4 * fft.next_fast_len(math.ceil(band[1] / 4 + 4))
    bin_count, long_bin_count = round(duration * bandwidth), round(period * bandwidth)
    psd, floor = spectrum.get_psd_and_floor(period, long_bin_count)
    precision = np.float64 if (psd > _MAX_SINGLE_PRECISION_CONTRAST * floor).any() else np.float32

    origin, scale = strain.start + first / rate, 1 / (STRAIN_UNIT * rate)
    masked = [(start - origin, end - origin) for start, end in excluded]
    masked.append((trigger + GLITCH_WINDOW[0], trigger + GLITCH_WINDOW[1]))
    count_before, count_after = -math.ceil(fit_start * rate), math.floor(fit_end * rate)
    samples = np.empty(count_before + max(count_after, stop - first), precision)
    np.multiply(strain.values[first - count_before : first - count_before + len(samples)], scale, samples)
    tapered = _apply_window(samples[count_before:][: stop - first], stop - first, rate, (0, duration))
    weighted = _apply_window(samples, oversampling * (stop - first), rate, (fit_start, fit_end), masked)
    weighted_spectrum = compute_rfft(weighted, long_bin_count)

    def build_window(
        size: int, support: Interval, masked: Sequence[Interval] = (), dtype: type = np.float32
    ) -> np.ndarray:
        return _apply_window(np.ones(size, dtype), size, bandwidth, support, masked)

    weights, taper = (
        build_window(long_bin_count, (fit_start, fit_end), masked, precision),
        build_window(bin_count, (0, duration)),
    )

    def cut_series(long_series: Complex64Array) -> Complex64Array:
        return compute_fft(long_series[:bin_count] * taper)

    lines = _fit_lines(weighted_spectrum, weights, psd, floor, period)
    line_series, inverse_asd = compute_ifft(lines), 1 / np.sqrt(psd)
    residual = np.subtract(
        weighted_spectrum, compute_fft(line_series * weights.astype(np.float32, copy=False)), dtype=np.complex64
    )
    # Whitened before it is tapered, a line keeps its own bins at unit variance and leaks no more than the floor.
    restored_lines = cut_series(compute_ifft(lines * inverse_asd)) * np.sqrt(psd[::oversampling])

    inverse_psd, (first_bin, stop_bin) = 1 / psd, (math.ceil(edge * period) for edge in band)
    inverse_psd[:first_bin] = inverse_psd[stop_bin:] = 0
    correction = _match_overwhitened(
        cut_series(compute_ifft(residual)) + restored_lines,
        compute_ifft((residual + lines) * inverse_psd)[:bin_count],
        inverse_psd[::oversampling].astype(np.complex64),
        floor[::oversampling].astype(np.complex64),
        build_window(bin_count, (max(trigger - _MATCHED_DURATION - TAPER_DURATION, 0), duration - 0.5)),
    )
    tapered_spectrum = compute_rfft(tapered.astype(np.float32, copy=False), bin_count)
    return tapered_spectrum - cut_series(line_series) + restored_lines + correction


def _apply_window(
    samples: np.ndarray, size: int, rate: float, support: Interval, masked: Sequence[Interval] = ()
) -> np.ndarray:
    """A series of `size` with negative times at its end, in which the leading `samples` fill `support`.

    They are multiplied by cosine ramps inside `support` and outside each masked interval.
    """
    first, stop = math.ceil(support[0] * rate), math.floor(support[1] * rate)
    series = np.zeros(size - min(first, 0), samples.dtype)
    values = series[max(first, 0) :][: stop - first]
    values[:] = samples[: stop - first]
    edges = [(support[0] - 1, support[0], TAPER_DURATION), (support[1], support[1] + 1, TAPER_DURATION)]
    for start, end, ramp in edges + [(*interval, _MASK_RAMP) for interval in masked]:
        low, high = (min(max(math.ceil(time * rate), first), stop) for time in (start - ramp, end + ramp))
        if low < high:
            values[low - first : high - first] *= _build_notch(low, high, rate, start, end, ramp, samples.dtype)
    series[size:] = series[: len(series) - size]
    return series[len(series) - size :]


@lru_cache(32)
def _build_notch(
    first: int, stop: int, rate: float, start: float, end: float, ramp: float, dtype: np.dtype
) -> np.ndarray:
    """Samples `first` to `stop` of a window that is 0 from `start` to `end`, and 1 from `ramp` s away."""
    times = np.arange(first, stop) / rate
    return np.sin((np.maximum(start - times, times - end).clip(0, ramp) * (np.pi / 2 / ramp)).astype(dtype)) ** 2


def _interpolate_psd(
    table: tuple[Array, Array], start: float, spacing: float, count: int, band: Interval
) -> tuple[Float32Array, Float32Array]:
    """The PSD at `count` frequencies from `start`, relative to its minimum in `band`, and its floor.

    In the floor, each line in or near `band` is replaced by the lower envelope of slope _MAX_LOG_SLOPE.
    """
    frequencies = start + np.arange(count, dtype=float) * spacing
    values = np.interp(frequencies, *table)
    values *= 1 / values[slice(*frequencies.searchsorted(band))].min()
    psd, floor = values.clip(1, _MAX_DYNAMIC_RANGE, values).astype(np.float32), np.empty(count, np.float32)
    _fill_floor(psd, np.float32(math.exp(_MAX_LOG_SLOPE * spacing)), floor)
    first = frequencies.searchsorted(band[0] - _CLUSTER_SEPARATION, "right")
    stop = frequencies.searchsorted(band[1] + 2 * _CLUSTER_SEPARATION)
    floor[:first], floor[stop:] = psd[:first], psd[stop:]
    return psd, floor


@compile_kernel
def _fill_floor(psd: Float32Array, max_ratio: np.float32, floor: Float32Array) -> None:
    """`max_ratio` is that of the envelope's consecutive values."""
    rising, falling = psd[0], psd[len(psd) - 1]
    for i in range(len(psd)):
        floor[i] = rising = min(psd[i], rising * max_ratio)
    for i in range(len(psd) - 1, -1, -1):
        falling = min(floor[i], falling * max_ratio)
        floor[i] = falling if psd[i] > _LINE_THRESHOLD * falling else psd[i]


def _fit_lines(
    weighted_spectrum: np.ndarray, weights: np.ndarray, psd: Float32Array, floor: Float32Array, period: float
) -> Complex64Array:
    """The posterior mean of the process whose PSD is `psd - floor`, by least squares with `weights` in time."""
    lines, line_bins = np.zeros(len(psd), np.complex64), np.flatnonzero(psd > floor)
    if not len(line_bins):
        return lines
    kernel = compute_rfft(weights, len(weights) // 2 + 1) * (1 / len(weights))
    ridge, data = floor[line_bins] / (psd[line_bins] - floor[line_bins]), weighted_spectrum[line_bins].astype(complex)
    gaps = np.flatnonzero(np.diff(line_bins) > _CLUSTER_SEPARATION * period) + 1
    for first, stop in itertools.pairwise([0, *gaps.tolist(), len(line_bins)]):
        size = math.ceil((stop - first) / math.ceil((stop - first) / _MAX_CLUSTER_SIZE))
        for part in (slice(start, min(start + size, stop)) for start in range(first, stop, size)):
            bins = line_bins[part]
            matrix = kernel.take(bins - bins[:, None], mode="clip").astype(complex)  # only its upper triangle is read
            matrix.flat[:: len(bins) + 1] += ridge[part]
            _, lines[bins], status = linalg.lapack.zposv(matrix.T, data[part], lower=True, overwrite_a=True)
            if status:
                raise np.linalg.LinAlgError(f"The fit of the line at {bins[0] / period:g} Hz is not positive definite.")
    return lines


def _match_overwhitened(
    segment: Complex64Array,
    target: Complex64Array,
    inverse_psd: Complex64Array,
    floor: Complex64Array,
    window: Float32Array,
) -> Complex64Array:
    """The correction to `segment` after which its overwhitened series equals `target` within `window`.

    A template's inner product with the data is its integral against that series. With the fit interval's series
    as the target, it takes the longer interval's value, although the segment's bins do not resolve the lines.
    """
    correction = np.zeros_like(segment)
    for _ in range(_MATCHING_ITERATIONS):
        correction += floor * compute_fft(window * (target - compute_ifft((segment + correction) * inverse_psd)))
    return correction
