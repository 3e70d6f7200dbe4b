"""Each setting of each tokenizer class, against what AutoTokenizer made of it."""

import json
from pathlib import Path

import pytest
from fixtures.changes import write_tokenizer

import graphrt as rt
from graphrt.formats import spans, vocabularies
from graphrt.formats.settings import Settings
from graphrt.formats.tokenizer import Tokenizer
from graphrt.formats.tokenizer_files import Pipeline, read_pipeline

FIXTURES = Path(__file__).parent / "fixtures"
RECORDED = json.loads((FIXTURES / "tokenizer_settings.json").read_text(encoding="utf-8"))
CLASSES, VALUES = RECORDED["classes"], RECORDED["values"]
ITEMS = [item if isinstance(item, str) else tuple(item) for item in RECORDED["items"]]
CONFIG = "tokenizer_config.json"


def read(name, folder, changes):
    folder.mkdir(exist_ok=True)
    write_tokenizer(folder, CLASSES[name]["files"], changes)
    return read_pipeline(Settings.read(folder / "config.json"))


def reopened(pipeline, without=(), answers=False, **changes):
    record = {key: value for key, value in pipeline.record().items() if key not in without}
    return Pipeline.of(Settings(Path("a.grt"), record | changes), answers)


def results(pipeline):
    encoded = list(map(Tokenizer(pipeline, 512).encode, ITEMS))
    return [*(each.ids for each in encoded), encoded[-1].segments, pipeline.named_tokens]


def departs(name, change):
    """Where transformers 5 drops what the files say. The tests below give the right results."""
    if name == "GPT2":
        return change == {CONFIG: {"add_bos_token": True}}
    return name == "Qwen2" and '"lstrip": true' in json.dumps(change)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", CLASSES)
def test_each_setting_is_followed_or_refused_by_name(name, tmp_path):
    for number, wanted in CLASSES[name]["cases"]:
        change = VALUES[number]
        try:
            pipeline = read(name, tmp_path / str(number), change)
        except rt.ModelError as error:
            # Only a token that the class cannot do without, and that the vocabulary lacks.
            ((key, value),) = change[CONFIG].items()
            assert key in str(error) and key.endswith("_token"), change
            assert value is None or key == "unk_token", change
            continue
        if wanted and not departs(name, change):
            assert results(pipeline) == [VALUES[n] for n in wanted], change


@pytest.mark.parametrize("name", CLASSES)
def test_a_recorded_pipeline_keeps_its_ids_and_named_tokens(name, tmp_path):
    more = {"eot_token": "<new>", "extra_special_tokens": {"odd": "<other>"}}
    pipeline = read(name, tmp_path, {CONFIG: more})
    assert pipeline.named_tokens.items() >= {"eot_token": "<new>", "odd": "<other>"}.items()
    assert results(reopened(pipeline)) == results(pipeline)


def test_an_albert_that_was_recorded_with_segments_only_for_answers_keeps_that(tmp_path):
    pipeline = read("Albert", tmp_path, {})
    for answers in (False, True):
        older = reopened(pipeline, ("named_tokens", "control_tokens"), answers, has_segments=False)
        assert Tokenizer(older, 24).encode(("the", "cat")).segments == [0, 0, 0, answers, answers]


def test_an_albert_has_segments_whatever_its_class(tmp_path):
    pipeline = read("Albert", tmp_path, {CONFIG: {"tokenizer_class": "PreTrainedTokenizerFast"}})
    assert Tokenizer(pipeline, 24).encode(("the", "cat")).segments == [0, 0, 0, 1, 1]


def test_what_transformers_drops_is_followed(tmp_path):
    def tokens(name, settings, text):
        backend = read(name, tmp_path / name, {CONFIG: settings}).backend
        return list(map(backend.id_to_token, backend.encode(text).ids))

    assert tokens("GPT2", {"add_bos_token": True}, "a") == ["<|endoftext|>", "a"]
    greedy = {"eos_token": {"content": "<new>", "lstrip": True}}
    assert tokens("Qwen2", greedy, "a <new>") == ["a", "<new>"]
    cased = {"tokenizer_class": "DPRQuestionEncoderTokenizer", "do_lower_case": False}
    assert tokens("Bert", cased, "The") == ["[CLS]", "The", "[SEP]"]


@pytest.mark.parametrize(
    "settings",
    [
        {"auto_map": ["a.B", None]},
        {"auto_map": {"AutoProcessor": "a.B", "AutoTokenizer": ["a.C", None]}},
        {"fast_tokenizer_files": ["tokenizer.4.0.json"]},
        {"gguf_file": "a.gguf"},
        {"extra_ids": 10**9},
    ],
)
def test_what_cannot_be_followed_is_named(settings, tmp_path):
    with pytest.raises(rt.ModelError, match=next(iter(settings))):
        read("T5", tmp_path, {CONFIG: settings})


def test_messages_may_spell_control_tokens_unless_the_checkpoint_forbids_it(tmp_path):
    read("Llama", tmp_path, {}).check_message("a </s>")
    pipeline = reopened(read("Llama", tmp_path, {CONFIG: {"sanitize_control_tokens": True}}))
    pipeline.check_message("a </ s>")
    with pytest.raises(rt.InputError, match=r"</s>.*sanitize_control_tokens"):
        pipeline.check_message("a </s>")


@pytest.mark.parametrize("name", [*CLASSES, "stored Llama"])
@pytest.mark.parametrize("unit", ["the cat  sat </s> on. ", "cat\nmat\n", "中文。"])
def test_a_text_read_in_pieces_has_the_ids_of_the_whole(name, unit, tmp_path, monkeypatch):
    changes = {CONFIG: {"tokenizer_class": "TokenizersBackend"}} if "stored" in name else {}
    pipeline = read(name.removeprefix("stored "), tmp_path, changes)
    monkeypatch.setattr(spans, "_PIECE", 23)
    assert Tokenizer(pipeline, 24).whole(unit * 20) == pipeline.backend.encode(unit * 20).ids


@pytest.mark.parametrize("none", [2**32 - 1, -1])
def test_a_gguf_may_say_that_it_has_no_such_token(none):
    def pipeline(**more):
        keys = {"model": "gpt2", "pre": "gpt-2", "tokens": ["a", "b", "<end>"]} | more
        keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        return vocabularies.from_gguf(Settings(Path("a.gguf"), keys), None)

    found = pipeline(padding_token_id=none, bos_token_id=none, eot_token_id=2)
    assert (found.named_tokens, found.backend.encode("ab").ids) == ({"eot_token": "<end>"}, [0, 1])
    for wrong in ({"bos_token_id": none, "add_bos_token": True}, {"bos_token_id": 3}):
        with pytest.raises(rt.ModelError, match="bos_token_id"):
            pipeline(**wrong)
