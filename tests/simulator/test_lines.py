from dataclasses import replace

import numpy as np
import pytest
from scipy import fft

from chirpsift.simulator.data.conditioning import condition_strain
from chirpsift.simulator.data.spectra import Spectrum
from chirpsift.simulator.data.strain import Strain
from chirpsift.simulator.injection.timeseries import add_glitch

RATE, DURATION, TRIGGER = 2048, 32, 20.0
FREQUENCIES = fft.rfftfreq(DURATION * RATE, 1 / RATE)
LINE_FREQUENCIES = np.array([60.0, 177.375, 505.0])
BLIP = {"snr": 1000.0, "frequency": 80.0, "gamma": 2.0, "phase": 1.0, "time": 0.0}


@pytest.fixture(scope="module")
def spectrum():
    frequencies = np.arange(10, 1024, 1 / 8)
    floor = 1e-46 * (1 + (40 / frequencies) ** 4)
    return Spectrum(frequencies, floor * np.where(np.isin(frequencies, LINE_FREQUENCIES), 300**2, 1))


def simulate_periodic_noise(spectrum, rng):
    psd = np.interp(FREQUENCIES, spectrum.frequencies, spectrum.psd, left=0)
    transform = rng.standard_normal(2 * len(psd)).view(complex) * np.sqrt(psd * DURATION / 4)
    return Strain(fft.irfft(transform) * RATE, 0, RATE)


def whiten_segment(strain, spectrum):
    segment = condition_strain({"H1": strain}, TRIGGER, {"H1": spectrum}, 12)
    return segment.grid.frequencies.numpy(), segment.whiten(("H1",)).data[0, 0].numpy()


def build_template(frequencies, psd):
    """A whitened chirp of unit norm that merges at time 0."""
    template = frequencies ** (-7 / 6) * np.exp(-((frequencies / 300) ** 4) - 20j * (frequencies / 50) ** (-5 / 3))
    return template / np.sqrt(psd) / np.linalg.norm(template / np.sqrt(psd))


@pytest.mark.parametrize("interval", [(0, 32), (10, 22)])
def test_condition_variance_beside_lines(interval, spectrum, rng):
    powers = []
    for _ in range(8):
        strain = simulate_periodic_noise(spectrum, rng).slice_samples(interval[0] * RATE, interval[1] * RATE)
        frequencies, whitened = whiten_segment(strain, spectrum)
        distance = np.abs(frequencies[:, None] - LINE_FREQUENCIES).min(1)
        powers.append(np.abs(whitened[(distance > 0.2) & (distance < 1.5)]) ** 2 / 2)
        assert (np.abs(whitened) ** 2 / 2).max() < 20
    assert np.mean(powers) == pytest.approx(1 - 1.25 / 12, abs=0.15)  # the taper's mean square


def test_condition_matched_filter_against_untapered_strain(spectrum, rng):
    in_band, errors = (FREQUENCIES >= 20) & (FREQUENCIES < 1000), []
    long_psd = np.interp(FREQUENCIES[in_band], spectrum.frequencies, spectrum.psd)
    for _ in range(8):
        strain = simulate_periodic_noise(spectrum, rng)
        transform = (fft.rfft(strain.values) / RATE * np.exp(2j * np.pi * FREQUENCIES * TRIGGER))[in_band]
        expected = np.vdot(build_template(FREQUENCIES[in_band], long_psd), transform * (4 / DURATION / long_psd) ** 0.5)
        frequencies, whitened = whiten_segment(strain, spectrum)
        psd = np.interp(frequencies, spectrum.frequencies, spectrum.psd)
        errors.append(np.vdot(build_template(frequencies, psd), whitened) - expected)
    assert np.sqrt(np.mean(np.abs(errors) ** 2) / 2) < 0.06  # in units of SNR; a plain taper gives about 1


@pytest.mark.parametrize("time", [-0.3, -5.0])
def test_condition_preserves_loud_glitch(time, spectrum, rng):
    noise = simulate_periodic_noise(spectrum, rng)
    glitched = add_glitch(noise, BLIP, TRIGGER + time, spectrum)
    frequencies, whitened = whiten_segment(glitched, spectrum)
    glitch = fft.rfft((glitched.values - noise.values)[10 * RATE : 22 * RATE]) / RATE
    expected = glitch[np.rint(frequencies * 12).astype(int)] * np.exp(2j * np.pi * frequencies * 10)
    expected *= (4 / 12 / np.interp(frequencies, spectrum.frequencies, spectrum.psd)) ** 0.5
    assert np.linalg.norm(whitened - whiten_segment(noise, spectrum)[1] - expected) < 1


@pytest.mark.parametrize("disturbance", ["glitch", "gate"])
def test_condition_with_disturbance_outside_segment(disturbance, spectrum, rng):
    noise, time = simulate_periodic_noise(spectrum, rng), TRIGGER + 4
    gate = np.sin(np.pi / 2 * (np.abs(np.arange(DURATION * RATE) / RATE - time) * 4 - 1).clip(0, 1)) ** 2
    disturbed = replace(noise, values=noise.values * gate)
    if disturbance == "glitch":
        disturbed = add_glitch(noise, BLIP, time, spectrum)
    assert np.linalg.norm(whiten_segment(disturbed, spectrum)[1] - whiten_segment(noise, spectrum)[1]) < 2
