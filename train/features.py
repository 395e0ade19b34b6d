"""The part of the flow's log-density that is independent of the weights, precomputed for the training steps.

It runs once for many batches, and the remainder of a step can be captured as a CUDA graph.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from chirpsift.infer.compression.roles import ROLE_NAMES
from chirpsift.infer.compression.summary import DataSummary
from chirpsift.infer.network.checkpoint import MODEL_DOMAIN
from chirpsift.infer.network.coordinates import encode_glitches, encode_source
from chirpsift.infer.network.features import StepLayout
from chirpsift.infer.network.flow import Flow, get_possible_states, prepare_events
from chirpsift.simulator.numerics import select_by_prefix
from chirpsift.train.simulation import Examples
from chirpsift.types import Parameters


def unpack_examples(examples: Examples) -> tuple[DataSummary, Parameters]:
    """Return the summaries, and the true values in the flow's coordinates."""
    summary = DataSummary(**select_by_prefix(examples, "summary"))
    truth = encode_source(select_by_prefix(examples, "source"), summary.role_order, summary.higher_modes)
    return summary, truth | encode_glitches(select_by_prefix(examples, "glitch"), ROLE_NAMES)


@dataclass(frozen=True)
class Features:
    """One matrix, (rows, examples), so that a batch is one slice and one copy."""

    matrix: Tensor
    row_counts: list[int]  # of the embedding's inputs, the possible states, the indicators and the step matrix
    steps: tuple[StepLayout, ...]

    @classmethod
    @torch.no_grad()
    def compute(cls, examples: Examples) -> Self:
        summary, truth = unpack_examples(examples)
        events, features = prepare_events(summary, MODEL_DOMAIN)
        coordinates = features.stack_coordinates(truth)
        groups = [
            features.compute_inputs(events),
            get_possible_states(summary).T.float(),
            coordinates[: len(ROLE_NAMES), 0],
            features.compute_step_matrix(events, coordinates)[:, 0],
        ]
        return cls(torch.cat(groups), list(map(len, groups)), features.steps)

    def split(self, batch_size: int) -> list[Self]:
        return [replace(self, matrix=columns) for columns in self.matrix.split(batch_size, 1)]

    def compute_log_prob(self, flow: Flow, mixed_precision: bool) -> Tensor:
        """Shape (terms, examples), in the order of `Posterior.compute_log_prob_terms`."""
        inputs, possible_states, indicators, matrix = self.matrix.split(self.row_counts)
        embedding = flow.embed_inputs(inputs, mixed_precision)
        state_logits = flow.compute_state_logits(embedding, possible_states.T > 0)
        contexts = flow.compute_contexts(embedding, self.steps, mixed_precision)
        log_probs = flow.compute_step_log_probs(contexts, matrix[:, None], self.steps, mixed_precision=mixed_precision)
        return torch.cat([flow.select_state_logits(state_logits, indicators[:, None]), log_probs[:, 0]])
