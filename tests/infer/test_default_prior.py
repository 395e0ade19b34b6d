"""The prior bounds that are chosen from the data."""

from dataclasses import replace

import pandas as pd
import pytest
from events import simulate_event

from chirpsift.infer.compression.merger_search import SEARCH_DURATION, find_merger
from chirpsift.infer.default_prior import CHIRP_MASS_LIMITS, MAX_DISTANCE, DefaultPrior
from chirpsift.simulator.data.conditioning import condition_strain
from chirpsift.simulator.priors.source import get_named_prior


def search_event(injection, offset=0.0):
    return find_merger(condition_strain(injection.strain, injection.gps + offset, injection.psd, SEARCH_DURATION))


def test_default_prior_in_noise_keeps_trigger():
    injection = simulate_event(0.01)
    prior = DefaultPrior.from_merger(search_event(injection), injection.gps, "IMRPhenomPv2")
    assert (prior.gps, prior.chirp_mass) == (injection.gps, get_named_prior("bbh").chirp_mass)


def test_widen_stops_at_limits(rng):
    prior = DefaultPrior(1e9, CHIRP_MASS_LIMITS, (100.0, MAX_DISTANCE), 0.05)
    posterior = pd.DataFrame(
        {
            "chirp_mass": rng.uniform(450, 500, 1000),
            "mass_ratio": rng.uniform(0.05, 1, 1000),
            "luminosity_distance": rng.uniform(40000, MAX_DISTANCE, 1000),
            "geocent_time": 1e9 + rng.normal(0, 0.01, 1000),
        }
    ).assign(network_optimal_snr=10.0, mass_1=500.0, mass_2=400.0)
    assert prior.widen_bounds(posterior) == prior
    assert replace(prior, gps=1e9 - 0.1).widen_bounds(posterior).gps == pytest.approx(1e9, abs=0.002)


def test_default_prior_within_surrogate_mass_ratios():
    injection = simulate_event(20)
    prior = DefaultPrior.from_merger(search_event(injection), injection.gps, "NRSur7dq4")
    assert prior.source_prior.mass_ratio == (1 / 6, 1)
