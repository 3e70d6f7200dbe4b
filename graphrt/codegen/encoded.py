"""Products with weights in blocks. A panel is decoded as it is needed, and then used by many rows.

The blocks' bytes are transposed first, while they are few. From then on each lane is one column,
and every field is at a place that is known when compiling.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from graphrt.codegen.abi import CACHE_LINE
from graphrt.codegen.tiles import Panel, Prefetch, accumulate, sum_type
from graphrt.graph.encodings import ENCODINGS, Encoding
from graphrt.ops.encoded import BlockReader, EncodedMulMat, GroupRows
from graphrt.ops.packed import PairedMulMat, word_size
from graphrt.simd.kernel import Kernel
from graphrt.simd.values import BITS, Pointer, Value

_PREFETCH_BYTES = 4096  # How far ahead memory must be asked for, to keep it busy.


@dataclass(frozen=True)
class EncodedTile:
    """A tile that sums one group at a time in registers, and adds it, scaled, to its output.

    For each group its panel holds the words of codes, then the scales, then any offsets, then any
    products of the codes' halves.
    """

    product: EncodedMulMat

    def __str__(self) -> str:
        return "_".join(map(str, self.rows.attributes.values()))

    @property
    def rows(self) -> GroupRows:
        return self.product.rows

    @property
    def encoding(self) -> Encoding:
        return ENCODINGS[self.product.encoding]

    @property
    def paired(self) -> int:
        return PairedMulMat.PAIRED * self.rows.pairs

    @property
    def stride(self) -> int:
        """How many words a column has for each group."""
        return self.rows.words + 1 + self.rows.totals + self.rows.pairs

    def vectors(self, k: Kernel) -> int:
        return self.paired + 1 if self.paired else k.target.tile_vectors

    def decode(self, k: Kernel, blocks: Pointer, row_bytes: int, out: Pointer) -> None:
        """Write the panel of the rows that start at `blocks`."""

        def body(k: Kernel, blocks: Pointer, out: Pointer) -> None:
            width, encoding = self.vectors(k) * k.target.lanes, self.encoding
            with k.loop(row_bytes // encoding.nbytes) as block:
                with k.loop(0, width, k.target.lanes) as column:
                    start = blocks + (column * row_bytes + block * encoding.nbytes)
                    place = out + (block * (encoding.groups * self.stride * width) + column)
                    for word, vector in enumerate(
                        self._words(k, _reader(k, encoding, start, row_bytes))
                    ):
                        place[k.ramp(word * width)] = vector.bits("i32")

        name = f"decode_{self.product.encoding}_{row_bytes}_{self}"
        k.call(k.module.define(name, ["u8*", "i32*"], body), blocks, out)

    def one_row(
        self, k: Kernel, blocks: Pointer, row_bytes: int, row: Pointer, out: Pointer
    ) -> None:
        """The panel's sums for a lone row, with each word used as it is decoded, and not stored."""

        def body(k: Kernel, blocks: Pointer, row: Pointer, out: Pointer) -> None:
            encoding, lanes = self.encoding, k.target.lanes
            stretch = lanes * encoding.nbytes
            ahead = max(lanes * row_bytes, _PREFETCH_BYTES)
            with k.loop(0, self.vectors(k) * lanes, lanes) as column:
                start, result = blocks + column * row_bytes, k.var(k.zeros())
                with k.loop(row_bytes // encoding.nbytes) as block:
                    for line in range(0, stretch, CACHE_LINE):
                        (start + (block * stretch + (ahead + line))).prefetch(level=1)
                    read = _reader(k, encoding, start + block * encoding.nbytes, row_bytes)
                    for group in range(encoding.groups):
                        record = row + (block * encoding.groups + group) * self.rows.stride
                        total = self._lone_total(read, group, record)
                        factors = encoding.factors(read, group)
                        result.value = self._scaled(k, record, total, *factors, result.value)
                out[k.ramp(column)] = result.value

        name = f"one_row_{self.product.encoding}_{row_bytes}_{self}"
        k.call(k.module.define(name, ["u8*", "i32*", "f32*"], body), blocks, row, out)

    def __call__(
        self,
        k: Kernel,
        dtype: str,
        rows: list[Pointer],
        panel: Panel,
        out: list[Pointer],
        prefetch: Prefetch | None,
    ) -> None:
        lanes, words = k.target.lanes, self.rows.words
        columns = [k.ramp(vector * lanes) for vector in range(self.vectors(k))]
        width, results = len(columns) * lanes, [[k.var(k.zeros()) for _ in columns] for _ in rows]
        with k.loop(panel.depth) as group:
            if prefetch:
                with k.loop(0, prefetch.pace, CACHE_LINE) as line:
                    (prefetch.start + (group * prefetch.pace + line)).prefetch()
            codes = panel.words + group * (self.stride * width)
            records = [row + group * self.rows.stride for row in rows]
            scales, offsets = ((codes + (words + n) * width).cast("f32") for n in range(2))
            halves = codes + (self.stride - 1) * width
            sums = [
                [
                    k.var(self._start(k, record, halves[column] if vector < self.paired else None))
                    for vector, column in enumerate(columns)
                ]
                for record in records
            ]
            unsigned = dtype.startswith("u")
            part = Panel(codes.cast(sum_type(dtype)), words, len(columns), self.paired, unsigned)
            accumulate(k, dtype, records, part, sums)
            for record, totals, row in zip(records, sums, results, strict=True):
                for column, total, result in zip(columns, totals, row, strict=True):
                    offset = offsets[column] if self.rows.totals else None
                    result.value = self._scaled(
                        k,
                        record,
                        k.summed(dtype, total.value),
                        scales[column],
                        offset,
                        result.value,
                    )
        for pointer, row in zip(out, results, strict=True):
            for column, result in zip(columns, row, strict=True):
                pointer.cast("f32")[column] = result.value

    def _lone_total(self, read: BlockReader, group: int, record: Pointer) -> Value:
        k, rows = read.k, self.rows

        def dotted(dot: str, total: Value, codes: Sequence[Value], numbers: Pointer) -> Value:
            for step, word in enumerate(codes):
                pair = [numbers.cast(sum_type(dot))[step].splat(k.target.lanes), word]
                total = k.dot(dot, total, *pair[:: -1 if dot.startswith("u") else 1])
            return total

        total = self._start(k, record, None)
        if not rows.byte_dot:
            return k.summed(rows.dot, dotted(rows.dot, total, [*self._codes(read, group)], record))
        codes, (low, high) = [*self._codes(read, group, "i8")], self.encoding.codes.span
        run = k.exact_dots(rows.byte_dot, high - low) or len(codes)
        for first in range(0, len(codes), run):
            for plane, weight in enumerate((1, 256)):
                digits = record + (rows.bytes_at + plane * len(codes) + first)
                sums = dotted(rows.byte_dot, k.zeros("i32"), codes[first : first + run], digits)
                total += k.summed(rows.byte_dot, sums, weight)
        return total

    def _note(self, record: Pointer, name: str, dtype: str) -> Value:
        return record.cast(dtype)[self.rows.words + self.rows.notes.index(name)]

    def _start(self, k: Kernel, record: Pointer, halves: Value | None) -> Value:
        if halves is not None:
            return self._note(record, "paired_start", "i32") - halves
        zeros = k.zeros(sum_type(self.rows.dtype))
        return zeros + self._note(record, "start", "i32") if self.rows.zero else zeros

    def _scaled(
        self,
        k: Kernel,
        record: Pointer,
        total: Value,
        scale: Value,
        offset: Value | None,
        before: Value,
    ) -> Value:
        if "step" in self.rows.notes:
            scale = scale * self._note(record, "step", "f32")
        if offset is not None:
            before = k.fma(offset, self._note(record, "total", "f32"), before)
        return k.fma(total.to("f32"), scale, before)

    def _halves(self, k: Kernel, words: list[Value]) -> Value:
        total, half = k.zeros("i32"), len(words) // 2
        for low, high in zip(words[:half], words[half:], strict=True):
            total = k.dot("i16", total, low, high)
        return total

    def _words(self, k: Kernel, read: BlockReader) -> Iterator[Value]:
        """One block of one vector of columns, as the panel holds it."""
        for group in range(self.encoding.groups):
            yield from (codes := list(self._codes(read, group)))
            yield from (x for x in self.encoding.factors(read, group) if x is not None)
            if self.rows.pairs:
                yield self._halves(k, codes)

    def _codes(self, read: BlockReader, group: int, dtype: str = "") -> Iterator[Value]:
        """A group's words. They are put together as bytes, where each instruction does most."""
        encoding, dtype = self.encoding, dtype or self.rows.dtype
        size = word_size(dtype)
        for first in range(group * encoding.group, (group + 1) * encoding.group, 4):
            four = read.unsigned(encoding.codes, range(first, first + 4), "i8")
            held = "i32" if dtype == "f32" else dtype
            for start in range(0, 4, size):
                word = _picked(read.k, four, range(start, start + size), held)
                yield (word - (encoding.codes.zero - self.rows.zero)).to(dtype)


def _picked(k: Kernel, word: Value, offsets: Sequence[int], dtype: str) -> Value:
    """Some of the bytes in each lane, widened to fill it."""
    lanes, spare = k.target.lanes, BITS[dtype] // 8 - 1
    order = [
        byte
        for lane in range(lanes)
        for offset in offsets
        for byte in (4 * lane + offset % 4, *[4 * lanes] * spare)
    ]
    return word.bits("i8").shuffle(order, k.zeros("i32").bits("i8")).bits(dtype)


def _reader(k: Kernel, encoding: Encoding, block: Pointer, row_bytes: int) -> BlockReader:
    """Reads the same block of a vector of rows, each into the 32 bits of its own lane."""
    lanes = k.target.lanes

    @functools.cache
    def words(start: int) -> list[Value]:
        """A chunk's four words. Chunks are joined into vectors, then flipped in squares of four."""
        chunks = [(block + (row * row_bytes + start)).cast("i32").load(4) for row in range(lanes)]
        return k.transpose([k.join(chunks[n::4]) for n in range(4)])

    def fetch(start: int, offsets: list[int], dtype: str) -> Value:
        return _picked(k, words(start)[offsets[0] // 4], offsets, dtype)

    return BlockReader(k, encoding, fetch)
