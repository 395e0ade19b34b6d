import numpy as np
import pytest

from chirpsift.simulator import binary
from chirpsift.simulator.priors.joint import NativePrior
from chirpsift.simulator.priors.source import get_named_prior, load_named_priors


@pytest.mark.parametrize("name", load_named_priors())
def test_native_prior_density_against_source_prior(name, rng):
    native = NativePrior(get_named_prior(name))
    source, _, log_density = native.decode(rng.random((200_000, native.size)))
    weight, expected = np.exp(log_density), get_named_prior(name).sample(50_000, rng)
    assert weight.mean() == pytest.approx(1, abs=0.01)
    source, expected = (
        s | binary.compute_derived_parameters(s | {"luminosity_distance": 0 * s["a_1"]}) for s in (source, expected)
    )
    for column in ("chirp_mass", "mass_ratio", "a_1", "a_2", "tilt_1", "tilt_2", "theta_jn", "chi_eff", "chi_p"):
        levels = [
            weight @ (source[column] < q).numpy() / weight.sum() for q in np.quantile(expected[column], [0.1, 0.5, 0.9])
        ]
        np.testing.assert_allclose(levels, [0.1, 0.5, 0.9], atol=0.012)
