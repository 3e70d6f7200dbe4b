"""Sizes that depend on named lengths: `n`, `past + n`, `12 * n * n`."""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from graphrt.errors import GraphError
from graphrt.graph.origin import locate

Monomial = tuple[str, ...]
Dim: TypeAlias = "int | Size"
Shape: TypeAlias = "tuple[Dim, ...]"
T = TypeVar("T")
# Multiplying sizes out takes exponential time, so they are kept far simpler than that would need.
MOST_AXES, _MOST_TERMS, _HIGHEST_POWER = 32, 256, 32


@dataclass(frozen=True, eq=False, repr=False)
class Size:
    """A polynomial in named lengths, never a bare number. The length `n` equals the string "n"."""

    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Size):
            return NotImplemented
        return from_terms([*self.terms, *terms(other)])

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Size):
            return NotImplemented
        return from_terms((a + b, c * d) for a, c in self.terms for b, d in terms(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def _refuse(self, other: object = None) -> Any:
        if hasattr(other, "op"):  # A tensor, which knows what to do with a length.
            return NotImplemented
        error = GraphError(f"{self} is not known while building; ops.cont makes a tensor of it")
        raise locate(error, "arithmetic", [])

    __float__ = __pow__ = __truediv__ = __rtruediv__ = __floordiv__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = _refuse

    def __eq__(self, other: object) -> bool:
        return self.terms == other.terms if isinstance(other, Size) else repr(self) == other

    def __hash__(self) -> int:
        return hash(self._text)

    def __repr__(self) -> str:
        return self._text

    @functools.cached_property
    def _text(self) -> str:
        text = ""
        for names, count in self.terms:
            factors = names if names and abs(count) == 1 else (str(abs(count)), *names)
            text += ("-" if count < 0 else "+") + "*".join(factors)
        return text.removeprefix("+")


def terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    return dim.terms if isinstance(dim, Size) else (((), dim),)


def from_terms(parts: Iterable[tuple[Iterable[str], int]]) -> Dim:
    total: Counter[Monomial] = Counter()
    for names, count in parts:
        total[tuple(sorted(names))] += count
    kept = sorted((t for t in total.items() if t[1]), key=lambda t: (-len(t[0]), t[0]))
    if not kept or not kept[0][0]:
        return total[()]
    if len(kept) > _MOST_TERMS or len(kept[0][0]) > _HIGHEST_POWER:
        raise GraphError(f"a size has over {_MOST_TERMS} terms, or a power over {_HIGHEST_POWER}")
    return Size(tuple(kept))


def as_dim(size: Any) -> Dim:
    if isinstance(size, Size):
        return size
    if isinstance(size, str) and size.isidentifier():
        return Size((((size,), 1),))
    try:
        return operator.index(size)
    except TypeError:
        raise GraphError(f'a size is a whole number or a name such as "n", not {size!r}') from None


def as_shape(sizes: Any) -> Shape:
    many = isinstance(sizes, Iterable) and not isinstance(sizes, str)
    return tuple(as_dim(size) for size in (sizes if many else [sizes]))


def fixed(dim: Dim) -> int:
    """A size that must be known when compiling."""
    if isinstance(dim, Size):
        raise GraphError(f"a fixed size is needed here, not {dim}")
    return dim


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def names_in(item: object) -> set[str]:
    """The lengths that a size, or any nest of tuples of sizes, depends on."""
    if isinstance(item, Size):
        return {name for names, _ in item.terms for name in names}
    found: set[str] = set()
    for each in item if isinstance(item, tuple) else ():
        if isinstance(each, (Size, tuple)):  # Every node comes here, mostly with plain numbers.
            found |= names_in(each)
    return found


def evaluate(dim: Dim, lengths: Mapping[str, T]) -> T | int:
    """The size for given lengths, which may be numbers or a kernel's run-time values."""
    if isinstance(dim, int):
        return dim
    total: Any = 0
    for names, count in dim.terms:
        term: Any = count
        for name in names:
            term = term * lengths[name]
        total = total + term
    return total  # type: ignore[no-any-return]


def magnitude(dim: Dim, length: int = 1) -> int:
    """The most that a size can be, if no length is over this."""
    return sum(abs(count) * int(length ** len(names)) for names, count in terms(dim))


def factor(dim: Dim) -> tuple[int, Dim]:
    """Split a size into a number and the extent that it multiplies: 768*n is 768 per n."""
    count = math.gcd(*(count for _, count in terms(dim)))
    return (count, from_terms((n, c // count) for n, c in terms(dim))) if count else (0, 1)


def spell(shape: Iterable[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"
