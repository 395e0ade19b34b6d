"""Finding glitch-like transients in a full-resolution segment, by fitting and subtracting AntiGlitches."""

import cmath
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from chirpsift.infer.compression.glitch_fit import (
    DEFAULT_STEP_LIMITS,
    GlitchFit,
    GlitchFitter,
    StepLimits,
    has_diverged,
)
from chirpsift.infer.compression.reference import project_series
from chirpsift.simulator.data.grid import DEFAULT_BAND, POST_TRIGGER_DURATION, Grid, Observation
from chirpsift.simulator.data.lines import TAPER_DURATION
from chirpsift.simulator.glitches import GLITCH_WINDOW
from chirpsift.simulator.numerics import TAU
from chirpsift.types import Complex64Array, Parameters

TRANSIENT_SNR = 7.0  # detection threshold, well above the peaks of Gaussian noise
MAX_TRANSIENTS = 24  # per detector: a glitch of several pulses needs many
_TIME_TOLERANCE = 0.003  # s, for a fit's error
_MIN_SCAN_MATCH = 0.85  # the fraction of a glitch's SNR that the scanned shapes recover


@dataclass(frozen=True)
class Transient:
    detector: int  # index on the observation's detector axis
    fit: GlitchFit

    @cached_property
    def glitch(self) -> Parameters:
        """The fields of `fit` as scalar tensors."""
        return dict(zip(GlitchFit._fields, torch.tensor(self.fit), strict=True))

    @property
    def in_window(self) -> bool:
        return self.is_within(GLITCH_WINDOW)

    def is_within(self, window: tuple[float, float]) -> bool:
        return window[0] - _TIME_TOLERANCE <= self.fit.time <= window[1] + _TIME_TOLERANCE

    def to_summary_entry(self, gps: float, detectors: Sequence[str]) -> dict[str, str | float]:
        """The entry of `subtracted_glitches` in summary.json. `detectors` is the observation's detector axis."""
        fit = self.fit._replace(phase=self.fit.phase % TAU, time=gps + self.fit.time)
        return {"detector": detectors[self.detector], **fit._asdict()}

    def compute_series(self, fitter: GlitchFitter) -> Complex64Array:
        """The glitch, whitened by its detector's `fitter`."""
        series = fitter.compute_unit_glitch(self.fit)
        in_band = series[slice(*fitter.tables.frequencies.searchsorted(DEFAULT_BAND))]  # where the SNR is defined
        series *= cmath.rect(self.fit.snr / max(project_series(in_band, in_band).real ** 0.5, 1e-30), self.fit.phase)
        return series

    def compute_whitened(self, grid: Grid, whitening_filter: Tensor) -> Tensor:
        """As `compute_series`. `whitening_filter` has shape (detectors, frequencies), and sets the precision."""
        series = self.compute_series(GlitchFitter(grid, whitening_filter.numpy()[self.detector]))
        return torch.from_numpy(series).to(whitening_filter.dtype.to_complex())


def get_segment_window(grid: Grid) -> tuple[float, float]:
    """The time range that is searched for transients, in seconds from the trigger."""
    margin = TAPER_DURATION / 4
    return POST_TRIGGER_DURATION - grid.bands[0].duration + margin, POST_TRIGGER_DURATION - margin


def subtract_transients(observation: Observation, transients: Iterable[Transient]) -> Tensor:
    """One event's whitened data minus `transients`, shape (detectors, frequencies)."""
    data, whitening_filter = observation.data.numpy()[0].copy(), observation.whitening_filter.numpy()[0]
    for transient in transients:
        fitter = GlitchFitter(observation.grid, whitening_filter[transient.detector])
        data[transient.detector] -= transient.compute_series(fitter)
    return torch.from_numpy(data)


def find_transients(
    grid: Grid,
    data: Tensor,
    whitening_filter: Tensor,
    window: tuple[float, float],
    threshold: Tensor | float,
    max_count: int = MAX_TRANSIENTS,
    narrow: bool = False,
) -> list[list[Transient]]:
    """Each event's `fit_transients`, in whitened `data` of shape (events, detectors, frequencies)."""
    thresholds, series = np.broadcast_to(np.asarray(threshold), data.shape[:2]), data.numpy(force=True)
    transients: list[list[Transient]] = [[] for _ in series]
    for event, detector in np.ndindex(thresholds.shape):
        fitter = GlitchFitter(grid, whitening_filter.numpy(force=True)[event, detector])
        fits = fit_transients(
            fitter, series[event, detector], window, float(thresholds[event, detector]), max_count, narrow
        )
        transients[event] += [Transient(detector, fit) for fit in fits]
    return transients


def fit_transients(
    fitter: GlitchFitter,
    data: np.ndarray,
    window: tuple[float, float],
    threshold: float,
    max_count: int = MAX_TRANSIENTS,
    narrow: bool = False,
) -> list[GlitchFit]:
    """Fit and subtract up to `max_count` AntiGlitches by decreasing SNR, down to `threshold`, in one whitened series.

    With `narrow`, their bandwidth may be far below that of the default prior.
    """
    residual, fits = np.ascontiguousarray(data, np.complex64), list[GlitchFit]()
    while fitter.is_observing and len(fits) < max_count:
        start = fitter.scan_shapes(residual, window)
        if not start.snr >= _MIN_SCAN_MATCH * threshold:
            break
        amplitude, unit_glitch, fit = _refine_scan_peak(fitter, start, residual, narrow)
        if not abs(amplitude) >= threshold:
            break
        fits.append(fit._replace(snr=abs(amplitude), phase=cmath.phase(amplitude)))
        residual = residual - amplitude * unit_glitch
    return fits


def _refine_scan_peak(
    fitter: GlitchFitter, start: GlitchFit, data: Complex64Array, narrow: bool
) -> tuple[complex, Complex64Array, GlitchFit]:
    """The complex SNR, the whitened glitch at unit SNR, and its shape and time."""
    fits = [fitter.refine_on_grid(fitter.refine_on_knots(start, data, 8, StepLimits(snr_tolerance=0.02)), data, 1)]
    if narrow or has_diverged(start, fits[0]):  # the steps overshot: repeat with bounded steps
        limits = StepLimits(2000.0 if narrow else DEFAULT_STEP_LIMITS.max_gamma, max_peak_shift=1.0)
        fits += [
            start,
            fitter.refine_on_grid(start, data, 14, limits),
            fitter.refit_from_shape_grid(start.time, data, limits),
        ]
    candidates = [(project_series(data, glitch := fitter.compute_unit_glitch(fit)), glitch, fit) for fit in fits]
    return max(candidates, key=lambda candidate: abs(candidate[0]))
