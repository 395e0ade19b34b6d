"""The headline parameters, and their intervals."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

HEADLINE_PARAMETERS = {
    "chirp_mass": "Chirp mass, detector frame (solar masses)",
    "mass_1_source": "Primary mass, source frame (solar masses)",
    "mass_2_source": "Secondary mass, source frame (solar masses)",
    "mass_ratio": "Mass ratio",
    "chi_eff": "Effective spin",
    "chi_p": "Precession spin",
    "luminosity_distance": "Luminosity distance (Mpc)",
    "theta_jn": "Inclination (rad)",
}
_INTERVAL_KEYS = ("median", "low", "high")


def compute_intervals(posterior: pd.DataFrame, names: Sequence[str]) -> dict[str, dict[str, float]]:
    """The median and the central 90% interval of each column."""
    sorted_columns = np.sort([posterior[name].to_numpy() for name in names])  # sorting is faster than partitioning
    quantiles = np.quantile(sorted_columns, [0.5, 0.05, 0.95], axis=1).T.tolist()
    return {name: dict(zip(_INTERVAL_KEYS, row, strict=True)) for name, row in zip(names, quantiles, strict=True)}


def count_decimals(interval: dict[str, float]) -> int:
    """The decimals that give the interval's width two significant digits, and at most 6."""
    width = interval["high"] - interval["low"]
    return min(max(1 - int(np.floor(np.log10(width))), 0), 6) if width > 0 else 3


def format_interval(interval: dict[str, float]) -> str:
    """Format as `median [low, high]`."""
    return "{} [{}, {}]".format(*(f"{interval[key]:.{count_decimals(interval)}f}" for key in _INTERVAL_KEYS))
