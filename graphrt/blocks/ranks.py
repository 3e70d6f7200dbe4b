"""Choosing the best few of a short row, by comparing every pair."""

from __future__ import annotations

from graphrt import ops
from graphrt.graph.origin import located
from graphrt.graph.tensor import Tensor, check_tensor


@located
def ranks(scores: Tensor) -> Tensor:
    """i32: how many in its row come before each, if the highest and then the earliest is first."""
    own, other = check_tensor(scores)[..., None], scores[..., None, :]
    places = ops.arange(scores.shape[-1])
    return ops.sum((other > own) | ((other == own) & (places < places[:, None])), axis=-1)


@located
def top_k(scores: Tensor, count: int) -> Tensor:
    """i32 `[..., count]`: the places of each row's highest scores, best first."""
    wanted = ranks(scores)[..., None, :] == ops.arange(count)[:, None]
    return ops.max(ops.where(wanted, ops.arange(scores.shape[-1]), 0), axis=-1)
