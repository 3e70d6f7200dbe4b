"""What the tokenizers library lets through when it loads a tokenizer, and fails on later."""

from __future__ import annotations

import base64
import functools
import json
import math
import re
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from tokenizers import Tokenizer, models

from graphrt.errors import Error, ModelError
from graphrt.formats.settings import one_line

P = ParamSpec("P")
T = TypeVar("T")
_MOST_GROWTH = 2**12  # SentencePiece's tokenizers, which have the most, are under 300.


def blames_tokenizer(function: Callable[P, T]) -> Callable[P, T]:
    """For what runs on each text, where a `with` block would cost too much."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except (Error, MemoryError):
            raise
        except BaseException as error:
            if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
                raise
            raise ModelError(
                f"the model's tokenizer failed ({one_line(error):.200}); "
                "download or save the model again"
            ) from error

    return call


def check_source(text: str) -> str:
    """The library cuts a BPE's prefix off each merge unseen, and aborts if that splits a character.

    Few have one, so the JSON is parsed only if it may: if it says so, or has escapes for letters.
    """

    def check(record: dict[str, Any]) -> None:
        if prefix := record.get("continuing_subword_prefix"):
            pairs = (x.split(" ") if isinstance(x, str) else x for x in record.get("merges", ()))
            if not all(second.startswith(prefix) for _, second in pairs):
                raise ValueError("its tokenizer's merges lack their prefix")

    prefixed = re.search(r'"continuing_subword_prefix"\s*:\s*"[^"]', text)
    if (prefixed and '"merges"' in text) or re.search(r"\\u00[5-7]", text):
        json.loads(text, object_hook=check)
    return text


def check_backend(backend: Tokenizer, kind: str) -> None:
    """Rust aborts the process when memory runs out, so a text must not grow without bound."""
    if kind == "bert" and not isinstance(backend.model, models.WordPiece):
        raise ValueError("its tokenizer is not the WordPiece that it claims to be")
    for stages in ([backend.normalizer, backend.pre_tokenizer], [backend.decoder]):
        records = [json.loads(stage.__getstate__()) for stage in stages if stage is not None]
        if math.prod(map(_growth, records)) > _MOST_GROWTH:
            raise ValueError(f"its tokenizer could make a text {_MOST_GROWTH:,} times as long")


def _growth(stage: dict[str, Any]) -> int:
    """The most characters that it makes of one. Unicode's normal forms do not compound."""
    match stage:
        case {"normalizers": steps} | {"pretokenizers": steps} | {"decoders": steps}:
            return math.prod(map(_growth, steps))
        case {"pattern": {"String": old}, "content": new} if old:
            return max(1, math.ceil(len(new) / len(old)))
        case {"pattern": _, "content": new} | {"prepend": new}:
            return 1 + len(new)
        case {"precompiled_charsmap": str(encoded)}:  # A trie after its size, then the texts.
            table = base64.b64decode(encoded)
            texts = table[4 + int.from_bytes(table[:4], "little") :].split(b"\0")
            return max(1, *map(len, texts))
        case {"type": "ByteLevel" | "Metaspace"} | {"handle_chinese_chars": True}:
            return 3
    return 1
