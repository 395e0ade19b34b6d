"""Elementary functions of a traced `Value`, from arithmetic alone, so that they compile to SIMD instructions.

Each reduces its argument's range and sums a Taylor series, to within a few rounding errors in float32 or float64.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from chirpsift.infer.network.tracing import Value

# The leading bits of two constants. Their products with small integers are exact.
_LN_2_HEAD, _PI_HEAD = 0.693359375, 3.140625


def _sum_series(x: Value, coefficients: Sequence[float]) -> Value:
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


def _round_to_integer(x: Value) -> tuple[Value, Value]:
    """The nearest integer as a float, and an integer whose low bits are that one's."""
    offset = 1.5 * 2**x.mantissa_bits
    shifted = x + offset
    return shifted - offset, shifted.reinterpret()


def compute_exp(x: Value) -> Value:
    """Saturates near the smallest and the largest normal number."""
    limit, bias, term_count = (708, 1023, 13) if x.is_double else (87, 127, 7)
    x = x.clamp(-limit, limit)
    exponent, bits = _round_to_integer(x * (1 / math.log(2)))
    remainder = x - exponent * _LN_2_HEAD - exponent * (math.log(2) - _LN_2_HEAD)
    series = _sum_series(remainder, [1 / math.factorial(n) for n in range(term_count)])
    return series * ((bits + bias) << x.mantissa_bits).reinterpret()


def compute_expm1(x: Value) -> Value:
    series = x * _sum_series(x, [1 / math.factorial(n + 1) for n in range(13 if x.is_double else 7)])
    return series.where(x.abs() < 0.35, x.exp() - 1)


def compute_log(x: Value) -> Value:
    exponent = (x.reinterpret() - x.new_constant(math.sqrt(0.5)).reinterpret()) >> x.mantissa_bits
    mantissa = (x.reinterpret() - (exponent << x.mantissa_bits)).reinterpret()
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * _sum_series(ratio * ratio, [2 / (2 * n + 1) for n in range(10 if x.is_double else 5)])
    special = x.sqrt().where(x != 0, -math.inf)  # NaN for a negative x, and infinite for an infinite one
    return (series + exponent.to(x) * math.log(2)).where((x > 0) & (x < math.inf), special)


def compute_log1p(x: Value) -> Value:
    """The ratio cancels the rounding error of 1 + x."""
    rounded = 1 + x
    return (rounded.log() * (x / (rounded - 1))).where(rounded != 1, x)


def compute_tanh(x: Value) -> Value:
    decay = (-2 * x.abs()).expm1()
    return (decay / (2 + decay)).copysign(x)


def compute_asinh(x: Value) -> Value:
    return (x.abs() + x * x / (1 + (1 + x * x).sqrt())).log1p().copysign(x)


def _compute_shifted_sine(x: Value, half_turns: float) -> Value:
    """sin(x + pi * half_turns)."""
    count, bits = _round_to_integer(x * (1 / math.pi) + half_turns)
    remainder = x - (count - half_turns) * _PI_HEAD - (count - half_turns) * (math.pi - _PI_HEAD)
    coefficients = [(-1) ** n / math.factorial(2 * n + 1) for n in range(11 if x.is_double else 7)]
    series = remainder * _sum_series(remainder * remainder, coefficients)
    return series.where((bits & 1) == 0, -series)


def compute_sin(x: Value) -> Value:
    return _compute_shifted_sine(x, 0)


def compute_cos(x: Value) -> Value:
    return _compute_shifted_sine(x, 0.5)


def compute_atan2(y: Value, x: Value) -> Value:
    tangent = y.abs().minimum(x.abs()) / y.abs().maximum(x.abs()).clamp(min=1e-37)
    for _ in range(2):  # halves the angle
        tangent = tangent / (1 + (1 + tangent * tangent).sqrt())
    coefficients = [4 * (-1) ** n / (2 * n + 1) for n in range(11 if x.is_double else 5)]
    angle = tangent * _sum_series(tangent * tangent, coefficients)
    angle = angle.where(y.abs() <= x.abs(), math.pi / 2 - angle)
    return angle.where(x >= 0, math.pi - angle).copysign(y).where(x == x, x)  # the extrema drop a NaN x
