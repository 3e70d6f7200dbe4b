"""Files that are mapped, not read: their tensors as views, and their headers through a cursor."""

from __future__ import annotations

import math
import mmap
import os
import struct
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from graphrt.errors import ModelError
from graphrt.formats.settings import reading
from graphrt.graph.encodings import BYTE_FLOATS, ENCODINGS, TILE, row_bytes, scale_shape
from graphrt.graph.op import DTYPES

_WORTH_RELEASING = 128 << 20
_MOST_AXES = 8


class Place(NamedTuple):
    """Where a tensor is in its file."""

    dtype: str
    shape: tuple[int, ...]
    start: int
    stop: int  # Of the bytes that it may use.
    strides: tuple[int, ...] | None = None  # In bytes; None if it is contiguous.

    @staticmethod
    def at(start: int, name: str, dtype: str, shape: tuple[int, ...]) -> Place:
        """A contiguous tensor, as a header that may be damaged describes it."""
        whole = all(type(size) is int and size > 0 for size in shape) and len(shape) <= _MOST_AXES
        row = row_bytes(dtype, shape[-1] if shape else 1) if whole else None
        if row is None:
            raise ValueError(f"{name!r:.80} cannot be {dtype} with the shape {list(shape)!s:.80}")
        size = math.prod(shape[:-1]) * row
        if dtype in BYTE_FLOATS:  # Their scales follow them.
            size += -size % 4 + 4 * math.prod(scale_shape(shape))
        return Place(dtype, shape, start, start + size)


class Stored(NamedTuple):
    """A tensor as it lies in its file, which need not be at an aligned address."""

    array: np.ndarray  # For bf16 it is uint16, and for an encoding its rows are bytes.
    dtype: str
    identity: str  # Changes whenever the numbers may have.
    scales: np.ndarray | None = None  # For 8-bit floats, one for each tile.
    tile: tuple[int, ...] = TILE


class MappedFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path), path.open("rb") as file:
            self._descriptor = os.dup(file.fileno())
            weakref.finalize(self, os.close, self._descriptor)
            self.identity = _identity(self._descriptor)
            self._opened_as = self._state()
            self.data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def require(self, size: int) -> None:
        if size > len(self.data):
            raise ValueError(f"it is cut short: it has {len(self.data):,} of {size:,} bytes")

    def view(self, name: str, place: Place) -> Stored:
        dtype, shape, start, stop, strides = place
        identity = f"{self.identity} {place}"
        with reading(f"{name} in {self.path}"):
            if not 0 <= start <= stop <= len(self.data):
                raise ValueError("it lies outside its file")
            data = np.frombuffer(self.data, np.uint8, stop - start, start)
            if dtype in BYTE_FLOATS:
                scales = data[-4 * math.prod(scale_shape(shape)) :].view(np.float32)
                codes = data[: math.prod(shape)].reshape(shape)
                return Stored(codes, dtype, identity, scales.reshape(scale_shape(shape)))
            if dtype in ENCODINGS:
                array = data.reshape(*shape[:-1], -1)
            else:
                _check_strides(shape, strides, DTYPES[dtype].itemsize, len(data))
                array = np.ndarray(shape, DTYPES[dtype], data, strides=strides)
        return Stored(np.asarray(array, order="C"), dtype, identity)

    def verify(self) -> None:
        """Raise if the file changed under its map: reading a truncated map kills the process."""
        if self._state() != self._opened_as:
            raise ModelError(f"{self.path} was changed while in use; load the model again")

    def release(self) -> None:
        """Stop counting what has been read as this process's memory. It stays readable."""
        if len(self.data) > _WORTH_RELEASING and hasattr(mmap, "MADV_DONTNEED"):
            with suppress(OSError):  # Some of it is locked.
                self.data.madvise(mmap.MADV_DONTNEED)

    def _state(self) -> tuple[int, int]:
        # Not the change time: deleting or renaming a file moves that, and harms no map.
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


class Cursor:
    """Reads little-endian fields in turn. No length that a file gives can lead past its end."""

    def __init__(self, file: MappedFile, position: int = 0) -> None:
        self.file, self.position = file, position

    def take(self, size: int, most: int) -> bytes:
        if not 0 <= size <= most:
            raise ValueError(f"the length before byte {self.position:,} is damaged")
        self.file.require(self.position + size)
        self.position += size
        return self.file.data[self.position - size : self.position]

    def fields(self, codes: str) -> tuple[Any, ...]:
        size = struct.calcsize(f"<{codes}")
        return struct.unpack(f"<{codes}", self.take(size, size))

    def texts(self, count: int, length_code: str, longest: int) -> list[str]:
        """Strings that each follow their length. Vocabularies come this way, so it is inlined."""
        length = struct.Struct(f"<{length_code}")
        data, at, texts = self.file.data, self.position, []
        unpack, skip, end = length.unpack_from, length.size, len(data)
        for _ in range(count):
            start = at + skip
            at = start + unpack(data, at)[0] if start <= end else start
            if at - start > longest:
                raise ValueError(f"the length before byte {start:,} is damaged")
            if at > end:
                raise ValueError("it is cut short, in its header")
            texts.append(data[start:at].decode())
        self.position = at
        return texts


def _check_strides(
    shape: tuple[int, ...], strides: tuple[int, ...] | None, itemsize: int, room: int
) -> None:
    """NumPy's own check overflows. A stride of 0 could also make much of little."""
    last = sum((size - 1) * stride for size, stride in zip(shape, strides or (), strict=False))
    if min(strides or [0]) < 0 or max(last + itemsize, math.prod(shape) * itemsize) > room:
        raise ValueError("it is larger than its storage")


def _identity(descriptor: int) -> str:
    """Stands for a file's content, which would take too long to hash.

    Its change time cannot be set back, but it moves in ticks. So the tick of the last write is
    waited out before anything is read.
    """
    status = os.fstat(descriptor)
    tick = 0.02 if status.st_ctime_ns % 10**9 else 2
    if 0 < (rest := status.st_ctime + tick - time.time()) <= tick:
        time.sleep(rest)
    return repr(
        [getattr(status, f"st_{x}") for x in ("dev", "ino", "size", "mtime_ns", "ctime_ns")]
    )
