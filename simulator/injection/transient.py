"""A recorded glitch, denoised by time-frequency thresholding for injection into other strain."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy import fft, signal
from torch import Tensor

from chirpsift.errors import InputError
from chirpsift.simulator.data.conditioning import PSD_SPAN, condition_strain
from chirpsift.simulator.data.grid import DEFAULT_BAND, POST_TRIGGER_DURATION, get_segment_grid
from chirpsift.simulator.data.spectra import Spectrum
from chirpsift.simulator.data.strain import Strain
from chirpsift.simulator.injection.timeseries import add_transform
from chirpsift.simulator.io.strain_files import read_strain
from chirpsift.simulator.numerics import TAU

_DURATION = 8.0  # s
_RATE = 2048  # Hz
_TRIGGER_OFFSET = 1.0  # s from the transient to the trigger, so that 2 s on either side of it are untapered
_ENERGY_THRESHOLD = 14.0  # relative to the mean noise energy: a false-alarm probability of 1e-6 per tile


@dataclass(frozen=True)
class RecordedTransient:
    whitened: Tensor  # on the grid of a segment of _DURATION

    @classmethod
    def read(cls, detector: str, path: str | Path, gps: float) -> "RecordedTransient":
        """Reconstruct the transient from the above-threshold STFT tiles within 2 s of `gps`."""
        strain = read_strain([path], detector, span=(gps - PSD_SPAN, gps + PSD_SPAN))
        segment = condition_strain({detector: strain}, gps + _TRIGGER_OFFSET, {}, _DURATION)
        data = segment.whiten(segment.detectors).data[0, 0].numpy()
        first_bin, size = round(DEFAULT_BAND[0] * _DURATION), round(_DURATION * _RATE)
        shift = round(POST_TRIGGER_DURATION * _RATE)
        short_time_fft = signal.ShortTimeFFT(signal.windows.hann(128, sym=False), 32, _RATE)
        tiles = short_time_fft.stft(np.roll(fft.irfft(np.pad(data, (first_bin, 0)), size), -shift))
        energy, time = np.abs(tiles) ** 2, short_time_fft.t(size) + POST_TRIGGER_DURATION + _TRIGGER_OFFSET - _DURATION
        is_significant = (energy > _ENERGY_THRESHOLD * np.median(energy) / np.log(2)) & (np.abs(time) < 2)
        if not is_significant.any():
            raise InputError(f"{path} has no loud transient within 2 s of GPS {gps}. Check that time.")
        series = np.roll(short_time_fft.istft(tiles * is_significant, k1=size), shift)
        return cls(torch.from_numpy(fft.rfft(series)[first_bin:][: len(data)]))

    def inject_into(self, strain: Strain, gps: float, spectrum: Spectrum, rng: np.random.Generator) -> Strain:
        """Inject at `gps` with a random phase, and an SNR under `spectrum` uniform from 0 to the recorded SNR."""
        grid, factor = get_segment_grid(_DURATION), rng.random() * np.exp(1j * TAU * rng.random())
        psd = spectrum.interpolate_psd(grid.frequencies)
        coloured = factor * self.whitened * (psd.clamp(max=1e4 * float(psd.median())) / (4 * grid.spacing)).sqrt()
        return add_transform(
            strain, coloured, grid.frequencies, gps + _TRIGGER_OFFSET, POST_TRIGGER_DURATION, DEFAULT_BAND
        )
