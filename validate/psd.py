"""The effect of PSD estimation on the matched-filter variance, which sets the width of posteriors."""

import numpy as np
import torch
from numpy.typing import NDArray

from chirpsift.simulator.data.conditioning import condition_strain, prepare_strain
from chirpsift.simulator.data.grid import get_segment_grid
from chirpsift.simulator.data.spectra import Spectrum, sample_spectra
from chirpsift.simulator.detectors import DEFAULT_NETWORK
from chirpsift.simulator.glitches import AntiGlitch
from chirpsift.simulator.injection.timeseries import add_glitch, sample_gaussian_strain
from chirpsift.simulator.numerics import compute_power
from chirpsift.simulator.priors.source import get_named_prior
from chirpsift.simulator.waveforms import WaveformGenerator

_SEGMENT_DURATION = 12.0  # s


def measure_filter_variance(
    count: int, seed: int, glitch: bool = False, duration: float = 32.0, spectrum: Spectrum | None = None
) -> NDArray[np.float64]:
    """The variance of the normalised matched-filter output under `count` PSD estimates, shape (count, 3).

    Each estimate is from `duration` seconds of noise under `spectrum` or a random O1-style PSD, with a glitch of
    SNR 30 to 1000 if `glitch`. The columns are the variance that the true PSD predicts for a random binary's
    template, the variance measured in independent noise, and that measured in the same strain around the trigger.
    """
    variances, gps = [], max(duration / 2, _SEGMENT_DURATION - 1)
    for rng in np.random.default_rng(seed).spawn(count):
        true_spectrum = spectrum or sample_spectra(rng, DEFAULT_NETWORK)["H1"]
        noise, independent = (sample_gaussian_strain(true_spectrum, 0, length, 2048, rng) for length in (duration, 16))
        strain = noise
        if glitch:
            values = {name: float(value) for name, value in AntiGlitch().sample((1,), 1, rng).items()}
            values["snr"] = 30 * (1000 / 30) ** rng.random()
            strain = add_glitch(noise, values, rng.uniform(1, duration - 1), true_spectrum)
        estimate = prepare_strain({"H1": strain}, gps, {}).detectors["H1"].spectrum
        frequencies = get_segment_grid(_SEGMENT_DURATION).frequencies
        psd = estimate.interpolate_psd(frequencies)
        source = get_named_prior("gw150914").sample(1, rng)
        template = WaveformGenerator().compute_polarisations(source, frequencies)[0, 0] / psd.sqrt()
        template /= template.norm()
        row = [float((compute_power(template) * true_spectrum.interpolate_psd(frequencies) / psd).sum())]
        for series, trigger, (start, end) in ((independent, 12.0, (-5, 1)), (noise, gps, (-0.5, 0.5))):
            data = condition_strain({"H1": series}, trigger, {"H1": estimate}, _SEGMENT_DURATION).whiten(("H1",)).data
            output = torch.fft.ifft(data[0, 0] * template.conj(), norm="forward")
            lags = torch.fft.fftfreq(len(output)) * _SEGMENT_DURATION
            row.append(float(compute_power(output[(lags > start) & (lags < end)]).mean()) / 2)
        variances.append(row)
    return np.array(variances)
