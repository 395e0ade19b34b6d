"""Time-domain reconstructions and Q-scans of the whitened data, signal and glitches."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import fft
from torch import Tensor

from chirpsift.infer.results.result_data import ResultData
from chirpsift.infer.results.signals import compute_signals
from chirpsift.infer.results.subtraction import (
    compute_sampled_glitch,
    compute_subtracted_glitches,
    list_component_entries,
    list_sampled_glitches,
    restore_expansion,
)
from chirpsift.simulator.data.grid import STRAIN_UNIT, Grid
from chirpsift.simulator.numerics import compute_inner_product, compute_phasor, compute_power

FloatArray = NDArray[np.floating]

_QUANTILES = (0.05, 0.5, 0.95)
_Q_SCAN_FREQUENCY_COUNT = 64


@dataclass(frozen=True)
class Reconstruction:
    """One detector's whitened frequency series on `grid`. Windows are in seconds from the window centre."""

    grid: Grid
    data: Tensor  # (frequencies,)
    signal: Tensor  # (samples, frequencies)
    glitch: Tensor  # (samples, frequencies): the glitches that were inferred jointly with the signal
    subtracted: Tensor  # (frequencies,): the other glitches

    @cached_property
    def snr(self) -> dict[str, FloatArray]:
        """The optimal SNRs of the signal and of the sampled glitches, at 5%, 50% and 95%."""
        return {
            name: np.quantile(compute_power(getattr(self, name)).sum(-1).sqrt(), _QUANTILES)
            for name in ("signal", "glitch")
        }

    @property
    def residual(self) -> Tensor:
        """The data minus the subtracted glitches and the mean of the sampled signals and glitches."""
        return self.data - self.subtracted - self.signal.mean(0) - self.glitch.mean(0)

    def to_time_domain(self, whitened: Tensor, window: tuple[float, float]) -> tuple[FloatArray, FloatArray]:
        """The times in `window`, and `whitened` at those times, scaled so that the noise has unit variance."""
        band = self.grid.bands[0]
        fft_size = fft.next_fast_len(round(2.04 * band.high * band.duration), real=True)
        time_indices = np.arange(*(round(edge * fft_size / band.duration) for edge in window))
        padded = torch.nn.functional.pad(whitened.to(torch.cfloat), (round(band.low * band.duration), 0))
        series = torch.fft.irfft(padded, fft_size, norm="forward").numpy()
        return time_indices * band.duration / fft_size, series[..., time_indices] / (2 * math.sqrt(len(self.data)))

    def over_time(self, window: tuple[float, float]) -> dict[str, FloatArray]:
        """`time` and `data`; and `signal` and `glitch` at 5%, 50% and 95%. The noise has unit variance."""
        times, data = self.to_time_domain(self.data, window)
        components = {"signal": self.signal, "glitch": self.glitch + self.subtracted}
        return {"time": times, "data": data} | {
            name: np.quantile(self.to_time_domain(whitened, window)[1], _QUANTILES, axis=0)
            for name, whitened in components.items()
        }

    def q_scan(self, window: tuple[float, float], cleaned: bool = False, quality: float = 8.0) -> dict[str, FloatArray]:
        """`energy` by `frequency` and `time`, with a mean of 1 in noise. `cleaned` subtracts the mean glitch first."""
        band = self.grid.bands[0]
        centre_frequencies, filters = _build_q_filters(self.grid, quality)
        if (energy := self._q_energies.get((cleaned, quality))) is None:
            data = (self.data - cleaned * (self.glitch.mean(0) + self.subtracted)).to(torch.cfloat)
            series = torch.fft.ifft(data * filters, fft.next_fast_len(len(data)), norm="forward")
            energy = self._q_energies[cleaned, quality] = compute_power(series).numpy() / 2
        time_indices = np.arange(*(round(edge * energy.shape[1] / band.duration) for edge in window))
        return {
            "time": time_indices * band.duration / energy.shape[1],
            "frequency": centre_frequencies.copy(),
            "energy": energy.take(time_indices, 1),
        }

    @cached_property
    def _q_energies(self) -> dict[tuple[bool, float], FloatArray]:
        """Over the whole segment, by the last two arguments of `q_scan`."""
        return {}


@lru_cache(1)
def _build_q_filters(grid: Grid, quality: float) -> tuple[FloatArray, Tensor]:
    """The centre frequencies, and Gaussian filters of unit norm. gwpy's Q-transform takes ten times as long."""
    band, frequencies = grid.bands[0], grid.frequencies.float()
    centre_frequencies = torch.from_numpy(np.geomspace(band.low, band.high, _Q_SCAN_FREQUENCY_COUNT)).float()
    filters = (-((quality * (frequencies / centre_frequencies[:, None] - 1) / 2) ** 2)).clamp(min=-20).exp()
    return centre_frequencies.numpy(), filters / filters.norm(dim=-1, keepdim=True)


def reconstruct_detectors(result: ResultData, sample_count: int) -> dict[str, Reconstruction]:
    """Each detector's reconstruction from the first `sample_count` posterior samples."""
    segment, samples = result.segment, result.posterior[:sample_count]
    observation, frequencies = segment.whiten(segment.detectors), segment.grid.frequencies
    data, whitening_filter = observation.data[0], observation.whitening_filter[0]
    glitch, subtracted = torch.zeros(len(samples), *data.shape, dtype=data.dtype), torch.zeros_like(data)
    for i, detector in enumerate(segment.detectors):
        subtracted[i] = compute_subtracted_glitches(result, detector, frequencies) * whitening_filter[i] / STRAIN_UNIT
        for prefix, model in list_sampled_glitches(result, detector).items():
            transforms = compute_sampled_glitch(result, samples, prefix, model, frequencies)
            glitch[:, i] += transforms * (whitening_filter[i] / STRAIN_UNIT)
    signal = compute_signals(result, samples)
    signal *= whitening_filter
    if "phase" not in samples:  # the fast mode does not sample it, so each sample takes its maximum-likelihood phase
        phase = compute_inner_product(data - subtracted - glitch, signal).sum(-1).angle()
        signal *= compute_phasor(phase)[:, None, None]
    rng = np.random.default_rng(0)
    for i, detector in enumerate(segment.detectors):
        if entries := list_component_entries(result, detector):
            expansion = restore_expansion(result, detector)
            coefficients = expansion.estimate_coefficients((data[i] - signal[:, i] - glitch[:, i]).numpy())
            is_near = np.array([entry["near_signal"] for entry in entries])[expansion.component_indices]
            subtracted[i] += torch.from_numpy((coefficients.mean(0) * ~is_near) @ expansion.basis)
            coefficients += expansion.sample_deviations(len(samples), rng)
            glitch[:, i] += torch.from_numpy((coefficients * is_near) @ expansion.basis)
    return {
        detector: Reconstruction(segment.grid, data[i], signal[:, i], glitch[:, i], subtracted[i])
        for i, detector in enumerate(segment.detectors)
    }
