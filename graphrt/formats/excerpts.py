"""Excerpts of a long text that give the same tokens, at the end that is kept, as all of it."""

import re
from functools import cached_property

from graphrt.formats.tokenizer_files import Pipeline

# The most characters of one text that are tokenised.
READ_LIMIT = 2**17

# Tokens next to an excerpt's cut that the whole text may not have. WordPiece needs 100.
MARGIN = 128

# What BERT's tokenizer keeps inside a word, and what it takes for a space.
LETTER = r"[^\W_\u1885\u1886\u3400-\u9fff\uf900-\ufaff\U00010000-\U0010ffff]"
BLANK = r"[^\S\x0b\x0c\x1c-\x1f\x85]"

# A place where a word ends: before a space, or after the punctuation of scripts without spaces.
_BREAK = r"(?:(?<=\S)(?=\s)|(?<=[\u3001\u3002\uff01\uff0c\uff1f]))"


class Excerpts:
    def __init__(self, pipeline: Pipeline) -> None:
        self._kind = pipeline.kind
        self._from_end = pipeline.cuts_left
        self._added = list(pipeline.backend.get_added_tokens_decoder().values())

    def squeeze(self, text: str) -> str:
        """Shorten runs whose length does not matter, as far into the text as can be read."""
        if len(text) <= READ_LIMIT or self._runs is None:
            return text
        step = -1 if self._from_end else 1
        text, squeezed = text[::step], ""
        for start in range(0, len(text), READ_LIMIT):
            squeezed += self._runs.sub(r"\1\2", text[start : start + READ_LIMIT])
            if len(squeezed) > READ_LIMIT:
                break
        return squeezed[::step]

    def take(self, text: str, size: int) -> str:
        """At most `size` characters from the end that is kept."""
        if len(text) <= size:
            return text
        part = text[-size:] if self._from_end else text[:size]
        if self._can_cut_anywhere(text):
            return part
        words = re.search(rf"(?s){_BREAK}(.*)" if self._from_end else rf"(?s)\A(.*){_BREAK}", part)
        return words[1] if words else ""

    def _can_cut_anywhere(self, text: str) -> bool:
        if self._kind == "roberta" and not self._from_end:
            # Merges work from a word's start, but "<mask>" swallows any run of spaces before it.
            return not any(token.lstrip and token.content in text for token in self._added)
        return self._kind == "bert"

    @cached_property
    def _runs(self) -> re.Pattern[str] | None:
        """To WordPiece, many spaces are one, and any word past 100 letters is one unknown token."""
        # An added token such as "covid" could lie inside a run; one such as "[SEP]" cannot.
        bracketed = all(re.fullmatch(r"[\[<]\S{,99}[\]>]", token.content) for token in self._added)
        if self._kind != "bert" or not bracketed:
            return None
        return re.compile(f"({LETTER}{{101}}){LETTER}+|({BLANK}){BLANK}+")
