"""What a caller passes to a model takes effect, or is refused."""

import pickle

import pandas as pd
import pyarrow as pa
import pytest
from fixtures import MODELS
from fixtures.changes import copy_with_changes

import graphrt as rt

TABLES = [pd.DataFrame({"text": ["the cat"]}), pa.table({"text": ["the cat"]}), {"a": "the cat"}]
ENTAILMENT = {"id2label": {"0": "contradiction", "1": "neutral", "2": "ENTAILMENT"}}


@pytest.fixture(scope="module")
def ranker():
    return rt.load(MODELS / "cross-encoder", precision="f32")


@pytest.mark.parametrize("table", TABLES, ids=type)
def test_a_table_or_a_dict_is_not_taken_for_its_names(table, ranker):
    decoder = rt.load(MODELS.with_name("decoders") / "qwen2", precision="f32")
    for call in (
        rt.load(MODELS / "bert").embed,
        ranker.classify,
        ranker.score,
        ranker.tokenize,
        lambda documents: ranker.rerank("a cat", documents),
        lambda contexts: ranker.answer("a cat", contexts),
        decoder.generate,
        lambda stops: decoder.generate("a cat", stop=stops),
    ):
        with pytest.raises(rt.InputError, match=r"pass (one column|its values)"):
            call(table)


def test_a_column_and_a_dicts_values_are_texts(ranker):
    wanted = ranker.tokenize(["the cat"])
    assert ranker.tokenize(TABLES[0]["text"]) == ranker.tokenize(TABLES[2].values()) == wanted


def test_documents_without_an_order_are_refused(ranker):
    with pytest.raises(rt.InputError, match="set has no order"):
        ranker.rerank("a cat", {"the cat", "a film"})


def test_max_length_can_be_set():
    model, text = rt.load(MODELS / "bert", precision="f32"), "the cat sat on the mat"
    whole, model.max_length = model.embed(text), 5
    with pytest.warns(rt.TruncationWarning, match="5 tokens"):
        assert (model.embed(text) == model.embed("the cat sat")).all()
    for wrong in (1, 10**6, "5"):
        with pytest.raises(rt.InputError, match="max_length"):
            model.max_length = wrong
    assert model.max_length == 5
    model.max_length = None
    assert (model.embed(text) == whole).all()
    assert len(model.tasks._programs) == 1


def test_an_unpickled_models_length_is_its_own(ranker):
    pickled = pickle.dumps(ranker)
    pickle.loads(pickled).max_length = 5
    assert pickle.loads(pickled).max_length == ranker.max_length > 5


def test_asking_for_more_than_one_text_is_refused():
    decoder = rt.load(MODELS.with_name("decoders") / "qwen2", precision="f32")
    for key, value in {"num_return_sequences": 3, "output_scores": True}.items():
        with pytest.raises(rt.InputError, match=key):
            decoder.generate("the cat", generation_config={key: value})


@pytest.mark.parametrize("name", ["max_seq_length", "precision", "threads", "labels", "graph"])
def test_other_attributes_cannot(name, ranker):
    with pytest.raises(AttributeError, match=f"setting {name}") as raised:
        setattr(ranker, name, 64)
    assert isinstance(raised.value, rt.Error)


@pytest.mark.parametrize(
    ("name", "config"),
    [("cross-encoder", {}), ("bert-one-logit", {}), ("bert-classifier", ENTAILMENT)],
)
@pytest.mark.sampled(1)
def test_a_cross_encoder_embeds_only_with_a_pooling(name, config, tmp_path):
    model = rt.load(copy_with_changes(MODELS / name, tmp_path / "model", {"config.json": config}))
    with pytest.raises(rt.ModelError, match="cross-encoder"):
        model.embed("the cat")
    assert model.embed("the cat", pooling="cls") == pytest.approx(
        model.hidden_states("the cat")[0], abs=2e-3
    )


def test_options_that_would_have_no_effect_are_refused(tmp_path):
    with pytest.raises(rt.InputError, match="revision is only for a hub name"):
        rt.load(MODELS / "bert", revision="v2")
    with pytest.raises(rt.InputError, match="normalize must be True or False"):
        rt.load(MODELS / "bert").embed("the cat", normalize="false")
    builder = MODELS.parents[2] / "examples" / "alibi_bert.py"
    with pytest.raises(rt.InputError, match=r"alibi_bert\.py would have no effect"):
        rt.load(MODELS.with_name("released") / "version-1.grt", builder=builder)


def test_the_changelog_has_this_version():
    changelog = (MODELS.parents[2] / "CHANGELOG.md").read_text()
    assert f"\n## {rt.__version__}\n" in changelog
