import numpy as np
import pytest
import torch
from compression_events import GPS, PRIOR, scale_to_snr

from chirpsift.infer.compression.segment_fit import fit_segments
from chirpsift.infer.compression.summary import compress_observation
from chirpsift.simulator.data.conditioning import condition_strain
from chirpsift.simulator.data.grid import LONG_COARSE_GRID
from chirpsift.simulator.data.spectra import sample_spectra
from chirpsift.simulator.data.strain import Strain
from chirpsift.simulator.detectors import DEFAULT_NETWORK, compute_sidereal_time
from chirpsift.simulator.glitches import AntiGlitch
from chirpsift.simulator.injection.event_batch import EventBatch
from chirpsift.simulator.injection.noise import GaussianNoise
from chirpsift.simulator.injection.timeseries import add_glitch, add_signal, sample_gaussian_strain
from chirpsift.simulator.numerics import compute_inner_product, index_parameters
from chirpsift.simulator.priors.source import get_named_prior


def compute_summary_pair(bank, prior, rng):
    """One event's summary from the coarse-grid simulation of training, and from time series with the same noise."""
    spectra = sample_spectra(rng, DEFAULT_NETWORK)
    noise = {name: sample_gaussian_strain(spectra[name], int(GPS) - 16, 32, 4096, rng) for name in DEFAULT_NETWORK}
    background = condition_strain(noise, GPS, spectra, 12).whiten(DEFAULT_NETWORK).to_coarse_grid(LONG_COARSE_GRID)
    events = EventBatch(scale_to_snr(prior.sample(1, rng), background, 18), AntiGlitch().sample((1, 2), 0.5, rng))
    coarse_summary = compress_observation(bank, events.inject(background, compute_sidereal_time(GPS))[0], prior, True)

    strain, _ = add_signal(noise, events.source, GPS, spectra)
    for i, name in enumerate(DEFAULT_NETWORK):
        values = {key: float(value) for key, value in index_parameters(events.glitch, (0, i)).items()}
        strain[name] = add_glitch(strain[name], values, GPS, spectra[name])
    return coarse_summary, fit_segments(
        bank, [condition_strain(strain, GPS, spectra, 12).whiten(DEFAULT_NETWORK)], prior, True
    )[0].summary


@pytest.mark.parametrize("prior", ["gw151012", "gw151226"])
def test_summary_from_coarse_grid_matches_time_series(prior, bank, rng):
    pairs = [compute_summary_pair(bank, get_named_prior(prior), rng) for _ in range(40)]
    # The fit is discontinuous in the data at ties between templates or between the detectors' SNRs.
    matching_pairs = [
        (a, b) for a, b in pairs if a.chirp_mass == b.chirp_mass and a.glitch_subtracted.equal(b.glitch_subtracted)
    ]
    matching_pairs = [(a, b) for a, b in matching_pairs if a.snr.argmax() == b.snr.argmax()]
    assert len(matching_pairs) >= 34
    for a, b in matching_pairs:
        # All in units of the noise's standard deviation
        assert float(a.network_snr) == pytest.approx(float(b.network_snr), abs=0.2)
        assert (a.coherent - b.coherent).square().mean().sqrt() < 0.1
        assert (a.incoherent - b.incoherent).square().mean().sqrt() < 0.1
        assert (a.cross_snr - b.cross_snr).abs().max() < 0.3
        assert ((a.time - b.time) * 2 * np.pi * a.bandwidth * a.snr).abs().max() < 0.3
        assert ((a.glitch_snr - b.glitch_snr) * a.glitch_subtracted).abs().max() < 0.5
        time_error = (a.glitch_time - b.glitch_time) * 2 * np.pi * a.glitch_bandwidth * a.glitch_snr
        assert (time_error * a.glitch_subtracted).abs().max() < 0.3
        torch.testing.assert_close(a.psd_shape, b.psd_shape)


@pytest.mark.parametrize("prior", ["gw150914", "gw151226"])
def test_coarse_grid_snr_matches_time_series(prior, rng):
    """An error of 0.5% is detectable in a P-P test of the distance."""
    ratios = []
    for _ in range(20):
        spectra, source = sample_spectra(rng, DEFAULT_NETWORK), get_named_prior(prior).sample(1, rng)
        noise_free = {name: Strain(1e-30 * rng.standard_normal(2**15), int(GPS) - 12, 2048) for name in DEFAULT_NETWORK}
        segment = condition_strain(add_signal(noise_free, source, GPS, spectra)[0], GPS, spectra, 12)
        coarse = segment.whiten(DEFAULT_NETWORK).to_coarse_grid(LONG_COARSE_GRID)
        signal = EventBatch(source, {}).compute_signal(coarse, compute_sidereal_time(GPS))
        ratios.append(float(compute_inner_product(coarse.data, signal).real.sum() / signal.norm() ** 2))
    assert np.mean(ratios) == pytest.approx(1, abs=0.002)


def test_summary_is_independent_of_batch(bank, rng):
    background = GaussianNoise.from_random_psds(
        4, rng, detectors=DEFAULT_NETWORK, grid=LONG_COARSE_GRID
    ).sample_observation(8, rng)
    background.data[:2, 0] = background.whitening_filter[:2, 0] = 0
    events = EventBatch(scale_to_snr(PRIOR.sample(8, rng), background, 20), AntiGlitch().sample((8, 2), 0.5, rng))
    observation, _ = events.inject(background)
    batched = compress_observation(bank, observation, PRIOR, True)
    assert all(value.isfinite().all() for value in batched.get_tensors().values())
    for i in range(8):
        single = compress_observation(bank, observation.select_events([i]), PRIOR, True)
        torch.testing.assert_close(single.coherent[0], batched.coherent[i], atol=0.02, rtol=0)
