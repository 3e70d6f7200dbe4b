"""What the passes, the planner and the code generator make of a graph."""

import itertools
import math
import random
import shutil
import subprocess
from fractions import Fraction

import numpy as np
import pytest
from fixtures import MODELS
from guarded import run_guarded
from random_graphs import RandomGraph

import graphrt as rt
from graphrt import ops
from graphrt.codegen.kernels import structure
from graphrt.graph.op import DTYPES
from graphrt.graph.sources import Constant
from graphrt.ops.packed import PackedMulMat
from graphrt.passes import precision as precisions
from graphrt.passes.groups import AttentionGroup, DenseGroup, RowGroup
from graphrt.passes.pipeline import all_passes, apply
from graphrt.passes.precision import int16_lengths
from graphrt.runtime.compiler import make_plan
from graphrt.schedule.arena import Lifetime, place
from graphrt.simd.targets import choose_target, host_targets


def planned(entry, precision="int16"):
    graph = rt.load(MODELS / "distilbert-classifier").graph.select(entry)
    return make_plan(graph, precision, choose_target())


def test_a_layer_is_four_products_one_attention_and_the_rows_between():
    groups = [step.group for step in planned("encode", "f32").steps]
    layer = [DenseGroup, AttentionGroup, DenseGroup, RowGroup, DenseGroup, DenseGroup, RowGroup]
    assert [type(group) for group in groups] == [RowGroup, *layer, *layer]
    assert len(set(map(structure, groups))) == 1 + 6  # Layers share kernels, and so do the norms.


def test_norm_and_quantising_share_a_kernel():
    kinds = [{node.op.name for node in step.group.nodes} for step in planned("encode").steps]
    assert sum({"norm", "quantize"} <= names for names in kinds) == 4


def test_memory_is_linear_in_the_length():
    assert {str(zone.extent) for zone in planned("classify").zones} == {"n", "1"}


def test_a_classifiers_last_layer_computes_only_keys_and_values_for_other_rows():
    dense = [step.group for step in planned("classify").steps if isinstance(step.group, DenseGroup)]
    whole = [group.root.shape[1] for group in dense if group.root.shape[0] == "n"]
    width = whole[1]
    assert (len(whole), whole[0], whole[-1]) == (5, 3 * width, 2 * width)


def test_the_score_scale_is_folded_into_the_query_weights():
    groups = [step.group for step in planned("encode").steps]
    assert [g.logits is g.scores for g in groups if isinstance(g, AttentionGroup)] == [True, True]


@pytest.mark.parametrize("seed", range(20))
def test_live_buffers_never_overlap(seed):
    rng = random.Random(seed)
    spans = [sorted(rng.choices(range(30), k=2)) for _ in range(40)]
    lifetimes = [Lifetime(rng.randint(1, 99), *span) for span in spans]
    offsets = place(lifetimes)
    for (a, x), (b, y) in itertools.combinations(zip(offsets, lifetimes, strict=True), 2):
        assert x.last < y.first or y.last < x.first or a + x.size <= b or b + y.size <= a
    assert max(offsets) < sum(lifetime.size for lifetime in lifetimes) * 0.9


def test_int16_sums_fit_in_int32_at_every_depth():
    for depth in [*range(2, 20_000, 2), 2**16, 2**20]:
        # An f32 sum of `depth` squares is off by under depth * 2**-24, and its root by half that.
        drift = 1 + Fraction(depth + 12, 2**24)
        rounding = Fraction(math.isqrt(depth * 10**12) + 1, 2 * 10**6)
        row, weight = (Fraction(length) * drift for length in int16_lengths(depth))
        assert row < 32767 and (row + rounding) * (weight + rounding) < 2**31


@pytest.mark.sampled(4)
@pytest.mark.parametrize("depth", [1, 2, 7, 64, 768, 4097])
@pytest.mark.parametrize(("precision", "bound"), [("int16", 3e-3), ("int8", 3e-2)])
def test_integers_survive_the_worst_inputs(target, precision, bound, depth):
    """Rows parallel to the weights make the largest sums, and one-hot rows the largest elements."""
    rng = np.random.default_rng(depth)
    signs, first, middle = rng.choice([-1, 1], depth), *np.eye(depth)[[0, depth // 2]]
    w = np.stack([np.ones(depth), signs, first, middle, rng.random(depth), np.zeros(depth)])
    x = np.concatenate([w * scale for scale in (1, -1, 1e15, 1e-15, 1e-30)])
    g = rt.Graph()
    g.output("y", ops.mul_mat(g.constant("w", w), g.input("x", ("n", depth))))
    error = abs(rt.compile(g, precision).run(x=x)["y"] - x @ w.T)
    largest = np.linalg.norm(x, axis=1)[:, None] * np.linalg.norm(w, axis=1)
    assert (error <= bound * largest + 1e-20).all()


@pytest.mark.parametrize("precision", ["int16", "int8"])
def test_integer_sums_are_exact_at_the_ends_of_their_range(target, precision):
    """Nothing saturates: the kernels give NumPy's int64 sums, to the bit."""
    g = rt.Graph()
    g.output("y", ops.mul_mat(g.constant("w", np.ones((70, 96))), g.input("x", ("n", 96))))
    nodes = apply(all_passes(precision, choose_target()), g).nodes()
    product = next(node for node in nodes if isinstance(node.op, PackedMulMat))
    panels, rows = product.inputs
    rng, top = np.random.default_rng(0), 127 if precision == "int8" else 4700
    w = rng.choice([-top, top], (70, 96), p=[0.1, 0.9]).astype(DTYPES[panels.dtype])
    x = rng.choice([-top, top], (13, 96), p=[0.1, 0.9])

    g = rt.Graph()
    quantised = rows.op(g.input("x", ("n", 96)), 1.0)
    g.output("y", product.op(panels.op(Constant("w", w, panels.dtype)()), quantised))
    expected = rt.interpret(g, x=x)["y"]
    if type(product.op) is PackedMulMat:
        assert (expected == (x + 128 * (rows.dtype == "u8")) @ w.T.astype(np.int64)).all()
    np.testing.assert_array_equal(rt.compile(g).run(x=x)["y"], expected)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", [target.name for target in host_targets() if "u4" in target.dots])
def test_sums_in_runs_never_leave_16_bits(name, monkeypatch):
    """Unrotated, so that rows can be at the limits: like the weights, and in one run or pair."""
    monkeypatch.setenv("GRAPHRT_TARGET", name)
    monkeypatch.setattr(precisions, "_rotated", lambda w, x: (w, x))
    rng, depth = np.random.default_rng(0), 384
    place, signs = np.arange(depth), rng.choice([-1, 1], depth)
    shapes = [np.ones(depth), signs, place % (depth // 8) < 2, place < 2, place == 5, place < 0]
    w = np.concatenate([shapes, -np.float64(shapes), rng.standard_normal((677, depth))])
    x = np.concatenate([w[:20] * scale for scale in (1, 1e25, 1e-25)])
    g = rt.Graph()
    sums = precisions._in_runs(g.constant("w", w), g.input("x", ("n", depth)), choose_target())
    g.output("y", sums)
    (found,), _ = run_guarded(g, [{"x": x}], "f32")
    largest = np.linalg.norm(x, axis=1)[:, None] * np.linalg.norm(w, axis=1)
    for y in (found["y"], rt.interpret(g, x=x)["y"]):
        assert (abs(y - x @ w.T) <= 0.025 * largest + 1e-9 * (largest == 0)).all()


def test_int8_of_a_large_product_at_an_odd_depth(target):
    rng = np.random.default_rng(0)
    w, x = rng.standard_normal((1063, 500)), rng.standard_normal((13, 500))
    g = rt.Graph()
    g.output("y", ops.mul_mat(g.constant("w", w), g.input("x", ("n", 500))))
    program = rt.compile(g, "int8")
    y = program.run(x=x)["y"]
    assert 0.003 < (y - x @ w.T).std() / y.std() < 0.015
    np.testing.assert_array_equal(program.run(x=x[:1])["y"], y[:1])


def test_samples_keep_huge_channels_from_ruining_int8():
    rng = np.random.default_rng(0)
    sizes, offsets = np.ones(256), np.zeros(256)
    sizes[[3, 200]], offsets[77] = 60, 200
    w = rng.standard_normal((64, 256)) / np.maximum(sizes, offsets)
    sample, x = rng.standard_normal((2, 300, 256)) * sizes + offsets
    g = rt.Graph()
    g.output("y", ops.mul_mat(g.constant("w", w), g.input("x", ("n", 256))))
    blind, informed = (
        (rt.compile(g, "int8", samples=samples).run(x=x)["y"] - x @ w.T).std()
        for samples in ([], [{"x": sample}, {"x": sample[:0]}])
    )
    assert informed < 0.02 * (x @ w.T).std() and informed < blind / 5


@pytest.mark.skipif(not shutil.which("nm"), reason="needs nm")
@pytest.mark.sampled(1)
@pytest.mark.parametrize("source", ["bert-f16", "experts", "quantised"])
def test_object_code_imports_nothing(target, source, tmp_path):
    graph = (rt.load(MODELS / source) if source == "bert-f16" else RandomGraph(0, source)).graph
    (tmp_path / "code.o").write_bytes(rt.compile(graph, "int16").executable.image.code)
    symbols = subprocess.check_output(["nm", "-g", tmp_path / "code.o"], text=True)
    assert [line.split()[-1].lstrip("_") for line in symbols.splitlines()] == ["prepare", "work"]
