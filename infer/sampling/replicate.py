"""An independent adaptation run from an overdispersed start, which tests a proposal for missing modes."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist

from chirpsift.infer.sampling.proposal_fitting import fit_proposal
from chirpsift.infer.sampling.proposals import (
    FactorisedProposal,
    LatentPrior,
    Mixture,
    Points,
    Proposal,
    concatenate_points,
)
from chirpsift.infer.sampling.smc import PARTICLE_COUNT, run_smc
from chirpsift.infer.sampling.student_t import StudentTMixture
from chirpsift.infer.sampling.target import Target
from chirpsift.infer.sampling.tempering import temper_proposal
from chirpsift.infer.sampling.weighted_samples import WeightedSamples
from chirpsift.types import Array, Indices

_STAGE_FRACTIONS = (0.34, 0.22, 0.22, 0.22)  # of the draws
_MIN_DRAW_COUNT = 1000
_START_FRACTIONS = (0.2, 0.4, 0.4)  # of the initial proposal, its tempered versions and the prior
_KERNEL_FRACTION = 0.65  # of the later stages
_KERNEL_COUNT, _MAX_CANDIDATE_COUNT = 6, 1000
_NEGLIGIBLE_WEIGHT = 1e-5


@dataclass(frozen=True)
class Replicate:
    stages: list[tuple[Proposal, WeightedSamples]]  # each proposal with its draws
    particles: list[WeightedSamples]  # from SMC

    def estimate_log_missed_evidence(self, proposal: Proposal, log_max_weight: float) -> float:
        """The log evidence of the region where a draw from `proposal` has a log weight above `log_max_weight`.

        Early stages may not have reached that region, so this is the largest of the stages' own estimates.
        """
        subsets = [draws.take(np.flatnonzero(draws.weight > _NEGLIGIBLE_WEIGHT)) for _, draws in self.stages]
        if not any(map(len, subsets)):
            return -math.inf
        points = concatenate_points([subset.points for subset in subsets])  # each call of log_prob has a fixed cost
        log_probs = np.split(proposal.log_prob(points), np.cumsum([len(subset) for subset in subsets])[:-1])
        estimates = []
        for (stage_proposal, draws), subset, log_prob in zip(self.stages, subsets, log_probs, strict=True):
            if len(subset):
                is_missed = subset.log_weight + stage_proposal.log_prob(subset.points) - log_prob > log_max_weight
                estimates.append(np.logaddexp.reduce(subset.log_weight[is_missed]) - math.log(len(draws)))
        return float(max(estimates))


def run_replicate(
    target: Target, initial: Proposal, draw_count: int, use_smc: bool, rng: np.random.Generator
) -> Replicate:
    """Population Monte Carlo with about `draw_count` draws. It shares only `initial` with any other run.

    Each later stage mixes a fit to the previous one's weighted draws with kernels on its local maxima. The weights
    alone would abandon a mode of which only the tail has been drawn.
    """
    prior, replicate = target.prior, Replicate([], [])
    proposal: Proposal = Mixture([initial, temper_proposal(prior, initial, rng), prior], _START_FRACTIONS)
    if use_smc and (particles := run_smc(target, proposal, PARTICLE_COUNT // 2, 0.5, rng)).ess:
        replicate.particles.append(particles)
        proposal = Mixture([fit_proposal(prior, particles.points, particles.weight, rng), proposal], [0.5, 0.5])
    maxima, log_density = Points(np.empty(0, int), np.empty((0, prior.dimensions))), np.empty(0)
    for stage, fraction in enumerate(_STAGE_FRACTIONS, 1):
        draws = target.draw_samples(proposal, int(fraction * max(draw_count, _MIN_DRAW_COUNT)), rng)
        replicate.stages.append((proposal, draws))
        if stage == len(_STAGE_FRACTIONS) or target.is_past_deadline():
            break
        if np.count_nonzero(draws.weight) > 2 * prior.dimensions:
            points = concatenate_points([maxima, draws.points])
            log_density = np.append(log_density, draws.log_weight + proposal.log_prob(draws.points))
            rows, kernels = _fit_kernels_to_maxima(prior, points, log_density)
            maxima, log_density = points.take(rows), log_density[rows]
            fitted = fit_proposal(prior, draws.points, draws.weight, rng)
            proposal = Mixture([kernels, fitted], [_KERNEL_FRACTION, 1 - _KERNEL_FRACTION])
    return replicate


def _fit_kernels_to_maxima(prior: LatentPrior, points: Points, log_density: Array) -> tuple[Indices, Proposal]:
    """The rows that exceed the largest numbers of their nearest neighbours, and a kernel around each.

    A kernel has the covariance of its neighbours, so it contracts as successive stages concentrate.
    """
    log_density = log_density - prior.log_prob(points)  # likelihoods are comparable between states
    rows = np.argsort(-log_density)[: min(_MAX_CANDIDATE_COUNT, np.isfinite(log_density).sum())]
    state, x = points.state[rows], (points.x * prior.active[points.state])[rows]
    distance = cdist(x, x, "sqeuclidean")
    distance_to_higher = np.where(np.tri(len(rows), k=-1, dtype=bool), distance, np.inf).min(1)
    centres = np.argsort(-(distance < distance_to_higher[:, None]).sum(1), kind="stable")[:_KERNEL_COUNT]
    kernels = []
    for centre in centres:
        columns = np.flatnonzero(prior.active[state[centre]])
        offsets = (x[np.argsort(distance[centre])[1 : 2 * len(columns) + 1]] - x[centre])[:, columns]
        covariance = offsets.T @ offsets / len(offsets)
        cholesky = np.linalg.cholesky(0.4 * (covariance + np.diag(np.diag(covariance) + 1e-12)))
        kernel = StudentTMixture(np.ones(1), x[centre, columns][None], cholesky[None])
        probability = np.eye(len(prior.probability))[state[centre]]
        kernels.append(FactorisedProposal(prior.dimensions, probability, [[(columns, kernel)]] * len(probability)))
    return rows[centres], Mixture(kernels, [1 / len(kernels)] * len(kernels))
