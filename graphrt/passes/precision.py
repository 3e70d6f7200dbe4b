"""Choose the number format of each product with constant weights, and pack those weights.

Quantising is written in ordinary ops, so it fuses like anything else and the interpreter can
run it.
"""

from __future__ import annotations

import math

from graphrt import ops
from graphrt.errors import InputError
from graphrt.graph.graph import Graph
from graphrt.graph.op import Varies
from graphrt.graph.sizes import fixed
from graphrt.graph.tensor import Tensor
from graphrt.ops.products import MulMat, Pack, PackedMulMat, Quantize, word_size
from graphrt.passes.rewrite import Rebuilt, rewrite
from graphrt.simd.targets import Target

PRECISIONS = ("auto", "f32", "int16")
_TINY = 2.0**-126  # Squares below this may vanish from an f32 sum.


def resolve_precision(precision: str, target: Target) -> str:
    if precision not in PRECISIONS:
        raise InputError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
    if precision == "auto":
        return "int16" if "i16" in target.dots else "f32"
    return precision


def has_constant_weights(node: Tensor) -> bool:
    if not isinstance(node.op, MulMat):
        return False
    w, x = node.inputs
    return w.ndim == 2 and w.varies is Varies.NEVER and x.varies is Varies.BY_SEQUENCE


def pack_weights(graph: Graph, precision: str, target: Target) -> Graph:
    def product(w: Tensor, x: Tensor) -> Tensor:
        return PackedMulMat(fixed(w.shape[0]))(Pack(target.panel_width)(w), x)

    def rule(node: Tensor, new: Rebuilt) -> Tensor | None:
        if not has_constant_weights(node):
            return None
        w, x = (new[operand] for operand in node.inputs)
        if precision == "f32":
            return product(w, x)
        w, x = (_padded(operand, word_size("i16")) for operand in (w, x))
        row_length, weight_length = int16_lengths(fixed(w.shape[1]))
        x_step = _length(x) * (1 / row_length)
        largest = ops.max(abs(w), axis=-1, keepdims=True)
        w_step = ops.maximum(_length(w) / weight_length, largest / 32766)
        sums = product(Quantize("i16")(w, 1 / w_step), Quantize("i16")(x, 1 / x_step))
        return sums * x_step * w_step[:, 0]

    return rewrite(graph, rule)


def int16_lengths(depth: int) -> tuple[float, float]:
    """The Euclidean lengths to scale activation and weight rows to, so that no sum can overflow.

    By Cauchy-Schwarz, a dot product and each of its partial sums is at most the product of the
    two rows' lengths. A row can come out longer than intended in two ways: its f32 length is off
    by a factor under `drift`, and rounding moves it by at most sqrt(depth) / 2.
    """
    drift, rounding = 1 + (depth + 16) * 2.0**-24, math.sqrt(depth) / 2
    row_length = 32766 / drift  # All of it may lie in one element.
    weight_length = ((2**31 - 1) / (32766 + rounding) - rounding) / drift
    return row_length, weight_length


def _length(x: Tensor) -> Tensor:
    """Each row's Euclidean length: never an underestimate, and never zero."""
    return ops.sqrt(ops.sum(x * x, axis=-1, keepdims=True) + fixed(x.shape[-1]) * _TINY)


def _padded(x: Tensor, multiple: int) -> Tensor:
    if spare := -fixed(x.shape[-1]) % multiple:
        return ops.concat([x, ops.broadcast_to(ops.cont(0.0), (*x.shape[:-1], spare))], axis=-1)
    return x
