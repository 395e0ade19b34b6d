"""Statistical tests of a campaign's ranks."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy import special, stats

from chirpsift.infer.diagnostics.ranks import compute_interval_width, compute_ks_distance
from chirpsift.types import Array

STUDY_PARAMETERS = (
    *("mass_1_source", "mass_2_source", "luminosity_distance", "ra", "dec", "theta_jn", "psi"),
    *("a_1", "a_2", "tilt_1", "tilt_2", "phi_12", "phi_jl"),
)
"""The O1 study's 13 parameters, in bilby's convention."""
RANKED_PARAMETERS = (
    *STUDY_PARAMETERS,
    *("mass_1", "mass_2", "chirp_mass", "mass_ratio", "chi_eff", "geocent_time", "phase"),
)
TARP_PARAMETERS = ("chirp_mass", "mass_ratio", *STUDY_PARAMETERS[2:])
TARP_SAMPLE_COUNT = 24  # stored per posterior

_FAMILY_WISE_ERROR_RATE = 0.01
_INFORMATIVE_WIDTH = 0.75  # upper limit on the median relative width of at least one of the binary's parameters
_BREAKDOWN_BIN_EDGES = {
    "reference_snr": (0, 7, 9, 12, 20, 40, np.inf),
    "reference_chirp_mass": (0, 12, 20, 35, 60, np.inf),
}
_PROBABILITY_BIN_EDGES = (0, 0.01, 0.1, 0.5, 0.9, 0.99, 1)
_SHARED_NOISE_INTERVAL = 0.25  # s: injections this close in a recording count as one cluster
_TARP_BATCH_SIZE = 10000
_TARP_BIN_COUNT = 200


class Block(NamedTuple):
    table: pd.DataFrame
    samples: NDArray[np.float32]  # (injections, TARP_SAMPLE_COUNT, TARP_PARAMETERS)


def run_uniformity_tests(table: pd.DataFrame, prior_widths: Mapping[str, Mapping[str, float]]) -> dict[str, Any]:
    """Test the ranks in a table of true values with `prior`, `error`, `rank_*` and `width_*` columns.

    `prior_widths` has the width of each parameter's 90% interval under each prior.
    """
    names = [name.removeprefix("rank_") for name in table.filter(regex="^rank_")]
    # A parameter that the prior fixes has nothing to test.
    names = [name for name in names if table[name].std() > 1e-6 and table[f"rank_{name}"].count() > 1]
    relative_widths = pd.DataFrame({name: _compute_relative_widths(table, name, prior_widths) for name in names})
    parameters = {name: _run_ks_test(table, name) for name in names}
    for name, passed in zip(names, apply_holm_correction([parameters[name]["p_value"] for name in names]), strict=True):
        median = float(relative_widths[name].median())
        parameters[name] |= {"relative_width": None if np.isnan(median) else median, "passed": passed}
    binary_widths = relative_widths.filter(RANKED_PARAMETERS)
    priors = {
        str(name): {
            "injections": len(rows),
            "informative": bool((binary_widths.loc[rows.index].median() < _INFORMATIVE_WIDTH).any()),
            **_find_worst_parameter(rows, names),
        }
        for name, rows in table.groupby("prior", sort=False)
    }
    study_names = [name for name in STUDY_PARAMETERS if name in names] or names
    study_p_values = [parameters[name]["p_value"] for name in study_names]
    failed_count = int((table["error"] != "").sum())
    return {
        "passed": failed_count == 0 and all(entry["passed"] for entry in parameters.values()),
        "failed": failed_count,
        "p_value_of_p_values": float(stats.kstest(study_p_values, "uniform").pvalue),
        "informative": all(entry["informative"] for entry in priors.values()),
        "parameters": parameters,
        "priors": priors,
    }


def _compute_relative_widths(
    table: pd.DataFrame, name: str, prior_widths: Mapping[str, Mapping[str, float]]
) -> pd.Series:
    """Each posterior's 90% width over its prior's, or over that of the true values if `prior_widths` lacks it."""
    if f"width_{name}" not in table or name.endswith("_glitch"):
        return pd.Series(np.nan, table.index)
    truth_width = compute_interval_width(name, table[name][table[f"rank_{name}"].notna()].to_numpy())
    prior_width = table["prior"].map({prior: widths.get(name, truth_width) for prior, widths in prior_widths.items()})
    return table[f"width_{name}"] / prior_width.where(prior_width > 0)


def apply_holm_correction(p_values: list[float]) -> list[bool]:
    """Whether each null hypothesis is retained by Holm's step-down procedure, under any correlation."""
    order = np.argsort(p_values)
    thresholds = _FAMILY_WISE_ERROR_RATE / np.arange(len(order), 0, -1)
    is_retained = np.logical_or.accumulate(np.array(p_values)[order] > thresholds)
    return is_retained[np.argsort(order)].tolist()


def _run_ks_test(table: pd.DataFrame, name: str) -> dict[str, Any]:
    """The KS test of one parameter's ranks at their effective count, and their normal scores' moments."""
    rows = table.filter(regex=f"^(noise_.*|rank_{name})$")[table[f"rank_{name}"].notna()]
    ranks = rows[f"rank_{name}"].to_numpy()
    distance, normal_scores = compute_ks_distance(ranks), special.ndtri(ranks)
    design_effect = _compute_design_effect(ranks, rows.filter(regex="^noise_").to_numpy())
    independent_count = max(round(len(ranks) / design_effect), 1)
    return {
        "injections": len(ranks),
        "independent": independent_count,
        "ks_distance": distance,
        "p_value": float(stats.kstwo.sf(distance, independent_count)),
        "coverage_90": float(np.mean(np.abs(ranks - 0.5) < 0.45)),
        "bias": float(-normal_scores.mean()),
        "scatter": float(normal_scores.std()),
    }


def _compute_design_effect(ranks: Array, noise_times: Array) -> float:
    """The factor by which shared noise inflates the variance of the ranks' empirical CDF at its quartiles."""
    is_below = ranks[:, None] < [0.25, 0.5, 0.75]
    scores, design_effect = is_below - is_below.mean(0), 1.0
    independent_variance = max((scores**2).sum(), 1e-9)
    for times in noise_times.T:
        cluster_sums = pd.DataFrame(scores).groupby(times // _SHARED_NOISE_INTERVAL).sum()
        design_effect += (cluster_sums**2).to_numpy().sum() / independent_variance - 1
    return max(design_effect, 1.0)


def compute_breakdown(table: pd.DataFrame, names: list[str]) -> list[dict[str, Any]]:
    """The worst parameter in each bin of the reference fit's SNR and chirp mass, which depend only on the data."""
    groups = []
    for column, edges in _BREAKDOWN_BIN_EDGES.items():
        for low, high in itertools.pairwise(edges):
            rows = table[table[column].between(low, high, "left")]
            if worst := _find_worst_parameter(rows, names):
                group = {"by": column, "low": low, "high": None if high == np.inf else high, "injections": len(rows)}
                groups.append(group | worst)
    return groups


def _find_worst_parameter(rows: pd.DataFrame, names: list[str]) -> dict[str, Any]:
    """The parameter with the lowest p-value, Bonferroni-corrected. Empty if no parameter has 10 ranks."""
    tests = {name: _run_ks_test(rows, name) for name in names if rows[f"rank_{name}"].count() >= 10}
    if not tests:
        return {}
    worst = min(tests, key=lambda name: tests[name]["p_value"])
    p_value = min(tests[worst]["p_value"] * len(tests), 1.0)
    return {"worst": worst, "ks_distance": tests[worst]["ks_distance"], "p_value": p_value}


def compute_glitch_reliability(table: pd.DataFrame) -> list[dict[str, float]]:
    """The expected and the true glitch count in each bin of the posterior glitch probability."""
    columns = list(table.filter(regex="_glitch_probability$"))
    probabilities = table[columns].to_numpy().ravel()
    is_present = table[[name.removesuffix("_probability") for name in columns]].to_numpy().ravel()
    groups = []
    for low, high in itertools.pairwise(_PROBABILITY_BIN_EDGES):
        if (is_in_bin := (probabilities >= low) & ((probabilities < high) | (probabilities == 1) * (high == 1))).any():
            counts = {
                "detectors": int(is_in_bin.sum()),
                "expected": float(probabilities[is_in_bin].sum()),
                "present": int(is_present[is_in_bin].sum()),
            }
            groups.append({"low": low, "high": high, **counts})
    return groups


def compute_distinct_seconds(table: pd.DataFrame, durations: Array) -> dict[str, float]:
    """The length in s of the union of the segments in each detector's recording. `durations` is per row."""
    seconds = {}
    for name, times in table.filter(regex="^noise_").items():
        order = np.argsort(times.to_numpy() - durations)
        ends = times.to_numpy()[order]
        new_seconds = np.diff(np.maximum.accumulate(ends), prepend=-np.inf).clip(max=durations[order])
        seconds[name.removeprefix("noise_")] = float(new_seconds.sum())
    return seconds


class _PresampledPosterior:
    """Stored samples behind sbi's posterior interface. Its observation `x` is the injection's row index."""

    def __init__(self, samples: torch.Tensor):
        self.samples = samples

    def sample_batched(self, sample_shape: tuple[int], x: torch.Tensor, **_: Any) -> torch.Tensor:
        return self.samples[x[:, 0].long()].transpose(0, 1)


def compute_tarp_coverage(blocks: Iterable[Block], block_size: int) -> dict[str, Any]:
    """Joint coverage of TARP_PARAMETERS by sbi's TARP test, in batches so that memory is bounded."""
    from sbi.diagnostics import check_tarp, run_tarp  # slow to import

    blocks, coverage_sum, count = iter(blocks), torch.zeros(_TARP_BIN_COUNT + 1), 0
    options: dict[str, Any] = {"show_progress_bar": False, "num_bins": _TARP_BIN_COUNT}
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        while batch := list(itertools.islice(blocks, _TARP_BATCH_SIZE // block_size)):
            samples = torch.from_numpy(np.concatenate([block.samples for block in batch]))
            true_values = np.concatenate([block.table[list(TARP_PARAMETERS)] for block in batch])
            truth = torch.tensor(true_values, dtype=samples.dtype)
            is_finite, is_varying = samples.isfinite().flatten(1).all(1), truth.std(0) > 1e-4
            if is_finite.sum() > 1 and is_varying.any():
                posterior = _PresampledPosterior(samples[is_finite][..., is_varying])
                theta, x = truth[is_finite][:, is_varying], torch.arange(float(is_finite.sum()))[:, None]
                coverage, levels = run_tarp(theta, x, posterior, None, TARP_SAMPLE_COUNT, **options)
                coverage_sum, count = coverage_sum + coverage * len(x), count + len(x)
    if count == 0:
        return {}
    coverage = coverage_sum / count
    area, p_value = check_tarp(coverage, levels, count)
    distance = float((coverage - levels).abs().max())
    return {"ks_distance": distance, "p_value": float(p_value), "area": area, "coverage": coverage.tolist()}
