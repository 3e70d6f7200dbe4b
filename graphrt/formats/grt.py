"""The .grt container: a preamble, aligned tensors, and a msgpack header. See docs/files.md."""

from __future__ import annotations

import os
import struct
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgpack

from graphrt.errors import ModelError
from graphrt.formats.kinds import MAGICS
from graphrt.formats.mapped import Cursor, MappedFile, Place
from graphrt.formats.settings import Settings, reading
from graphrt.graph import saved
from graphrt.graph.encodings import ENCODINGS, FLOATS
from graphrt.graph.op import COMPUTED, Array
from graphrt.graph.tensor import Tensor
from graphrt.ops.stored import weights
from graphrt.runtime import cache

VERSION = 1
_PREAMBLE = "8sIIQQ"  # The magic, the version, and the header's checksum, offset and length.
_ALIGNMENT, _LARGEST_HEADER, _STRETCH = 64, 2**28, 2**20


class Writer:
    """Takes the tensors one by one, and the header last, so that nothing need be held."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._table = file, list[dict[str, Any]]()
        file.write(bytes(struct.calcsize(f"<{_PREAMBLE}")))

    def add(self, name: str, dtype: str, shape: tuple[int, ...], pieces: Iterable[Array]) -> int:
        """Write a tensor's bytes, and give its number."""
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        entry, checksum = {"name": name, "type": dtype, "shape": shape}, 0
        offset = self._file.tell()
        for piece in pieces:
            self._file.write(piece.data)
            checksum = zlib.crc32(piece.data, checksum)
        self._table.append(entry | {"offset": offset, "crc32": checksum})
        return len(self._table) - 1

    def finish(self, facts: dict[str, Any]) -> None:
        header = msgpack.packb(facts | {"tensors": self._table}, default=saved.encode)
        fields = (MAGICS["grt"], VERSION, zlib.crc32(header), self._file.tell(), len(header))
        self._file.write(header)
        self._file.seek(0)
        self._file.write(struct.pack(f"<{_PREAMBLE}", *fields))
        self._file.flush()
        os.fsync(self._file.fileno())


class Contents(NamedTuple):
    file: MappedFile
    header: Settings
    tensors: list[Tensor]


def read(path: Path) -> Contents:
    file = MappedFile(path)
    with reading(path):
        _, version, checksum, offset, length = Cursor(file).fields(_PREAMBLE)
        if version != VERSION:
            raise ModelError(
                f"{path} has format version {version}, and this graphrt reads up to {VERSION}; "
                "upgrade graphrt"
            )
        packed = Cursor(file, offset).take(length, _LARGEST_HEADER)
        if zlib.crc32(packed) != checksum or offset + length != len(file.data):
            raise ValueError("its header is damaged, or is not at its end")
        header = Settings(path, saved.unpack(packed))
        entries = _entries(header, offset)
        # Once for each file: reading all of a large one takes longer than the rest of a start.
        cache.once(file.identity, f"{path}: checksums", lambda: _check_sums(path, entries))
        tensors = [weights(name, *file.view(name, place)) for name, place, _ in entries]
    return Contents(file, header, tensors)


class _Entry(NamedTuple):
    name: str
    place: Place
    checksum: int


def _entries(header: Settings, stop: int) -> list[_Entry]:
    entries, end = [], struct.calcsize(f"<{_PREAMBLE}")
    for record in (Settings(header.path, each) for each in header.series("tensors", dict)):
        name, offset = record.need("name", str), record.need("offset", int)
        dtype = record.choice("type", dict.fromkeys([*FLOATS, "f8e5m2", *COMPUTED, *ENCODINGS]), "")
        place = Place.at(offset, name, dtype, record.need("shape", tuple))
        if offset != end + -end % _ALIGNMENT or (end := place.stop) > stop:
            raise ValueError(f"the place of {name!r:.80} is damaged")
        entries.append(_Entry(name, place, record.need("crc32", int)))
    return entries


def _check_sums(path: Path, entries: list[_Entry]) -> None:
    with path.open("rb") as file:  # Not the map, whose pages would stay in memory.
        for name, place, wanted in entries:
            checksum = 0
            for start in range(file.seek(place.start), place.stop, _STRETCH):
                checksum = zlib.crc32(file.read(min(_STRETCH, place.stop - start)), checksum)
            if checksum != wanted:
                raise ValueError(f"the tensor {name!r:.80} is damaged")
