"""results.csv, the index of the results in an output directory. It is rebuilt from them, and never read back."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from chirpsift.csv_output import format_csv
from chirpsift.errors import InputError
from chirpsift.output import refuse_overwrite, stage_files

RESULTS_FILE = "results.csv"
_CHECKSUM_FILE = ".results.csv.sha256"  # distinguishes the file that was written from a user's, or an edited one


def build_result_row(name: str, summary: Mapping[str, Any]) -> dict[str, Any]:
    flags = " ".join(flag["code"] for flag in summary["flags"])
    row = {"event": name, "status": "flagged" if flags else "reliable", "note": flags}
    for parameter, interval in summary["parameters"].items():
        row |= {f"{parameter}_{key}": value for key, value in interval.items()}
    for detector, evidence in summary["glitch"].items():
        row[f"{detector}_glitch_probability"] = evidence["probability"]
    return row


def build_error_row(name: str, error: InputError) -> dict[str, Any]:
    return {"event": name, "status": "error", "note": str(error)}


def check_results_table(directory: Path, force: bool) -> None:
    """Raise InputError if writing the table would overwrite a file that `write_results_table` did not produce."""
    path, checksum_path = directory / RESULTS_FILE, directory / _CHECKSUM_FILE
    refuse_overwrite(directory, [RESULTS_FILE], force=True)
    if force or not path.exists():
        return
    if not checksum_path.is_file() or checksum_path.read_bytes() != _compute_checksum(path):
        raise InputError(
            f"{path} was edited, or not written by infer --events. Move it away, or overwrite it with --force."
        )


def write_results_table(directory: Path, errors: Mapping[str, InputError], force: bool) -> None:
    """List every result in a subdirectory of `directory`, and the events in `errors`, sorted by name."""
    rows = {name: build_error_row(name, error) for name, error in errors.items()}
    for path in directory.glob("*/summary.json"):
        name = path.parent.name
        try:
            row = build_result_row(name, json.loads(path.read_text("utf-8")))
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            continue  # another program's summary.json
        if name in errors:
            row["note"] = f"{row['note']} (an earlier result, not replaced: {errors[name]})".strip()
        rows[name] = row
    if not rows and not (directory / RESULTS_FILE).exists():
        return
    check_results_table(directory, force)
    table = pd.DataFrame([rows[name] for name in sorted(rows)], columns=None if rows else ["event", "status", "note"])
    with stage_files(directory, marker=RESULTS_FILE) as staging_directory:
        (staging_directory / RESULTS_FILE).write_text(format_csv(table), "utf-8")
        (staging_directory / _CHECKSUM_FILE).write_bytes(_compute_checksum(staging_directory / RESULTS_FILE))


def _compute_checksum(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()
