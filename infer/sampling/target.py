"""The distribution to sample: a prior, a likelihood, a deadline and optional hooks for adaptation."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple

import numpy as np

from chirpsift.infer.sampling.deadline import is_past
from chirpsift.infer.sampling.proposals import LatentPrior, Points, Proposal
from chirpsift.infer.sampling.student_t import StudentTMixture
from chirpsift.infer.sampling.surrogate import FeatureFunction
from chirpsift.infer.sampling.weighted_samples import AuxiliaryT, WeightedSamples
from chirpsift.progress import Progress, ignore_progress
from chirpsift.types import Array


class LikelihoodOutput(NamedTuple, Generic[AuxiliaryT]):
    log_likelihood: Array  # (n,): of the likelihood or an unbiased estimate. NaN if skipped at the deadline
    auxiliary: AuxiliaryT  # stored with each draw


Likelihood = Callable[[Points, np.random.Generator, Array | None], LikelihoodOutput[AuxiliaryT]]
"""The third argument is ln(prior / proposal), or None. An estimator may be more precise where it is large."""


@dataclass(frozen=True)
class Target(Generic[AuxiliaryT]):
    prior: LatentPrior
    likelihood: Likelihood[AuxiliaryT]
    deadline: float = np.inf  # on `time.monotonic`
    progress: Progress = ignore_progress
    # The hooks that take a list receive every sample so far whose ESS is positive.
    # This one returns a density for each of `prior.blocks[1:]`.
    propose_optional_blocks: Callable[[list[WeightedSamples[AuxiliaryT]]], list[StudentTMixture]] | None = None
    # This one receives weighted points before each refit.
    tune_likelihood: Callable[[Points, Array, np.random.Generator], None] | None = None
    # This one defines the surrogate's inputs. None disables screening.
    build_features: Callable[[list[WeightedSamples[AuxiliaryT]]], FeatureFunction] | None = None
    likelihood_cost: int = 25  # per point, in surrogate evaluations

    def is_past_deadline(self) -> bool:
        return is_past(self.deadline)

    def evaluate_points(
        self, points: Points, log_proposal: Array, rng: np.random.Generator, weighted: bool
    ) -> WeightedSamples[AuxiliaryT]:
        """With `weighted` false the likelihood treats all points alike, as a Markov kernel requires."""
        log_ratio = self.prior.log_prob(points) - log_proposal
        log_likelihood, auxiliary = self.likelihood(points, rng, log_ratio if weighted else None)
        return WeightedSamples(points, log_likelihood + log_ratio, auxiliary)

    def draw_samples(
        self, proposal: Proposal, count: int, rng: np.random.Generator, weighted: bool = True
    ) -> WeightedSamples[AuxiliaryT]:
        """`count` importance samples; `count` on average if `proposal` screens; fewer if the deadline passes."""
        points = proposal.sample(count, rng)
        sampled_count = len(points.state)
        draws = self.evaluate_points(points, proposal.log_prob(points) + np.log(count / sampled_count), rng, weighted)
        return replace(draws.take(np.flatnonzero(~np.isnan(draws.log_weight))), is_screened=sampled_count != count)
