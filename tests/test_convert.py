"""Converting to .grt, and what comes back."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from fixtures import MODELS, PAIRS, TEXTS, reference
from foreign import grt_contents, with_weights
from safetensors.numpy import load_file

import graphrt as rt
from graphrt.graph.encodings import ENCODINGS
from graphrt.shipping.quantiser import Quantiser
from graphrt.tasks.samples import HELD_OUT_TEXTS

pytestmark = pytest.mark.filterwarnings("ignore::graphrt.TruncationWarning")
FIXTURES = Path(__file__).parent / "fixtures"
VERSION_1 = FIXTURES / "released" / "version-1.grt"
BUILDER = """
import numpy as np
import graphrt as rt
from graphrt.models.bert import bert

@rt.op("cubed")
class Cubed(rt.Elementwise):
    def reference(self, x): return x ** 3
    def emit(self, k, x): return x * x * x

@rt.architecture("bert")
def variant(cfg, w, text):
    x = bert(cfg, w, text) * np.linspace(0.1, 1, 32) * (rt.ops.arange(32) > np.array(3))
    return {}
"""


def outputs(model, items=(*TEXTS, *PAIRS)):
    return [rt.interpret(model.graph, **inputs) for inputs in model.inputs(items)]


def test_a_version_1_file_still_opens_whole():
    """It is distilbert-classifier, converted to q4_0. Never write it again."""
    model, wanted = rt.load(VERSION_1, precision="f32"), reference("distilbert-classifier")
    assert (model.labels, model.max_length) == (wanted.labels, wanted.max_length)
    assert model.tokenize(wanted.items) == wanted.ids
    recorded = json.loads(VERSION_1.with_suffix(".json").read_text(encoding="utf-8"))
    scores = [list(result.scores.values()) for result in model.classify(wanted.items)]
    np.testing.assert_allclose(scores, recorded["scores"], atol=2e-5)
    np.testing.assert_allclose(model.embed(wanted.texts, pooling="max"), recorded["max"], atol=2e-5)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "folder",
    [
        "models/sentence-prompts",
        "models/sentence-dense",
        "models/cross-encoder",
        "families/deberta-v2.fill_mask",
        "families/modernbert.tag",
        "families/albert.answer",
    ],
)
def test_f32_keeps_everything(folder, tmp_path):
    shutil.copytree(FIXTURES / folder, source := tmp_path / "private-name")
    done = rt.convert(source, path := tmp_path / "m.grt", "f32")
    assert (done.bytes, done.worst_error, done.score_change or 0) == (path.stat().st_size, 0, 0)
    assert not any(secret.encode() in path.read_bytes() for secret in (tmp_path.name, "/tests/"))
    shutil.rmtree(source)
    found, wanted = rt.load(path), rt.load(FIXTURES / folder)
    assert found.blueprint.usage.max_length == wanted.max_length
    assert vars(found.blueprint.usage) == vars(wanted.blueprint.usage) | {
        "max_length": wanted.max_length
    }
    assert vars(found.blueprint.pipeline) | {"backend": 0} == vars(wanted.blueprint.pipeline) | {
        "backend": 0
    }
    assert (found.graph.entries, found.graph.names.keys()) == (
        wanted.graph.entries,
        wanted.graph.names.keys(),
    )
    items = ["the cat [MASK] <mask> on THE mat", PAIRS[-1]]
    assert found.inputs(items) == wanted.inputs(items)
    np.testing.assert_equal(outputs(found, items), outputs(wanted, items))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("kind", ["f16", "q4_1"])
def test_the_report_and_the_file_agree_with_the_weights(kind, tmp_path, run):
    source, path = MODELS / "distilbert-classifier", tmp_path / "m.grt"
    status, out, _ = run("convert", "-m", source, "-o", path, "--type", kind, "--json")
    header, tensors = grt_contents(path)
    types = {entry["name"]: entry["type"] for entry in header["tensors"]}
    assert types["distilbert.transformer.layer.0.ffn.lin1.weight"] == kind
    assert (types["classifier.weight"], types["classifier.bias"]) == ("f16", "f32")
    plain = rt.load(with_weights(source, tmp_path / "plain", tensors))
    np.testing.assert_equal(outputs(rt.load(path)), outputs(plain))

    a, b = (
        [np.float64(x["embedding"]) for x in outputs(m, HELD_OUT_TEXTS)]
        for m in (plain, rt.load(source))
    )
    errors = 1 - np.vecdot(a, b) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    report = json.loads(out)
    assert (status, report["bytes"]) == (0, path.stat().st_size)
    assert report["mean_error"] == pytest.approx(errors.mean(), rel=0.01)
    assert json.loads(run("info", "-m", path, "--json")[1])["weight_types"] == sorted(
        set(types.values())
    )


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q8_0", "q6_k", "q3_k", "q2_k"])
def test_the_quantiser_loses_less_than_scaling_by_the_maximum(name):
    rows = np.random.default_rng(0).standard_t(5, (64, 256)).astype("f4") / 20
    rows[0], rows[1], rows[2, 1:] = 0, 0.25, 0
    kind, quantiser = gguf.GGMLQuantizationType[name.upper()], Quantiser(ENCODINGS[name], 1)
    misses = gguf.dequantize(quantiser.encode(rows, np.ones(1, "f4")), kind) - rows
    if name.endswith("k"):  # The package cannot make these, so this has exact scales instead.
        groups = rows[3:].reshape(-1, 16)
        low = groups.min(axis=1, keepdims=True) if name == "q2_k" else 0
        step = (
            abs(groups - low).max(axis=1, keepdims=True) / {"q6_k": 31, "q3_k": 3, "q2_k": 3}[name]
        )
        plain = np.rint((groups - low) / step) * step + low - groups
    else:
        plain = gguf.dequantize(gguf.quantize(rows[3:], kind), kind) - rows[3:]
    assert np.square(misses[3:]).sum() < 0.95 * np.square(plain).sum()
    assert abs(misses[:3]).max() < 1e-3

    importance = np.float32([100, *[1] * 31] * 8)
    weighed = gguf.dequantize(quantiser.encode(rows, importance), kind) - rows
    assert np.square(weighed[:, ::32]).sum() < 0.3 * np.square(misses[:, ::32]).sum()


@pytest.mark.slow
def test_a_variant_runs_without_its_builder_unless_it_has_an_op(tmp_path):
    builder, path = tmp_path / "builder.py", tmp_path / "m.grt"
    command = [sys.executable, "-m", "graphrt", "info", "-m", path]
    for result in ("x", "Cubed()(x)"):
        builder.write_text(BUILDER.format(result))
        source = rt.load(MODELS / "bert", builder=builder)
        rt.convert(source, path, "f32")
        np.testing.assert_equal(outputs(rt.load(path)), outputs(source))
        alone = subprocess.run(command, capture_output=True, text=True)
        assert bool(alone.returncode) == ("--builder" in alone.stderr) == (result != "x")
    subprocess.run([*command, "--builder", builder], check=True, capture_output=True)


def test_a_failure_leaves_the_old_file(tmp_path, run):
    (folder := tmp_path / "out").mkdir()
    path, name = Path(shutil.copy(VERSION_1, folder)), "embeddings.word_embeddings.weight"
    table = load_file(MODELS / "bert" / "model.safetensors")[name]
    table[0, 0] = 1e6  # Of [PAD], which no sample has.
    huge = with_weights(MODELS / "bert", tmp_path / "huge", {name: table})
    for arguments, message in [
        (["-m", huge, "-o", path], f"{name} is too large for f16"),
        (["-m", path, "-o", path], "is the input"),
        (["-m", huge, "-o", "m.gguf"], "must end in .grt"),
        (["-m", huge, "-o", "nowhere/m.grt"], "no folder"),
    ]:
        status, out, error = run("convert", *arguments)
        assert status and not out and message in error
    with pytest.raises(rt.InputError, match="the model itself"):
        rt.convert(path, path)
    with pytest.raises(rt.InputError, match="must be one of f32"):
        rt.convert("not/downloaded", path, "q1")
    assert [x.read_bytes() for x in folder.iterdir()] == [VERSION_1.read_bytes()]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:20], "cut short"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data + b"\n", "not at its end"),
        (lambda data: data[:8] + b"\2" + data[9:], "format version 2.*upgrade"),
        (
            lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:],
            "tensor 'distilbert.*damaged",
        ),
        (lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "header is damaged"),
        (lambda data: data.replace(b"\r\n", b"\n"), "line endings"),
    ],
)
def test_damage_is_named_even_after_a_good_load(change, message, tmp_path):
    rt.load(path := Path(shutil.copy(VERSION_1, tmp_path / "m.grt")))
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(rt.ModelError, match=f"m.grt.*{message}"):
        rt.load(path)
