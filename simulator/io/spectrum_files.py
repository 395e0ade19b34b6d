"""Noise spectra from text tables and LIGO_LW XML documents."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from chirpsift.errors import InputError
from chirpsift.simulator.data.spectra import Spectrum
from chirpsift.simulator.io.tables import Table, find_detectors, parse_numeric_table, read_text


def read_spectra(asd_paths: Mapping[str, str | Path], psd_paths: Mapping[str, str | Path]) -> dict[str, Spectrum]:
    """Read one PSD per detector, from its ASD file or its PSD file."""
    if duplicates := sorted(asd_paths.keys() & psd_paths.keys()):
        raise InputError(f"{duplicates[0]} was given both an ASD and a PSD. Give one.")
    paths = {**asd_paths, **psd_paths}
    return {detector: read_spectrum(path, detector, detector in asd_paths) for detector, path in paths.items()}


def read_spectrum_lists(
    asd_paths: Mapping[str, Sequence[str | Path]], psd_paths: Mapping[str, Sequence[str | Path]]
) -> dict[str, list[Spectrum]]:
    """Read any number of PSDs per detector, ASD files first. A detector without files has no entry."""
    spectra: dict[str, list[Spectrum]] = {}
    for paths_by_detector, amplitude in ((asd_paths, True), (psd_paths, False)):
        for detector, paths in paths_by_detector.items():
            for path in paths:
                spectra.setdefault(detector, []).append(read_spectrum(path, detector, amplitude))
    return spectra


def read_spectrum(path: str | Path, detector: str, amplitude: bool) -> Spectrum:
    """Read `detector`'s PSD from a file that contains an ASD if `amplitude` is set, and otherwise a PSD."""
    if str(path).lower().removesuffix(".gz").endswith(".xml"):
        if amplitude:
            raise InputError(f"{path}: a LIGO_LW document contains PSDs, but was given as an ASD. Give it as a PSD.")
        return _read_ligolw_psd(path, detector)
    table = parse_numeric_table(read_text(path), str(path))
    frequency_column, value_column = _select_columns(table, detector, "asd" if amplitude else "psd")
    frequencies, values = table.get_floats(frequency_column), table.get_floats(value_column)
    if not np.isfinite(frequencies).all() or frequencies.max() < 1:
        raise InputError(f"{path}: {frequency_column} must be the frequency in Hz, with a finite number in every row.")
    order = np.argsort(frequencies, kind="stable")
    frequencies, values = frequencies[order], values[order]
    # Adjacent rows may share a rounded frequency. Distant ones that do belong to two concatenated spectra.
    conflicts = (np.diff(frequencies) == 0) & (np.diff(order) > 1) & (values[1:] != values[:-1])
    if conflicts.any():
        index = conflicts.argmax()
        first, second = table.cells.index[order[index : index + 2]]
        raise InputError(f"{path}, lines {first} and {second}: two different values at {frequencies[index]:g} Hz.")
    table.report_ignored_columns([frequency_column, value_column, *filter(find_detectors, table.cells)])
    return Spectrum(frequencies, values * np.abs(values) if amplitude else values, str(path))


def _select_columns(table: Table, detector: str, quantity: str) -> tuple[str, str]:
    """The labels of the frequency column and of `detector`'s column. `quantity` is "asd" or "psd"."""
    labels = list(table.cells)
    named_frequency = [label for label in labels if re.match(r"f(req[a-z]*)?(?![a-z])", label, re.IGNORECASE)]
    frequency = (named_frequency or labels)[0]
    others = [label for label in labels if label != frequency]
    # Names that contain the delimiter do not align with the columns, but are in the same order.
    header_detectors = next(filter(None, map(find_detectors, reversed(table.header))), [])
    if len(others) == 1 and not (len(set(header_detectors)) > 1 and len(find_detectors(table.header[-1])) > 1):
        table.check_detector(detector)
        return frequency, others[0]
    candidates = [label for label in others if find_detectors(label) == [detector]] if named_frequency else []
    if not candidates and len(header_detectors) == len(others) and header_detectors.count(detector) == 1:
        candidates = [others[header_detectors.index(detector)]]
    if not candidates and named_frequency and not any(map(find_detectors, others)):
        table.check_detector(detector)
        candidates = [label for label in others if quantity in label.lower()]
    if len(candidates) > 1:
        candidates = [label for label in candidates if quantity in label.lower()]
    if len(candidates) != 1:
        raise InputError(
            f"{table.origin} has {len(labels)} columns, and its header does not identify one as {detector}'s. "
            "Give two columns, frequency and spectrum, with decimal points and not decimal commas."
        )
    return frequency, candidates[0]


def _read_ligolw_psd(path: str | Path, detector: str) -> Spectrum:
    from igwn_ligolw.utils import load_filename
    from lal.series import PSDContentHandler, read_psd_xmldoc

    if not Path(path).is_file():
        raise InputError(f"{path}: no such file.")
    try:
        spectra = read_psd_xmldoc(load_filename(str(path), contenthandler=PSDContentHandler), root_name=None)
    except Exception as error:  # the parser, the decompressor and LAL share no exception class
        raise InputError(f"{path} is not a complete LIGO_LW PSD document ({type(error).__name__}: {error}).") from None
    if (series := spectra.get(detector)) is None:
        available = ", ".join(name for name, series in spectra.items() if series is not None) or "none"
        raise InputError(f"{path} has no PSD for {detector}. Detectors with a PSD: {available}.")
    return Spectrum(series.f0 + series.deltaF * np.arange(series.data.length), np.array(series.data.data), str(path))
