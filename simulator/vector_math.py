"""float32 functions for kernels. LLVM vectorises loops over them, but not loops over libm's."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from chirpsift.jit import compile_inline, intrinsic

# Python's literals would promote an expression to float64. mypy cannot follow numba's mixing of the two precisions.
ZERO: Any = np.float32(0)
HALF: Any = np.float32(0.5)
ONE: Any = np.float32(1)

_LOG2_E, _LN_2 = np.float32(1 / math.log(2)), np.float32(math.log(2))
_MIN_EXPONENT, _MAX_EXPONENT = np.float32(-87), np.float32(88)


def _fit_polynomial(function: Any, domain: tuple[float, float], degree: int) -> tuple[np.float32, ...]:
    """The coefficients of the Chebyshev interpolant, from the highest power to the constant."""
    polynomial = np.polynomial.Chebyshev.interpolate(function, degree, domain).convert(kind=np.polynomial.Polynomial)
    return tuple(polynomial.coef[::-1].astype(np.float32))


_EXP2 = _fit_polynomial(np.exp2, (-0.5, 0.5), 5)
# Polynomials in the square of an angle of at most half a turn
_COSINE = _fit_polynomial(lambda square: np.cos(math.tau * np.sqrt(square)), (0, 0.25), 6)
_SINE_RATIO = _fit_polynomial(lambda square: math.tau * np.sinc(2 * np.sqrt(square)), (0, 0.25), 5)
# ln((1 + s) / (1 - s)) / s as a polynomial in s^2
_LOG_RATIO = tuple(np.float32(2 / power) for power in (9, 7, 5, 3, 1))


@intrinsic
def _evaluate_polynomial(_: Any, coefficients: Any, x: Any) -> tuple:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        total, *others = cgutils.unpack_tuple(builder, arguments[0])
        for coefficient in others:
            total = builder.fadd(builder.fmul(total, arguments[1]), coefficient)
        return total

    return types.float32(coefficients, types.float32), generate


@intrinsic
def reinterpret_as_float(_: Any, bits: Any) -> tuple:
    return types.float32(types.int32), lambda _, builder, __, arguments: builder.bitcast(arguments[0], ir.FloatType())


@intrinsic
def reinterpret_as_integer(_: Any, x: Any) -> tuple:
    """Non-negative floats have the same order as their bit patterns."""
    return types.int32(types.float32), lambda _, builder, __, arguments: builder.bitcast(arguments[0], ir.IntType(32))


@compile_inline
def compute_exp(x: np.float32) -> np.float32:
    """exp(x), with x clamped to the range of normal results. The relative error is 1e-7 (3 + |x|)."""
    exponent = min(max(x, _MIN_EXPONENT), _MAX_EXPONENT) * _LOG2_E
    whole = np.floor(exponent + HALF)
    return _evaluate_polynomial(_EXP2, exponent - whole) * reinterpret_as_float((np.int32(whole) + 127) << 23)


@compile_inline
def compute_log(x: np.float32) -> np.float32:
    """ln x for a positive, normal x, to 2e-7 (1 + |ln x|)."""
    bits = reinterpret_as_integer(x)
    exponent = np.int32((bits - 0x3F3504F3) >> 23)  # the constant is sqrt(1/2)
    mantissa = reinterpret_as_float(bits - (exponent << 23))
    ratio = (mantissa - ONE) / (mantissa + ONE)
    return ratio * _evaluate_polynomial(_LOG_RATIO, ratio * ratio) + np.float32(exponent) * _LN_2


@compile_inline
def compute_rotation(turns: Any) -> np.complex64:
    """exp(2 pi i turns), to 2e-6. `turns` is float32, or float64 if its whole part is large."""
    fraction = np.float32(turns - np.floor(turns + HALF))
    square = fraction * fraction
    return build_complex(_evaluate_polynomial(_COSINE, square), fraction * _evaluate_polynomial(_SINE_RATIO, square))


@intrinsic
def build_complex(_: Any, real: Any, imaginary: Any) -> tuple:
    """A complex64 from its parts."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = context.make_complex(builder, types.complex64)
        value.real, value.imag = arguments
        return value._getvalue()

    return types.complex64(types.float32, types.float32), generate


@compile_inline
def scale_complex(z: np.complex64, factor: np.float32) -> np.complex64:
    return build_complex(z.real * factor, z.imag * factor)


@compile_inline
def square_magnitude(z: Any) -> Any:
    return z.real * z.real + z.imag * z.imag
