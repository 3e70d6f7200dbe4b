"""Hide a number in a long text, and ask for it back (Mohtashami and Jaggi, 2023)."""

from __future__ import annotations

import random
from typing import NamedTuple

from graphrt.errors import InputError

_OPENING = (
    "A pass key is hidden in the text below. Find it and remember it, as you will be asked.\n"
)
_FILLER = (
    "The grass is green. The sky is blue. The sun is yellow. Here we go. There and back again.\n"
)
_QUESTION = "What is the pass key? The pass key is"


class Puzzle(NamedTuple):
    key: int
    position: int  # How many lines of filler come before it.
    prompt: str


def puzzle(lines: int, position: int | None, seed: int | None) -> Puzzle:
    chance = random.Random(seed)
    key, drawn = chance.randrange(10_000, 100_000), chance.randint(0, lines)
    if (position := drawn if position is None else position) > lines:
        raise InputError(f"the position must be from 0 to the number of lines, {lines}")
    secret = f"The pass key is {key}. Remember it. {key} is the pass key.\n"
    text = _FILLER * position + secret + _FILLER * (lines - position)
    return Puzzle(key, position, _OPENING + text + _QUESTION)
