"""Each op's gradient against finite differences, interpreted and compiled."""

import numpy as np
import pytest
from guarded import run_guarded

import graphrt as rt
from graphrt import ops
from graphrt.graph.op import REGISTRY, Op, is_foreign
from graphrt.graph.tensor import ancestry
from graphrt.ops.training import Noise
from graphrt.passes.differentiate import gradient_terms, total
from graphrt.passes.precision import round_changing_weights
from graphrt.runtime.memory import Block
from graphrt.runtime.pool import Crew

N, WIDTH = 5, 6
UNARY = [
    "abs",
    "cont",
    "cos",
    "cumsum",
    "exp",
    "floor",
    "gelu",
    "in_place",
    "log_soft_max",
    "norm",
    "relu",
    "rms_norm",
    "sigmoid",
    "silu",
    "sin",
    "soft_max",
    "tanh",
]
# Each takes x [n, 6], y [6] and ids [n].
CASES = {name: lambda x, y, ids, name=name: getattr(ops, name)(x * y) for name in UNARY} | {
    "arithmetic": lambda x, y, ids: -(x + y) * (x - y[:1]) / (x * x + 1),
    "log and sqrt": lambda x, y, ids: ops.log(x * x + 1) * ops.sqrt(y * y + 1),
    "choices": lambda x, y, ids: ops.where(
        ids[:, None] > 1, ops.maximum(x, y), ops.minimum(x, 0.1)
    ),
    "cast": lambda x, y, ids: ops.numbers.Cast("f32")(x) * ops.cast(y, "i32"),
    "sums": lambda x, y, ids: ops.sum(x * y, 0) * ops.mean(x, 1, keepdims=True),
    "extremes": lambda x, y, ids: ops.max(x * y, 0) * ops.min(x, 1, keepdims=True),
    "views": lambda x, y, ids: ops.permute(ops.reshape(x * y, ("n", 2, 3)), (2, 0, 1))[1:, 1:-1],
    "steps": lambda x, y, ids: x[::-1, 1::2] * y[::-2] + x[0, :3] + x[-1:, 3:],
    "broadcast": lambda x, y, ids: ops.broadcast_to(y, (2, "n", 6)) * x,
    "concat": lambda x, y, ids: ops.concat([ops.concat([x, y[None], x * x])] * 2, -1),
    "get_rows": lambda x, y, ids: x[ids] * y[ids[:, None] + ops.arange(2)][:, 1:],
    "gather": lambda x, y, ids: (
        ops.gather(x * y, ids[:, None] + ops.arange(2))[:, :1] * ops.gather(x, ids[:, None], 0)
    ),
    "mul_mat": lambda x, y, ids: ops.mul_mat(
        ops.reshape(y, (2, 3)), ops.mul_mat(x[:3], x * ops.reshape(y, (6, 1, 1)))
    ),
    "relative": lambda x, y, ids: ops.relative_mul_mat(ops.concat([x, x[1:] * y]), x[None]),
}


def build(names):
    g = rt.Graph()
    sources = g.input("x", ["n", WIDTH]), g.input("y", [WIDTH])
    ids = g.input("ids", ["n"], "i32")
    for name in names:
        loss = ops.sum(ops.sin(CASES[name](*sources, ids) + 0.3))
        g.output(f"{name} loss", loss)
        terms = list(gradient_terms(loss, sources))
        for source in sources:
            g.output(
                f"{name} {source.op.label}", sum((t for x, t in terms if x is source), source * 0)
            )
    return g


def inputs(seed=0):
    random = np.random.default_rng(seed)
    return {
        "x": np.float32(random.normal(size=(N, WIDTH))),
        "y": np.float32(random.normal(size=WIDTH)),
        "ids": [3, 0, 3, 1, 4],
    }


@pytest.mark.parametrize("name", CASES)
def test_gradients_match_finite_differences(name):
    g, given, step = build([name]), inputs(), 1e-3
    found, forward = rt.interpret(g, **given), g.tap(f"{name} loss")
    for key in "xy":
        wanted = np.zeros(given[key].shape)
        for place in np.ndindex(wanted.shape):
            for sign in (1, -1):
                (moved := given[key].copy())[place] += sign * step
                wanted[place] += (
                    sign
                    * rt.interpret(forward, **given | {key: moved})[f"{name} loss"]
                    / (2 * step)
                )
        np.testing.assert_allclose(found[f"{name} {key}"], wanted, atol=5e-3, rtol=5e-3)


def test_every_op_that_can_be_differentiated_is_tested():
    used = {type(x.op) for x in ancestry(build(CASES).outputs.values())}
    ours = {kind for kind in REGISTRY.values() if kind.version and not is_foreign(kind)}
    assert {kind for kind in ours if kind.gradient is not Op.gradient} <= used
    assert {kind.name for kind in ours if kind.gradient is Op.gradient} == {
        "input", "state", "constant", "parameter", "literal", "arange",  # They have no inputs.
        "less", "less_equal", "equal", "not_equal", "logical_and", "logical_or", "logical_not",
        "floor_div", "mod",  # These give no floats.
        "widen", "decode", "rescale", "mul_mat_id",  # And these are for constants.
    }  # fmt: skip


@pytest.mark.slow
def test_compiled_gradients_match_interpreted():
    g, batch = (
        build([*list(CASES)[len(UNARY) + 4 :], "gelu", "norm", "log_soft_max", "cumsum"]),
        [inputs(0), inputs(1)],
    )
    for given, found in zip(batch, run_guarded(g, batch)[0], strict=True):
        for name, wanted in rt.interpret(g, **given).items():
            np.testing.assert_allclose(found[name], wanted, atol=1e-4, rtol=1e-4, err_msg=name)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("rounds", "width"), [(False, 384), (True, 278)])
def test_totals_sum_a_batch_alike_on_any_threads(target, rounds, width):
    random, g = np.random.default_rng(0), rt.Graph()
    shapes = {"table": (9, width), "w": (61, width), "bias": (61,), "gain": ()}
    p = {
        name: g.parameter(name, np.array(random.normal(size=x) / 9, "f4"))
        for name, x in shapes.items()
    }
    loss = (
        ops.tanh(ops.mul_mat(p["w"], p["table"][g.input("ids", ["n"], "i32")]) + p["bias"])
        * p["gain"]
    )
    for number, (x, term) in enumerate(gradient_terms(loss, p.values())):
        g.output(x.op.label, total(term, number))
    batch = [{"ids": random.integers(0, 9, n).tolist()} for n in (1, 300, 22)]
    program, results = rt.compile(round_changing_weights(g) if rounds else g).executable, []
    for threads in (1, 3):
        results.append({name: np.ones(shape, "f4") for name, shape in shapes.items()})
        program.run(
            *program.gather(batch),
            Crew(threads),
            range(3),
            {n: [Block.of(x)] for n, x in results[-1].items()},
        )
    np.testing.assert_equal(*results)
    for name, found in results[0].items():
        wanted = 1 + sum(rt.interpret(g, **each)[name] for each in batch)
        np.testing.assert_allclose(
            found, wanted, atol=(1e-3 if rounds else 2e-5) * abs(wanted).max()
        )


def test_noise_is_uniform_unrelated_and_repeatable():
    g = rt.Graph()
    seed, site = (g.input(name, (), "i32") for name in ("seed", "site"))
    g.output("noise", Noise((3, 200, 203))(seed, site))
    program = rt.compile(g)
    a, b, c = (program.run(seed=x, site=y)["noise"] for x, y in ((1, 0), (2, 0), (1, 1)))
    np.testing.assert_array_equal(a, rt.interpret(g, seed=1, site=0)["noise"])
    np.testing.assert_allclose(np.histogram(a, 10, (-(2**31), 2**31))[0] / a.size, 0.1, atol=0.004)
    others = [b, c, *(np.roll(a, 1, axis) for axis in range(3))]
    assert abs(np.corrcoef([x.ravel() for x in (a, *others)])[0, 1:]).max() < 0.012
