"""Run a graph op by op in NumPy. This defines what a compiled program must compute."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from graphrt.errors import InputError
from graphrt.graph.graph import Graph, check_graph
from graphrt.graph.op import DTYPES, Array
from graphrt.graph.signature import Signature
from graphrt.graph.sources import Input
from graphrt.graph.tensor import Tensor, ancestry


def interpret(graph: Graph, /, **inputs: Any) -> dict[str, Array]:
    """The graph's outputs for one sequence. State goes in and comes out by name."""
    graph = check_graph(graph).select(None)
    signature = Signature.of(graph)
    arrays, lengths = signature.bind(inputs)
    if problem := signature.unmet(lengths):
        raise InputError(problem)
    results = dict(compute(graph.outputs.values(), arrays, lengths))
    return {name: results[tensor].copy() for name, tensor in graph.outputs.items()}


def compute(
    tensors: Iterable[Tensor], inputs: Mapping[str, Array], lengths: Mapping[str, int]
) -> Iterator[tuple[Tensor, Array]]:
    """Each tensor with its value, as it becomes known. Values are dropped after their last use."""
    wanted = set(tensors)
    nodes = ancestry(wanted)
    last_reader = {x: node for node in nodes for x in (node, *node.inputs)}
    values: dict[Tensor, Array] = {}
    for node in nodes:
        with np.errstate(all="ignore"):  # Infinity and NaN are results, as in compiled code.
            if isinstance(node.op, Input):
                result = inputs[node.op.label]
            else:
                result = node.op.bound(lengths).reference(*(values[x] for x in node.inputs))
            values[node] = np.asarray(result, DTYPES[node.dtype])
        if node in wanted:
            yield node, values[node]
        for tensor in {node, *node.inputs}:
            if last_reader[tensor] is node:
                del values[tensor]
