import torch
from compression_events import GPS, scale_to_snr

from chirpsift.infer.compression.profile_likelihood import LN_MASS_RATIOS
from chirpsift.infer.compression.summary import compress_observation
from chirpsift.simulator.data.grid import LONG_COARSE_GRID
from chirpsift.simulator.detectors import DEFAULT_NETWORK, compute_sidereal_time
from chirpsift.simulator.glitches import AntiGlitch
from chirpsift.simulator.injection.event_batch import EventBatch
from chirpsift.simulator.injection.noise import GaussianNoise
from chirpsift.simulator.priors.source import get_named_prior


def test_profile_likelihood_without_noise(bank, rng):
    """Without noise, the refit at the true mass ratio recovers the spin, the chirp mass and the whole SNR."""
    background = GaussianNoise.from_random_psds(
        4, rng, detectors=DEFAULT_NETWORK, grid=LONG_COARSE_GRID
    ).sample_observation(40, rng)
    background.data.zero_()
    source, spin = get_named_prior("gw151226").sample(40, rng), torch.from_numpy(rng.uniform(-0.5, 0.5, 40))
    source |= {"mass_ratio": LN_MASS_RATIOS[5].double().exp().expand(40), "a_1": spin.abs(), "a_2": spin.abs()}
    source |= dict.fromkeys(("tilt_1", "tilt_2"), torch.pi * (spin < 0).double())
    events = EventBatch(scale_to_snr(source, background, 40), AntiGlitch().sample((40, 2), 0, rng))
    summary = compress_observation(
        bank, events.inject(background, compute_sidereal_time(GPS))[0], get_named_prior("gw151226"), False
    )
    gain, shift = summary.ridge[:, :, 5, 2].T
    assert (summary.ridge_spin[:, 0, 5] - spin).abs().median() < 0.01 < (summary.chi_eff - spin).abs().median()
    assert (summary.chirp_mass * shift.exp() / source["chirp_mass"] - 1).abs().median() < 1e-3
    assert (40**2 - summary.network_snr**2 - gain).median() < 0.3 * (40**2 - summary.network_snr**2).median()
