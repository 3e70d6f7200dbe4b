"""Where the tensors are in a file that `torch.save` wrote. No code that it names is run.

A pickle can call anything that it can name. Here each allowed name stands for a function that
only notes its arguments, and any other name is refused.
"""

from __future__ import annotations

import io
import pickle
import struct
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

from graphrt.errors import ModelError
from graphrt.formats.mapped import Place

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


def _view(*arguments: Any) -> _View:
    if any(arguments[6:]):
        raise ValueError("a tensor is marked as negated or conjugated")
    return _View(*arguments[:4])


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, name: str) -> None:
        import pickletools  # Here and below: a start from safetensors should not pay for these.

        start = file.tell()
        for opcode, argument, _ in pickletools.genops(file):
            # The unpickler would make room for every entry up to this one.
            if opcode.name.endswith("PUT") and int(argument or 0) > file.tell() - start:
                raise ValueError("its pickle is damaged")
        size = file.tell() - start
        file.seek(start)
        super().__init__(io.BytesIO(file.read(size)))
        self.name, self.storages = name, dict[str, _Storage]()

    def find_class(self, module: str, name: str) -> Callable[..., Any] | tuple[str, int]:
        match module, name:  # New functions each time, as a pickle can set attributes on them.
            case "collections", "OrderedDict":
                return lambda *items: OrderedDict(*items)
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *arguments: _view(*arguments)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name.endswith("Storage") and name[:-7] in _STORAGES:
                return _STORAGES[name[:-7]]
        raise ModelError(
            f"{self.name} asks to run {module!s:.60}.{name!s:.60}, and graphrt reads only tensors; "
            "if you trust the file, load it in PyTorch and save its state_dict()"
        )

    def persistent_load(self, saved: Any) -> _Storage:
        _, (dtype, itemsize), key, _, _, *view = saved
        if any(view):
            raise ValueError("it has storages inside storages, as PyTorch wrote before 0.4")
        return self.storages.setdefault(key, _Storage(key, dtype, itemsize))


def read_places(file: BinaryIO, name: str) -> dict[str, Place]:
    zipped = file.read(4) == b"PK\x03\x04"
    file.seek(0)
    state, spans = (_read_zip if zipped else _read_stream)(file, name)
    places = {}
    for key, view in state.items() if isinstance(state, dict) else ():
        if isinstance(key, str) and isinstance(view, _View):
            (start, stop), (_, dtype, itemsize) = spans[view.storage.key], view.storage
            if not all(
                type(n) is int and n >= 0 for n in (view.offset, *view.shape, *view.strides)
            ):
                raise ValueError(f"the shape of {key} is damaged")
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
            state = _Unpickler(io.BytesIO(pickled.read(_LARGEST_PICKLE)), name).load()
    spans = {}
    for key, info in members.items():
        file.seek(info.header_offset + 26)  # The lengths of its name and padding end its header.
        start = info.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
        spans[key.removeprefix("data/")] = start, start + info.file_size
    return state, spans


def _read_stream(file: BinaryIO, name: str) -> tuple[Any, dict[str, tuple[int, int]]]:
    """Before PyTorch 1.6: five pickles, then each storage after its number of elements."""
    magic, _, system = (_Unpickler(file, name).load() for _ in range(3))
    if magic != _OLD_MAGIC or not system["little_endian"]:
        raise ValueError("PyTorch did not save it, or it is big-endian")
    unpickler, spans = _Unpickler(file, name), {}
    state = unpickler.load()
    for key in _Unpickler(file, name).load():
        size = struct.unpack("<Q", file.read(8))[0] * unpickler.storages[key].itemsize
        spans[key] = file.tell(), file.seek(size, io.SEEK_CUR)
    return state, spans
