"""Weights that stay in their blocks: decoding them, and the forms of a product with them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from graphrt.errors import GraphError
from graphrt.graph.encodings import ENCODINGS, Encoding, Integers, bits
from graphrt.graph.op import DTYPES, Array, Type, op
from graphrt.graph.sizes import Dim, fixed
from graphrt.graph.tensor import Tensor
from graphrt.ops.kinds import RowOp
from graphrt.ops.packed import TINY, word_size
from graphrt.ops.products import SharedProduct, routed

if TYPE_CHECKING:
    from graphrt.simd.kernel import Kernel
    from graphrt.simd.rows import Row
    from graphrt.simd.values import Value

CHUNK = 16  # Kernels load a block this many bytes at a time.


@dataclass
class BlockReader:
    """Reads a block's fields in a kernel.

    `fetch(start, offsets, dtype)` gives bytes of the chunk at `start`, each widened to `dtype`.
    The caller chooses what lanes mean: `offsets` are repeated until they fill the vector.
    """

    k: Kernel
    encoding: Encoding
    fetch: Callable[[int, list[int], str], Value]

    def unsigned(self, series: Integers, indices: Sequence[int], dtype: str) -> Value:
        """Numbers of a series, before its zero is subtracted."""
        total: Value | None = None
        filled = 0
        for width, place in series.parts:
            where, shifts = zip(*map(place, indices), strict=True)
            part = self._bytes(where, dtype)
            if any(shifts):
                part = part >> self.k.vector(shifts * (part.lanes // len(shifts)), dtype)
            part = part if width == 8 else part & (2**width - 1)
            total = part if total is None else total | part << filled
            filled += width
        assert total is not None
        if series.levels:
            total = self.k.lookup(series.levels, total.bits("i8")).bits(dtype) & 0xFF
        return total ^ series.flip if series.flip else total

    def whole(self, series: Integers, index: int | Sequence[int]) -> Value:
        indices = [index] if isinstance(index, int) else index
        return (self.unsigned(series, indices, "i32") - series.zero).to("f32")

    def real(self, start: int, dtype: str) -> Value:
        parts = tuple(bits(start + byte, 8) for byte in range(DTYPES[dtype].itemsize))
        word = self.unsigned(Integers(parts), [0], "i32")
        return word.bits("f32") if dtype == "f32" else self.k.widen(word.to("i16").bits(dtype))

    def _bytes(self, where: Sequence[int], dtype: str) -> Value:
        # Chunks line up with the codes, so that each is loaded once and no word straddles two.
        phase, _ = self.encoding.codes.parts[0].place(0)
        start = min(max(where[0] - (where[0] - phase) % CHUNK, 0), self.encoding.nbytes - CHUNK)
        return self.fetch(start, [byte - start for byte in where], dtype)


@op("decode")
class Decode(RowOp):
    """Rows of blocks as f32."""

    encoding: str
    rereads = False

    def infer(self, x: Tensor) -> Type:
        if self.encoding not in ENCODINGS:
            raise GraphError(f"the encoding {self.encoding!r} is unknown; upgrade graphrt")
        encoding = ENCODINGS[self.encoding]
        if x.dtype != "u8" or not x.ndim or fixed(x.shape[-1]) % encoding.nbytes:
            raise GraphError(f"it takes rows of whole blocks, of {encoding.nbytes} bytes each")
        return Type((*x.shape[:-1], fixed(x.shape[-1]) // encoding.nbytes * encoding.size), "f32")

    def reference(self, x: Array) -> Array:
        return ENCODINGS[self.encoding].decode(x)

    def emit(self, k: Kernel, x: Row) -> Row:
        encoding = ENCODINGS[self.encoding]
        row = x.resized(x.size // encoding.nbytes * encoding.size, "f32")
        out = row.reserve()
        with k.widened(CHUNK // k.target.lanes), k.loop(x.size // encoding.nbytes) as block:

            def fetch(start: int, offsets: list[int], dtype: str) -> Value:
                chunk = x[k.ramp(block * encoding.nbytes + start)]
                return chunk.shuffle(offsets * (CHUNK // len(offsets))).to(dtype)

            read = BlockReader(k, encoding, fetch)
            for first in range(0, encoding.size, CHUNK):
                scale, offset = encoding.factors(read, first // encoding.group)
                scaled = read.whole(encoding.codes, range(first, first + CHUNK)) * scale
                place = k.ramp(block * encoding.size + first)
                out[place] = scaled if offset is None else scaled + offset
        return row.held_in(out)


@op("group_rows", version=None)
class GroupRows(RowOp):
    """Rows made ready for encoded weights: for each group, its numbers, then a word for each note.

    Numbers are rounded as they are to i16. Bytes are first scaled, each group by its largest.
    With a `byte_dot`, the numbers follow again, as their signed low bytes and then their high ones:
    a lone row multiplies those by the codes as they lie, and so need not widen each.
    """

    dot: str  # The kind of dot product that will read them.
    group: int
    zero: int  # By how much the weights' codes will be too high.
    pairs: bool
    totals: bool
    byte_dot: str = ""
    rereads = False

    @property
    def dtype(self) -> str:
        return self.dot if self.dot in ("f32", "i16") else "i8"

    @property
    def start_mask(self) -> int:
        """Where a lane holds two short sums, only the first is given the start."""
        return 0xFFFF if self.dot == "u4" else -1

    @property
    def words(self) -> int:
        return self.group // word_size(self.dtype)

    @property
    def notes(self) -> list[str]:
        wanted = {
            "start": self.zero,  # What the group's sum starts from, to make up for the zero.
            "paired_start": self.pairs,  # The same, less the product of the group's halves.
            "step": self.dtype == "i8",
            "total": self.totals,  # Of the group's numbers, which the weights' offset multiplies.
        }
        return [name for name, used in wanted.items() if used]

    @property
    def stride(self) -> int:
        return self.bytes_at + self.words * bool(self.byte_dot)

    @property
    def bytes_at(self) -> int:
        return self.words + len(self.notes)

    def infer(self, x: Tensor) -> Type:
        return Type((*x.shape[:-1], fixed(x.shape[-1]) // self.group * self.stride), "i32")

    def reference(self, x: Array) -> Array:
        groups = x.reshape(-1, self.group)
        step = np.ones((len(groups), 1), np.float32)
        if self.dtype == "i8":
            step = abs(groups).max(axis=1, keepdims=True) * np.float32(1 / 127) + np.float32(TINY)
        numbers = groups if self.dtype == "f32" else np.rint(groups * (1 / step)).astype(np.int64)
        total, (low, high) = numbers.sum(axis=1, keepdims=True), np.split(numbers, 2, axis=1)
        start = total * -self.zero
        notes = {
            "start": start.astype(np.int32) & self.start_mask,
            "paired_start": (start - (low * high).sum(axis=1, keepdims=True)).astype(np.int32),
            "step": step,
            "total": total.astype(np.float32) * step,
        }
        parts = [numbers.astype(DTYPES[self.dtype], order="C"), *(notes[n] for n in self.notes)]
        if self.byte_dot:
            parts += (x.astype(np.int8, order="C") for x in (numbers, (numbers + 128) // 256))
        records = np.concatenate([part.view(np.int32) for part in parts], axis=1)
        return records.reshape(*x.shape[:-1], x.shape[-1] // self.group * self.stride)

    def restored(self, rows: Array) -> Array:
        """The numbers that `reference` stands for."""
        records = rows.reshape(-1, self.stride)
        numbers = records[:, : self.words].view(DTYPES[self.dtype]).astype(np.float64)
        if "step" in self.notes:
            numbers *= records[:, self.words + self.notes.index("step"), None].view(np.float32)
        return numbers.reshape(*rows.shape[:-1], rows.shape[-1] // self.stride * self.group)

    def emit(self, k: Kernel, x: Row) -> Row:
        row = x.resized(x.size // self.group * self.stride, "i32")
        out, half = row.reserve(), self.group // 2
        with k.widened(self.group // k.target.lanes), k.loop(x.size // self.group) as group:
            numbers, step = x[k.ramp(group * self.group)], k.typed(1, "f32")
            if self.dtype == "i8":  # Compared as integers, so that NaN is the largest.
                step = abs(numbers).bits("i32").across(k.max).bits("f32") * (1 / 127) + TINY
            if self.dtype != "f32":
                numbers = k.rounded(numbers, 1 / step) << 10 >> 10
            record, total = out + group * self.stride, numbers.across(operator.add)
            record.cast(self.dtype)[k.ramp(0)] = numbers.to(self.dtype)
            halves = numbers.shuffle(range(half)) * numbers.shuffle(range(half, self.group))
            notes = {
                "start": (total * -self.zero).bits("i32") & self.start_mask,
                "paired_start": total * -self.zero - halves.across(operator.add),
                "step": step,
                "total": total.to("f32") * step,
            }
            for word, name in enumerate(self.notes, self.words):
                record[word] = notes[name].bits("i32")
            for plane, digits in enumerate(
                (numbers, (numbers + 128) >> 8) if self.byte_dot else ()
            ):
                (record + self.bytes_at).cast("i8")[k.ramp(plane * self.group)] = digits.to("i8")
        return row.held_in(out)


@op("encoded_mul_mat", version=None)
class EncodedMulMat(SharedProduct):
    """`mul_mat` or `mul_mat_id` of blocks and `group_rows`.

    Each group's sum is exact, and then scaled in f32.
    """

    encoding: str
    rows: GroupRows

    def infer(self, blocks: Tensor, x: Tensor, *routing: Tensor) -> Type:
        return Type((*(routing[0].shape if routing else x.shape[:-1]), blocks.shape[-2]), "f32")

    def depth(self, blocks: Tensor, x: Tensor, *routing: Tensor) -> Dim:
        return fixed(x.shape[-1]) // self.rows.stride * self.rows.group

    def reference(self, blocks: Array, x: Array, *routing: Array) -> Any:
        decode, rows = ENCODINGS[self.encoding].decode, self.rows.restored(x)
        return routed(blocks, rows, *routing, read=decode) if routing else rows @ decode(blocks).T
