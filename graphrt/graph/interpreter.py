"""Run a graph op by op in NumPy. This defines what a compiled program must compute."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from graphrt.errors import GraphError, InputError, NoMemoryError
from graphrt.graph.graph import Graph, check_graph
from graphrt.graph.op import DTYPES, Array
from graphrt.graph.origin import blaming
from graphrt.graph.signature import Signature
from graphrt.graph.sizes import evaluate, spell
from graphrt.graph.sources import Input
from graphrt.graph.tensor import Tensor, ancestry


def interpret(graph: Graph, /, **inputs: Any) -> dict[str, Array]:
    """The graph's outputs for one sequence. State goes in and comes out by name."""
    graph = check_graph(graph).select(None)
    signature = Signature.of(graph)
    with refusing_excess():
        arrays, lengths = signature.bind(inputs)
        if problem := signature.unmet(lengths):
            raise InputError(problem)
        results = dict(compute(graph.outputs.values(), arrays, lengths))
        return {name: results[tensor].copy() for name, tensor in graph.outputs.items()}


@contextmanager
def refusing_excess() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise NoMemoryError(f"this needs more memory than is free ({error})") from error


def compute(
    tensors: Iterable[Tensor],
    inputs: Mapping[str, Array],
    lengths: Mapping[str, int],
    given: Mapping[Tensor, Array] = {},
) -> Iterator[tuple[Tensor, Array]]:
    """Each tensor with its value, as it becomes known. Values are dropped after their last use.

    The readers of a tensor in `given` see that value in place of the one worked out.
    """
    wanted = set(tensors)
    nodes = ancestry(wanted)
    last_reader = {x: node for node in nodes for x in (node, *node.inputs)}
    values: dict[Tensor, Array] = {}
    for node in nodes:
        if isinstance(node.op, Input):
            result = inputs[node.op.label]
        else:
            result = _apply(node, [values[x] for x in node.inputs], lengths)
        if node in wanted:
            yield node, result
        values[node] = given.get(node, result)
        for tensor in {node, *node.inputs}:
            if last_reader[tensor] is node:
                del values[tensor]


def _apply(node: Tensor, operands: list[Array], lengths: Mapping[str, int]) -> Array:
    who = f"reference of {node.op.name}, used at {node.origin},"
    with blaming(who), np.errstate(all="ignore"):  # NaN is a result, as in compiled code.
        result = np.asarray(node.op.bound(lengths).reference(*operands), DTYPES[node.dtype])
    if result.shape != tuple(evaluate(dim, lengths) for dim in node.shape):
        raise GraphError(f"{who} gave {spell(result.shape)}, but its type is {node.type}")
    return result
