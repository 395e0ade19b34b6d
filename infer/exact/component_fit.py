"""The maximum-likelihood fit of one glitch of any model: Levenberg-Marquardt steps, with the amplitude solved for."""

import cmath
import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy import fft

from chirpsift.infer.likelihood.glitch_expansion import FittedGlitch
from chirpsift.simulator.glitches import ComplexGlitchModel, GlitchModel
from chirpsift.simulator.glitches.base import find_analysed
from chirpsift.simulator.numerics import TAU
from chirpsift.types import Array

_BIN_WIDTH = 0.008  # in ln f, of the bins over which the data are summed for a smooth spectrum
_DIFFERENCE_STEP = 1e-6
_MAX_STEP_COUNT = 30
_TOLERANCE = 0.1  # of the squared SNR


class GlitchFamily(NamedTuple):
    """A model as the search uses it."""

    model: GlitchModel
    shape_ranges: dict[str, tuple[float, float]]
    penalty: float  # subtracted from the squared SNR when families compete

    def get_log_bounds(self) -> Array:
        """Shape (2, shape parameters)."""
        return np.log([self.shape_ranges[name] for name in self.model.shape_ranges]).T


@dataclass(frozen=True)
class LocalData:
    """One detector's whitened data with time 0 at `origin`, summed over as few frequencies as `family` needs."""

    family: GlitchFamily
    origin: float
    frequencies: Array
    data: np.ndarray
    whitening_filter: Array

    @classmethod
    def from_series(
        cls, family: GlitchFamily, origin: float, frequencies: Array, data: np.ndarray, whitening_filter: Array
    ) -> Self:
        if isinstance(family.model, ComplexGlitchModel):
            bins = slice(_count_supported_bins(family, frequencies))
            shifted = data[bins] * np.exp(1j * TAU * origin * frequencies[bins])
            return cls(family, origin, frequencies[bins], shifted, whitening_filter[bins])
        edges = np.exp(np.arange(math.log(frequencies[0]), math.log(frequencies[-1]), _BIN_WIDTH))
        starts, weights = np.unique(frequencies.searchsorted(edges - 1e-9)), whitening_filter**2 + 1e-100
        angle = (TAU * (origin * frequencies % 1)).astype(np.float32)
        sums = np.add.reduceat(data * whitening_filter * (np.cos(angle) + 1j * np.sin(angle)), starts)
        totals = np.add.reduceat(weights, starts)
        centres = np.add.reduceat(weights * frequencies, starts) / totals
        return cls(family, origin, centres, sums / np.sqrt(totals), np.sqrt(totals))

    def compute_unit_spectra(self, log_shapes: Array) -> np.ndarray:
        """The whitened h0 of unit norm, (n, frequencies), for `log_shapes` of shape (n, shape parameters)."""
        model, band = self.family.model, find_analysed(torch.from_numpy(self.whitening_filter))
        shapes = dict(zip(model.shape_ranges, torch.from_numpy(np.exp(log_shapes.T)), strict=True))
        spectra = model.compute_spectrum(shapes, torch.from_numpy(self.frequencies), band).numpy()
        spectra = spectra * self.whitening_filter
        return spectra / np.linalg.norm(spectra, axis=1, keepdims=True).clip(min=1e-100)

    def fit_tile(self, frequency: float, quality: float) -> FittedGlitch | None:
        """From the best of the shapes that the model proposes for a tile at `origin`. None if it proposes none."""
        model = self.family.model
        shapes = model.propose_shapes(frequency, quality)
        log_shapes = np.log([shapes[name].numpy() for name in model.shape_ranges]).T
        if not len(log_shapes):
            return None
        log_shapes = log_shapes.clip(*self.family.get_log_bounds())
        products, duration = self.compute_unit_spectra(log_shapes).conj() * self.data, quality / (TAU * frequency)
        if isinstance(model, ComplexGlitchModel):  # its time may be far from its loudest tile
            size = fft.next_fast_len(2 * len(self.frequencies))
            matches, times = fft.ifft(products, size), fft.fftfreq(size, self.frequencies[1] - self.frequencies[0])
            matches *= np.abs(times) < 0.3 + 2 * duration
        else:
            times = duration * np.linspace(-1, 1, 9)
            matches = products @ np.exp(1j * TAU * np.outer(self.frequencies, times))
        shape_index, time_index = np.unravel_index(np.abs(matches).argmax(), matches.shape)
        return self._maximise_snr(np.append(log_shapes[shape_index], times[time_index]))

    def refine_fit(self, fit: FittedGlitch) -> FittedGlitch:
        log_shape = np.log([fit.parameters[name] for name in fit.model.shape_ranges])
        return self._maximise_snr(np.append(log_shape, fit.time - self.origin))

    def _linearise(self, x: Array) -> tuple[complex, Array, Array]:
        """The complex SNR, and the gradient and Fisher matrix of ln L. `x` is the log shape, then the time."""
        spectra = self.compute_unit_spectra(x[:-1] + _DIFFERENCE_STEP * np.eye(len(x), len(x) - 1, -1))
        unit, data = spectra[0], self.data * np.exp(1j * TAU * x[-1] * self.frequencies)
        amplitude = np.vdot(unit, data)
        jacobian = np.vstack([(spectra[1:] - unit) / _DIFFERENCE_STEP, -1j * TAU * self.frequencies * unit])
        jacobian = amplitude * (jacobian - np.outer(jacobian @ unit.conj(), unit))
        return complex(amplitude), (jacobian.conj() @ data).real, (jacobian.conj() @ jacobian.T).real

    def _maximise_snr(self, x: Array) -> FittedGlitch:
        low, high = np.column_stack([self.family.get_log_bounds(), [-np.inf, np.inf]])
        (amplitude, gradient, fisher), damping = self._linearise(x), 1e-3
        for _ in range(_MAX_STEP_COUNT):
            is_free, step = np.where(gradient > 0, x < high, x > low), np.zeros(len(x))
            curvature = fisher + np.diag(damping * fisher.diagonal() + 0.3)
            step[is_free] = np.linalg.solve(curvature[np.ix_(is_free, is_free)], gradient[is_free])
            if gradient @ step < _TOLERANCE:
                break
            trial = (x + step / max(np.abs(step).max(), 1)).clip(low, high)
            if abs((linearised := self._linearise(trial))[0]) > abs(amplitude):
                x, (amplitude, gradient, fisher), damping = trial, linearised, damping / 10
            else:
                damping = max(10 * damping, 1e-3)
        model = self.family.model
        values = [abs(amplitude), *np.exp(x[:-1]), cmath.phase(amplitude) % TAU, self.origin + x[-1]]
        return FittedGlitch(model, dict(zip(model.parameters, map(float, values), strict=True)))


def _count_supported_bins(family: GlitchFamily, frequencies: Array) -> int:
    """The number of leading `frequencies` beyond which h0 is negligible at every corner of the shape ranges."""
    corners = torch.tensor(list(itertools.product(*np.exp(family.get_log_bounds().T))))
    shapes, stride = dict(zip(family.model.shape_ranges, corners.T, strict=True)), max(len(frequencies) // 512, 1)
    spectra = family.model.compute_spectrum(shapes, torch.from_numpy(frequencies[::stride].copy()))
    return stride * (int((spectra.abs() > 1e-3).any(0).nonzero().max()) + 8)
