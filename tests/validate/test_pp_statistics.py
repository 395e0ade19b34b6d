"""The statistical tests of a campaign's ranks."""

import numpy as np
import pandas as pd
import pytest

from chirpsift.infer.diagnostics.ranks import compute_interval_width, compute_rank
from chirpsift.validate.pp import statistics


def simulate_block(rng, shift=0.0, scale=1.0, is_prior=False, count=2000):
    """A block of a conjugate Gaussian model: standard normal priors, and noise of standard deviation 0.3."""
    truth = rng.standard_normal((count, len(statistics.TARP_PARAMETERS)))
    spread = 1.0 if is_prior else (1 + 0.3**-2) ** -0.5
    mean = 0 * truth if is_prior else (truth + 0.3 * rng.standard_normal(truth.shape)) * (spread / 0.3) ** 2
    samples = mean + spread * (shift + scale * rng.standard_normal((100, *truth.shape)))
    table = pd.DataFrame(truth, columns=statistics.TARP_PARAMETERS).assign(prior="given", error="")
    for i, name in enumerate(("chirp_mass", "mass_ratio")):
        table[f"rank_{name}"] = compute_rank(name, samples[..., i], truth[:, i], rng)
        table[f"width_{name}"] = [compute_interval_width(name, column) for column in samples[..., i].T]
    return statistics.Block(table, samples[: statistics.TARP_SAMPLE_COUNT].transpose(1, 0, 2).astype(np.float32))


def build_table(count=100, **columns):
    """Exactly uniform ranks of a_1, whose true values span 0 to 1."""
    quantiles = (np.arange(count) + 0.5) / count
    return pd.DataFrame(
        {"prior": "given", "error": "", "a_1": quantiles, "rank_a_1": quantiles, "width_a_1": 0.9} | columns
    )


@pytest.mark.parametrize(
    ("miscalibration", "passed", "informative"),
    [({}, True, True), ({"shift": 0.3}, False, True), ({"scale": 0.7}, False, True), ({"is_prior": True}, True, False)],
)
def test_run_uniformity_tests_with_miscalibration(miscalibration, passed, informative, rng):
    block = simulate_block(rng, **miscalibration)
    results = statistics.run_uniformity_tests(block.table, {"given": {}})
    assert (results["passed"], results["informative"]) == (passed, informative)
    test_result = results["parameters"]["chirp_mass"]
    assert test_result["bias"] == pytest.approx(miscalibration.get("shift", 0), abs=0.1)
    assert test_result["scatter"] == pytest.approx(1 / miscalibration.get("scale", 1), abs=0.12)
    assert test_result["relative_width"] == pytest.approx(
        0.287 * miscalibration.get("scale", 1) if informative else 1, rel=0.1
    )


def test_run_uniformity_tests_with_shared_noise(rng):
    times = np.arange(100.0).repeat(20)
    table = pd.DataFrame({"a_1": rng.random(2000), "rank_a_1": rng.random(100).repeat(20), "noise_H1": times})
    table = table.assign(prior="given", error="")
    shared, separate = (
        statistics.run_uniformity_tests(rows, {"given": {}})["parameters"]["a_1"]["independent"]
        for rows in (table, table.assign(rank_a_1=rng.random(2000)))
    )
    assert shared == 100
    assert separate > 1500
    assert statistics.compute_distinct_seconds(table, np.full(2000, 8.0)) == {"H1": 107}
    nested = pd.DataFrame({"noise_H1": [100.0, 104.0, 130.0]})
    assert statistics.compute_distinct_seconds(nested, np.array([8.0, 16.0, 8.0])) == {"H1": 24}


def test_run_uniformity_tests_with_failed_injection():
    table = build_table()
    assert statistics.run_uniformity_tests(table, {"given": {}})["passed"]
    table.loc[50, ["error", "rank_a_1"]] = "RuntimeError: x", np.nan
    results = statistics.run_uniformity_tests(table, {"given": {}})
    assert (results["passed"], results["failed"], results["parameters"]["a_1"]["passed"]) == (False, 1, True)


def test_run_uniformity_tests_with_only_glitch_measured():
    quantiles = build_table()["a_1"]
    table = build_table(H1_glitch_snr=quantiles, rank_H1_glitch_snr=quantiles, width_H1_glitch_snr=0.009)
    results = statistics.run_uniformity_tests(table, {"given": {"a_1": 0.9}})
    assert results["parameters"]["H1_glitch_snr"]["relative_width"] == pytest.approx(0.01, rel=0.02)
    assert not results["informative"]


def test_run_uniformity_tests_with_several_priors():
    """Each width is relative to its own prior's, whatever the spread of the selected true values."""
    table = build_table(99, prior=["a", "b", "c"] * 33, width_a_1=0.1)
    results = statistics.run_uniformity_tests(table, {"a": {"a_1": 0.1}, "b": {"a_1": 0.2}, "c": {"a_1": 0.4}})
    assert results["parameters"]["a_1"]["relative_width"] == pytest.approx(0.5)
    assert [entry["informative"] for entry in results["priors"].values()] == [False, True, True]
    assert not results["informative"]


def test_compute_tarp_coverage_with_narrow_posterior(rng):
    calibrated, narrow = (
        statistics.compute_tarp_coverage([simulate_block(rng, scale=scale)], 2000)["p_value"] for scale in (1, 0.7)
    )
    assert narrow < 1e-4 < 0.01 < calibrated


def test_apply_holm_correction_step_down():
    assert statistics.apply_holm_correction([0.5, 0.003, 0.004]) == [True, False, False]
    assert statistics.apply_holm_correction([0.004, 0.004, 0.005]) == [True] * 3
