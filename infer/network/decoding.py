"""The conversion of sampled coordinates to the columns of a posterior table, as one kernel in float64."""

from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor

from chirpsift.infer.compression.summary import DataSummary
from chirpsift.infer.network.coordinates import decode_glitch, decode_source
from chirpsift.infer.network.kernel import Arguments, Kernel, round_up_to_blocks
from chirpsift.infer.network.tracing import DOUBLES, Value
from chirpsift.simulator.binary import compute_derived_parameters
from chirpsift.simulator.detectors import DetectorNetwork
from chirpsift.threads import count_threads
from chirpsift.types import Parameters

_MIN_LANES_PER_THREAD = 2048  # about a millisecond of work


class _DecodingArguments(Arguments):
    element_types: ClassVar = {"inputs": DOUBLES, "outputs": DOUBLES}


class Decoder:
    """Source parameters, derived ones, and each detector's glitch parameters under the keys `{detector}.{name}`."""

    def __init__(self, coordinate_names: tuple[str, ...], detectors: DetectorNetwork):
        self.input_names, self.detectors = (
            (*coordinate_names, "psi_branch", "role_order", "higher_modes", "sidereal_time"),
            detectors,
        )
        self.output_names = tuple(self._decode(dict.fromkeys(self.input_names, torch.ones(1, dtype=torch.float64))))
        self.kernel = Kernel(self._emit_block, _DecodingArguments, (coordinate_names, detectors))

    def __call__(
        self, coordinates: Tensor, psi_branch: Tensor, summary: DataSummary, sidereal_time: float
    ) -> Parameters:
        """`coordinates` is (names, events, samples). `psi_branch` and each output are (events, samples)."""
        _, event_count, sample_count = coordinates.shape
        inputs = torch.zeros(len(self.input_names), event_count, round_up_to_blocks(sample_count), dtype=torch.float64)
        inputs[:-4, :, :sample_count], inputs[-4, :, :sample_count] = coordinates, psi_branch
        inputs[-3], inputs[-2], inputs[-1] = summary.role_order[:, None], summary.higher_modes[:, None], sidereal_time
        outputs, lane_count = inputs.new_empty(len(self.output_names), *inputs.shape[1:]), inputs[0].numel()
        self.kernel(lane_count, count_threads(lane_count // _MIN_LANES_PER_THREAD), inputs=inputs, outputs=outputs)
        return dict(zip(self.output_names, outputs[..., :sample_count].unbind(), strict=True))

    def _decode(self, inputs: Parameters) -> dict[str, Any]:
        outputs = decode_source(inputs, *(inputs[name] for name in self.input_names[-4:]))
        outputs |= compute_derived_parameters(outputs)
        for detector in self.detectors:
            outputs |= {f"{detector}.{name}": value for name, value in decode_glitch(inputs, detector).items()}
        return outputs

    def _emit_block(self, arguments: _DecodingArguments, block: Value) -> None:
        stride = arguments.block_count
        inputs = {name: arguments.inputs[row * stride + block] for row, name in enumerate(self.input_names)}
        for row, value in enumerate(self._decode(inputs).values()):
            arguments.outputs[row * stride + block] = value


get_decoder = cache(Decoder)
