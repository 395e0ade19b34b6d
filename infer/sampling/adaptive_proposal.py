"""A proposal that is refitted to all of its draws so far, with SMC and surrogate screening where that is not enough."""

from dataclasses import replace
from functools import partial

import numpy as np

from chirpsift.infer.sampling.proposal_fitting import build_neighbour_state_proposal, fit_proposal
from chirpsift.infer.sampling.proposals import (
    Adaptable,
    FactorisedProposal,
    Mixture,
    Points,
    Proposal,
    concatenate_points,
)
from chirpsift.infer.sampling.sample_pool import SamplePool
from chirpsift.infer.sampling.screening import build_screened_proposal
from chirpsift.infer.sampling.smc import PARTICLE_COUNT, run_smc
from chirpsift.infer.sampling.surrogate import LikelihoodSurrogate
from chirpsift.infer.sampling.target import LikelihoodOutput, Target
from chirpsift.infer.sampling.tempering import temper_proposal
from chirpsift.infer.sampling.weighted_samples import WeightedSamples
from chirpsift.infer.sampling.weights import compute_ess, truncate_importance_weights
from chirpsift.types import Array

MIN_FIT_ESS = 50  # below it a fitted proposal can miss a mode and still look efficient
_PRIOR_FRACTION = 0.02  # the defensive component of every proposal
_OPTIONAL_BLOCK_FRACTION = 0.1
_TEMPERED_FRACTION = 0.1
_SCREENED_FRACTION = 0.8
_SCREENING_SETUP_COST = 200_000  # in surrogate evaluations
_MIN_TRAINING_SIZE, _MAX_TRAINING_SIZE = 4000, 60_000  # likelihood values for the surrogate


def _evaluate_and_record(
    target: Target,
    training_sets: list[tuple[Points, Array]],
    points: Points,
    rng: np.random.Generator,
    log_ratio: Array | None,
) -> LikelihoodOutput:
    """Evaluate the likelihood, and store its latest values in `training_sets`, to train the surrogate."""
    output = target.likelihood(points, rng, log_ratio)
    training_sets.append((Points(points.state.copy(), points.x.copy()), output.log_likelihood))
    while sum(len(values) for _, values in training_sets[1:]) >= _MAX_TRAINING_SIZE:
        del training_sets[0]
    return output


class AdaptiveProposal:
    """The state of one adaptation run. `proposal` is its current proposal."""

    def __init__(self, target: Target, initial: Proposal, target_ess: float, rng: np.random.Generator):
        self._training_sets: list[tuple[Points, Array]] = []
        # A bound method would be a reference cycle, and keep the likelihood in memory after the analysis.
        recording_likelihood = partial(_evaluate_and_record, target, self._training_sets)
        self.target = replace(target, likelihood=recording_likelihood) if target.build_features else target
        self.initial, self.target_ess, self.rng = initial, target_ess, rng
        self.proposal: Proposal = Mixture([initial, target.prior], [1 - _PRIOR_FRACTION, _PRIOR_FRACTION])
        self.is_well_fitted = True
        self.stages: list[tuple[Proposal, WeightedSamples]] = []  # each proposal with its draws, in order
        self.steps: list[str] = []  # "refit", "anneal" or "screen"
        self._adapted_initial = initial
        self._pool, self._last_smc_stage = SamplePool(rng), 0
        self._unpooled_stages: list[tuple[Proposal, WeightedSamples]] = []

    @property
    def draw_count(self) -> int:
        return sum(len(draws) for _, draws in self.stages)

    def record_stage(self, draws: WeightedSamples) -> None:
        """Store draws from the current proposal."""
        self.stages.append((self.proposal, draws))
        self._unpooled_stages.append((self.proposal, draws))

    def include_samples(self, stages: list[tuple[Proposal, WeightedSamples]], particles: list[WeightedSamples]) -> None:
        """Include another run's draws and particles in all later fits."""
        self._unpooled_stages += stages
        self._pool.particles += particles

    def needs_smc(self) -> bool:
        """Refitting converges to the nearest mode, so it must not start from draws that miss every mode."""
        self._update_pool()
        draws = self.stages[-1][1]
        if draws.ess == 0 or ("anneal" not in self.steps and not _has_comparable_top_weights(draws.log_weight)):
            return True
        is_smc_overdue = len(self.stages) >= self._last_smc_stage + 5
        return is_smc_overdue and compute_ess(self._pool.compute_weighted_points()[1]) < 100

    def add_smc_run(self) -> None:
        self.steps.append("anneal")
        start = Mixture([self.proposal, self.target.prior], [0.5, 0.5])
        moved_fraction = float(np.clip(self.target_ess / PARTICLE_COUNT, 0.4, 0.75))
        self._pool.particles.append(run_smc(self.target, start, PARTICLE_COUNT, moved_fraction, self.rng))
        self._last_smc_stage = len(self.stages)

    def refit_proposal(self) -> None:
        """Fit `proposal` to everything recorded."""
        if self.target.is_past_deadline():
            return
        self._update_pool()
        if not self._pool:
            return
        self.steps.append("refit")
        target, draws = self.target, self.stages[-1][1]
        points, weight = self._pool.compute_weighted_points()
        if target.tune_likelihood:
            target.tune_likelihood(points, truncate_importance_weights(weight, 30), self.rng)
        use_screening = self._is_screening_cheaper(draws)
        # A surrogate learns from every likelihood value, whatever its weight.
        self.is_well_fitted = use_screening or max(compute_ess(weight), draws.ess) >= MIN_FIT_ESS
        if not use_screening and isinstance(self._adapted_initial, Adaptable):
            self._adapted_initial = self._adapted_initial.adapt_to_points(
                points, truncate_importance_weights(weight, 100), self.rng
            )

        fitted = fit_proposal(target.prior, points, weight, self.rng)
        initial_proposals = [self.initial]
        if self._adapted_initial is not self.initial:
            initial_proposals.insert(0, self._adapted_initial)
        components: list[Proposal] = [fitted, *initial_proposals]
        fractions = self._fit_mixture_fractions(points, weight, initial_proposals)
        samples = [sample for sample in (*(stage for _, stage in self.stages), *self._pool.particles) if sample.ess]
        # A fit covers only the states of its points, and would never propose a block that they lack.
        extra_proposals = []
        if target.propose_optional_blocks and samples:
            alternatives = target.propose_optional_blocks(samples)
            extra_proposals.append(build_neighbour_state_proposal(target.prior, fitted, alternatives))
        if use_screening and samples:
            screened = self._build_screened_proposal(points, weight, samples, extra_proposals)
            if screened is not None:
                components.insert(0, screened)
                fractions = np.append(_SCREENED_FRACTION, fractions * (1 - _SCREENED_FRACTION))
        # A fit is too narrow wherever its points came from too narrow a proposal.
        tempered = temper_proposal(target.prior, fitted, self.rng)
        fixed_fractions = [*[_OPTIONAL_BLOCK_FRACTION] * len(extra_proposals), _TEMPERED_FRACTION, _PRIOR_FRACTION]
        components += [*extra_proposals, tempered, target.prior]
        self.proposal = Mixture(components, [*(fractions * (1 - sum(fixed_fractions))), *fixed_fractions])

    def _update_pool(self) -> None:
        """Pooling evaluates every proposal at every stage's points, so it waits until a fit needs it."""
        for proposal, draws in self._unpooled_stages:
            self._pool.add_stage(draws, proposal)
        self._unpooled_stages.clear()

    def _is_screening_cheaper(self, draws: WeightedSamples) -> bool:
        if self.target.build_features is None:
            return False
        is_costly = len(draws) * self.target_ess * self.target.likelihood_cost > 2 * _SCREENING_SETUP_COST * draws.ess
        training_size = sum(len(values) for _, values in self._training_sets)
        return draws.is_screened or (is_costly and training_size > _MIN_TRAINING_SIZE)

    def _fit_mixture_fractions(self, points: Points, weight: Array, initial_proposals: list[Proposal]) -> Array:
        """Mixing probabilities of a new fit and of `initial_proposals`, by EM on held-out points."""
        # Resampled points repeat, and a repeat must fall on the same side of the split.
        held_out = (points.x[:, 0] * 1e6).astype(int) % 3 == 0
        fractions = np.ones((1 + len(initial_proposals), 1))
        if 0 < held_out.sum() < len(held_out):
            training_fit = fit_proposal(self.target.prior, points, weight * ~held_out, self.rng)
            probability = truncate_importance_weights(weight * held_out, 30)
            resampled_rows = self.rng.choice(len(probability), 1000, p=probability / probability.sum())
            rows, counts = np.unique(resampled_rows, return_counts=True)
            components = (training_fit, *initial_proposals)
            log_probs = np.array([component.log_prob(points.take(rows)) for component in components])
            densities = np.exp(log_probs - log_probs.max(0))
            for _ in range(20):
                responsibility = fractions * densities / (fractions * densities).sum(0)
                fractions = responsibility @ counts[:, None] / counts.sum() + 1e-9
        min_fractions = np.array([0.1 + 0.15 * min(len(self.stages) - 1, 2), *[0.06] * len(initial_proposals)])
        return min_fractions + (1 - min_fractions.sum()) * fractions[:, 0] / fractions.sum()

    def _build_screened_proposal(
        self, points: Points, weight: Array, samples: list[WeightedSamples], extra_proposals: list[FactorisedProposal]
    ) -> Proposal | None:
        target = self.target
        assert target.build_features
        self.steps.append("screen")
        inputs, values = zip(*self._training_sets, strict=True)
        surrogate = LikelihoodSurrogate.from_points(target.build_features(samples), points, weight)
        surrogate = surrogate.fit_values(concatenate_points(inputs), np.concatenate(values), self.rng, target.deadline)
        return build_screened_proposal(
            target.prior, surrogate, points, weight, extra_proposals, target.likelihood_cost, self.rng, target.deadline
        )


def _has_comparable_top_weights(log_weight: Array) -> bool:
    """Whether the MIN_FIT_ESS largest log weights, less two outliers, lie within 5 of each other."""
    ranked = np.sort(log_weight)
    return len(ranked) >= MIN_FIT_ESS and bool(ranked[-MIN_FIT_ESS] > ranked[-3] - 5)
