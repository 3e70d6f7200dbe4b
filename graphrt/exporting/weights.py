"""The file of packed weights: writing it, and the code that maps and checks it.

It holds a magic word, a checksum, and aligned arrays. Only its own library knows where they lie.
"""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from graphrt.codegen.abi import ALIGNMENT
from graphrt.exporting.status import Status, refuse
from graphrt.graph.op import Array
from graphrt.simd.hosted import Code, HostedModule, function
from graphrt.simd.machine import Library
from graphrt.simd.records import Link, Record, Word
from graphrt.simd.targets import baseline
from graphrt.simd.values import Count, Pointer, Value

_MAGIC = b"graphrtW"
_LANES = ALIGNMENT // 8
_MIXER = 0x1E3779B97F4A7C15  # Odd, so multiplying by it loses nothing.
_LONGEST_PATH = 8192  # More than the system opens, so one that was cut to fit is an error.
# O_CLOEXEC and O_NONBLOCK, lest it be a pipe; PROT_READ; MAP_PRIVATE; SEEK_END.
_OPEN_FLAGS, _READABLE, _PRIVATE, _FROM_END = 0x80800, 1, 2, 2


@dataclass(frozen=True)
class Layout:
    name: str
    size: int
    checksum: int
    offsets: dict[str, int]  # By the arrays' keys.


def write_weights(path: Path, arrays: Mapping[str, Array]) -> Layout:
    offsets = {}
    with path.open("w+b") as file:
        file.write(_MAGIC.ljust(ALIGNMENT, b"\0"))
        for key, array in arrays.items():
            offsets[key] = file.tell()
            file.write(array.data)
            file.write(bytes(-file.tell() % ALIGNMENT))
        file.flush()
        module = HostedModule(baseline())
        module.define("checksum", ["i64*", "i64"], _checksum, public=True, result="i64")
        library, content = Library(module.object_code(), ["checksum"]), np.memmap(path, mode="r")
        compiled = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)
        checksum = compiled(library.address("checksum"))(content.ctypes.data, content.size // 8)
        file.seek(len(_MAGIC))
        file.write(checksum.to_bytes(8, "little", signed=True))
    return Layout(path.name, content.size, checksum, offsets)


def _checksum(k: Code, words: Pointer, count: Count) -> Value:
    """Fletcher's sums of all that follows the header. They keep up with memory on any CPU."""
    total, running = (k.var(k.vector([0] * _LANES, "i64")) for _ in range(2))
    with k.loop(_LANES, count, _LANES) as first:
        total.value += (words + first).load(_LANES)
        running.value += total.value
    mixed = k.index(count)
    for sums in (total, running):
        for lane in range(_LANES):
            mixed = (mixed ^ (mixed >> 29) ^ sums.value.lane(lane)) * _MIXER
    return mixed


@dataclass(eq=False)
class Weights(Record):
    layout: Layout
    file = Word()
    content = Link("i64")

    @function
    def open(self, folder: Pointer) -> None:
        """Whether or not this fails, `close` must follow."""
        k, layout, path = self.k, self.layout, self.k.stack(_LONGEST_PATH)

        def refuse_if(condition: Value, why: str, *details: Count) -> None:
            refuse(k, condition, Status.BAD_WEIGHTS, f"%.800s {why}", path, *details)

        k.c("snprintf", path, _LONGEST_PATH, "%s/%s", folder, layout.name)
        self.file = k.c("open", path, _OPEN_FLAGS)
        refuse_if(self.file < 0, "cannot be opened: %m")
        size = k.c("lseek", self.file, 0, _FROM_END)
        refuse_if(
            size.differs(layout.size),
            "has %ld bytes, not %ld: it was cut, or is from another export", size, layout.size,
        )  # fmt: skip
        pages = k.c("mmap", 0, size, _READABLE, _PRIVATE, self.file, 0)
        refuse_if(pages.address.equals(-1), "cannot be mapped: %m")
        self.content = pages
        refuse_if(~self._is_ours(), "is not from the same export as this library")
        refuse_if(
            _checksum(k, self.content, size // 8).differs(layout.checksum),
            "is damaged: its checksum is wrong",
        )

    @function
    def verify(self) -> None:
        """Reading a map whose file was cut would kill the process."""
        k, changed = self.k, "the weights file was changed while in use; load the model again"
        size = k.c("lseek", self.file, 0, _FROM_END)
        refuse(k, size.differs(self.layout.size), Status.BAD_WEIGHTS, changed)
        refuse(k, ~self._is_ours(), Status.BAD_WEIGHTS, changed)

    def close(self) -> None:
        k = self.k
        with k.when(self.content.address.differs(0)):
            k.c("munmap", self.content, self.layout.size)
        with k.when(self.file >= 0):
            k.c("close", self.file)

    def _is_ours(self) -> Value:
        magic = int.from_bytes(_MAGIC, "little")
        return self.content[0].equals(magic) & self.content[1].equals(self.layout.checksum)
