"""Choose the number format of each product with constant weights, and pack those weights.

Quantising is written in ordinary ops, so it fuses like anything else and the interpreter can
run it. Scales belong to single rows, so a result never depends on its neighbours.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from graphrt import ops
from graphrt.errors import InputError
from graphrt.graph.graph import Graph
from graphrt.graph.op import Array, Varies
from graphrt.graph.sizes import fixed, product
from graphrt.graph.sources import constant
from graphrt.graph.tensor import Tensor
from graphrt.ops.packed import (
    ZERO_POINTS,
    Hadamard,
    Magnitude,
    Pack,
    PackedMulMat,
    Quantize,
    RowTotal,
    word_size,
)
from graphrt.ops.products import MulMat
from graphrt.passes.rewrite import Rebuilt, rewrite
from graphrt.simd.targets import Target

PRECISIONS = ("auto", "f32", "int16", "int8")
_TINY = 2.0**-126  # Squares below this may vanish from an f32 sum.
_DEEPEST_INT8 = 2**31 // (255 * 127) - 32  # Past this, a sum of bytes could leave int32.


class Moments(NamedTuple):
    """Of each channel of a product's rows, over some sample."""

    mean: Array
    variance: Array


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


def suits_int8(node: Tensor) -> bool:
    """Heads have one row per sequence: int8 would save little there, and nothing averages it out."""
    if not has_constant_weights(node):
        return False
    x = node.inputs[1]
    return product(x.shape[:-1]) != 1 and fixed(x.shape[-1]) <= _DEEPEST_INT8


def pack_weights(
    graph: Graph, precision: str, target: Target, moments: Mapping[str, Moments]
) -> Graph:
    """`moments` are by the key of a product's rows. int8 works without them, less faithfully."""

    def rule(node: Tensor, new: Rebuilt) -> Tensor | None:
        if not has_constant_weights(node):
            return None
        w, x = (new[operand] for operand in node.inputs)
        if precision == "f32":
            return _packed(w, x, target)
        if precision == "int8" and suits_int8(node):
            return _int8(w, x, target, moments.get(node.inputs[1].key))
        return _int16(w, x, target)

    return rewrite(graph, rule)


def _packed(w: Tensor, x: Tensor, target: Target) -> Tensor:
    return PackedMulMat(fixed(w.shape[0]))(Pack(target.panel_width, word_size(x.dtype))(w), x)


def _int16(w: Tensor, x: Tensor, target: Target) -> Tensor:
    w, x = _padded(w, 2), _padded(x, 2)
    row_length, weight_length = int16_lengths(fixed(w.shape[1]))
    x_step = _length(x) * (1 / row_length)
    w_step = ops.maximum(_length(w) / weight_length, Magnitude()(w) / 32766)
    sums = _packed(Quantize("i16")(w, 1 / w_step), Quantize("i16")(x, 1 / x_step), target)
    return sums * x_step * w_step[:, 0]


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


def _int8(w: Tensor, x: Tensor, target: Target, moments: Moments | None) -> Tensor:
    """A few huge channels would ruin per-row int8. Three exact rewrites first even them out."""
    depth = fixed(w.shape[1])
    factors = constant("signs", np.random.RandomState(0).choice([-1.0, 1.0], depth))()
    if moments:
        # Centre: the usual value of each channel goes round the integer product, in f32.
        mean = constant("mean", moments.mean[None])()
        usual = ops.mul_mat(w, mean)[0]
        # Balance: a channel's size is shared evenly between the rows and the weights.
        spread = _floored(constant("variance", moments.variance)())
        factors *= ops.sqrt(ops.sqrt(_floored(ops.mean(w * w, axis=0)) / spread))
    # Rotate: each channel is smeared over its neighbours, with random signs so that none cancel.
    x = _padded(x * factors + -mean[0] * factors if moments else x * factors, 32)
    size = math.gcd(fixed(x.shape[-1]), 128)
    x, w = Hadamard(size)(x), Hadamard(size)(_padded(w / (factors * size), 32))

    # Without a byte product that cannot saturate, the weights are widened and rows use 16 bits.
    dtype = next((dtype for dtype in ("u8", "i8") if dtype in target.dots), "i16")
    largest = 127 if dtype != "i16" else min(32767, 2**31 // (127 * fixed(x.shape[-1])) - 1)
    x_step, w_step = Magnitude()(x) * (1 / largest) + _TINY, Magnitude()(w) / 127 + _TINY
    w = Quantize("i8")(w, 1 / w_step)
    sums = _packed(w, Quantize(dtype)(x, 1 / x_step), target)
    if dtype in ZERO_POINTS:
        sums -= RowTotal()(w) * ZERO_POINTS[dtype]
    result = sums * x_step * w_step[:, 0]
    return result + usual if moments else result


def _floored(power: Tensor) -> Tensor:
    """Relative to the average. A channel that was quiet in a short sample may not stay so."""
    return power / (ops.mean(power) + _TINY) + 0.25


def _length(x: Tensor) -> Tensor:
    """Each row's Euclidean length: never an underestimate, and never zero."""
    return ops.sqrt(ops.sum(x * x, axis=-1, keepdims=True) + fixed(x.shape[-1]) * _TINY)


def _padded(x: Tensor, multiple: int) -> Tensor:
    if spare := -fixed(x.shape[-1]) % multiple:
        return ops.concat([x, ops.broadcast_to(ops.cont(0.0), (*x.shape[:-1], spare))], axis=-1)
    return x
