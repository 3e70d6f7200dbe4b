"""The variants in examples/ against NumPy, and what the compiler makes of each."""

import inspect
import runpy
from pathlib import Path

import numpy as np
import pytest
from guarded import run_guarded
from numpy_models import alibi_bias, attend, gelu, norm, rotated, t5_bucket

import graphrt as rt
from graphrt import blocks, ops
from graphrt.graph.sizes import evaluate
from graphrt.schedule.arena import Lifetime, peak
from graphrt.simd.targets import host_targets

FILE = Path(__file__).parent.parent / "examples/variants.py"
EXAMPLES = runpy.run_path(str(FILE))
VARIANTS = [
    "plain", "pre_norm", "rms_norm", "gated", "rotary", "rotary_interleaved", "alibi",
    "relative_bias", "sliding_window", "grouped_queries", "capped_scores", "shared_layers",
]  # fmt: skip
HEADS, LAYERS, REACH, CAP = 6, 2, 5, 1.5


def expected(kind, w, ids):
    distance = np.arange(len(ids)) - np.arange(len(ids))[:, None]
    options = {
        "rotary": {"rotate": lambda x: rotated(x, interleaved=False)},
        "rotary_interleaved": {"rotate": lambda x: rotated(x, interleaved=True)},
        "alibi": {"adjust": lambda s: s + alibi_bias(HEADS, len(ids))},
        "relative_bias": {
            "adjust": lambda s: s + w["relative"].T[:, np.vectorize(t5_bucket)(distance)]
        },
        "sliding_window": {"adjust": lambda s: np.where(abs(distance) <= REACH, s, -np.inf)},
        "capped_scores": {"adjust": lambda s: CAP * np.tanh(s / CAP)},
    }.get(kind, {})

    def linear(x, name):
        return x @ w[f"{at}.{name}.weight"].T + w[f"{at}.{name}.bias"]

    def normed(x, name):
        if kind == "rms_norm":
            return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w[f"{at}.{name}.weight"]
        return norm(x, 1e-5) * w[f"{at}.{name}.weight"] + w[f"{at}.{name}.bias"]

    def mix(x):
        return linear(attend(*(linear(x, name) for name in "qkv"), HEADS, **options), "out")

    def feed(x):
        if kind == "gated":
            gate = linear(x, "gate")
            return linear(gate / (1 + np.exp(-gate)) * linear(x, "up"), "down")
        return linear(gelu(linear(x, "up")), "down")

    x = np.float64(w["words"][ids]) + w["positions"][: len(ids)]
    for layer in range(LAYERS):
        at = f"layers.{0 if kind == 'shared_layers' else layer}"
        for part, name in ((mix, "norm1"), (feed, "norm2")):
            x = x + part(normed(x, name)) if kind == "pre_norm" else normed(x + part(x), name)
    return norm(x, 1e-5) if kind == "pre_norm" else x


def saved(folder, kind, width=60):
    """No width here is a multiple of any vector's: heads of 10, and 75 in the middle."""
    return EXAMPLES["save_random"](folder, kind, width, HEADS, LAYERS, 75, reach=REACH, cap=CAP)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("precision", ["f32", "int16", "int8"])
@pytest.mark.parametrize("kind", VARIANTS)
def test_a_variant_matches_numpy(tmp_path, monkeypatch, kind, precision):
    close = {"f32": 2e-5, "int16": 3e-3, "int8": 0.2}[precision]
    # Each case takes another instruction set, so that all are covered and none is repeated.
    targets = host_targets()
    monkeypatch.setenv(
        "GRAPHRT_TARGET", targets[(VARIANTS.index(kind) + len(precision)) % len(targets)].name
    )
    w = saved(tmp_path / "m", kind, width=54 if kind == "plain" else 60)
    model = rt.load(tmp_path / "m", precision=precision, builder=FILE)
    batch = [np.random.default_rng(n).integers(1000, size=n) for n in (1, 150, 26)]
    results = model.hidden_states([" ".join(map(str, ids)) for ids in batch])
    for ids, hidden in zip(batch, results, strict=True):
        np.testing.assert_allclose(hidden, expected(kind, w, ids), atol=close)


@pytest.mark.sampled
@pytest.mark.parametrize("precision", ["f32", "int16", "int8"])
@pytest.mark.parametrize("kind", VARIANTS)
def test_a_variant_fuses_and_its_arena_is_tight_and_linear(tmp_path, kind, precision):
    saved(tmp_path / "m", kind, width=96)
    graph = rt.load(tmp_path / "m", builder=FILE, precision="f32").graph
    inspection = rt.inspect(graph, "embed", precision=precision)
    assert [": fused in" in verdict for verdict in inspection.attention()] == [True]
    templates = [group.template for group in inspection.schedule.groups]
    assert (templates.count("attention"), templates.count("dense")) == (LAYERS, 4 * LAYERS)

    zones = inspection.schedule.plan.zones
    assert {str(zone.extent) for zone in zones} <= {"1", "n"}
    for n in (8, 512):
        units = [evaluate(zone.extent, {"n": n}) for zone in zones]
        buffers = [
            Lifetime(size * count, first, last)
            for zone, count in zip(zones, units, strict=True)
            for size, first, last in zone.lifetimes.values()
        ]
        assert sum(z.size * count for z, count in zip(zones, units, strict=True)) <= 1.1 * peak(
            buffers
        )


def test_a_variant_is_under_forty_lines():
    shared = [EXAMPLES[name] for name in ("attend", "feed_forward", "encoder")]
    for kind in VARIANTS:
        functions = [*shared, EXAMPLES[kind].encode]
        assert sum(len(inspect.getsourcelines(each)[0]) for each in functions) < 40


@pytest.mark.slow
def test_shared_layers_are_packed_once(tmp_path):
    saved(tmp_path / "m", "shared_layers")
    model = rt.load(tmp_path / "m", builder=FILE, precision="int8")
    nodes = rt.inspect(model).stage("pack_weights").nodes()
    assert [node.op.name for node in nodes].count("pack") == 4


def window(i, j, where, arange):
    return where((j >= i - 20) & (j - i < 3), 0.0, -np.inf)


def lookup(i, j, where, arange):
    return (arange(2 * 70 - 1) * 0.01)[j - i + 69]  # It has just the distances that occur.


def causal_with_a_past(i, j, where, arange):
    return where(i + 40 < j, -np.inf, (i - j) * 0.05)


def not_a_distance(i, j, where, arange):
    return where((j <= 2 * i) & ((i + j) % 3 != 1), (j - i) * 0.1 + i * j * 0.001, -np.inf)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("bias", [window, lookup, causal_with_a_past, not_a_distance])
def test_functions_of_distance_with_two_lengths(target, bias):
    g = rt.Graph()
    q, k = g.input("q", ("m", 20)), g.input("k", ("n", 20))
    added = bias(ops.arange("m")[:, None], ops.arange("n"), ops.where, ops.arange)
    g.output("y", blocks.attention(q, k, k, 2, bias=added))
    rng = np.random.default_rng(0)
    sizes = [(1, 1), (70, 70), (25, 9), (2, 65)]
    batch = [
        {"q": rng.standard_normal((m, 20)), "k": rng.standard_normal((n, 20))} for m, n in sizes
    ]
    for item, result in zip(batch, run_guarded(g, batch)[0], strict=True):
        i, j = np.arange(len(item["q"]))[:, None], np.arange(len(item["k"]))
        added = bias(i, j, np.where, np.arange)
        wanted = attend(item["q"], item["k"], item["k"], 2, adjust=added.__add__)
        np.testing.assert_allclose(result["y"], wanted, atol=1e-5)
    inspection = rt.inspect(g)
    assert "diagonals" in inspection.dump("tabulate_distances")
    assert ("skips hidden keys" in inspection.attention()[0]) == (bias is not lookup)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("precision", "close"), [("f32", 1e-5), ("int16", 2e-3)])
def test_relative_products_and_transposed_results(target, precision, close):
    g = rt.Graph()
    x, k = g.input("x", (2, "m", 9)), g.input("k", ("n", 9))
    table = ops.concat([x[0, 1:], k])
    g.output("y", ops.permute(ops.relative_mul_mat(table, x) + 1, (0, 2, 1)))
    g.output("z", ops.permute(ops.mul_mat(k, x), (2, 0, 1)))
    rng, sizes = np.random.default_rng(0), [(1, 1), (90, 75), (25, 3), (3, 0)]
    batch = [{"x": rng.normal(size=(2, m, 9)), "k": rng.normal(size=(n, 9))} for m, n in sizes]
    for item, result in zip(batch, run_guarded(g, batch, precision)[0], strict=True):
        x, k = item.values()
        table, m = np.concatenate([x[0, 1:], k]), x.shape[1]
        wanted = np.stack([x[:, i] @ table[m - 1 - i :][: len(k)].T + 1 for i in range(m)], axis=2)
        np.testing.assert_allclose(result["y"], wanted, atol=close)
        np.testing.assert_allclose(rt.interpret(g, **item)["y"], wanted, atol=1e-5)
        np.testing.assert_allclose(result["z"], np.einsum("hmd,nd->nhm", x, k), atol=1e-5)
