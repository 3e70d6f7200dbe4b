"""What users pass as texts, checked before any work is done."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from graphrt.errors import InputError, sketch
from graphrt.formats.excerpts import READ_LIMIT

Item = str | tuple[str, str]
Texts = str | Iterable[Item]
_BYTES_PER_TOKEN = 4.5  # Of English prose. It only sizes chunks, before they are tokenised.


def listed(items: Any, wanted: str = "a text or an iterable of texts") -> list[Any]:
    """An iterable's items. A table or a dict would give its names in place of what it holds."""
    if isinstance(items, bytes | bytearray) or not np.iterable(items):
        raise InputError(f"give {wanted}, not {sketch(items)}")
    kind = type(items).__name__
    if hasattr(type(items), "columns"):
        raise InputError(f'give {wanted}, not a {kind}; pass one column, as in table["text"]')
    if isinstance(items, Mapping):
        raise InputError(f"give {wanted}, not a {kind}; pass its values(), or one of them")
    return list(items)


def check_items(texts: Any, pairs: bool = True) -> list[Item]:
    items = [texts] if isinstance(texts, str) else listed(texts)
    for index, item in enumerate(items):
        for text in item if pairs and isinstance(item, tuple) and len(item) == 2 else (item,):
            if not (isinstance(text, str) and text.isascii()):
                check_text(text, f"item {index}", "a text" + " or a 2-tuple of texts" * pairs)
    return items


def check_text(text: Any, what: str, wanted: str = "a text") -> None:
    if not isinstance(text, str):
        raise InputError(f"{what} must be {wanted}, not {sketch(text)}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{what} has a lone surrogate at character {error.start}; decode it correctly first"
        ) from None


def check_pairs(firsts: Any, seconds: Any) -> list[Item]:
    """Side by side. A single text on either side goes with every text on the other."""
    if isinstance(firsts, set | frozenset) or isinstance(seconds, set | frozenset):
        raise InputError("a set has no order to pair or to number its texts by; give a list")
    a, b = (check_items(texts, pairs=False) for texts in (firsts, seconds))
    if isinstance(firsts, str):
        a *= len(b)
    elif isinstance(seconds, str):
        b *= len(a)
    if len(a) != len(b):
        raise InputError(f"{len(a)} texts cannot be paired with {len(b)}; give as many of each")
    return [(str(x), str(y)) for x, y in zip(a, b, strict=True)]


def check_count(count: Any, what: str) -> int:
    if isinstance(count, bool) or not isinstance(count, int | np.integer) or count < 1:
        raise InputError(f"{what} must be a whole number above 0, not {count!r}")
    return int(count)


def check_flag(flag: Any, what: str) -> bool:
    """Any text is true to Python, even "false"."""
    if not isinstance(flag, int | np.integer | np.bool) or flag not in (0, 1):
        raise InputError(f"{what} must be True or False, not {flag!r:.80}")
    return bool(flag)


def prefixed(prefix: str, item: Item) -> Item:
    return prefix + item if isinstance(item, str) else (prefix + item[0], item[1])


def likely_tokens(item: Item) -> float:
    texts = (item,) if isinstance(item, str) else item
    return 2 + sum(len(text[:READ_LIMIT].encode()) for text in texts) / _BYTES_PER_TOKEN
