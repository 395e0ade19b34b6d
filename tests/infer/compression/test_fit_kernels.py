from dataclasses import replace

import numpy as np
import pytest
import torch
from compression_events import GPS, PRIOR, scale_to_snr

from chirpsift.infer.compression.bank import TemplateBank
from chirpsift.infer.compression.glitch_fit import GLITCH_MODEL, GlitchFit, GlitchFitter
from chirpsift.infer.compression.summary import compress_observation
from chirpsift.infer.compression.transients import fit_transients
from chirpsift.simulator.data.grid import LONG_COARSE_GRID, get_segment_grid
from chirpsift.simulator.detectors import compute_sidereal_time
from chirpsift.simulator.injection.event_batch import EventBatch, share_waveforms
from chirpsift.simulator.injection.noise import GaussianNoise
from chirpsift.simulator.numerics import to_parameter_batch


def sample_background(count, rng, detectors=("H1", "L1")):
    return GaussianNoise.from_random_psds(2, rng, detectors=detectors, grid=LONG_COARSE_GRID).sample_observation(
        count, rng
    )


@pytest.mark.parametrize("expected", [GlitchFit(900, 90, 4, 2, -4.3), GlitchFit(30, 15, 12, -1, 0.1)])
def test_fit_transients_recovers_simulator_glitch(expected):
    grid = get_segment_grid(7.0, (18.0, 1500.0))
    whitening_filter = 1 / (1 + (40 / grid.frequencies) ** 3)
    data = GLITCH_MODEL.compute_whitened(to_parameter_batch(expected._asdict()), grid.frequencies, whitening_filter)
    [fit] = fit_transients(GlitchFitter(grid, whitening_filter.numpy()), data[0].numpy(), (-4.7, 1.7), 7)
    assert fit == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("detectors", [("V1",), ("L1", "K1", "H1", "V1")])
def test_summary_with_other_detectors_and_domain(detectors, bank, rng):
    domain = replace(bank.domain, search_window=(-0.2, 0.2), glitch_window=(-0.6, 0.25))
    background, source = sample_background(6, rng, detectors), PRIOR.sample(6, rng)
    source = scale_to_snr(source | {"time": torch.full_like(source["time"], 0.16)}, background, 40)
    events = EventBatch(source, GLITCH_MODEL.sample((6, len(detectors)), 0, rng))
    observation, snr = events.inject(background, compute_sidereal_time(GPS))
    summary = compress_observation(TemplateBank(bank.state_dict(), domain=domain), observation, PRIOR, False)
    assert summary.cross_snr.shape == summary.third_snr.shape == (6, 35, 2)
    assert (summary.snr - snr).abs().median() < 1.5
    assert (summary.time - 0.16)[snr > 8].abs().max() < 0.035


def test_compress_observation_with_nan(bank, rng):
    observation = sample_background(1, rng)
    observation.data[0, 0, 100] = torch.nan
    with pytest.raises(ValueError, match="not finite"), np.errstate(invalid="ignore"):
        compress_observation(bank, observation, PRIOR, True)


def test_template_bank_with_invalid_neighbour(bank):
    with pytest.raises(ValueError, match="inconsistent"):
        TemplateBank(bank.state_dict() | {"neighbours": bank.neighbours + 1})


def test_signals_with_shared_waveforms(rng):
    background, source = sample_background(7, rng), share_waveforms(PRIOR.sample(7, rng), 3)
    assert (len(source["chirp_mass"].unique()), len(source["ra"].unique())) == (3, 7)
    expected = EventBatch(source, {}).compute_signal(background)
    torch.testing.assert_close(EventBatch(source, {}, waveform_uses=3).compute_signal(background), expected)
