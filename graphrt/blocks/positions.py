"""Ways to tell a model where its tokens are."""

from __future__ import annotations

import math

import numpy as np

from graphrt import ops
from graphrt.errors import GraphError
from graphrt.graph.op import Array
from graphrt.graph.origin import located
from graphrt.graph.sizes import Dim, fixed
from graphrt.graph.tensor import Tensor, check_tensor

_WIDEST = 2**20  # A config chooses the width, before any tensor has been held against it.


@located
def distances(length: Dim | str = "n") -> Tensor:
    """i32 `[queries, keys]`: each key's position minus each query's."""
    positions = ops.arange(length)
    return positions[None, :] - positions[:, None]


@located
def alibi(heads: int, length: Dim | str = "n") -> Tensor:
    """ALiBi's bias for an encoder, `[heads, queries, keys]`: `-slope * abs(distance)`."""
    if not isinstance(heads, int) or heads < 1:
        raise GraphError(f"it needs a number of heads, not {heads!r}")
    whole = 2 ** int(math.log2(heads))
    # Heads past a power of two take every other slope of the next one.
    steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (heads - whole), 2)]
    slopes = 2.0 ** (-4 * np.array(steps) / whole)
    return ops.mul(abs(distances(length)), -slopes[:, None, None])


@located
def buckets(
    distance: Tensor, count: int = 32, farthest: int = 128, *, causal: bool = False
) -> Tensor:
    """T5's bucket for each distance: exact when near, logarithmic out to `farthest`.

    Positive distances take the upper half of the buckets or, if `causal`, count as 0.
    """
    size = ops.maximum(-check_tensor(distance), 0) if causal else abs(check_tensor(distance))
    side = count if causal else count // 2
    exact = side // 2
    if not 0 < exact < farthest:
        raise GraphError(f"{count} buckets cannot cover the distances up to {farthest}")
    spread = ops.log(size / exact) / math.log(farthest / exact) * (side - exact)
    bucket = ops.where(size < exact, size, ops.minimum(exact + ops.cast(spread, "i32"), side - 1))
    return bucket if causal else bucket + ops.where(distance > 0, side, 0)


@located
def rotary(x: Tensor, base: float = 10000.0, *, interleaved: bool = False) -> Tensor:
    """Rotary positions for `[..., n, d]`. Each element of the first half turns with its twin.

    If `interleaved`, neighbours turn together instead. The result still has the pairs' first
    members before their second ones, an order that no product of two such results can see.
    """
    if check_tensor(x).ndim < 2 or fixed(x.shape[-1]) % 2:
        raise GraphError("it needs rows of an even width")
    angles = _angles(x.shape[-2], fixed(x.shape[-1]), base)
    return turned(x, ops.cos(angles), ops.sin(angles), interleaved)


def turned(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    half = fixed(x.shape[-1]) // 2
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])
    return ops.concat([a * cos - b * sin, b * cos + a * sin], axis=-1)


@located
def sinusoids(width: int, length: Dim | str = "n", base: float = 10000.0) -> Tensor:
    """The original transformer's positions, `[n, width]`: sines in even columns, cosines in odd."""
    columns = ops.arange(width)
    angles = ops.gather(_angles(length, width, base), (columns // 2)[None])
    return ops.where(columns % 2 == 0, ops.sin(angles), ops.cos(angles))


def _angles(length: Dim | str, width: int, base: float) -> Tensor:
    return ops.arange(length)[:, None] * frequencies_of(width, base)


def frequencies_of(width: int, base: float) -> Array:
    """The radians by which each pair turns from one position to the next."""
    if not 0 < base < math.inf:
        raise GraphError(f"the base must be a positive number, not {base}")
    if width > _WIDEST:
        raise GraphError(f"positions can be at most {_WIDEST:,} wide, not {width:,}")
    return float(base) ** -(np.arange(0, width, 2) / width)
