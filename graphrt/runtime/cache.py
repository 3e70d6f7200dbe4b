"""Object code, plans and packed weights on disk, mapped and so shared between processes.

An entry is one file: a digest, a header's length, the msgpack header, then aligned arrays. One
that cannot be read, trusted or written costs a compile and nothing else.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import mmap
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import llvmlite
import msgpack
import numpy as np

from graphrt.codegen.abi import ALIGNMENT
from graphrt.errors import InputError
from graphrt.files import remove_abandoned_drafts, replacing
from graphrt.graph.graph import Graph
from graphrt.graph.op import Array, Varies, is_foreign
from graphrt.runtime.executable import Image
from graphrt.runtime.system import cache_home, is_private

if TYPE_CHECKING:
    from importlib.resources.abc import Traversable

_DEFAULT_LIMIT_MIB = 8192
_DIGEST, _PREAMBLE = 32, 40
# Entries, and the drafts of them that a killed process leaves.
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}\.program|\.[0-9a-f]{64}\.program\.[0-9a-f]{12}")
_UNUSABLE = (OSError, ValueError, InputError)


class Entry(NamedTuple):
    path: Path
    size: int
    last_used: float


def folder() -> Path:
    path = Path(os.environ.get("GRAPHRT_CACHE") or cache_home() / "graphrt")
    try:
        return path.expanduser()
    except RuntimeError:
        raise InputError(f"there is no home folder for {path}; set GRAPHRT_CACHE") from None


def limit() -> int:
    setting = os.environ.get("GRAPHRT_CACHE_MIB") or str(_DEFAULT_LIMIT_MIB)
    if not setting.isdecimal():
        raise InputError(f"GRAPHRT_CACHE_MIB must be a whole number, not {setting!r}")
    return int(setting) << 20


def _own_code() -> bytes | None:
    """A digest of graphrt's modules, in a folder or a zip. None where they cannot be seen.

    A frozen program runs code from inside itself, whatever files lie beside it.
    """
    if getattr(sys, "frozen", False):
        return None
    with contextlib.suppress(Exception):  # An importer may raise anything.
        package: Traversable = Path(__file__).parent.parent
        if not package.is_dir():
            from importlib import resources  # Too slow to import at every start.

            package = resources.files("graphrt")
        if any((package / "runtime" / name).is_file() for name in ("cache.py", "cache.pyc")):
            return hashlib.sha256(b"\0".join(_modules(package))).digest()
    return None


def _modules(package: Traversable) -> Iterator[bytes]:
    for each in sorted(package.iterdir(), key=lambda each: each.name):
        if each.name.endswith((".py", ".pyc")):
            yield each.read_bytes()
        elif each.name != "__pycache__" and each.is_dir():
            yield from _modules(each)


_OWN_CODE = _own_code()


def key(graph: Graph, options: object) -> str | None:
    """Covers all that the result depends on; None if that cannot be known.

    A tensor's key covers every op and weight behind it, so a changed builder changes this too.
    """
    for node in graph.nodes():
        # Parameters differ in every process. A foreign op on constants is worked out by its NumPy
        # meaning, which may call any code at all.
        if node.op.varies is Varies.BY_RUN or (is_foreign(type(node.op)) and not node.varies):
            return None
    tensors = [(name, x.key) for name, x in (*graph.inputs.items(), *graph.outputs.items())]
    return _key_of((tensors, options, llvmlite.__version__, np.__version__, os.name))


def fetch(key: str, arrays: dict[str, Array], maps: list[mmap.mmap]) -> Image | None:
    """The entry's image. Those of its arrays that `arrays` lacks are added, and their map."""
    with contextlib.suppress(*_UNUSABLE), (folder() / f"{key}.program").open("rb") as file:
        if not is_private(os.fstat(file.fileno())):  # It is code, and is about to be run.
            return None
        header, found = _read_header(file, key), {}
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        for name, (offset, dtype, size, checksum) in header["arrays"].items():
            if name not in arrays:
                found[name] = np.frombuffer(pages, dtype, size, _aligned(file.tell()) + offset)
                if zlib.crc32(found[name].data) != checksum:
                    return None
        arrays |= found
        maps.append(pages)
        with contextlib.suppress(OSError):
            os.utime(file.name)
        return Image(**header["image"])
    return None


def store(key: str, label: str, image: Image, arrays: Mapping[str, Array]) -> None:
    _write(key, label, {"image": dataclasses.asdict(image)}, arrays)


def once(subject: str, label: str, check: Callable[[], None]) -> None:
    """Run a slow check, unless an entry records that the same subject has passed it."""
    if recall(subject) is None:
        check()
        remember(subject, label, {})


def recall(subject: str) -> dict[str, Any] | None:
    """The facts that this version of graphrt noted about a subject."""
    key = _key_of(subject)
    with contextlib.suppress(*_UNUSABLE), (folder() / f"{key}.program").open("rb") as file:
        if key and is_private(os.fstat(file.fileno())):
            return dict(_read_header(file, key))
    return None


def remember(subject: str, label: str, facts: dict[str, Any]) -> None:
    if key := _key_of(subject):
        _write(key, label, facts, {})


def _key_of(subject: object) -> str | None:
    """None if the cache is off."""
    recipe = ascii((subject, _OWN_CODE))
    return hashlib.sha256(recipe.encode()).hexdigest() if limit() and _OWN_CODE else None


def _write(key: str, label: str, facts: dict[str, Any], arrays: Mapping[str, Array]) -> None:
    table, size = {}, 0
    for name, array in arrays.items():
        table[name] = (size, array.dtype.str, array.size, zlib.crc32(array.data))
        size = _aligned(size + array.nbytes)
    # ascii(): a folder's name need not be valid Unicode.
    header = msgpack.packb(facts | {"label": ascii(label)[1:-1], "arrays": table})
    room = limit() - _aligned(_PREAMBLE + len(header)) - size
    with contextlib.suppress(*_UNUSABLE):
        if room < 0 or _own_code() != _OWN_CODE:  # graphrt may be upgraded while it runs.
            return
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        shrink(room)
        path = folder() / f"{key}.program"
        path.unlink(missing_ok=True)  # Were it a link, what it points to would be replaced.
        with replacing(path, mode=0o600) as draft, draft.open("wb") as file:
            file.write(_digest(key, header) + len(header).to_bytes(8, "little") + header)
            for array in arrays.values():
                file.write(bytes(-file.tell() % ALIGNMENT))
                file.write(array.data)


def entries() -> list[Entry]:
    """The most recently used first."""
    found = []
    for path in folder().glob("*.program*"):
        with contextlib.suppress(FileNotFoundError):  # Another process may be clearing it.
            if _ENTRY_NAME.fullmatch(path.name) and path.is_file():
                status = path.stat()
                found.append(Entry(path, status.st_size, status.st_mtime))
    return sorted(found, key=lambda entry: -entry.last_used)


def label(entry: Entry) -> str:
    with contextlib.suppress(*_UNUSABLE), entry.path.open("rb") as file:
        return str(_read_header(file, entry.path.stem)["label"])
    return "(damaged or unfinished)"


def shrink(room: int) -> None:
    """Remove the least recently used entries until the rest fit. Open models keep their maps."""
    remove_abandoned_drafts(folder())
    for entry in entries():
        room -= max(entry.size, 1)
        if room < 0:
            entry.path.unlink(missing_ok=True)


def _read_header(file: BinaryIO, key: str) -> Any:
    digest, length = file.read(_DIGEST), int.from_bytes(file.read(8), "little")
    header = file.read(min(length, os.fstat(file.fileno()).st_size))
    if digest != _digest(key, header):
        raise ValueError("damaged")
    return msgpack.unpackb(header, strict_map_key=False)


def _digest(key: str, header: bytes) -> bytes:
    return hashlib.sha256(key.encode() + header).digest()


def _aligned(offset: int) -> int:
    return offset + -offset % ALIGNMENT
