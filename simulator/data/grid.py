"""Frequency grids on which whitened noise is white: a segment's Fourier grid, and the multiband coarse grid.

Whitened data are d(f) times the whitening filter sqrt(4 df / S). A signal's norm is then its SNR, and noise
has unit variance in both its real and its imaginary part. Time 0 is the trigger.
"""

import math
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from chirpsift.simulator.detectors import DetectorNetwork
from chirpsift.simulator.vector_fft import compute_fft, compute_ifft
from chirpsift.types import Array, Complex64Array, Float32Array, Indices

DEFAULT_BAND = (20.0, 1000.0)  # Hz
POST_TRIGGER_DURATION = 2.0  # s of a segment that follow the trigger
MIN_CHIRP_MASS = 5.5  # solar masses: the longest inspiral that fits LONG_COARSE_GRID and a 16 s segment
STRAIN_UNIT = 1e-22
"""Scales strain and whitening filters so that both, and their squares, are within the range of float32."""


class Band(NamedTuple):
    """The frequencies low <= f < high at a spacing of 1 / duration, which represent `duration` seconds."""

    low: float
    high: float
    duration: float
    end: float  # s after the trigger at which the time window ends

    @property
    def size(self) -> int:
        return round((self.high - self.low) * self.duration)

    def crop(self, series: np.ndarray) -> np.ndarray:
        """Crop a finer frequency `series` over the same frequencies to this band's time window.

        The result's rows are orthonormal combinations of the series, so white noise stays white.
        """
        width, samples = self.high - self.low, compute_ifft(series)
        count_after = round(self.end * width)
        count_before = min(self.size, samples.shape[-1]) - count_after  # a segment may be shorter than the window
        cropped = np.zeros((*samples.shape[:-1], self.size), samples.dtype)
        cropped[..., :count_after], cropped[..., -count_before:] = (
            samples[..., :count_after],
            samples[..., -count_before:],
        )
        return compute_fft(cropped) * math.sqrt(samples.shape[-1] / self.size)


@dataclass(frozen=True)
class Grid:
    bands: tuple[Band, ...]

    @cached_property
    def frequencies(self) -> Tensor:
        return torch.cat(
            [band.low + torch.arange(band.size, dtype=torch.float64) / band.duration for band in self.bands]
        )

    @cached_property
    def spacing(self) -> Tensor:
        return torch.cat([torch.full((band.size,), 1 / band.duration, dtype=torch.float64) for band in self.bands])

    def compute_whitening_filter(self, psd: Tensor) -> Tensor:
        """sqrt(4 df / S) for strain in STRAIN_UNIT, from a float64 PSD on this grid."""
        return torch.from_numpy(np.sqrt(4 * STRAIN_UNIT**2 * self.spacing.numpy() / psd.numpy()))

    def truncate(self, node_count: int) -> "Grid":
        """The first `node_count` frequencies, which must extend into the last band."""
        *bands, last = self.bands
        high = last.low + (node_count - sum(band.size for band in bands)) / last.duration
        return Grid((*bands, last._replace(high=high)))


@cache
def get_segment_grid(duration: float, band: tuple[float, float] = DEFAULT_BAND) -> Grid:
    """Every Fourier frequency of a segment within `band`."""
    low, high = (-(-edge * duration // 1) / duration for edge in band)
    return Grid((Band(low, high, duration, POST_TRIGGER_DURATION),))


COARSE_GRID = Grid((Band(20, 28, 8, 0.75), Band(28, 40, 4, 0.75), Band(40, 64, 2, 0.5), Band(64, 1000, 1, 0.3)))
"""1,096 frequencies that represent any inspiral of chirp mass 8 or more, and the glitch window."""
LONG_COARSE_GRID = Grid((Band(20, 28, 16, 0.75), Band(28, 40, 6, 0.75), Band(40, 64, 3, 0.5), COARSE_GRID.bands[-1]))
"""1,208 frequencies that do so from MIN_CHIRP_MASS."""
# The mean fraction of a signal's norm on the coarse grid. Band edges and PSD lines ring beyond the time windows.
_COARSE_AMPLITUDE_RATIO = 0.994
_MAX_MATRIX_LENGTH = 400  # of a series that a matrix product crops faster than two FFTs


def select_coarse_grid(min_chirp_mass: float) -> Grid:
    return COARSE_GRID if min_chirp_mass >= 8 else LONG_COARSE_GRID


@dataclass(frozen=True)
class Observation:
    """Whitened data and their whitening filters on a grid, each of shape (events, detectors, frequencies).

    A detector that was not observing has zeros in both.
    """

    grid: Grid
    data: Tensor
    whitening_filter: Tensor
    detectors: DetectorNetwork

    @property
    def is_observing(self) -> Tensor:
        """Whether each detector was observing, shape (events, detectors)."""
        return self.whitening_filter.amax(-1) > 0

    def select_events(self, index: Tensor | slice | list[int]) -> "Observation":
        """Index the event axis."""
        return replace(self, data=self.data[index], whitening_filter=self.whitening_filter[index])

    def select_detectors(self, detectors: DetectorNetwork) -> "Observation":
        """The same events on another detector axis. A new detector is not observing."""
        rows = [self.detectors.index(name) if name in self.detectors else 0 for name in detectors]
        mask = torch.tensor([[name in self.detectors] for name in detectors])
        return Observation(self.grid, self.data[:, rows] * mask, self.whitening_filter[:, rows] * mask, detectors)

    def to_default_band(self) -> "Observation":
        """Crop or pad to DEFAULT_BAND. Absent and excluded frequencies get a small filter value, and zero data.

        The template bank's search fails if the whitening filter is zero over a whole sub-band.
        """
        grid, whitening_filter = get_segment_grid(self.grid.bands[0].duration), self.whitening_filter
        peak = whitening_filter.numpy().max(-1, keepdims=True)
        if (is_excluded := whitening_filter.numpy() < 1e-12 * peak).any():
            whitening_filter = torch.from_numpy(np.where(is_excluded, 0.005 * peak, whitening_filter.numpy()))
        if grid == self.grid:
            return Observation(grid, self.data, whitening_filter, self.detectors)
        position = ((grid.frequencies - self.grid.frequencies[0]) / grid.spacing).round().long()
        nearest = position.clamp(0, self.data.shape[-1] - 1)
        in_band = position == nearest
        whitening_filter = whitening_filter[..., nearest] * torch.where(in_band, 1, 0.01)
        return Observation(grid, self.data[..., nearest] * in_band, whitening_filter, self.detectors)

    def to_coarse_grid(self, coarse_grid: Grid = COARSE_GRID) -> "Observation":
        """The same events on a multiband grid, from a segment's grid over DEFAULT_BAND."""
        data = coarsen_data(self.grid, self.data.numpy(), coarse_grid)
        whitening_filter = coarsen_whitening_filter(self.grid, self.whitening_filter.numpy(), coarse_grid)
        return Observation(coarse_grid, torch.from_numpy(data), torch.from_numpy(whitening_filter), self.detectors)


def coarsen_data(grid: Grid, data: np.ndarray, coarse_grid: Grid = COARSE_GRID) -> Complex64Array:
    """Project whitened data from a segment's grid to a multiband one. They may end where `coarse_grid` does."""
    low, _, duration, _ = grid.bands[0]
    cropped = []
    for band in coarse_grid.bands:
        part = data[..., round((band.low - low) * duration) : round((band.high - low) * duration)]
        is_short = part.shape[-1] <= _MAX_MATRIX_LENGTH
        cropped.append(part @ _get_crop_matrix(band, part.shape[-1]) if is_short else band.crop(part))
    return np.concatenate(cropped, -1, dtype=np.complex64)


@cache
def _get_crop_matrix(band: Band, length: int) -> Complex64Array:
    return band.crop(np.eye(length)).astype(np.complex64)


def coarsen_whitening_filter(grid: Grid, whitening_filter: np.ndarray, coarse_grid: Grid = COARSE_GRID) -> Float32Array:
    """The coarse grid's whitening filter: 1 / ASD averaged around each node, which shortens its impulse response.

    It includes the amplitude loss of `coarsen_data`, so that simulated and projected signals have equal SNRs.
    """
    bins, excess, scales = _get_averaging_intervals(grid, coarse_grid)
    integrals = whitening_filter.cumsum(-1, float).take(bins, -1) - whitening_filter.take(bins, -1) * excess
    return ((integrals[..., 1, :] - integrals[..., 0, :]) * scales).astype(np.float32)


@cache
def _get_averaging_intervals(grid: Grid, coarse_grid: Grid) -> tuple[Indices, Array, Array]:
    """The bins that contain each node's two edges, the fractions of those bins above them, and a scale per node."""
    band, spacing = grid.bands[0], coarse_grid.spacing.numpy()
    edges = coarse_grid.frequencies.numpy() + np.outer([-0.5, 0.5], spacing)
    positions = ((edges - band.low) * band.duration + 0.5).clip(0, band.size - 1e-9)
    bins, widths = positions.astype(int), positions[1] - positions[0]
    return bins, bins + 1 - positions, np.sqrt(spacing * band.duration) * _COARSE_AMPLITUDE_RATIO / widths
