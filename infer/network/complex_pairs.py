"""Sums, and complex arithmetic on pairs of real tensors, which can be traced into a kernel."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor


def compute_sum(values: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.add, values)


def compute_norm(values: Iterable[Tensor]) -> Tensor:
    return compute_sum(value**2 for value in values).sqrt()


@dataclass(frozen=True)
class Complex:
    real: Tensor
    imag: Tensor

    @classmethod
    def from_angle(cls, angle: Tensor) -> Complex:
        return cls(angle.cos(), angle.sin())

    @classmethod
    def from_sum(cls, terms: Iterable[Complex]) -> Complex:
        first, *others = terms
        return sum(others, first)

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __mul__(self, other: Complex | Tensor | float) -> Complex:
        if not isinstance(other, Complex):
            return Complex(self.real * other, self.imag * other)
        return Complex(self.real * other.real - self.imag * other.imag, self.real * other.imag + self.imag * other.real)

    def conj(self) -> Complex:
        return Complex(self.real, -self.imag)

    def where(self, condition: Tensor, other: Complex) -> Complex:
        return Complex(self.real.where(condition, other.real), self.imag.where(condition, other.imag))

    @property
    def power(self) -> Tensor:
        return self.real**2 + self.imag**2
