"""A graph as text, one node to a line."""

from __future__ import annotations

from graphrt.graph.graph import Graph
from graphrt.graph.sizes import spell
from graphrt.graph.sources import Source


def describe(graph: Graph) -> str:
    numbers = {node: f"%{number}" for number, node in enumerate(graph.nodes())}
    lines = []
    for node, number in numbers.items():
        if isinstance(node.op, Source):
            arguments = [repr(node.op.label)]
        else:
            arguments = [numbers[operand] for operand in node.inputs]
            arguments += [
                f"{name}={spell(value) if isinstance(value, tuple) else value}"
                for name, value in node.op.attributes.items()
            ]
        lines.append(f"{number} = {node.op.name}({', '.join(arguments)}) : {node.type}")
    for name, tensor in graph.outputs.items():
        verb = "update" if name in graph.states else "output"
        lines.append(f"{verb} {name!r} = {numbers[tensor]}")
    lines += [f"entry {name!r} gives {list(outputs)}" for name, outputs in graph.entries.items()]
    return "\n".join(lines)
