"""Text to token ids, cut to length as transformers cuts it, with bounded work."""

from typing import NamedTuple

from tokenizers import Encoding

from graphrt.errors import InputError
from graphrt.formats.excerpts import MARGIN, READ_LIMIT, Excerpts
from graphrt.formats.plain_words import PlainWords
from graphrt.formats.spans import SpanFinder
from graphrt.formats.tokenizer_faults import blames_tokenizer
from graphrt.formats.tokenizer_files import Pipeline

_CHARACTERS_PER_TOKEN = 8  # More than prose needs, so the first excerpt is nearly always enough.


class Encoded(NamedTuple):
    ids: list[int]
    segments: list[int]
    cut: bool


class Tokenizer:
    """Never changes once built, so threads may share it."""

    @blames_tokenizer
    def __init__(self, pipeline: Pipeline, max_length: int) -> None:
        self._pipeline, self._backend = pipeline, pipeline.backend
        self._excerpts = Excerpts(self._pipeline)
        self._plain = PlainWords.of(self._pipeline)
        self._first_size = min(_CHARACTERS_PER_TOKEN * (max_length + MARGIN), READ_LIMIT)
        self.max_length, self._mask = max_length, self._pipeline.roles.get("mask")
        self.mask_token: str | None = (
            None if self._mask is None else self._backend.id_to_token(self._mask)
        )
        self.spans = SpanFinder(self._pipeline)
        self.vocabulary_size: int = self._backend.get_vocab_size()
        self._room(texts=1)
        self._run("")  # Sets up the library's globals now, before a fork can interrupt that.

    @blames_tokenizer
    def encode(self, item: str | tuple[str, str]) -> Encoded:
        if not isinstance(item, str):
            return self._encode_kept(item)
        if len(item) > self._first_size:
            return self._encode_kept((item,))
        if self._plain and (ids := self._plain.encode(item)):
            if (excess := len(ids) - self.max_length) > 0:
                start = 1 if self._pipeline.cuts_left else self.max_length - 1
                del ids[start : start + excess]
            return Encoded(ids, [0] * len(ids), cut=excess > 0)
        encoding = self._run(item)
        if len(encoding) > self.max_length:
            return self._cut(encoding, [self._room(texts=1)])
        return Encoded(encoding.ids, self._segments(encoding), cut=False)

    def whole(self, text: str, special: bool = True) -> list[int]:
        """All the ids of a text of any length."""
        ids = self.spans.ids(text)
        return list(self.spans.single.fill(ids)["ids"] if special else ids.tolist())

    def prompt_length(self, prompt: str) -> int:
        """The leading tokens that sentence-transformers' include_prompt=false does not pool."""
        ids = self.encode(prompt).ids if prompt else []
        return len(ids) - (ids[-1] in self._pipeline.special_ids) if ids else 0

    def mask_places(self, encoded: Encoded) -> list[int]:
        return [place for place, token in enumerate(encoded.ids) if token == self._mask]

    @blames_tokenizer
    def decode(self, token: int) -> str:
        return str(self._backend.decode([token], skip_special_tokens=False))

    def _run(self, item: str | tuple[str, ...]) -> Encoding:
        # Unlike encode(), this releases the GIL. A batch of one stays on the calling thread.
        encoding: Encoding = self._backend.encode_batch_fast([item])[0]
        return encoding

    def _segments(self, encoding: Encoding) -> list[int]:
        return encoding.type_ids if self._pipeline.has_segments else [0] * len(encoding)

    def _room(self, texts: int) -> int:
        """How many tokens are left for the texts themselves."""
        special: int = self._backend.num_special_tokens_to_add(texts == 2)
        if self.max_length < special + texts:
            raise InputError(
                f"max_length {self.max_length} leaves no room for "
                f"{'a pair' if texts == 2 else 'a text'}; use at least {special + texts}"
            )
        return self.max_length - special

    def _encode_kept(self, texts: tuple[str, ...]) -> Encoded:
        """Tokenise growing excerpts until the tokens to keep are certain."""
        room = self._room(len(texts))
        twins = len(texts) == 2 and texts[0] == texts[1]
        texts = tuple(map(self._excerpts.squeeze, texts))
        size = self._first_size
        while True:
            parts = tuple(self._excerpts.take(text, size) for text in texts)
            encoding = self._run(parts if len(parts) == 2 else parts[0])
            owners = encoding.sequence_ids
            counts = [
                _Count(owners.count(i), exact=len(text) <= size) for i, text in enumerate(texts)
            ]
            if (shares := _shares(counts, room, twins)) is not None:
                return self._cut(encoding, shares)
            if size == READ_LIMIT:
                raise InputError(
                    f"cannot tell which tokens to keep from {READ_LIMIT:,} characters of a text, "
                    "the most that graphrt reads; shorten or split it"
                )
            size = 4 * size if 8 * size <= READ_LIMIT else READ_LIMIT

    def _cut(self, encoding: Encoding, shares: list[int]) -> Encoded:
        """The library's own truncation builds every pairing of the pieces that it cuts off."""
        ids, segments, owners = encoding.ids, self._segments(encoding), encoding.sequence_ids
        for text, share in reversed(list(enumerate(shares))):
            if (excess := owners.count(text) - share) > 0:
                start = owners.index(text) + (0 if self._pipeline.cuts_left else share)
                del ids[start : start + excess], segments[start : start + excess]
        return Encoded(ids, segments, cut=len(ids) < len(owners))


class _Count(NamedTuple):
    """The tokens in a whole text, or in an excerpt of it."""

    seen: int
    exact: bool

    @property
    def least(self) -> int:
        return self.seen if self.exact else self.seen - MARGIN


def _shares(counts: list[_Count], room: int, twins: bool) -> list[int] | None:
    """The most tokens that each text may keep, or None if more must be read to know."""
    if not all(count.exact or count.least > room for count in counts):
        return None
    if len(counts) == 1:
        return [room]
    # The shorter text keeps up to half; the longer one, or the second of equals, has the rest.
    first_is_longer = counts[0].least > counts[1].least
    shorter, longer = reversed(counts) if first_is_longer else counts
    order_is_known = twins or (shorter.exact and (longer.exact or longer.least > shorter.seen))
    if room % 2 and not order_is_known:
        return None
    share = min(shorter.least, room // 2)
    return [room - share, share] if first_is_longer else [share, room - share]
