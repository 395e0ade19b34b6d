"""Adaptation of one event's posterior to weighted samples. It optimises the context vectors, and not the weights."""

import copy

import torch
from torch import Tensor

from chirpsift.infer.network.flow import Posterior
from chirpsift.infer.sampling.optimiser import minimise_loss
from chirpsift.types import Parameters

_STEP_COUNT = 12
_LEARNING_RATE = 0.12
_REGULARISATION = 1.5  # L2 penalty on a context's shift, divided by the effective sample size
_MIN_WEIGHT = 0.2  # of the samples with a glitch, below which its conditionals are not adapted


def adapt_posterior(posterior: Posterior, coordinates: Parameters, weights: Tensor, last_name: str) -> Posterior:
    """A copy of `posterior` whose conditionals up to `last_name` are fitted to weighted samples.

    Each of `coordinates` has shape (samples, 1). `weights` has shape (samples,), and sums to 1.
    """
    flow, steps, step_count = posterior.flow, posterior.features.steps, posterior.count_steps(last_name)
    matrix = posterior.compute_step_matrix(coordinates)
    step_weights = torch.stack([weights * coordinates[s.indicator][:, 0] if s.indicator else weights for s in steps])
    totals = step_weights.sum(1, keepdim=True)
    step_weights = (step_weights / totals).where(totals > _MIN_WEIGHT, 0)
    row_counts = torch.tensor(flow.count_context_rows(steps)).view(-1, 2).sum(1)
    penalty = _REGULARISATION * step_weights.square().sum(1).repeat_interleave(row_counts)

    # The loss is a sum over the steps, and Adam treats each element separately: the steps are fitted independently.
    def compute_loss(shift: Tensor) -> Tensor:
        log_probs = flow.compute_step_log_probs(posterior.contexts + shift, matrix, steps, slice(step_count))
        return penalty @ shift[:, 0].square() - (step_weights[:step_count] * log_probs[..., 0]).sum()

    shift = minimise_loss(compute_loss, torch.zeros_like(posterior.contexts), _STEP_COUNT, _LEARNING_RATE, (0.3, 0.1))
    adapted = copy.copy(posterior)
    adapted.contexts = posterior.contexts + shift
    return adapted
