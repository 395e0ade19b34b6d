"""Tracing elementwise torch code into LLVM's vector instructions.

A `Value` has the operators and elementwise methods of a tensor, but each of them emits an instruction. Calling a
function of tensors with values therefore compiles it, with its Python loops, lists and dictionaries unrolled.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from torch import Tensor

from chirpsift.infer.network import elementary
from chirpsift.simulator.numerics import interpolate_linear

LANE_COUNT = 16  # elements of a vector: two AVX2 registers of float32
FLOAT, DOUBLE, INT32, INT64 = ir.FloatType(), ir.DoubleType(), ir.IntType(32), ir.IntType(64)
FLOATS, DOUBLES, INT32S, INT64S = (ir.VectorType(kind, LANE_COUNT) for kind in (FLOAT, DOUBLE, INT32, INT64))

_BIT_COUNTS = {FLOAT: 32, DOUBLE: 64}
_ZERO_INDICES = ir.Constant(INT32S, [0] * LANE_COUNT)
_FLOAT_FLAGS = ("contract", "arcp")  # no reassociation, which would undo the range reductions


def outline(function: Callable) -> Any:
    """Emit `function` once for each combination of argument types, and call it. It takes values, and may return one."""

    @functools.wraps(function)
    def call(*arguments: Value) -> Any:
        builder, types = arguments[0].builder, [argument.node.type for argument in arguments]
        name = f"{function.__qualname__}({', '.join(map(str, types))})"
        if name not in builder.module.globals:
            callee = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), types), name)
            callee.linkage = "internal"
            callee.attributes.add("noinline")
            body = ir.IRBuilder(callee.append_basic_block())
            output = function(*(type(old)(body, new) for old, new in zip(arguments, callee.args, strict=True)))
            if output is None:
                body.ret_void()
            else:  # the return type is known only now
                callee.ftype.return_type = callee.return_value.type = output.node.type
                body.ret(output.node)
        return Value(builder, builder.call(builder.module.globals[name], [argument.node for argument in arguments]))

    return call


def _define_operator(float_name: str, integer_name: str, is_reflected: bool = False) -> Callable[[Value, Any], Value]:
    def apply_operator(self: Value, other: Any) -> Value:
        if not isinstance(other, Value | int | float):
            return NotImplemented
        operands = self.broadcast(other)[:: -1 if is_reflected else 1]
        if self.is_float:
            return self.wrap(getattr(self.builder, float_name)(*operands, flags=_FLOAT_FLAGS))
        return self.wrap(getattr(self.builder, integer_name)(*operands))

    return apply_operator


def _define_comparison(symbol: str) -> Callable[[Value, Any], Any]:
    def compare(self: Value, other: Any) -> Value:
        emit_float = self.builder.fcmp_unordered if symbol == "!=" else self.builder.fcmp_ordered
        return self.wrap((emit_float if self.is_float else self.builder.icmp_signed)(symbol, *self.broadcast(other)))

    return compare


class Value:
    """A scalar, or a vector of LANE_COUNT elements, in the function that `builder` is emitting."""

    def __init__(self, builder: ir.IRBuilder, node: ir.Value):
        self.builder, self.node = builder, node
        self.is_vector = isinstance(node.type, ir.VectorType)
        self.element_type = node.type.element if self.is_vector else node.type
        self.is_double = isinstance(self.element_type, ir.DoubleType)
        self.is_float = self.is_double or isinstance(self.element_type, ir.FloatType)
        self.mantissa_bits = 52 if self.is_double else 23

    @classmethod
    def __torch_function__(cls, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Value:
        if function.__name__ == "where":
            condition, chosen, other = args
            return chosen.where(condition, other) if isinstance(chosen, Value) else other.where(~condition, chosen)
        return getattr(cls, function.__name__)(*args, **(kwargs or {}))

    def __bool__(self) -> bool:
        raise TypeError("Traced code cannot branch on a value. Use where().")

    def wrap(self, node: ir.Value) -> Value:
        return Value(self.builder, node)

    def new_constant(self, number: float, kind: ir.Type | None = None) -> Value:
        """A constant of the type `kind`, by default this value's."""
        kind = kind or self.node.type
        if isinstance(kind, ir.VectorType):
            return self.new_constant(number, kind.element).to_vector()
        return self.wrap(ir.Constant(kind, number))

    def to_vector(self) -> Value:
        if self.is_vector:
            return self
        kind = ir.VectorType(self.element_type, LANE_COUNT)
        if isinstance(self.node, ir.Constant):
            return self.wrap(ir.Constant(kind, [self.node] * LANE_COUNT))
        undefined = ir.Constant(kind, ir.Undefined)
        first = self.builder.insert_element(undefined, self.node, INT32(0))
        return self.wrap(self.builder.shuffle_vector(first, undefined, _ZERO_INDICES))

    def broadcast(self, other: Any) -> tuple[ir.Value, ir.Value]:
        """This value and `other`, a value or a number, with one type."""
        other = other if isinstance(other, Value) else self.new_constant(other, self.element_type)
        return (
            (self.to_vector().node, other.to_vector().node)
            if self.is_vector or other.is_vector
            else (self.node, other.node)
        )

    def _get_type(self, element_type: ir.Type) -> ir.Type:
        return ir.VectorType(element_type, LANE_COUNT) if self.is_vector else element_type

    def convert(self, element_type: ir.Type) -> Value:
        """A numeric conversion. A boolean converts only through `where`."""
        kind, builder = self._get_type(element_type), self.builder
        if element_type == self.element_type:
            return self
        if element_type in _BIT_COUNTS and self.is_float:
            return self.wrap((builder.fptrunc if self.is_double else builder.fpext)(self.node, kind))
        if element_type in _BIT_COUNTS:  # AVX2 cannot convert from int64
            return self.wrap(builder.sitofp(self.convert(INT32).node, kind))
        return self.wrap(
            (builder.fptosi if self.is_float else builder.sext if element_type == INT64 else builder.trunc)(
                self.node, kind
            )
        )

    def reinterpret(self) -> Value:
        """The bits of a float as an integer, or the reverse."""
        counterparts = {FLOAT: INT32, DOUBLE: INT64, INT32: FLOAT, INT64: DOUBLE}
        return self.wrap(self.builder.bitcast(self.node, self._get_type(counterparts[self.element_type])))

    def get_lane(self, lane: int) -> Value:
        return self.wrap(self.builder.extract_element(self.node, INT32(lane)))

    def _call_intrinsic(self, name: str, *operands: ir.Value) -> Value:
        kind = operands[0].type
        suffix = f"v{LANE_COUNT}" * isinstance(kind, ir.VectorType) + f"f{_BIT_COUNTS[self.element_type]}"
        signature = ir.FunctionType(kind, [kind] * len(operands))
        function = cgutils.get_or_insert_function(self.builder.module, signature, f"llvm.{name}.{suffix}")
        return self.wrap(self.builder.call(function, operands))

    # The remainder is the interface of torch.Tensor.
    __add__ = __radd__ = _define_operator("fadd", "add")
    __mul__ = __rmul__ = _define_operator("fmul", "mul")
    __sub__, __rsub__ = _define_operator("fsub", "sub"), _define_operator("fsub", "sub", True)
    __truediv__, __rtruediv__ = _define_operator("fdiv", ""), _define_operator("fdiv", "", True)
    __and__, __or__, __xor__ = _define_operator("", "and_"), _define_operator("", "or_"), _define_operator("", "xor")
    __lshift__, __rshift__ = _define_operator("", "shl"), _define_operator("", "ashr")
    __lt__, __le__, __gt__, __ge__ = map(_define_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = map(_define_comparison, ("==", "!="))  # type: ignore[assignment]

    exp, expm1 = outline(elementary.compute_exp), outline(elementary.compute_expm1)
    log, log1p = outline(elementary.compute_log), outline(elementary.compute_log1p)
    tanh, asinh = outline(elementary.compute_tanh), outline(elementary.compute_asinh)
    sin, cos = outline(elementary.compute_sin), outline(elementary.compute_cos)
    atan2 = outline(elementary.compute_atan2)

    def __neg__(self) -> Value:
        return self * -1

    def __invert__(self) -> Value:
        return self ^ 1

    def __mod__(self, period: float) -> Value:
        return (self - (self / period).floor() * period).clamp(0, period)

    def __pow__(self, exponent: Any) -> Value:
        if not isinstance(exponent, int):
            return (self.log() * exponent).exp()
        power = functools.reduce(lambda a, b: a * b, [self] * abs(exponent))
        return power if exponent > 0 else 1 / power

    def __rpow__(self, base: float) -> Value:
        return (self * float(np.log(base))).exp()

    def to(self, other: Value) -> Value:
        return self.convert(other.element_type)

    def double(self) -> Value:
        return self.convert(DOUBLE)

    def where(self, condition: Any, other: Any) -> Value:
        chosen = self.to_vector() if condition.is_vector else self
        return self.wrap(self.builder.select(condition.node, *chosen.broadcast(other)))

    def any(self) -> Value:
        return self.wrap(self.builder.bitcast(self.node, ir.IntType(LANE_COUNT))) != 0

    def maximum(self, other: Any) -> Value:
        """NaN if this value is. The order of the operands makes it one instruction."""
        own, bound = map(self.wrap, self.broadcast(other))
        return bound.where(bound > own, own)

    def minimum(self, other: Any) -> Value:
        own, bound = map(self.wrap, self.broadcast(other))
        return bound.where(bound < own, own)

    def clamp(self, min: Any = None, max: Any = None) -> Value:
        raised = self if min is None else self.maximum(min)
        return raised if max is None else raised.minimum(max)

    def abs(self) -> Value:
        return self._call_intrinsic("fabs", self.node)

    def floor(self) -> Value:
        return self._call_intrinsic("floor", self.node)

    def sqrt(self) -> Value:
        return self._call_intrinsic("sqrt", self.node)

    def copysign(self, sign: Value) -> Value:
        return self._call_intrinsic("copysign", *self.broadcast(sign))

    def rsqrt(self) -> Value:
        return 1 / self.sqrt()

    def reciprocal(self) -> Value:
        return 1 / self

    def square(self) -> Value:
        return self * self

    def lerp(self, end: Value, weight: Value) -> Value:
        return self + (end - self) * weight

    def addcmul(self, a: Value, b: Value) -> Value:
        return self + a * b

    def addcdiv(self, a: Value, b: Value) -> Value:
        return self + a / b

    def arccos(self) -> Value:
        return ((1 - self) * (1 + self)).sqrt().atan2(self)

    def arcsin(self) -> Value:
        return self.atan2(((1 - self) * (1 + self)).sqrt())

    def sigmoid(self) -> Value:
        return 1 / (1 + (-self).exp())

    def log_sigmoid(self) -> Value:
        return self.minimum(0) - (-self.abs()).exp().log1p()

    def logaddexp(self, other: Value) -> Value:
        return self.maximum(other) + (-(self - other).abs()).exp().log1p()


class Pointer(Value):
    """An array. Indexing with a vector gathers. Nothing checks an index."""

    @classmethod
    def allocate(cls, kind: ir.Type, count: Value) -> Pointer:
        """Uninitialised stack memory, until the function returns. Do not call it in a loop."""
        return cls(count.builder, count.builder.alloca(kind, count.node))

    @classmethod
    def create_variable(cls, value: Value, is_initialised: bool = True) -> Pointer:
        """An array of one element like `value`, which a loop can update and LLVM keeps in a register."""
        variable = cls(value.builder, cgutils.alloca_once(value.builder, value.node.type))
        if is_initialised:
            variable[0] = value
        return variable

    def offset(self, count: Value | int) -> Pointer:
        index = count.node if isinstance(count, Value) else INT64(count)
        return Pointer(self.builder, self.builder.gep(self.node, [index], inbounds=True))

    def __getitem__(self, index: Value | int) -> Any:
        if isinstance(index, Value) and index.is_vector:
            return _gather(self, index)
        return self.wrap(self.builder.load(self.offset(index).node, align=4))

    def __setitem__(self, index: Value | int, value: Any) -> None:
        self.builder.store(value.node, self.offset(index).node, align=4)


@outline
def _gather(array: Pointer, indices: Value) -> Value:
    lanes = array[indices.get_lane(0)].to_vector().node
    for lane in range(1, LANE_COUNT):
        lanes = array.builder.insert_element(lanes, array[indices.get_lane(lane)].node, INT32(lane))
    return array.wrap(lanes)


@contextmanager
def emit_loop(stop: Value, step: int = 1) -> Iterator[Value]:
    """The body runs for each int64 index in range(0, stop, step)."""
    with cgutils.for_range_slice(stop.builder, INT64(0), stop.node, INT64(step)) as (index, _):
        yield stop.wrap(index)


@contextmanager
def emit_if(condition: Value) -> Iterator[None]:
    with condition.builder.if_then(condition.node):
        yield


@interpolate_linear.register  # type: ignore[arg-type]
def _interpolate_traced(x: Value, knots: Tensor, values: Tensor) -> Value:  # type: ignore[misc]
    """A binary search in tables that are constants of the kernel."""
    dtype = np.float64 if x.is_double else np.float32
    knot_table, value_table = (_embed_table(x, table.numpy().astype(dtype)) for table in (knots, values))
    below, count = x.new_constant(0, INT32S), len(knots) - 1
    while count > 1:
        middle, count = below + count // 2, count - count // 2
        below = middle.where(knot_table[middle] <= x, below)
    start, end = knot_table[below], knot_table[below + 1]
    return value_table[below].lerp(value_table[below + 1], (x - start) / (end - start))


def _embed_table(like: Value, table: np.ndarray) -> Pointer:
    module, data = like.builder.module, cgutils.make_bytearray(table.tobytes())
    constant = cgutils.global_constant(module, module.get_unique_name("table"), data)
    constant.align = 8
    return Pointer(like.builder, like.builder.bitcast(constant, like.element_type.as_pointer()))
