"""Each op against NumPy written out by hand, compiled and interpreted; and its refusals."""

import math

import numpy as np
import pytest

import graphrt as rt
from graphrt import ops

X = np.random.default_rng(0).standard_normal((7, 24)).astype(np.float32)
W = np.random.default_rng(1).standard_normal((5, 24)).astype(np.float32)
PICKS = np.array([[3, 0, 23]], np.int32)


def both_ways(build, x, shape, dtype="f32"):
    g = rt.Graph()
    g.output("y", build(g.input("x", shape, dtype)))
    return rt.compile(g).run(x=x)["y"], rt.interpret(g, x=x)["y"]


def constant(array):
    return rt.Graph().constant("c", array)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


TWINS = {
    "mul_mat": (lambda x: ops.mul_mat(constant(W), x), X @ W.T),
    "mul_mat of a vector": (lambda x: ops.mul_mat(constant(W), x[0]), X[0] @ W.T),
    "mul_mat of itself": (lambda x: ops.mul_mat(x, x), X @ X.T),
    "norm": (
        lambda x: ops.norm(x, 0.5),
        (X - X.mean(1)[:, None]) / (X.var(1)[:, None] + 0.5) ** 0.5,
    ),
    "rms_norm": (lambda x: ops.rms_norm(x, 0.5), X / ((X * X).mean(1)[:, None] + 0.5) ** 0.5),
    "soft_max": (ops.soft_max, softmax(X)),
    "cumsum": (ops.cumsum, X.cumsum(1)),
    "permute": (lambda x: ops.cont(ops.permute(x, (-1, 0))), X.T),
    "split": (lambda x: ops.reshape(x, ("n", 2, -1)), X.reshape(7, 2, 12)),
    "flatten": (lambda x: ops.reshape(ops.permute(x, (1, 0)), -1), X.T.ravel()),
    "swap sizes": (lambda x: ops.reshape(x, (24, "n")) + 1, X.reshape(24, 7) + 1),
    "view": (lambda x: ops.view(x, (slice(1, -2), None, slice(20, 2, -3))), X[1:-2, None, 20:2:-3]),
    "last row": (lambda x: x[-1], X[-1]),
    "reversed": (lambda x: x[::-1, ..., 3], X[::-1, 3]),
    "table to length": (lambda x: constant(W.T)[: x.shape[0]], W.T[:7]),
    "concat": (lambda x: ops.concat([x, -x[:2]], 0), np.concatenate([X, -X[:2]])),
    "gather": (lambda x: ops.gather(x, constant(PICKS), 1), np.take_along_axis(X, PICKS, 1)),
    "get_rows": (lambda x: ops.get_rows(x, constant([6, 0, 6])), X[[6, 0, 6]]),
    "arange": (lambda x: ops.arange(2, x.shape[0] + 2) * 3, np.arange(2, 9, dtype=np.int32) * 3),
    "sum": (lambda x: ops.sum(x), X.sum()),
    "mean": (lambda x: ops.mean(x, axis=0), X.mean(0)),
    "max": (lambda x: ops.max(x, axis=-1, keepdims=True), X.max(1, keepdims=True)),
    "where": (lambda x: ops.where(x > 0.5, 1.5, x), np.where(X > 0.5, np.float32(1.5), X)),
    "compare": (lambda x: (x <= 0) & ~(x[0] == x), (X <= 0) & (X[0] != X)),
    "array operand": (lambda x: W[0] / (2 - abs(x) * -1), W[0] / (2 + abs(X))),
    "scale": (lambda x: ops.scale(x, 3), X * 3),
    "from the end by a length": (lambda x: ops.concat([x * 2, x])[-x.shape[0] :], X),
    "powers": (lambda x: (x**2 + 1) ** -0.5, (X**2 + 1) ** -0.5),
    "NumPy's types": (lambda x: ops.cast(x * 3, np.int32), (X * 3).astype(np.int32)),
    "identity": (lambda x: x, X),
    "constant output": (lambda x: constant(W) * 2, W * 2),
}


@pytest.mark.parametrize("name", TWINS)
def test_op_means_what_its_numpy_twin_means(name):
    build, expected = TWINS[name]
    for result in both_ways(build, X, ("n", 24)):
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5, strict=True)


EDGES = [0.0, -0.0, 1e-40, 1e-20, 88.7, 88.8, -87, -103, -200, 1e8, math.inf, -math.inf, math.nan]
GRID = np.concatenate([np.linspace(-20, 20, 4001), np.geomspace(1e-6, 1e5, 999), EDGES]).astype("f")
erfc = np.vectorize(math.erfc)
FUNCTIONS = {  # The exact function, and the relative and absolute error allowed.
    "exp": (np.exp, 4e-7, 2e-45),
    "log": (np.log, 1e-7, 0),
    "sin": (np.sin, 1e-7, 3e-8),
    "cos": (np.cos, 1e-7, 3e-8),
    "tanh": (np.tanh, 6e-7, 0),
    "floor": (np.floor, 0, 0),
    "relu": (lambda x: np.maximum(x, 0), 0, 0),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 5e-7, 1e-38),
    "gelu": (lambda x: np.where(x == -np.inf, 0, x * erfc(-x / 2**0.5) / 2), 1.2e-7, 3e-7),
}


def test_functions_keep_their_error_bounds(target):
    g = rt.Graph()
    x = g.input("x", ["n"])
    for name in FUNCTIONS:
        g.output(name, getattr(ops, name)(x))
    results = rt.compile(g).run(x=GRID)
    for name, (exact, rtol, atol) in FUNCTIONS.items():
        with np.errstate(all="ignore"):
            expected = exact(GRID.astype(np.float64))
            expected = np.where(np.isinf(expected.astype("f")), expected * np.inf, expected)
        np.testing.assert_allclose(results[name], expected, rtol, atol, err_msg=name)


def test_integer_division_follows_numpy_and_never_traps(target):
    edges = np.array([-(2**31), -7, -1, 0, 1, 3, 7, 2**31 - 1], np.int32)
    with np.errstate(all="ignore"):
        expected = np.concatenate([edges[:, None] // edges, edges[:, None] % edges])
    for result in both_ways(
        lambda x: ops.concat([x[:, None] // x, x[:, None] % x]), edges, [8], "i32"
    ):
        np.testing.assert_array_equal(result, expected)


def test_casting_to_integers_saturates(target):
    x = np.array([-1e20, -2.7, 2.7, 1e20, np.nan], np.float32)
    for result in both_ways(lambda x: ops.cast(x, "i32"), x, ["n"]):
        assert result.tolist() == [-(2**31), -2, 2, 2**31 - 1, 0]


@pytest.mark.parametrize("precision", ["f32", "int16", "int8"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.sampled(2)
def test_nan_stays_nan_and_stays_in_its_row(target, precision, poison):
    g = rt.Graph()
    hidden = ops.mul_mat(constant(W), g.input("x", ("n", 24)))
    g.output("y", ops.max(ops.soft_max(ops.gelu(ops.relu(ops.norm(hidden)))), axis=1))
    x = X.copy()
    x[2, 5] = poison
    assert np.isnan(rt.compile(g, precision).run(x=x)["y"]).tolist() == [n == 2 for n in range(7)]


REFUSALS = {
    r"mul_mat\(f32\[5, 3\], f32\[n, 24\]\) at .*test_ops.py:\d+: .* 3 and 24": lambda x: (
        ops.mul_mat(constant(W[:, :3]), x)
    ),
    "do not broadcast": lambda x: x + constant(X),
    "same number of elements": lambda x: ops.reshape(x, ("n", 25)),
    "no axis 2": lambda x: ops.sum(x, axis=2),
    "each of the 2 axes": lambda x: ops.permute(x, (0, 0)),
    "out of range": lambda x: x[:, 24],
    "too many indices": lambda x: x[0, 0, 0],
    "steps of 2": lambda x: x[::2],
    "i32 ids": lambda x: ops.get_rows(x, x),
    "must be bool": lambda x: ops.where(x, x, x),
    "differ only in axis": lambda x: ops.concat([x, x[:, :3]], 0),
    "ops.mul_mat": lambda x: x @ W.T,
    "ops.get_rows": lambda x: x[[0, 1]],
    "n is not known": lambda x: x / x.shape[0] ** 0.5,
    "not str": lambda x: x + "n",
    "not ndarray": lambda x: ops.soft_max(X),
    "no value while building": lambda x: x if x > 0 else -x,
    "no input has the length 'm'": lambda x: ops.arange("m"),
    "another graph's input": lambda x: rt.Graph().input("x", ("n", 24)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_wrong_graphs_are_refused_while_building(message):
    g = rt.Graph()
    with pytest.raises(rt.GraphError, match=message):
        g.output("y", REFUSALS[message](g.input("x", ("n", 24))))


def test_the_axes_of_a_mean_may_be_an_iterator():
    for found in both_ways(lambda x: ops.mean(x, reversed([0, 1])), X, ("n", 24)):
        np.testing.assert_allclose(found, X.mean(), atol=1e-6)
