"""Whether a bound of the prior truncates the posterior."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from chirpsift.infer.compression.merger_search import Merger
from chirpsift.infer.diagnostics.flags import Flag
from chirpsift.simulator.binary import convert_parameters
from chirpsift.simulator.priors.source import Bounds

_TEMPLATE_TIME_ERROR = 0.03  # s: the light travel time from the geocentre, and a template's own error
_SIGNIFICANT_GAIN = 12.0  # in squared SNR: more than a larger bank gains in noise
_BANK_MISMATCH = 0.1  # the fraction of squared SNR by which two banks' fits to one signal may differ


class EdgeTest(NamedTuple):
    """A bound truncates the posterior if more than `fraction` lies within `width` standard deviations of it."""

    width: float
    fraction: float


FLAG_TEST = EdgeTest(0.3, 0.03)  # for a Gaussian, a bound that removes 4% or more
WIDENING_TEST = EdgeTest(0.5, 0.005)  # for a Gaussian, a bound that removes 0.1% or more


def find_truncating_bounds(
    posterior: pd.DataFrame, bounds: Bounds, test: EdgeTest = FLAG_TEST
) -> Iterator[tuple[str, int]]:
    """Yield each such bound's parameter, and its index: 0 for the lower bound and 1 for the upper."""
    for name, edges in bounds.items():
        is_scale = "mass" in name or name in ("luminosity_distance", "redshift")
        values = np.log(get_column(posterior, name)) if is_scale else get_column(posterior, name)
        margin = test.width * values.std()
        for index, edge in enumerate(edges):
            if edge is None:
                continue
            distance = abs(values - (math.log(edge) if is_scale else edge))
            if np.mean(distance < margin) > test.fraction:
                yield name, index


def get_column(posterior: pd.DataFrame, name: str) -> NDArray[np.float64]:
    if name in posterior:
        return posterior[name].to_numpy()
    return convert_parameters({key: torch.tensor(column.to_numpy()) for key, column in posterior.items()})[name].numpy()


def check_prior_edges(posterior: pd.DataFrame, bounds: Bounds) -> list[Flag]:
    edges = [_format_value(name, bounds[name][index]) for name, index in find_truncating_bounds(posterior, bounds)]
    message = f"The prior truncates the posterior at {' and '.join(edges)}. Widen it there, unless that is intended."
    return [Flag("prior_edge", message)] if edges else []


def check_merger_in_prior(
    merger: Merger, reference_snr: float, chirp_mass: tuple[float, float], geocent_time: tuple[float, float]
) -> list[Flag]:
    """Flag a merger outside the prior's ranges. The posterior may then lie on a secondary mode, far from any bound."""
    gain = (1 - _BANK_MISMATCH) * merger.snr**2 - reference_snr**2
    outside = []
    if not chirp_mass[0] <= merger.chirp_mass <= chirp_mass[1]:
        outside.append(_format_value("chirp_mass", merger.chirp_mass))
    if not geocent_time[0] - _TEMPLATE_TIME_ERROR <= merger.gps <= geocent_time[1] + _TEMPLATE_TIME_ERROR:
        outside.append(_format_value("geocent_time", merger.gps))
    if not (merger.detected and outside and gain > _SIGNIFICANT_GAIN):
        return []
    message = (
        f"A template with {' and '.join(outside)}, outside the prior, has SNR={merger.snr:.1f}; the best inside has "
        f"SNR={reference_snr:.1f}. Exact mode without --prior chooses bounds that contain it."
    )
    return [Flag("prior_edge", message)]


def _format_value(name: str, value: float | None) -> str:
    return f"{name} = {value:{'.3f' if name == 'geocent_time' else '.5g'}}"
