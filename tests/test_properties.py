"""Compiled against interpreted, on random graphs. GRAPHRT_TEST_GRAPHS sets how many per target."""

import os
import zlib

import numpy as np
import pytest
from guarded import run_guarded
from random_graphs import RandomGraph

import graphrt as rt

TOLERANCES = {"f32": 1e-4, "int16": 5e-3, "int8": 0.15}


@pytest.mark.parametrize("number", range(int(os.environ.get("GRAPHRT_TEST_GRAPHS", "30"))))
def test_compiled_matches_interpreted(target, number):
    case = RandomGraph(zlib.crc32(f"{target} {number}".encode()))
    precision = list(TOLERANCES)[number % len(TOLERANCES)]
    batch = case.batch()
    try:
        expected = [rt.interpret(case.graph, **item) for item in batch]
    except rt.InputError as error:  # Slices of slices can need more than the shortest length.
        assert ">= 0" in str(error)
        with pytest.raises(rt.InputError, match=">= 0"):
            rt.compile(case.graph).run_batch(batch)
        return
    fenced, ordinary = run_guarded(case.graph, batch, precision)
    for wanted, first, second in zip(expected, fenced, ordinary, strict=True):
        for name, value in wanted.items():
            limit = TOLERANCES[precision] * max(1, np.abs(value).max(initial=0))
            np.testing.assert_allclose(first[name], value, rtol=0, atol=limit, strict=True)
            np.testing.assert_array_equal(first[name], second[name], strict=True)
