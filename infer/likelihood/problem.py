"""One event's inference problem, and its likelihood at full frequency resolution."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from chirpsift.infer.likelihood.marginalised_glitch import MarginalisedGlitch
from chirpsift.infer.likelihood.parameterisation import Parameterisation
from chirpsift.infer.sampling.student_t import StudentTMixture
from chirpsift.simulator.data.grid import STRAIN_UNIT, Grid
from chirpsift.simulator.detectors import DetectorNetwork
from chirpsift.simulator.numerics import compute_inner_product, compute_power
from chirpsift.simulator.waveforms import WaveformGenerator, compute_detector_signals
from chirpsift.types import Parameters

if TYPE_CHECKING:
    from chirpsift.simulator.calibration import Calibration


@dataclass(frozen=True)
class InferenceProblem:
    gps: float
    detectors: DetectorNetwork
    grid: Grid
    data: Tensor  # (detectors, frequencies), whitened, less the mean of `marginalised_glitches` without a signal
    whitening_filter: Tensor  # (detectors, frequencies)
    waveform: WaveformGenerator
    parameterisation: Parameterisation
    calibration: "Calibration | None" = None
    merger_time_bounds: tuple[float, float] = (-math.inf, math.inf)  # s from `gps`. The likelihood is 0 outside them
    marginalised_glitches: tuple[MarginalisedGlitch, ...] = ()

    @property
    def glitch_detector_indices(self) -> list[int]:
        """Each glitch component's index on the detector axis."""
        return [self.detectors.index(component.prior.detector) for component in self.parameterisation.glitch_components]

    def compute_polarisations(self, source: Parameters, frequencies: Tensor) -> Tensor:
        """h+ and hx in STRAIN_UNIT at a subset of the grid's frequencies, (samples, 2, frequencies)."""
        return self.waveform.compute_polarisations(source, frequencies, float(self.grid.spacing[0])) * (1 / STRAIN_UNIT)

    def compute_harmonics(self, source: Parameters, frequencies: Tensor) -> Tensor:
        """The polarisations of each harmonic, (samples, 2 * harmonics, frequencies); without any, of the waveform."""
        generators = self.parameterisation.harmonics.values() or [self.waveform]
        problems = [replace(self, waveform=generator) for generator in generators]
        return torch.cat([problem.compute_polarisations(source, frequencies) for problem in problems], 1)

    def compute_signal(self, source: Parameters) -> Tensor:
        """The whitened signal, (samples, detectors, frequencies)."""
        signal = compute_detector_signals(self.waveform, source, self.grid, self.gps, self.detectors, self.calibration)
        return signal * self.whitening_filter

    def compute_glitches(self, glitches: list[Parameters], count: int) -> Tensor:
        """The whitened sum of the glitch components, (count, detectors, frequencies)."""
        total = torch.zeros(count, *self.data.shape, dtype=self.data.dtype)
        components, frequencies = self.parameterisation.glitch_components, self.grid.frequencies
        for component, glitch, row in zip(components, glitches, self.glitch_detector_indices, strict=True):
            total[:, row] += component.prior.model.compute_whitened(glitch, frequencies, self.whitening_filter[row])
        return total

    def build_glitch_approximations(self) -> list[StudentTMixture]:
        """Each glitch component's Laplace approximation."""
        return [
            component.build_laplace_approximation(self.grid.frequencies, self.whitening_filter[row])
            for component, row in zip(
                self.parameterisation.glitch_components, self.glitch_detector_indices, strict=True
            )
        ]

    def compute_log_likelihood(self, model: Tensor) -> Tensor:
        """The log-likelihood ratio against noise of whitened models, (..., detectors, frequencies)."""
        return (compute_inner_product(self.data, model).real - compute_power(model).sum(-1) / 2).sum(-1)

    def compute_absorbed_signal(self, signal: Tensor) -> Tensor:
        """The part of a whitened `signal`, (..., detectors, frequencies), that `data` has lost to the glitches' mean.

        It adds Re<signal|that part> / 2 to `compute_log_likelihood`.
        """
        absorbed = torch.zeros_like(signal)
        for glitch in self.marginalised_glitches:
            row = self.detectors.index(glitch.detector)
            absorbed[..., row, :] = torch.from_numpy(glitch.expansion.estimate_series(signal[..., row, :].numpy()))
        return absorbed
