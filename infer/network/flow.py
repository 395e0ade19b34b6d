"""An autoregressive flow with one small conditioner network per coordinate, as a zuko lazy distribution.

Sampling, and the density of many samples, run in one compiled kernel. Gradients are taken in torch.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Self, cast

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.distributions import Distribution, constraints
from zuko.lazy import LazyDistribution
from zuko.nn import MLP, Residual

from chirpsift.infer.compression.summary import DataSummary
from chirpsift.infer.network.conditioner_kernel import MAX_STEP_COUNT, ConditionerSizes, pack_layers
from chirpsift.infer.network.domain import FlowDomain
from chirpsift.infer.network.event_fields import EventMatrix
from chirpsift.infer.network.features import VALUE_ROW_COUNT, FeatureSet, StepLayout, get_feature_set
from chirpsift.infer.network.inputs import compute_range_features
from chirpsift.infer.network.kernel import round_up_to_blocks
from chirpsift.infer.network.mixture import (
    SLOPE_SCALE,
    UNANCHORED_COUNT,
    LogisticMixture,
    StepValues,
    TruncatedLogistic,
    build_component_table,
)
from chirpsift.infer.network.profile_features import tabulate_events
from chirpsift.settings import Settings
from chirpsift.threads import count_threads
from chirpsift.types import Parameters

_MIN_LANES_PER_THREAD = 128  # about a millisecond of work
_MIN_KERNEL_SAMPLE_COUNT = 8  # for each event: with fewer, most lanes of a block would be padding


def list_glitch_states(detector_count: int) -> Tensor:
    """The possible values of the glitch indicators, shape (states, detectors). Detector i is bit i of a state."""
    return ((torch.arange(2**detector_count)[:, None] >> torch.arange(detector_count)) & 1).float()


GLITCH_STATES = list_glitch_states(len(FlowDomain.detectors))


def _autocast_bfloat16(enabled: bool, tensor: Tensor) -> AbstractContextManager:
    return torch.autocast(tensor.device.type, torch.bfloat16) if enabled else nullcontext()


def get_possible_states(summary: DataSummary) -> Tensor:
    """Shape (events, states): false if a state has a glitch that is not modelled, or is in an absent detector."""
    modelled = summary.pad_detectors().present * summary.glitches[:, None]
    return (list_glitch_states(modelled.shape[1]).to(modelled) <= modelled[:, None]).all(-1)


def prepare_events(summary: DataSummary, domain: FlowDomain) -> tuple[EventMatrix, FeatureSet]:
    events = tabulate_events(summary.pad_detectors(), domain)
    return events, get_feature_set(domain, events.shapes)


class FlowSettings(Settings):
    embedding: PositiveInt = 256  # width of the embedding network
    blocks: PositiveInt = 3  # number of its residual blocks
    large: PositiveInt = 96  # width of the conditioners of steps with `is_large`
    small: PositiveInt = 32  # width of the other conditioners
    components: int = Field(default=8, gt=UNANCHORED_COUNT)  # of each logistic mixture


class Layout(Settings):
    """The input sizes that `generate_inputs`, `compute_range_features` and `generate_steps` determine."""

    inputs: int
    conditions: int
    steps: dict[str, tuple[int, bool]]  # the number of features, and whether the conditioner is large

    @classmethod
    def from_summary(cls, summary: DataSummary, domain: FlowDomain) -> "Layout":
        _, features = prepare_events(summary.select_event(0), domain)
        return cls(
            inputs=features.input_count,
            conditions=compute_range_features(summary).shape[-1],
            steps={step.name: (step.feature_count, step.is_large) for step in features.steps},
        )


class Conditioner(nn.Module):
    """Maps an event's context vector and a step's features to the parameters of that step's mixture."""

    def __init__(self, feature_count: int, width: int, depth: int, settings: FlowSettings):
        super().__init__()
        self.width = width
        self.context = nn.Linear(settings.embedding, width + feature_count)  # the first layer's bias, then slopes
        self.features = nn.Linear(feature_count, width, bias=False)
        output_layer = nn.Linear(width, 3 * settings.components)
        with torch.no_grad():
            output_layer.weight *= 0.1
            output_layer.bias.zero_()
        # zuko's MLP is as fast, but does not reproduce a model file: its layers have other keys, its sample-major
        # products round differently, and under autocast its biases and output layer would be bfloat16 too.
        self.body = nn.ModuleList([*(nn.Linear(width, width) for _ in range(depth)), output_layer])

    def get_layers(self) -> list[tuple[Tensor, Tensor]]:
        return [(layer.weight, layer.bias) for layer in cast(Sequence[nn.Linear], self.body)]

    def forward(self, bias: Tensor, slopes: Tensor, features: Tensor, mixed_precision: bool) -> tuple[Tensor, Tensor]:
        """Return the network's output, and a location shift that is linear in the features.

        `bias` and `slopes` are (rows, events), and `features` and the outputs are (rows, samples, events). Samples and
        events are innermost in memory, because the other axes are too short for SIMD instructions.
        """
        shape = features.shape[1:]
        hidden = torch.addmm(bias[:, None].expand(-1, *shape).flatten(1), self.features.weight, features.flatten(1))
        *hidden_layers, (output_weight, output_bias) = self.get_layers()
        for weight, layer_bias in hidden_layers:
            hidden = nn.functional.silu(hidden)
            if mixed_precision:
                hidden = weight.bfloat16() @ hidden.bfloat16() + layer_bias[:, None]
            else:
                hidden = torch.addmm(layer_bias[:, None], weight, hidden)
        outputs = torch.addmm(output_bias[:, None], output_weight, nn.functional.silu(hidden))
        # Correlations with earlier coordinates are nearly linear, with slopes that depend on the event.
        return outputs.unflatten(1, shape), (slopes[:, None] * features[: len(slopes)]).sum(0)


@dataclass(frozen=True)
class _PackedWeights:
    """The conditioners' weights as the kernel reads them."""

    weights: Tensor
    sizes: Tensor  # (steps, ConditionerSizes)
    context_layer: tuple[Tensor, Tensor]


class Flow(LazyDistribution):
    """`flow(summary)` is the posterior of a batch of events, over the coordinates in `names`.

    The names of the submodules and buffers are keys of model files. In evaluation mode the conditioners' weights are
    packed once, so call `eval` again after changing them.
    """

    mean: Tensor  # (inputs,), as is the next
    deviation: Tensor
    seen: Tensor  # (2, conditions): minimum and maximum of `compute_range_features` in training
    states: Tensor  # from `list_glitch_states`
    component_table: Tensor

    def __init__(self, settings: FlowSettings, layout: Layout, domain: FlowDomain):
        super().__init__()
        self.settings, self.layout, self.domain = settings, layout, domain
        self.detectors, self.indicator_names = domain.detectors, domain.indicator_names
        self.names = (*self.indicator_names, *layout.steps)
        self._packed: _PackedWeights | None = None
        size = settings.embedding
        self.register_buffer("mean", torch.zeros(layout.inputs))
        self.register_buffer("deviation", torch.ones(layout.inputs))
        self.register_buffer("seen", torch.zeros(2, layout.conditions))
        self.register_buffer("states", list_glitch_states(len(self.detectors)), persistent=False)
        self.register_buffer("component_table", build_component_table(settings.components), persistent=False)
        # Not zuko's MLP, whose normalisation follows the activation and has no weights.
        blocks = [
            Residual(nn.LayerNorm(size), nn.Linear(size, size), nn.SiLU(), nn.Linear(size, size))
            for _ in range(settings.blocks)
        ]
        self.embed = nn.Sequential(nn.Linear(layout.inputs, size), *blocks, nn.LayerNorm(size))
        self.presence = MLP(size, len(self.states), [settings.small], activation=nn.SiLU)
        self.conditioners = nn.ModuleDict(
            {
                name: Conditioner(feature_count, settings.large if is_large else settings.small, 1 + is_large, settings)
                for name, (feature_count, is_large) in layout.steps.items()
            }
        )

    def train(self, mode: bool = True) -> Self:
        self._packed = None
        return super().train(mode)

    def get_conditioner(self, name: str) -> Conditioner:
        return cast(Conditioner, self.conditioners[name])

    def fit_standardisation(self, summary: DataSummary, only_unused: bool = False) -> None:
        """Set the inputs' standardisation from a large batch. With `only_unused`, just where the weights are 0."""
        events, features = prepare_events(summary, self.domain)
        inputs = features.compute_inputs(events)
        is_kept = cast(nn.Linear, self.embed[0]).weight.any(0) & only_unused
        self.mean = self.mean.where(is_kept, inputs.mean(1))
        self.deviation = self.deviation.where(is_kept, inputs.std(1).clamp(min=0.2))

    def record_training_range(self, *summaries: DataSummary) -> None:
        self.seen = torch.stack(torch.cat([compute_range_features(summary) for summary in summaries]).aminmax(dim=0))

    def is_in_training_range(self, summary: DataSummary) -> Tensor:
        """Whether each event's `compute_range_features` are within their range in training, with a margin of 5%."""
        low, high = self.seen
        values, margin = compute_range_features(summary).to(self.seen), 0.05 * (high - low) + 0.02
        return ((values >= low - margin) & (values <= high + margin)).all(-1)

    def forward(self, summary: DataSummary) -> "Posterior":  # type: ignore[override]
        return Posterior(self, summary if self.mean.is_cpu else summary.to(self.mean.device))

    def embed_inputs(self, inputs: Tensor, mixed_precision: bool = False) -> Tensor:
        """Map (inputs, events) to (events, settings.embedding). With `mixed_precision`, hidden layers use bfloat16."""
        inputs = ((inputs.T - self.mean) / self.deviation).clamp(-12, 12)
        with _autocast_bfloat16(mixed_precision, inputs):
            return self.embed(inputs).float()

    def count_context_rows(self, steps: Sequence[StepLayout]) -> list[int]:
        """The sizes of each step's two parts of a context: the bias and the slopes."""
        return [size for step in steps for size in (self.get_conditioner(step.name).width, step.slope_count)]

    def _stack_context_layers(self, steps: Sequence[StepLayout]) -> tuple[Tensor, Tensor]:
        conditioners = [self.get_conditioner(step.name) for step in steps]
        layers = [(c.context, c.width + step.slope_count) for c, step in zip(conditioners, steps, strict=True)]
        weight = torch.cat([layer.weight[:size] for layer, size in layers])
        return weight, torch.cat([layer.bias[:size] for layer, size in layers])[:, None]

    def pack_weights(self, steps: Sequence[StepLayout]) -> _PackedWeights:
        if self._packed and not self.training:
            return self._packed
        if [(step.name, (step.feature_count, step.is_large)) for step in steps] != list(self.layout.steps.items()):
            raise ValueError("The model's layout.steps differs from the features that this version computes.")
        parts, sizes, weight_start, context_start = [], [], 0, 0
        with torch.inference_mode(False), torch.no_grad():
            for step in steps:
                conditioner = self.get_conditioner(step.name)
                parts.append(pack_layers(conditioner.features.weight, conditioner.get_layers()))
                counts = step.feature_count, step.slope_count, conditioner.width, len(conditioner.body)
                sizes.append(ConditionerSizes(weight_start, context_start, *counts))
                weight_start += len(parts[-1])
                context_start += conditioner.width + step.slope_count
            self._packed = _PackedWeights(
                torch.cat(parts).cpu(), torch.tensor(sizes), self._stack_context_layers(steps)
            )
        return self._packed

    def compute_contexts(self, embedding: Tensor, steps: Sequence[StepLayout], mixed_precision: bool = False) -> Tensor:
        """Shape (rows, events), with the parts that `count_context_rows` lists."""
        is_frozen = not (self.training or embedding.requires_grad)
        weight, bias = self.pack_weights(steps).context_layer if is_frozen else self._stack_context_layers(steps)
        with _autocast_bfloat16(mixed_precision, embedding):
            return torch.addmm(bias, weight, embedding.T).float()

    def compute_state_logits(self, embedding: Tensor, possible_states: Tensor) -> Tensor:
        """The log-probability of each glitch state, shape (events, states), under the uniform prior of training."""
        return self.presence(embedding).masked_fill(~possible_states, -torch.inf).log_softmax(-1)

    def select_state_logits(self, state_logits: Tensor, indicators: Tensor) -> Tensor:
        """The log-probability of `indicators`, which is (detectors, samples, events)."""
        state = sum(indicator * 2**i for i, indicator in enumerate(indicators))
        return state_logits.T.gather(0, cast(Tensor, state).long())

    def build_mixtures(
        self,
        contexts: Tensor,
        matrix: Tensor,
        steps: Sequence[StepLayout],
        selected: slice = slice(None),
        mixed_precision: bool = False,
    ) -> tuple[LogisticMixture, StepValues]:
        """The conditionals of a step matrix's `selected` steps, with axes (steps, components, samples, events)."""
        values, *features = matrix.split([VALUE_ROW_COUNT * len(steps), *(step.feature_count for step in steps)])
        parts = contexts.split(self.count_context_rows(steps))
        outputs = [
            self.get_conditioner(steps[i].name)(parts[2 * i], parts[2 * i + 1], features[i], mixed_precision)
            for i in range(len(steps))[selected]
        ]
        network_output, linear_shift = (torch.stack(tensors) for tensors in zip(*outputs, strict=True))
        logits, shift, log_scale = network_output.chunk(3, 1)
        step_values = StepValues(*values.unflatten(0, (len(steps), -1))[selected].split(1, 1))
        shift = shift.add(linear_shift[:, None], alpha=SLOPE_SCALE)
        offset, follows_anchor = self.component_table.T[..., None, None]
        components = TruncatedLogistic.from_outputs(step_values, offset, follows_anchor, shift, log_scale)
        return LogisticMixture(logits, components), step_values

    def compute_step_log_probs(
        self,
        contexts: Tensor,
        matrix: Tensor,
        steps: Sequence[StepLayout],
        selected: slice = slice(None),
        mixed_precision: bool = False,
    ) -> Tensor:
        """Shape (steps, samples, events): the conditional log-densities, which are 0 for an absent glitch."""
        mixtures, values = self.build_mixtures(contexts, matrix, steps, selected, mixed_precision)
        return mixtures.log_prob(values.value) * values.is_present[:, 0]


class Posterior(Distribution):
    """The flow's distribution for a batch of events.

    `sample` and `log_prob` stack the coordinates on the last axis, as torch requires. The other methods take and return
    them by name.
    """

    arg_constraints = {}  # noqa: RUF012
    support = constraints.real_vector

    def __init__(self, flow: Flow, summary: DataSummary):
        self.flow, self.summary = flow, summary.pad_detectors()
        summary = self.summary
        self.events, self.features = prepare_events(summary, flow.domain)
        self.embedding = flow.embed_inputs(self.features.compute_inputs(self.events))
        self.contexts = flow.compute_contexts(self.embedding, self.features.steps)
        self.state_logits = flow.compute_state_logits(self.embedding, get_possible_states(summary))
        super().__init__(self.embedding.shape[:-1], torch.Size([len(flow.names)]), validate_args=False)

    def __getstate__(self) -> dict:
        return {name: value for name, value in vars(self).items() if name != "features"}

    def __setstate__(self, state: dict) -> None:
        vars(self).update(state, features=get_feature_set(state["flow"].domain, state["events"].shapes))

    def count_steps(self, last_name: str | None) -> int:
        """The number of steps up to and including the coordinate `last_name`."""
        return list(self.flow.layout.steps).index(last_name) + 1 if last_name else len(self.flow.layout.steps)

    def compute_step_matrix(self, coordinates: Parameters) -> Tensor:
        return self.features.compute_step_matrix(self.events, self.features.stack_coordinates(coordinates))

    def _run_kernel(self, coordinates: Tensor, step_count: int, **arguments: Tensor | int) -> None:
        """`coordinates` is (names, events, samples), with the samples padded to whole blocks."""
        flow, (_, event_count, sample_count) = self.flow, coordinates.shape
        packed, lane_count = flow.pack_weights(self.features.steps), event_count * sample_count
        self.features.flow_kernel(
            lane_count,
            count_threads(lane_count // _MIN_LANES_PER_THREAD),
            events=self.events.matrix.cpu(),
            event_indices=torch.arange(event_count, dtype=torch.int32)[:, None].repeat(1, sample_count),
            coordinates=coordinates,
            step_count=step_count,
            contexts=self.contexts.detach().T.contiguous().cpu(),
            context_size=len(self.contexts),
            weights=packed.weights,
            sizes=packed.sizes,
            max_width=max(flow.settings.large, flow.settings.small, 3 * flow.settings.components),
            components=flow.component_table.cpu(),
            component_count=flow.settings.components,
            **arguments,
        )

    def sample_matrix(
        self, indicators: Tensor, generator: torch.Generator | None, last_name: str | None = None
    ) -> Tensor:
        """Shape (names, events, samples), on the CPU, given `indicators` of shape (samples, events, detectors).

        The coordinates of an absent glitch are at the centres of their ranges. `generator` must be the CPU's.
        """
        (sample_count, event_count, detector_count), step_count = indicators.shape, self.count_steps(last_name)
        padded_count = round_up_to_blocks(sample_count)
        coordinates = self.features.initial_values[:, None, None].repeat(1, event_count, padded_count)
        coordinates[:detector_count, :, :sample_count] = indicators.permute(2, 1, 0)
        counters = torch.randint(2**62, (), generator=generator) + MAX_STEP_COUNT * torch.arange(
            event_count * padded_count
        )
        self._run_kernel(coordinates, step_count, is_sampling=1, counters=counters)
        return coordinates[: detector_count + step_count, :, :sample_count]

    def sample_coordinates(
        self,
        shape: Sequence[int],
        generator: torch.Generator | None = None,
        last_name: str | None = None,
        indicators: Tensor | None = None,
    ) -> Parameters:
        """Sample the coordinates up to `last_name`, each of shape (*shape, events).

        `indicators`, shape (..., detectors), fixes the glitch indicators. By default they are sampled.
        """
        size, detector_count = (*shape, *self.batch_shape), len(self.flow.detectors)
        indicators = self.sample_indicators(shape, generator) if indicators is None else indicators.expand(*size, -1)
        matrix = self.sample_matrix(
            indicators.reshape(math.prod(shape), size[-1], detector_count), generator, last_name
        )
        return dict(zip(self.flow.names, matrix.mT.reshape(len(matrix), *size).to(self.embedding), strict=False))

    def compute_state_probabilities(self, prior: Tensor | None = None) -> Tensor:
        """The posterior probability of each glitch state, shape (events, states).

        `prior` is each detector's prior probability of a glitch. The default is 0.5, as in training.
        """
        log_prior = 0 if prior is None else torch.where(self.flow.states > 0, prior, 1 - prior).log().sum(-1)
        return (self.state_logits + log_prior).softmax(-1)

    def compute_glitch_probabilities(self, prior: Tensor | None = None) -> Tensor:
        """The posterior probability of a glitch, shape (events, detectors)."""
        return (self.compute_state_probabilities(prior) @ self.flow.states).clamp(0, 1)

    def sample_indicators(
        self, shape: Sequence[int], generator: torch.Generator | None, prior: Tensor | None = None
    ) -> Tensor:
        """Sample the glitch indicators, shape (*shape, events, detectors), on the CPU."""
        cumulative = self.compute_state_probabilities(prior).detach().cpu().cumsum(-1)
        uniform = torch.rand(len(cumulative), math.prod(shape), generator=generator).clamp_(max=1 - 1e-6)
        state = torch.searchsorted(cumulative[:, :-1].contiguous(), uniform * cumulative[:, -1:], right=True)
        return (
            self.flow.states.cpu().index_select(0, state.T.flatten()).view(*shape, len(state), len(self.flow.detectors))
        )

    def compute_log_prob_terms(self, coordinates: Parameters, last_name: str | None = None) -> Parameters:
        """The glitch indicators' log-probability, as "glitches", and each log-density up to that of `last_name`."""
        flow, steps, step_count = self.flow, self.features.steps, self.count_steps(last_name)
        stacked = self.features.stack_coordinates(coordinates)
        sample_count = stacked.shape[1]
        needs_gradient = torch.is_grad_enabled() and (stacked.requires_grad or self.contexts.requires_grad)
        if needs_gradient or not stacked.is_cpu or sample_count < _MIN_KERNEL_SAMPLE_COUNT:
            matrix = self.features.compute_step_matrix(self.events, stacked)
            log_probs = flow.compute_step_log_probs(self.contexts, matrix, steps, slice(step_count))
        else:
            padded = nn.functional.pad(stacked.mT, (0, round_up_to_blocks(sample_count) - sample_count)).contiguous()
            output = padded.new_zeros(step_count, *padded.shape[1:])
            self._run_kernel(padded, step_count, output=output)
            log_probs = output[..., :sample_count].mT
        terms = [flow.select_state_logits(self.state_logits, stacked[: len(flow.detectors)]), *log_probs]
        shape = coordinates[flow.names[0]].shape
        return {name: term.reshape(shape) for name, term in zip(("glitches", *flow.layout.steps), terms, strict=False)}

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return torch.stack(list(self.sample_coordinates(sample_shape).values()), -1)

    def log_prob(self, value: Tensor) -> Tensor:
        terms = self.compute_log_prob_terms(dict(zip(self.flow.names, value.unbind(-1), strict=True)))
        return torch.stack(list(terms.values())).sum(0)
