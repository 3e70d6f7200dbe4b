"""What a tagger's labels mean: IO, IOB1, IOB2, IOE, BIOES, BILOU, BMES, or no scheme at all."""

import functools
import re
from collections.abc import Iterator, Sequence

import numpy as np

from graphrt.graph.op import Array

# B begins, I and M go on, E and L end, and S and U are an entity of one word.
_ROLE = "(?P<role>[BIMELSUbimelsu])"
_PREFIXED, _SUFFIXED = (
    re.compile(f"{_ROLE}[-_](?P<kind>.+)"),
    re.compile(f"(?P<kind>.+)[-_]{_ROLE}"),
)
_BARE = re.compile(f"{_ROLE}(?P<kind>)")
_NAMELESS = "ENTITY"  # The kind of entity where the labels are only B, I and the like.


class Scheme:
    def __init__(self, labels: Sequence[str]) -> None:
        parsed = _parsed(labels)
        roles, self.kinds = [role for role, _ in parsed], [kind for _, kind in parsed]
        self.outside = np.array([kind in ("O", "o") for kind in self.kinds])
        self._begins, self._ends = [x in "BSU" for x in roles], [x in "ELSU" for x in roles]

    def entities(self, labels: Array) -> Iterator[tuple[int, int]]:
        """The first and last word of each entity, from the numbers of the words' labels.

        Labels in an order that the scheme forbids lose no word: any label may begin an entity.
        """
        (words,) = (~self.outside[labels]).nonzero()
        first = last = before = -1
        for word, label in zip(words.tolist(), labels[words].tolist(), strict=True):
            if first < 0:
                first = word
            elif word > last + 1 or not self._follows(before, label):
                yield first, last
                first = word
            last, before = word, label
        if first >= 0:
            yield first, last

    def _follows(self, before: int, label: int) -> bool:
        same = self.kinds[before] == self.kinds[label]
        return same and not self._ends[before] and not self._begins[label]


@functools.lru_cache(maxsize=16)
def scheme_of(labels: tuple[str, ...]) -> Scheme:
    return Scheme(labels)


def _parsed(labels: Sequence[str]) -> list[tuple[str, str]]:
    """Each label's role and kind. Only the whole set shows whether E-MAIL is the end of a MAIL."""
    inner = [label for label in labels if label not in ("O", "o")]
    for pattern in (_PREFIXED, _SUFFIXED, _BARE):
        found = {
            label: (match["role"].upper(), match["kind"] or _NAMELESS)
            for label in inner
            if (match := pattern.fullmatch(label))
        }
        roles, every = {role for role, _ in found.values()}, found.keys() == set(inner)
        if pattern is _PREFIXED:
            fits = every or not roles.isdisjoint("BI")
        else:  # SIZE_S and SIZE_M, or L and U for lower and upper case, are no scheme.
            fits = "B" in roles and not roles.isdisjoint("IE") and (every or pattern is _SUFFIXED)
        if fits:
            return [found.get(label, ("I", label)) for label in labels]
    return [("I", label) for label in labels]
