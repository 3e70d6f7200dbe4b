"""Each family's heads, and each task, against transformers and sentence-transformers."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from fixtures import MODELS, PAIRS
from fixtures.changes import copy_with_changes

import graphrt as rt
from graphrt.formats import spans

pytestmark = pytest.mark.filterwarnings("ignore::graphrt.TruncationWarning")
FAMILIES = Path(__file__).parent / "fixtures/families"
RESULTS, ANSWERS = (
    json.loads((FAMILIES / f"{x}.json").read_text()) for x in ("results", "answers")
)
REAL = RESULTS["real"]


def tiny(name, precision="f32", **options):
    return rt.load(FAMILIES / name, precision=precision, **options)


def check_classify(model, cases, close):
    items = [item if isinstance(item, str) else tuple(item) for item, _, _ in cases]
    assert model.tokenize(items) == [ids for _, ids, _ in cases]
    scores = [list(result.scores.values()) for result in model.classify(items)]
    np.testing.assert_allclose(scores, [wanted for _, _, wanted in cases], atol=close)


def check_tag(model, cases, close):
    if "scores" in cases:
        text, wanted = cases["scores"]
        (found,) = rt.compile(model.graph, entry="tag").run(**model.inputs([text])[0]).values()
        np.testing.assert_allclose(found, wanted, atol=close)
        return
    for (text, wanted), found in zip(cases, model.tag(text for text, _ in cases), strict=True):
        assert [[x.label, x.start, x.end] for x in found] == [each[:3] for each in wanted]
        assert [x.score for x in found] == pytest.approx([each[3] for each in wanted], abs=close)
        assert all(x.text == text[x.start : x.end] for x in found)


def check_answer(model, cases, close):
    for pair, ids, wanted in cases:
        (inputs,) = model.inputs([tuple(pair)])
        logits = rt.compile(model.graph, entry="answer").run(**inputs)["answer_logits"]
        assert inputs["ids"] == ids
        np.testing.assert_allclose(logits, wanted, atol=close)
        found = model.answer(*pair)
        assert found.text == pair[1][found.start : found.end] != ""


def check_fill_mask(model, cases, close):
    results = model.fill_mask([text for text, _ in cases], top_k=3)
    for (_, wanted), found in zip(cases, results, strict=True):
        assert [[x.token for x in mask] for mask in found] == [[t for t, _ in m] for m in wanted]
        scores = [[x.score for x in mask] for mask in found]
        np.testing.assert_allclose(scores, [[s for _, s in mask] for mask in wanted], atol=close)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", RESULTS["tiny"])
def test_each_family_and_head_matches(name):
    globals()[f"check_{name.partition('.')[2]}"](tiny(name), RESULTS["tiny"][name], 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in RESULTS["tiny"] if name.endswith("classify")])
def test_each_family_fuses_and_matches_in_integers(name):
    model = tiny(name, "int16")
    check_classify(model, RESULTS["tiny"][name], 3e-3)
    verdicts = rt.inspect(model.graph, "encode").attention()
    assert verdicts and all(": fused" in verdict for verdict in verdicts)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("name", "changes", "scores"), RESULTS["cross_encoders"])
def test_a_cross_encoders_activation_and_prompt(tmp_path, name, changes, scores):
    model = rt.load(copy_with_changes(MODELS / name, tmp_path / "m", changes), precision="f32")
    np.testing.assert_allclose(model.score(PAIRS), scores, atol=2e-5)


def test_rerank_puts_the_best_first_and_keeps_ties_in_order():
    model, documents = rt.load(MODELS / "cross-encoder"), ["a", "the cat", "", "the cat", "film"]
    scores = model.score(("good", document) for document in documents).tolist()
    ranked = model.rerank("good", iter(documents))
    assert [(x.index, x.score) for x in ranked] == sorted(enumerate(scores), key=lambda x: -x[1])
    assert model.rerank("good", documents, top_k=2) == ranked[:2] and model.rerank("a", []) == []


def check_answers(model, cases, close):
    found = model.answer([case[0] for case in cases], [case[1] for case in cases])
    for answer, (_, context, wanted) in zip(found, cases, strict=True):
        # Of several places with these words the pipeline gives the first, whatever their scores.
        assert answer.text == wanted["answer"] == context[answer.start : answer.end]
        assert answer.score == pytest.approx(wanted["score"], abs=close)
    assert model.answer(*cases[1][:2]) == found[1] == model.answer(cases[1][0], [cases[1][1]])[0]


def test_answers_match_through_many_windows():
    check_answers(tiny("bert.answer"), ANSWERS["bert.answer"], 2e-5)


def test_each_token_of_a_long_text_is_judged_in_its_most_central_window():
    """Against the same windows, cut by hand and tagged as texts of their own."""
    model = tiny("bert.tag", max_length=14)
    words = np.random.default_rng(0).choice(["the", "cat", "sat", "on", "mat"], 30).tolist()

    def labels(words):
        text = " ".join(words)
        found = [(x.label, word) for x in model.tag(text) for word in range(x.start, x.end)]
        at = {place: label for label, place in found}
        return [at.get(len(" ".join([*words[:n], ""]))) for n in range(len(words))]

    parts = [labels(words[first : first + 12]) for first in (0, 6, 12, 18)]
    assert labels(words) == parts[0][:9] + parts[1][3:9] + parts[2][3:9] + parts[3][3:]
    assert len(set(labels(words))) > 1


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "deberta-v3"])
def test_a_text_read_in_pieces_gives_the_same_entities(monkeypatch, family):
    model, text = tiny(f"{family}.tag"), "The cat sat,  on the mat.\n It was  good é 中 . " * 9
    whole = model.tag(text)
    monkeypatch.setattr(spans, "_PIECE", 23)
    assert model.tag(text) == whole and whole[-1].start > len(text) // 2


@pytest.mark.slow
def test_tagging_takes_memory_in_proportion_to_the_text():
    model, text = tiny("bert.tag"), "the cat sat on the mat " * 10_000
    model.tag("a")
    tracemalloc.start()
    model.tag(text)
    assert tracemalloc.get_traced_memory()[1] < 100 * len(text)
    tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "call", "message"),
    [
        ("bert.tag", lambda m: m.tag(["a", None]), "item 1 must be a text"),
        ("bert.tag", lambda m: m.tag([("a", "b")]), "item 0 must be a text, not tuple"),
        ("bert.tag", lambda m: m.tag("a\ud800"), "lone surrogate"),
        ("bert.tag", lambda m: m.answer("a", "b"), "no head for answering.*ForTokenClassification"),
        ("bert.answer", lambda m: m.answer("a", ["b", " "]), "item 1: the context is empty"),
        ("bert.answer", lambda m: m.answer("", "b"), "the question is empty"),
        ("bert.answer", lambda m: m.answer("a " * 10**6, "b"), "the right way round"),
        ("bert.answer", lambda m: m.answer(["a"], ["b", "c"]), "1 texts cannot be paired with 2"),
        ("bert.answer", lambda m: m.tag("a"), "no head for tagging"),
        ("roberta.fill_mask", lambda m: m.fill_mask("a [MASK]"), "no mask.* is written <mask>"),
        ("bert.fill_mask", lambda m: m.fill_mask("[MASK] " + "a " * 99 + "[MASK]"), "beyond max_"),
        ("bert.fill_mask", lambda m: m.fill_mask("[MASK]", top_k=0), "top_k"),
        ("albert.classify", lambda m: m.rerank("a", ["b"]), "gives 3 scores"),
        ("albert.classify", lambda m: m.rerank(None, ["b"]), "the query must be a text"),
        ("../models/cross-encoder", lambda m: m.score(["a"]), "item 0 is one text"),
    ],
)
def test_what_cannot_be_done_is_named(name, call, message):
    with pytest.raises(rt.Error, match=message):
        call(tiny(name))


def test_empty_lists_and_odd_characters():
    assert tiny("bert.answer").answer([], []) == tiny("bert.fill_mask").fill_mask([]) == []
    assert tiny("bert.tag").tag(["", " \0 "]) == [[], []]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("nomic.tag", {"prenorm": True}, "prenorm"),
        ("nomic.tag", {"rope_parameters": {"rope_type": "yarn"}}, "rope_type"),
        ("modernbert.tag", {"layer_types": ["full_attention"]}, "layer_types"),
        ("deberta-v2.classify", {"conv_groups": 2}, "conv_groups"),
    ],
)
def test_settings_that_a_builder_does_not_follow_are_refused(tmp_path, name, changes, message):
    with pytest.raises(rt.ModelError, match=message):
        rt.load(copy_with_changes(FAMILIES / name, tmp_path / "m", {"config.json": changes}))


def test_nomics_own_names_for_settings(tmp_path):
    own = {"n_head": 2, "n_layer": 2, "n_positions": 48, "rotary_emb_base": 1000}
    gone = [
        "num_attention_heads",
        "num_hidden_layers",
        "max_position_embeddings",
        "rope_parameters",
    ]
    changes = {"config.json": own | dict.fromkeys(gone)}
    folder = copy_with_changes(FAMILIES / "nomic.classify", tmp_path / "m", changes)
    check_classify(rt.load(folder, precision="f32"), RESULTS["tiny"]["nomic.classify"], 2e-5)


@pytest.mark.hub
@pytest.mark.parametrize(("task", "name"), [(t, name) for t in REAL for name in REAL[t]])
def test_real_models_match(task, name):
    model, cases = rt.load(name), REAL[task][name]
    if task == "rerank":
        np.testing.assert_allclose(model.score(map(tuple, cases[0])), cases[1], atol=1e-2)
    else:
        globals()[f"check_{task}"](model, cases, 1e-2)


@pytest.mark.hub
def test_a_real_model_answers():
    name = "distilbert/distilbert-base-cased-distilled-squad"
    check_answers(rt.load(name), ANSWERS[name], 1e-2)


@pytest.mark.parametrize("unit", ["cat\nmat\n", "中中中。"])
def test_a_huge_text_without_spaces_is_cut_like_a_short_one(unit):
    model = tiny("xlm-roberta.classify")
    assert model.tokenize(unit * 50_000) == model.tokenize(unit * 50)


def test_albert_answers_with_segment_ids():
    (window,) = tiny("albert.answer").tasks.answer().split(("the", "cat sat")).sequences
    assert list(window["segments"]) == [0, 0, 0, 1, 1, 1]
