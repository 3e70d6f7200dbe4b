"""Compiled against interpreted, on random graphs.

GRAPHRT_TEST_GRAPHS sets how many there are for each target, precision and feature.
"""

import os
import zlib

import numpy as np
import pytest
from guarded import run_guarded
from random_graphs import RandomGraph

import graphrt as rt
from graphrt.simd.targets import host_targets

TOLERANCES = {"f32": 1e-4, "int16": 5e-3, "int8": 0.15}
GRAPHS = int(os.environ.get("GRAPHRT_TEST_GRAPHS", 1 if len(host_targets()) > 3 else 2))


def check(found, wanted, precision):
    assert found.keys() == wanted.keys()
    for name, value in wanted.items():
        limit = TOLERANCES[precision] * max(1, np.abs(value).max(initial=0))
        np.testing.assert_allclose(found[name], value, 0, limit, err_msg=name, strict=True)


@pytest.mark.sampled(6)
@pytest.mark.parametrize("number", range(GRAPHS))
@pytest.mark.parametrize("feature", ["attention", "state", "experts", "quantised"])
@pytest.mark.parametrize("precision", TOLERANCES)
def test_compiled_matches_interpreted(target, precision, feature, number):
    case = RandomGraph(zlib.crc32(f"{target} {precision} {feature} {number}".encode()), feature)
    graph, batch = case.graph, case.batch()
    try:
        expected = [rt.interpret(graph, **item) for item in batch]
    except rt.InputError as error:  # Slices of slices can need more than the shortest length.
        assert ">= 0" in str(error)
        with pytest.raises(rt.InputError, match=">= 0"):
            rt.compile(graph).run_batch(batch)
        return
    program = rt.compile(graph, precision, threads=3)
    results = run_guarded(graph, batch, precision, program=program)
    for wanted, fenced, ordinary in zip(expected, *results, strict=True):
        check(fenced, wanted, precision)
        for name in wanted.keys() - graph.states:
            np.testing.assert_array_equal(fenced[name], ordinary[name], strict=True)

    if graph.states:  # The program carries it from one run to the next.
        fresh = [{k: x for k, x in item.items() if k not in graph.states} for item in batch]
        results = program.run_batch(fresh)
        for item, before, found, state in zip(fresh, expected, results, program.state, strict=True):
            carried = {name: before[name] for name in graph.states}
            check(found | state, rt.interpret(graph, **item, **carried), precision)
