"""Weights as a file holds them, seen as f32."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from graphrt.errors import GraphError
from graphrt.graph.encodings import BYTE_FLOATS, ENCODINGS, TILE, scale_shape
from graphrt.graph.graph import Graph
from graphrt.graph.op import Array, Gradients, Type, op
from graphrt.graph.sizes import fixed
from graphrt.graph.sources import Constant
from graphrt.graph.tensor import Tensor, ancestry
from graphrt.ops.encoded import Decode
from graphrt.ops.kinds import Indexed, Position, Scope
from graphrt.ops.numbers import Widen

if TYPE_CHECKING:
    from graphrt.simd.values import Index, Value


def weights(
    label: str,
    array: Array,
    dtype: str,
    identity: str = "",
    scales: Array | None = None,
    tile: tuple[int, ...] = TILE,
) -> Tensor:
    """From a float type, rows of blocks, or 8-bit floats with a scale for each tile."""
    if dtype in ENCODINGS:
        return Decode(dtype)(Constant(label, array, "u8", identity)())
    if scales is not None:
        factors = Constant(f"{label}_scale_inv", scales, "f32", identity and f"{identity} scales")
        return Rescale(dtype, tile)(Constant(label, array, "u8", identity)(), factors())
    stored = Constant(label, array, dtype, identity)()
    return Widen()(stored) if dtype in ("f16", "bf16") else stored


def stored_as(tensor: Tensor) -> tuple[Constant, str] | None:
    """What `weights` made this tensor from, if it did."""
    parts = tensor.inputs if isinstance(tensor.op, Decode | Widen | Rescale) else (tensor,)
    sources = [part.op for part in parts if isinstance(part.op, Constant)]
    if len(sources) < len(parts):
        return None
    return sources[0], getattr(tensor.op, "encoding", sources[0].dtype)


def leaves(graph: Graph) -> dict[Tensor, tuple[Constant, str]]:
    """A graph's weights as its ops see them, each with its stored form and type."""
    found = {node: stored for node in graph.nodes() if (stored := stored_as(node))}
    seen = ancestry(graph.outputs.values(), stop=found)
    return {node: found[node] for node in seen if node in found}


@op("in_place")
class InPlace(Indexed):
    """The same weights, but products read them where they lie, and multiply in f32."""

    free = True

    def infer(self, x: Tensor) -> Type:
        return x.type

    def reference(self, x: Array) -> Array:
        return x

    def emit(self, scope: Scope, node: Tensor, at: Position) -> Value:
        return scope.read(node.inputs[0], at)

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        return [up]


@op("rescale")
class Rescale(Indexed):
    """8-bit floats, each times the scale of its tile of the last two axes."""

    encoding: str
    tile: tuple[int, ...]
    free = True

    def infer(self, codes: Tensor, scales: Tensor) -> Type:
        shape = tuple(map(fixed, codes.shape))
        known = self.encoding in BYTE_FLOATS and len(self.tile) == 2 and min(self.tile) > 0
        if not known or codes.dtype != "u8" or codes.ndim < 2:
            raise GraphError("it takes a matrix of 8-bit floats")
        if scales.type != (scale_shape(shape, self.tile), "f32"):
            raise GraphError(f"it needs one f32 scale for each tile of {list(self.tile)}")
        return Type(shape, "f32")

    def reference(self, codes: Array, scales: Array) -> Any:
        bits = codes.astype(np.uint16)
        if self.encoding == "f8e5m2":  # The upper half of an f16.
            numbers = (bits << 8).view(np.float16).astype(np.float32)
        else:
            halves = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).view(np.float16)
            numbers = np.where(bits & 0x7F == 0x7F, np.nan, halves.astype(np.float32) * 256)
        for axis, size in zip((-2, -1), self.tile, strict=True):
            scales = scales.take(np.arange(codes.shape[axis]) // size, axis)
        return numbers * scales

    def emit(self, scope: Scope, node: Tensor, at: Position) -> Value:
        k, bits = scope.k, scope.read(node.inputs[0], at).to("i16")
        if self.encoding == "f8e5m2":
            return k.widen((bits << 8).bits("f16")) * self._scale(scope, node.inputs[1], at)
        halves = (bits & 0x7F) << 7 | (bits & 0x80) << 8
        halves = k.select((bits & 0x7F).equals(0x7F), 0x7E00, halves)
        return k.widen(halves.bits("f16")) * 256 * self._scale(scope, node.inputs[1], at)

    def _scale(self, scope: Scope, scales: Tensor, at: Position) -> Value:
        k, (height, width), (*stack, row, column) = scope.k, self.tile, at

        def read(tile: Index) -> Value:
            return scope.read(scales, (*stack, k.index(row) // height, tile))

        start: Any = getattr(column, "start", None)
        if start is None or getattr(column, "step", 0) != 1 or k.target.lanes > width:
            return read(k.index(column) // width)
        # A run of columns lies in at most two tiles, and two loads are faster than a gather.
        first = k.max(k.index(start), 0) // width
        second = k.min(first + 1, fixed(scales.shape[-1]) - 1)
        inside = k.index(column, "i32") < k.index((first + 1) * width, "i32")
        return k.select(inside, read(first), read(second))
