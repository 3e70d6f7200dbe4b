"""Token ids against those that AutoTokenizer gave for the same files."""

import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from fixtures import HUB_MODELS, MODELS, REFERENCES, TINY_MODELS, reference
from fixtures.changes import copy_with_changes
from tokenizers import normalizers, pre_tokenizers

from graphrt.errors import InputError, ModelError
from graphrt.formats.checkpoint import Checkpoint
from graphrt.formats.excerpts import BLANK, LETTER
from graphrt.formats.hub import locate
from graphrt.formats.settings import Settings
from graphrt.formats.tokenizer import Tokenizer
from graphrt.formats.tokenizer_files import declared_length, read_pipeline

RECORDED = json.loads((REFERENCES / "tokenizers.json").read_text(encoding="utf-8"))
VARIANTS = RECORDED["variants"]
ITEMS = [item if isinstance(item, str) else tuple(item) for item in RECORDED["items"]]
CONFIG = "tokenizer_config.json"
HUGE = 10_000_000


def load(model, max_length=24):
    return Tokenizer(Checkpoint.read(locate(model)).pipeline(), max_length)


def variant_folder(name, tmp_path):
    variant = VARIANTS[name]
    return copy_with_changes(MODELS / variant["model"], tmp_path / "model", variant["changes"])


@pytest.mark.parametrize(
    "name", TINY_MODELS + [pytest.param(name, marks=pytest.mark.hub) for name in HUB_MODELS]
)
def test_models_get_the_reference_tokens(name):
    expected = reference(name)
    tokenizer = load(expected.model, expected.max_length)
    encoded = [tokenizer.encode(item) for item in expected.items]
    assert [e.ids for e in encoded] == expected.ids
    assert [e.segments for e in encoded] == expected.segments
    if hasattr(expected, "prompt"):
        assert tokenizer.prompt_length(expected.prompt) == expected.prompt_length
        assert tokenizer.prompt_length("") == 0


@pytest.mark.parametrize("name", VARIANTS)
def test_the_folders_own_settings_are_followed(name, tmp_path):
    folder = variant_folder(name, tmp_path)
    for max_length, expected in VARIANTS[name]["tokens"].items():
        tokenizer = load(folder, int(max_length))
        assert [list(tokenizer.encode(item)[:2]) for item in ITEMS] == expected


def test_cut_says_whether_tokens_were_lost():
    tokenizer = load(MODELS / "bert", max_length=7)
    fitting = ["a " * 5, ("a a", "a a"), "a" + " " * 50_000]
    overlong = ["a " * 6, ("a a", "a a a"), "a " * 50_000]
    assert not any(tokenizer.encode(item).cut for item in fitting)
    assert all(tokenizer.encode(item).cut for item in overlong)


def test_a_limit_must_leave_room_for_each_text():
    with pytest.raises(InputError, match="at least 3"):
        load(MODELS / "bert", max_length=2)
    with pytest.raises(InputError, match=r"a pair.*at least 6"):
        load(MODELS / "roberta-classifier", max_length=5).encode(("a", "b"))
    assert len(load(MODELS / "bert", max_length=5).encode(("a a", "b b")).ids) == 5


def test_vocabulary_size_counts_added_tokens(tmp_path):
    rows = Checkpoint.read(MODELS / "bert-classifier").settings.values["vocab_size"]
    assert load(MODELS / "bert-classifier").vocabulary_size == rows
    assert load(variant_folder("added_tokens.json", tmp_path)).vocabulary_size == rows + 2


def test_an_unknown_architecture_uses_tokenizer_json_as_it_is(tmp_path):
    folder = copy_with_changes(MODELS / "bert", tmp_path / "model", {CONFIG: None})
    expected = reference("bert")
    pipeline = read_pipeline(Settings(folder / "config.json", {"model_type": "my-model"}))
    encoded = Tokenizer(pipeline, expected.max_length).encode(expected.items[-1])
    assert (encoded.ids, encoded.segments) == (expected.ids[-1], expected.segments[-1])


@pytest.mark.parametrize(
    ("settings", "length"),
    [
        ('{"model_max_length": 128}', 128),
        ('\ufeff{"max_len": 64}', 64),
        ('{"model_max_length": 1000000000000000019884624838656}', None),
        ('{"model_max_length": 1e30}', None),
        (None, None),
    ],
)
def test_declared_length(settings, length, tmp_path):
    folder = copy_with_changes(MODELS / "bert", tmp_path / "model", {CONFIG: settings})
    assert declared_length(folder) == length


@pytest.mark.parametrize("kind", RECORDED["long_texts"])
@pytest.mark.parametrize("name", [name for name in VARIANTS if "long" in VARIANTS[name]])
def test_huge_texts_take_bounded_work(name, kind, tmp_path):
    tokenizer = load(variant_folder(name, tmp_path))
    start, filler, end = RECORDED["long_texts"][kind]
    text = start + filler * (HUGE // len(filler)) + end
    # Byte pairs cannot start inside a word, nor stop inside spaces that a mask swallows.
    refused = (name, kind) == ("byte pairs", "spaces before a mask") or (
        name == "left cut, byte pairs" and kind != "prose"
    )
    began = time.thread_time()
    if refused:
        with pytest.raises(InputError, match="131,072 characters"):
            tokenizer.encode(text)
    else:
        assert tokenizer.encode(text).ids == VARIANTS[name]["long"][kind]
    assert time.thread_time() - began < 1


def test_huge_pairs_take_bounded_work():
    odd_room, even_room = load(MODELS / "bert", 24), load(MODELS / "bert", 17)
    first, second = "a " * HUGE, "it " * HUGE
    expected = VARIANTS["word piece"]["tokens"]
    place = ITEMS.index(("a " * 900, "it " * 900))
    began = time.thread_time()
    assert even_room.encode((first, second)).ids == expected["17"][place][0]
    assert odd_room.encode(("a " * 900, second)).ids == expected["24"][place][0]
    assert odd_room.encode((first, first)).segments == expected["24"][place][1]
    # The odd token goes to the longer text, which only reading both to their ends would find.
    with pytest.raises(InputError, match="shorten"):
        odd_room.encode((first, second))
    assert time.thread_time() - began < 3


@pytest.mark.parametrize("lowercase", [False, True])
def test_squeezed_runs_are_what_word_piece_takes_them_for(lowercase):
    def words(text):
        text = normalizers.BertNormalizer(lowercase=lowercase).normalize_str(text)
        return [word for word, _ in pre_tokenizers.BertPreTokenizer().pre_tokenize_str(text)]

    characters = "".join(map(chr, range(sys.maxunicode + 1)))
    letters = re.findall(LETTER, characters)
    assert len(words("".join(letters))) == 1
    assert len(words(" ".join(letters))) == len(letters)
    assert all(words(f"a{blank}a") == ["a", "a"] for blank in re.findall(BLANK, characters))


def test_threads_share_a_tokenizer():
    tokenizer = load(MODELS / "roberta-classifier")
    expected = [ids for ids, _ in VARIANTS["byte pairs"]["tokens"]["24"]]
    with ThreadPoolExecutor(4) as pool:
        assert [e.ids for e in pool.map(tokenizer.encode, ITEMS * 4)] == expected * 4


FORKING = """
import os, pathlib, signal, sys
from graphrt.formats.checkpoint import Checkpoint
from graphrt.formats.tokenizer import Tokenizer
environment = dict(os.environ)
tokenizer = Tokenizer(Checkpoint.read(pathlib.Path(sys.argv[1])).pipeline(), 24)
items = ["the cat", ("the cat " * 999, "a film")]
before = list(map(tokenizer.encode, items))
if os.fork() == 0:
    signal.alarm(20)
    os._exit(list(map(tokenizer.encode, items)) != before)
sys.exit(os.wait()[1] != 0 or dict(os.environ) != environment)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("setting", [{}, {"TOKENIZERS_PARALLELISM": "true"}])
def test_a_forked_child_tokenises_in_silence(setting):
    environment = {k: v for k, v in os.environ.items() if k != "TOKENIZERS_PARALLELISM"} | setting
    command = [sys.executable, "-c", FORKING, MODELS / "bert"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.parametrize(
    ("model", "changes", "cause"),
    [
        ("bert", {CONFIG: {"tokenizer_class": "BertJapaneseTokenizer"}}, "BertJapaneseTokenizer"),
        ("bert-classifier", {"config.json": {"tokenizer_class": "PhobertTokenizer"}}, "Phobert"),
        ("bert", {CONFIG: {"auto_map": {"AutoTokenizer": ["a.B", None]}}}, "auto_map"),
        ("bert", {CONFIG: {"do_lower_case": "no"}}, "do_lower_case"),
        ("bert", {CONFIG: {"truncation_side": "middle"}}, "truncation_side"),
        ("bert", {CONFIG: {"added_tokens_decoder": {"x": 3}}}, "tokenizer files"),
        ("bert", {CONFIG: "[]"}, CONFIG),
        ("bert", {"tokenizer.json": '{"model": {"voc'}, "tokenizer.json"),
        ("bert", {"tokenizer.json": {"model": {}}}, "vocab"),
        ("bert", {"tokenizer.json": None}, "no tokenizer.json or vocab.txt"),
        ("bert-classifier", {"vocab.txt": ""}, r"lacks \[UNK\]"),
        (
            "roberta-classifier",
            {"tokenizer.json": {"model": {"vocab": {"a": 0, "b": 1}, "merges": ["a b"]}}},
            "tokenizer files",
        ),
    ],
)
def test_unusable_files_are_named(model, changes, cause, tmp_path):
    with pytest.raises(ModelError, match=cause) as raised:
        load(copy_with_changes(MODELS / model, tmp_path / "model", changes))
    assert "\n" not in str(raised.value)
