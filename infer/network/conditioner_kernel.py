"""One conditioner, evaluated for the LANE_COUNT samples of a kernel's block, which all belong to one event."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from chirpsift.infer.network.kernel import Arguments
from chirpsift.infer.network.mixture import SLOPE_SCALE, StepValues, TruncatedLogistic
from chirpsift.infer.network.tracing import (
    FLOAT,
    FLOATS,
    INT32S,
    INT64,
    INT64S,
    Pointer,
    Value,
    emit_if,
    emit_loop,
    outline,
)

TILE_SIZE = 6  # rows of a matrix product that are accumulated together: 12 of AVX2's 16 registers
MAX_STEP_COUNT = 256  # random numbers that are reserved for each sample


class FlowArguments(Arguments):
    element_types: ClassVar = {
        "events": FLOAT,  # an `EventMatrix`
        "event_indices": INT32S,  # (lanes,)
        "coordinates": FLOATS,  # (coordinates, lanes). Sampling overwrites all but the indicators.
        "output": FLOATS,  # (rows, lanes): the step matrix if step_count is 0, and otherwise each step's log-density
        "step_count": None,  # of the conditioners to evaluate
        "is_sampling": None,
        "counters": INT64S,  # (lanes,): the first of each sample's MAX_STEP_COUNT inputs of the random generator
        "contexts": FLOAT,  # (events, context_size)
        "context_size": None,
        "weights": FLOAT,  # from `pack_layers`
        "sizes": INT64,  # (steps, ConditionerSizes)
        "max_width": None,
        "components": FLOAT,  # from `build_component_table`
        "component_count": None,
    }


class ConditionerSizes(NamedTuple):
    """Integers when they are packed, and traced values in the kernel."""

    weight_start: Any
    context_start: Any
    feature_count: Any
    slope_count: Any
    width: Any
    layer_count: Any  # after the first


def pack_layers(first_weight: Tensor, layers: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """The first layer's weight, then each other's weight and bias, in the order in which the kernel reads them."""

    def tile_weight(weight: Tensor) -> Tensor:
        padded = torch.nn.functional.pad(weight, (0, 0, 0, -len(weight) % TILE_SIZE))
        return padded.unflatten(0, (-1, TILE_SIZE)).mT.flatten()

    return torch.cat([tile_weight(first_weight), *(part for w, bias in layers for part in (tile_weight(w), bias))])


@outline
def _multiply_matrix(weights: Pointer, inputs: Pointer, input_count: Value, outputs: Pointer, count: Value) -> Value:
    """Write `count` outputs, rounded up to TILE_SIZE, and return the number of weights that were read."""
    end = Pointer.create_variable(count)
    with emit_loop(count, TILE_SIZE) as first_row:
        sums = [Pointer.create_variable(count.new_constant(0, FLOATS)) for _ in range(TILE_SIZE)]
        with emit_loop(input_count) as column:
            tile, vector = weights.offset(first_row * input_count + column * TILE_SIZE), inputs[column]
            for row, total in enumerate(sums):
                total[0] += tile[row] * vector
        for row, total in enumerate(sums):
            outputs[first_row + row] = total[0]
        end[0] = first_row + TILE_SIZE
    return end[0] * input_count


def _emit_network(arguments: FlowArguments, sizes: ConditionerSizes, context: Pointer, features: Pointer) -> Pointer:
    """The logits, shifts and log scales of the components."""
    hidden, outputs = (Pointer.allocate(FLOATS, arguments.max_width + TILE_SIZE) for _ in range(2))
    weights, output_count = arguments.weights.offset(sizes.weight_start), 3 * arguments.component_count
    position = Pointer.create_variable(_multiply_matrix(weights, features, sizes.feature_count, outputs, sizes.width))
    bias = Pointer.create_variable(context)
    with emit_loop(sizes.layer_count) as layer:
        with emit_loop(sizes.width) as row:
            x = outputs[row] + Pointer(bias.builder, bias[0].node)[row]
            hidden[row] = x / (1 + Value.exp.__wrapped__(-x))  # SiLU, inlined
        count = output_count.where(layer == sizes.layer_count - 1, sizes.width)
        position[0] += _multiply_matrix(weights.offset(position[0]), hidden, sizes.width, outputs, count)
        bias[0] = weights.offset(position[0])
        position[0] += count
    with emit_loop(output_count) as row:
        outputs[row] += weights[position[0] - output_count + row]
    return outputs


def _generate_uniforms(counter: Value) -> tuple[Any, Any]:
    """Two numbers in (0, 1), from the output function of SplitMix64 (Steele, Lea and Flood 2014)."""

    def shift_and_xor(bits: Value, count: int) -> Value:
        return bits ^ ((bits >> count) & (2 ** (64 - count) - 1))

    bits = shift_and_xor(counter * (0x9E3779B97F4A7C15 - 2**64), 30) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = shift_and_xor(shift_and_xor(bits, 27) * (0x94D049BB133111EB - 2**64), 31)
    first, second = ((((bits >> start) & (2**23 - 1)).convert(FLOAT) + 0.5) * 2**-23 for start in (9, 41))
    return first, second


@outline
def evaluate_conditioner(
    arguments: FlowArguments, block: Value, index: Value, rows: Pointer, features: Pointer
) -> None:
    """Sample the `value` of the `StepValues` in `rows`, or write its log-density to the output."""
    step = StepValues(*(rows[row] for row in range(len(StepValues._fields))))
    is_present, count = step.is_present > 0, arguments.component_count
    with emit_if((index < arguments.step_count) & is_present.any()):
        field_count = len(ConditionerSizes._fields)
        sizes = ConditionerSizes(*(arguments.sizes[index * field_count + i] for i in range(field_count)))
        event = arguments.event_indices[block].get_lane(0).convert(INT64)
        context = arguments.contexts.offset(event * arguments.context_size + sizes.context_start)
        outputs = _emit_network(arguments, sizes, context, features)
        zero = block.new_constant(0, FLOATS)
        linear, peak, total = map(Pointer.create_variable, (zero, outputs[0], zero))
        with emit_loop(sizes.slope_count) as row:
            linear[0] += context[sizes.width + row] * features[row]
        with emit_loop(count) as k:
            peak[0] = peak[0].maximum(outputs[k])
        with emit_loop(count) as k:
            total[0] += (outputs[k] - peak[0]).exp()

        def load_component(k: Value) -> list[Any]:
            offset, follows_anchor = (arguments.components[2 * k + i].to_vector() for i in (0, 1))
            return [offset, follows_anchor, outputs[count + k] + SLOPE_SCALE * linear[0], outputs[2 * count + k]]

        with emit_if(arguments.is_sampling != 0):
            u, quantile = _generate_uniforms(arguments.counters[block] + index)
            selected = [Pointer.create_variable(value) for value in load_component(count - 1)]
            remainder = Pointer.create_variable(u * total[0])
            with emit_loop(count) as k:
                for variable, value in zip(selected, load_component(k), strict=True):
                    variable[0] = value.where(remainder[0] >= 0, variable[0])
                remainder[0] -= (outputs[k] - peak[0]).exp()
            value = TruncatedLogistic.from_outputs(step, *(variable[0] for variable in selected)).icdf(quantile)
            # A NaN logit fails every comparison above, so it is propagated here.
            rows[StepValues._fields.index("value")] = (value + 0 * total[0]).where(is_present, step.value)
        with emit_if(arguments.is_sampling == 0):
            log_sum = Pointer.create_variable(zero - 1e30)
            with emit_loop(count) as k:
                log_prob = TruncatedLogistic.from_outputs(step, *load_component(k)).log_prob(step.value)
                log_sum[0] = (outputs[k] + log_prob).logaddexp(log_sum[0])
            log_density = (log_sum[0] - peak[0] - total[0].log()).where(is_present, 0)
            arguments.output[index * arguments.block_count + block] = log_density
