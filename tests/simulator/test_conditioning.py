from dataclasses import replace

import numpy as np
import pytest
import torch

from chirpsift.errors import InputError
from chirpsift.simulator.data.conditioning import condition_strain, prepare_strain
from chirpsift.simulator.data.strain import Strain
from chirpsift.simulator.detectors import DEFAULT_NETWORK
from chirpsift.simulator.injection.noise import GaussianNoise
from chirpsift.simulator.injection.timeseries import add_glitch, add_signal, sample_gaussian_strain
from chirpsift.simulator.numerics import compute_power
from chirpsift.simulator.priors.source import get_named_prior

GPS = 1126259462.43
BLIP = {"snr": 500.0, "frequency": 100.0, "gamma": 3.0, "phase": 1.0, "time": -0.2}


@pytest.mark.parametrize("rate", [2048, 4096, 16384])
def test_condition_strain_impulse_response(rate, spectra):
    values = np.zeros(32 * rate)
    values[16 * rate] = 1e-22 * rate
    segment = condition_strain({"H1": Strain(values + 1e-40, int(GPS) - 16, rate)}, GPS, {"H1": spectra["H1"]}, 12)
    expected = 1e-22 * np.exp(-2j * np.pi * segment.grid.frequencies.numpy() * (int(GPS) - GPS))
    np.testing.assert_allclose(segment.strain["H1"], expected, rtol=2e-3)


def test_whiten_variance_with_gaussian_noise(spectra, rng, sample_noise):
    segments = [condition_strain(sample_noise(), GPS, spectra, 12).whiten(DEFAULT_NETWORK) for _ in range(8)]
    # The tapers remove 10% of a segment's power, all outside the coarse grid's time windows.
    coarse = torch.cat([segment.to_coarse_grid().data for segment in segments])
    for part in coarse.split([160, 936], -1):
        assert torch.view_as_real(part).var() == pytest.approx(1, abs=0.05)
    assert torch.view_as_real(coarse).var() == pytest.approx(1, abs=0.025)
    simulated = GaussianNoise.from_random_psds(2, rng, detectors=DEFAULT_NETWORK).sample_observation(50, rng)
    assert torch.view_as_real(simulated.data).var() == pytest.approx(1, abs=0.01)


def test_condition_strain_preserves_injected_snr(spectra, rng):
    negligible_strain = {name: Strain(np.full(32 * 4096, 1e-40), int(GPS) - 16, 4096) for name in spectra}
    source = get_named_prior("gw151226").sample(1, rng)
    strain, snr = add_signal(negligible_strain, source, GPS, spectra)
    strain["L1"] = add_glitch(negligible_strain["L1"], BLIP, GPS, spectra["L1"])
    actual = compute_power(condition_strain(strain, GPS, spectra, 12).whiten(DEFAULT_NETWORK).data[0]).sum(-1).sqrt()
    np.testing.assert_allclose(actual, [snr["H1"], BLIP["snr"]], rtol=2e-3)


@pytest.mark.parametrize("fill_value", [np.nan, 0.0])
def test_condition_strain_with_gap(fill_value, sample_noise):
    strain = sample_noise()["H1"]
    before = condition_strain({"H1": strain}, GPS, {}, 12)
    strain.values[-5000:-4000] = fill_value
    after = condition_strain({"H1": strain}, GPS, {}, 12)
    assert (after.strain["H1"] / before.strain["H1"] - 1).abs().median() < 1e-3
    assert (after.psd["H1"] / before.psd["H1"]).median() == pytest.approx(1, abs=0.03)
    strain.values[strain.get_index(GPS - 3) :][:100] = fill_value
    with pytest.raises(InputError, match="NaNs or a gap" if np.isnan(fill_value) else "gated or zero"):
        condition_strain({"H1": strain}, GPS, {}, 12)


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda s: replace(s, start=s.start + 100), "covers GPS"),
        (lambda s: replace(s, values=s.values * 1e22), "not whitened"),
        (lambda s: replace(s, values=s.values[::4], rate=1024), "sample_rate=1024 Hz, below"),
        (lambda s: s.slice_samples(s.get_index(GPS - 11), s.get_index(GPS + 3)), "too little to estimate"),
    ],
)
def test_condition_strain_with_invalid_strain(modify, message, sample_noise):
    with pytest.raises(InputError, match=message):
        condition_strain({"H1": modify(sample_noise()["H1"])}, GPS, {}, 12)


def test_condition_strain_with_band_per_detector(spectra, sample_noise):
    strain, bands = sample_noise(), {"H1": (20.0, 800.0), "L1": (31.3, 1000.0)}
    segment = condition_strain(strain, GPS, spectra, 8, bands)
    assert (segment.band, segment.detector_bands) == ((20, 1000), bands)
    whitened = segment.whiten(DEFAULT_NETWORK).data[0]
    for i, (name, band) in enumerate(bands.items()):
        expected = condition_strain({name: strain[name]}, GPS, spectra, 8, band).whiten([name]).data[0, 0]
        in_band = (segment.grid.frequencies >= band[0]) & (segment.grid.frequencies < band[1])
        torch.testing.assert_close(whitened[i, in_band], expected)
        assert not whitened[i, ~in_band].any()


@pytest.mark.parametrize("shift", [-0.12, 0.07, 0.4])
def test_move_segment_against_new_cut(shift, spectra, rng):
    """A glitch's matched-filter output, which is as sensitive to the origin as a signal's, agrees to 0.02 sigma."""
    noise = sample_gaussian_strain(spectra["H1"], GPS - 16, 32, 2048, rng)
    strain = add_glitch(noise, BLIP | {"snr": 30.0}, GPS, spectra["H1"])
    prepared = prepare_strain({"H1": strain}, GPS, spectra)
    moved = prepared.move_segment(prepared.cut_segment(GPS, 8.0), GPS + shift)
    expected = prepared.cut_segment(GPS + shift, 8.0)
    glitch = add_glitch(replace(noise, values=0 * noise.values), BLIP, GPS, spectra["H1"])
    template = condition_strain({"H1": glitch}, GPS + shift, spectra, 8.0).whiten(["H1"]).data.ravel()
    difference = (moved.whiten(["H1"]).data - expected.whiten(["H1"]).data).ravel()
    assert moved.gps == expected.gps
    assert abs(template.vdot(difference)) / template.norm() < 0.02
