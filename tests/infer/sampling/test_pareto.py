import numpy as np
import pytest
from sampling_problems import build_draws
from scipy import stats

from chirpsift.infer.sampling.pareto import estimate_pareto_k, has_heavy_tail


@pytest.mark.parametrize("shape", [-0.3, 0.2, 0.9])
def test_estimate_pareto_k_against_scipy(shape, rng):
    weight = stats.genpareto.rvs(shape, size=100_000, random_state=rng)
    largest = np.sort(weight)[-950:]
    expected = stats.genpareto.fit(largest[1:] - largest[0], floc=0)[0]
    assert estimate_pareto_k(weight) == pytest.approx(expected, abs=0.03)
    assert estimate_pareto_k(weight) == pytest.approx(shape, abs=0.2)


def test_estimate_pareto_k_with_equal_weights():
    assert estimate_pareto_k(np.ones(1000)) is None


def test_has_heavy_tail_with_bounded_weights(rng):
    weight = 1 + rng.random(4000) ** 300
    assert estimate_pareto_k(weight) > 0.7
    assert not has_heavy_tail(build_draws(weight, rng))
