"""Priors converted to bilby's objects, against the simulator's samples."""

import bilby
import pytest
from scipy import stats

from chirpsift.infer.config import AnalysisConfig
from chirpsift.infer.request import AnalysisRequest
from chirpsift.infer.results.bilby_prior_dict import add_derived_parameters
from chirpsift.simulator.priors.prior_text import PriorText
from chirpsift.simulator.priors.source import get_named_prior, load_named_priors
from chirpsift.validate.crosscheck.priors import build_bilby_priors


def build_request(prior):
    return AnalysisRequest(AnalysisConfig(gps=1126259462.0, duration=4, fmax=250), ("L1",), prior, {})


@pytest.mark.parametrize("name", load_named_priors())
def test_build_bilby_priors_with_named_prior(name, rng):
    bilby.core.utils.random.seed(0)
    bilby_samples = add_derived_parameters(build_bilby_priors(build_request(get_named_prior(name)), []).sample(3000))
    for column, expected in get_named_prior(name).sample(3000, rng).items():
        assert column == "time" or stats.ks_2samp(expected, bilby_samples[column]).pvalue > 1e-4


@pytest.mark.parametrize("distance_entry", ["", "luminosity_distance = Constraint(500, 3000)"])
def test_build_bilby_priors_with_constrained_defaults(distance_entry, rng):
    text = f"chirp_mass = Constraint(20, 40)\na_1 = Constraint(0, 0.4)\n{distance_entry}"
    request = build_request(PriorText(text, "test", trusted=False))
    bilby.core.utils.random.seed(0)
    bilby_samples = add_derived_parameters(build_bilby_priors(request, []).sample(3000))
    for column, expected in request.joint_prior.binary.sample(3000, rng).items():
        assert column == "time" or stats.ks_2samp(expected, bilby_samples[column]).pvalue > 1e-4


def test_build_bilby_priors_with_marginalised_distance():
    priors = build_bilby_priors(build_request(get_named_prior("bbh")), [])
    keys = [name for name in priors.non_fixed_keys if name != "luminosity_distance"]
    assert priors.sample_subset_constrained_as_array(keys, size=5).shape == (len(keys), 5)
