"""Finding gates and loud transients in strain, and recognising strain without noise."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from chirpsift.simulator.data.periodograms import BLACKMAN, POWER_UNIT, FrameWindow, compute_periodograms
from chirpsift.simulator.data.quantiles import compute_quantile
from chirpsift.simulator.data.spectra import Spectrum
from chirpsift.simulator.data.strain import Interval, Strain, find_runs

_FRAME_DURATION = 0.125  # s; frames overlap by half
_GATE_BAND = (56.0, 480.0)  # Hz, above the leakage of the seismic noise and below the violin modes
_GATE_LOG_POWER = -2.0  # mean log power of a gated frame, relative to the median: 8 standard deviations of noise
_RAMP_LOG_POWER = -0.5  # the same, of a frame in a gate's taper
_GATE_PADDING = 0.5  # s, for the rest of a gate's taper and the high-pass filter's ringing
_TRANSIENT_POWER = 400.0  # excess power of a frame in units of a bin's median: a glitch of SNR about 20
_NOISE_FREE_POWER = 1e-3  # relative to the PSD
_MIN_NOISE_DURATION = 2.0  # s of broadband power; a merger or a glitch has less


@dataclass(frozen=True)
class Spectrogram:
    """Short-time power spectra of finite strain."""

    filtered: Strain  # high-passed
    zero_runs: list[Interval]  # GPS intervals in which the input is exactly zero
    frequencies: NDArray[np.float64]
    times: NDArray[np.float64]  # GPS, of the frames' centres
    power: NDArray[np.float32]  # in POWER_UNIT, shape (frequencies, times)

    @classmethod
    def compute(cls, strain: Strain, band: Interval) -> "Spectrogram":
        filtered, hop = strain.apply_highpass(band[0]), round(_FRAME_DURATION * strain.rate / 2)
        window = FrameWindow(BLACKMAN, 2 * hop)
        starts = np.arange(0, len(filtered.values) - window.size + 1, hop)
        frequencies = window.get_frequencies(strain.rate)
        bins = slice(np.searchsorted(frequencies, band[0]) - 1, np.searchsorted(frequencies, band[1]) + 1)
        times, power = strain.start + (starts + hop) / strain.rate, compute_periodograms(filtered, starts, window, bins)
        return cls(filtered, strain.find_zero_runs(), frequencies[bins], times, power)

    @cached_property
    def has_data(self) -> NDArray[np.bool_]:
        """Which frames lie outside the runs of zeros; all, if none does."""
        has_data = np.ones(len(self.times), bool)
        for interval in self.zero_runs:
            has_data[slice(*np.searchsorted(self.times, interval))] = False
        return has_data if has_data.any() else ~has_data

    def find_gates(self) -> list[Interval]:
        """The GPS intervals, tapers included, in which broadband noise is absent.

        A filter applied after gating fills the zeros with ringing, but only near its corner frequency. Averaging
        the logarithm over frequency makes the statistic insensitive to that ringing and to spectral lines.
        """
        low, high = min(_GATE_BAND[0], self.frequencies[-1] / 2), max(_GATE_BAND[1], 2 * self.frequencies[0])
        bins = (self.frequencies >= low) & (self.frequencies <= high)
        level = np.log(self.power[bins]).mean(0)
        # The scatter is larger for a narrow or a filtered band. Neither estimate fails if half of the frames are gated.
        scatter = 1.05 * compute_quantile(np.abs(level[2:] - level[:-2])[self.has_data[2:]], 0.5)
        level -= compute_quantile(level[self.has_data], 0.75) - 0.67 * scatter
        threshold = min(_GATE_LOG_POWER, -7 * scatter)
        runs = find_runs(level < _RAMP_LOG_POWER)
        gates = [
            (self.times[first], self.times[stop - 1]) for first, stop in runs if min(level[first:stop]) < threshold
        ]
        return [(start - _GATE_PADDING, end + _GATE_PADDING) for start, end in sorted(self.zero_runs + gates)]

    def find_transients(self) -> list[Interval]:
        """The GPS intervals of loud excess power."""
        sorted_power = np.sort(self.power.take(np.flatnonzero(self.has_data)[::2], 1))
        excess = 1 / sorted_power[:, sorted_power.shape[1] // 2] @ self.power - len(self.frequencies) / np.log(2)
        return [
            (self.times[first] - _FRAME_DURATION, self.times[stop - 1] + _FRAME_DURATION)
            for first, stop in find_runs(excess > _TRANSIENT_POWER)
        ]

    def is_noise_free(self, spectrum: Spectrum) -> bool:
        """Whether the strain lacks the noise that `spectrum` describes, as a noise-free injection does."""
        bins = self.frequencies >= min(80.0, self.frequencies[-1] / 2)  # above the long part of an inspiral
        psd = np.interp(self.frequencies[bins], spectrum.frequencies, spectrum.psd.clip(max=1))
        thresholds = (_NOISE_FREE_POWER / POWER_UNIT * psd[psd > 0, None]).clip(max=1e30).astype(np.float32)
        noisy_fraction = (self.power[np.flatnonzero(bins)[psd > 0]] > thresholds).astype(np.float32).mean(0)
        return bool((noisy_fraction > 0.05).sum() * _FRAME_DURATION / 2 < _MIN_NOISE_DURATION)
