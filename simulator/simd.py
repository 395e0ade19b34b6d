"""A numba type for LANE_COUNT complex64 values in SIMD registers, for loops that LLVM does not vectorise.

In memory a vector is LANE_COUNT real parts followed by as many imaginary parts. Kernels add and subtract vectors,
and multiply one by another, by a float32 or by a complex64.
"""

import math
import operator
import threading
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable
from numpy.typing import NDArray

from chirpsift.jit import intrinsic

LANE_COUNT = 8
VECTOR_SIZE = 2 * LANE_COUNT  # float32 values

_IR_VECTOR = ir.VectorType(ir.FloatType(), VECTOR_SIZE)
_REAL_PARTS, _IMAGINARY_PARTS = list(range(LANE_COUNT)), list(range(LANE_COUNT, VECTOR_SIZE))
_CACHE_LINE_SIZE = 64  # bytes
_MAX_RETAINED_SIZE = 2**22  # float32 values of a thread's workspace
_thread_state = threading.local()


class _ComplexVector(types.Type):
    pass


_VECTOR = _ComplexVector("ComplexVector")


@register_model(_ComplexVector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any):
        super().__init__(manager, numba_type, _IR_VECTOR)


def allocate_vectors(*shape: int) -> NDArray[np.float32]:
    """An uninitialised array of shape (*shape, VECTOR_SIZE), in which no vector spans two cache lines."""
    size = math.prod(shape) * VECTOR_SIZE
    buffer = np.empty(size + VECTOR_SIZE, np.float32)
    offset = -buffer.ctypes.data % _CACHE_LINE_SIZE // buffer.itemsize
    return buffer[offset : offset + size].reshape(*shape, VECTOR_SIZE)


def get_workspace(group_count: int, length: int) -> NDArray[np.float32]:
    """As `allocate_vectors`, in memory that the thread's next call reuses."""
    size = group_count * length * VECTOR_SIZE
    buffer = getattr(_thread_state, "workspace", None)
    if buffer is None or len(buffer) < size:
        buffer = allocate_vectors(group_count * length).ravel()
        _thread_state.workspace = buffer if size <= _MAX_RETAINED_SIZE else None
    return buffer[:size].reshape(group_count, length, VECTOR_SIZE)


def pack_vectors(rows: NDArray) -> NDArray[np.float32]:
    """Put each of `rows` in a lane. The shape is (groups, columns, VECTOR_SIZE), and unused lanes are 0."""
    groups = np.pad(rows, ((0, -len(rows) % LANE_COUNT), (0, 0))).reshape(-1, LANE_COUNT, rows.shape[1]).mT
    vectors = allocate_vectors(*groups.shape[:2])
    vectors[..., :LANE_COUNT], vectors[..., LANE_COUNT:] = groups.real, groups.imag
    return vectors


def _get_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.gep(builder.bitcast(data, _IR_VECTOR.as_pointer()), [arguments[1]])


def _shuffle(builder: Any, first: Any, second: Any, indices: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(ir.IntType(32), len(indices)), indices))


def _split_parts(builder: Any, vector: Any) -> list[Any]:
    return [_shuffle(builder, vector, vector, indices) for indices in (_REAL_PARTS, _IMAGINARY_PARTS)]


def _broadcast(builder: Any, scalar: Any, count: int) -> Any:
    vector = builder.insert_element(ir.Constant(_IR_VECTOR, ir.Undefined), scalar, ir.IntType(32)(0))
    return _shuffle(builder, vector, vector, [0] * count)


def _is_vector_array(array: Any) -> bool:
    return array.dtype == types.float32 and array.layout == "C"


@intrinsic
def load_vector(_: Any, array: Any, index: Any) -> tuple | None:
    """The vector at a flat `index` of a contiguous float32 array."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_get_pointer(context, builder, signature, arguments), align=4)

    return (_VECTOR(array, types.intp), generate) if _is_vector_array(array) else None


@intrinsic
def store_vector(_: Any, array: Any, index: Any, vector: Any) -> tuple | None:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _get_pointer(context, builder, signature, arguments), align=4)

    return (types.void(array, types.intp, _VECTOR), generate) if _is_vector_array(array) else None


@intrinsic
def build_zero_vector(_: Any) -> tuple:
    return _VECTOR(), lambda *_: ir.Constant(_IR_VECTOR, None)


@intrinsic
def multiply_parts(_: Any, first: Any, second: Any) -> tuple:
    """The product of the real parts, plus i times that of the imaginary parts."""
    return _VECTOR(_VECTOR, _VECTOR), lambda _, builder, __, arguments: builder.fmul(*arguments)


@intrinsic
def swap_parts(_: Any, vector: Any) -> tuple:
    indices = _IMAGINARY_PARTS + _REAL_PARTS
    return _VECTOR(_VECTOR), lambda _, builder, __, arguments: _shuffle(builder, arguments[0], arguments[0], indices)


@intrinsic
def interleave_parts(_: Any, vector: Any) -> tuple:
    """The vector in the memory layout of a complex64 array."""
    indices = [index for pair in zip(_REAL_PARTS, _IMAGINARY_PARTS, strict=True) for index in pair]
    return _VECTOR(_VECTOR), lambda _, builder, __, arguments: _shuffle(builder, arguments[0], arguments[0], indices)


@intrinsic
def find_max_power(_: Any, vector: Any) -> tuple:
    """The largest squared magnitude among the lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        power = builder.fadd(*_split_parts(builder, builder.fmul(arguments[0], arguments[0])))
        function_type = ir.FunctionType(ir.FloatType(), [power.type])
        name = f"llvm.vector.reduce.fmax.v{LANE_COUNT}f32"
        return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), [power])

    return types.float32(_VECTOR), generate


@type_callable(operator.add)
@type_callable(operator.sub)
def _type_sum(_: Any) -> Any:
    return lambda first, second: _VECTOR if first == second == _VECTOR else None


@type_callable(operator.mul)
def _type_product(_: Any) -> Any:
    factor_types = _VECTOR, types.float32, types.complex64
    return lambda first, second: _VECTOR if first == _VECTOR and second in factor_types else None


@lower_builtin(operator.add, _ComplexVector, _ComplexVector)
def _lower_sum(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.fadd(*arguments)


@lower_builtin(operator.sub, _ComplexVector, _ComplexVector)
def _lower_difference(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.fsub(*arguments)


@lower_builtin(operator.mul, _ComplexVector, types.float32)
def _lower_real_product(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.fmul(arguments[0], _broadcast(builder, arguments[1], VECTOR_SIZE))


@lower_builtin(operator.mul, _ComplexVector, _ComplexVector)
@lower_builtin(operator.mul, _ComplexVector, types.complex64)
def _lower_complex_product(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    a, b = _split_parts(builder, arguments[0])
    if signature.args[1] == _VECTOR:
        c, d = _split_parts(builder, arguments[1])
    else:
        c, d = (_broadcast(builder, builder.extract_value(arguments[1], i), LANE_COUNT) for i in (0, 1))
    real = builder.fsub(builder.fmul(a, c), builder.fmul(b, d))
    imaginary = builder.fadd(builder.fmul(a, d), builder.fmul(b, c))
    return _shuffle(builder, real, imaginary, _REAL_PARTS + _IMAGINARY_PARTS)
