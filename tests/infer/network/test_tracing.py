import math
from typing import ClassVar

import pytest
import torch
from torch.nn.functional import logsigmoid

from chirpsift.infer.network.kernel import Arguments, Kernel
from chirpsift.infer.network.tracing import DOUBLE, DOUBLES, FLOAT
from chirpsift.simulator.cosmology import compute_redshift

FUNCTIONS = {
    "exp": lambda x: x.exp(),
    "expm1": torch.expm1,
    "log": lambda x: x.log(),
    "log1p": lambda x: x.log1p(),
    "tanh": lambda x: x.tanh(),
    "asinh": torch.asinh,
    "sin": lambda x: x.sin(),
    "cos": lambda x: x.cos(),
    "atan2": lambda x: torch.atan2(x, 1 - x * x),
    "arccos": lambda x: x.arccos(),
    "arcsin": lambda x: x.arcsin(),
    "logsigmoid": logsigmoid,
    "logaddexp": lambda x: torch.logaddexp(x, 1 - x),
    "power": lambda x: (1 + x.abs()) ** 0.6 * 0.99**x * (2 + x * x) ** -2,
    "clamp": lambda x: x.clamp(-1, 2),
    "where": lambda x: torch.where(x > 1, 3.0, x),
    "redshift": lambda x: compute_redshift(512 * x),
}


class FunctionArguments(Arguments):
    element_types: ClassVar = {"inputs": DOUBLES, "outputs": DOUBLES}


@pytest.mark.parametrize(("dtype", "element_type"), [(torch.float32, FLOAT), (torch.float64, DOUBLE)])
def test_traced_functions_match_torch(dtype, element_type):
    def emit_block(arguments, block):
        for row, function in enumerate(FUNCTIONS.values()):
            value = function(arguments.inputs[block].convert(element_type))
            arguments.outputs[row * arguments.block_count + block] = value.double()

    magnitudes = torch.logspace(-12, math.log10(60), 2046, dtype=torch.float64)
    inputs = torch.cat([magnitudes, -magnitudes, torch.tensor([0, 1, 2, math.nan])]).to(dtype).double()
    outputs = inputs.new_empty(len(FUNCTIONS), len(inputs))
    constants = dtype, list(FUNCTIONS)
    Kernel(emit_block, FunctionArguments, constants)(len(inputs), 2, inputs=inputs, outputs=outputs)
    epsilon = torch.finfo(dtype).eps
    for (name, function), actual in zip(FUNCTIONS.items(), outputs, strict=True):
        atol = 30 * epsilon if name in ("sin", "cos", "logaddexp") else 1e-30
        expected = function(inputs)
        torch.testing.assert_close(actual, expected, rtol=20 * epsilon, atol=atol, equal_nan=True, msg=name)


def test_kernel_with_strided_argument():
    kernel = Kernel(lambda arguments, block: None, FunctionArguments, "unused")
    with pytest.raises(TypeError, match="inputs must be a contiguous"):
        kernel(16, inputs=torch.zeros(32, dtype=torch.float64)[::2])
