"""Text for pre-training: a vocabulary for it, its pairs of passages, and their masks."""

from __future__ import annotations

import itertools
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer, models, trainers

from graphrt.errors import InputError, TruncationWarning, warn
from graphrt.formats.tokenizer_files import Pipeline
from graphrt.train.network import Example

SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f])")
_MASKED, _HIDDEN, _RANDOM = 0.15, 0.8, 0.1
_LINES_AT_ONCE, _FEW_LABELS, _MOST_UNKNOWN = 1024, 20, 0.01
# The alphabet has this many characters, or more if it takes more to spell this share of the text.
_ALPHABET, _COVERAGE = 1000, 0.9995
Lines = Callable[[], Iterable[str]]  # They are read more than once.


def learn_vocabulary(lines: Lines, size: int, splitter: Tokenizer) -> list[str]:
    """`splitter` has the normaliser and the pre-tokenizer."""
    seen = Counter[str]()
    for line in lines():
        seen.update(splitter.normalizer.normalize_str(line))
    common = sorted((x for x in seen if not x.isspace()), key=lambda x: (-seen[x], x))
    covered = np.cumsum([0, *(seen[x] for x in common)])
    needed = max(int(np.searchsorted(covered, _COVERAGE * covered[-1])), _ALPHABET)
    alphabet = sorted(common[: min(needed, (size - len(SPECIALS)) // 2)])
    learner = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    learner.normalizer, learner.pre_tokenizer = splitter.normalizer, splitter.pre_tokenizer
    # Ties go by ids, and left to itself the trainer numbers these in a different order each time.
    first = [*SPECIALS, *alphabet, *(f"##{letter}" for letter in alphabet)]
    trainer = trainers.WordPieceTrainer(
        vocab_size=size, special_tokens=first, initial_alphabet=alphabet,
        limit_alphabet=len(alphabet), min_frequency=2, show_progress=False,
    )  # fmt: skip
    learner.train_from_iterator(lines(), trainer)
    numbers: dict[str, int] = learner.get_vocab()
    return sorted(numbers, key=numbers.__getitem__)


class Pair(NamedTuple):
    """Two passages, of which the second follows the first, as places among the corpus's tokens."""

    start: int
    middle: int
    stop: int


class Corpus:
    def __init__(self, lines: Lines, paired: bool, pipeline: Pipeline, length: int) -> None:
        self._roles, self._room, self._backend = pipeline.roles, length - 3, pipeline.backend
        self.tokens, self.pairs = array("i"), list[Pair]()
        self._ordinary = sorted(set(range(self._backend.get_vocab_size())) - pipeline.special_ids)
        self._special = set(pipeline.special_ids) - {self._roles["unk"]}
        if paired:
            self._read_pairs(lines())
        else:
            self._read_documents(lines())
        if cut := sum(pair.stop - pair.start > self._room for pair in self.pairs):
            warn(TruncationWarning(cut, len(self.pairs), length))
        if (unknown := self.tokens.count(self._roles["unk"])) > _MOST_UNKNOWN * len(self.tokens):
            share = f"{unknown / len(self.tokens):.0%} of the text's tokens"
            warn(UserWarning(f"{share} are [UNK]; give a larger vocabulary, or one that suits it"))

    def example(self, pairs: Sequence[Pair], number: int, random: np.random.Generator) -> Example:
        """Half the time the second passage is another pair's, and then the target is 1."""
        swapped = int(random.random() < 0.5)
        ahead = swapped * int(random.integers(1, len(pairs)))
        own, other = pairs[number], pairs[(number + ahead) % len(pairs)]
        sizes = [own.middle - own.start, other.stop - other.middle]
        sizes[1] = min(sizes[1], self._room - min(sizes[0], self._room // 2))
        sizes[0] = min(sizes[0], self._room - sizes[1])
        first = self.tokens[own.middle - sizes[0] : own.middle]
        second = self.tokens[other.middle : other.middle + sizes[1]]
        cls, sep = self._roles["cls"], self._roles["sep"]
        ids = np.array([cls, *first, sep, *second, sep])

        places = random.choice(sum(sizes), max(1, round(_MASKED * sum(sizes))), replace=False)
        places = np.sort(places + 1 + (places >= len(first)))
        targets, draws = ids[places], random.random(len(places))
        others = [self._ordinary[n] for n in random.integers(len(self._ordinary), size=len(places))]
        ids[places] = np.select(
            [draws < _HIDDEN, draws < _HIDDEN + _RANDOM], [self._roles["mask"], others], targets
        )
        return {
            "ids": ids.tolist(),
            "segments": [0] * (len(first) + 2) + [1] * (len(second) + 1),
            "masks": places.tolist(),
            "fill_mask": targets.tolist(),
            "classify": [swapped],
        }

    def _read_pairs(self, lines: Iterable[str]) -> None:
        sides = (line.split("\t") for line in lines if line.strip())
        empty = 0
        for first, second in self._tokenised(sides):
            if first and second:
                self._add([first, second])
            else:
                empty += 1
        if empty:
            warn(UserWarning(f"left out {empty:,} of the pairs, in which one text has no tokens"))

    def _read_documents(self, lines: Iterable[str]) -> None:
        """Blank lines end documents. Within one, sentences are packed until a pair is full."""
        waiting: list[list[int]] = []
        half = self._room // 2
        split = (_SENTENCE_END.split(line.strip()) if line.strip() else [] for line in lines)
        for sentences in self._tokenised(itertools.chain(split, [[]])):
            for piece in (ids[n : n + half] for ids in sentences for n in range(0, len(ids), half)):
                if sum(map(len, waiting)) + len(piece) > self._room:
                    self._add(waiting)
                    waiting = []
                waiting.append(piece)
            if not sentences and waiting:
                self._add(waiting)
                waiting = []

    def _add(self, sentences: list[list[int]]) -> None:
        """As a pair, parted at the sentence's end nearest the middle, or else at the middle."""
        ends = list(itertools.accumulate(map(len, sentences)))
        if middle := min(ends[:-1], key=lambda end: abs(2 * end - ends[-1]), default=ends[-1] // 2):
            start = len(self.tokens)
            self.tokens.extend(itertools.chain(*sentences))
            self.pairs.append(Pair(start, start + middle, len(self.tokens)))

    def _tokenised(self, groups: Iterator[list[str]]) -> Iterator[list[list[int]]]:
        while some := list(itertools.islice(groups, _LINES_AT_ONCE)):
            texts = list(itertools.chain(*some))
            done = iter(self._backend.encode_batch_fast(texts, add_special_tokens=False))
            for group in some:
                yield [[n for n in next(done).ids if n not in self._special] for _ in group]


def is_paired(lines: Lines, name: str, asked: bool | None) -> bool:
    """Whether each line is two sentences with a tab between. Tabs on most lines must be on all."""
    count, odd, endings = 0, list[int](), set[str]()
    for number, line in enumerate(lines(), 1):
        if line.strip():
            count += 1
            if len(endings) <= _FEW_LABELS:
                endings.add(line.rpartition("\t")[2])
            if line.count("\t") != 1 or not all(map(str.strip, line.split("\t"))):
                odd.append(number)
    if not count:
        raise InputError(f"{name} has no text")
    paired = len(odd) < count / 2 if asked is None else asked
    if paired and odd:
        raise InputError(
            f"line {odd[0]} of {name} is not two texts with one tab between; "
            "if the corpus is plain text, give --no-pairs"
        )
    if paired and asked is None and len(endings) <= min(_FEW_LABELS, count / 4):
        raise InputError(f"the second column of {name} looks like labels; if not, give --pairs")
    return paired
