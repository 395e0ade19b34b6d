import numpy as np
import torch

from chirpsift.simulator.detectors import DEFAULT_NETWORK
from chirpsift.simulator.glitches import AntiGlitch
from chirpsift.simulator.injection.event_batch import EventBatch
from chirpsift.simulator.injection.noise import GaussianNoise
from chirpsift.simulator.numerics import compute_power
from chirpsift.simulator.priors.source import get_named_prior


def test_inject_snr_against_norm(rng):
    background = GaussianNoise.from_random_psds(4, rng, detectors=DEFAULT_NETWORK).sample_observation(20, rng)
    events = EventBatch(get_named_prior("gw150914").sample(20, rng), AntiGlitch().sample((20, 2), 0.5, rng))
    observation, snr = events.inject(background)
    signal = events.compute_signal(background)
    torch.testing.assert_close(compute_power(signal).sum(-1).sqrt(), snr)
    glitch = compute_power(observation.data - background.data - signal).sum(-1).sqrt()
    np.testing.assert_allclose(glitch, events.glitch["snr"], rtol=1e-4, atol=1e-3)
