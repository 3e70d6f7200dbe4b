"""The short cut for ASCII against the tokenizers library's whole pipeline."""

import random
import string

import pytest
from fixtures import MODELS
from tokenizers import AddedToken

from graphrt.formats.checkpoint import Checkpoint
from graphrt.formats.hub import locate
from graphrt.formats.plain_words import PlainWords

COMMON = ["the", "The", "CAT", "playing", "unaffable", "42", "a" * 101, "##ing", "don't", "U.S."]
RARE = [*"éİΣςKß中文—“…\u0301\u0338\u00a0\u200b\ufffd\u2028😀\x00\x0b\x7f", "[SEP]", "[sep]"]


@pytest.mark.parametrize(
    "model",
    [
        MODELS / "bert",
        MODELS / "bert-classifier",
        pytest.param("google-bert/bert-base-uncased", marks=pytest.mark.hub),
    ],
)
def test_ids_equal_the_librarys(model):
    pipeline = Checkpoint.read(locate(model)).pipeline()
    plain, rng, taken = PlainWords.of(pipeline), random.Random(0), 0
    pieces = COMMON * 12 + [" "] * 150 + list(string.punctuation + "\t\n\r") + RARE
    for _ in range(3000):
        text = "".join(rng.choices(pieces, k=rng.randrange(30)))
        if (ids := plain.encode(text)) is not None:
            assert ids == pipeline.backend.encode(text).ids, text
            taken += not text.isascii()
    assert taken > 500


def test_lowering_does_not_spell_a_case_sensitive_added_token():
    pipeline = Checkpoint.read(MODELS / "bert").pipeline()
    pipeline.backend.add_tokens([AddedToken("covid", normalized=False)])
    text = "the news about COVID’s spread was everywhere last year"
    assert PlainWords.of(pipeline).encode(text) in (None, pipeline.backend.encode(text).ids)
