"""A detector's strain as a time series."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chirpsift.errors import InputError
from chirpsift.simulator.data.highpass import apply_highpass
from chirpsift.simulator.data.labels import get_series_detector

Interval = tuple[float, float]

_MIN_ZERO_RUN = 16  # consecutive samples


class Veto(NamedTuple):
    """A GPS interval that a file's data-quality or hardware-injection mask marks."""

    start: float
    end: float
    reason: str  # completes a sentence that begins with the detector


@dataclass(frozen=True)
class Strain:
    values: NDArray[np.float64]
    start: float  # GPS
    rate: float  # Hz
    origin: str = "The strain"  # its name in error messages
    detector: str | None = None  # that the series' name or channel states
    vetoes: tuple[Veto, ...] = ()

    @classmethod
    def from_series(cls, series: Any, origin: str) -> "Strain":
        """From a gwpy or a pycbc time series."""
        if isinstance(series, Strain):
            return series
        if hasattr(series, "t0"):
            values, start, rate = series.value, series.t0.to_value("s"), series.sample_rate.to_value("Hz")
        elif hasattr(series, "start_time") and hasattr(series, "sample_times"):
            values, start, rate = series.numpy(), series.start_time, series.sample_rate
        else:
            raise InputError(f"{origin} is a {type(series).__name__}. Give a gwpy or pycbc TimeSeries.")
        return cls(np.asarray(values, dtype=float), float(start), float(rate), origin, get_series_detector(series))

    @property
    def duration(self) -> float:
        return len(self.values) / self.rate

    @property
    def end(self) -> float:
        return self.start + self.duration

    def get_index(self, gps: float) -> int:
        """The index of the sample nearest to a time, which may lie outside the data."""
        return round((gps - self.start) * self.rate)

    def slice_samples(self, first: int, stop: int) -> "Strain":
        """Samples `first` up to `stop`, clipped to the available range."""
        first = max(first, 0)
        return replace(self, values=self.values[first : max(stop, 0)], start=self.start + first / self.rate)

    def copy(self) -> "Strain":
        return replace(self, values=self.values.copy())

    def apply_highpass(self, low: float) -> "Strain":
        """Apply a zero-phase high-pass filter whose response is flat to 0.1% above `low` Hz."""
        return replace(self, values=apply_highpass(self.values, low, self.rate))

    def exclude(self, intervals: Iterable[Interval]) -> list["Strain"]:
        """The contiguous parts outside these GPS intervals."""
        parts, first = [], 0
        for start, end in sorted(intervals):
            parts.append(self.slice_samples(first, self.get_index(start)))
            first = max(first, self.get_index(end))
        return [part for part in [*parts, self.slice_samples(first, len(self.values))] if len(part.values)]

    def split_finite(self) -> list["Strain"]:
        """The contiguous parts between NaN or infinite samples."""
        return [self.slice_samples(first, stop) for first, stop in find_runs(np.isfinite(self.values))]

    def find_zero_runs(self) -> list[Interval]:
        """The GPS intervals of 16 or more consecutive zeros."""
        runs = [(first, stop) for first, stop in find_runs(self.values == 0) if stop - first >= _MIN_ZERO_RUN]
        return [(self.start + first / self.rate, self.start + stop / self.rate) for first, stop in runs]

    def split_at_gaps(self) -> list["Strain"]:
        """The contiguous parts between gaps. A gap is NaN or infinite samples, or a run of zeros."""
        return [part for finite in self.split_finite() for part in finite.exclude(finite.find_zero_runs())]


def find_runs(mask: NDArray[np.bool_]) -> list[list[int]]:
    """The first index and the stop index of each run of true values."""
    if not mask.any():
        return []
    if mask.all():
        return [[0, len(mask)]]
    padded = np.concatenate([[False], mask, [False]])
    return np.flatnonzero(padded[1:] != padded[:-1]).reshape(-1, 2).tolist()
