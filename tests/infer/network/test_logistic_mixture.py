import math

import numpy as np
import pytest
import torch

from chirpsift.infer.network.mixture import LogisticMixture, TruncatedLogistic


def build_components(locations, periodic):
    values = locations, [0.4, 5.0], [0.0], [2 * math.pi], [periodic]
    return TruncatedLogistic(*(torch.tensor(value)[:, None, None] for value in values))


@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize("locations", [[1.0, 6.2], [-30.0, 3.0]])
def test_logistic_mixture_density_integrates_to_cdf(periodic, locations):
    mixture = LogisticMixture(torch.tensor([0.0, 0.5])[:, None, None], build_components(locations, periodic))
    x = torch.linspace(0, 2 * math.pi, 20001)
    cdf = torch.cumulative_trapezoid(mixture.log_prob(x)[0].exp(), x)
    assert cdf[-1] == pytest.approx(1, abs=1e-3)
    if not periodic:
        torch.testing.assert_close(mixture.cdf(x[1:])[0], cdf, atol=1e-3, rtol=0)
        assert mixture.cdf(torch.tensor([-1.0, 7.0]))[0].tolist() == pytest.approx([0, 1])


@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize("locations", [[1.0, 6.2], [-30.0, 3.0]])
def test_truncated_logistic_quantiles_follow_density(periodic, locations):
    components, x = build_components(locations, periodic), torch.linspace(0, 2 * math.pi, 20001)
    u = (torch.arange(2000) + 0.5) / 2000
    cdfs = torch.cumulative_trapezoid(components.log_prob(x)[:, 0].exp(), x)
    for quantiles, cdf in zip(components.icdf(u)[:, 0], cdfs, strict=True):
        np.testing.assert_allclose(np.interp(quantiles.sort().values, x[1:], cdf), u, atol=2e-3)
