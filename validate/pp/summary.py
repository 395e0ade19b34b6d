"""Merging a campaign's blocks into its summary, table and report."""

import json
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from chirpsift.csv_output import format_csv
from chirpsift.errors import InputError
from chirpsift.output import lock_output_directory, stage_files
from chirpsift.validate.pp import statistics
from chirpsift.validate.pp.record import FORMAT_VERSION, read_record
from chirpsift.validate.pp.storage import BlockStore

SUMMARY_FILES = ["summary.json", "ranks.csv", "pp.png", "report.html"]


def merge(folder: str | PathLike[str], others: Sequence[str | PathLike[str]] = ()) -> dict[str, Any]:
    """Import the blocks of the shard directories `others` into `folder`, write SUMMARY_FILES, return the summary."""
    from chirpsift.validate.pp import report  # matplotlib

    store = BlockStore(Path(folder), read_record(Path(folder)))
    with lock_output_directory(store.directory):
        for other in map(Path, others):
            _import_blocks(BlockStore(other, read_record(other)), store)
        summary, table = _summarise_campaign(store)
        with stage_files(store.directory, marker="summary.json") as staging_directory:
            (staging_directory / "summary.json").write_text(json.dumps(summary, indent=2, allow_nan=False) + "\n")
            (staging_directory / "ranks.csv").write_text(format_csv(table), "utf-8")
            report.write_report(summary, table, staging_directory)
    return summary


def _import_blocks(source: BlockStore, target: BlockStore) -> None:
    if differences := target.record.list_differences(source.record):
        raise InputError(
            f"{source.directory} holds another campaign than {target.directory}: "
            f"they differ in {', '.join(differences)}."
        )
    for index in source.list_indices():
        target.write(index, source.read(index))
    if shard_count := source.get_shard_count():
        target.write_shard_count(shard_count)


def _summarise_campaign(store: BlockStore) -> tuple[dict[str, Any], pd.DataFrame]:
    record, campaign, rows = store.record, store.record.settings, store.read_table()
    table = rows[campaign.is_selected(rows["reference_snr"])] if campaign.min_snr else rows
    errors = table["error"][table["error"] != ""]
    if len(table) < 2:
        raise InputError(
            f"{len(table)} of the {len(rows)} rows of {campaign.table} reached min_snr={campaign.min_snr:g}, "
            "and a P-P test needs at least 2. Lower --min-snr, or give more rows."
        )
    if len(errors) > len(table) - 2:
        raise InputError(f"{len(errors)} of {len(table)} injections failed, the last with {errors.iloc[-1]}")
    test_results = statistics.run_uniformity_tests(table, {name: prior.widths for name, prior in record.priors.items()})
    parameter_names = list(test_results["parameters"])
    for name, entry in test_results["priors"].items():
        entry["trials"] = int(rows["trials"][rows["prior"] == name].sum())
    summary = {
        "format_version": FORMAT_VERSION,
        "injections": len(table),
        "trials": int(rows["trials"].sum()),
        "seconds": float(rows["waited"].sum()),
        **test_results,
        "flags": table["flags"].str.split().explode().value_counts().to_dict(),
        "tarp": statistics.compute_tarp_coverage(store.read_all(), campaign.block_size),
        "breakdown": statistics.compute_breakdown(table, parameter_names),
        "glitch_reliability": statistics.compute_glitch_reliability(table),
        "distinct_seconds": statistics.compute_distinct_seconds(
            table, table["prior"].map({name: prior.duration for name, prior in record.priors.items()}).to_numpy()
        ),
        "format_1_injections": int(table["format_version"].count()) if "format_version" in table else 0,
        "settings": campaign.model_dump(mode="json"),
        "versions": {"chirpsift": record.chirpsift, "model_sha256": record.model_sha256},
    }
    return summary, table.drop(columns=["waited", "format_version"], errors="ignore")
