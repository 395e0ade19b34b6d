"""The embedding's inputs and the steps' features, from a kernel on a CPU and from the same code in torch elsewhere.

A step matrix has the rows of each step's `StepValues`, followed by those of each step's features.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from chirpsift.infer.network.conditioner_kernel import FlowArguments, evaluate_conditioner
from chirpsift.infer.network.domain import FlowDomain
from chirpsift.infer.network.event_fields import EventMatrix, Shapes, TensorEvent, TracedEvent
from chirpsift.infer.network.inputs import generate_inputs
from chirpsift.infer.network.kernel import Arguments, Kernel, round_up_to_blocks
from chirpsift.infer.network.mixture import StepValues
from chirpsift.infer.network.steps import CIRCLE, Step, generate_steps
from chirpsift.infer.network.tracing import FLOAT, FLOATS, INT32S, INT64, Pointer, Value, emit_if, emit_loop
from chirpsift.types import Parameters

VALUE_ROW_COUNT = len(StepValues._fields)


@dataclass(frozen=True)
class StepLayout:
    name: str
    feature_count: int
    slope_count: int  # an anchored step's location has a term that is linear in the features
    is_large: bool
    indicator: str | None
    fixed_bounds: tuple[float, float] | None  # None if the bounds depend on the event


class _InputArguments(Arguments):
    element_types: ClassVar = {"events": FLOAT, "event_indices": INT32S, "output": FLOATS}


class FeatureSet:
    """The features of one domain, for event matrices of one layout."""

    def __init__(self, domain: FlowDomain, shapes: Shapes):
        self.domain, self.shapes = domain, shapes
        event = TensorEvent(EventMatrix.from_fields({name: torch.ones(1, *shape) for name, shape in shapes}))
        self.input_count = len(list(generate_inputs(event, domain)))
        self.steps = tuple(map(_describe_step, generate_steps(event, defaultdict(lambda: torch.ones(1, 1)), domain)))
        self.names = (*domain.indicator_names, *(step.name for step in self.steps))
        centres = [sum(step.fixed_bounds or ()) / 2 for step in self.steps]
        self.initial_values = torch.tensor([0.0] * len(domain.detectors) + centres, dtype=torch.float32)
        counts = [step.feature_count for step in self.steps]
        *self.feature_starts, self.row_count = itertools.accumulate(counts, initial=VALUE_ROW_COUNT * len(counts))
        self.input_kernel = Kernel(self._emit_inputs, _InputArguments, (domain, shapes))
        self.flow_kernel = Kernel(self._emit_flow, FlowArguments, (domain, shapes))

    def compute_inputs(self, events: EventMatrix) -> Tensor:
        """Shape (inputs, events)."""
        if not _supports_kernels(events.matrix):
            return torch.stack([value.flatten() for value in generate_inputs(TensorEvent(events), self.domain)])
        indices = _index_events(1, len(events.matrix))
        output = torch.empty(self.input_count, len(indices), dtype=torch.float32)
        self.input_kernel(len(indices), events=events.matrix, event_indices=indices, output=output)
        return output[:, : len(events.matrix)]

    def stack_coordinates(self, coordinates: Parameters) -> Tensor:
        """Shape (names, samples, events), from values of shape (..., events). A missing coordinate is 0."""
        like = coordinates[self.names[0]]
        zeros = torch.zeros_like(like)
        stacked = torch.stack([coordinates.get(name, zeros) for name in self.names]).float()
        return stacked.view(len(stacked), -1, like.shape[-1])

    def compute_step_matrix(self, events: EventMatrix, coordinates: Tensor) -> Tensor:
        """Shape (rows, samples, events), from the output of `stack_coordinates`."""
        shape = coordinates.shape[1:]
        if not _supports_kernels(events.matrix, coordinates):
            return self._compute_step_matrix_in_torch(events, coordinates)
        indices = _index_events(*shape)
        padded = torch.nn.functional.pad(coordinates.flatten(1), (0, len(indices) - shape.numel())).contiguous()
        output = torch.empty(self.row_count, len(indices), dtype=torch.float32)
        self.flow_kernel(len(indices), events=events.matrix, event_indices=indices, coordinates=padded, output=output)
        return output[:, : shape.numel()].unflatten(1, shape)

    def _compute_step_matrix_in_torch(self, events: EventMatrix, stacked: Tensor) -> Tensor:
        coordinates = dict(zip(self.names, stacked, strict=True))
        steps = list(generate_steps(TensorEvent(events), coordinates, self.domain))
        rows = [row for step in steps for row in _list_step_values(step, coordinates, coordinates[step.name])]
        rows += [feature for step in steps for feature in step.features]
        create_row = cache(partial(stacked.new_full, stacked.shape[1:]))
        return torch.stack([row.expand_as(stacked[0]) if isinstance(row, Tensor) else create_row(row) for row in rows])

    def _emit_inputs(self, arguments: _InputArguments, block: Value) -> None:
        event = TracedEvent(self.shapes, arguments.events, arguments.event_indices[block])
        values: Iterator[Any] = generate_inputs(event, self.domain)
        for row, value in enumerate(values):
            arguments.output[row * arguments.block_count + block] = value

    def _emit_flow(self, arguments: FlowArguments, block: Value) -> None:
        event = TracedEvent(self.shapes, arguments.events, arguments.event_indices[block])
        row_count, stride = block.new_constant(self.row_count), arguments.block_count
        rows = Pointer.allocate(FLOATS, row_count)
        pointers = {name: arguments.coordinates.offset(row * stride + block) for row, name in enumerate(self.names)}
        coordinates = {name: pointers[name][0] for name in self.domain.indicator_names}
        for index, step in enumerate(generate_steps(event, coordinates, self.domain)):
            values, features = rows.offset(VALUE_ROW_COUNT * index), rows.offset(self.feature_starts[index])
            parts: list[list[Any]] = [_list_step_values(step, coordinates, pointers[step.name][0]), step.features]
            for pointer, sources in zip((values, features), parts, strict=True):
                for row, source in enumerate(sources):
                    pointer[row] = source if isinstance(source, Value) else block.new_constant(source, FLOATS)
            evaluate_conditioner(arguments, block, block.new_constant(index, INT64), values, features)
            pointers[step.name][0] = coordinates[step.name] = values[StepValues._fields.index("value")]
        with emit_if(arguments.step_count == 0), emit_loop(row_count) as position:
            arguments.output[position * stride + block] = rows[position]


get_feature_set = cache(FeatureSet)


def _supports_kernels(*tensors: Tensor) -> bool:
    return all(tensor.is_cpu and not tensor.requires_grad for tensor in tensors)


def _index_events(sample_count: int, event_count: int) -> Tensor:
    """The event of each lane, for lanes in the order (samples, events) that are padded to whole blocks."""
    return torch.arange(round_up_to_blocks(sample_count * event_count), dtype=torch.int32) % event_count


def _describe_step(step: Step) -> StepLayout:
    low, high = step.bounds
    bounds = None if isinstance(low, Tensor) or isinstance(high, Tensor) else (low, high)
    count = len(step.features)
    return StepLayout(step.name, count, count if step.anchor else 0, step.is_large, step.indicator, bounds)


def _list_step_values(step: Step, coordinates: Parameters, value: Tensor) -> list[Any]:
    """The fields of `StepValues`, some of them as numbers."""
    flags = float(step.bounds is CIRCLE), step.anchor_mask if step.anchor else 0.0
    is_present = coordinates[step.indicator] if step.indicator else 1.0
    return [*step.bounds, *flags, *(step.anchor or (0.0, 1.0)), step.anchor_split, is_present, value]
