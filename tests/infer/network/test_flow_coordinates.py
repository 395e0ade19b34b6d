import math

import numpy as np
import pytest
import torch
from scipy import stats

from chirpsift.infer.compression.roles import ROLE_ORDERS
from chirpsift.infer.network import coordinates
from chirpsift.simulator.detectors import DEFAULT_NETWORK
from chirpsift.simulator.glitches import AntiGlitch
from chirpsift.simulator.priors.source import get_named_prior


@pytest.mark.parametrize(("role_order", "higher_modes"), [(0, 0), (1, 1), (2, 1)])
def test_coordinates_are_invertible_and_uniform(role_order, higher_modes, rng):
    network, index = ROLE_ORDERS[role_order], torch.tensor(role_order).double()
    source = get_named_prior("bbh").sample(20000, rng)
    x = coordinates.encode_source(source, index, higher_modes, 1.0)
    decoded = coordinates.decode_source(x, source["psi"] > math.pi / 2, index, higher_modes, 1.0)
    for name, value in decoded.items():
        np.testing.assert_allclose(value, source[name], rtol=1e-6, atol=2e-5, err_msg=name)
    uniform_ranges = {"delay": (-1, 2), "azimuth": (0, 2 * math.pi), "polarisation": (0, 2 * math.pi)}
    for name in (*uniform_ranges, "spin_1z", "spin_2z", "spin_1", "spin_2"):
        assert stats.kstest(x[name], "uniform", uniform_ranges.get(name, (0, 1))).pvalue > 1e-3, name
    arrival = network.compute_delays(source["ra"] - 1.0, source["dec"])
    np.testing.assert_allclose(arrival[:, 1] - arrival[:, 0], x["delay"] * network.baseline_length, atol=1e-12)

    glitch = AntiGlitch().sample((100, 2), 0.5, rng)
    encoded = coordinates.encode_glitches(glitch, DEFAULT_NETWORK)
    torch.testing.assert_close(coordinates.decode_glitches(encoded, DEFAULT_NETWORK), glitch)
