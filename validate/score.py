"""Importance-sampling efficiency over a set of simulated events."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd

from chirpsift.infer.efficiency import ScoringConfig, score_event
from chirpsift.infer.model import Model
from chirpsift.parallel import map_in_processes

_BIN_EDGES = {"snr": (0, 8, 12, 20, 30, 50, 100, np.inf), "chirp_mass": (0, 12, 20, 35, 60, np.inf)}


def score_models(
    models: Sequence[Model], scoring: ScoringConfig, event_count: int, workers: int
) -> Iterator[dict[str, float]]:
    """The row of `score_event` for each event, in order of completion."""
    return map_in_processes(partial(score_event, models, scoring), range(event_count), workers)


def compute_medians(rows: pd.DataFrame) -> pd.DataFrame:
    """The median scores over all events, and in bins of SNR and of chirp mass."""
    groups = {"All": rows}
    for name, edges in _BIN_EDGES.items():
        for low, high in itertools.pairwise(edges):
            groups[f"{name} {low:g}-{high:g}"] = rows[(rows[name] >= low) & (rows[name] < high)]
    columns = rows.columns.drop(["event", *_BIN_EDGES])
    table = {label: {"events": len(group), **group[columns].median()} for label, group in groups.items() if len(group)}
    return pd.DataFrame.from_dict(table, orient="index")
