"""Multi-head attention. The compiler finds it in these plain ops, as it would in any builder's."""

from __future__ import annotations

import math
from collections.abc import Callable

from graphrt import ops
from graphrt.errors import ModelError
from graphrt.graph.origin import located
from graphrt.graph.sizes import fixed
from graphrt.graph.tensor import Tensor, check_tensor
from graphrt.ops.products import flipped


@located
def split_heads(x: Tensor, heads: int) -> Tensor:
    """`[n, heads * d]` to `[heads, n, d]`."""
    length, width = check_tensor(x).shape[0], fixed(x.shape[-1])
    if heads < 1 or width % heads:
        raise ModelError(f"{heads} attention heads do not divide the width, {width}")
    return ops.permute(ops.reshape(x, (length, heads, width // heads)), (1, 0, 2))


@located
def merge_heads(x: Tensor) -> Tensor:
    """`[heads, n, d]` to `[n, heads * d]`."""
    return ops.reshape(ops.permute(x, (1, 0, 2)), (x.shape[1], -1))


@located
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    *,
    rotate: Callable[[Tensor], Tensor] | None = None,
    scale: float | None = None,
    cap: float | None = None,
    bias: Tensor | None = None,
    visible: Tensor | None = None,
) -> Tensor:
    """Scaled dot-product attention, from `[n, width]` to `[n, width]`.

    Narrower `k` and `v` have fewer heads, each shared by a run of query heads. The options apply
    in this order: `rotate` to the queries and keys, as `[heads, n, d]`; `scale` to the scores, in
    place of `1 / sqrt(d)`; `cap * tanh(scores / cap)`; `bias` is added; and keys that are not
    `visible` are hidden. The last two broadcast against `[heads, queries, keys]`.

    It names its weights `attention.#.weights`.
    """
    q = split_heads(q, heads)
    depth, width = fixed(q.shape[-1]), fixed(check_tensor(k).shape[-1])
    if width % depth or heads % (shared := width // depth):
        raise ModelError(f"keys of width {width} cannot be shared by {heads} heads of {depth}")
    k, v = split_heads(k, shared), split_heads(v, shared)
    if rotate:
        q, k = rotate(q), rotate(k)
    if shared < heads:
        k, v = (x[ops.arange(heads) // (heads // shared)] for x in (k, v))
    return merge_heads(_attended(q, k, v, scale, cap, bias, visible))


@located
def cached_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    bias: Tensor | None = None,
    visible: Tensor | None = None,
) -> Tensor:
    """Attention on rows that are already in heads: `[n, heads, d]`, against `[keys, fewer, d]`.

    Each head of `k` and `v` is read once for all the query heads that share it, which is what a
    decoder's speed depends on. `bias` is `[heads, n, keys]`, and `visible` is `[n, keys]`.
    """
    (n, heads, _), shared = check_tensor(q).shape, fixed(check_tensor(k).shape[1])
    if fixed(heads) % shared:
        raise ModelError(f"{shared} heads of keys cannot be shared by {heads} heads of queries")

    def grouped(x: Tensor) -> Tensor:
        return ops.reshape(x, (shared, fixed(x.shape[0]) // shared, *x.shape[1:]))

    q, k, v = (grouped(ops.permute(x, (1, 0, 2))) for x in (q, k, v))
    context = _attended(q, k, v, scale, None, None if bias is None else grouped(bias), visible)
    return ops.reshape(ops.permute(context, (2, 0, 1, 3)), (n, heads, v.shape[-1]))


def _attended(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    cap: float | None,
    bias: Tensor | None,
    visible: Tensor | None,
) -> Tensor:
    scores = ops.mul_mat(k, q) * (fixed(q.shape[-1]) ** -0.5 if scale is None else scale)
    if cap is not None:
        if not 0 < cap < math.inf:
            raise ModelError(f"the cap on the scores must be a positive number, not {cap}")
        scores = ops.tanh(scores / cap) * cap
    if bias is not None:
        scores += bias
    if visible is not None:
        scores = ops.where(visible, scores, -math.inf)
    if scores.shape[:-1] != q.shape[:-1]:
        raise ModelError(f"the bias or the mask makes {scores.type} of the scores of {q.type}")
    weights = ops.soft_max(scores).named("attention.#.weights")  # Stored only if asked for.
    return ops.mul_mat(flipped(v), weights)
