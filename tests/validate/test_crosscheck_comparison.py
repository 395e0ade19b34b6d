"""Divergences between sets of samples."""

import pandas as pd
import pytest

from chirpsift.validate.crosscheck.comparison import KernelDensityEstimator, compare_posteriors


def test_compare_posteriors_with_gaussian_samples(rng):
    first, second, shifted = rng.normal([[0], [0], [0.3]], 1, (3, 20000))
    expected = pytest.approx(0.3**2 / 8, rel=0.2)
    assert KernelDensityEstimator("a", first, shifted).compute_js_divergence(first, shifted) == expected
    times = [1126259462 + 5e-6 * values for values in (first, shifted)]
    assert KernelDensityEstimator("geocent_time", *times).compute_js_divergence(*times) == expected
    comparison = compare_posteriors(pd.DataFrame({"a": first}), 2000, pd.DataFrame({"a": second[:2000]}), ["a"])
    assert 1e-4 < comparison["parameters"]["a"]["floor"] < 0.002
    assert abs(comparison["mean_excess"]) < 0.002
    assert comparison["c2st"] == pytest.approx(0.5, abs=0.05)
