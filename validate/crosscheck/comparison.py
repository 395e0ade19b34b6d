"""Divergences between two sets of samples, and their expected values for two sets from one posterior."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.distance import jensenshannon

from chirpsift.infer.diagnostics.ranks import get_period
from chirpsift.types import Array

_BIN_COUNT = 512
_BOOTSTRAP_COUNT = 24
_MAX_CLASSIFIER_SAMPLES = 1000  # of each set

# The limits for agreement
_MAX_MEAN_EXCESS = 0.002  # nats of Jensen-Shannon divergence above the floor
_MAX_LARGEST_EXCESS = 0.006
_MAX_EVIDENCE_DIFFERENCE = 3.0  # combined standard errors


class KernelDensityEstimator:
    """A binned Gaussian KDE with one bandwidth for all of a parameter's sets, reflected or wrapped at the ends."""

    def __init__(self, name: str, first: Array, second: Array):
        pooled, period = np.concatenate([first, second]), get_period(name)
        self.period, self.origin, self.span = period, pooled.min(), period or np.ptp(pooled)
        pooled = self._compute_offsets(pooled)
        spread = min(pooled.std(), np.subtract(*np.quantile(pooled, [0.75, 0.25])) / 1.34 or np.inf)
        self.bandwidth = 1.06 * spread * min(len(first), len(second)) ** -0.2 * _BIN_COUNT / self.span

    def _compute_offsets(self, values: Array) -> Array:
        """Relative to the origin: a loud glitch's GPS times span fewer float64 values than there are bins."""
        return values % self.period if self.period else values - self.origin

    def compute_js_divergence(self, first: Array, second: Array) -> float:
        """The Jensen-Shannon divergence, in nats."""
        offsets = map(self._compute_offsets, (first, second))
        counts = [np.histogram(values, _BIN_COUNT, (0, self.span))[0].astype(float) for values in offsets]
        densities = gaussian_filter1d(counts, self.bandwidth, mode="wrap" if self.period else "reflect")
        return float(jensenshannon(*densities) ** 2)


def compare_posteriors(posterior: pd.DataFrame, ess: int, reference: pd.DataFrame, names: list[str]) -> dict[str, Any]:
    """Compare the parameters `names`. `posterior` has the effective sample size `ess`; `reference` is independent.

    A parameter's `floor` is its mean divergence between two bootstrap samples of those sizes.
    """
    rng, parameters = np.random.default_rng(0), {}
    for name in names:
        first, second = posterior[name].to_numpy(), reference[name].to_numpy()
        estimator = KernelDensityEstimator(name, first, second)
        null_divergences = [
            estimator.compute_js_divergence(rng.choice(first, ess), rng.choice(first, len(second)))
            for _ in range(_BOOTSTRAP_COUNT)
        ]
        parameters[name] = {
            "js_divergence": estimator.compute_js_divergence(first, second),
            "floor": float(np.mean(null_divergences)),
        }
    excess = [entry["js_divergence"] - entry["floor"] for entry in parameters.values()]
    classifier_sample_count = min(ess // 2, len(reference), _MAX_CLASSIFIER_SAMPLES)
    return {
        "parameters": parameters,
        "mean_excess": float(np.mean(excess)),
        "largest_excess": max(excess),
        "c2st": _compute_c2st_accuracy(posterior[names], reference[names], classifier_sample_count),
    }


def is_within_limits(comparison: dict[str, Any], evidence_difference: float) -> bool:
    """`comparison` is from `compare_posteriors`, and `evidence_difference` is in combined standard errors."""
    is_close = comparison["mean_excess"] <= _MAX_MEAN_EXCESS and comparison["largest_excess"] <= _MAX_LARGEST_EXCESS
    return is_close and abs(evidence_difference) <= _MAX_EVIDENCE_DIFFERENCE


def _compute_c2st_accuracy(posterior: pd.DataFrame, reference: pd.DataFrame, count: int) -> float:
    """sbi's classifier two-sample test: 0.5 for equal distributions. Duplicates would leak between its folds."""
    from sbi.utils.metrics import c2st  # slow to import

    subsets = [table.sample(count, random_state=0).drop_duplicates() for table in (posterior, reference)]
    centred = [subset[: min(map(len, subsets))] - posterior.mean() for subset in subsets]
    return float(c2st(*(torch.tensor(subset.to_numpy()).float() for subset in centred)))
