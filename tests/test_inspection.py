"""Dumps, kernels' code, reasons, profiles and checks."""

import itertools
import json
import re

import msgpack
import numpy as np
import pygraphviz
import pytest
from fixtures import MODELS, reference

import graphrt as rt
from graphrt import ops

WANTED = reference("distilbert-classifier")
INPUTS = {"ids": WANTED.ids[0], "segments": WANTED.segments[0]}


@pytest.fixture(scope="module")
def inspection():
    return rt.inspect(rt.load(WANTED.model, precision="int16", threads=2))


def test_every_stage_runs_and_loads_back(inspection, tmp_path):
    assert (inspection.stages[0], inspection.stages[-1]) == ("built", "scheduled")
    for stage in inspection.stages:
        scores = rt.interpret(inspection.stage(stage), **INPUTS)["scores"]
        np.testing.assert_allclose(scores, WANTED.scores[0], atol=3e-3)
        inspection.save(tmp_path / "g.msgpack", stage)
        scores = rt.interpret(rt.Graph.load(tmp_path / "g.msgpack"), **INPUTS)["scores"]
        np.testing.assert_allclose(scores, WANTED.scores[0], atol=2e-5)
    scores = rt.compile(rt.Graph.load(tmp_path / "g.msgpack")).run(**INPUTS)["scores"]
    np.testing.assert_allclose(scores, WANTED.scores[0], atol=2e-5)
    assert msgpack.unpackb((tmp_path / "g.msgpack").read_bytes())["stage"]["steps"]


def test_the_forms_of_a_stage_agree(inspection):
    for stage in ("built", "merge_products", "contract"):
        nodes = json.loads(inspection.dump(stage, "json"))["nodes"]
        lines = [line for line in inspection.dump(stage).splitlines() if line.startswith("%")]
        assert [line.split()[2].partition("(")[0] for line in lines] == [n["op"] for n in nodes]
        drawn = pygraphviz.AGraph(string=inspection.dump(stage, "dot"))
        edges = {(f"n{x}", f"n{n}") for n, node in enumerate(nodes) for x in node["inputs"]}
        assert len(drawn) == len(nodes) and set(drawn.edges()) == edges
    steps = json.loads(inspection.dump("scheduled", "json"))["steps"]
    assert len(pygraphviz.AGraph(string=inspection.dump("scheduled", "dot"))) == len(steps)
    assert f"step {len(steps) - 1}: {steps[-1]['kernel']}" in inspection.dump("scheduled")


def test_names_stay_text_in_dot_and_json():
    g, name = rt.Graph(), 'a"];b[label="\\N &lt;\n\0'
    g.output("y", ops.where(g.input(name, ["n"]) > 0, 1.0, -np.inf))
    drawn = pygraphviz.AGraph(string=rt.inspect(g).dump(format="dot"))
    assert len(drawn) == len(g.nodes())
    assert r'a"];b[label="\\N &amp;lt;' in drawn.get_node("n0").attr["label"]
    data = json.loads(rt.inspect(g).dump(format="json"), parse_constant=pytest.fail)
    assert data["nodes"][0]["attributes"]["label"] == name


def test_a_kernels_code(inspection):
    kernel = next(name for name in inspection.kernels if name.startswith("dense"))
    assert f"define void @{kernel}(" in inspection.llvm(kernel)
    assert f"{kernel}:" in inspection.assembly(kernel) and "multiply_i16" in inspection.assembly(
        kernel
    )
    with pytest.raises(rt.InputError, match=f"no kernel 'x'.*{kernel}"):
        inspection.llvm("x")


REASONS = {
    "fused in f32": lambda s, v, g: ops.mul_mat(v, ops.soft_max(ops.tanh(s) * 3)),
    "scores go to soft_max at .* and an output": lambda s, v, g: (
        g.output("s", s) or ops.mul_mat(v, ops.soft_max(s))
    ),
    r"scores go to norm at test_inspection.py:\d+": lambda s, v, g: ops.mul_mat(
        v, ops.soft_max(ops.norm(s))
    ),
    "weights go to mul at": lambda s, v, g: ops.mul_mat(v, ops.soft_max(s) * 0.9),
    "first operand": lambda s, v, g: ops.mul_mat(ops.soft_max(s), v),
    "larger stack": lambda s, v, g: ops.mul_mat(ops.concat([v[None], -v[None]]), ops.soft_max(s)),
}


@pytest.mark.parametrize("reason", REASONS)
def test_why_an_attention_did_not_fuse(reason):
    g = rt.Graph()
    x = g.input("x", ("n", 8))
    g.output("y", REASONS[reason](ops.mul_mat(x, x), ops.permute(x), g))
    (verdict,) = rt.inspect(g).attention()
    assert re.search(reason, verdict)


def test_a_profile_counts_the_work_and_its_trace_is_a_timeline():
    g = rt.Graph()
    g.output(
        "y", ops.mul_mat(g.constant("w", np.ones((128, 64))), ops.norm(g.input("x", ("n", 64))))
    )
    batch = [{"x": np.ones((n, 64))} for n in (200, 190, 210)]
    profile = rt.inspect(g, threads=2).profile(batch)
    rows, dense = profile.steps
    assert (dense.operations, rows.bytes) == (2 * 600 * 128 * 64, 2 * 600 * 64 * 4)
    assert dense.bytes == 4 * (600 * (64 + 128) + 3 * 128 * 64)  # Weights, once for each chunk.
    assert dense.gops == pytest.approx(dense.operations / dense.seconds / 1e9)
    assert rows.share > 0 and dense.share > 0

    events = json.loads(profile.chrome_trace())["traceEvents"]
    assert len(events) == 3 * 2 * 2 and {event["tid"] for event in events} <= {0, 1}
    for a, b in itertools.combinations(sorted(events, key=lambda event: event["ts"]), 2):
        assert a["tid"] != b["tid"] or a["ts"] + a["dur"] <= b["ts"] + 1e-3


@pytest.mark.slow
def test_a_sound_model_passes_its_check(inspection):
    result = inspection.check(WANTED.texts[:2])
    assert result.passed and 0 < result.outputs["scores"].error < 3e-3
    strict = inspection.check(WANTED.texts[0], tolerance=1e-6)
    assert not strict.passed and "distilbert.py" in strict.first.node.origin


@rt.op("nearly")
class Nearly(rt.Elementwise):
    def reference(self, x):
        return x

    def emit(self, k, x):
        return k.select(x > 0.5, x * 1.05, x)


@pytest.mark.parametrize("precision", ["f32", "int8"])
@pytest.mark.parametrize("inside_attention", [False, True])
@pytest.mark.sampled(1)
def test_the_first_node_that_drifts_is_named(precision, inside_attention):
    g, rng = rt.Graph(), np.random.default_rng(0)
    x = g.input("x", ("n", 32))
    x = ops.gelu(ops.mul_mat(g.constant("w", rng.standard_normal((32, 32)) / 4), x))
    if inside_attention:
        culprit = Nearly()(ops.mul_mat(x, x) * 0.5)
        x = ops.mul_mat(ops.permute(x), ops.soft_max(culprit * 9))
    else:
        x = culprit = Nearly()(x)
    g.output("y", ops.norm(Nearly()(x + 1)))
    result = rt.inspect(g, precision=precision).check({"x": rng.standard_normal((40, 32)) / 2})
    assert result.first.node is culprit and "test_inspection.py" in str(result)


def test_the_arenas_of_stock_models_are_tight():
    for name, precision in itertools.product(["bert-classifier", "bert"], ["f32", "int16", "int8"]):
        inspection = rt.inspect(rt.load(MODELS / name, precision="f32").graph, precision=precision)
        zones = json.loads(inspection.dump("scheduled", "json"))["arena"]
        assert {zone["extent"] for zone in zones} <= {"1", "n"}
        assert all(zone["size"] <= 1.1 * zone["peak"] for zone in zones if zone["extent"] == "n")
