"""A graph's nodes as boxes."""

from __future__ import annotations

from graphrt.drawing.boxes import Box, Fact
from graphrt.graph.graph import Graph
from graphrt.graph.origin import brief, source_line
from graphrt.graph.sources import Input, Source, Stored
from graphrt.graph.tensor import Tensor
from graphrt.graph.text import attributes, line, stored_in


def node_boxes(graph: Graph, *, constants: bool = False) -> dict[Tensor, Box]:
    """Unless `constants` are asked for, they are named in their readers' boxes instead."""
    numbers, users, outputs = graph.numbers(), graph.users(), set(graph.outputs.values())
    keys = {
        node: f"n{number}"
        for node, number in numbers.items()
        if constants or node in outputs or (node.varies and not isinstance(node.op, Stored))
    }

    def mention(label: str, x: Tensor) -> Fact:
        if x in keys:
            return Fact(label, f"%{numbers[x]} {x.op.name} : {x.type}", keys[x])
        return Fact(label, f"{summary(x)} : {x.type}")

    boxes = {}
    for node, key in keys.items():
        own = [node.op.label] if isinstance(node.op, Source) else []
        names = [*own, *node.names, *(name for name, x in graph.outputs.items() if x is node)]
        unseen = [summary(x, short=True) for x in node.inputs if x not in keys]
        facts = [Fact("node", line(node, numbers, origins=False)), Fact("shape", str(node.type))]
        facts += [Fact("name", name) for name in names]
        facts += [Fact("source", brief(node.origin))]
        facts += [Fact("", code) for code in [source_line(node.origin)] if code]
        facts += [mention("reads", x) for x in node.inputs]
        facts += [mention("read by", x) for x in dict.fromkeys(users[node]) if x is not None]
        boxes[node] = Box(
            key,
            [node.op.name, str(node.type), *unseen, *names],
            "input" if isinstance(node.op, Input) else node.op.family,
            [keys[x] for x in node.inputs if x in keys],
            (node.op.name, node.type, node.origin, *attributes(node), *own),
            facts,
        )
    return boxes


def summary(constant: Tensor, short: bool = False) -> str:
    """What a constant is made from."""
    if isinstance(number := constant.op.attributes.get("value"), int | float):
        return f"{number:.6g}"
    first, *rest = dict.fromkeys(stored_in(constant) or ["constant"])
    return f"{first} +{len(rest)}" if short and rest else ", ".join([first, *rest])
