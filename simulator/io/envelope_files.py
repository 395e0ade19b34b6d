"""Calibration envelopes in the LVK's seven-column text format."""

import re

import numpy as np
from numpy.typing import NDArray

from chirpsift.errors import InputError
from chirpsift.simulator.io.tables import parse_numeric_table

_COLUMN_COUNT = 7
_COLUMN_ORDER = "frequency, then magnitude and phase at the median, at -1 sigma and at +1 sigma"
# Published envelopes have median phase errors of 0.01 to 0.2 rad, about equal to their fractional magnitude errors.
# In degrees that ratio is near 57.
_MAX_PHASE_ERROR = 0.3  # rad
_DEGREE_RATIO_RANGE = (20, 200)


def parse_envelope(text: str, detector: str, band: tuple[float, float]) -> NDArray[np.float64]:
    """Validate an envelope and return its rows in order of frequency, shape (frequencies, 7)."""
    origin = f"{detector}'s calibration envelope"
    table = parse_numeric_table(text, origin)
    table.check_detector(detector)
    labels = list(table.cells)
    if len(labels) < _COLUMN_COUNT or (len(labels) > _COLUMN_COUNT and labels[-1].startswith("column ")):
        raise InputError(f"{origin} has {len(labels)} columns, but needs rows of seven numbers: {_COLUMN_ORDER}.")
    rows = np.column_stack([table.get_floats(label) for label in labels[:_COLUMN_COUNT]])
    if len(non_finite := table.cells.index[~np.isfinite(rows).all(axis=1)]):
        raise InputError(f"{origin}, line {non_finite[0]}: all seven numbers must be finite.")
    rows = np.unique(rows[rows[:, 0] > 0], axis=0)
    if len(repeated := rows[1:, 0][np.diff(rows[:, 0]) == 0]):
        raise InputError(f"{origin} has two different rows at {repeated[0]:g} Hz.")
    if len(rows) < 4:
        raise InputError(f"{origin} has {len(rows)} rows at positive frequencies, but needs 4: {_COLUMN_ORDER}.")
    if rows[0, 0] > band[0] or rows[-1, 0] < band[1]:
        raise InputError(
            f"{origin} covers {rows[0, 0]:g} to {rows[-1, 0]:g} Hz, not the band of {band[0]:g} to {band[1]:g} Hz."
        )
    if table.header and re.search(r"(?<![a-z])deg(rees?)?(?![a-z])|°", table.header[-1], re.IGNORECASE):
        raise InputError(f"{origin}: the header gives phases in degrees. Convert columns 3, 5 and 7 to radians.")
    frequencies = np.geomspace(*band, 33)
    _check_units(np.array([np.interp(frequencies, rows[:, 0], column) for column in rows.T[1:]]), origin)
    table.report_ignored_columns(labels[:_COLUMN_COUNT])
    return rows


def _check_units(curves: NDArray[np.float64], origin: str) -> None:
    """`curves` are columns 2 to 7 across the band, shape (6, frequencies)."""
    magnitudes, phases = curves[0::2], curves[1::2]
    if np.abs(np.median(magnitudes, axis=1) - 1).max() > 0.5:
        raise InputError(f"{origin} has magnitudes far from 1. They are ratios, in columns 2, 4 and 6.")
    for median, lower, upper in (magnitudes, phases):
        if np.median((median - lower) * (upper - median)) < 0:
            raise InputError(f"{origin} has a median outside its 1 sigma bounds. The columns are {_COLUMN_ORDER}.")
    magnitude_error, phase_error = (np.median(np.abs(upper - lower)) / 2 for _, lower, upper in (magnitudes, phases))
    low, high = (ratio * magnitude_error for ratio in _DEGREE_RATIO_RANGE)
    if phase_error > _MAX_PHASE_ERROR or low < phase_error < high:
        raise InputError(
            f"{origin} has a 1 sigma phase error of {phase_error:.3g} beside a magnitude error of "
            f"{magnitude_error:.3g}, which indicates degrees. Convert columns 3, 5 and 7 to radians."
        )
