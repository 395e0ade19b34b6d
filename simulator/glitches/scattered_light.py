"""One arch of slow scattered light (Udall and Davis, arXiv:2211.15867), without its negative-frequency term."""

import math
from functools import cache
from typing import ClassVar

import torch
from torch import Tensor

from chirpsift.simulator.glitches.base import ComplexGlitchModel
from chirpsift.simulator.numerics import TAU, compute_phasor
from chirpsift.types import Parameters

_TUKEY_ALPHA = 0.2
_OVERSAMPLING = 8  # of the spectrum, before its cubic interpolation
_MIN_TILE_DURATION = 0.06  # s, quality / (2 pi frequency): a shorter tile is a pulse


class ScatteredLight(ComplexGlitchModel):
    """h0(t) = w(t) exp(i (frequency / modulation) sin(2 pi modulation t)), for |t| < 1 / (4 modulation).

    w is a Tukey window. The instantaneous frequency peaks at `frequency` at t = 0. Both parameters are in Hz.
    """

    name = "scattered-light"
    shape_ranges: ClassVar = {"frequency": (20.0, 120.0), "modulation": (0.07, 1.0)}

    def compute_waveform(self, glitch: Parameters, frequencies: Tensor) -> Tensor:
        duration = 0.5 / glitch["modulation"].double()[..., None]
        peak_cycles = glitch["frequency"].double()[..., None] * duration
        sample_count = 2 ** math.ceil(math.log2(1.3 * float(peak_cycles.max()) + 200))
        time, window = _get_window(sample_count)
        series = window * compute_phasor(2 * peak_cycles * (math.pi * time).sin())
        # The window is even and the phase is odd, so the transform is real, and the times from 0 determine it.
        size = _OVERSAMPLING * sample_count
        spectrum = torch.fft.hfft(series, size)
        position = frequencies.double() * duration * _OVERSAMPLING
        index = position.long().clamp(1, size - 3)
        x, (a, b, c, d) = position - index, (spectrum.gather(-1, index + shift) for shift in (-1, 0, 1, 2))
        cubic = x * (x - 1) * ((x + 1) * d - (x - 2) * a) / 6 + (x + 1) * (x - 2) * ((x - 1) * b - x * c) / 2
        return cubic.where(position < size - 40 * _OVERSAMPLING, 0).to(frequencies.dtype)

    def propose_shapes(self, frequency: float, quality: float) -> Parameters:
        """An arch's spectrum peaks slightly below `frequency`."""
        is_arch = quality / (TAU * frequency) > _MIN_TILE_DURATION and frequency < self.shape_ranges["frequency"][1]
        factors, modulations = torch.linspace(1, 1.2, 9).double(), torch.logspace(-1.1, -0.2, 7).double()
        factor, modulation = torch.cartesian_prod(factors, modulations)[: None if is_arch else 0].T
        return {"frequency": frequency * factor, "modulation": modulation}


@cache
def _get_window(sample_count: int) -> tuple[Tensor, Tensor]:
    """The times from 0 to 1/2 of the duration, and the Tukey window at them."""
    time = torch.arange(sample_count // 2, dtype=torch.float64) / sample_count
    return time, (math.pi * ((0.5 - time) / _TUKEY_ALPHA).clamp(max=0.5)).sin() ** 2
