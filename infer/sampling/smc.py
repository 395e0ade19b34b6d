"""Sequential Monte Carlo with adaptive tempering. Its particles only serve to fit proposals."""

from dataclasses import replace

import numpy as np
from scipy.optimize import brentq

from chirpsift.infer.sampling.proposal_fitting import fit_proposal
from chirpsift.infer.sampling.proposals import Proposal
from chirpsift.infer.sampling.sample_pool import SamplePool
from chirpsift.infer.sampling.target import Target
from chirpsift.infer.sampling.weighted_samples import AuxiliaryT, WeightedSamples
from chirpsift.infer.sampling.weights import compute_ess
from chirpsift.types import Array

PARTICLE_COUNT = 500
_MAX_MOVES = 24  # Metropolis steps per temperature


def run_smc(
    target: Target[AuxiliaryT], start: Proposal, particle_count: int, moved_fraction: float, rng: np.random.Generator
) -> WeightedSamples[AuxiliaryT]:
    """Particles tempered along start^(1 - beta) * posterior^beta, and moved until `moved_fraction` are new.

    Every log weight is the log evidence, or -inf if the deadline passed before beta = 1.
    """
    draws = target.draw_samples(start, 6 * particle_count, rng, weighted=False)
    beta, log_evidence = 0.0, 0.0
    while beta < 1 and draws.ess > 0 and not target.is_past_deadline():
        target.progress(f"Annealing, at {beta:.2g}", 0)
        step = _choose_temperature_step(draws.log_weight, 1 - beta, particle_count / 2)
        tempered = WeightedSamples(draws.points, step * draws.log_weight, draws.auxiliary)
        beta, log_evidence = 1 if step == 1 - beta else beta + step, log_evidence + tempered.log_evidence
        independence_proposal = fit_proposal(target.prior, draws.points, tempered.weight, rng)
        resampled = draws.take(tempered.resample(particle_count, rng))
        draws = _move_particles(target, resampled, start, beta, independence_proposal, moved_fraction, rng)
    return WeightedSamples(draws.points, np.full(len(draws), log_evidence if beta == 1 else -np.inf), draws.auxiliary)


def run_multistart_smc(
    target: Target[AuxiliaryT], starts: list[Proposal], rng: np.random.Generator
) -> WeightedSamples[AuxiliaryT] | None:
    """Equally weighted particles from one SMC run per start. None if no run finished before the deadline."""
    runs = [run_smc(target, start, 2 * PARTICLE_COUNT // len(starts), 0.75, rng) for start in starts]
    if not (pool := SamplePool(rng, particles=[run for run in runs if run.ess])):
        return None
    particles = sum(pool.particles[1:], pool.particles[0])
    reweighted = replace(particles, log_weight=np.log(pool.compute_weighted_points()[1]))
    return particles.take(reweighted.resample(len(particles), rng))


def _move_particles(
    target: Target,
    draws: WeightedSamples,
    start: Proposal,
    beta: float,
    independence_proposal: Proposal,
    moved_fraction: float,
    rng: np.random.Generator,
) -> WeightedSamples:
    """Metropolis-Hastings steps that alternate between `independence_proposal` and differential evolution."""
    count = len(draws)
    log_start, move_counts, step_scale = start.log_prob(draws.points), np.zeros(count), 0.5
    for step in range(_MAX_MOVES):
        is_independent = step % 2 == 0
        if is_independent:
            proposed = independence_proposal.sample(count, rng)
            log_hastings = independence_proposal.log_prob(draws.points) - independence_proposal.log_prob(proposed)
        else:
            proposed = target.prior.propose_differential_evolution(draws.points, step_scale, rng)
            log_hastings = np.zeros(count)
        new_log_start = start.log_prob(proposed)
        new = target.evaluate_points(proposed, new_log_start, rng, weighted=False)
        with np.errstate(invalid="ignore"):
            log_acceptance = new_log_start - log_start + beta * (new.log_weight - draws.log_weight) + log_hastings
            accepted = np.log(rng.random(count)) < log_acceptance
        draws = (draws + new).take(np.arange(count) + count * accepted)
        log_start[accepted] = new_log_start[accepted]
        move_counts += accepted * (1 if is_independent else 0.4)
        step_scale *= 1 if is_independent else np.exp(2 * (accepted.mean() - 0.25))
        if (step >= 3 and np.mean(move_counts >= 0.8) > moved_fraction) or target.is_past_deadline():
            break
    return draws


def _choose_temperature_step(log_ratio: Array, max_step: float, min_ess: float) -> float:
    """The largest step in beta that leaves an ESS of `min_ess`, or of half the number of finite weights."""
    finite = log_ratio[np.isfinite(log_ratio)] - log_ratio.max()

    def compute_excess_ess(log_step: float) -> float:
        return compute_ess(np.exp(np.exp(log_step) * finite)) - min(min_ess, len(finite) / 2)

    if compute_excess_ess(np.log(max_step)) >= 0:
        return max_step
    return float(np.exp(brentq(compute_excess_ess, -60, np.log(max_step), xtol=0.01)))
