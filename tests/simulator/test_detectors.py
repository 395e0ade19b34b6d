"""Networks of any length: geometry against LAL, and every simulation path."""

import pickle

import lal
import numpy as np
import pytest
import torch

from chirpsift.errors import InputError
from chirpsift.simulator.data.conditioning import condition_strain
from chirpsift.simulator.data.spectra import sample_spectra
from chirpsift.simulator.detectors import DetectorNetwork, check_detectors, compute_sidereal_time
from chirpsift.simulator.glitches import AntiGlitch
from chirpsift.simulator.injection.event_batch import EventBatch
from chirpsift.simulator.injection.noise import GaussianNoise, RecordedNoise
from chirpsift.simulator.injection.simulator import Simulator
from chirpsift.simulator.injection.timeseries import add_signal, sample_gaussian_strain
from chirpsift.simulator.numerics import compute_inner_product
from chirpsift.simulator.priors.source import get_named_prior

GPS = 1126259462.0
PRIOR = get_named_prior("gw150914")


@pytest.fixture(params=["V1", "H1 L1 V1", "H1 K1 L1 V1"])
def network(request):
    return DetectorNetwork(request.param.split())


def test_detector_network_geometry_against_lal(network, rng):
    source, sidereal_time = PRIOR.sample(20, rng), compute_sidereal_time(GPS)
    longitude = source["ra"] - sidereal_time
    delays = network.compute_delays(longitude, source["dec"])
    antenna_patterns = network.compute_antenna_patterns(longitude, source["dec"], source["psi"])
    angles = torch.stack([source["ra"], source["dec"], source["psi"]], -1).tolist()
    for column, name in enumerate(network):
        detector = lal.cached_detector_by_prefix[name]
        expected_delays = [lal.TimeDelayFromEarthCenter(detector.location, ra, dec, GPS) for ra, dec, _ in angles]
        expected_patterns = [
            complex(*lal.ComputeDetAMResponse(detector.response, *row, sidereal_time)) for row in angles
        ]
        np.testing.assert_allclose(delays[:, column], expected_delays, atol=1e-10)
        np.testing.assert_allclose(antenna_patterns[:, column], expected_patterns, atol=1e-6)


def test_baseline_frame_with_three_detectors():
    network = DetectorNetwork(["L1", "V1", "H1"])
    frame, baseline = network.baseline_frame, network.locations[0] - network.locations[1]
    np.testing.assert_allclose(frame @ frame.T, np.eye(3), atol=1e-12)
    np.testing.assert_allclose(frame @ baseline, [0, 0, network.baseline_length], atol=1e-12)
    assert network.baseline_length == pytest.approx(0.02645, abs=1e-5)


@pytest.mark.parametrize(("names", "message"), [((), "at least one"), (("H1", "H1"), "duplicates"), (("Q7",), "Q7")])
def test_detector_network_with_invalid_names(names, message):
    with pytest.raises(InputError, match=message):
        DetectorNetwork(names)


def test_detector_network_pickle_round_trip(network):
    restored = pickle.loads(pickle.dumps(network))
    assert (type(restored), restored) == (DetectorNetwork, network)


def test_check_detectors_outside_default_network():
    check_detectors(["L1"])
    with pytest.raises(InputError, match="'G1' is not supported"):
        check_detectors(["H1", "G1"])


def test_noise_sources_with_network(network, rng):
    spectra = sample_spectra(rng, network)
    recordings = {name: [sample_gaussian_strain(spectra[name], GPS, 32, 2048, rng)] for name in network}
    events = EventBatch(PRIOR.sample(2, rng), AntiGlitch().sample((2, len(network)), 0.5, rng))
    for noise in (
        GaussianNoise.from_random_psds(2, rng, detectors=network),
        GaussianNoise.from_spectra({name: [spectra[name]] for name in network}, 2, rng),
        RecordedNoise(recordings),
    ):
        background = noise.sample_observation(2, rng)
        assert torch.view_as_real(background.data).var() == pytest.approx(1, abs=0.2)
        observation, snr = events.inject(background)
        assert observation.detectors == network
        assert observation.data.shape[:2] == snr.shape == (2, len(network))


def test_simulator_against_event_batch_with_network(network, rng):
    simulator, source = Simulator(PRIOR, network, rate=2048), PRIOR.sample(1, rng)
    injection = simulator.inject(source, {}, rng)
    # Adding the signal again, and subtracting the whitened data, leaves the signal alone.
    doubled, _ = add_signal(injection.strain, source, GPS, injection.psd)
    observation, doubled_observation = (
        condition_strain(strain, GPS, injection.psd, PRIOR.duration).whiten(network)
        for strain in (injection.strain, doubled)
    )
    actual = doubled_observation.data - observation.data
    expected = EventBatch(source, {}).compute_signal(observation, compute_sidereal_time(GPS))
    snr = torch.tensor([[injection.truth[f"{name}_snr"] for name in network]])
    np.testing.assert_allclose(expected.norm(dim=-1), snr, rtol=0.01)
    np.testing.assert_allclose(compute_inner_product(actual, expected), snr**2, rtol=0.02)


def test_condition_strain_with_duplicate_strain_in_three_detectors(sample_noise):
    strain = sample_noise()
    with pytest.raises(InputError, match="the same data"):
        condition_strain(strain | {"V1": strain["H1"]}, GPS, {}, 8)
