"""Choosing the best few of a short row, by comparing every pair."""

from __future__ import annotations

import math
from numbers import Integral

from graphrt import ops
from graphrt.errors import GraphError
from graphrt.graph.origin import located
from graphrt.graph.tensor import Tensor, check_tensor


@located
def ranks(scores: Tensor) -> Tensor:
    """i32: how many in its row come before each, if the highest and then the earliest is first.

    NaN counts as infinity.
    """
    if not check_tensor(scores).ndim:
        raise GraphError("it needs a row of scores, not a single one")
    if scores.dtype == "f32":
        scores = ops.where(scores == scores, scores, math.inf)
    own, other = scores[..., None], scores[..., None, :]
    places = ops.arange(scores.shape[-1])
    return ops.sum((other > own) | ((other == own) & (places < places[:, None])), axis=-1)


@located
def top_k(scores: Tensor, count: int) -> Tensor:
    """i32 `[..., count]`: the places of each row's highest scores, best first."""
    order = ranks(scores)
    size = order.shape[-1]
    if not isinstance(count, Integral) or isinstance(count, bool) or int(count) < 1:
        raise GraphError(f"the count must be a whole number of at least 1, not {count!r}")
    if isinstance(size, int) and count > size:
        raise GraphError(f"it cannot choose {count} of {size} scores")
    places = ops.arange(size)
    wanted = order[..., None, :] == places[:count, None]  # The slice refuses too short a sequence.
    return ops.max(ops.where(wanted, places, 0), axis=-1)
