"""AntiGlitch (Bondarescu, Lundgren and Macas): blips, tomtes and koi fish as a log-normal spectrum."""

from typing import ClassVar

import torch
from torch import Tensor

from chirpsift.simulator.glitches.base import GlitchModel
from chirpsift.types import Parameters


class AntiGlitch(GlitchModel):
    """h0(f) = exp(-gamma / 2 (ln f - ln frequency)^2)."""

    name = "antiglitch"
    shape_ranges: ClassVar = {"frequency": (10.0, 600.0), "gamma": (0.2, 20.0)}

    def log_spectrum(self, glitch: Parameters, frequencies: Tensor) -> Tensor:
        offset = frequencies.log() - glitch["frequency"].log()[..., None]
        return offset.square_().mul_(-0.5 * glitch["gamma"][..., None])

    def narrowest(self, ranges: dict[str, tuple[float, float]]) -> float:
        return ranges["gamma"][1] ** -0.5

    def propose_shapes(self, frequency: float, quality: float) -> Parameters:
        """Whitening moves the peak towards the most sensitive frequency, so the tile's is only a rough guide."""
        factors, gammas = torch.logspace(-0.8, 0.4, 7).double(), torch.tensor([0.5, 2, 6, 18]).double()
        factor, gamma = torch.cartesian_prod(factors, gammas).T
        return {"frequency": frequency * factor, "gamma": gamma}
