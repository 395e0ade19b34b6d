import math

import pytest
import torch
from compression_events import PRIOR, scale_to_snr

from chirpsift.infer.compression.roles import assign_roles
from chirpsift.infer.compression.summary import compress_observation
from chirpsift.infer.network.checkpoint import MODEL_DOMAIN
from chirpsift.infer.network.coherence import Coherence
from chirpsift.infer.network.coordinates import encode_source
from chirpsift.infer.network.event_fields import TensorEvent
from chirpsift.infer.network.flow import prepare_events
from chirpsift.simulator.glitches import AntiGlitch
from chirpsift.simulator.injection.event_batch import EventBatch
from chirpsift.simulator.injection.noise import GaussianNoise
from chirpsift.simulator.waveforms import WaveformGenerator


def summarise_events(model, source, detectors, snr, rng, approximant="IMRPhenomPv2"):
    bank, count = model.checkpoint.bank, len(source["time"])
    noise = GaussianNoise.from_random_psds(1, rng, detectors=assign_roles(detectors), grid=bank.domain.grid)
    background, glitch = noise.sample_observation(count, rng), AntiGlitch().sample((count, len(detectors)), 0, rng)
    source = scale_to_snr(source, background, snr)
    events = EventBatch(source, glitch, waveform=WaveformGenerator(approximant=approximant))
    return compress_observation(bank, events.inject(background)[0], PRIOR, False)


@pytest.mark.parametrize(
    ("detectors", "max_error"), [(("H1", "L1", "V1"), 0.06), (("L1", "V1"), 0.3), (("H1", "V1"), 0.3)]
)
def test_scan_ring_anchors_at_true_azimuth(detectors, max_error, model, rng):
    source = PRIOR.sample(40, rng)
    summary = summarise_events(model, source, detectors, 25, rng)
    truth = {name: value.float() for name, value in encode_source(source, summary.role_order.double(), 0).items()}
    coherence = Coherence(TensorEvent(prepare_events(summary, MODEL_DOMAIN)[0]))
    snrs = coherence.interpolate_pair_snrs(truth["delay"] * coherence.geometry.baseline_length)
    (centre, _), split, _ = coherence.scan_ring(truth["delay"], snrs, truth["cos_theta_jn"])
    errors = torch.cat([centre - split, centre + split]) - truth["azimuth"]
    assert ((errors + math.pi) % math.tau - math.pi).abs().amin(0).median() < max_error  # 0.8 by chance


def test_mode_snr_with_and_without_higher_modes(model, rng):
    source = PRIOR.sample(12, rng)
    values = {"chirp_mass": 20, "mass_ratio": 0.25, "theta_jn": 1.2, "a_1": 0.01, "a_2": 0.01}
    source |= {name: torch.full_like(source["time"], value) for name, value in values.items()}
    dominant, full = (
        summarise_events(model, source, ("H1", "L1"), 30, rng, name).mode_snr[:, 0].norm(dim=-1).median()
        for name in ("IMRPhenomPv2", "IMRPhenomXPHM")
    )
    assert dominant < 2 < 4 < full
