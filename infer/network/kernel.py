"""Compiling a traced function as a cached numba kernel, and running it on blocks of LANE_COUNT lanes."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

import chirpsift.simulator
from chirpsift.infer.network.tracing import (
    DOUBLES,
    FLOAT,
    FLOATS,
    INT32S,
    INT64,
    INT64S,
    LANE_COUNT,
    Pointer,
    Value,
    emit_if,
    emit_loop,
    outline,
)
from chirpsift.jit import compile_with_cache
from chirpsift.threads import run_on_threads

_DTYPES = {
    **dict.fromkeys((FLOAT, FLOATS), torch.float32),
    **dict.fromkeys((INT64, INT64S), torch.int64),
    INT32S: torch.int32,
    DOUBLES: torch.float64,
}
_NEXT_BLOCK, _BLOCK_COUNT, _HEADER_SIZE = 0, 1, 2  # indices in the argument array

_emitters: dict[str, Callable[[Any, Value], None]] = {}


class Arguments(Pointer):
    """A kernel's arguments, as one array of integers and addresses. A subclass declares them in `element_types`."""

    element_types: ClassVar[dict[str, ir.Type | None]] = {}  # of each contiguous tensor, or None for an integer

    def __getattr__(self, name: str) -> Any:
        value = self[_HEADER_SIZE + list(self.element_types).index(name)]
        if (kind := self.element_types[name]) is None:
            return value
        return Pointer(self.builder, self.builder.inttoptr(value.node, kind.as_pointer()))

    @property
    def block_count(self) -> Value:
        return self[_BLOCK_COUNT]


class Kernel:
    """`emit_block(arguments, block)` is traced at the first call, unless the kernel is in numba's cache.

    `constants` must have a repr that identifies everything that `emit_block` reads, apart from source code.
    """

    def __init__(self, emit_block: Callable[[Any, Value], None], arguments_class: type[Arguments], constants: object):
        self.element_types = arguments_class.element_types
        key = hashlib.sha256(repr((arguments_class.__name__, constants, _hash_sources())).encode()).hexdigest()[:16]
        _emitters[key] = lambda array, block: outline(emit_block)(arguments_class(array.builder, array.node), block)

        def run_blocks(arguments: np.ndarray) -> None:
            _emit_kernel(key, arguments)  # type: ignore[call-arg]

        run_blocks.__qualname__ = f"run_blocks_{key}"  # names the cache file
        self.run_blocks: Any = compile_with_cache(nogil=True, no_cfunc_wrapper=True, _nrt=False)(run_blocks)

    def __call__(self, lane_count: int, thread_count: int = 1, **arguments: Tensor | int) -> None:
        """Threads take the blocks one at a time, so that none waits long for a thread that has lost its core.

        An omitted argument is 0, or a null pointer.
        """
        integers = [0, lane_count // LANE_COUNT]
        for name, kind in self.element_types.items():
            value = arguments.get(name, 0)
            if isinstance(value, Tensor):
                if value.dtype != _DTYPES[kind] or not value.is_contiguous() or not value.is_cpu:
                    raise TypeError(f"{name} must be a contiguous {_DTYPES[kind]} tensor on the CPU.")
                value = value.data_ptr()
            integers.append(value)
        if not self.run_blocks.signatures:  # compiles on this thread, which reports the progress
            self.run_blocks(np.zeros(len(integers), np.int64))
        array = np.array(integers, np.int64)

        def run_blocks(_: object = arguments) -> None:
            """It references the tensors, so that they outlive a thread that continues after an interrupt."""
            self.run_blocks(array)

        run_on_threads(run_blocks, thread_count)


def round_up_to_blocks(count: int) -> int:
    return -(-count // LANE_COUNT) * LANE_COUNT


@functools.cache
def _hash_sources() -> str:
    """Of the modules from which traced code takes functions and constants."""
    network = Path(__file__).parent
    directories = network, network.parent / "compression", Path(chirpsift.simulator.__file__).parent
    paths = [path for directory in directories for path in sorted(directory.rglob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


@intrinsic(prefer_literal=True)
def _emit_kernel(typing_context: Any, key: Any, array: Any) -> Any:
    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, operands: Any) -> Any:
        arguments = Pointer(builder, context.make_array(array)(context, builder, operands[1]).data)
        with emit_loop(arguments[_BLOCK_COUNT]):
            block = Value(builder, builder.atomic_rmw("add", arguments.offset(_NEXT_BLOCK).node, INT64(1), "monotonic"))
            with emit_if(block < arguments[_BLOCK_COUNT]):
                _emitters[key.literal_value](arguments, block)
        return context.get_dummy_value()

    return types.void(key, array), emit_code
