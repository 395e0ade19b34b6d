"""The base class of glitch models: SNR normalisation, phase, time and the default prior."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from chirpsift.simulator.numerics import TAU, compute_phasor
from chirpsift.types import Parameters

GLITCH_WINDOW = (-0.5, 0.2)  # s, from the trigger
SNR_RANGE = (5.0, 1000.0)  # log-uniform


def find_analysed(whitening_filter: Tensor) -> Tensor:
    """Whether each frequency is analysed. The others have a practically infinite PSD."""
    return whitening_filter >= 1e-12 * whitening_filter.amax(-1, keepdim=True)


class GlitchModel(ABC):
    """g(f) = snr exp(i phase - 2 pi i f time) h0(f) / sqrt(<h0|h0>), where a subclass supplies h0."""

    name: ClassVar[str]
    shape_ranges: ClassVar[dict[str, tuple[float, float]]]
    """The parameters of h0, each with the range of its log-uniform default prior."""

    @property
    def parameters(self) -> tuple[str, ...]:
        return ("snr", *self.shape_ranges, "phase", "time")

    @property
    def log_uniform_ranges(self) -> dict[str, tuple[float, float]]:
        """The default prior's ranges of the SNR and the shape parameters."""
        return {"snr": SNR_RANGE, **self.shape_ranges}

    @abstractmethod
    def log_spectrum(self, glitch: Parameters, frequencies: Tensor) -> Tensor:
        """ln h0, up to a constant, shape (..., frequencies) for parameters of shape (...)."""

    @abstractmethod
    def narrowest(self, ranges: dict[str, tuple[float, float]]) -> float:
        """The width in ln f of the narrowest feature of h0 within these ranges of its parameters."""

    def propose_shapes(self, frequency: float, quality: float) -> Parameters:
        """Initial shapes, each parameter of shape (n,), for a fit to a Q-transform tile. n = 0 declines the tile."""
        quantiles = torch.quasirandom.SobolEngine(len(self.shape_ranges)).draw(128, dtype=torch.float64).T
        ranges = self.shape_ranges.items()
        return {name: low * (high / low) ** u for (name, (low, high)), u in zip(ranges, quantiles, strict=True)}

    def compute_spectrum(self, glitch: Parameters, frequencies: Tensor, band: Tensor | None = None) -> Tensor:
        """h0, scaled to a peak of 1 over `frequencies`, or over those where the mask `band` is true."""
        log_amplitude = self.log_spectrum(glitch, frequencies)
        peak = (log_amplitude if band is None else log_amplitude.where(band, -torch.inf)).amax(-1, keepdim=True)
        return (log_amplitude - peak).clamp_(-22, 22).exp_()  # the clamp avoids float32 subnormals and overflow

    def compute_whitened(self, glitch: Parameters, frequencies: Tensor, whitening_filter: Tensor) -> Tensor:
        """The whitened glitch, shape (..., frequencies), with a norm equal to its SNR."""
        glitch = {name: value.to(whitening_filter) for name, value in glitch.items()}
        frequencies = frequencies.to(whitening_filter)
        amplitude = self.compute_spectrum(glitch, frequencies, find_analysed(whitening_filter)) * whitening_filter
        scale = glitch["snr"] / amplitude.norm(dim=-1).clamp(min=1e-30)
        return amplitude * scale[..., None] * self.compute_carrier(glitch, frequencies)

    @staticmethod
    def compute_carrier(glitch: Parameters, frequencies: Tensor) -> Tensor:
        """exp(i phase - 2 pi i f time), shape (..., frequencies)."""
        return compute_phasor(glitch["phase"][..., None] - TAU * glitch["time"][..., None] * frequencies)

    def sample(self, shape: tuple[int, ...], probability: float, rng: np.random.Generator) -> Parameters:
        """Draw from the default prior. A glitch is present with `probability`; if absent, its SNR is 0."""
        ranges = self.log_uniform_ranges
        samples = {name: np.exp(rng.uniform(np.log(low), np.log(high), shape)) for name, (low, high) in ranges.items()}
        samples["phase"] = rng.uniform(0, TAU, shape)
        samples["time"] = rng.uniform(*GLITCH_WINDOW, shape)
        samples["snr"] *= rng.random(shape) < probability
        return {name: torch.from_numpy(value) for name, value in samples.items()}


class ComplexGlitchModel(GlitchModel):
    """A model whose h0 is any complex function of frequency, so that the glitch may last for seconds.

    Relative binning cannot resolve such an h0. An analysis fits it and marginalises over it, instead of sampling it.
    """

    @abstractmethod
    def compute_waveform(self, glitch: Parameters, frequencies: Tensor) -> Tensor:
        """h0, up to a positive factor, shape (..., frequencies) for parameters of shape (...)."""

    def log_spectrum(self, glitch: Parameters, frequencies: Tensor) -> Tensor:
        return self.compute_waveform(glitch, frequencies).abs().log()

    def narrowest(self, ranges: dict[str, tuple[float, float]]) -> float:
        return math.inf  # it does not constrain the relative-binning nodes

    def compute_spectrum(self, glitch: Parameters, frequencies: Tensor, band: Tensor | None = None) -> Tensor:
        waveform = self.compute_waveform(glitch, frequencies)
        return waveform / (waveform.abs() * (1 if band is None else band)).amax(-1, keepdim=True).clamp(min=1e-30)
