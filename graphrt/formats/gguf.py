"""The GGUF container: its keys, and where its tensors are.

The `gguf` package's reader makes an array of every token, which takes seconds, and believes every
length that it reads.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from graphrt.errors import ModelError
from graphrt.formats.mapped import Cursor, MappedFile, Place
from graphrt.formats.settings import Settings, reading
from graphrt.formats.tensors import Places

_TYPES = {
    0: "f32", 1: "f16", 30: "bf16", 2: "q4_0", 3: "q4_1", 6: "q5_0", 7: "q5_1", 8: "q8_0",
    10: "q2_k", 11: "q3_k", 12: "q4_k", 13: "q5_k", 14: "q6_k", 20: "iq4_nl", 23: "iq4_xs",
}  # fmt: skip
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_MOST_ENTRIES, _MOST_ELEMENTS, _LONGEST_STRING = 2**20, 2**22, 2**26


def read(path: Path) -> tuple[Settings, Places]:
    """A model that is split over several files is opened by the first."""
    keys, places = _read_part(path)
    if (parts := keys.get("split.count", int, 1)) > 1:
        ending = "-{:05}-of-{:05}.gguf".format
        if keys.get("split.no", int, 0) or not path.name.endswith(ending(1, parts)):
            raise ModelError(f"{path} is one of {parts} parts; open NAME{ending(1, parts)}")
        stem = path.name.removesuffix(ending(1, parts))
        for number in range(2, parts + 1):
            places |= _read_part(path.with_name(stem + ending(number, parts)))[1]
    return keys, places


def _read_part(path: Path) -> tuple[Settings, Places]:
    file = MappedFile(path)
    with reading(path):
        cursor = Cursor(file, 4)
        version, tensor_count, key_count = cursor.fields("IQQ")
        if version not in (2, 3):
            found = "is big-endian" if version % 2**16 == 0 else f"has GGUF version {version}"
            raise ModelError(f"{path} {found}; graphrt reads little-endian versions 2 and 3")
        if max(tensor_count, key_count) > _MOST_ENTRIES:
            raise ValueError("its counts of tensors and keys are damaged")
        keys = Settings(path, {_text(cursor): _value(cursor) for _ in range(key_count)})
        entries = [_entry(cursor) for _ in range(tensor_count)]
        alignment = keys.count("general.alignment") or 32
        places: Places = {}
        first = end = cursor.position + -cursor.position % alignment
        for name, dtype, shape, offset in sorted(entries, key=lambda entry: entry[-1]):
            place = Place.at(first + offset, name, dtype, shape)
            if place.start != end + -end % alignment or name in places:
                raise ValueError(f"the entry of {name!r:.80} is damaged")
            places[name], end = (file, place), place.stop
        file.require(end if places else 0)
    return keys, places


def _text(cursor: Cursor) -> str:
    return cursor.texts(1, "Q", _LONGEST_STRING)[0]


def _value(cursor: Cursor) -> Any:
    (kind,) = cursor.fields("I")
    many = kind == _ARRAY
    kind, count = cursor.fields("IQ") if many else (kind, 1)
    if count > _MOST_ELEMENTS or kind not in (_STRING, *_NUMBERS):
        raise ValueError(f"the value before byte {cursor.position:,} is damaged")
    if kind == _STRING:
        values = cursor.texts(count, "Q", _LONGEST_STRING)
    else:
        values = list(cursor.fields(f"{count}{_NUMBERS[kind]}"))
    return values if many else values[0]


def _entry(cursor: Cursor) -> tuple[str, str, tuple[int, ...], int]:
    name, (axes,) = _text(cursor), cursor.fields("I")
    if axes > 4:
        raise ValueError(f"the entry of {name!r:.80} is damaged")
    *sizes, kind, offset = cursor.fields(f"{axes}QIQ")
    if kind not in _TYPES:
        raise ModelError(
            f"{name!r:.80} in {cursor.file.path} has ggml's type number {kind}; "
            f"graphrt reads {', '.join(_TYPES.values())}"
        )
    return name, _TYPES[kind], tuple(reversed(sizes)), offset
