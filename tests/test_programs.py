"""Graphs as users run them: lengths, stored tensors, entry points, saved files and bad input."""

import math

import msgpack
import numpy as np
import pytest
from guarded import run_guarded

import graphrt as rt
from graphrt import ops
from graphrt.blocks import attention


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def numpy_attention(q, k, v, heads, visible=True):
    q, k, v = (x.reshape(len(x), heads, -1).swapaxes(0, 1).astype(float) for x in (q, k, v))
    weights = np.exp(q @ k.swapaxes(1, 2) / math.sqrt(q.shape[-1])) * visible
    weights /= weights.sum(-1, keepdims=True)
    return (weights @ v).swapaxes(0, 1).reshape(q.shape[1], -1)


def test_cross_attention_and_an_n_by_n_output_in_a_mixed_batch(target):
    g = rt.Graph()
    x, memory = g.input("x", ("m", 48)), g.input("memory", ("n", 48))
    g.output("y", attention(x, memory, memory[:, :18], heads=3))
    g.output("pairs", ops.soft_max(ops.mul_mat(memory, memory) / 48))
    batch = [{"x": normal(m, 48), "memory": normal(n, 48)} for m, n in [(1, 9), (70, 1), (30, 131)]]
    for results in run_guarded(g, batch):
        for item, result in zip(batch, results, strict=True):
            x, memory = item.values()
            expected = numpy_attention(x, memory, memory[:, :18], 3)
            np.testing.assert_allclose(result["y"], expected, atol=1e-5)
            for name, value in rt.interpret(g, **item).items():
                np.testing.assert_allclose(result[name], value, atol=1e-5, strict=True)


def test_sliding_window_attention(target):
    g = rt.Graph()
    x = g.input("x", ("n", 16))
    near = abs(ops.arange("n")[:, None] - ops.arange("n")) <= 20
    weights = ops.soft_max(ops.where(near, ops.mul_mat(x, x) / 4, -math.inf))
    g.output("y", ops.mul_mat(ops.permute(x, (1, 0)), weights))
    x = normal(333, 16)
    visible = abs(np.arange(333)[:, None] - np.arange(333)) <= 20
    for (result,) in run_guarded(g, [{"x": x}]):
        np.testing.assert_allclose(result["y"], numpy_attention(x, x, x, 1, visible), atol=1e-5)


@pytest.mark.parametrize("window", [None, 20])
def test_integer_attention(target, window):
    g = rt.Graph()
    q, k, v = g.input("q", ("m", 32)), g.input("k", ("n", 32)), g.input("v", ("n", 70))
    scores = ops.mul_mat(k, q) / math.sqrt(32)
    if window:
        scores = ops.where(
            abs(ops.arange("m")[:, None] - ops.arange("n")) <= window, scores, -math.inf
        )
    g.output("y", ops.mul_mat(ops.permute(v), ops.soft_max(scores)))
    sizes = [(1, 1), (25, 17), (200, 333), (3, 2000)]
    batch = [{"q": normal(m, 32) * 3, "k": normal(n, 32) + 1, "v": normal(n, 70)} for m, n in sizes]
    for results in run_guarded(g, batch, "int16"):
        for (m, n), item, result in zip(sizes, batch, results, strict=True):
            visible = abs(np.arange(m)[:, None] - np.arange(n)) <= (window or math.inf)
            np.testing.assert_allclose(
                result["y"], numpy_attention(*item.values(), 1, visible), atol=3e-3
            )


def test_integer_attention_keeps_the_mass_of_many_tiny_weights(target):
    g = rt.Graph()
    q, k, v = g.input("q", (1, 16)), g.input("k", ("n", 16)), g.input("v", ("n", 1))
    g.output("y", ops.mul_mat(ops.permute(v), ops.soft_max(ops.mul_mat(k, q))))
    sink = np.eye(4001, 1)
    y = rt.compile(g, "int16").run(q=np.ones((1, 16)), k=sink * np.full(16, 0.7), v=1 - sink)["y"]
    assert y.item() == pytest.approx(4000 / (4000 + math.exp(11.2)), abs=3e-4)


def test_sizes_that_would_overflow_an_address_are_refused():
    g = rt.Graph()
    x = g.input("x", ["n"])
    square = ops.reshape(x[:, None] * x, -1)
    g.output("y", ops.sum(ops.reshape(square[:, None] * square, -1)))
    with pytest.raises(rt.InputError, match="elements with n = 65536"):
        rt.compile(g).run(x=np.zeros(65536))


def decoder():
    g = rt.Graph()
    x, past = g.input("x", ("n", 16)), g.state("cache", ("past", 16))
    seen = ops.concat([past, x])
    causal = ops.arange(seen.shape[0]) <= ops.arange("n")[:, None] + past.shape[0]
    weights = ops.soft_max(ops.where(causal, ops.mul_mat(seen, x) / 4, -math.inf))
    g.output("y", ops.mul_mat(ops.permute(seen, (1, 0)), weights))
    g.output("count", ops.cont(past.shape[0]))
    g.update(past, seen)
    g.entry("decode", ["y", "cache"])
    g.entry("count", ["count"])
    return g


def test_state_persists_for_each_sequence_and_between_entries():
    program, texts = rt.compile(decoder(), entry="decode"), [normal(9, 16), normal(12, 16)]
    first = program.run_batch([{"x": texts[0][:5]}, {"x": texts[1][:11]}])
    second = program.run_batch([{"x": texts[0][5:]}, {"x": texts[1][11:]}])
    for x, *steps in zip(texts, first, second, strict=True):
        expected = numpy_attention(x, x, x, 1, np.tri(len(x)))
        np.testing.assert_allclose(np.concatenate([s["y"] for s in steps]), expected, atol=1e-5)
    counter = rt.compile(decoder(), entry="count")
    counter.state = program.state
    assert [result["count"] for result in counter.run_batch([{}, {}])] == [9, 12]
    with pytest.raises(rt.InputError, match="state for 2 sequences"):
        program.run(x=texts[0])
    program.state.clear()
    np.testing.assert_array_equal(program.run(x=texts[0][:5])["y"], first[0]["y"])


def test_parameters_are_read_in_place_and_constants_are_fixed():
    g, w, x = rt.Graph(), normal(70, 33), normal(9, 33)
    rows, before = g.input("x", ("n", 33)), w.copy()
    g.output("live", ops.mul_mat(g.parameter("p", w), rows))
    g.output("fixed", ops.mul_mat(g.constant("c", w), rows))
    program = rt.compile(g)
    w *= 2
    results = program.run(x=x)
    np.testing.assert_allclose(results["live"], x @ w.T, atol=1e-4)
    np.testing.assert_allclose(results["fixed"], x @ before.T, atol=1e-4)


def lookup():
    g = rt.Graph()
    rows = ops.get_rows(g.constant("table", normal(10, 4)), g.input("ids", ["n"], "i32"))
    g.output("y", (rows * g.input("weights", ("n", 1)))[1:])
    return g


GOOD = {"ids": [1, 9], "weights": [[1], [2]]}
BAD = {
    "id 10 is outside": {"ids": [1, 10]},
    "id -1 is outside": {"ids": [1, -1]},
    "4294967297, which does not fit": {"ids": [1, 2**32 + 1]},
    "must hold i32, not float64": {"ids": [1.5, 2]},
    "must hold f32": {"weights": [["a"], ["b"]]},
    "300, which does not fit in f32": {"weights": [[1], [1e300]]},
    "masked elements": {"weights": np.ma.array([[1], [2]], mask=[[0], [1]])},
    "not an array": {"weights": [[1], [2, 3]]},
    r"shape \[3, 1\] but must be \[n, 1\] with n = 2": {"weights": [[1]] * 3},
    r"shape \[2\]": {"weights": [1, 2]},
    "no input 'idz'": {"idz": [1]},
    "needs n-1 >= 0, which fails with n = 0": {"ids": [], "weights": np.zeros((0, 1))},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named_and_the_next_call_works(message):
    program = rt.compile(lookup())
    with pytest.raises(rt.InputError, match=message):
        rt.interpret(lookup(), **GOOD | BAD[message])
    with pytest.raises(rt.InputError, match=f"item 300.*{message}"):
        program.run_batch([GOOD] * 300 + [GOOD | BAD[message]] + [GOOD] * 300)
    np.testing.assert_array_equal(program.run(**GOOD)["y"], normal(10, 4)[9:] * 2)


def test_empty_batches_and_empty_sequences():
    g = rt.Graph()
    g.output(
        "y", ops.sum(ops.mul_mat(g.constant("w", normal(3, 4)), g.input("x", ("n", 4))), axis=0)
    )
    program = rt.compile(g)
    assert program.run_batch([]) == []
    assert program.run(x=np.zeros((0, 4)))["y"].tolist() == [0, 0, 0]
    with pytest.raises(rt.InputError, match="'x' is missing"):
        program.run()


def test_a_run_too_large_for_memory_is_refused():
    g = rt.Graph()
    x = g.input("x", ["n"])
    g.output("y", x[:, None, None] * x[:, None] * x)
    with pytest.raises(rt.InputError, match="GiB"):
        rt.compile(g).run(x=np.zeros(60_000))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int4"}, "precision must be"),
        ({"samples": {"ids": [1]}}, "samples must be"),
        ({"threads": 0}, "threads must be"),
        ({"target": "vax"}, "'vax' is unknown"),
        ({"entry": "train"}, "no entry 'train'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(rt.Error, match=message):
        rt.compile(lookup(), **options)


def test_a_very_long_chain_compiles():
    g = rt.Graph()
    y = g.input("x", ("n", 3))
    for _ in range(1500):
        y = (y + 1)[:, ::-1]
    g.output("y", y)
    assert rt.compile(g).run(x=[[0, 1, 2]])["y"].tolist() == [[1500, 1501, 1502]]


@pytest.mark.parametrize("build", [lookup, decoder])
def test_saved_graphs_load_whole(build, tmp_path):
    graph, inputs = build(), GOOD if build is lookup else {"x": normal(3, 16)}
    graph.save(tmp_path / "g.msgpack")
    loaded = rt.Graph.load(tmp_path / "g.msgpack")
    assert str(loaded) == str(graph)
    expected = rt.interpret(graph, **inputs)["y"]
    np.testing.assert_allclose(rt.compile(loaded).run(**inputs)["y"], expected, atol=1e-6)


def test_damaged_and_newer_files_are_refused(tmp_path):
    lookup().save(path := tmp_path / "g.msgpack")
    whole = path.read_bytes()
    newer_op = msgpack.unpackb(whole)
    newer_op["nodes"][-1]["version"] = 2
    for content, message in [
        (whole[:-9], "cut, damaged"),
        (b"{}", "not a saved graph"),
        (msgpack.packb(msgpack.unpackb(whole) | {"version": 2}), "format version 2"),
        (msgpack.packb(newer_op), "'view' version 2"),
    ]:
        path.write_bytes(content)
        with pytest.raises(rt.GraphError, match=f"g.msgpack.*{message}"):
            rt.Graph.load(path)


def test_text_and_networkx_forms():
    g = rt.Graph()
    x = g.input("x", ("n", 4))
    g.output("y", ops.norm(x * x, 0.5))
    assert x.shape == ("n", 4)
    assert str(g).splitlines() == [
        "%0 = input('x') : f32[n, 4]",
        "%1 = mul(%0, %0) : f32[n, 4]",
        "%2 = norm(%1, eps=0.5) : f32[n, 4]",
        "output 'y' = %2",
    ]
    network = g.to_networkx()
    assert list(network.edges(keys=True)) == [(0, 1, 0), (0, 1, 1), (1, 2, 0)]
    assert [op for _, op in network.nodes(data="op")] == ["input", "mul", "norm"]


def test_attributes_take_effect_or_are_refused():
    program, g = rt.compile(lookup(), threads=1), lookup()
    program.threads = 3
    assert program.threads == 3
    for holder, name, value in [
        (program, "threads", 0),
        (program, "precision", "int8"),
        (g, "precision", "int8"),
        (g.outputs["y"], "shape", (4,)),
        (g.outputs["y"], "dtype", "i32"),
        (g.outputs["y"], "name", "z"),
    ]:
        with pytest.raises((rt.Error, AttributeError), match=name):
            setattr(holder, name, value)


def test_nothing_that_is_given_to_a_graph_is_dropped():
    g, other = rt.Graph(), rt.Graph()
    x = g.input("x", ["n"])
    for message, attempt in {
        "must be 1, not 2": lambda: ops.gelu(x, x),
        "must be 2, not 3": lambda: ops.add(x, x, x),
        "another graph's state": lambda: g.update(other.state("s", ["n"]), x),
        "does not fit in f32": lambda: g.constant("c", [1e300]),
        "number does not fit": lambda: x * 10**400,
        "2147483647 >= 0, which fails with n = 2": lambda: rt.interpret(
            g.with_outputs({"y": ops.cont(x.shape[0] * 2**30)}), x=[1, 2]
        ),
        "no input 'idz'": lambda: rt.compile(lookup(), samples=[GOOD | {"idz": [1]}]),
        "none of the samples: .*99": lambda: rt.compile(
            lookup(), "int8", samples=[GOOD | {"ids": [1, 99]}]
        ),
        "none of the samples": lambda: rt.compile(
            lookup(), "int8", samples=[{"ids": [], "weights": np.zeros((0, 1))}]
        ),
    }.items():
        with pytest.raises(rt.Error, match=message):
            attempt()


def test_a_chain_of_reductions_over_pairs_takes_no_exponential_time():
    g = rt.Graph()
    paths = edges = g.input("edges", ("n", "n"))
    for _ in range(12):
        paths = ops.min(paths[:, :, None] + edges, axis=1)
    g.output("paths", paths)
    distances = abs(np.arange(13)[:, None] - np.arange(13))
    np.testing.assert_array_equal(rt.compile(g).run(edges=distances**2)["paths"], distances)
