"""All the tokens of a text of any length, with their places in it, and windows over them."""

import itertools
import re
from array import array
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from graphrt.errors import InputError
from graphrt.formats.tokenizer_faults import blames_tokenizer
from graphrt.formats.tokenizer_files import Pipeline
from graphrt.formats.words import place_tokens
from graphrt.graph.op import Array

_PIECE = 2**15  # Characters tokenised at once; the library takes a hundred bytes for each.
_ROOM = 2**24  # Bytes: several times what a piece takes.
_NO_IDS = np.empty(0, np.int32)
_LEAD = 64  # Characters read again before a piece, so that it is not taken for a text's start.
# Where a piece may end, best first: before a space, after a line or sentence, anywhere.
_ENDINGS = [re.compile(rf"(?s).*{end}") for end in (r"\S(?= )", "[\n\u3002]", "")]


class Spans(NamedTuple):
    """Each field has an entry for each token. A token that is only space has no width."""

    ids: Array
    starts: Array
    ends: Array
    opens: Array  # Whether it begins a word. A lone mark of a word's start does, not what follows.

    def words(self) -> tuple[Array, Array, Array]:
        """Each word's first token, and its start and end in the text."""
        (firsts,) = self.opens.nonzero()
        starts, ends = self.starts[firsts], np.maximum.reduceat(self.ends, firsts)
        # A token of bytes may hold the end of one character and the start of the next.
        np.minimum(ends[:-1], starts[1:], out=ends[:-1])
        return firsts, starts, ends


class Template(NamedTuple):
    """The runs of special (id, segment) round a text or a pair, and the texts' own segments."""

    runs: list[list[tuple[int, int]]]
    segments: list[int]

    @property
    def size(self) -> int:
        return sum(map(len, self.runs))

    @blames_tokenizer
    def fill(self, *texts: Array) -> dict[str, Sequence[int]]:
        """From ids in int32. Lists would take several times the memory for a text's windows."""
        ids, segments = array("i"), array("i")
        for run, text, segment in zip(
            self.runs, [*texts, _NO_IDS], [*self.segments, 0], strict=True
        ):
            for token, own in run:
                ids.append(token)
                segments.append(own)
            ids.frombytes(text.tobytes())
            segments.extend(array("i", [segment]) * len(text))
        return {"ids": ids, "segments": segments}


class SpanFinder:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._backend = pipeline, pipeline.backend
        self._inner = getattr(self._backend.model, "continuing_subword_prefix", None)

    @blames_tokenizer
    def ids(self, text: str) -> Array:
        if len(text) > _PIECE:
            return np.concatenate([self._read(text, *piece)[0] for piece in _pieces(text)])
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=False)
        return np.array(encoding.ids, np.int32)

    @blames_tokenizer
    def find(self, text: str) -> Spans:
        parts = [self._of_piece(text, start, stop) for start, stop in _pieces(text)]
        spans = (
            parts[0] if len(parts) == 1 else Spans(*map(np.concatenate, zip(*parts, strict=True)))
        )
        # Space between words lies at the end of the word before.
        np.maximum.accumulate(spans.ends, out=spans.ends)
        np.copyto(spans.starts, spans.ends, where=spans.starts < 0)
        return spans

    @cached_property
    def single(self) -> Template:
        return self._template(texts=1)

    @cached_property
    def pair(self) -> Template:
        return self._template(texts=2)

    @blames_tokenizer
    def _template(self, texts: int) -> Template:
        backend = self._backend
        # Any text that has tokens will do. A vocabulary of DNA, say, may have none for "a".
        spelt = itertools.chain("a", map(backend.id_to_token, range(backend.get_vocab_size())))
        sample = next(x for x in spelt if x and backend.encode(x, add_special_tokens=False).ids)
        encoding, segments = (
            backend.encode(sample, sample if texts == 2 else None),
            dict[int, int](),
        )
        runs = [list[tuple[int, int]]() for _ in range(texts + 1)]
        facts = zip(encoding.ids, encoding.type_ids, encoding.sequence_ids, strict=True)
        for token, segment, owner in facts:
            if owner is None:
                runs[len(segments)].append((token, segment * self._pipeline.has_segments))
            else:
                segments[owner] = segment * self._pipeline.has_segments
        if len(segments) != texts:
            raise ValueError("its post-processor leaves a text out")
        return Template(runs, list(segments.values()))

    @cached_property
    def _untrimmed(self) -> Tokenizer:
        """With no post-processor, whose trim_offsets can take a letter for an added space."""
        whole, bare = self._backend, Tokenizer(self._backend.model)  # The model is shared.
        bare.normalizer, bare.pre_tokenizer = whole.normalizer, whole.pre_tokenizer
        bare.add_tokens([token for _, token in sorted(whole.get_added_tokens_decoder().items())])
        bare.encode_special_tokens = whole.encode_special_tokens
        return bare

    @cached_property
    def _word_start(self) -> int:
        """The id of the token that is only the mark of a word's start, or -1."""
        text, backend = "a a", self._backend
        if backend.normalizer:
            text = backend.normalizer.normalize_str(text)
        if backend.pre_tokenizer:
            text = "".join(word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text))
        number = backend.token_to_id(text[-2:-1]) if text[-2:-1] != "a" else None
        return -1 if number is None else number

    def _read(self, text: str, start: int, stop: int) -> tuple[Array, Array, Array]:
        """A piece's ids, and their starts and ends, counted from its own start."""
        for lead in (min(start, _LEAD), 0):
            (encoding,) = self._untrimmed.encode_batch(
                [text[start - lead : stop]], add_special_tokens=False
            )
            ids = np.array(encoding.ids, np.int32)
            offsets = np.fromiter(itertools.chain(*encoding.offsets), np.int64, 2 * len(ids))
            starts, ends = offsets[::2], offsets[1::2]
            if not lead:
                break
            before = np.count_nonzero(starts < lead)
            if not (ends[:before] > lead).any():  # Else a token lies across the cut.
                return ids[before:], starts[before:] - lead, ends[before:] - lead
        return ids, starts, ends

    def _of_piece(self, text: str, start: int, stop: int) -> Spans:
        """Tokens that are only space start at -1 and end at 0, for `find` to place."""
        ids, raw_starts, raw_ends = self._read(text, start, stop)
        if lead := min(start, _LEAD):
            raw_starts, raw_ends = raw_starts + lead, raw_ends + lead
        placed = place_tokens(text[start - lead : stop], raw_starts, raw_ends)
        starts, ends, blank, opens, after_symbol = placed
        # WordPiece spells what follows a symbol as the rest of its word, and models learn it so.
        if self._inner:
            for place in after_symbol.nonzero()[0].tolist():
                token = str(self._backend.id_to_token(ids[place]))
                opens[place] &= not token.startswith(self._inner)
        marks = ids == self._word_start  # One that was added has the offsets of the next letter.
        blank |= marks
        (solid,) = (~blank).nonzero()
        if not start and len(solid):
            opens[solid[0]] = True  # Even if the tokenizer dropped the first letters.
        # Of the tokens that start in one character, only the first can begin a word.
        own = starts[solid]
        opens[solid[1:][own[1:] <= own[:-1]]] = False
        if len(solid) < len(ids):
            opens &= ~blank
            (leading,) = (marks[:-1] & (opens & (starts == raw_starts))[1:]).nonzero()
            opens[leading], opens[leading + 1], blank[leading] = True, False, False
            starts[leading] = ends[leading] = starts[leading + 1]
        if start:
            starts, ends = starts + (start - lead), ends + (start - lead)
        starts[blank], ends[blank] = -1, 0
        return Spans(ids, starts, ends, opens)


def _pieces(text: str) -> Iterator[tuple[int, int]]:
    start = 0
    while len(text) - start > _PIECE:
        matches = (ending.match(text, start, start + _PIECE) for ending in _ENDINGS)
        stop = next(filter(None, matches)).end()
        np.empty(_ROOM, np.uint8)  # With no memory this raises, where the library would abort.
        yield start, stop
        start = stop
    yield start, len(text)


def windows(count: int, size: int, overlap: int) -> list[slice]:
    """Runs of at most `size` that cover `count` tokens, each sharing `overlap` with the last."""
    firsts = range(0, max(count - overlap, 1), size - overlap)
    return [slice(first, min(first + size, count)) for first in firsts]


def check_windows(cuts: list[slice], size: int, most_tokens: int | None) -> None:
    """Before they are filled, as overlapping windows can take many times the text's memory."""
    if most_tokens is not None and (len(cuts) - 1) * size > most_tokens:
        raise InputError(
            f"its windows have over {most_tokens:,} tokens, the most that this route takes; "
            "split the work"
        )
