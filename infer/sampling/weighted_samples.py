"""Importance samples, each with an opaque record from the likelihood."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, Protocol, Self, TypeVar

import numpy as np
from scipy.special import logsumexp

from chirpsift.infer.sampling.proposals import Points, Rows, concatenate_points
from chirpsift.infer.sampling.weights import compute_ess, resample_systematically
from chirpsift.types import Array, Indices


class Auxiliary(Protocol):
    """Per-point output of a likelihood besides its value. The sampler only selects and concatenates its rows."""

    def take(self, rows: Rows) -> Self: ...

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self: ...


class NoAuxiliary:
    """The `Auxiliary` of a likelihood that has no other output."""

    def take(self, rows: Rows) -> Self:
        return self

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        return cls()


AuxiliaryT = TypeVar("AuxiliaryT", bound=Auxiliary)


@dataclass(frozen=True)
class WeightedSamples(Generic[AuxiliaryT]):
    points: Points
    log_weight: Array  # ln(prior * likelihood / proposal). Draws with -inf still count in the evidence's mean
    auxiliary: AuxiliaryT
    is_screened: bool = False  # if so, the number of draws is random

    def __len__(self) -> int:
        return len(self.log_weight)

    def take(self, rows: Rows) -> "WeightedSamples[AuxiliaryT]":
        return WeightedSamples(self.points.take(rows), self.log_weight[rows], self.auxiliary.take(rows))

    def __add__(self, other: "WeightedSamples[AuxiliaryT]") -> "WeightedSamples[AuxiliaryT]":
        return WeightedSamples(
            concatenate_points([self.points, other.points]),
            np.concatenate([self.log_weight, other.log_weight]),
            self.auxiliary.concatenate([self.auxiliary, other.auxiliary]),
            self.is_screened or other.is_screened,
        )

    @cached_property
    def weight(self) -> Array:
        """Normalised to sum to 1, unless all are 0."""
        return np.exp(self.log_weight - np.nan_to_num(logsumexp(self.log_weight)))

    @cached_property
    def ess(self) -> float:
        return compute_ess(self.weight)

    @property
    def log_evidence(self) -> float:
        return float(logsumexp(self.log_weight) - np.log(len(self)))

    @property
    def log_evidence_error(self) -> float:
        """The standard error. A random number of draws adds its Poisson variance."""
        return float(np.sqrt(max(1 / self.ess - (not self.is_screened) / len(self), 0))) if self.ess else np.inf

    def resample(self, count: int, rng: np.random.Generator) -> Indices:
        """`count` row indices by systematic resampling, in random order."""
        return resample_systematically(self.weight, count, rng)
