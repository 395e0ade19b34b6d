"""A proposal that oversamples a base proposal, and accepts draws according to a surrogate of the likelihood.

The acceptance probability is known exactly, so an inaccurate surrogate lowers the efficiency and adds no bias.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq

from chirpsift.infer.sampling.deadline import is_past
from chirpsift.infer.sampling.proposal_fitting import fit_proposal, widen_proposal
from chirpsift.infer.sampling.proposals import LatentPrior, Mixture, Points, Proposal, concatenate_points
from chirpsift.infer.sampling.weights import truncate_importance_weights
from chirpsift.types import Array, Indices

Surrogate = Callable[[Points], Array]
"""A deterministic approximation of ln L."""

_ACCEPTANCE_EXPONENT = 0.8  # of the surrogate's importance weight
_CANDIDATE_COUNT, _CHUNK_SIZE = 24000, 4000  # draws for each refit, and in memory at a time
_REFIT_COUNT = 2  # of the base proposal to the surrogate posterior
_SURROGATE_POINT_COUNT, _POSTERIOR_POINT_COUNT = 4000, 1200  # in a refit, from each posterior
_MIN_RESAMPLING_ESS = 1200
_INVERSE_TEMPERATURE = 0.7  # of the surrogate posterior and of the state probabilities, so that a fit covers them
_METROPOLIS_STEPS = 6


@dataclass(frozen=True)
class ScreenedProposal:
    """`sample` returns about `count` points. `log_prob` is the log of their expected density divided by `count`."""

    prior: LatentPrior
    surrogate: Surrogate
    base: Proposal
    oversampling: int  # candidates per requested draw
    log_weight_threshold: float  # the surrogate's log weight above which every candidate is accepted

    def _screen_points(self, points: Points) -> tuple[Array, Array]:
        """The base proposal's log density, and the log acceptance probability."""
        log_base = self.base.log_prob(points)
        log_weight = _estimate_log_weight(self.prior, self.surrogate, points, log_base)
        return log_base, _compute_log_acceptance(log_weight, self.log_weight_threshold)

    def sample(self, count: int, rng: np.random.Generator) -> Points:
        batches, candidate_count = [], count * self.oversampling
        for start in range(0, candidate_count, _CHUNK_SIZE):
            points = self.base.sample(min(_CHUNK_SIZE, candidate_count - start), rng)
            batches.append(points.take(np.log(rng.random(len(points.state))) < self._screen_points(points)[1]))
        return concatenate_points(batches)

    def log_prob(self, points: Points) -> Array:
        return np.add(*self._screen_points(points)) + np.log(self.oversampling)


def build_screened_proposal(
    prior: LatentPrior,
    surrogate: Surrogate,
    points: Points,
    weight: Array,
    extra_proposals: Sequence[Proposal],
    oversampling: int,
    rng: np.random.Generator,
    deadline: float = np.inf,
) -> ScreenedProposal | None:
    """Fit the base proposal to the weighted points, then also to the surrogate posterior, and set the threshold.

    The first candidates also come from `extra_proposals`. Returns None if too few candidates have a finite surrogate
    weight, or if `deadline` passes.
    """
    state_weight = (np.bincount(points.state, weight, len(prior.probability)) / weight.sum()) ** _INVERSE_TEMPERATURE
    points = points.take(_resample_by_state(points.state, weight, state_weight, 2 * _POSTERIOR_POINT_COUNT, rng))
    fractions = np.array([2, *[1] * len(extra_proposals)]) / (2 + len(extra_proposals))
    base: Proposal = Mixture([_fit_base_proposal(prior, points, rng), *extra_proposals], list(fractions))
    for remaining_count in range(_REFIT_COUNT, -1, -1):
        if is_past(deadline):
            return None
        chunk_count = _CANDIDATE_COUNT // _CHUNK_SIZE if remaining_count else 2
        chunks = [base.sample(_CHUNK_SIZE, rng) for _ in range(chunk_count)]
        log_weight = np.concatenate(
            [_estimate_log_weight(prior, surrogate, chunk, base.log_prob(chunk)) for chunk in chunks]
        )
        finite = log_weight[np.isfinite(log_weight)]
        if len(finite) <= 2 * len(log_weight) / oversampling:
            return None
        if remaining_count:
            candidates = concatenate_points(chunks)
            tempered = np.exp(_INVERSE_TEMPERATURE * (log_weight - finite.max()))
            rows = _resample_by_state(candidates.state, tempered, state_weight, _SURROGATE_POINT_COUNT, rng)
            resampled = concatenate_points([candidates.take(rows), points.take(slice(_POSTERIOR_POINT_COUNT))])
            base = _fit_base_proposal(prior, _run_metropolis(prior, surrogate, resampled, rng), rng)

    def compute_excess_count(threshold: float) -> float:
        return np.exp(_compute_log_acceptance(finite, threshold)).sum() - len(log_weight) / oversampling

    threshold = brentq(compute_excess_count, finite.min(), finite.max() + 20, xtol=0.01)
    return ScreenedProposal(prior, surrogate, base, oversampling, threshold)


def _estimate_log_weight(prior: LatentPrior, surrogate: Surrogate, points: Points, log_base: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(surrogate(points) + prior.log_prob(points) - log_base, nan=-np.inf, neginf=-np.inf)


def _compute_log_acceptance(log_weight: Array, threshold: float) -> Array:
    return _ACCEPTANCE_EXPONENT * np.minimum(log_weight - threshold, 0)


def _fit_base_proposal(prior: LatentPrior, resampled: Points, rng: np.random.Generator) -> Proposal:
    """A heavy-tailed fit to the distinct points, each weighted by its multiplicity."""
    _, rows, counts = np.unique(resampled.x[:, 0], return_index=True, return_counts=True)
    return widen_proposal(fit_proposal(prior, resampled.take(rows), counts.astype(float), rng))


def _run_metropolis(prior: LatentPrior, surrogate: Surrogate, points: Points, rng: np.random.Generator) -> Points:
    """Move `points` in place under the tempered surrogate, so that duplicates of one draw disperse over its mode."""

    def compute_log_density(points: Points) -> Array:
        return _INVERSE_TEMPERATURE * surrogate(points) + prior.log_prob(points)

    log_density, step_scale = compute_log_density(points), 0.4
    for _ in range(_METROPOLIS_STEPS):
        proposed = prior.propose_differential_evolution(points, step_scale, rng)
        new_log_density = compute_log_density(proposed)
        accepted = np.log(rng.random(len(log_density))) + log_density < new_log_density
        points.x[accepted], log_density[accepted] = proposed.x[accepted], new_log_density[accepted]
        step_scale *= np.exp(2 * (accepted.mean() - 0.35))
    return points


def _resample_by_state(
    states: Indices, weight: Array, state_weight: Array, count: int, rng: np.random.Generator
) -> Indices:
    """Truncate the weights within each state: a common cap would underweight the states of lowest efficiency."""
    probability = np.zeros(len(weight))
    for state in np.unique(states[weight > 0]):
        min_ess = _MIN_RESAMPLING_ESS * state_weight[state] / state_weight.sum()
        truncated = truncate_importance_weights(weight * (states == state), min_ess)
        probability += state_weight[state] * truncated / truncated.sum()
    return rng.choice(len(probability), count, p=probability / probability.sum())
