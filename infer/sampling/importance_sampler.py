"""Adaptive importance sampling whose evidence comes from draws with a proposal and a count fixed in advance.

Stopping as soon as the running ESS reaches its target favours samples that lack the rare large weights, and so
underestimates the evidence. docs/sampler.md describes the algorithm.
"""

import math
from dataclasses import dataclass, replace
from typing import Generic, Literal

import numpy as np

from chirpsift.infer.sampling.adaptive_proposal import MIN_FIT_ESS, AdaptiveProposal
from chirpsift.infer.sampling.pareto import has_heavy_tail
from chirpsift.infer.sampling.proposals import Proposal
from chirpsift.infer.sampling.replicate import Replicate, run_replicate
from chirpsift.infer.sampling.target import Target
from chirpsift.infer.sampling.weighted_samples import AuxiliaryT, WeightedSamples

_MIN_PILOT_SIZE, _MAX_PILOT_SIZE = 1000, 2000  # for the initial proposal
_MAX_BATCH_COST = 250_000  # in surrogate evaluations, between two checks of the deadline
_MIN_EFFICIENCY = 0.22  # of the initial proposal: below it a refit is cheaper than more draws
_REFIT_COST = 3500  # in draws, with its pilot
_COUNT_MARGIN = 1.1
_MIN_FINAL_FRACTION = 0.7  # of the target ESS, that the final draws are sized to reach without the pilot
_REPLICATE_FRACTION = 0.2  # of the main run's draws
_MAX_REPLICATES = 4
_MAX_TAIL_REFITS = 4
MAX_DRAW_COUNT = 2_000_000  # stored by one run, over all its stages, which bounds the memory

StopReason = Literal["converged", "deadline", "draw_limit"]


@dataclass(frozen=True)
class SamplerOutput(Generic[AuxiliaryT]):
    draws: WeightedSamples[AuxiliaryT]  # from one proposal, with weights whose mean is the evidence
    log_evidence_error: float
    initial_draws: WeightedSamples[AuxiliaryT]  # from the initial proposal
    steps: list[str]  # of adaptation, in order
    missed_fraction: float = 0.0  # of the posterior, if the last replicate disagreed
    stop_reason: StopReason = "converged"  # otherwise a limit chose the number of draws, or prevented a check


def run_importance_sampler(
    target: Target[AuxiliaryT], initial: Proposal, target_ess: float, rng: np.random.Generator
) -> SamplerOutput[AuxiliaryT]:
    """At least `target_ess` effective samples, or the best stage so far if a limit is reached."""
    run = AdaptiveProposal(target, initial, target_ess, rng)
    replicate_count, tail_refit_count, is_checked, missed_fraction = 0, 0, False, 0.0
    while True:
        draws = _draw_pilot(run)
        is_usable = run.is_well_fitted and not _is_refit_cheaper(run, draws)
        is_heavy_tailed = is_usable and tail_refit_count < _MAX_TAIL_REFITS and has_heavy_tail(draws)
        if is_usable and not is_heavy_tailed and not is_checked and not target.is_past_deadline():
            replicate, missed_fraction = _check_with_replicate(run, draws)
            replicate_count += 1
            is_checked = missed_fraction == 0 or replicate_count == _MAX_REPLICATES
            is_usable = missed_fraction == 0
            run.include_samples(replicate.stages, replicate.particles)
        if is_usable and not is_heavy_tailed and not target.is_past_deadline():
            final = _draw_batches(run, _choose_final_count(run, draws))
            draws = _extend_to_target_ess(run, draws + final)
            is_heavy_tailed = tail_refit_count < _MAX_TAIL_REFITS and has_heavy_tail(draws)
            if draws.ess >= target_ess and not is_heavy_tailed and not target.is_past_deadline():
                scaled = replace(draws, log_weight=draws.log_weight + final.log_evidence - draws.log_evidence)
                initial_draws = run.stages[0][1] if run.stages else draws
                # The larger sample is likelier to contain the rare weights that dominate the variance.
                error = max(final.log_evidence_error, draws.log_evidence_error * math.sqrt(len(draws) / len(final)))
                return SamplerOutput(scaled, error, initial_draws, run.steps, missed_fraction)
        run.record_stage(draws)
        tail_refit_count += is_heavy_tailed
        if not _is_exhausted(run):
            if run.needs_smc():
                run.add_smc_run()
            run.refit_proposal()
        if _is_exhausted(run):
            best = _select_best_stage(run)
            stop_reason: StopReason = "deadline" if target.is_past_deadline() else "draw_limit"
            initial_draws = run.stages[0][1]
            return SamplerOutput(best, best.log_evidence_error, initial_draws, run.steps, missed_fraction, stop_reason)


def _is_exhausted(run: AdaptiveProposal, unrecorded_count: int = 0) -> bool:
    return run.target.is_past_deadline() or run.draw_count + unrecorded_count >= MAX_DRAW_COUNT


def _draw_batches(run: AdaptiveProposal, count: int) -> WeightedSamples:
    """`count` draws from the current proposal, or fewer if the deadline passes."""
    target = run.target
    batch_count = math.ceil(count * target.likelihood_cost / _MAX_BATCH_COST)
    batches: list[WeightedSamples] = []
    while len(batches) < batch_count and not (batches and target.is_past_deadline()):
        batches.append(target.draw_samples(run.proposal, math.ceil(count / batch_count), run.rng))
        target.progress("Sampling", min(sum(batch.ess for batch in batches) / run.target_ess, 1))
    return sum(batches[1:], batches[0])


def _draw_pilot(run: AdaptiveProposal) -> WeightedSamples:
    """Draws that measure the current proposal's efficiency. Half of them suffice if it is efficient."""
    size = min(np.clip(3 * run.target_ess, _MIN_PILOT_SIZE, _MAX_PILOT_SIZE) * 1.5 ** len(run.stages), 20_000)
    draws = _draw_batches(run, int(size / 2))
    is_efficient = run.is_well_fitted and draws.ess >= 2 * MIN_FIT_ESS and not _is_refit_cheaper(run, draws)
    if (is_efficient and not has_heavy_tail(draws)) or run.target.is_past_deadline():
        return draws
    return draws + _draw_batches(run, int(size / 2))


def _estimate_draw_count(draws: WeightedSamples, ess: float) -> float:
    """The number of draws like these that give `ess` effective samples."""
    return ess * len(draws) / draws.ess if draws.ess else math.inf


def _is_refit_cheaper(run: AdaptiveProposal, draws: WeightedSamples) -> bool:
    """Whether a refit costs less than more draws. Each refit so far makes a gain from another less likely."""
    remaining_count = _estimate_draw_count(draws, run.target_ess - draws.ess)
    return remaining_count > max(run.target_ess / _MIN_EFFICIENCY, _REFIT_COST) + 2 * run.draw_count + len(draws)


def _choose_final_count(run: AdaptiveProposal, pilot: WeightedSamples) -> int:
    ess = max(_COUNT_MARGIN * run.target_ess - pilot.ess, _MIN_FINAL_FRACTION * run.target_ess, pilot.ess)
    return _limit_draw_count(run, pilot, math.ceil(_estimate_draw_count(pilot, ess)))


def _limit_draw_count(run: AdaptiveProposal, unrecorded: WeightedSamples, count: int) -> int:
    return min(count, max(MAX_DRAW_COUNT - run.draw_count - len(unrecorded), _MIN_PILOT_SIZE))


def _extend_to_target_ess(run: AdaptiveProposal, draws: WeightedSamples) -> WeightedSamples:
    """More posterior samples, unless a refit is cheaper. The evidence does not use them."""
    while draws.ess < run.target_ess and not _is_refit_cheaper(run, draws) and not _is_exhausted(run, len(draws)):
        count = _estimate_draw_count(draws, _COUNT_MARGIN * run.target_ess - draws.ess)
        draws += _draw_batches(run, _limit_draw_count(run, draws, int(np.clip(count, 50, 2 * len(draws)))))
    return draws


def _check_with_replicate(run: AdaptiveProposal, pilot: WeightedSamples) -> tuple[Replicate, float]:
    """A new replicate, and the posterior fraction that it shows the current proposal to miss; 0 if within noise."""
    target = run.target
    target.progress("Checking with a replicate", 0)
    planned_count, error = _estimate_draw_count(pilot, run.target_ess), 1 / math.sqrt(run.target_ess)
    draw_count = int(_REPLICATE_FRACTION * (run.draw_count + planned_count))
    replicate = run_replicate(target, run.initial, draw_count, "anneal" in run.steps, run.rng.spawn(1)[0])
    # One draw of this weight would halve the final ESS.
    log_max_weight = pilot.log_evidence + math.log(planned_count * error)
    log_missed = replicate.estimate_log_missed_evidence(run.proposal, log_max_weight)
    fraction = math.exp(log_missed - np.logaddexp(log_missed, pilot.log_evidence))
    return replicate, fraction if fraction > error / 2 else 0.0


def _select_best_stage(run: AdaptiveProposal) -> WeightedSamples:
    """The stage of largest ESS, unless the last one found much more evidence."""
    stages = [draws for _, draws in run.stages if draws.ess] or [run.stages[0][1]]
    best = max(stages, key=lambda draws: draws.ess)
    return best if len(stages) == 1 or best.log_evidence > stages[-1].log_evidence - 1 else stages[-1]
