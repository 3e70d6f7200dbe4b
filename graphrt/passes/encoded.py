"""Keep quantised weights in their blocks, where they lie: kernels decode only what they use."""

from __future__ import annotations

from graphrt.graph.encodings import ENCODINGS
from graphrt.graph.graph import Graph
from graphrt.graph.op import Varies
from graphrt.graph.sizes import fixed
from graphrt.graph.tensor import Tensor
from graphrt.ops.encoded import Decode, EncodedMulMat, GroupRows
from graphrt.ops.lookups import GetRows
from graphrt.ops.packed import TINY, Magnitude
from graphrt.ops.products import MulMat, has_many_rows
from graphrt.passes.rewrite import Rebuilt, rewrite
from graphrt.simd.targets import WIDEST_PANEL, Target

_LARGEST_INT16 = 32767 - 255  # Pairing adds a code to it.


def stays_encoded(w: Tensor) -> bool:
    """Whether a product would read these weights in place. They must fill a panel."""
    if not isinstance(w.op, Decode) or w.varies or w.ndim != 2:
        return False
    return fixed(w.shape[0]) >= WIDEST_PANEL


def keep_encoded(graph: Graph, precision: str, target: Target) -> Graph:
    def rule(node: Tensor, new: Rebuilt) -> Tensor | None:
        if not isinstance(node.op, GetRows | MulMat) or not node.varies:
            return None
        w, x = (new[operand] for operand in node.inputs)
        if isinstance(node.op, GetRows) and isinstance(w.op, Decode) and w.ndim > 1:
            return w.op(node.op(w.inputs[0], x))
        if isinstance(node.op, MulMat) and stays_encoded(w) and x.varies is Varies.BY_SEQUENCE:
            return _product(w, x, precision, target)
        return None

    return rewrite(graph, rule)


def _product(w: Tensor, x: Tensor, precision: str, target: Target) -> Tensor:
    assert isinstance(w.op, Decode)
    encoding = ENCODINGS[w.op.encoding]
    dots = ["f32" if precision == "f32" else "i16"]
    if precision == "int8" and has_many_rows(x):
        low, high = encoding.codes.span
        dots[:0] = (dot for dot in ("u8", "i8", *["u4"] * (high - low < 16)) if dot in target.dots)
    rows = GroupRows(
        dots[0],
        encoding.group,
        # Where the dot product takes them so, codes stay unsigned, which spares a subtraction.
        zero=0 if dots[0] in ("f32", "i8") else encoding.codes.zero,
        pairs=dots[0] == "i16" and target.pairs,
        totals=encoding.floor is not None,
    )
    product = EncodedMulMat(w.op.encoding, rows)
    if rows.dtype != "i16":
        return product(w.inputs[0], rows(x))
    # A group's sum is too short to overflow, so a row can use all of int16.
    step = Magnitude()(x) * (1 / _LARGEST_INT16) + TINY
    return product(w.inputs[0], rows(x * (1 / step))) * step
