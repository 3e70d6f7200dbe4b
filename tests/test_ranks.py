"""Choosing the best few of a row."""

import numpy as np
import pytest

import graphrt as rt
from graphrt.blocks import top_k


def choosing(size, count):
    graph = rt.Graph()
    graph.output("best", top_k(graph.input("scores", [size]), count))
    return graph


@pytest.mark.parametrize("count", [6, 4, 0, -1, 1.5, float("nan"), True, None])
def test_an_impossible_count_is_refused(count):
    with pytest.raises(rt.GraphError, match="top_k"):
        choosing(3, count)


def test_a_sequence_must_have_enough_scores_and_nan_takes_one_place():
    graph = choosing("n", 3)
    program = rt.compile(graph)
    for run in (program.run, lambda **inputs: rt.interpret(graph, **inputs)):
        assert run(scores=[1, 3, 2])["best"].tolist() == [1, 2, 0]
        assert run(scores=[1, 3, np.nan, 3])["best"].tolist() == [2, 1, 3]
        with pytest.raises(rt.InputError):
            run(scores=[1, 3])
