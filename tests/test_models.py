"""Models against transformers and sentence-transformers. fixtures/make.py has the references."""

import json
import shutil

import numpy as np
import pytest
from fixtures import HUB_MODELS, MODELS, TEXTS, TINY_MODELS, reference
from safetensors.numpy import load_file, save_file

import graphrt as rt

pytestmark = pytest.mark.filterwarnings("ignore::graphrt.TruncationWarning")
CLOSE = {"f32": 2e-5, "int16": 3e-3, "int8": 0.2}
SMALL = HUB_MODELS[:2]  # MiniLM and DistilBERT.


def stray(a, b):
    """1 - cosine for each row, without the cancellation."""
    a, b = (np.float64(x) / np.linalg.norm(np.float64(x), axis=-1, keepdims=True) for x in (a, b))
    return np.square(a - b).sum(-1) / 2


def check_model(name, precision):
    wanted, close = reference(name), CLOSE[precision]
    model = rt.load(wanted.model, precision=precision)
    assert (model.max_length, model.precision) == (wanted.max_length, precision)
    assert model.tokenize(wanted.items) == wanted.ids
    for hidden, expected in zip(model.hidden_states(wanted.items), wanted.hidden, strict=True):
        np.testing.assert_allclose(hidden, expected, atol=close, strict=True)
    pooling = "mean" if "score" in model.graph.entries else None  # A cross-encoder needs one named.
    np.testing.assert_allclose(
        model.embed(wanted.texts, pooling), wanted.embeddings, atol=close, strict=True
    )
    assert (model.task == "classify") == hasattr(wanted, "labels")
    if model.task == "classify":
        assert model.labels == wanted.labels
        for result, row in zip(model.classify(wanted.items), wanted.scores, strict=True):
            assert result.scores == pytest.approx(
                dict(zip(model.labels, row, strict=True)), abs=close
            )
            assert result.score == result.scores[result.label] == max(result.scores.values())


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", TINY_MODELS)
def test_tiny_models_match_the_reference(name):
    check_model(name, "f32")


@pytest.mark.sampled(1)
@pytest.mark.parametrize("precision", CLOSE)
def test_every_target_and_precision_matches(target, precision):
    check_model("roberta-classifier", precision)


def test_the_interpreter_matches_the_reference():
    wanted = reference("bert-classifier")
    results = rt.interpret(
        rt.load(wanted.model).graph, ids=wanted.ids[-1], segments=wanted.segments[-1]
    )
    np.testing.assert_allclose(results["hidden"], wanted.hidden[-1], atol=2e-5)
    np.testing.assert_allclose(results["scores"], wanted.scores[-1], atol=2e-5)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", [name for name in TINY_MODELS if name.startswith("sentence")])
@pytest.mark.parametrize("precision", ["f32", "int16"])
def test_prompts_match_the_reference(name, precision):
    wanted = reference(name)
    model = rt.load(wanted.model, precision=precision)
    for options, expected in [
        ({"prompt": wanted.prompt}, wanted.prompted),
        ({"prompt": ""}, wanted.unprompted),
        ({"prompt_name": "document"}, wanted.as_document),
    ]:
        np.testing.assert_allclose(
            model.embed(wanted.texts, **options), expected, atol=CLOSE[precision]
        )


@pytest.mark.parametrize(
    "precision", ["int16", *(pytest.param(x, marks=pytest.mark.slow) for x in ("f32", "int8"))]
)
def test_embedding_options(precision):
    wanted = reference("bert")
    model, text, hidden = (
        rt.load(wanted.model, precision=precision),
        wanted.texts[1],
        wanted.hidden[1],
    )
    short = hidden.mean(0)[:5]
    for options, expected in [
        ({"pooling": "cls"}, hidden[0]),
        ({"pooling": "max"}, hidden.max(0)),
        ({"dimensions": 5}, short),
        ({"dimensions": 5, "normalize": True}, short / np.linalg.norm(short)),
    ]:
        np.testing.assert_allclose(
            model.embed(text, **options), expected, atol=CLOSE[precision], strict=True
        )
    assert model.embed([]).shape == (0, hidden.shape[1])
    assert model.embed(text for text in "ab").shape == (2, hidden.shape[1])
    for options in [
        {"dimensions": 0},
        {"dimensions": 99},
        {"pooling": "sum"},
        {"prompt_name": "x"},
    ]:
        with pytest.raises(rt.InputError, match=next(iter(options)).replace("_", " ")):
            model.embed(text, **options)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("precision", CLOSE)
def test_results_are_bit_identical_alone_in_any_batch_and_on_any_threads(target, precision):
    texts = [" ".join(TEXTS[n % len(TEXTS)].split()[n % 3 :]) for n in range(60)]
    folder = MODELS / "roberta-classifier"  # An earlier test has compiled it for every target.
    model = rt.load(folder, precision=precision, threads=1)
    alone = [(model.embed(text).tolist(), model.classify(text)) for text in texts]
    model = rt.load(folder, precision=precision, threads=3)
    for batch in (slice(None), slice(None, None, -7), slice(5, 6)):
        results = zip(model.embed(texts[batch]).tolist(), model.classify(texts[batch]), strict=True)
        assert list(results) == alone[batch]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("precision", ["int8", "f32", "auto"])
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pytest.mark.hub(quick=x in SMALL)) for x in HUB_MODELS]
)
def test_hub_models_match_the_reference(name, precision):
    mean, worst = {"f32": (1e-9, 1e-9), "auto": (1e-6, 5e-5), "int8": (3e-4, 5e-3)}[precision]
    wanted, model = reference(name), rt.load(name, precision=precision)
    assert model.tokenize(wanted.items) == wanted.ids
    error = stray([h.mean(0) for h in model.hidden_states(wanted.items)], wanted.pooled)
    assert error.mean() < mean and error.max() < worst
    vectors = model.embed(wanted.texts)
    assert stray(vectors, wanted.embeddings).max() < worst
    np.testing.assert_array_equal(vectors[1], model.embed(wanted.texts[1]))
    if model.labels:
        scores = [list(result.scores.values()) for result in model.classify(wanted.items)]
        np.testing.assert_allclose(scores, wanted.scores, atol=worst**0.5)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (None, "not NoneType"),
        (b"bytes", "not bytes"),
        (["a", None], "item 1 must be a text"),
        (["a", "b", ("a", "b", "c")], "item 2 must be a text or a 2-tuple"),
        ([("a", 3)], "item 0 .* not int"),
        (["a", "b\ud800"], "item 1 has a lone surrogate"),
    ],
)
def test_a_bad_item_is_named(texts, message):
    with pytest.raises(rt.InputError, match=message):
        rt.load(MODELS / "bert").embed(texts)


def test_the_limit_is_settable_and_cuts_are_reported():
    model = rt.load(MODELS / "roberta-classifier", max_length=6)
    with pytest.warns(rt.TruncationWarning, match="cut 1 of 2 texts") as caught:
        assert [len(h) for h in model.hidden_states(["", "a b c d e f g h"])] == [2, 6]
    assert caught[0].filename == __file__
    limit = reference("roberta-classifier").max_length
    with pytest.raises(rt.InputError, match=f"has {limit} positions"):
        rt.load(MODELS / "roberta-classifier", max_length=limit + 1)


@pytest.mark.parametrize("name", ["bert", "bert-tagger"])
def test_a_missing_head_is_refused(name):
    with pytest.raises(rt.ModelError, match="no head for classifying"):
        rt.load(MODELS / name).classify("a")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(MODELS / "bert", tmp_path / "model")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt9"}, "model_type 'gpt9'"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"is_decoder": True}, "is_decoder"),
        ({"num_attention_heads": 7}, "7 attention heads"),
        ({"num_attention_heads": "2"}, "num_attention_heads"),
        ({"num_hidden_layers": 3}, "no tensor encoder.layer.2.attention.self.query.weight"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(folder, change, message):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(rt.ModelError, match=message):
        rt.load(folder)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("encoder.layer.1.output.dense.bias", lambda w: w[:1], r"dense.bias has shape \[1\]"),
        ("embeddings.word_embeddings.weight", lambda w: w[:4], "sets vocab_size to 93, .* needs 4"),
        ("encoder.layer.0.output.dense.weight", lambda w: np.where(w > 0.1, np.nan, w), "NaN"),
    ],
)
def test_damaged_weights_are_named(folder, name, change, message):
    tensors = load_file(MODELS / "bert" / "model.safetensors")
    save_file(tensors | {name: change(tensors[name])}, folder / "model.safetensors")
    with pytest.raises(rt.Error, match=message):
        rt.load(folder).embed("the cat")


def test_an_id_outside_its_table_is_named(folder):
    tensors, name = load_file(folder / "model.safetensors"), "embeddings.word_embeddings.weight"
    save_file(tensors | {name: tensors[name][:4]}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": 4}))
    with pytest.raises(rt.Error, match=r"word_embeddings.*is outside"):
        rt.load(folder).embed("the cat")


def test_weights_cut_while_in_use_give_an_error_not_a_crash(folder):
    model = rt.load(folder)
    model.embed("a")
    (folder / "model.safetensors").write_bytes(b"")
    for task in (model.embed, model.hidden_states):
        with pytest.raises(rt.ModelError, match="changed while in use"):
            task("a")


def test_a_builders_own_limits_are_checked_before_native_code_runs(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "table"}))

    @rt.architecture("table")
    def table(cfg, w, text):
        x = w.embeddings.word_embeddings.weight[text.ids]
        return x + w.embeddings.position_embeddings.weight[:"n"]

    with pytest.raises(rt.InputError, match=r"item 1: view at .* n = 202"):
        rt.load(folder, max_length=300).embed(["a", "a " * 200])

    rt.architecture("table")(lambda *arguments: table(*arguments)[1:])
    with pytest.raises(rt.ModelError, match=r"must return f32\[n, width\]"):
        rt.load(folder)
