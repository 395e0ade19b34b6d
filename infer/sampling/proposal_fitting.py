"""Proposals fitted to weighted points, and broader variants of such a fit."""

from collections.abc import Sequence

import numpy as np

from chirpsift.infer.sampling.proposals import FactorisedProposal, LatentPrior, Mixture, Points, Proposal
from chirpsift.infer.sampling.student_t import StudentTMixture
from chirpsift.infer.sampling.weights import compute_ess, truncate_importance_weights
from chirpsift.types import Array

_MAX_COMPONENT_COUNT = 24


def fit_proposal(
    prior: LatentPrior, points: Points, weight: Array, rng: np.random.Generator
) -> FactorisedProposal | Mixture:
    """A fit with independent blocks, mixed with a joint fit of all blocks in each state whose ESS allows one."""
    truncated = truncate_importance_weights(weight, 15 * max(map(len, prior.blocks)))
    excess_weight = (weight / weight.sum() - truncated / truncated.sum()).clip(min=0)
    probability = np.bincount(points.state, truncated, len(prior.probability)) / truncated.sum()
    block_densities = []
    for columns in prior.blocks:
        rows = prior.active[points.state, columns[0]] & (truncated > 0)
        if rows.sum() < 3 * len(columns):
            block_densities.append(StudentTMixture.build_standard(len(columns)))
        else:
            block_weight = truncate_importance_weights(truncated[rows], 5 * len(columns))
            x = points.x[np.ix_(rows, columns)]
            density = StudentTMixture.fit(x, block_weight, _MAX_COMPONENT_COUNT, rng)
            block_densities.append(density.add_kernels(x, block_weight, excess_weight[rows]))
    independent = FactorisedProposal.from_independent_blocks(prior, probability, block_densities)

    joint_factors, has_joint_fit = list(independent.factors), False
    for state, factors in enumerate(independent.factors):
        rows, columns = (points.state == state) & (truncated > 0), np.flatnonzero(prior.active[state])
        if len(factors) > 1 and compute_ess(truncated[rows]) > 4 * len(columns):
            density = StudentTMixture.fit(points.x[np.ix_(rows, columns)], truncated[rows], _MAX_COMPONENT_COUNT, rng)
            joint_factors[state], has_joint_fit = [(columns, density)], True
    if not has_joint_fit:
        return independent
    return Mixture([independent, FactorisedProposal(prior.dimensions, probability, joint_factors)], [0.45, 0.55])


def widen_proposal(fitted: Proposal) -> Proposal:
    """A result of `fit_proposal`, with heavier tails."""
    if isinstance(fitted, Mixture):
        return Mixture([widen_proposal(component) for component in fitted.components], fitted.fractions)
    assert isinstance(fitted, FactorisedProposal)
    return fitted.widen_tails()


def build_neighbour_state_proposal(
    prior: LatentPrior, fitted: FactorisedProposal | Mixture, alternatives: Sequence[StudentTMixture]
) -> FactorisedProposal:
    """A result of `fit_proposal`, with one optional block activated or relocated.

    `alternatives` has a density for each optional block, that is for `prior.blocks[1:]`.
    """
    independent = fitted.components[0] if isinstance(fitted, Mixture) else fitted
    assert isinstance(independent, FactorisedProposal)
    is_active = prior.active[:, [block[0] for block in prior.blocks]]  # (states, blocks)
    added_count, removes_block = (is_active[:, None] < is_active).sum(-1), (is_active[:, None] > is_active).any(-1)
    transition = np.select([added_count == 0, added_count == 1], [0.3, 1]) * ~removes_block
    probability = independent.probability @ transition * (prior.probability > 0)
    required, *optional = (density for _, density in independent.factors[int(is_active.sum(1).argmax())])
    active_probability = (independent.probability @ is_active)[1:].clip(0.01, 0.7)
    mixed = [
        StudentTMixture.from_mixtures([density, alternative], [p, 1 - p])
        for density, alternative, p in zip(optional, alternatives, active_probability, strict=True)
    ]
    return FactorisedProposal.from_independent_blocks(prior, probability / probability.sum(), [required, *mixed])
