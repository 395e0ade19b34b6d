"""The latent space, its standard normal prior, and proposal densities over it.

A point has a discrete `state`, which selects the active blocks of its coordinates. Every density is over the state
and the active coordinates, and ignores the others.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from chirpsift.infer.sampling.student_t import StudentTMixture
from chirpsift.types import Array, Indices

Rows = NDArray | slice
"""Indices, a boolean mask or a slice."""


class Points(NamedTuple):
    state: Indices  # (n,)
    x: Array  # (n, dimensions)

    def take(self, rows: Rows) -> "Points":
        return Points(self.state[rows], self.x[rows])


def concatenate_points(batches: Sequence[Points]) -> Points:
    return Points(np.concatenate([batch.state for batch in batches]), np.concatenate([batch.x for batch in batches]))


class Proposal(Protocol):
    def sample(self, count: int, rng: np.random.Generator) -> Points:
        """`count` points, or a random number of them if the proposal uses rejection."""

    def log_prob(self, points: Points) -> Array:
        """The log of the expected density of sampled points divided by `count`, (n,)."""


@runtime_checkable
class Adaptable(Protocol):
    def adapt_to_points(self, points: Points, weight: Array, rng: np.random.Generator) -> Proposal:
        """A proposal of the same type that is closer to the weighted points."""


def compute_normal_log_density(x: Array) -> Array:
    """Of a standard normal, elementwise."""
    return -0.5 * (x**2 + np.log(2 * np.pi))


@dataclass(frozen=True)
class LatentPrior:
    """A categorical prior over the states, and a standard normal over each state's active coordinates."""

    probability: Array  # (states,)
    active: NDArray[np.bool_]  # (states, dimensions)
    blocks: tuple[Indices, ...]  # a partition into nearly independent groups. Block 0 is active in every state

    @classmethod
    def from_dimensions(cls, dimensions: int) -> "LatentPrior":
        """One state and one block."""
        return cls(np.ones(1), np.ones((1, dimensions), bool), (np.arange(dimensions),))

    @property
    def dimensions(self) -> int:
        return self.active.shape[1]

    def sample(self, count: int, rng: np.random.Generator) -> Points:
        state = rng.choice(len(self.probability), count, p=self.probability)
        return Points(state, rng.standard_normal((count, self.dimensions)))

    def log_prob(self, points: Points) -> Array:
        log_density = (compute_normal_log_density(points.x) * self.active[points.state]).sum(1)
        with np.errstate(divide="ignore"):
            return np.log(self.probability)[points.state] + log_density

    def propose_differential_evolution(self, points: Points, step_scale: float, rng: np.random.Generator) -> Points:
        """Displace each point along the difference of two others in its state, in one block or in all."""
        x = points.x.copy()
        for state in np.unique(points.state):
            rows = np.flatnonzero(points.state == state)
            difference = points.x[rng.choice(rows, len(rows))] - points.x[rng.choice(rows, len(rows))]
            blocks = [block for block in self.blocks if self.active[state, block[0]]]
            block_index = rng.integers(len(blocks) + 1, size=len(rows))  # the last value selects all blocks
            for i, block in enumerate(blocks):
                difference[np.ix_((block_index != i) & (block_index != len(blocks)), block)] = 0
            x[rows] += difference * step_scale * np.exp(rng.normal(-0.5, 0.7, (len(rows), 1)))
        return Points(points.state.copy(), x)


@dataclass(frozen=True)
class Mixture:
    components: Sequence[Proposal]
    fractions: Sequence[float]  # the mixing probabilities

    def sample(self, count: int, rng: np.random.Generator) -> Points:
        counts = rng.multinomial(count, self.fractions)
        batches = [component.sample(n, rng) for component, n in zip(self.components, counts, strict=True) if n]
        points = concatenate_points(batches)
        return points.take(rng.permutation(len(points.state)))

    def log_prob(self, points: Points) -> Array:
        return np.logaddexp.reduce(self._compute_log_terms(points))

    def _compute_log_terms(self, points: Points) -> Array:
        return np.log(self.fractions)[:, None] + [component.log_prob(points) for component in self.components]

    def adapt_to_points(self, points: Points, weight: Array, rng: np.random.Generator) -> "Mixture":
        """One expectation-maximisation step, which updates the fractions and each major `Adaptable` component."""
        log_terms = self._compute_log_terms(points)
        with np.errstate(invalid="ignore"):  # a point may have zero density under every component
            responsibility = np.nan_to_num(np.exp(log_terms - np.logaddexp.reduce(log_terms))) * weight
        fractions = responsibility.sum(1) / responsibility.sum() + 0.03
        components = list(self.components)
        for i, component in enumerate(self.components):
            if isinstance(component, Adaptable) and fractions[i] > 0.2:
                components[i] = component.adapt_to_points(points, responsibility[i], rng)
        return Mixture(components, list(fractions / fractions.sum()))


@dataclass(frozen=True)
class FactorisedProposal:
    """In each state, a product of Student-t mixtures over a partition of the active coordinates."""

    dimensions: int
    probability: Array  # (states,)
    factors: Sequence[Sequence[tuple[Indices, StudentTMixture]]]  # per state, each factor's columns and density

    @classmethod
    def from_independent_blocks(
        cls, prior: LatentPrior, probability: Array, block_densities: Sequence[StudentTMixture]
    ) -> "FactorisedProposal":
        """One factor for each of `prior.blocks`, shared by all the states in which it is active."""
        pairs = list(zip(prior.blocks, block_densities, strict=True))
        factors = [[(block, density) for block, density in pairs if active[block[0]]] for active in prior.active]
        return cls(prior.dimensions, probability, factors)

    def widen_tails(self) -> "FactorisedProposal":
        widened = {id(density): density.widen_tails() for pairs in self.factors for _, density in pairs}
        factors = [[(columns, widened[id(density)]) for columns, density in pairs] for pairs in self.factors]
        return replace(self, factors=factors)

    def sample(self, count: int, rng: np.random.Generator) -> Points:
        states, x = rng.choice(len(self.probability), count, p=self.probability), np.zeros((count, self.dimensions))
        for state in np.unique(states):
            rows = np.flatnonzero(states == state)
            for columns, density in self.factors[state]:
                x[np.ix_(rows, columns)] = density.sample(len(rows), rng)
        return Points(states, x)

    def log_prob(self, points: Points) -> Array:
        with np.errstate(divide="ignore"):
            log_prob = np.log(self.probability)[points.state]
        for columns, density, is_used in self._distinct_factors:
            if len(rows := np.flatnonzero(is_used[points.state])):
                log_prob[rows] += density.log_prob(points.x[np.ix_(rows, columns)])
        return log_prob

    @cached_property
    def _distinct_factors(self) -> list[tuple[Indices, StudentTMixture, np.ndarray]]:
        """Each factor once, with a mask of the states that share it. Their number doubles with each optional block."""
        factors: dict[tuple[int, bytes], tuple[Indices, StudentTMixture, np.ndarray]] = {}
        for state in np.flatnonzero(self.probability):
            for columns, density in self.factors[state]:
                entry = columns, density, np.zeros(len(self.probability), bool)
                factors.setdefault((id(density), columns.tobytes()), entry)[2][state] = True
        return list(factors.values())
