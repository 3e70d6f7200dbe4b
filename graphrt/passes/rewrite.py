"""Rebuild a graph node by node. Every graph-to-graph pass is a rule for this one walk."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from graphrt.graph.graph import Graph
from graphrt.graph.tensor import Tensor

Users = Mapping[Tensor, list[Tensor | None]]
Rebuilt = Mapping[Tensor, Tensor]
# Looks at a node of the old graph, and builds on what the nodes before it have become.
Rule = Callable[[Tensor, Rebuilt], Tensor | None]


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """Replace the nodes for which `rule` has something better. Equal nodes become one."""
    new: dict[Tensor, Tensor] = {}
    canonical: dict[str, Tensor] = {}
    for node in graph.nodes():
        result = rule(node, new)
        if result is None:
            result = Tensor(node.op, [new[x] for x in node.inputs]) if node.inputs else node
        new[node] = _adopt(result, node.origin, canonical)
        if node.names and new[node].inputs and new[node].type == node.type:
            new[node].names += node.names
    rewritten = graph.with_outputs({name: new[tensor] for name, tensor in graph.outputs.items()})
    rewritten.rebuilt = new
    return rewritten


def _adopt(tensor: Tensor, origin: str, canonical: dict[str, Tensor]) -> Tensor:
    if tensor.key not in canonical:
        if tensor.inputs:
            tensor = Tensor(tensor.op, [_adopt(x, origin, canonical) for x in tensor.inputs])
            tensor.origin = origin
        canonical[tensor.key] = tensor
    return canonical[tensor.key]


def sole_user(tensor: Tensor, users: Users) -> Tensor | None:
    return users[tensor][0] if len(users[tensor]) == 1 else None
