"""GGUF and ggml files give what the folders that they were made from give."""

import json
import os
from pathlib import Path

import gguf
import numpy as np
import pytest
from fixtures import MODELS, PAIRS, TEXTS
from foreign import ggml_file, rewritten_gguf, vocabulary, with_classifier, with_weights
from safetensors.numpy import load_file

import graphrt as rt

pytestmark = pytest.mark.filterwarnings("ignore::graphrt.TruncationWarning")
GGUF, FAMILIES = (Path(__file__).parent / "fixtures" / name for name in ("gguf", "families"))
ITEMS = [text for text in TEXTS if "<pad>" not in text] + PAIRS  # RoBERTa's row for it is cut off.
CASING = {f"tokenizer.ggml.normalizer.{key}": None for key in ("lowercase", "strip_accents")}


def interpreted(model, output):
    graph = model.graph.with_outputs({output: model.graph.outputs[output]})
    return np.concatenate([rt.interpret(graph, **each)[output] for each in model.inputs(ITEMS)])


def check_same(found, wanted):
    """Folders are held to transformers, and kernels to the interpreter, by other tests."""
    assert found.tokenize(ITEMS) == wanted.tokenize(ITEMS)
    assert found.task == wanted.task
    for output in ["hidden", *["scores"] * (wanted.task == "classify")]:
        np.testing.assert_allclose(
            interpreted(found, output), interpreted(wanted, output), atol=1e-5
        )


@pytest.mark.parametrize(
    ("name", "folder"),
    [
        ("bert", MODELS / "bert"),
        ("distilbert-classifier", MODELS / "distilbert-classifier"),
        ("roberta-classifier", MODELS / "roberta-classifier"),
        ("xlm-roberta", FAMILIES / "xlm-roberta.classify"),
        ("modernbert", FAMILIES / "modernbert.classify"),
        ("nomic", FAMILIES / "nomic.fill_mask"),
    ],
)
@pytest.mark.sampled(2)
def test_gguf_of_each_family(name, folder):
    wanted = rt.load(folder)
    found = rt.load(GGUF / f"{name}.gguf", max_length=wanted.max_length)
    check_same(found, wanted)
    assert found.labels == wanted.labels


@pytest.mark.parametrize("kind", ["f16", "bf16", "q8_0", "q4_0", "q4_1"])
@pytest.mark.sampled(2)
def test_gguf_gives_the_vectors_of_its_dequantised_weights(kind, tmp_path):
    path, names = GGUF / f"bert-{kind}.gguf", gguf.TensorNameMap(gguf.MODEL_ARCH.BERT, 2)
    stored = {each.name: each for each in gguf.GGUFReader(path).tensors}
    assert kind.upper() in {each.tensor_type.name for each in stored.values()}
    tensors = {
        name: np.float32(gguf.dequantize(each.data, each.tensor_type))
        for name in load_file(MODELS / "bert" / "model.safetensors")
        if (each := stored.get(names.get_name(name, (".weight", ".bias")))) is not None
    }
    wanted = rt.load(with_weights(MODELS / "bert", tmp_path / "plain", tensors))
    check_same(found := rt.load(path), wanted)
    if kind == "q4_0":
        hidden = rt.interpret(wanted.graph, **wanted.inputs(TEXTS[0])[0])["hidden"].mean(axis=0)
        assert 1 - found.embed(TEXTS[0]) @ hidden / np.linalg.norm(hidden) < 1e-5


def test_gguf_in_parts(tmp_path):
    rewritten_gguf(GGUF / "bert.gguf", tmp_path / "m.gguf", split_max_tensors=15)
    first, second, last = sorted(tmp_path.iterdir())
    check_same(rt.load(first), rt.load(MODELS / "bert"))
    with pytest.raises(rt.ModelError, match="one of 3 parts; open NAME-00001-of-00003"):
        rt.load(second)
    last.unlink()
    with pytest.raises(rt.ModelError, match=f"{last.name} is missing"):
        rt.load(first)


def test_gguf_pooling_and_the_order_of_many_labels(tmp_path):
    names = {str(n): f"label {n}" for n in range(12)}
    keys = {
        "bert.pooling_type": 2,
        "bert.classifier.output_labels": [names[n] for n in sorted(names)],
    }
    head = {"cls.output.weight": np.ones((12, 32), "f4"), "cls.output.bias": np.ones(12, "f4")}
    path = rewritten_gguf(GGUF / "distilbert-classifier.gguf", tmp_path / "m", keys, head, head)
    model = rt.load(path)
    assert model.labels == list(names.values())
    results = rt.interpret(model.graph, **model.inputs("the cat")[0])
    first = results["hidden"][0]
    np.testing.assert_allclose(results["embedding"], first / np.linalg.norm(first), atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"keys": {"general.architecture": "mamba"}}, 'architecture to "mamba"'),
        ({"keys": {"bert.block_count": 1}}, "its 2 layers"),
        ({"keys": {"bert.attention.head_count": None}}, "does not set bert.attention.head_count"),
        ({"keys": {"bert.attention.head_count": 5}}, "5 attention heads"),
        ({"keys": {"bert.attention.causal": True}}, "causal"),
        ({"keys": {"tokenizer.ggml.model": "rwkv"}}, "rwkv"),
        ({"drop": ["blk.1.ffn_up.bias"]}, "no tensor encoder.layer.1.intermediate.dense.bias"),
        ({"tensors": {"blk.0.attn_q_norm.weight": np.ones(32, "f4")}}, "attn_q_norm"),
        ({"tensors": {"counts": np.ones(32, "i4")}}, "type number 26"),
        ({"endianess": gguf.GGUFEndian.BIG}, "big-endian"),
    ],
)
def test_gguf_that_cannot_be_honoured(changes, message, tmp_path):
    path = rewritten_gguf(GGUF / "bert.gguf", tmp_path / "m.gguf", **changes)
    with pytest.raises(rt.ModelError, match=message) as caught:
        rt.load(path)
    assert str(path) in str(caught.value)


def test_a_classifier_without_its_pooler_is_refused():
    with pytest.raises(rt.ModelError, match="pooler was dropped"):
        rt.load(GGUF / "bert-classifier.gguf")


@pytest.mark.parametrize(
    ("prefix", "labels"), [("", 0), ("bert.", 3), ("bert.", 1), ("distilbert.", 0)]
)
@pytest.mark.parametrize("kind", ["f32", "f16", "q4_0", "q4_1", "q4_0 old", "q4_1 old"])
@pytest.mark.sampled(4)
def test_ggml_headers_and_layouts(prefix, labels, kind, tmp_path):
    folder = MODELS / ("distilbert-classifier" if prefix == "distilbert." else "bert")
    folder = with_classifier(folder, tmp_path / "bert", labels) if labels else folder
    path = tmp_path / "ggml-model.bin"
    tensors = ggml_file(folder, path, prefix, kind[:4], old="old" in kind)
    wanted = rt.load(with_weights(folder, tmp_path / "plain", tensors))
    check_same(rt.load(path, lowercase=wanted.blueprint.pipeline.lowers), wanted)


def test_casing_is_inferred_only_where_it_is_certain(tmp_path, run):
    folder, path = MODELS / "bert", tmp_path / "m.bin"
    tokens = vocabulary(folder)
    small = [
        x if x[0] == "[" or (x.isascii() and x == x.lower()) else f"{n}"
        for n, x in enumerate(tokens)
    ]
    the, e = tokens.index("the"), tokens.index("e")

    def ids(tokens, text, **options):
        ggml_file(folder, path, "", "f32", tokens=tokens)
        return rt.load(path, **options).tokenize(text)[1:-1]

    assert ids(small, "THE é") == [the, e]
    assert ids([{"x": "é"}.get(x, x) for x in small], "É") == [tokens.index("x")]
    assert ids([x.title() if x.isalpha() else x for x in small], "The the") == [the, 1]
    with pytest.raises(rt.ModelError, match="--lowercase or --no-lowercase"):
        ids(tokens, "The")
    assert ids(tokens, "The", lowercase=True) == [the]
    assert ids(tokens, "The", lowercase=False) == [tokens.index("The")]
    facts = json.loads(run("info", "-m", path, "--no-lowercase", "--json")[1])
    assert (facts["format"], facts["lowercase"], facts["normalize"]) == ("ggml", False, True)

    with pytest.raises(rt.ModelError, match="--lowercase"):
        rt.load(rewritten_gguf(GGUF / "bert.gguf", tmp_path / "m.gguf", CASING))
    with pytest.raises(rt.InputError, match="only for a GGUF or ggml file"):
        rt.load(folder, lowercase=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"GG", "is cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!doctype html>", "web page"),
        (b"PK\3\4" + bytes(99), "not a .grt, GGUF or ggml model"),
        (b"GGUF\4" + bytes(99), "GGUF version 4"),
        (b"lmgg" + bytes(99), "neither bert.cpp nor berts.cpp"),
    ],
)
def test_files_that_are_no_models(content, message, tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(content)
    with pytest.raises(rt.ModelError, match=f"model.gguf .*{message}"):
        rt.load(path)


def test_paths_that_are_no_files(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(rt.ModelError, match="not a regular file"):
        rt.load(tmp_path / "pipe")
    with pytest.raises(rt.ModelError, match="there is no file"):
        rt.load("misspelt.grt")  # Not looked for on the hub.
