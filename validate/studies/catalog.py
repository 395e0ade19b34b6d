"""The default analysis of catalogue events, beside their published intervals."""

from contextlib import closing
from pathlib import Path
from typing import Any

import pandas as pd

from chirpsift.csv_output import format_csv
from chirpsift.errors import InputError
from chirpsift.infer.event_table import infer_table
from chirpsift.infer.model import Model
from chirpsift.infer.results.result import Result
from chirpsift.output import refuse_foreign_file, write_text
from chirpsift.progress import Progress

MIN_SNR = 8.0  # published: a fainter event is listed, but is not counted
_PARAMETERS = ("chirp_mass_source", "chi_eff", "luminosity_distance")
_PUBLISHED_COLUMNS = ["network_snr", *(f"{name}_{edge}" for name in _PARAMETERS for edge in ("low", "high"))]


def run_study(
    output_directory: Path, data_directory: Path | None, progress: Progress, model: str = "default", **options: Any
) -> pd.DataFrame:
    """Analyse each row of catalog/events.csv, or reuse its saved result. `options` are those of `Model.infer`."""
    if not data_directory:
        raise InputError("study catalog needs --data, with catalog/events.csv and catalog/published.csv.")
    published, rows = _read_published(data_directory / "catalog" / "published.csv"), []
    refuse_foreign_file(output_directory / "table.csv", "event,published_snr,")
    table_path = data_directory / "catalog" / "events.csv"
    outcomes = infer_table(Model.load(model), table_path, output_directory, progress=progress, seed=0, **options)
    with closing(outcomes):
        for name, outcome in outcomes:
            if name not in published.index:
                raise InputError(f"{table_path} lists {name}, but published.csv does not.")
            expected = published.loc[name]
            rows.append({"event": name, "published_snr": expected["network_snr"], **_compare_result(outcome, expected)})
            write_text(output_directory / "table.csv", format_csv(pd.DataFrame(rows)))
    return pd.DataFrame(rows)


def count_agreements(table: pd.DataFrame) -> tuple[int, int]:
    """Among the events of MIN_SNR or more: those that agree, and all."""
    agrees = table.loc[table["published_snr"] >= MIN_SNR, "agrees"]
    return int(agrees.sum()), len(agrees)


def _read_published(path: Path) -> pd.DataFrame:
    try:
        return pd.read_csv(path, index_col="event")[_PUBLISHED_COLUMNS].astype(float)
    except (OSError, KeyError, ValueError) as error:
        raise InputError(f"{path} must have the columns event, {', '.join(_PUBLISHED_COLUMNS)} ({error}).") from None


def _compare_result(outcome: Result | InputError, expected: pd.Series) -> dict[str, Any]:
    """An event agrees if it is reliable, and each median is inside the published 90% interval."""
    if isinstance(outcome, InputError):
        return {"flags": f"error: {outcome}", "agrees": False}
    summary, medians = outcome.summary, outcome.posterior[list(_PARAMETERS)].median()
    outside = [name for name in _PARAMETERS if not expected[f"{name}_low"] <= medians[name] <= expected[f"{name}_high"]]
    return {
        "detectors": "".join(summary["detectors"]),
        **medians,
        "efficiency": summary["efficiency"],
        "seconds": summary["seconds"],
        "outside": " ".join(outside),
        "flags": " ".join(flag["code"] for flag in summary["flags"]),
        "agrees": summary["reliable"] and not outside,
    }
