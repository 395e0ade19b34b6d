import bilby
import numpy as np
import pytest
from astropy.cosmology import Planck15
from scipy import stats

from chirpsift.errors import InputError
from chirpsift.simulator import binary
from chirpsift.simulator.priors.source import SourcePrior, get_named_prior, load_named_priors


def test_sample_default_prior_against_bilby(rng):
    actual = get_named_prior("bbh").sample(20000, rng)
    expected = {
        "chirp_mass": bilby.gw.prior.UniformInComponentsChirpMass(8, 100),
        "mass_ratio": bilby.gw.prior.UniformInComponentsMassRatio(0.05, 1),
        "luminosity_distance": bilby.gw.prior.UniformComovingVolume(50, 5000, name="luminosity_distance"),
    }
    standard = bilby.gw.prior.BBHPriorDict()
    expected |= {name: standard[name] for name in actual.keys() - expected.keys() - {"time"}}
    for name, prior in expected.items():
        assert stats.kstest(actual[name], prior.cdf).pvalue > 1e-3, name


def test_sample_with_source_masses_and_log_volume(rng):
    source = get_named_prior("gw150914").sample(20000, rng)
    derived = binary.compute_derived_parameters(source)
    unordered = np.concatenate([derived["mass_1_source"], derived["mass_2_source"]])
    assert stats.kstest(unordered, stats.uniform(10, 70).cdf).pvalue > 1e-3
    log_volume = np.log(Planck15.comoving_volume(derived["redshift"].numpy()).value)
    assert stats.kstest(log_volume, stats.uniform(log_volume.min(), np.ptp(log_volume)).cdf).pvalue > 1e-3


@pytest.mark.parametrize("name", load_named_priors())
def test_support_ranges_against_samples(name, rng):
    prior = get_named_prior(name)
    source = prior.sample(20000, rng)
    mass, q, distance = source["chirp_mass"], source["mass_ratio"], source["luminosity_distance"]
    for value, (low, high) in (
        (mass, prior.support.compute_chirp_mass_range(q)),
        (distance, prior.support.compute_distance_range(mass, q)),
    ):
        position = (value - low) / (high - low)
        assert -1e-6 < position.min() < 0.03
        assert 0.97 < position.max() < 1 + 1e-6


@pytest.mark.parametrize(
    "bounds",
    [{"distance": (5, 1)}, {"mass_1": (10, 20), "chirp_mass": (50, 60)}, {"mass_ratio": (1, 8)}, {"spin": 1}],
)
def test_source_prior_with_invalid_bounds(bounds):
    with pytest.raises(InputError):
        SourcePrior.parse({"distance": (100, 200)} | bounds, "prior")
