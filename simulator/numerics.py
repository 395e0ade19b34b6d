"""Small tensor operations that torch lacks, or does slowly on a CPU."""

import math
from collections.abc import Mapping
from functools import singledispatch

import torch
from torch import Tensor

from chirpsift.types import Parameters

TAU = 2 * math.pi


def compute_phasor(angle: Tensor) -> Tensor:
    """exp(i angle). Twice as fast as `torch.polar`."""
    return torch.complex(angle.cos(), angle.sin())


def compute_power(z: Tensor) -> Tensor:
    """|z|^2. Four times as fast as squaring `abs`."""
    return torch.addcmul(z.real.square(), z.imag, z.imag)


def compute_inner_product(a: Tensor, b: Tensor) -> Tensor:
    """The complex inner product of whitened series along the last axis: sum of a conj(b)."""
    return (a * b.conj()).sum(-1)


def multiply_by_real_matrix(z: Tensor, matrix: Tensor) -> Tensor:
    """A complex tensor times a real matrix, at half the cost of a complex product."""
    return torch.complex(z.real.contiguous() @ matrix, z.imag.contiguous() @ matrix)


@singledispatch  # a traced kernel has its own search
def interpolate_linear(x: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    """Piecewise-linear interpolation in a table with increasing `knots`, extended linearly at both ends."""
    knots, values = knots.to(x), values.to(x)
    i = torch.searchsorted(knots, x.contiguous()).clamp(1, len(knots) - 1)
    return torch.lerp(values[i - 1], values[i], (x - knots[i - 1]) / (knots[i] - knots[i - 1]))


def index_parameters(parameters: Parameters, index: Tensor | slice | int | tuple) -> Parameters:
    """Apply the same index to every parameter."""
    return {name: value[index] for name, value in parameters.items()}


def to_parameter_batch(values: Mapping[str, float]) -> Parameters:
    """One event's values as a batch of one."""
    return {name: torch.tensor([value], dtype=torch.float64) for name, value in values.items()}


def select_by_prefix(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """The entries whose keys start with `prefix` and a dot, with that removed from the keys."""
    return {k.removeprefix(f"{prefix}."): v for k, v in tensors.items() if k.startswith(f"{prefix}.")}
