"""A WordPiece tokenizer as tables, found by putting every character through the real one."""

from __future__ import annotations

import functools
import itertools
import pickle
import sys
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import orjson

from graphrt.formats.tokenizer_files import Pipeline
from graphrt.graph.op import Array

PAGE = 128  # Code points. Pages that are alike are stored once.
KIND_SHIFT = 24  # A symbol is its kind above its code point or id.
STOP = -1  # Ends a character's symbols; also no node, no id, or no more letters.
ITSELF = sys.maxunicode + 1  # Stands for the character that was looked up.
# Normalisers that treat each character by itself.
_LOCAL = {"BertNormalizer", "Lowercase", "NFD", "StripAccents"}
_SURROGATES = range(0xD800, 0xE000)
# In the planes that are empty or private, the first character stands for the rest.
_ALIKE = [range(plane << 16 | 1, plane << 16 | 0xFFFE) for plane in (*range(4, 14), 15, 16)]
_PLAIN = "0"  # Normalising neither changes it, makes it, nor moves anything past it.


class Kind(IntEnum):
    LETTER, BLANK, PUNCTUATION, ADDED, END = range(5)


class Root(IntEnum):
    """The trie's first nodes: of pieces, and of added tokens before and after normalising."""

    FIRST_PIECE, LATER_PIECE, RAW, NORMALISED = range(4)


@dataclass(frozen=True, eq=False)
class Tables:
    """Character c becomes the symbols from `starts[pages[c // PAGE], c % PAGE]` up to a STOP.

    The trie's node n has the children from `children[n]` to `children[n + 1]`, sorted by letter.
    """

    pages: Array
    starts: Array
    symbols: Array
    children: Array
    letters: Array
    ids: Array
    unknown: int
    longest_word: int


def obstacle(pipeline: Pipeline) -> str | None:
    """Why tables cannot give this tokenizer's ids, if they cannot."""
    backend = pipeline.backend
    kinds = [type(part).__name__ for part in (backend.model, backend.pre_tokenizer)]
    if kinds != ["WordPiece", "BertPreTokenizer"]:
        return "its tokenizer is not BERT's WordPiece"
    if strange := _steps(orjson.loads(backend.to_str())["normalizer"]) - _LOCAL:
        return f"its tokenizer normalises with {min(strange)}"
    added = backend.get_added_tokens_decoder().values()
    normalise = functools.partial(_normalised, backend.normalizer)
    spelt = [normalise(x.content) if x.normalized else x.content for x in added]
    if (
        any(x.single_word for x in added)
        or not all(map(str.strip, spelt))
        or (any(x.lstrip or x.rstrip for x in added) and any(x != x.strip() for x in spelt))
        or (backend.encode_special_tokens and not all(x.special for x in added))
    ):
        return "its added tokens are matched by rules of their own"
    # Normalising sorts the marks on a letter. That shows only if the vocabulary has both.
    alphabet = set("".join(backend.get_vocab()))
    marks = [x for x in alphabet if unicodedata.combining(x) and normalise(x) == x]
    if any(normalise(a + b) != a + b for a, b in itertools.permutations(marks, 2)):
        return "its vocabulary has marks that normalising reorders"
    return None


def derive(pipeline: Pipeline) -> Tables:
    backend, model = pipeline.backend, pipeline.backend.model
    return Tables(
        *_characters(pickle.dumps((backend.normalizer, backend.pre_tokenizer))),
        *_trie(_entries(pipeline)),
        unknown=model.token_to_id(model.unk_token),
        longest_word=model.max_input_chars_per_word,
    )


def _steps(normaliser: Mapping[str, Any] | None) -> set[str]:
    if normaliser and normaliser["type"] == "Sequence":
        return set().union(*map(_steps, normaliser["normalizers"]))
    return {normaliser["type"]} if normaliser else set()


def _normalised(normaliser: Any, text: str) -> str:
    return str(normaliser.normalize_str(text)) if normaliser else text


@functools.cache  # It takes seconds, and most models split text alike.
def _characters(stages: bytes) -> tuple[Array, Array, Array]:
    normaliser, splitter = pickle.loads(stages)
    skipped = np.concatenate([np.arange(x.start, x.stop) for x in (_SURROGATES, *_ALIKE)])
    tried = [*map(chr, np.delete(np.arange(ITSELF), np.append(skipped, ord(_PLAIN))).tolist())]
    results = _normalised(normaliser, _PLAIN.join(tried)).split(_PLAIN)
    alphabet = set("".join(results))
    split = splitter.pre_tokenize_str(_PLAIN.join(["", *alphabet, ""]))
    words = [word for word, _ in split]
    kinds = dict.fromkeys(alphabet.difference(*words), Kind.BLANK)
    kinds |= {word: Kind.PUNCTUATION for word in words if _PLAIN not in word}

    symbols, known = [STOP, ITSELF, STOP], {(): 0, (ITSELF,): 1}
    starts = np.ones(ITSELF, np.int32)
    for character, result in zip(tried, results, strict=True):
        if result != character or result in kinds:
            spelling = tuple(
                kinds[x] << KIND_SHIFT | ord(x)
                if x in kinds
                else ITSELF
                if x == character
                else ord(x)
                for x in result
            )
            if spelling not in known:
                known[spelling] = len(symbols)
                symbols += [*spelling, STOP]
            starts[ord(character)] = known[spelling]
    for run in _ALIKE:
        starts[run.start : run.stop] = starts[run.start - 1]
    distinct, pages = np.unique(starts.reshape(-1, PAGE), axis=0, return_inverse=True)
    return pages.ravel(), distinct, np.array(symbols)


def _entries(pipeline: Pipeline) -> dict[str, int]:
    """The id of each string that can be matched, behind a character for its root."""
    backend, joiner = pipeline.backend, pipeline.backend.model.continuing_subword_prefix
    entries = {}
    for piece, token in backend.get_vocab(with_added_tokens=False).items():
        entries[chr(Root.FIRST_PIECE) + piece] = token
        if piece.startswith(joiner):
            entries[chr(Root.LATER_PIECE) + piece.removeprefix(joiner)] = token
    for token, added in backend.get_added_tokens_decoder().items():
        if added.special and backend.encode_special_tokens:
            continue
        if added.normalized:  # Several may be spelt alike, and the real one knows which wins.
            found = backend.encode(added.content, add_special_tokens=False).ids
            spelt = chr(Root.NORMALISED) + _normalised(backend.normalizer, added.content)
            entries[spelt] = found[0] if len(found) == 1 else token
        else:
            entries[chr(Root.RAW) + added.content] = token
    return entries


def _trie(entries: Mapping[str, int]) -> tuple[Array, Array, Array]:
    paths = {entry[:end] for entry in entries for end in range(1, len(entry) + 1)}
    nodes = sorted(sorted(paths.union(map(chr, Root))), key=len)  # So siblings are neighbours.
    numbers = {path: number for number, path in enumerate(nodes)}
    parents = [numbers.get(path[:-1], STOP) for path in nodes]
    return (
        np.searchsorted(parents, range(len(nodes) + 1)),
        np.array([ord(path[-1]) for path in nodes]),
        np.array([entries.get(path, STOP) for path in nodes]),
    )
