"""A sinusoid with the envelope exp(-(2 pi frequency t / quality)^2), without its negative-frequency term."""

import math
from typing import ClassVar

from torch import Tensor

from chirpsift.simulator.glitches.base import GlitchModel
from chirpsift.simulator.numerics import to_parameter_batch
from chirpsift.types import Parameters


class SineGaussian(GlitchModel):
    """h0(f) = exp(-(quality (f / frequency - 1) / 2)^2)."""

    name = "sine-gaussian"
    shape_ranges: ClassVar = {"frequency": (20.0, 600.0), "quality": (2.0, 20.0)}

    def log_spectrum(self, glitch: Parameters, frequencies: Tensor) -> Tensor:
        return -((glitch["quality"][..., None] * (frequencies / glitch["frequency"][..., None] - 1) / 2) ** 2)

    def narrowest(self, ranges: dict[str, tuple[float, float]]) -> float:
        return math.sqrt(2) / ranges["quality"][1]

    def propose_shapes(self, frequency: float, quality: float) -> Parameters:
        return to_parameter_batch({"frequency": frequency, "quality": quality})
