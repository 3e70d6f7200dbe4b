"""Block encodings, against the `gguf` package: decoding, lookups and products on every target."""

import gguf
import numpy as np
import pytest
from guarded import run_guarded
from random_graphs import random_blocks

import graphrt as rt
from graphrt import ops
from graphrt.graph.encodings import ENCODINGS
from graphrt.ops.stored import weights

KNOWN = [name for name in ENCODINGS if not name.endswith("_old")]
TOLERANCES = {"f32": 2e-6, "int16": 1e-4, "int8": 2e-2}


def expected(name, blocks):
    if name in KNOWN:
        return gguf.dequantize(blocks, gguf.GGMLQuantizationType[name.upper()])
    fields = [("d", "f4"), *[("m", "f4")] * (name == "q4_1_old"), ("q", "u1", 16)]
    old = blocks.view(fields).reshape(-1)
    codes = np.stack([old["q"] & 15, old["q"] >> 4], axis=-1).reshape(-1, 32).astype("f4")
    d = old["d"][:, None]
    values = d * codes + old["m"][:, None] if name == "q4_1_old" else d * (codes - 8)
    return values.reshape(len(blocks), -1)


@pytest.mark.parametrize("name", ENCODINGS)
def test_numpy_decodes_exactly(name):
    blocks = random_blocks(name, 5, 512)
    np.testing.assert_array_equal(ENCODINGS[name].decode(blocks), expected(name, blocks))


@pytest.mark.sampled(4)
@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", ENCODINGS)
def test_kernels_match_the_decoded_weights(target, name, precision):
    width = 3 * ENCODINGS[name].size
    blocks, random = random_blocks(name, 75, width), np.random.default_rng(1)
    g, w, table = rt.Graph(), weights("w", blocks, name), expected(name, blocks)
    g.output("rows", ops.get_rows(w, g.input("ids", ["n"], "i32")))
    g.output("product", ops.mul_mat(w, g.input("x", ["n", width])) + 1)
    batch = [
        {"ids": random.integers(0, 75, n), "x": random.normal(0.5, 1, (n, width))} for n in (1, 9)
    ]
    program = rt.compile(g, precision, threads=3)
    assert any(np.shares_memory(x, blocks) for x in program.executable.shared.values())
    assert all(x.nbytes <= blocks.nbytes for x in program.executable.shared.values())
    guarded, ordinary = run_guarded(g, batch, precision, program=program)
    for inputs, found, again in zip(batch, guarded, ordinary, strict=True):
        np.testing.assert_array_equal(found["rows"], table[inputs["ids"]])
        wanted = inputs["x"] @ table.T.astype("f8")
        error = np.linalg.norm(found["product"] - 1 - wanted) / np.linalg.norm(wanted)
        assert error < TOLERANCES[precision] + 1e-7 / np.sqrt(np.mean(wanted**2))
        for other in (again, program.run(**inputs)):
            np.testing.assert_array_equal(found["product"], other["product"])


@pytest.mark.sampled(2)
@pytest.mark.parametrize("precision", TOLERANCES)
def test_sums_are_exact_at_the_extremes(precision, target):
    blocks = np.tile(np.array([0, 0x3C, *[0x80] * 16, *[0x7F] * 16], "u1"), (64, 8))  # Unit 1.
    g = rt.Graph()
    g.output("y", ops.mul_mat(weights("w", blocks, "q8_0"), g.input("x", ["n", 256])))
    x = np.array([[1] * 256, [-1] * 256, ([-1] * 16 + [1] * 16) * 8], "f4")
    found = rt.compile(g, precision).run(x=x)["y"]
    np.testing.assert_allclose(found, x @ expected("q8_0", blocks).T, rtol=1e-6)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("precision", TOLERANCES)
def test_nan_stays_in_its_row_and_every_stage_can_be_interpreted(precision):
    g, blocks = rt.Graph(), random_blocks("q4_1", 64, 64)
    g.output("y", ops.mul_mat(weights("w", blocks, "q4_1"), g.input("x", ["n", 64])))
    x = np.random.default_rng(0).normal(size=(3, 64)).astype("f4")
    x[1, 40] = np.nan
    found = rt.compile(g, precision).run(x=x)["y"]
    assert np.isnan(found[1]).all() and np.isfinite(found[::2]).all()
    last = rt.inspect(g, precision=precision).stage("scheduled")
    np.testing.assert_allclose(found[::2], rt.interpret(last, x=x)["y"][::2], atol=1e-5)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", ["q2_k", "q3_k", "q4_0", "f16"])
def test_rows_meet_the_matrices_that_they_choose(name, precision):
    random, g = np.random.default_rng(2), rt.Graph()
    stack = (
        random.normal(size=(5, 70, 256)).astype("f2")
        if name == "f16"
        else random_blocks(name, 350, 256).reshape(5, 70, -1)
    )
    table = stack.astype("f8") if name == "f16" else expected(name, stack).astype("f8")
    x, choices = g.input("x", ["n", 2, 256]), g.input("choices", ["n", 2], "i32")
    g.output("stack", ops.mul_mat_id(weights("w", stack, name), x, choices))
    g.output(
        "list", ops.mul_mat_id([weights("w", each, name) for each in stack], x[:, :1], choices) * 2
    )
    batch = [
        {"x": random.normal(size=(n, 2, 256)), "choices": random.integers(1, 4, (n, 2))}
        for n in (1, 250)
    ]
    for inputs, found in zip(batch, run_guarded(g, batch, precision)[0], strict=True):
        for key, rows in (("stack", inputs["x"]), ("list", 2 * inputs["x"][:, [0, 0]])):
            wanted = np.einsum("nkod,nkd->nko", table[inputs["choices"]], rows)
            assert np.linalg.norm(found[key] - wanted) < TOLERANCES[precision] * np.linalg.norm(
                wanted
            )
    with pytest.raises(rt.InputError, match="id 5 is outside"):
        rt.compile(g, precision).run(x=batch[0]["x"], choices=[[0, 5]])
