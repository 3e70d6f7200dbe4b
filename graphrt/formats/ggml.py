"""The .bin files of bert.cpp and berts.cpp.

They have three headers and two layouts of 4-bit blocks, and nothing that says which. So each is
tried: only the right one leads from record to record, and ends where the file does.
"""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from graphrt.errors import ModelError
from graphrt.formats import vocabularies
from graphrt.formats.checkpoint import Checkpoint
from graphrt.formats.mapped import Cursor, MappedFile, Place
from graphrt.formats.sentence import Normalize, SentenceSettings
from graphrt.formats.settings import Settings, reading
from graphrt.formats.tensors import Tensors

_BERTS = "vocabulary positions inner heads layers padding width labels"
_HEADERS = {  # By the prefix of the tensors' names.
    "distilbert.": f"{_BERTS} type",
    "bert.": f"{_BERTS} beams type",
    "": "vocabulary positions width inner heads layers type",
}
_LAYOUTS = (("f32", "f16", "q4_0", "q4_1"), ("f32", "f16", "q4_0_old", "q4_1_old"))
_MOST_TOKENS, _LONGEST_NAME = 2**22, 1024
_WORD_TABLE = "embeddings.word_embeddings.weight"


def read(path: Path, lowercase: bool | None) -> Checkpoint:
    file = MappedFile(path)
    with reading(path):
        prefix, header, tokens, start = _beginning(file)
        places = _tensors(file, start)
        _check(prefix, header, places)
    if prefix:  # A classifier. With one label, its weights have lost an axis.
        for name, axes in (("classifier.weight", 2), ("classifier.bias", 1)):
            places[name] = places[name]._replace(shape=(1, *places[name].shape)[-axes:])
    return Checkpoint(
        Settings(path, _config(prefix, header)),
        Tensors(path, {name: (file, place) for name, place in places.items()}),
        SentenceSettings(path, modules=() if prefix else (Normalize(),)),
        partial(vocabularies.word_piece, path, tokens, lowercase),
    )


def _beginning(file: MappedFile) -> tuple[str, dict[str, int], list[str], int]:
    """The names' prefix, the header, the vocabulary, and where the tensors start."""
    for prefix, fields in _HEADERS.items():
        with suppress(ValueError):
            cursor, names = Cursor(file, 4), fields.split()
            header = dict(zip(names, cursor.fields(f"{len(names)}I"), strict=True))
            tokens = cursor.texts(min(header["vocabulary"], _MOST_TOKENS), "I", _LONGEST_NAME)
            start = cursor.position
            if _record(cursor, _LAYOUTS[0])[0].startswith((prefix, "classifier", "pre_classifier")):
                return prefix, header, tokens, start
    raise ModelError(
        f"{file.path} is a ggml file, but it is cut short or damaged before its first tensor, "
        "or neither bert.cpp nor berts.cpp wrote it"
    )


def _tensors(file: MappedFile, start: int) -> dict[str, Place]:
    failures = []
    for types in _LAYOUTS:
        cursor, places = Cursor(file, start), {}
        try:
            while cursor.position < len(file.data):
                name, place = _record(cursor, types)
                if place.stop > len(file.data):
                    raise ValueError(f"it is cut short, in {name}")
                places[name], cursor.position = place, place.stop
        except ValueError as error:
            failures.append((cursor.position, str(error)))
        else:
            return places
    raise ValueError(max(failures)[1])


def _record(cursor: Cursor, types: tuple[str, ...]) -> tuple[str, Place]:
    axes, length, kind = cursor.fields("3I")
    if axes > 4 or kind >= len(types) or not length:
        raise ValueError(f"the record before byte {cursor.position:,} is damaged")
    shape, name = cursor.fields(f"{axes}I")[::-1], cursor.take(length, _LONGEST_NAME).decode()
    return name, Place.at(cursor.position, name, types[kind], shape)


def _check(prefix: str, header: dict[str, int], places: dict[str, Place]) -> None:
    """What the builder would not miss: the end of a file, or layers that the header leaves out."""
    for name in (prefix + _WORD_TABLE, *["classifier.weight", "classifier.bias"] * bool(prefix)):
        if name not in places:
            raise ValueError(f"it has no tensor {name}, and may be cut short")
    if any(f".layer.{header['layers']}." in name for name in places):
        raise ValueError(f"it has more than the {header['layers']} layers that its header gives")
    if places[prefix + _WORD_TABLE].shape[-1:] != (header["width"],):
        raise ValueError(f"its tensors do not have the header's width, {header['width']}")


def _config(prefix: str, header: dict[str, int]) -> dict[str, Any]:
    """The rest is transformers' default, with which these models were trained."""
    config = {
        "architectures": ["BertForSequenceClassification" if prefix else "BertModel"],
        "max_position_embeddings": header["positions"],
    }
    depth, heads = header["layers"], header["heads"]
    if prefix == "distilbert.":
        return config | {"model_type": "distilbert", "n_layers": depth, "n_heads": heads}
    return config | {"model_type": "bert", "num_hidden_layers": depth, "num_attention_heads": heads}
