"""Rank statistics."""

import numpy as np
import pytest
from scipy import stats

from chirpsift.infer.diagnostics.ranks import compute_ks_distance, compute_rank


def test_compute_rank_with_discrete_and_periodic_values(rng):
    probabilities = rng.random(4000)
    flags = rng.random((31, 4000)) < probabilities
    assert compute_ks_distance(compute_rank("H1_glitch", flags[1:], flags[0], rng)) < 0.03
    angles = rng.normal(0, 0.2, (31, 4000))  # at the branch cut, where a linear rank cannot detect a shift
    ranks = [compute_rank("ra", angles[1:] % (2 * np.pi), (angles[0] + shift) % (2 * np.pi), rng) for shift in (0, 0.1)]
    assert compute_ks_distance(ranks[0]) == pytest.approx(stats.kstest(ranks[0], "uniform").statistic)
    assert compute_ks_distance(ranks[0]) < 0.03 < 0.15 < compute_ks_distance(ranks[1])
