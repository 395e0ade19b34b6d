"""Reading and writing strain as HDF5, GWF and text files."""

import io
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from chirpsift.errors import InputError
from chirpsift.hdf5_output import create_hdf5
from chirpsift.simulator.data.labels import parse_detector
from chirpsift.simulator.data.strain import Strain, Veto
from chirpsift.simulator.io.quality_masks import read_frame_vetoes, read_hdf5_vetoes
from chirpsift.simulator.io.tables import open_text, parse_rows, split_header

Span = tuple[float, float]  # GPS

_UNBOUNDED_SPAN = (-math.inf, math.inf)
# The start time and the sample spacing, as GWOSC, gwpy and pycbc name them.
_TIMING_ATTRIBUTES = (("Xstart", "Xspacing"), ("x0", "dx"), ("start_time", "delta_t"))
_GWOSC_CHANNEL = re.compile(r"(GWOSC|LOSC)[-\w]*STRAIN")
_CONVENTIONAL_NAME = re.compile(r"[A-Z]-(?P<label>\w+)-(?P<start>\d+)-(?P<duration>\d+)\.")


class _FileContents(NamedTuple):
    """The strain that one file contains within a requested span."""

    strain: Strain
    coverage: Span  # of the whole file
    label: str  # begins with the detector, if the file specifies it
    vetoes: tuple[Veto, ...] = ()


def read_strain(
    paths: Sequence[str | Path], detector: str, channel: str | None = None, span: Span = _UNBOUNDED_SPAN
) -> Strain:
    """One detector's strain within `span`, from HDF5, GWF or text. Gaps between several files become NaN."""
    contents = sorted(
        (_read_file(Path(path), detector, channel, span) for path in paths), key=lambda file: file.coverage
    )
    parts = [file.strain for file in contents if len(file.strain.values)]
    if not parts:
        covered = "; ".join(
            f"{strain.origin} covers GPS {start:.2f} to {end:.2f}" for strain, (start, end), *_ in contents
        )
        raise InputError(
            f"{covered}, but the trigger is {sum(span) / 2:.2f}. Check the trigger time, or give other files."
        )
    return _join_parts(parts)


def _join_parts(parts: list[Strain]) -> Strain:
    first, origin, end = parts[0], " and ".join(part.origin for part in parts), max(part.end for part in parts)
    if len(parts) == 1:
        return first
    if any(part.rate != first.rate for part in parts):
        raise InputError(f"{origin} have different sample rates. Give files with equal sample rates.")
    if end - first.start > sum(part.duration for part in parts) + 4096:
        raise InputError(f"{origin} are far apart in time. Give consecutive files.")
    values = np.full(first.get_index(end), np.nan)
    for part in parts:
        target = values[first.get_index(part.start) :][: len(part.values)]
        if (np.abs(target - part.values) > 1e-6 * np.abs(target)).any():
            raise InputError(f"{origin} overlap in time and differ there. Give one version of the data.")
        np.copyto(target, part.values, where=np.isnan(target))
    vetoes = tuple(sorted({veto for part in parts for veto in part.vetoes}))
    return replace(first, values=values, origin=origin, vetoes=vetoes)


def read_recordings(paths: Sequence[str | Path], detector: str, channel: str | None = None) -> list[Strain]:
    """Read complete files from arbitrary times, and join those that are contiguous or overlap."""
    groups: list[list[Strain]] = []
    for part in sorted((read_strain([path], detector, channel) for path in paths), key=lambda part: part.start):
        if groups and part.start < groups[-1][-1].end + 0.5 / part.rate:
            groups[-1].append(part)
        else:
            groups.append([part])
    return [_join_parts(group) for group in groups]


def _read_file(path: Path, detector: str, channel: str | None, span: Span) -> _FileContents:
    if not path.is_file():
        raise InputError(f"{path}: no such file.")
    extension = path.name.lower().removesuffix(".gz").rpartition(".")[2]
    try:
        if extension in ("txt", "csv", "tsv", "dat"):
            contents = _read_text(path, span)
        else:
            contents = (_read_frame if extension == "gwf" else _read_hdf5)(path, detector, channel, span)
    except InputError:
        raise
    except (OSError, RuntimeError, KeyError, ValueError) as error:
        raise InputError(
            f"{path} is not a complete HDF5, GWF or .txt strain file ({error}). Download it again."
        ) from None
    name = _CONVENTIONAL_NAME.match(path.name)
    file_detector = parse_detector(contents.label) or parse_detector(name["label"] if name else "")
    if file_detector and file_detector != detector:
        raise InputError(
            f"{path} contains {file_detector}'s strain but was given as {detector}'s. Check the file's detector."
        )
    return contents._replace(strain=replace(contents.strain, detector=file_detector, vetoes=contents.vetoes))


def _get_sample_slice(start: float, rate: float, size: int, span: Span) -> slice:
    first, stop = np.clip((np.array(span) - start) * rate, 0, size)
    return slice(math.ceil(first), math.ceil(stop))


def _build_contents(
    path: Path, values: NDArray, rows: slice, start: float, rate: float, size: int, label: str
) -> _FileContents:
    strain = Strain(np.asarray(values, float), start + rows.start / rate, rate, str(path))
    return _FileContents(strain, (start, start + size / rate), label)


def _read_hdf5(path: Path, detector: str, channel: str | None, span: Span) -> _FileContents:
    """Uses h5py, which can read a slice. gwpy reads the entire file, and unpickles its attributes."""
    with h5py.File(path) as file:
        names: list[str] = []
        file.visit(names.append)
        timing_keys = {
            name: keys for name in names for keys in _TIMING_ATTRIBUTES if set(keys) <= set(file[name].attrs)
        }
        if "meta/Detector" in file and channel and _GWOSC_CHANNEL.fullmatch(channel.removeprefix(f"{detector}:")):
            channel = None  # GWOSC's HDF5 layout has one strain series, and does not store its frame channel's name
        channels = [name for name in timing_keys if not name.startswith("quality/")]
        name = _select_channel(channels, path, detector, channel)
        series, (start, step) = file[name], (float(file[name].attrs[key]) for key in timing_keys[name])
        if series.ndim != 1 or series.dtype.kind != "f" or not step > 0:
            raise InputError(f"{path}: {name} is not a real time series. Give strain in the time domain.")
        rows = _get_sample_slice(start, 1 / step, len(series), span)
        label = file["meta/Detector"].asstr()[()] if "meta/Detector" in file else series.attrs.get("name", name)
        contents = _build_contents(path, series[rows], rows, start, 1 / step, len(series), str(label))
        return contents._replace(vetoes=read_hdf5_vetoes(file))


def _read_frame(path: Path, detector: str, channel: str | None, span: Span) -> _FileContents:
    from gwpy.io.gwf import data_segments, get_channel_names
    from gwpy.timeseries import TimeSeries

    # The frame library crashes on a truncated file. A complete one ends in a record that states its own 46 bytes.
    with path.open("rb") as file:
        header = file.read(6)
        file.seek(-46, io.SEEK_END)
        if header[:4] != b"IGWD" or (header[5] == 8 and file.read(8).strip(b"\0") != bytes([46])):
            raise ValueError("it lacks a frame file's first or last record")
    channels = get_channel_names(str(path))
    name = _select_channel(channels, path, detector, channel)
    start, end = map(float, data_segments([str(path)], name).extent())
    first, last = max(start, np.floor(span[0])), min(end, np.ceil(span[1]))
    if first >= last:
        return _FileContents(Strain(np.empty(0), start, 1, str(path)), (start, end), name)
    strain = Strain.from_series(TimeSeries.read(str(path), name, start=first, end=last), str(path))
    return _FileContents(strain, (start, end), name, read_frame_vetoes(path, channels, name))


def _select_channel(channels: list[str], path: Path, detector: str, channel: str | None) -> str:
    if not channels:
        raise InputError(f"{path} contains no time series. Give strain as GWOSC, gwpy or pycbc saves it.")
    if channel:
        candidates = [name for name in channels if name in (channel, channel.removeprefix(f"{detector}:"))]
    else:
        candidates = [name for name in channels if "STRAIN" in name.upper()] or channels
        candidates = [name for name in candidates if parse_detector(name) == detector] or candidates
    if len(candidates) != 1:
        raise InputError(
            f"{path} contains the channels {', '.join(candidates or channels)}. Choose one with --channel."
        )
    return candidates[0]


def _read_text(path: Path, span: Span) -> _FileContents:
    """Two columns, GPS time and strain; or strain alone, timed by GWOSC's header or by the file's name."""
    with open_text(path) as file:
        lines, row_lines = split_header(file, str(path))
        header = " ".join(lines)
        file_detector, rate = re.search(r"\b[GHKLV]1\b", header), re.search(r"(\d+) samples per second", header)
        stated = re.search(r"starting GPS (?P<start>[\d.]+) duration (?P<duration>[\d.]+)", header)
        label = file_detector[0] if file_detector else ""
        if rate and stated:
            start, size = float(stated["start"]), round(float(stated["duration"]) * int(rate[1]))
            rows = _get_sample_slice(start, int(rate[1]), size, span)
            selected_lines = list(itertools.islice(filter(str.strip, row_lines), rows.start, rows.stop))
            if len(selected_lines) < rows.stop - rows.start:
                raise InputError(
                    f"{path} ends before the {stated['duration']} s that its header states. Download it again."
                )
            values = parse_rows(selected_lines, str(path)) if selected_lines else np.empty((0, 1))
            if values.shape[1] > 1:
                raise InputError(f"{path} should have one number in each row, with a decimal point and not a comma.")
            return _build_contents(path, values[:, 0], rows, start, int(rate[1]), size, label)
        table = parse_rows(row_lines, str(path))
    name = _CONVENTIONAL_NAME.match(path.name)
    if table.shape[1] == 2:
        values, start, sample_rate = _fill_missing_samples(table[:, 0], table[:, 1], path)
    elif table.shape[1] == 1 and name and math.log2(len(table) / int(name["duration"])).is_integer():
        values, start, sample_rate = table[:, 0], float(name["start"]), len(table) / int(name["duration"])
    else:
        raise InputError(f"{path} has no sample times. Give two columns, GPS time and strain, or GWOSC's header.")
    rows = _get_sample_slice(start, sample_rate, len(values), span)
    return _build_contents(path, values[rows], rows, start, sample_rate, len(values), label)


def _fill_missing_samples(times: NDArray, values: NDArray, path: Path) -> tuple[NDArray, float, float]:
    """The values with NaN for missing rows, the start, and the rate."""
    steps = np.diff(times)
    if len(steps) and (steps > 0).all():
        index = np.append(0, np.rint(steps / np.median(steps)).cumsum())
        rate = float(round(index[-1] / (times[-1] - times[0])))
        index = np.rint((times - times[0]) * rate).astype(int)
        if rate and index[-1] < 100 * len(index) and np.abs((times - times[0]) * rate - index).max() < 0.1:
            series = np.full(index[-1] + 1, np.nan)
            series[index] = values
            return series, float(times[0]), rate
    raise InputError(f"{path}: its first column is not evenly spaced GPS times. Save them with all their digits.")


def _crop_to_whole_seconds(strain: Strain) -> Strain:
    """pycbc reads only frames that start and end on whole GPS seconds."""
    tolerance = 1e-6  # s, a few times the rounding error of a GPS time
    start, end = math.ceil(strain.start - tolerance), math.floor(strain.end + tolerance)
    cropped = strain.slice_samples(strain.get_index(start), strain.get_index(end))
    if end <= start or max(abs(cropped.start - start), abs(cropped.end - end)) > tolerance:
        raise InputError(
            f"{strain.origin} starts at GPS {strain.start:.6f} with sample_rate={strain.rate:g} Hz, so its samples "
            "do not fall on whole seconds, as a frame file requires. Use --format hdf5 or hdf."
        )
    return replace(cropped, start=float(start))


def write_strain(strain: Strain, path: Path, channel: str) -> None:
    """By the suffix: .gwf, .hdf5 in gwpy's layout, or .hdf in pycbc's. A frame is cropped to whole GPS seconds."""
    if path.suffix == ".gwf":
        from gwpy.timeseries import TimeSeries

        cropped = _crop_to_whole_seconds(strain)
        series = TimeSeries(cropped.values, t0=cropped.start, sample_rate=cropped.rate, name=channel, channel=channel)
        series.write(str(path))
        return
    name, timing = ("data", _TIMING_ATTRIBUTES[2]) if path.suffix == ".hdf" else (channel, _TIMING_ATTRIBUTES[1])
    with create_hdf5(path) as file:
        attributes = dict(zip(timing, (strain.start, 1 / strain.rate), strict=True))
        file.create_dataset(name, data=strain.values).attrs.update(attributes, name=channel, xunit="s")
