"""A Q-transform of whitened data, as a matched-filter search for sine-Gaussians."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import fft

from chirpsift.simulator.data.grid import POST_TRIGGER_DURATION, Grid
from chirpsift.types import Array

_QUALITIES = (1.5, 3.5, 8.0, 18.0, 40.0)
_FREQUENCY_STEP = 1.3  # in ln f, times the quality
_HALF_WIDTH = 3.6  # of a filter, relative to its centre frequency and times the quality


class Tiles(NamedTuple):
    """Each field has the shape (tiles,)."""

    snr: Array  # relative to the noise level
    time: Array  # s from the trigger
    frequency: Array
    quality: Array
    noise_level: Array  # the standard deviation of the tile's row, if that is significantly above 1


class _Rows(NamedTuple):
    """The rows of the transform that share one FFT size."""

    frequency: Array
    quality: Array
    bins: np.ndarray  # (rows, FFT size)
    filters: np.ndarray  # (rows, FFT size), of unit norm


class QTransform:
    def __init__(self, grid: Grid):
        band = grid.bands[0]
        self.duration, rows_by_size = band.duration, dict[int, list[tuple[float, float, int]]]()
        for quality in _QUALITIES:
            count = math.ceil(math.log(band.high / band.low) * quality / _FREQUENCY_STEP) + 1
            for frequency in np.geomspace(band.low, band.high, count):
                half_width = _HALF_WIDTH * frequency / quality
                low, high = max(frequency - half_width, band.low), min(frequency + half_width, band.high)
                size = 2 ** math.ceil(math.log2(max((high - low) * band.duration, 16)))
                rows_by_size.setdefault(size, []).append((frequency, quality, int((low - band.low) * band.duration)))
        self._groups = []
        for size, rows in rows_by_size.items():
            frequencies, qualities, first_bins = map(np.array, zip(*rows, strict=True))
            bins = first_bins.astype(np.int32)[:, None] + np.arange(size, dtype=np.int32)
            offsets = ((band.low + bins / band.duration) / frequencies[:, None] - 1) * qualities[:, None] / 2
            filters = np.exp(-np.square(offsets, dtype=np.float32).clip(max=20)) * (bins < band.size)
            filters /= np.linalg.norm(filters, axis=1, keepdims=True)
            self._groups.append(_Rows(frequencies, qualities, bins.clip(max=band.size - 1), filters))

    def find_tiles(self, data: np.ndarray, min_snr: float) -> Tiles:
        """The tiles above `min_snr`, loudest first. A stationary excess, such as a spectral line, produces none."""
        data, columns = data.astype(np.complex64), []
        for group in self._groups:
            series = fft.ifft(data[group.bins] * group.filters, norm="forward", overwrite_x=True)
            power, size = np.square(series.real) + np.square(series.imag), series.shape[1]
            median = np.median(power[:, :: max(size // 256, 1)], axis=1) / (2 * math.log(2))
            independent_count = np.minimum(2 * self.duration * group.frequency / group.quality, 256)
            variance = (median / (1 + 3 / np.sqrt(independent_count))).clip(min=1)
            rows, indices = np.nonzero(power > (min_snr**2 * variance).astype(np.float32)[:, None])
            time = POST_TRIGGER_DURATION - (POST_TRIGGER_DURATION - indices * self.duration / size) % self.duration
            snr = np.sqrt(power[rows, indices] / variance[rows])
            columns.append(np.stack([snr, time, group.frequency[rows], group.quality[rows], np.sqrt(variance[rows])]))
        table = np.hstack(columns)
        return Tiles(*table[:, np.argsort(-table[0])])


@lru_cache(2)
def get_q_transform(grid: Grid) -> QTransform:
    return QTransform(grid)
