import numpy as np
import pytest
import torch
from compression_events import GPS, PRIOR, scale_to_snr
from events import build_blip_parameters, fit_segment_reference, simulate_event

from chirpsift.infer.compression.glitch_fit import GlitchFitter
from chirpsift.infer.compression.reference import fit_reference
from chirpsift.infer.compression.template_search import get_template_search
from chirpsift.simulator.data.conditioning import condition_strain
from chirpsift.simulator.data.grid import LONG_COARSE_GRID
from chirpsift.simulator.detectors import DEFAULT_NETWORK, compute_sidereal_time
from chirpsift.simulator.glitches import AntiGlitch
from chirpsift.simulator.injection.event_batch import EventBatch
from chirpsift.simulator.injection.noise import GaussianNoise
from chirpsift.simulator.numerics import compute_inner_product


def test_fit_reference_with_glitches_near_merger(bank, rng):
    background = GaussianNoise.from_random_psds(
        8, rng, detectors=DEFAULT_NETWORK, grid=LONG_COARSE_GRID
    ).sample_observation(150, rng)
    source = scale_to_snr(PRIOR.sample(150, rng), background, 15)
    glitch = AntiGlitch().sample((150, 2), 0.5, rng)
    glitch["time"] = source["time"][:, None] + torch.from_numpy(rng.uniform(-0.15, 0.1, (150, 2)))
    events = EventBatch(source, glitch)
    observation, _ = events.inject(background, compute_sidereal_time(GPS))
    search, fits = get_template_search(bank, PRIOR.chirp_mass_range), []
    for data, filters in zip(observation.data.numpy(), observation.whitening_filter.numpy(), strict=True):
        fitters = [GlitchFitter(observation.grid, row) for row in filters]
        fits += fit_reference(search, data, fitters, DEFAULT_NETWORK, True).detectors
    signal = events.compute_signal(background, compute_sidereal_time(GPS))
    templates = torch.from_numpy(np.array([fit.template for fit in fits])).view_as(signal)
    assert (compute_inner_product(signal, templates).abs().norm(dim=-1) / 15 > 0.8).float().mean() > 0.9
    expected_snr, is_subtracted = glitch["snr"].numpy().ravel(), np.array([fit.is_subtracted for fit in fits])
    assert is_subtracted[expected_snr > 10].mean() > 0.95
    assert np.median(np.abs([fit.glitch.snr for fit in fits] - expected_snr)[expected_snr > 10]) < 1
    assert is_subtracted[expected_snr == 0].mean() < 0.1


@pytest.mark.parametrize(
    "glitch", [build_blip_parameters(356, 0.104, 10.7, 19), build_blip_parameters(40, 0.05, 14, 19)]
)
def test_reference_fit_with_glitch_at_band_edge(glitch, model):
    injection = simulate_event(11, {"H1": glitch}, chirp_mass=15.0)
    fit = fit_segment_reference(model, condition_strain(injection.strain, injection.gps, injection.psd, 12), "bbh")
    assert float(fit.summary.chirp_mass) == pytest.approx(15, abs=1)
    assert float(fit.summary.glitch_snr[0, 0]) == pytest.approx(glitch["snr"], abs=4)
    assert fit.out_of_window_glitches == []
