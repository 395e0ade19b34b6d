import numpy as np
import pytest
import torch
from scipy import fft

from chirpsift.simulator.data.strain import Strain
from chirpsift.simulator.detectors import compute_sidereal_time
from chirpsift.simulator.injection.timeseries import add_signal, compute_optimal_snr
from chirpsift.simulator.priors.source import get_named_prior
from chirpsift.simulator.waveforms import WaveformGenerator

GPS, DURATION, RATE = 1126259462, 128, 2048


def test_add_signal_with_higher_modes_matches_one_regular_grid(spectra, rng):
    source, waveform = get_named_prior("bbh_light").sample(1, rng), WaveformGenerator(approximant="IMRPhenomXPHM")
    zeros = {"H1": Strain(np.zeros(DURATION * RATE), GPS + 4 - DURATION, RATE)}
    strain, snr = add_signal(zeros, source, GPS, spectra, waveform)
    bins = np.arange(20 * DURATION, 1000 * DURATION, 7)
    frequencies = torch.from_numpy(bins / DURATION)
    expected = waveform.compute_projected_strain(source, frequencies, compute_sidereal_time(GPS), ["H1"])[0, 0]
    actual = torch.from_numpy(fft.rfft(np.roll(strain["H1"].values, 4 * RATE))[bins] / RATE)
    psd = spectra["H1"].interpolate_psd(frequencies)
    assert compute_optimal_snr(expected, frequencies, psd) == pytest.approx(snr["H1"], rel=2e-3)
    assert compute_optimal_snr(actual - expected, frequencies, psd) < 1e-4 * snr["H1"]
