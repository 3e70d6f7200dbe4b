"""Undo llama.cpp's converter: from a GGUF file's names and keys back to those of transformers."""

from __future__ import annotations

import re
from functools import partial
from pathlib import Path

from graphrt.errors import ModelError
from graphrt.formats import gguf, gguf_decoders, gguf_encoders, vocabularies
from graphrt.formats.checkpoint import Checkpoint
from graphrt.formats.gguf_keys import Family, Keys
from graphrt.formats.sentence import Normalize, SentenceSettings
from graphrt.formats.settings import Settings
from graphrt.formats.tensors import Places, Tensors

_TENSOR_NAME = re.compile(r"(?:blk\.(\d{1,4})\.)?(.+?)(?:\.(weight|bias))?", re.DOTALL)
_FAMILIES = gguf_encoders.FAMILIES | gguf_decoders.FAMILIES
_MAY_BE_ONE_ROW = ("token_types.weight", "cls.output.weight")  # ggml drops leading axes of 1.


def read(path: Path, lowercase: bool | None) -> Checkpoint:
    settings, places = gguf.read(path)
    keys = Keys(settings, settings.need("general.architecture", str))
    if keys.prefix not in _FAMILIES:
        raise settings.refusal("general.architecture", " or ".join(_FAMILIES))
    layers = {int(n) for name in places for n in re.findall(r"^blk\.(\d{1,4})\.", name)}
    if not len(layers) == max(layers, default=-1) + 1 == keys.need("block_count"):
        raise settings.refusal(f"{keys.prefix}.block_count", f"its {len(layers)} layers' number")
    family = _FAMILIES[keys.prefix](keys, places)
    if (pooling := gguf_encoders.POOLINGS.get(keys.get("pooling_type", 1))) is None:
        raise settings.refusal(f"{keys.prefix}.pooling_type", "a number from 0 to 4")
    keys.refuse_unread()
    return Checkpoint(
        Settings(path, family.config),
        Tensors(path, _renamed(path, places, family)),
        # The file does not say whether to normalise. llama.cpp does.
        SentenceSettings(path, (pooling,), modules=(Normalize(),)),
        partial(vocabularies.from_gguf, settings, lowercase),
        generation=partial(gguf_decoders.generation, settings),
    )


def _renamed(path: Path, places: Places, family: Family) -> Places:
    renamed = {}
    for name, (file, place) in places.items():
        match = _TENSOR_NAME.fullmatch(name)
        layer, stem, kind = match.groups() if match else (None, "", None)
        if stem not in (names := family.names if layer is None else family.layer_names):
            raise ModelError(f"{path} has a tensor {name!r:.80}, and graphrt cannot tell its part")
        if name in _MAY_BE_ONE_ROW and len(place.shape) == 1:
            place = place._replace(shape=(1, *place.shape))
        kind = None if names[stem].endswith("=") else kind
        parts = [layer and f"{family.layers}.{int(layer)}", names[stem].removesuffix("="), kind]
        renamed[".".join(filter(None, parts))] = file, place
    return renamed
