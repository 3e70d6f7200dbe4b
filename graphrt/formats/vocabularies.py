"""Tokenizers from the bare lists of tokens in GGUF and ggml files."""

from __future__ import annotations

import base64
import re
import unicodedata
from pathlib import Path
from typing import Any

from graphrt.errors import ModelError
from graphrt.formats.settings import Settings
from graphrt.formats.splitters import LLAMA_3_NAMES, SPLITTERS, stages
from graphrt.formats.tokenizer_files import Pipeline, make_pipeline

_KEY = "tokenizer.ggml."
_UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 2, 3, 4, 5
_ROLES = {
    "bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding",
    "cls": "cls", "mask": "mask", "eot": "eot", "eom": "eom",
}  # fmt: skip
_NO_TOKEN = (-1, 2**32 - 1)  # llama.cpp's null, as a signed or an unsigned number.
_BRACKETED = re.compile(r"\[.+\]|<.+>")
_WORD_START = "\u2581"
# Cased vocabularies have capitals in a quarter to a half of their words.
_SURELY_CASED, _SURELY_ACCENTED = 0.1, 0.01


def word_piece(
    path: Path, tokens: list[str], lowercase: bool | None, given: dict[str, Any] | None = None
) -> Pipeline:
    """`tokens` are the lines of a vocab.txt, and `given` is any more of a tokenizer_config.json."""
    settings = {"tokenizer_class": "BertTokenizer", "added_tokens_decoder": {}} | (given or {})
    if lowercase is not None:
        settings["do_lower_case"] = lowercase
    if "do_lower_case" not in settings:
        settings |= _casing(path, tokens)
    return make_pipeline(path, settings, {"model": {"vocab": _numbered(tokens)}})


def _casing(path: Path, tokens: list[str]) -> dict[str, bool]:
    """A vocabulary shows what was done to the text that it was learned from."""
    words = [x for x in tokens if x.lower() != x.upper() and not _BRACKETED.fullmatch(x)]
    capitals = sum(word != word.lower() for word in words)
    if capitals > _SURELY_CASED * len(words):
        return {"do_lower_case": False}
    if capitals or not words:
        raise ModelError(
            f"{path} does not record whether texts are lower-cased, and its vocabulary leaves "
            "that open; say which with --lowercase or --no-lowercase (in Python, lowercase=)"
        )
    accented = sum(not unicodedata.is_normalized("NFD", word) for word in words)
    return {"do_lower_case": True, "strip_accents": accented < _SURELY_ACCENTED * len(words)}


def from_gguf(keys: Settings, lowercase: bool | None) -> Pipeline:
    model = keys.choice(f"{_KEY}model", ("bert", "gpt2", "t5"), "")
    tokens, kinds = keys.series(f"{_KEY}tokens", str), keys.series(f"{_KEY}token_type", int)
    kinds = kinds or [1] * len(tokens)
    if len(kinds) != len(tokens):
        raise keys.refusal(f"{_KEY}token_type", "one type for each token")
    if model == "bert":
        tokens = list(map(_unmarked, tokens, kinds))
    if model == "t5" and "<mask>" not in tokens and kinds[-1:] == [_UNUSED]:
        tokens[-1], kinds[-1] = "<mask>", _CONTROL  # The converter takes XLM-R's for padding.
    settings = _special_tokens(keys, tokens, kinds, greedy_mask=model != "bert")
    if model != "bert":
        stored = (_byte_pairs if model == "gpt2" else _unigram)(keys, tokens, settings)
        return make_pipeline(keys.path, settings, stored)
    for role, other in (("cls", "bos"), ("sep", "eos")):  # The converter stores them under these.
        if token := settings.pop(f"{other}_token", None):
            settings.setdefault(f"{role}_token", token)
    for ours, key in (("do_lower_case", "lowercase"), ("strip_accents", "strip_accents")):
        if (flag := keys.get(f"{_KEY}normalizer.{key}", bool, None)) is not None:
            settings[ours] = flag
    return word_piece(keys.path, tokens, lowercase, settings)


def _unmarked(token: str, kind: int) -> str:
    """The converter marks the pieces that start a word, where BERT marks the others."""
    if token.startswith(_WORD_START) and token != _WORD_START:
        return token[1:]
    return token if kind == _CONTROL or _BRACKETED.fullmatch(token) else f"##{token}"


def _special_tokens(
    keys: Settings, tokens: list[str], kinds: list[int], greedy_mask: bool
) -> dict[str, Any]:
    # A usual special token that the vocabulary lacks would be given an id past the table.
    settings: dict[str, Any] = {} if {"<mask>", "[MASK]"} & set(tokens) else {"mask_token": None}
    for role, name in _ROLES.items():
        number = keys.get(f"{_KEY}{name}_token_id", int, -1)
        if number in range(len(tokens)):
            settings[f"{role}_token"] = tokens[number]
        elif number not in _NO_TOKEN and role != "pad":  # Nothing is ever padded.
            raise keys.refusal(f"{_KEY}{name}_token_id", "the id of one of its tokens")
    masks = (settings.get("mask_token"), "<mask>") if greedy_mask else ()
    settings["added_tokens_decoder"] = {
        number: {
            "content": tokens[number],
            "special": kind != _USER_DEFINED,
            "normalized": kind == _USER_DEFINED,
            "lstrip": tokens[number] in masks,
        }
        for number, kind in enumerate(kinds)
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    }
    return settings


def _byte_pairs(keys: Settings, tokens: list[str], settings: dict[str, Any]) -> dict[str, Any]:
    model = {"type": "BPE", "vocab": _numbered(tokens), "merges": keys.series(f"{_KEY}merges", str)}
    splitter = keys.choice(f"{_KEY}pre", ("roberta-bpe", *SPLITTERS), "")
    if splitter in ("roberta-bpe", "gpt-2") and keys.values.get("general.architecture") == "bert":
        spaced = keys.get(f"{_KEY}add_space_prefix", bool, False)
        settings |= {"tokenizer_class": "RobertaTokenizer", "add_prefix_space": spaced}
        return {"model": model}
    settings["tokenizer_class"] = "TokenizersBackend"
    llama, modern = splitter in LLAMA_3_NAMES, splitter == "modern-bert"
    composes = keys.get(f"{_KEY}normalizer.nfc", bool, modern or "qwen" in splitter)
    ends = {
        role: keys.need(f"{_KEY}{role}_token_id", int)
        for role, usual in (("bos", llama), ("eos", False))
        if modern or keys.get(f"{_KEY}add_{role}_token", bool, usual)
    }
    for role, number in ends.items():
        if number in _NO_TOKEN:
            raise keys.refusal(f"{_KEY}{role}_token_id", f"the id of the {role} token that it adds")
    return stages(splitter) | {
        "model": model | {"ignore_merges": llama},
        "normalizer": {"type": "NFC"} if composes else None,
        "post_processor": _template(ends, tokens),
    }


def _template(ends: dict[str, int], tokens: list[str]) -> dict[str, Any]:
    """A post-processor that adds whichever of "bos" and "eos" have ids in `ends`."""

    def pieces(*names: str) -> list[dict[str, Any]]:
        return [
            {"SpecialToken" if name in ends else "Sequence": {"id": name, "type_id": 0}}
            for name in names
            if name in ("A", "B", *ends)
        ]

    return {
        "type": "TemplateProcessing",
        "single": pieces("bos", "A", "eos"),
        "pair": pieces("bos", "A", "eos", "B", "eos"),
        "special_tokens": {
            role: {"id": role, "ids": [n], "tokens": [tokens[n]]} for role, n in ends.items()
        },
    }


def _unigram(keys: Settings, tokens: list[str], settings: dict[str, Any]) -> dict[str, Any]:
    scores = keys.series(f"{_KEY}scores", float)
    if len(scores) != len(tokens):
        raise keys.refusal(f"{_KEY}scores", "one score for each token")
    spaced = keys.get(f"{_KEY}add_space_prefix", bool, True)
    settings |= {"tokenizer_class": "XLMRobertaTokenizer", "add_prefix_space": spaced}
    table = bytes(byte & 255 for byte in keys.series(f"{_KEY}precompiled_charsmap", int))
    return {
        "model": {"vocab": list(zip(tokens, scores, strict=True))},
        "normalizer": {"precompiled_charsmap": base64.b64encode(table)},
    }


def _numbered(tokens: list[str]) -> dict[str, int]:
    return {token: number for number, token in enumerate(tokens)}
