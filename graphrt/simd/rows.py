"""Rows that are computed as they are read, so that a chain of them costs one pass."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace

from graphrt.simd.kernel import Kernel
from graphrt.simd.values import Count, Index, Pointer, Ramp, Value, Variable

Combine = Callable[[Value, Value], Value]
_CHAINS = 4  # Independent sums, so that an addition need not wait for the one before.


@dataclass(frozen=True)
class Row:
    k: Kernel
    size: Count
    dtype: str
    at: Callable[[Index], Value]
    reserve: Callable[..., Pointer]  # Gives private memory for one such row, or a size and type.
    stored: bool = False  # Whether reading it is only a load.

    __iter__ = None  # Or Python's `sum` would index it for ever.

    def __getitem__(self, index: Index) -> Value:
        if isinstance(index, int) and index not in range(
            self.size if isinstance(self.size, int) else 1
        ):
            raise IndexError(f"a row may not have an element {index}; index the tensor instead")
        return self.at(index)

    def map(self, function: Callable[[Value], Value]) -> Row:
        def at(index: Index) -> Value:
            value, self.k.mapping = self.at(index), True
            result, self.k.mapping = function(value), False
            return result

        return replace(self, at=at, stored=False)

    def _begin_pass(self) -> None:
        if self.k.mapping:  # The lanes of the two passes would be paired with each other.
            raise TypeError("a row cannot be reduced or kept inside `map`; do that before it")

    def resized(self, size: Count, dtype: str) -> Row:
        """A row of another fixed size and type, to reserve and then hold in that memory."""
        return replace(self, size=size, dtype=dtype, reserve=lambda: self.reserve(size, dtype))

    def held_in(self, memory: Pointer) -> Row:
        """A row of this size that reads from `memory`."""
        return replace(self, at=memory.__getitem__, stored=True)

    def keep(self, memory: Pointer | None = None) -> Row:
        """Compute the row now, so that reading it again costs a load."""
        if self.stored and memory is None:
            return self
        self._begin_pass()
        k, memory = self.k, memory or self.reserve()
        whole = isinstance(self.size, int) and self.size % (_CHAINS * k.target.lanes) == 0
        with k.widened(_CHAINS if whole and k.target.tile_vectors >= _CHAINS else 1):
            for index in k.vectors(self.size):
                memory[index] = self[index]
        return self.held_in(memory)

    def fold(self, combine: Combine, identity: Value) -> Value:
        """Combine all elements, in an order that depends on the size alone."""
        self._begin_pass()
        k, lanes = self.k, self.k.target.lanes

        def add(total: Variable, index: Ramp) -> None:
            term = self[index] if k.mask is None else k.select(k.mask, self[index], identity)
            total.value = combine(total.value, term)

        unrolled = self.size - self.size % (_CHAINS * lanes) if isinstance(self.size, int) else 0
        first, *others = [k.var(identity.splat(lanes)) for _ in range(_CHAINS if unrolled else 1)]
        if unrolled:
            with k.loop(0, unrolled, _CHAINS * lanes) as start:
                for chain, total in enumerate([first, *others]):
                    add(total, Ramp(k, start + chain * lanes))
        for total in others:
            first.value = combine(first.value, total.value)
        for index in k.vectors(self.size, unrolled):
            add(first, index)
        return first.value.across(combine)

    def sum(self) -> Value:
        return self.fold(operator.add, self.k.typed(0, self.dtype))

    def max(self) -> Value:
        return self.fold(self.k.maximum, self.k.typed(-math.inf, "f32"))

    def min(self) -> Value:
        return self.fold(self.k.minimum, self.k.typed(math.inf, "f32"))

    def mean(self) -> Value:
        return self.sum() / self.k.index(self.size, "f32")

    def magnitude(self) -> Value:
        """The largest absolute value. Compared as integers, so that NaN is larger than all."""
        sizes = self.map(lambda x: abs(x).bits("i32"))
        return sizes.fold(self.k.max, self.k.typed(0, "i32")).bits("f32")
