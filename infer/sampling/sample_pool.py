"""The draws of all adaptation stages as one weighted sample, to which the next proposal is fitted."""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import logsumexp

from chirpsift.infer.sampling.proposals import Points, Proposal, concatenate_points
from chirpsift.infer.sampling.weighted_samples import WeightedSamples
from chirpsift.infer.sampling.weights import compute_ess
from chirpsift.types import Array

_EXACT_COUNT = 1000  # draws of largest weight that each stage retains with probability 1


@dataclass
class SamplePool:
    """Deterministic-mixture weights: the denominator is the sum of all stages' proposals.

    A draw with an extreme weight under its own proposal is therefore downweighted once a later proposal covers it.
    """

    rng: np.random.Generator
    proposals: list[tuple[Proposal, int]] = field(default_factory=list)  # each with its number of draws
    points: list[Points] = field(default_factory=list)
    log_target: list[Array] = field(default_factory=list)  # ln(prior * likelihood / retention probability)
    log_mixture: list[Array] = field(default_factory=list)  # ln of the sum over stages of draw count * proposal
    particles: list[WeightedSamples] = field(default_factory=list)  # one entry per SMC run

    def add_stage(self, draws: WeightedSamples, proposal: Proposal) -> None:
        if not len(draws):
            return
        for i, points in enumerate(self.points):
            self.log_mixture[i] = np.logaddexp(self.log_mixture[i], np.log(len(draws)) + proposal.log_prob(points))
        self.proposals.append((proposal, len(draws)))
        if draws.ess:
            # Draws below the threshold are retained in proportion to their weights, and reweighted.
            log_threshold = np.sort(draws.log_weight[np.isfinite(draws.log_weight)])[-_EXACT_COUNT:][0]
            log_retention = np.minimum(draws.log_weight - log_threshold, 0)
            rows = np.flatnonzero(np.log(self.rng.random(len(draws))) < log_retention)
            self.points.append(draws.points.take(rows))
            log_probs = [stage_proposal.log_prob(self.points[-1]) for stage_proposal, _ in self.proposals]
            self.log_target.append((draws.log_weight[rows] - log_retention[rows]) + log_probs[-1])
            self.log_mixture.append(logsumexp(log_probs, 0, np.array([[count] for _, count in self.proposals])))

    def __bool__(self) -> bool:
        return bool(self.points) or any(run.ess for run in self.particles)

    def compute_weighted_points(self) -> tuple[Points, Array]:
        """Combine the draws and each SMC run in proportion to their ESS, reduced for any with a much lower evidence."""
        groups = [(run.points, run.log_weight - np.log(len(run)), len(run) / 3) for run in self.particles if run.ess]
        if self.points:
            log_weight = np.concatenate(self.log_target) - np.concatenate(self.log_mixture)
            ess = compute_ess(np.exp(log_weight - log_weight.max()))
            groups.append((concatenate_points(self.points), log_weight, ess))
        max_log_evidence = max(logsumexp(w) for _, w, _ in groups)
        log_weight = np.concatenate([w + np.log(ess) - max(logsumexp(w), max_log_evidence - 1) for _, w, ess in groups])
        # Weights that would underflow are compressed instead, since `truncate_importance_weights` needs their order.
        deficit = log_weight.max() - log_weight
        weight = np.exp(-np.minimum(deficit, 100) - np.log1p(np.maximum(deficit - 100, 0)))
        return concatenate_points([points for points, _, _ in groups]), weight
