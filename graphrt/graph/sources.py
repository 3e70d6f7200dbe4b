"""Where a graph's numbers come from: inputs, and the three kinds of stored tensor."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphrt.errors import GraphError, InputError
from graphrt.graph.op import COMPUTED, DTYPES, Array, Op, Type, Varies, op
from graphrt.graph.sizes import Shape, Size, names_in


@dataclass(frozen=True)
class Source(Op):
    label: str


@op("input")
class Input(Source):
    """Given anew for each sequence."""

    shape: Shape
    dtype: str
    varies = Varies.BY_SEQUENCE

    def infer(self) -> Type:
        if self.dtype not in COMPUTED:
            raise GraphError(f"dtype {self.dtype!r} is not one of {', '.join(COMPUTED)}")
        for dim in self.shape:
            if (str(dim) not in names_in(dim)) if isinstance(dim, Size) else dim < 1:
                raise GraphError(f"each axis needs a positive size or one name, not {dim}")
        return Type(self.shape, self.dtype)


@op("state")
class State(Input):
    """Kept from one run to the next, for each sequence. It starts as zeros, with lengths of 0."""


@dataclass(frozen=True)
class Stored(Source):
    """An array that all sequences share."""

    array: Array = field(repr=False, compare=False)
    dtype: str
    identity: str = ""  # Stands for the numbers, in a tensor's key.

    def infer(self) -> Type:
        if self.array.dtype != DTYPES[self.dtype] or not self.array.flags.c_contiguous:
            raise GraphError(f"{self.label!r} must be a contiguous array of {DTYPES[self.dtype]}")
        if not self.array.size:
            raise GraphError(f"{self.label!r} is empty")
        return Type(self.array.shape, self.dtype)

    def reference(self) -> Array:
        return self.array


@op("constant")
class Constant(Stored):
    """Never changes, so the compiler may fold, quantise and pack it."""

    def __post_init__(self) -> None:
        if not self.identity:
            digest = hashlib.sha256(np.ascontiguousarray(self.array).data).hexdigest()
            object.__setattr__(self, "identity", f"{self.array.shape} {digest}")


@op("parameter")
class Parameter(Stored):
    """Read where it lies on every run, so changes to the array take effect."""

    identity: str = field(default_factory=lambda: os.urandom(16).hex())
    varies = Varies.BY_RUN


def convert(values: Any, what: str, dtype: str | None = None) -> tuple[Array, str]:
    """An array in the graph type that suits it, refusing conversions that would change meaning."""
    try:
        array = np.asarray(values)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} is not an array: {error}") from None
    natural = {"f": "f32", "i": "i32", "u": "i32", "b": "bool"}.get(array.dtype.kind)
    dtype = dtype or natural
    if not natural or not dtype or (array.size and COMPUTED.index(natural) < COMPUTED.index(dtype)):
        raise InputError(f"{what} must hold {dtype or 'numbers'}, not {array.dtype}")
    if hasattr(values, "recordmask") and np.ma.is_masked(values):  # NumPy imports `ma` slowly.
        raise InputError(f"{what} has masked elements; fill them in, or leave them out")
    if array.dtype == DTYPES[dtype]:
        return np.asarray(array, order="C"), dtype
    with np.errstate(over="ignore"):
        converted = np.asarray(array, DTYPES[dtype], order="C")
    lost = np.isinf(converted) & np.isfinite(array) if dtype == "f32" else converted != array
    if lost.any():
        raise InputError(f"{what} holds {array[lost][0]}, which does not fit in {dtype}")
    return converted, dtype


def constant(label: str, values: Any) -> Constant:
    array, dtype = convert(values, f"constant {label!r}")
    # A copy, or later changes to the caller's array would reach some uses and not others.
    return Constant(label, array.copy(), dtype)
