"""Overdispersed versions of a proposal, which cover the scales between it and the prior."""

import numpy as np

from chirpsift.infer.sampling.proposals import FactorisedProposal, LatentPrior, Proposal
from chirpsift.infer.sampling.student_t import StudentTMixture

_INVERSE_TEMPERATURES = (0.3, 0.1, 0.01)  # on the path from the proposal, at 1, to the prior, at 0


def temper_proposal(prior: LatentPrior, proposal: Proposal, rng: np.random.Generator) -> Proposal:
    """Student-t densities on the geometric path from a Gaussian fit to `proposal` to the prior."""
    points = proposal.sample(300, rng)
    frequency = np.bincount(points.state, minlength=len(prior.probability)) / len(points.state)
    beta, blocks = np.array(_INVERSE_TEMPERATURES)[:, None, None], []
    for columns in prior.blocks:
        x = points.x[np.ix_(prior.active[points.state, columns[0]], columns)]
        if len(x) < 5 * len(columns):
            blocks.append(StudentTMixture.build_standard(len(columns)))
            continue
        fit = StudentTMixture.fit(x, np.ones(len(x)), 1, rng)  # robust: a few defensive draws do not set the covariance
        precision = np.linalg.inv(fit.cholesky[-1] @ fit.cholesky[-1].T)
        covariance = np.linalg.inv(beta * precision + (1 - beta) * np.eye(len(columns)))
        mean = beta * covariance @ precision @ fit.mean[-1]
        blocks.append(StudentTMixture(np.full(len(beta), 1 / len(beta)), mean, np.linalg.cholesky(covariance)))
    return FactorisedProposal.from_independent_blocks(prior, (frequency + prior.probability) / 2, blocks)
