"""The flow's one-dimensional conditionals: mixtures of logistic distributions, truncated at the prior's bounds.

`TruncatedLogistic` is elementwise, so that the sampling kernel and the training step share it.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from chirpsift.simulator.numerics import TAU

UNANCHORED_COUNT = 2  # mixture components that are not anchored to the reference fit, in case it is wrong
SLOPE_SCALE = 0.2  # of the location shift that is linear in the features


class StepValues(NamedTuple):
    """All that a step's density needs apart from the network's output. A flag is 0 or 1."""

    low: Tensor
    high: Tensor
    is_periodic: Tensor
    has_anchor: Tensor
    anchor_centre: Tensor
    anchor_width: Tensor
    anchor_split: Tensor  # half of the anchored components are this far on each side of the centre
    is_present: Tensor  # 0 for a coordinate of an absent glitch
    value: Tensor  # of the coordinate


def build_component_table(component_count: int) -> Tensor:
    """Shape (components, 2): each one's initial offset, and whether it follows a step's anchor."""
    offsets = torch.cat([torch.linspace(-1, 1, component_count - UNANCHORED_COUNT), torch.tensor([-0.6, 0.6])])
    return torch.stack([offsets, torch.arange(component_count) < component_count - UNANCHORED_COUNT], 1)


@dataclass(frozen=True)
class TruncatedLogistic:
    """If `periodic`, it is truncated at pi from its location, so the density is continuous on the circle."""

    location: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor
    periodic: Tensor

    @classmethod
    def from_outputs(
        cls, step: StepValues, offset: Tensor, follows_anchor: Tensor, shift: Tensor, log_scale: Tensor
    ) -> Self:
        """`offset` and `follows_anchor` are a row of `build_component_table`, and the others the network's outputs."""
        high, is_anchored = step.high.maximum(step.low + 1e-4), step.has_anchor * follows_anchor
        centre = (step.anchor_centre + step.anchor_split.copysign(offset)).where(is_anchored > 0, (step.low + high) / 2)
        width = step.anchor_width.where(is_anchored > 0, (high - step.low) / 2.6)
        location = centre + width * (offset + shift * (0.5 - 0.4 * step.has_anchor + 0.9 * is_anchored))
        scale = (6 * (log_scale / 6).tanh()).exp() * (0.4 * width)
        return cls(location, scale, step.low, high, step.is_periodic > 0)

    def _standardise_bounds(self) -> tuple[Tensor, Tensor]:
        below = torch.where(self.periodic, -math.pi, self.low - self.location)
        above = torch.where(self.periodic, math.pi, self.high - self.location)
        return below / self.scale, above / self.scale

    def log_prob(self, x: Tensor) -> Tensor:
        offset = x - self.location
        z = torch.where(self.periodic, (offset + math.pi) % TAU - math.pi, offset) / self.scale
        z_low, z_high = self._standardise_bounds()
        width = (self.high - self.low) / self.scale
        log_mass = logsigmoid(z_high) + logsigmoid(-z_low) + (-torch.expm1(-width) * self.scale).log()
        return 2 * logsigmoid(z) - z - log_mass

    def cdf(self, x: Tensor) -> Tensor:
        """The cumulative distribution function. Requires that `periodic` is false."""
        z = (x.clamp(self.low, self.high) - self.location) / self.scale
        z_low, z_high = self._standardise_bounds()
        return (logsigmoid(z) - logsigmoid(z_high)).exp() * torch.expm1(z_low - z) / torch.expm1(z_low - z_high)

    def icdf(self, u: Tensor) -> Tensor:
        """The quantile `u`, which must be strictly between 0 and 1."""
        z_low, z_high = self._standardise_bounds()
        lower, upper = (-u).log1p() + logsigmoid(z_low), u.log() + logsigmoid(z_high)
        log_cdf, log_survival = torch.logaddexp(lower, upper), torch.logaddexp(lower - z_low, upper - z_high)
        x = self.location + self.scale * (log_cdf - log_survival)
        return torch.where(self.periodic, x % TAU, x.clamp(self.low, self.high))


@dataclass(frozen=True)
class LogisticMixture:
    """A batch of mixtures, with axes (..., components, samples, events). Arguments have size 1 on the components'."""

    logits: Tensor
    components: TruncatedLogistic

    def log_prob(self, x: Tensor) -> Tensor:
        return (self.logits.log_softmax(-3) + self.components.log_prob(x)).logsumexp(-3)

    def cdf(self, x: Tensor) -> Tensor:
        return (self.logits.softmax(-3) * self.components.cdf(x)).sum(-3)
