"""Keep quantised weights, and all of a large model's, where they lie."""

from __future__ import annotations

from graphrt.graph.encodings import ENCODINGS
from graphrt.graph.graph import Graph
from graphrt.graph.op import Varies
from graphrt.graph.sizes import fixed, product
from graphrt.graph.tensor import Tensor
from graphrt.ops.encoded import Decode, EncodedMulMat, GroupRows
from graphrt.ops.lookups import GetRows
from graphrt.ops.packed import TINY, Magnitude
from graphrt.ops.products import MulMat, MulMatId, Product
from graphrt.ops.stored import InPlace
from graphrt.passes.rewrite import Rebuilt, rewrite
from graphrt.simd.targets import WIDEST_PANEL, Target

MOST_PACKED = 2**29  # Weights in products.
_LARGEST_INT16 = 32767 - 255  # Pairing adds a code to it.


def stays_encoded(w: Tensor) -> bool:
    """Whether a product would read these blocks in place. They must fill a panel."""
    if not isinstance(w.op, Decode) or w.varies or w.ndim < 2:
        return False
    return fixed(w.shape[-2]) >= WIDEST_PANEL


def stays_in_place(w: Tensor) -> bool:
    return isinstance(w.op, InPlace) or stays_encoded(w)


def has_constant_weights(node: Tensor) -> bool:
    """Whether it is a product whose weights may be merged, scaled and packed."""
    if not isinstance(node.op, MulMat):
        return False
    w, x = node.inputs
    constant = w.ndim == 2 and w.varies is Varies.NEVER and not stays_in_place(w)
    return constant and x.varies is Varies.BY_SEQUENCE


def spare_large_models(graph: Graph) -> Graph:
    """Packing makes a copy, in memory and in the cache, which a large model cannot afford."""
    products = [node for node in graph.nodes() if isinstance(node.op, Product)]
    weights = {x for node in products for x in node.inputs if x.varies is Varies.NEVER}
    large = sum(fixed(product(x.shape)) for x in weights) > MOST_PACKED

    def rule(node: Tensor, new: Rebuilt) -> Tensor | None:
        if not (large and has_constant_weights(node)):
            return None
        return node.op(InPlace()(new[node.inputs[0]]), new[node.inputs[1]])

    return rewrite(graph, rule)


def keep_encoded(graph: Graph, precision: str, target: Target) -> Graph:
    def rule(node: Tensor, new: Rebuilt) -> Tensor | None:
        if not isinstance(node.op, GetRows | MulMat | MulMatId) or not node.varies:
            return None
        w, x, *routing = (new[operand] for operand in node.inputs)
        if isinstance(node.op, GetRows):
            return (
                w.op(node.op(w.inputs[0], x)) if isinstance(w.op, Decode) and w.ndim > 1 else None
            )
        alike = all(each.op == w.op for each in routing[1:]) and (routing or w.ndim == 2)
        if stays_encoded(w) and alike and x.varies is Varies.BY_SEQUENCE:
            blocks = [each.inputs[0] for each in routing[1:]]
            return _product(w, x, [*routing[:1], *blocks], precision, target)
        return None

    return rewrite(graph, rule)


def _product(w: Tensor, x: Tensor, routing: list[Tensor], precision: str, target: Target) -> Tensor:
    assert isinstance(w.op, Decode)
    encoding = ENCODINGS[w.op.encoding]
    dots = ["f32" if precision == "f32" else "i16"]
    low, high = encoding.codes.span
    if precision == "int8":
        dots[:0] = (dot for dot in ("u8", "i8", *["u4"] * (high - low < 16)) if dot in target.dots)
    byte_dots = [dot for dot in ("u8", *["u4"] * (high - low < 64)) if dot in target.dots]
    rows = GroupRows(
        dots[0],
        encoding.group,
        # Where the dot product takes them so, codes stay unsigned, which spares a subtraction.
        zero=0 if dots[0] in ("f32", "i8") else encoding.codes.zero,
        pairs=dots[0] == "i16" and target.pairs,
        totals=encoding.floor is not None,
        byte_dot=byte_dots[0] if byte_dots and dots[0] == "i16" else "",
    )
    multiply = EncodedMulMat(w.op.encoding, rows)
    if rows.dtype != "i16":
        return multiply(w.inputs[0], rows(x), *routing)
    # A group's sum is too short to overflow, so a row can use all of int16.
    step = Magnitude()(x) * (1 / _LARGEST_INT16) + TINY
    return multiply(w.inputs[0], rows(x * (1 / step)), *routing) * step
