"""Time-domain Gaussian noise, and the injection of signals and glitches into strain time series."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import torch
from scipy import fft
from torch import Tensor

from chirpsift.simulator.binary import compute_time_to_merger
from chirpsift.simulator.data.grid import DEFAULT_BAND, POST_TRIGGER_DURATION, Grid, get_segment_grid
from chirpsift.simulator.data.spectra import Spectrum
from chirpsift.simulator.data.strain import Interval, Strain
from chirpsift.simulator.detectors import compute_sidereal_time
from chirpsift.simulator.glitches import AntiGlitch, GlitchModel
from chirpsift.simulator.glitches.base import find_analysed
from chirpsift.simulator.numerics import TAU, compute_phasor, compute_power
from chirpsift.simulator.waveforms import DOMINANT_MODE_APPROXIMANT, HIGHER_MODE_APPROXIMANT, WaveformGenerator
from chirpsift.types import Parameters

_TAPER_START_RATIO = 0.8  # an injection's frequency taper rises from this fraction of the band's lower edge
_GLITCH_DURATION = 8.0  # s
_MAX_SIGNAL_DURATION = 256.0  # s


def sample_gaussian_strain(
    spectrum: Spectrum, start: float, duration: float, rate: float, rng: np.random.Generator
) -> Strain:
    """Stationary Gaussian noise above 10 Hz, for `duration` s from GPS `start`, sampled at `rate` Hz.

    The PSD is extrapolated as a constant, and interpolated across infinite and non-positive values.
    """
    sample_count = round(duration * rate)
    padding = round(min(duration, 32) * rate)  # so that the output is not periodic
    fft_size = fft.next_fast_len(sample_count + padding, real=True)
    frequencies = fft.rfftfreq(fft_size, 1 / rate)
    is_valid = (spectrum.psd > 0) & np.isfinite(spectrum.psd)
    psd = np.interp(frequencies, spectrum.frequencies[is_valid], spectrum.psd[is_valid]) * (frequencies >= 10)
    transform = rng.standard_normal(2 * len(frequencies)).view(complex) * np.sqrt(psd * (rate * fft_size / 4))
    return Strain(fft.irfft(transform, fft_size)[:sample_count], start, rate, "The simulated strain")


def add_signal(
    strain: Mapping[str, Strain],
    source: Parameters,
    gps: float,
    spectra: Mapping[str, Spectrum],
    waveform: WaveformGenerator = WaveformGenerator(),  # noqa: B008 - frozen
    band: Interval = DEFAULT_BAND,
    detector_bands: Mapping[str, Interval] | None = None,
) -> tuple[dict[str, Strain], dict[str, float]]:
    """Inject one binary, whose `time` is relative to `gps`. Returns the strain and the optimal SNR by detector.

    `detector_bands` has the parts of `band` over which some detectors' SNRs are defined.
    """
    injected, snr_squared = dict(strain), dict.fromkeys(strain, 0.0)
    for frequencies, weights in _split_frequencies(source, waveform, max(s.rate for s in strain.values()), band):
        spacing = float(frequencies[1] - frequencies[0])
        signals = waveform.compute_projected_strain(
            source, frequencies, compute_sidereal_time(gps), list(strain), spacing=spacing
        )
        for (name, series), signal in zip(injected.items(), signals[0], strict=True):
            injected[name] = add_transform(series, signal * weights, frequencies, gps, POST_TRIGGER_DURATION, band)
            low, high = (detector_bands or {}).get(name, band)
            in_band = (frequencies >= low) & (frequencies < high)
            if in_band.any():
                psd = spectra[name].interpolate_psd(frequencies[in_band])
                snr_squared[name] += compute_optimal_snr((weights.sqrt() * signal)[in_band], frequencies, psd) ** 2
    return injected, {name: math.sqrt(value) for name, value in snr_squared.items()}


def _split_frequencies(
    source: Parameters, waveform: WaveformGenerator, rate: float, band: Interval
) -> Iterator[tuple[Tensor, Tensor]]:
    """Overlapping ranges of frequencies, each spaced to resolve its part of the signal, and weights that sum to 1.

    Only IMRPhenomXPHM is split. IMRPhenomPv2 is cheap, and other approximants may need one regular grid.
    """

    def compute_duration(edge: float) -> float:
        # An m = 4 mode reaches a frequency when the dominant mode is at half of it.
        start_frequency = _TAPER_START_RATIO * edge / (1 if waveform.approximant == DOMINANT_MODE_APPROXIMANT else 2)
        inspiral_duration = 1.3 * float(compute_time_to_merger(source["chirp_mass"], torch.tensor(start_frequency)))
        return min(2.0 ** math.ceil(math.log2(inspiral_duration + 2 * POST_TRIGGER_DURATION)), _MAX_SIGNAL_DURATION)

    edge = band[0]
    while True:
        duration, next_edge = compute_duration(edge), 2 * edge
        frequencies = get_simulated_frequencies(duration, rate, (edge, band[1]))
        weights = _compute_taper(frequencies, edge) if edge > band[0] else torch.ones_like(frequencies)
        is_short = duration <= 4 * POST_TRIGGER_DURATION
        if is_short or next_edge > band[1] or waveform.approximant != HIGHER_MODE_APPROXIMANT:
            yield frequencies, weights
            return
        count = int((frequencies < next_edge).sum())
        yield frequencies[:count], (weights - _compute_taper(frequencies, next_edge))[:count]
        edge = next_edge


def _compute_taper(frequencies: Tensor, edge: float) -> Tensor:
    """Rises from 0 at _TAPER_START_RATIO times `edge` to 1 at `edge`."""
    return (((frequencies / edge - _TAPER_START_RATIO) / (1 - _TAPER_START_RATIO)).clamp(0, 1) * TAU / 4).sin() ** 2


def compute_glitch_transform(
    glitch: Parameters, frequencies: Tensor, grid: Grid, psd: Tensor, model: GlitchModel
) -> Tensor:
    """The Fourier transform in 1/Hz, shape (..., frequencies), normalised to the glitch's SNR on `grid` under `psd`."""
    grid_indices = torch.arange(len(grid.frequencies))
    in_band = torch.nn.functional.pad(find_analysed(psd.rsqrt()), (0, len(frequencies)))
    amplitude = model.compute_spectrum(glitch, torch.cat([grid.frequencies, frequencies]), in_band)
    scale = glitch["snr"] / (4 * grid.spacing * amplitude[..., grid_indices].abs() ** 2 / psd).sum(-1).sqrt()
    return scale[..., None] * amplitude[..., len(grid_indices) :] * model.compute_carrier(glitch, frequencies)


def add_glitch(
    strain: Strain,
    glitch: Mapping[str, float],
    gps: float,
    spectrum: Spectrum,
    model: GlitchModel = AntiGlitch(),  # noqa: B008 - stateless
    grid: Grid = get_segment_grid(12.0),  # noqa: B008 - frozen
) -> Strain:
    """Inject one glitch, whose `time` is relative to `gps` and whose `snr` is defined on `grid` under `spectrum`."""
    parameters = {name: torch.tensor(value, dtype=torch.float64) for name, value in {**glitch, "time": 0.0}.items()}
    band = grid.bands[0][:2]
    frequencies = get_simulated_frequencies(_GLITCH_DURATION, strain.rate, band)
    psd = spectrum.interpolate_psd(grid.frequencies)
    transform = compute_glitch_transform(parameters, frequencies, grid, psd, model)
    return add_transform(strain, transform, frequencies, gps, _GLITCH_DURATION / 2, band, glitch["time"])


def get_simulated_frequencies(duration: float, rate: float, band: Interval) -> Tensor:
    """The Fourier frequencies of `duration` s at `rate` Hz, from the start of the taper below `band` to Nyquist."""
    frequencies = torch.from_numpy(fft.rfftfreq(round(duration * rate), 1 / rate))
    return frequencies[frequencies > _TAPER_START_RATIO * band[0]]


def compute_optimal_snr(transform: Tensor, frequencies: Tensor, psd: Tensor) -> float:
    """sqrt(4 df sum |h|^2 / S), on evenly spaced frequencies."""
    return float((4 * (frequencies[1] - frequencies[0]) * compute_power(transform) / psd).sum().sqrt())


def add_transform(
    strain: Strain,
    transform: Tensor,
    frequencies: Tensor,
    gps: float,
    end_offset: float,
    band: Interval,
    delay: float = 0.0,
) -> Strain:
    """Add the inverse Fourier transform of `transform`, tapered to zero outside `band`.

    Its time 0 is at `gps + delay`, and its last sample `end_offset` s later. `delay` is a separate argument because
    a float64 GPS time resolves only 0.2 microseconds.
    """
    size = round(strain.rate / float(frequencies[1] - frequencies[0]))
    first = strain.get_index(gps + delay + end_offset) - size
    upper_ramp = (strain.rate / 2 - frequencies) / max(strain.rate / 2 - band[1], 1)
    taper = _compute_taper(frequencies, band[0]).minimum((upper_ramp.clamp(0, 1) * TAU / 4).sin() ** 2)
    time_shift = gps - strain.start + delay - first / strain.rate
    shifted = transform * taper * compute_phasor(-TAU * frequencies * time_shift)
    first_bin = round(float(frequencies[0]) * size / strain.rate)
    series = strain.rate * fft.irfft(np.pad(shifted.numpy(), (first_bin, 0)), size)
    values = strain.values.copy()
    overlap = values[max(first, 0) : max(first + size, 0)]
    overlap += series[max(-first, 0) :][: len(overlap)]
    return replace(strain, values=values)
