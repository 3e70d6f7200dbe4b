"""Each example runs, as do the tutorial's snippets. The reference is as its generator writes it."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from fixtures import MODELS
from numpy_models import alibi_bias, attend, gelu, norm
from safetensors.numpy import load_file

import graphrt as rt

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"


def run(name, *arguments):
    return subprocess.check_output([sys.executable, EXAMPLES / name, *arguments], text=True)


def test_graph_from_scratch(tmp_path):
    errors = re.findall(r"within (\S+) of", run("graph_from_scratch.py", tmp_path))
    assert len(errors) == 3 and max(map(float, errors)) < 1e-5
    assert list(rt.Graph.load(tmp_path / "pooling.msgpack").names) == ["weights", "pooled"]


def test_custom_op(target):
    graph = runpy.run_path(str(EXAMPLES / "custom_op.py"))["build"]()
    w = np.random.default_rng(0).normal(0, 0.2, (50, 24))
    x = np.random.default_rng(2).standard_normal((7, 24))
    y = x @ w.T
    wanted = np.log(np.exp(np.maximum(y, 0) ** 2 + 0.1 * np.minimum(y, 0)).sum(-1, keepdims=True))
    np.testing.assert_allclose(rt.compile(graph).run(x=x)["y"], wanted, rtol=1e-5)


def test_custom_op_fuses():
    printed = run("custom_op.py")
    assert "dense_0, f32 24 to 50, leaky_square" in printed and printed.endswith("agree\n")


def test_alibi_bert():
    w = load_file(MODELS / "bert/model.safetensors")
    model = rt.load(
        MODELS / "bert", builder=EXAMPLES / "alibi_bert.py", precision="f32", max_length=999
    )
    text = "the cat sat on the mat. " * 20  # Longer than the checkpoint's table of positions.
    ids = model.tokenize(text)

    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def layer_norm(x, name):
        return norm(x, 1e-12) * w[f"{name}.LayerNorm.weight"] + w[f"{name}.LayerNorm.bias"]

    x = w["embeddings.word_embeddings.weight"][ids].astype(float)
    x = layer_norm(x + w["embeddings.token_type_embeddings.weight"][0], "embeddings")
    for at in ("encoder.layer.0", "encoder.layer.1"):
        q, k, v = (linear(x, f"{at}.attention.self.{n}") for n in ("query", "key", "value"))
        context = attend(q, k, v, 2, adjust=lambda scores: scores + alibi_bias(2, len(ids)))
        x = layer_norm(
            x + linear(context, f"{at}.attention.output.dense"), f"{at}.attention.output"
        )
        hidden = gelu(linear(x, f"{at}.intermediate.dense"))
        x = layer_norm(x + linear(hidden, f"{at}.output.dense"), f"{at}.output")
    assert len(ids) == 142
    np.testing.assert_allclose(model.hidden_states(text), x, atol=2e-5)


@pytest.mark.slow
def test_bert_pytorch(tmp_path):
    given = Path(__file__).parent / "fixtures/bert_pytorch"
    run("bert_pytorch.py", given / "state.pt", given / "words.txt", "3", tmp_path / "model")
    model = rt.load(tmp_path / "model", builder=EXAMPLES / "bert_pytorch.py", precision="f32")
    items = ["the cat <pad> sat", ("the dog sat", "on the mat .")]
    with np.load(given / "results.npz") as wanted:
        hidden = np.concatenate(model.hidden_states(items))
        np.testing.assert_allclose(hidden, wanted["hidden"], atol=1e-5)
        scores = list(model.classify(items)[1].scores.values())
        np.testing.assert_allclose(scores, wanted["scores"], atol=1e-5)


@pytest.mark.hub
def test_semantic_search():
    assert "nectar" in run("semantic_search.py", "What do bees collect?").splitlines()[0]


@pytest.mark.hub
def test_the_tutorial(tmp_path, monkeypatch):
    """A snippet that starts with a file's name is saved as that file; the others run in order."""
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs/variants.md").read_text(encoding="utf-8")
    snippets, scope = re.findall(r"```python\n(.*?)```", text, re.DOTALL), {}
    for snippet in snippets:
        if name := re.match(r"# (\w+\.py)\n", snippet):
            Path(name[1]).write_text(snippet)
        else:
            exec(snippet, scope)
    (weights,) = scope["inside"].values()
    assert weights.shape[0] == 12 and weights[0, 0, 3] > 0 and not weights[0, 0, 9:].any()


def test_the_reference_is_current_and_complete():
    maker = runpy.run_path(str(ROOT / "docs/make_reference.py"))
    text = maker["PATH"].read_text(encoding="utf-8")
    assert text == maker["reference"]()
    assert all(f"| `{name}(" in text for name in rt.ops.__all__ + rt.blocks.__all__)
