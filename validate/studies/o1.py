"""The O1 P-P study: its Tables 2 and 3, and its test with glitches."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from chirpsift.csv_output import format_csv
from chirpsift.errors import InputError
from chirpsift.output import lock_output_directory, refuse_foreign_file, stage_files, write_text
from chirpsift.progress import Progress
from chirpsift.simulator.data.psd_estimation import estimate_psd
from chirpsift.simulator.io.open_data import fetch_event, fetch_run_files
from chirpsift.simulator.io.strain_files import read_strain, write_strain
from chirpsift.validate import pp
from chirpsift.validate.o1_events import O1_EVENTS, O1_NETWORK

# By prior and by the event that supplies the noise: the study's p-values of p-values in Gaussian and in real noise
_PUBLISHED_P_VALUES = {
    ("gw150914", "GW150914"): (0.855, 0.242),
    ("gw151226", "GW151226"): (0.019, 0.069),
    ("gw151012", "GW151012"): (0.978, 0.938),
    ("gw150914", "GW151226"): (0.915, 0.310),
}
_PUBLISHED_GLITCH_P_VALUE = 0.001
_SAMPLER_SETTINGS = {"approximant": "IMRPhenomPv2", "ess": 200, "max_time": 30}
_HALF_SPAN = 512  # s on either side of each event
_DROPOUT_TIMES = (1126259499.5, 1126259500.0, 1126259500.5)  # in L1's processed noise
_GLITCH_FILE, _GLITCH_GPS = "strain/L-L1_GWOSC_4KHZ_R1-1187008867-32.hdf5", 1187008881.382  # before GW170817


def run_study(
    output_directory: Path,
    data_directory: Path | None,
    injection_counts: dict[str, int],
    workers: int | None,
    progress: Progress,
) -> pd.DataFrame:
    """Run or resume one campaign per table cell, each in a subdirectory. `injection_counts` is per cell, by mode."""
    with lock_output_directory(output_directory):
        refuse_foreign_file(output_directory / "table.csv", "cell,mode,injections,")
        rows, cells = [], _build_cells(output_directory, data_directory)
        for mode, count in injection_counts.items():
            for seed, (name, (settings, published)) in enumerate(cells.items() if count else ()):
                overrides = {"injections": count, "fast": mode == "fast", "seed": seed}
                campaign = pp.Campaign.parse(settings | _SAMPLER_SETTINGS | overrides, name)
                cell_progress = partial(_report_progress, name, progress)
                summary = pp.run(campaign, output_directory / f"{mode}-{name}", workers, progress=cell_progress)
                assert summary is not None
                row = {"cell": name, "mode": mode, "injections": count, "published": published}
                rows.append(row | _summarise_cell(summary))
                write_text(output_directory / "table.csv", format_csv(pd.DataFrame(rows)))
    return pd.DataFrame(rows)


def _summarise_cell(summary: dict[str, Any]) -> dict[str, Any]:
    return {
        "p_value_of_p_values": summary["p_value_of_p_values"],
        "passed": summary["passed"],
        "worst_ks": max(test["ks_distance"] for test in summary["parameters"].values()),
        "failed": summary["failed"],
        "distinct_seconds": min(summary["distinct_seconds"].values(), default=None),
    }


def _report_progress(name: str, progress: Progress, task: str, fraction: float) -> None:
    progress(f"{name}: {task}", fraction)


def _build_cells(output_directory: Path, data_directory: Path | None) -> dict[str, tuple[dict[str, Any], float]]:
    """Each cell's campaign settings and published p-value, by name."""
    events = {event.name: event.gps for event in O1_EVENTS}
    strain_files = {
        name: _prepare_strain_files(name, gps, output_directory, data_directory) for name, gps in events.items()
    }
    spectra = {name: _prepare_asd_files(name, strain_files[name], output_directory, data_directory) for name in events}
    cells = {}
    for (prior, event), published in _PUBLISHED_P_VALUES.items():
        name = prior if prior == event.lower() else f"{prior}-at-{event.lower()}"
        common = {"prior": prior, "glitch": False}
        recorded = {
            "strain": strain_files[event],
            "exclude": [*events.values(), *(_DROPOUT_TIMES if data_directory else ())],
            "psd_method": "median-mean",
        }
        cells[f"{name}-gaussian"] = common | {"asd": spectra[event], "psd_method": "median-mean"}, published[0]
        cells[f"{name}-real"] = common | recorded, published[1]
    glitch_settings = build_glitch_settings(spectra["GW150914"], data_directory)
    return cells | {"gw150914-with-glitches": (glitch_settings, _PUBLISHED_GLITCH_P_VALUE)}


def build_glitch_settings(asd_files: dict[str, Path], data_directory: Path | None) -> dict[str, Any]:
    """The study's test with glitches. Unlike the study, it has the glitch model and the true PSDs."""
    path = data_directory / _GLITCH_FILE if data_directory else fetch_event("GW170817", detectors=["L1"]).files["L1"][0]
    return {"prior": "gw150914", "asd": asd_files, "transient": ("L1", path, _GLITCH_GPS)}


def _prepare_strain_files(
    event: str, gps: float, output_directory: Path, data_directory: Path | None
) -> dict[str, list[Path]]:
    """The strain files around `event` in `data_directory`, or else strain that is fetched and saved once."""
    if data_directory:
        directory, suffix = data_directory / "noise", f"{int(gps) - 60}-120.hdf5"
        files = {detector: sorted(directory.glob(f"?-{detector}_*-{suffix}")) for detector in O1_NETWORK}
        if not all(files.values()):
            raise InputError(f"{directory} lacks the noise around {event}. Omit --data to fetch it.")
        return files
    paths = {detector: output_directory / "data" / f"{event}-{detector}.hdf5" for detector in O1_NETWORK}
    for detector, path in paths.items():
        if not path.exists():
            span = int(gps) - _HALF_SPAN, int(gps) + _HALF_SPAN
            strain = read_strain(fetch_run_files("O1", detector, *span), detector, span=span)
            with stage_files(path.parent) as staging_directory:
                write_strain(strain, staging_directory / path.name, f"{detector}:STRAIN")
    return {detector: [path] for detector, path in paths.items()}


def _prepare_asd_files(
    event: str, strain: dict[str, list[Path]], output_directory: Path, data_directory: Path | None
) -> dict[str, Path]:
    """The published ASDs, or estimates from the fetched strain."""
    directory = data_directory / "asd" if data_directory else output_directory / "data"
    paths = {detector: directory / f"{event}_{detector}_ASD.txt" for detector in O1_NETWORK}
    for detector, path in paths.items():
        if not data_directory and not path.exists():
            parts = read_strain(strain[detector], detector).split_at_gaps()
            spectrum = estimate_psd(max(parts, key=lambda part: part.duration))
            columns = np.column_stack([spectrum.frequencies, np.sqrt(spectrum.psd)])
            with stage_files(path.parent) as staging_directory:
                np.savetxt(staging_directory / path.name, columns)
    return paths
