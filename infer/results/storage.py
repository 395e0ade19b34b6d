"""Reading and writing a result's files, other than its report."""

import json
import math
from importlib.metadata import version
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
import torch

from chirpsift.errors import InputError
from chirpsift.hdf5_output import create_hdf5
from chirpsift.infer.results.bilby_priors import BilbyPriors
from chirpsift.infer.results.result_data import ResultData
from chirpsift.infer.results.summary import FORMAT_VERSION, migrate_summary
from chirpsift.simulator.data.conditioning import Segment
from chirpsift.simulator.data.strain import Strain
from chirpsift.simulator.numerics import compute_power
from chirpsift.simulator.waveforms import REFERENCE_FREQUENCY

SAMPLED_PARAMETERS = (
    *("chirp_mass", "mass_ratio", "a_1", "a_2", "tilt_1", "tilt_2", "phi_12", "phi_jl", "theta_jn"),
    *("psi", "phase", "ra", "dec", "luminosity_distance", "geocent_time"),
)
_SKY_MAP_COLUMNS = {"ra": "ra", "dec": "dec", "luminosity_distance": "dist", "geocent_time": "time"}


def write_result(result: ResultData, directory: Path) -> None:
    (directory / "summary.json").write_text(json.dumps(result.summary, indent=2, allow_nan=False) + "\n")
    _write_hdf5(directory / "result.hdf5", _build_bilby_entries(result))
    sky_samples = result.posterior[list(_SKY_MAP_COLUMNS)].rename(columns=_SKY_MAP_COLUMNS)
    _write_hdf5(directory / "skymap_samples.hdf5", {"posterior_samples": sky_samples.to_records(index=False)})
    segment = result.segment
    data = {
        "frequencies": segment.grid.frequencies.numpy(),
        "strain": {name: values.numpy() for name, values in segment.strain.items()},
        "psd": {name: values.numpy() for name, values in segment.psd.items()},
        "bands": segment.detector_bands,
        "raw": {
            name: {"values": series.values, "start": series.start, "rate": series.rate}
            for name, series in result.strain.items()
        },
        "weighted": None if result.weighted is None else result.weighted.to_records(index=False),
        "prior_file": result.prior_text,
        "calibration": result.envelopes,
    }
    attributes = {"format_version": FORMAT_VERSION, "gps": segment.gps, "duration": segment.duration}
    _write_hdf5(directory / "data.hdf5", data, **attributes, band=segment.band)


def _write_hdf5(path: Path, tree: dict[str, Any], **attributes: Any) -> None:
    """Write each nested dictionary as a group, and omit the values that are None."""

    def write_group(group: h5py.Group, entries: dict[str, Any]) -> None:
        for name, value in entries.items():
            if isinstance(value, dict):
                write_group(group.create_group(name), value)
            elif value is not None:
                group[name] = value

    with create_hdf5(path) as file:
        file.attrs.update(attributes)
        write_group(file, tree)


def _build_bilby_entries(result: ResultData) -> dict[str, Any]:
    """The entries of an HDF5 file that `bilby.read_in_result` opens."""
    # bilby's own writer, with the imports that it triggers, takes 1.0 s of CPU time. That is 21% of the 4.8 s of a
    # fast analysis without a report in a new process.
    summary, settings, segment = result.summary, result.summary["settings"], result.segment
    log_noise_evidence = -float(compute_power(segment.whiten(segment.detectors).data).sum()) / 2
    is_exact = summary["mode"] == "exact"
    log_bayes_factor = summary["log_bayes_factor"] if is_exact else math.nan
    waveform_arguments = {
        "waveform_approximant": settings["approximant"],
        "reference_frequency": settings.get("reference_frequency", REFERENCE_FREQUENCY),
        "minimum_frequency": segment.band[0],
        "maximum_frequency": segment.band[1],
    }
    for name, value in settings["waveform_options"].items():
        waveform_arguments["mode_array" if name == "ModeArray" else name] = value
    priors = json.loads(result.bilby_priors or BilbyPriors.from_request(result.build_request()).to_json())
    classes = {name: entry["__name__"] for name, entry in priors.items() if isinstance(entry, dict)}
    keys = {
        "fixed_parameter_keys": [name for name in classes if classes[name] == "DeltaFunction"],
        "constraint_parameter_keys": [name for name in classes if classes[name] == "Constraint"],
    }
    sampled = [name for name in classes or SAMPLED_PARAMETERS if not any(name in names for names in keys.values())]
    sampled = [name for name in sampled if name in result.posterior]
    keys |= dict.fromkeys(("search_parameter_keys", "parameter_labels", "parameter_labels_with_unit"), sampled)
    frequencies = segment.grid.frequencies.numpy()
    return {
        "__module__": "bilby.core.result",
        "__name__": "Result",
        "version": f"bilby={version('bilby')}",
        "label": "chirpsift",
        "outdir": ".",
        "sampler": f"chirpsift-{summary['mode']}",
        **{key: np.array([name.encode() for name in names]) for key, names in keys.items()},
        "priors": json.dumps(priors),
        "posterior": {name: column.to_numpy() for name, column in result.posterior.items()},
        "log_bayes_factor": log_bayes_factor,
        "log_noise_evidence": log_noise_evidence,
        "log_evidence": log_bayes_factor + log_noise_evidence,
        "log_evidence_err": summary["log_bayes_factor_err"] if is_exact else math.nan,
        "sampling_time": summary["seconds"],
        "use_ratio": True,
        "meta_data": {
            "likelihood": {
                "waveform_arguments": waveform_arguments,
                "duration": segment.duration,
                "interferometers": {name: {"name": name} for name in segment.detectors},
                # PESummary's names. Without them it assumes 20 to 1024 Hz.
                **dict(zip(("f_start", "f_low", "f_final"), (segment.band[0], *segment.band), strict=True)),
                "delta_f": 1 / segment.duration,
            },
            "psd": {name: np.column_stack([frequencies, psd]) for name, psd in segment.psd.items()},
            "chirpsift": json.dumps(summary),
        },
    }


def read_result(directory: Path) -> ResultData:
    """Read a result of any released format. Raises InputError if a file is missing or damaged."""
    try:
        summary = _read_summary(directory)
        with h5py.File(directory / "result.hdf5") as file:
            posterior, bilby_priors = read_posterior(file), file["priors"].asstr()[()]
        with h5py.File(directory / "data.hdf5") as file:
            return ResultData(
                posterior=posterior,
                summary=summary,
                segment=_read_segment(file, summary),
                weighted=pd.DataFrame(file["weighted"][()]) if "weighted" in file else None,
                prior_text=file["prior_file"].asstr()[()] if "prior_file" in file else None,
                envelopes={name: text.asstr()[()] for name, text in file.get("calibration", {}).items()},
                strain={name: _read_strain(group, name) for name, group in file.get("raw", {}).items()},
                bilby_priors=bilby_priors,
            )
    except (OSError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise InputError(
            f"{directory} does not contain a complete result ({error}). Give an output directory of infer."
        ) from None


def read_posterior(file: h5py.File) -> pd.DataFrame:
    """The numerical columns of an open bilby result."""
    return pd.DataFrame(
        {
            name: column[()]
            for name, column in file["posterior"].items()
            if getattr(column, "dtype", np.dtype("O")).kind in "fiu"
        }
    )


def _read_summary(directory: Path) -> dict[str, Any]:
    summary = json.loads((directory / "summary.json").read_text("utf-8"))
    if summary["format_version"] > FORMAT_VERSION:
        raise InputError(f"{directory} has the newer format {summary['format_version']}. Upgrade chirpsift.")
    return migrate_summary(summary)


def _read_segment(file: h5py.File, summary: dict[str, Any]) -> Segment:
    fmin, fmax = file.attrs["band"].tolist()
    return Segment(
        float(file.attrs["gps"]),
        float(file.attrs["duration"]),
        (fmin, fmax),
        {name: torch.from_numpy(dataset[()]) for name, dataset in file["strain"].items()},
        {name: torch.from_numpy(dataset[()]) for name, dataset in file["psd"].items()},
        {name: [(low, high) for low, high in bands] for name, bands in summary["excluded_bands"].items()},
        [flag["message"] for flag in summary["flags"] if flag["code"] == "data_quality"],
        tuple(summary["noise_free_detectors"]),
        {name: (float(band[0]), float(band[1])) for name, band in file.get("bands", {}).items()},
    )


def _read_strain(group: h5py.Group, detector: str) -> Strain:
    return Strain(group["values"][()], float(group["start"][()]), float(group["rate"][()]), f"{detector}'s strain")
