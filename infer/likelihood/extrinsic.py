"""The extrinsic prior, tabulated for `marginalise_extrinsic`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chirpsift.infer.likelihood.kernels import KernelTables
from chirpsift.infer.likelihood.sky_time_proposal import MAX_SECTOR_COUNT
from chirpsift.simulator.detectors import (
    DEFAULT_NETWORK,
    MAX_GEOCENTRE_DELAY,
    DetectorNetwork,
    compute_direction,
    rotate_sky,
)
from chirpsift.simulator.numerics import TAU, compute_phasor
from chirpsift.simulator.priors.joint import DISTANCE_CELLS, ExtrinsicPrior, get_support
from chirpsift.simulator.waveforms import REFERENCE_DISTANCE
from chirpsift.types import Array

_QUANTILE_COUNT = 8192
_SKY_GRID_ASPECT = 1.5  # an isotropic prior then has square cells at a declination of 32 degrees
_CHUNK_SIZE = 8192  # sky positions whose temporary arrays fit in the CPU cache


@dataclass(frozen=True)
class ExtrinsicTables:
    tables: KernelTables
    time_indices: range  # the times of the SNR series, in units of `tables.time_step`


def build_extrinsic_tables(
    prior: ExtrinsicPrior,
    merger_time_bounds: tuple[float, float],
    detectors: DetectorNetwork,
    gps: float,
    max_frequency: float,
    snr: float,
    has_analytic_phase: bool,
) -> ExtrinsicTables:
    """Tables for signals up to `max_frequency` Hz. A larger `snr` gives finer time bins and more sky positions."""
    time_step, bins_per_step = 1 / (2.048 * max_frequency), int(np.clip(snr / 13, 1, 16))
    time_location, margin = np.zeros(3), 0.0
    if prior.time_detector:
        time_location, margin = DetectorNetwork([prior.time_detector]).locations[0].numpy(), MAX_GEOCENTRE_DELAY
    earliest, latest = np.clip(get_support(prior.time), merger_time_bounds[0] - margin, merger_time_bounds[1] + margin)
    first_index = math.floor((earliest - margin - MAX_GEOCENTRE_DELAY) / time_step) - 5
    time_indices = range(first_index, math.ceil((latest + margin + MAX_GEOCENTRE_DELAY) / time_step) + 6)

    edges = np.linspace(0, 1, _QUANTILE_COUNT + 1).clip(1e-12, 1 - 1e-12)
    sky_quantiles = np.stack([prior.ra.rescale(edges), np.sin(prior.dec.rescale(edges))])
    sky_rotation = prior.compute_sky_rotation(gps + (earliest + latest) / 2)
    shape, corners, longitude, dec = _build_sky_grid(sky_quantiles, sky_rotation, snr)
    delay = _map_in_chunks(detectors.compute_delays, longitude, dec)
    second_detector = min(1, len(detectors) - 1)
    lag = np.rint((delay[:, second_detector] - delay[:, 0]) * bins_per_step / time_step).astype(np.int16)
    # Sorting by azimuth within a lag makes equally spaced rows equally spaced on the ring. With one detector the
    # order only stratifies the draws, so any baseline serves.
    baseline_detectors = detectors if second_detector else DEFAULT_NETWORK
    azimuth = _map_in_chunks(partial(_compute_ring_azimuth, baseline_detectors), longitude, dec)
    order = np.argsort(lag + azimuth / 7)
    corners, dec, delay, longitude = corners.take(order, 0), dec[order], delay.take(order, 0), longitude[order]
    lag_starts = np.searchsorted(lag[order], np.arange(lag.min(), lag.max() + 2, dtype=lag.dtype))
    sector_count = min(8 * max(int(snr / 3.5), 3), MAX_SECTOR_COUNT)
    sector_offsets = np.diff(lag_starts)[:, None] * (2 * np.arange(sector_count) + 1) // (2 * sector_count)
    rows = (lag_starts[:-1, None] + sector_offsets).ravel()
    pair = DetectorNetwork(detectors[:2])
    sector_antenna = _map_in_chunks(partial(_compute_antenna_at_zero_psi, pair), longitude[rows], dec[rows])
    carrier, other_responses = max_frequency / 4, np.empty((0, 0, 5), np.float32)
    if len(detectors) > 2:
        compute_responses = partial(_compute_other_responses, DetectorNetwork(detectors[2:]), carrier, time_step)
        other_responses = _map_in_chunks(compute_responses, longitude, dec, delay[:, 2:] - delay[:, :1]).swapaxes(0, 1)

    quantiles = (np.arange(_QUANTILE_COUNT) + 0.5) / _QUANTILE_COUNT
    psi = prior.psi.rescale(quantiles)
    time_edges = np.linspace(earliest, latest, _QUANTILE_COUNT + 1)
    is_time_resolved = latest - earliest > 4 * time_step
    log_min_distance, log_max_distance = prior.ln_distance
    tables = KernelTables(
        start_time=time_indices.start * time_step,
        time_step=time_step,
        carrier=carrier,
        bins_per_step=bins_per_step,
        second_detector=second_detector,
        locations=detectors.locations.numpy(),
        response_tensors=detectors.response_tensors.numpy(),
        sky_rotation=sky_rotation,
        time_location=time_location,
        sky_quantiles=sky_quantiles,
        cell_corners=np.ascontiguousarray(corners),
        cell_size=(_QUANTILE_COUNT / shape[0], _QUANTILE_COUNT / shape[1]),
        other_responses=np.ascontiguousarray(other_responses),
        min_lag=int(lag.min()),
        lag_starts=lag_starts,
        sector_antenna=np.ascontiguousarray(sector_antenna.reshape(*sector_offsets.shape, -1).swapaxes(1, 2)),
        psi=np.column_stack([psi, np.cos(2 * psi), np.sin(2 * psi)]),
        time_quantiles=np.array([earliest, latest]) if is_time_resolved else prior.time.rescale(quantiles),
        time_density=np.diff(prior.time.cdf(time_edges)) / np.diff(time_edges) if is_time_resolved else np.empty(0),
        log_min_distance=log_min_distance - math.log(REFERENCE_DISTANCE),
        log_distance_step=max(log_max_distance - log_min_distance, 1e-9) / DISTANCE_CELLS,
        distance_cdf=prior.distance_cdf[None],
        has_analytic_phase=has_analytic_phase,
    )
    return ExtrinsicTables(tables, time_indices)


def _build_sky_grid(
    sky_quantiles: Array, rotation: Array, snr: float
) -> tuple[tuple[int, int], NDArray[np.int32], Array, Array]:
    """The grid's shape; each cell's indices, (cells, 2); and the Earth-fixed longitude and latitude of its centre."""
    side, edges = 2 ** (np.clip(2 * math.log2(snr) + 8, 16, 21) / 2), np.linspace(0, 1, sky_quantiles.shape[1])
    shape = round(_SKY_GRID_ASPECT * side), round(side / _SKY_GRID_ASPECT)
    longitude, sin_latitude = (
        np.interp((np.arange(size) + 0.5) / size, edges, values)
        for size, values in zip(shape, sky_quantiles, strict=True)
    )
    centres = torch.cartesian_prod(torch.from_numpy(longitude), torch.from_numpy(np.arcsin(sin_latitude)))
    earth_fixed = rotate_sky(centres[:, 0], centres[:, 1], torch.from_numpy(rotation))
    return shape, np.indices(shape, np.int32).reshape(2, -1).T, earth_fixed[0].numpy(), earth_fixed[1].numpy()


def _map_in_chunks(function: Callable[..., Tensor], *arrays: Array) -> NDArray[Any]:
    chunks = map(function, *(torch.from_numpy(array).split(_CHUNK_SIZE) for array in arrays))
    return torch.cat(list(chunks)).contiguous().numpy()


def _compute_antenna_at_zero_psi(detectors: DetectorNetwork, longitude: Tensor, dec: Tensor) -> Tensor:
    """F+ and Fx, (n, detectors, 2)."""
    return torch.view_as_real(detectors.compute_antenna_patterns(longitude, dec, 0 * longitude))


def _compute_other_responses(
    detectors: DetectorNetwork, carrier: float, time_step: float, longitude: Tensor, dec: Tensor, delay: Tensor
) -> Tensor:
    """F+, Fx, `delay` in time steps, and the carrier's phasor over it, (n, detectors, 5)."""
    antenna, phasor = _compute_antenna_at_zero_psi(detectors, longitude, dec), compute_phasor(TAU * carrier * delay)
    return torch.cat([antenna, delay[..., None] / time_step, torch.view_as_real(phasor)], -1).float()


def _compute_ring_azimuth(detectors: DetectorNetwork, longitude: Tensor, dec: Tensor) -> Tensor:
    """The angle about the baseline of the first two detectors, in [0, 2 pi)."""
    x, y, _ = (compute_direction(longitude, dec) @ detectors.baseline_frame.T).unbind(-1)
    return torch.atan2(y, x) % TAU
