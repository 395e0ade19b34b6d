"""Each event's summary and profile likelihood as one row of a matrix, which elementwise code reads by name."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from chirpsift.infer.network.tracing import FLOAT, INT32, INT64, Pointer, Value, emit_loop

Shapes = tuple[tuple[str, tuple[int, ...]], ...]
"""The name and the shape of each field of one event, in the order of the columns."""


@dataclass(frozen=True)
class EventMatrix:
    matrix: Tensor  # (events, columns), float32
    shapes: Shapes

    @classmethod
    def from_fields(cls, fields: dict[str, Tensor]) -> Self:
        """Each field has the events on its first axis."""
        matrix = torch.cat([value.reshape(len(value), -1) for value in fields.values()], 1).float()
        return cls(matrix, tuple((name, tuple(value.shape[1:])) for name, value in fields.items()))


@dataclass(frozen=True)
class Field:
    """An array of one event. An index may also be a floating-point tensor of whole numbers."""

    load: Callable[[Any], Tensor]
    column: Any
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        column = self.column + index * math.prod(self.shape[1:])
        return Field(self.load, column, self.shape[1:]) if self.shape[1:] else self.load(column)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def flatten(self) -> "Field":
        return Field(self.load, self.column, (math.prod(self.shape),))

    def unbind(self, axis: int) -> list[Any]:
        """As a tensor's, for a field with one axis."""
        return list(self)


class Event:
    """The fields of a row as attributes: a tensor for a scalar, and otherwise a `Field`."""

    def __init__(self, shapes: Shapes):
        self._fields, self.column_count = {}, 0
        for name, shape in shapes:
            self._fields[name] = self.column_count, shape
            self.column_count += math.prod(shape)

    def __getattr__(self, name: str) -> Any:
        column, shape = self._fields[name]
        return Field(self.load_column, column, shape) if shape else self.load_column(column)

    def load_column(self, column: Any) -> Any:
        raise NotImplementedError

    def sum_terms(self, count: int, compute_terms: Callable[[Any], Sequence[Any]], condition: Any = None) -> list[Any]:
        """The sums of each of `compute_terms(index)` over range(count), without unrolling the loop.

        They are 0 where `condition` is false.
        """
        raise NotImplementedError


class TensorEvent(Event):
    """All rows at once, for torch on any device. Values broadcast against (samples, events)."""

    def __init__(self, table: EventMatrix):
        super().__init__(table.shapes)
        self.columns, self.events = (
            table.matrix.T.contiguous(),
            torch.arange(len(table.matrix), device=table.matrix.device),
        )

    def load_column(self, column: Tensor | int) -> Tensor:
        if isinstance(column, int):
            return self.columns[column]
        return self.columns[column.long().clamp(0, self.column_count - 1), self.events]

    def sum_terms(
        self, count: int, compute_terms: Callable[[Any], Sequence[Any]], condition: Any = None
    ) -> list[Tensor]:
        indices = torch.arange(count, dtype=self.columns.dtype, device=self.events.device)[:, None, None]
        sums = [terms.sum(0) for terms in compute_terms(indices)]
        return sums if condition is None else [total.where(condition, 0) for total in sums]


class TracedEvent(Event):
    """The row `indices[lane]` of `matrix` in each lane of a kernel."""

    def __init__(self, shapes: Shapes, matrix: Pointer, indices: Value):
        super().__init__(shapes)
        self.matrix, self.row_starts = matrix, indices * self.column_count

    def load_column(self, column: Value | int) -> Value:
        if isinstance(column, int):
            return self.matrix.offset(column)[self.row_starts]
        # A NaN selects column 0.
        return self.matrix[self.row_starts + column.where(column >= 0, 0).minimum(self.column_count - 1).convert(INT32)]

    def sum_terms(
        self, count: int, compute_terms: Callable[[Any], Sequence[Any]], condition: Any = None
    ) -> list[Value]:
        stop = self.matrix.new_constant(count, INT64)
        with emit_loop(stop if condition is None else stop.where(condition.any(), 0)) as index:
            terms, sums = compute_terms(index.convert(FLOAT).to_vector()), []
            for term in terms:
                total = Pointer.create_variable(term, is_initialised=False)
                total[0] = term + total[0].where(index > 0, 0)
                sums.append(total)
        return [total[0] if condition is None else total[0].where(condition, 0) for total in sums]
