"""Choose the number format of each product with constant weights, and pack those weights.

Quantising is written in ordinary ops, so it fuses like anything else and the interpreter can
run it. Scales belong to single rows, so a result never depends on its neighbours.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from graphrt import ops
from graphrt.errors import InputError
from graphrt.graph.graph import Graph
from graphrt.graph.op import Array, Varies
from graphrt.graph.sizes import fixed
from graphrt.graph.sources import constant
from graphrt.graph.tensor import Tensor
from graphrt.ops import runs
from graphrt.ops.packed import (
    TINY,
    ZERO_POINTS,
    Hadamard,
    HalfProduct,
    Magnitude,
    Pack,
    PackedMulMat,
    PairedMulMat,
    Quantize,
    RowTotal,
    word_size,
)
from graphrt.ops.products import MulMat, has_many_rows
from graphrt.ops.training import RoundedMulMat, TotalProduct
from graphrt.passes.encoded import has_constant_weights
from graphrt.passes.rewrite import Rebuilt, rewrite
from graphrt.simd.targets import Target

PRECISIONS = ("auto", "f32", "int16", "int8")
_DEEPEST_INT8 = 2**31 // (255 * 127) - 32  # Past this, a sum of bytes could leave int32.
_LEAST_IN_RUNS = 2**19  # Weights. A smaller product adds as much error, and saves less time.
# A deeper row is a vocabulary's gradients, most of which would round to nothing.
_DEEPEST_ROUNDED = 4096


class Calibration(NamedTuple):
    """What each channel of a product's rows was like, over some sample."""

    mean: Array
    reach: Array  # The greatest distance from the mean.


def resolve_precision(precision: str, target: Target) -> str:
    if precision not in PRECISIONS:
        raise InputError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
    if precision == "auto":
        return "int16" if "i16" in target.dots else "f32"
    return precision


def _int8_form(w: Tensor, x: Tensor, target: Target) -> Callable[..., Tensor] | None:
    """How to multiply these in int8, if that is worth its error."""
    columns, depth = map(fixed, w.shape)
    if not has_many_rows(x) or depth > _DEEPEST_INT8:
        return None
    if "u4" not in target.dots:
        return _int8
    return _in_runs if columns * depth >= _LEAST_IN_RUNS else None


def pack_weights(
    graph: Graph, precision: str, target: Target, calibrations: Mapping[str, Calibration]
) -> Graph:
    """`calibrations` go by the key of a product's weights; without, integers stray more."""

    def rule(node: Tensor, new: Rebuilt) -> Tensor | None:
        if not has_constant_weights(node):
            return None
        w, x = (new[operand] for operand in node.inputs)
        if precision == "f32":
            return _packed(w, x, target)
        seen = calibrations.get(node.inputs[0].key)
        if precision == "int8" and (form := _int8_form(w, x, target)):
            # Random signs, so that the rotation cannot pile like-signed channels into one.
            signs = np.random.RandomState(0).choice([-1.0, 1.0], fixed(w.shape[1]))
            integer, factors = form, constant("signs", signs)()
        elif seen:
            integer, factors = _int16, ops.cont(1.0)
        else:
            return _int16(w, x, target)
        if not seen:
            return integer(w * factors, x * factors, target)
        # A few huge channels would take all the bits. Two exact rewrites even them out. Centre:
        # a channel's usual value goes round the integer product, in f32. Balance: see below.
        mean, factors = constant("mean", seen.mean)(), factors * _balance(w, seen)
        return integer(w / factors, x * factors + -mean * factors, target) + ops.mul_mat(w, mean)

    return rewrite(graph, rule)


def round_changing_weights(graph: Graph) -> Graph:
    """Have a training step's products with its parameters, and for their gradients, use int16."""

    def rule(node: Tensor, new: Rebuilt) -> Tensor | None:
        if isinstance(node.op, TotalProduct):
            return replace(node.op, dtype="i16")(*(new[x] for x in node.inputs))
        if not isinstance(node.op, MulMat):
            return None
        w, x = (new[operand] for operand in node.inputs)
        if (w.ndim, w.varies, x.varies) != (2, Varies.BY_RUN, Varies.BY_SEQUENCE):
            return None
        if (depth := fixed(x.shape[-1])) % 2 or depth > _DEEPEST_ROUNDED:
            return None
        step = _step(x, int16_lengths(depth)[0], 32766)
        return RoundedMulMat()(w, Quantize("i16")(x, 1 / step)) * step

    return rewrite(graph, rule)


def _packed(w: Tensor, x: Tensor, target: Target) -> Tensor:
    return PackedMulMat(fixed(w.shape[0]))(Pack(target.panel_width, word_size(x.dtype))(w), x)


def _int16(w: Tensor, x: Tensor, target: Target) -> Tensor:
    if target.pairs:
        # Pairing adds an element of each, and that too must fit in int16. The cheap stages of a
        # rotation, those between whole vectors, bring the largest elements down to make room.
        w, x = _rotated(w, x, gap=target.lanes)
        x_limit, w_limit = 20000, 12766
    else:
        w, x = _padded(w, 2), _padded(x, 2)
        x_limit = w_limit = 32766
    x_length, w_length = int16_lengths(fixed(w.shape[1]))
    x_step, w_step = _step(x, x_length, x_limit), _step(w, w_length, w_limit)
    w, x = Quantize("i16")(w, 1 / w_step), Quantize("i16")(x, 1 / x_step)
    sums = _paired(w, x, target) if target.pairs else _packed(w, x, target)
    return sums * x_step * w_step[:, 0]


def _paired(w: Tensor, x: Tensor, target: Target) -> Tensor:
    product = PairedMulMat(fixed(w.shape[0]), target.lanes)
    panels = Pack((product.PAIRED + 1) * target.lanes, word_size(x.dtype))(w)
    paired, of_rows, of_columns = product.paired_columns(), HalfProduct()(x), HalfProduct()(w)[:, 0]
    sums = product(panels, x)
    return ops.where(paired, sums - of_rows - of_columns, sums)


def int16_lengths(depth: int) -> tuple[float, float]:
    """The Euclidean lengths to scale activation and weight rows to, so that no sum can overflow.

    By Cauchy-Schwarz, a dot product is at most the product of the two rows' lengths. A row can come
    out longer than intended in two ways: its f32 length is off by a factor under `drift`, and
    rounding moves it by at most sqrt(depth) / 2. The weights get the larger share, because their
    errors are the same for every token and so do not average out.
    """
    drift, rounding = 1 + (depth + 16) * 2.0**-24, math.sqrt(depth) / 2
    return 32766 / drift, ((2**31 - 1) / (32766 + rounding) - rounding) / drift


def _step(x: Tensor, length: float, limit: int) -> Tensor:
    """The unit in which each row is at most `length` long, with no element over `limit`."""
    squares = ops.sum(x * x, axis=-1, keepdims=True) + fixed(x.shape[-1]) * TINY
    step = ops.sqrt(squares) * (1 / length)
    return step if length < limit else ops.maximum(step, Magnitude()(x) * (1 / limit))


def _balance(w: Tensor, seen: Calibration) -> Tensor:
    """Factors that share each channel's size evenly between the rows and the weights.

    They go by extremes: the few tokens that have them are those that all others attend to.
    """
    reach = constant("reach", seen.reach)()
    # Only ratios matter, and powers of the numbers themselves might overflow.
    reach, w = (each / (ops.max(Magnitude()(each)) + TINY) for each in (reach, w))
    of_rows, of_weights = _floored(reach**2), _floored(ops.sqrt(ops.mean((w * w) ** 2, axis=0)))
    return ops.sqrt(ops.sqrt(of_weights / of_rows))


def _rotated(w: Tensor, x: Tensor, gap: int = 1) -> tuple[Tensor, Tensor]:
    """Smear each channel over its neighbours. The product stays the same."""
    w, x = _padded(w, 32), _padded(x, 32)
    rotate = Hadamard(math.gcd(fixed(x.shape[-1]), 128), gap)
    return rotate(w * (1 / rotate.points)), rotate(x)


def _int8(w: Tensor, x: Tensor, target: Target) -> Tensor:
    w, x = _rotated(w, x)
    # Without any product of bytes, the weights are widened and rows use 16 bits.
    dtype = next((dtype for dtype in ("u8", "i8") if dtype in target.dots), "i16")
    largest = 127 if dtype != "i16" else min(32767, 2**31 // (127 * fixed(x.shape[-1])) - 1)
    x_step, w_step = Magnitude()(x) * (1 / largest) + TINY, Magnitude()(w) / 127 + TINY
    w = Quantize("i8")(w, 1 / w_step)
    sums = _packed(w, Quantize(dtype)(x, 1 / x_step), target)
    if dtype in ZERO_POINTS:
        sums -= RowTotal()(w) * ZERO_POINTS[dtype]
    return sums * x_step * w_step[:, 0]


def _in_runs(w: Tensor, x: Tensor, target: Target) -> Tensor:
    multiple = runs.SPANS * target.lanes
    w, x = _rotated(_padded(w, multiple), _padded(x, multiple))
    w_step, x_step = runs.WEIGHT_STEP(w), runs.ROW_STEP(x)
    lifted = Quantize("u8")(w / w_step + float(runs.LIFT - ZERO_POINTS["u8"]), 1.0)
    rows = runs.RunRows()(Quantize("i8")(x, 1 / x_step))
    sums = runs.RunMulMat(fixed(w.shape[0]))(Pack(target.panel_width, 4)(lifted), rows)
    return sums * x_step * w_step[:, 0]


def _floored(power: Tensor) -> Tensor:
    """Relative to the average. A channel that was quiet in a short sample may not stay so."""
    return power / (ops.mean(power) + TINY) + 0.1


def _padded(x: Tensor, multiple: int) -> Tensor:
    if spare := -fixed(x.shape[-1]) % multiple:
        return ops.concat([x, ops.broadcast_to(ops.cont(0.0), (*x.shape[:-1], spare))], axis=-1)
    return x
