"""Boxes in Graphviz's language, and its layout of them."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from graphrt.drawing.boxes import Box, printable

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
_POINTS_PER_INCH = 72
_LONGEST_LINE = 2000  # Graphviz refuses a string of more than 16 KiB.


def dot(boxes: Sequence[Box]) -> str:
    lines = ["digraph {", '  node [shape=box, style=rounded, fontname="monospace", fontsize=10];']
    for box in boxes:
        texts = (printable(line)[:_LONGEST_LINE].translate(_ESCAPES) for line in box.lines)
        label = "\\n".join(texts)
        lines.append(f'  {box.key} [label="{label}"];')
        lines += [f"  {source} -> {box.key};" for source in box.sources]
    return "\n".join([*lines, "}"])


def lay_out(
    sizes: Mapping[int, tuple[float, float]],
    arrows: Iterable[tuple[int, int]],
    frames: Sequence[Iterable[int]],
) -> dict[str, Any]:
    """Rectangles as [left, top, width, height], and arrows as Bézier points and then the tip.

    Graphviz sees only numbers: no user's text, and so no need of fonts.
    """
    import pygraphviz

    graph = pygraphviz.AGraph(directed=True, ranksep=0.28, nodesep=0.3, nslimit=20)
    graph.node_attr.update(shape="box", fixedsize=True, label="")
    for number, (width, height) in sizes.items():
        graph.add_node(number, width=width / _POINTS_PER_INCH, height=height / _POINTS_PER_INCH)
    graph.add_edges_from(arrows, arrowsize=0.6)
    for number, members in enumerate(frames):
        graph.add_subgraph(list(members), name=f"cluster{number}", margin=40)
    placed = json.loads(graph.draw(format="json0", prog="dot"))
    _, _, width, height = _numbers(placed["bb"])
    objects = {each["name"]: each for each in placed.get("objects", ())}
    names = {each["_gvid"]: name for name, each in objects.items()}

    def point(text: str) -> tuple[float, float]:
        x, y = _numbers(text.removeprefix("e,"))
        return x, round(height - y, 2)  # Graphviz counts upwards.

    def rectangle(number: int) -> list[float]:
        (x, y), (across, down) = point(objects[str(number)]["pos"]), sizes[number]
        return [x - across / 2, y - down / 2, across, down]

    def frame(number: int) -> list[float]:
        left, bottom, right, top = _numbers(objects[f"cluster{number}"]["bb"])
        return [left, height - top, right - left, top - bottom]

    def arrow(edge: dict[str, Any]) -> dict[str, Any]:
        tip, *points = map(point, edge["pos"].split())
        return {"ends": [int(names[edge[end]]) for end in ("tail", "head")], "path": [*points, tip]}

    return {
        "size": [width, height],
        "boxes": {number: rectangle(number) for number in sizes},
        "frames": [frame(number) for number in range(len(frames))],
        "arrows": [arrow(edge) for edge in placed.get("edges", ())],
    }


def _numbers(text: str) -> list[float]:
    return [float(part) for part in text.split(",")]
