"""ggml's block encodings of weights, each described once as the places of its bits.

A row is a run of blocks, and a block is one or more groups. In a group, every weight is
`scale * code + offset`. NumPy's decoder, the kernels and the encoder all follow from these tables.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from graphrt.graph.op import DTYPES, Array


class Bits(NamedTuple):
    """Some bits of each number in a series. `place` gives number i's byte, and its shift there."""

    width: int
    place: Callable[[int], tuple[int, int]]


def bits(start: int, width: int, run: int = 1, skip: int = 0) -> Bits:
    """`run` neighbours lie in neighbouring bytes; the next run lies in the bits above them."""

    def place(index: int) -> tuple[int, int]:
        row, level = divmod((index + skip) // run, 8 // width)
        return start + row * run + index % run, level * width

    return Bits(width, place)


class Integers(NamedTuple):
    """A series of small numbers: their bits, lowest first, then `^ flip`, `levels` and `- zero`."""

    parts: tuple[Bits, ...]
    zero: int = 0
    flip: int = 0
    levels: tuple[int, ...] = ()

    @property
    def span(self) -> tuple[int, int]:
        """The least and the greatest."""
        top = max(self.levels, default=2 ** sum(part.width for part in self.parts) - 1)
        return min(self.levels, default=0) - self.zero, top - self.zero


class Reader(Protocol):
    """Reads the same field from many blocks, as f32: in NumPy, or in a kernel."""

    def real(self, start: int, dtype: str) -> Any: ...
    def whole(self, series: Integers, index: Any) -> Any: ...


@dataclass(frozen=True)
class Encoding:
    size: int  # Weights in a block.
    nbytes: int
    codes: Integers
    unit: int = 0  # The byte where the block's scale is.
    floor: int | None = None  # The byte where the block's offset is.
    group: int = 32
    scales: Integers | None = None  # Each group's multiple of the unit.
    drops: Integers | None = None  # Each group's multiple of the floor, which is then subtracted.
    real: str = "f16"  # The type of the unit and the floor.

    @property
    def groups(self) -> int:
        return self.size // self.group

    def factors(self, read: Reader, group: Any) -> tuple[Any, Any]:
        """A group's scale, and its offset or None."""
        scale = read.real(self.unit, self.real)
        offset = None if self.floor is None else read.real(self.floor, self.real)
        if self.scales:
            scale = scale * read.whole(self.scales, group)
        if self.drops and offset is not None:
            offset = -(offset * read.whole(self.drops, group))
        return scale, offset

    def decode(self, rows: Array) -> Array:
        blocks = Blocks(rows.reshape(-1, self.nbytes))
        scale, offset = self.factors(blocks, range(self.groups))
        weights = blocks.whole(self.codes, range(self.size)).reshape(-1, self.groups, self.group)
        weights *= scale[..., None]
        if offset is not None:
            weights += offset[..., None]
        return weights.reshape(*rows.shape[:-1], rows.shape[-1] // self.nbytes * self.size)


@dataclass(frozen=True)
class Blocks:
    """Bytes as [blocks, bytes of one], to read fields from and to write them to."""

    data: Array

    def real(self, start: int, dtype: str) -> Array:
        held = self.data[:, start : start + DTYPES[dtype].itemsize]
        return np.ascontiguousarray(held).view(DTYPES[dtype]).astype(np.float32)

    def whole(self, series: Integers, index: Sequence[int]) -> Array:
        numbers, filled = np.zeros((len(self.data), len(index)), np.uint8), 0
        for width, place in series.parts:
            where, shifts = np.array([place(n) for n in index]).T
            part = self.data.take(where, axis=1) >> shifts.astype(np.uint8) & (2**width - 1)
            numbers |= part << filled
            filled += width
        numbers ^= series.flip
        levelled = np.array(series.levels)[numbers] if series.levels else numbers
        return levelled.astype(np.float32) - np.float32(series.zero)

    def put_real(self, start: int, numbers: Array) -> None:
        self.data[:, start : start + numbers.itemsize] = numbers.reshape(-1, 1).view(np.uint8)

    def put_whole(self, series: Integers, numbers: Array) -> None:
        """Into bits that are still zero. `numbers` is [blocks, those of one]."""
        rest = (numbers + series.zero).astype(np.uint8) ^ series.flip
        for width, place in series.parts:
            where, shifts = np.array([place(n) for n in range(rest.shape[1])]).T
            for shift in np.unique(shifts).tolist():
                chosen = np.flatnonzero(shifts == shift)
                self.data[:, where[chosen]] |= (rest.take(chosen, axis=1) & (2**width - 1)) << shift
            rest = rest >> width


def _six_bits(start: int, second: int) -> Integers:
    """One of the two series of eight that share twelve bytes in Q4_K and Q5_K."""
    first = start + 4 * second

    def low(n: int) -> tuple[int, int]:
        return (first + n, 0) if n < 4 else (start + 4 + n, 4 * second)

    return Integers((Bits(4, low), Bits(2, lambda n: (first + n % 4, 4 if n < 4 else 6))))


def _series(*parts: Bits, zero: int = 0, flip: int = 0) -> Integers:
    return Integers(parts, zero, flip)


def _non_linear(start: int) -> Integers:
    levels = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
    return Integers((bits(start, 4, 16),), 128, levels=tuple(level + 128 for level in levels))


_Q4_K = Encoding(
    256, 144, _series(bits(16, 4, 32)), floor=2, scales=_six_bits(4, 0), drops=_six_bits(4, 1)
)
ENCODINGS = {
    "q4_0": Encoding(32, 18, _series(bits(2, 4, 16), zero=8)),
    "q4_1": Encoding(32, 20, _series(bits(4, 4, 16)), floor=2),
    "q5_0": Encoding(32, 22, _series(bits(6, 4, 16), bits(2, 1), zero=16)),
    "q5_1": Encoding(32, 24, _series(bits(8, 4, 16), bits(4, 1)), floor=2),
    "q8_0": Encoding(32, 34, _series(bits(2, 8), zero=128, flip=128)),
    "q2_k": Encoding(
        256, 84, _series(bits(16, 2, 32)), unit=80, floor=82, group=16,
        scales=_series(bits(0, 4, 16)), drops=_series(bits(0, 4, 16, skip=16)),
    ),
    "q3_k": Encoding(
        256, 110, _series(bits(32, 2, 32), bits(0, 1, 32), zero=4), unit=108, group=16,
        scales=_series(bits(96, 4, 8), bits(104, 2, 4), zero=32),
    ),
    "q4_k": _Q4_K,
    "q5_k": replace(_Q4_K, nbytes=176, codes=_series(bits(48, 4, 32), bits(16, 1, 32))),
    "q6_k": Encoding(
        256, 210, _series(bits(0, 4, 64), bits(128, 2, 32), zero=32), unit=208, group=16,
        scales=_series(bits(192, 8), zero=128, flip=128),
    ),
    "iq4_nl": Encoding(32, 18, _non_linear(2)),
    "iq4_xs": Encoding(256, 136, _non_linear(8), scales=_series(bits(4, 4), bits(2, 2), zero=32)),
    # As ggml wrote them until May 2023.
    "q4_0_old": Encoding(32, 20, _series(bits(4, 4), zero=8), real="f32"),
    "q4_1_old": Encoding(32, 24, _series(bits(8, 4)), floor=4, real="f32"),
}  # fmt: skip
FLOATS = ("f32", "f16", "bf16")
BYTE_FLOATS, TILE = ("f8e5m2", "f8e4m3"), (128, 128)  # Each tile of a matrix has an f32 scale.


def scale_shape(shape: tuple[int, ...], tile: tuple[int, ...] = TILE) -> tuple[int, ...]:
    return (*shape[:-2], *(-(-size // step) for size, step in zip(shape[-2:], tile, strict=True)))


def row_bytes(dtype: str, width: int) -> int | None:
    """The size of a row in a plain type or an encoding; None if it is not whole blocks."""
    if dtype not in ENCODINGS:
        return width * DTYPES["u8" if dtype in BYTE_FLOATS else dtype].itemsize
    blocks, rest = divmod(width, ENCODINGS[dtype].size)
    return None if rest else blocks * ENCODINGS[dtype].nbytes
