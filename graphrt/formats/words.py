"""Where words begin and end, by the text's own characters and so alike for every tokenizer.

Spaces end a word. A punctuation mark or a symbol is a word of its own. In scripts that do not put
spaces round names, a word may begin at any character. Combining marks stay with their letter.
"""

import sys
import unicodedata
from typing import NamedTuple

import numpy as np

from graphrt.graph.op import Array

# The kinds of character. Neighbours of the same kind are one word, from _LETTER on.
_UNSEEN, _INVISIBLE, _MARK, _SPACE, _ALONE, _SYMBOL, _LETTER, _FLAG = range(8)
_KINDS = np.full(sys.maxunicode + 1, _UNSEEN, np.uint8)  # Filled in as characters are met.
_JOINER = 0x200D  # It makes one emoji of several.

# By the start of characters' names. Korean has spaces, but none between a name and its particle.
_UNSPACED = (
    "BALINESE", "BOPOMOFO", "CJK", "HALFWIDTH", "HANGUL", "HENTAIGANA", "HIRAGANA", "IDEOGRAPHIC",
    "JAVANESE", "KATAKANA", "KHMER", "LAO", "MYANMAR", "NEW TAI LUE", "TAI ", "THAI", "TIBETAN",
    "YI ",
)  # fmt: skip
# These belong to the character before them, though Unicode does not class them as marks.
_ATTACHED = (
    "EMOJI MODIFIER", "HALFWIDTH KATAKANA SEMI-VOICED", "HALFWIDTH KATAKANA VOICED",
    "HANGUL JONGSEONG", "HANGUL JUNGSEONG", "LAO VOWEL SIGN AM", "TAG ", "THAI CHARACTER SARA AM",
)  # fmt: skip


# A token such as "2)" may hold these beside a word's letters.
_DELIMITERS = (
    "()[]{}\"',;:!?\xa1\xab\xbb\xbf\u060c\u061f\u0964\u2018\u2019\u201c\u201d\u201e\u2026\u3001\u3002"
    "\u3008\u3009\u300a\u300b\u300c\u300d\u300e\u300f\u3010\u3011\uff01\uff08\uff09\uff0c\uff1a"
    "\uff1b\uff1f"
)
_BRACKETS = tuple(zip("([{\uff08\u300a\u300c", ")]}\uff09\u300b\u300d", strict=True))


class Places(NamedTuple):
    """Each field has an entry for each token."""

    starts: Array  # Of its first visible character, or else of the next.
    ends: Array  # After its last visible character, and the marks on that.
    blank: Array  # Whether it has no visible character.
    at_edge: Array  # Whether a word begins at its start.
    after_symbol: Array


def place_tokens(text: str, starts: Array, ends: Array) -> Places:
    """From the offsets that a tokenizer gave, which may take in spaces or leave out marks."""
    # Every search below ends at these two characters, and index -1 is a space before the text.
    codes = np.frombuffer(f"{text}. ".encode("utf-32-le"), np.uint32)
    if (least := (kinds := _KINDS.take(codes)).min()) == _UNSEEN:
        for code in np.unique(codes[kinds == _UNSEEN]).tolist():
            _KINDS[code] = _kind(chr(code))
        kinds = _KINDS.take(codes)
    (visible,) = ((kinds > _SPACE) | (kinds == _MARK)).nonzero()
    firsts = visible[visible.searchsorted(starts)]
    lasts = visible[visible.searchsorted(ends) - 1] + 1
    own, before = kinds[firsts], kinds[firsts - 1]
    at_edge = (own != before) | (own < _LETTER)
    if least < _SPACE:  # Look past marks and invisible characters.
        (bases,), (unmarked,) = (kinds >= _SPACE).nonzero(), (kinds != _MARK).nonzero()
        lasts = unmarked[unmarked.searchsorted(lasts)]
        before = kinds[bases[bases.searchsorted(firsts) - 1]]
        joined = (own == before) & ((own >= _LETTER) | (codes[firsts - 1] == _JOINER))
        at_edge = (before == _SPACE) | ~(joined | (own == _MARK))
    return Places(firsts, lasts, firsts >= ends, at_edge, before == _SYMBOL)


def bounds(text: str, first: tuple[int, int], last: tuple[int, int]) -> tuple[int, int]:
    """The start and end of a run of words, given those of its first and last.

    Punctuation that only shares a token with them is left out, unless it pairs with a bracket.
    """
    if text[first[0]].isalnum() and text[last[1] - 1].isalnum():
        return first[0], last[1]
    start = first[1] - len(text[slice(*first)].lstrip(_DELIMITERS))
    end = last[0] + len(text[slice(*last)].rstrip(f".{_DELIMITERS}"))
    start, end = start if start < first[1] else first[0], end if end > last[0] else last[1]
    if start >= end:
        return first[0], last[1]
    for left, right in _BRACKETS:
        unclosed = text.count(left, start, end) - text.count(right, start, end)
        end += unclosed > 0 and text.startswith(right, end, last[1])
        start -= unclosed < 0 and text.endswith(left, first[0], start)
    return start, end


def _kind(character: str) -> int:
    category, name = unicodedata.category(character), unicodedata.name(character, "")
    if character.isspace() or name == "ZERO WIDTH SPACE":
        return _SPACE
    if category[0] == "M" or name.startswith(_ATTACHED):
        return _MARK
    if category in ("Cc", "Cf"):
        return _INVISIBLE
    if name.startswith("REGIONAL INDICATOR"):
        return _FLAG
    if category[0] in "SC":
        return _SYMBOL
    spaced = category == "Nd" or (category[0] in "LN" and not name.startswith(_UNSPACED))
    return _LETTER if spaced else _ALONE
