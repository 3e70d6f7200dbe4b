"""Where the tensors are in a file that `torch.save` wrote. No code that it names is run.

A pickle can call anything that it can name. Here each allowed name stands for a function that
only notes its arguments, and any other name is refused.
"""

from __future__ import annotations

import mmap
import struct
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

from graphrt.errors import ModelError
from graphrt.formats.mapped import Place
from graphrt.graph.sizes import MOST_AXES

_STORAGES = {
    "Float": ("f32", 4), "Half": ("f16", 2), "BFloat16": ("bf16", 2), "Double": ("f64", 8),
    "Long": ("i64", 8), "Int": ("i32", 4), "Short": ("i16", 2), "Char": ("i8", 1),
    "Byte": ("u8", 1), "Bool": ("bool", 1),
}  # fmt: skip
_OLD_MAGIC = 0x1950A86A20F9469CFC6C
_LARGEST_PICKLE = 64 << 20  # It holds names and shapes; the numbers lie beside it.


class _Storage(NamedTuple):
    key: str
    dtype: str
    itemsize: int


class _View(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def _view(arguments: Any) -> _View:
    storage, offset, shape, strides = arguments[:4]
    if any(arguments[6:8]):
        raise ValueError("a tensor is marked as negated or conjugated")
    if not isinstance(storage, _Storage) or not len(shape) == len(strides) <= MOST_AXES:
        raise ValueError("a tensor is damaged")
    if not all(type(n) is int and 0 <= n < 2**63 for n in (offset, *shape, *strides)):
        raise ValueError("the shape of a tensor is damaged")
    return _View(storage, offset, tuple(shape), tuple(strides))


class _Reader:
    def __init__(self, name: str) -> None:
        self.name, self.storages = name, dict[str, _Storage]()

    def load(self, file: Any) -> Any:
        from graphrt.formats.unpickling import unpickle  # A start from safetensors needs none.

        return unpickle(file, self._find, self._storage)

    def _find(self, module: str, name: str) -> Callable[[Any], Any] | tuple[str, int]:
        match module, name:
            case "collections", "OrderedDict":
                return _ordered_dict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return _view
            case "torch._utils", "_rebuild_parameter":
                return lambda arguments: arguments[0]
            case "torch", _ if name.endswith("Storage") and name[:-7] in _STORAGES:
                return _STORAGES[name[:-7]]
        raise ModelError(
            f"{self.name} asks to run {module!s:.60}.{name!s:.60}, and graphrt reads only tensors; "
            "if you trust the file, load it in PyTorch and save its state_dict()"
        )

    def _storage(self, saved: Any) -> _Storage:
        _, kind, key, _, _, *view = saved[:6]
        if any(view):
            raise ValueError("it has storages inside storages, as PyTorch wrote before 0.4")
        if not isinstance(key, str) or not any(kind is each for each in _STORAGES.values()):
            raise ValueError("a storage is damaged")
        return self.storages.setdefault(key, _Storage(key, *kind))


def _ordered_dict(arguments: Any) -> dict[str, Any]:
    """Python 2 passed a list of items. It is emptied, or a pickle could have it copied for ever."""
    items, found = arguments[0] if arguments else [], {}
    while items:
        key, value = items.pop()
        if isinstance(key, str):
            found[key] = value
    return found


def read_places(file: BinaryIO, name: str) -> dict[str, Place]:
    zipped = file.read(4) == b"PK\x03\x04"
    file.seek(0)
    state, spans = (_read_zip if zipped else _read_stream)(file, name)
    places = {}
    for key, view in state.items() if isinstance(state, dict) else ():
        if isinstance(view, _View):
            (start, stop), (_, dtype, itemsize) = spans[view.storage.key], view.storage
            strides = tuple(stride * itemsize for stride in view.strides)
            places[key] = Place(dtype, view.shape, start + view.offset * itemsize, stop, strides)
    if not places:
        raise ModelError(f"{name} is not a dict of tensors; save the model's state_dict()")
    return places


def _read_zip(file: BinaryIO, name: str) -> tuple[Any, dict[str, tuple[int, int]]]:
    import zipfile

    with zipfile.ZipFile(file) as archive:
        members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if any(info.compress_type != zipfile.ZIP_STORED for info in members.values()):
            raise ValueError("it has been compressed since PyTorch saved it")
        if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
            raise ValueError("it is big-endian")
        with archive.open(members["data.pkl"]) as pickled:
            state = _Reader(name).load(pickled.read(_LARGEST_PICKLE))
    spans = {}
    for key, info in members.items():
        file.seek(info.header_offset + 26)  # The lengths of its name and padding end its header.
        start = info.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
        spans[key.removeprefix("data/")] = start, start + info.file_size
    return state, spans


def _read_stream(file: BinaryIO, name: str) -> tuple[Any, dict[str, tuple[int, int]]]:
    """Before PyTorch 1.6: five pickles, then each storage after its number of elements."""
    reader, spans = _Reader(name), {}
    # Unlike a file, a map sets no memory aside for a length that runs past its end.
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        magic, _, system = (reader.load(data) for _ in range(3))
        if magic != _OLD_MAGIC or not system["little_endian"]:
            raise ValueError("PyTorch did not save it, or it is big-endian")
        state, keys, end = reader.load(data), reader.load(data), data.tell()
        for key in keys:
            if not isinstance(key, str) or end + 8 > len(data):
                raise ValueError("it is cut short, or its list of storages is damaged")
            size = struct.unpack_from("<Q", data, end)[0] * reader.storages[key].itemsize
            spans[key] = end + 8, (end := end + 8 + size)
    return state, spans
