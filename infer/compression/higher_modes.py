"""The reference fit's residual, filtered for the (3, 3) and (4, 4) modes.

Under the stationary-phase approximation, mode m at frequency f has m / 2 times the template's phase at 2 f / m, and its
amplitude there times v^(m - 2), where v is the orbital speed. Factors of the mass ratio and inclination are left out.
"""

import math
from functools import cache

import lal
import numpy as np
import torch

from chirpsift.infer.compression.reference import ReferenceFit, project_series
from chirpsift.simulator.binary import compute_time_to_merger
from chirpsift.simulator.data.grid import Grid
from chirpsift.types import Float32Array, Indices

MODES = (3, 4)
_MAX_SPEED = 0.36  # computed from the chirp mass: about that of the merger
_DURATION_MARGIN = 1.15  # for the post-Newtonian corrections to the time to merger


def compute_mode_snrs(fit: ReferenceFit, chirp_mass: float) -> tuple[list[complex], list[float]]:
    """For each of MODES, its complex SNR summed coherently over detectors, and its norm over the template's."""
    snrs, sensitivities = [], []
    detectors = [(d, time) for d, time in zip(fit.detectors, fit.candidate.times, strict=True) if d.sensitivity > 0]
    residuals = [detector.cleaned - np.complex64(detector.amplitude) * detector.template for detector, _ in detectors]
    for mode in MODES:
        nodes, fractions, speeds, min_masses = _get_mode_tables(fit.detectors[0].fitter.tables.grid, mode)
        amplitude, phase = (x[nodes] + fractions * (x[nodes + 1] - x[nodes]) for x in (fit.amplitude, fit.phase))
        amplitude *= np.minimum(speeds * chirp_mass ** (1 / 3), _MAX_SPEED) ** (mode - 2) * (chirp_mass > min_masses)
        phase *= mode / 2
        total, norm_squared = 0j, 1e-20
        for (detector, time), residual in zip(detectors, residuals, strict=True):
            template, norm = detector.fitter.compute_unit_waveform(amplitude, time, phase)
            weight = detector.amplitude * norm / detector.sensitivity
            total += project_series(residual, template) * weight.conjugate()
            norm_squared += abs(weight) ** 2
        snrs.append(total / math.sqrt(norm_squared))
        sensitivities.append(math.sqrt(norm_squared) / max(math.hypot(*fit.snrs), 1e-3))
    return snrs, sensitivities


@cache
def _get_mode_tables(grid: Grid, mode: int) -> tuple[Indices, Float32Array, Float32Array, Float32Array]:
    """For each node: the cell of 2 f / m and the position in it, v at unit chirp mass, and a minimum chirp mass.

    A lighter binary's mode precedes the time window of the node's band.
    """
    frequencies = grid.frequencies.numpy()
    scaled = frequencies * 2 / mode
    position = np.interp(scaled, frequencies, np.arange(len(frequencies)))
    windows = np.concatenate([np.full(band.size, band.duration - band.end) for band in grid.bands])
    unit_durations = _DURATION_MARGIN * compute_time_to_merger(torch.ones(()), torch.from_numpy(scaled)).numpy()
    min_masses = np.where(scaled >= frequencies[0], (unit_durations / windows) ** 0.6, np.inf)
    speeds = (math.pi * lal.MTSUN_SI * scaled) ** (1 / 3)
    return position.astype(int), np.float32(position % 1), np.float32(speeds), np.float32(min_masses)  # type: ignore[return-value]
