"""A short cut through BERT's tokenizer for text that is mostly ASCII.

Most of the library's time goes on Unicode normalising, which does nothing to ASCII but lower its
case. ASCII spaces and punctuation always end a word, so each word can be handled by itself: a
plain one goes straight to the library's WordPiece, and any other through its whole pipeline.
"""

import re
import string
from typing import Self

from graphrt.formats.tokenizer_files import Pipeline

_PUNCTUATION = re.escape(string.punctuation)
_WORDS = re.compile(rf"[^ \t\n\r{_PUNCTUATION}]+|[{_PUNCTUATION}]")
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")


class PlainWords:
    def __init__(self, pipeline: Pipeline, added: list[str]) -> None:
        backend = pipeline.backend
        self._backend, self._word_piece, self._lowers = backend, backend.model, pipeline.lowers
        self._first, self._last = backend.encode("").ids
        self._added = re.compile("|".join(map(re.escape, added)))

    @classmethod
    def of(cls, pipeline: Pipeline) -> Self | None:
        added = pipeline.backend.get_added_tokens_decoder().values()
        # A token that is matched after normalising could hide in any word.
        if pipeline.kind != "bert" or any(token.normalized for token in added):
            return None
        return cls(pipeline, [token.content for token in added])

    def encode(self, text: str) -> list[int] | None:
        """The ids, special tokens included; None for a text that the library should have whole."""
        data = text.encode()
        extra_bytes = len(data) - len(text)
        if extra_bytes > len(text) // 16 or self._added.search(text) or _CONTROL.search(text):
            return None
        text = data.lower().decode() if self._lowers else text
        if extra_bytes and self._added.search(text):  # Lowering may have spelt one.
            return None
        words = _WORDS.findall(text)
        ids, longest = [self._first], self._word_piece.max_input_chars_per_word
        for word, whole in zip(words, map(self._word_piece.token_to_id, words), strict=True):
            if extra_bytes and not word.isascii():
                ids += self._backend.encode(word, add_special_tokens=False).ids
            elif whole is None or len(word) > longest:
                ids += [token.id for token in self._word_piece.tokenize(word)]
            else:
                ids.append(whole)
        ids.append(self._last)
        return ids
