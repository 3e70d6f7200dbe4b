"""Boxes in Graphviz's language, and its layout of them."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from graphrt.drawing.boxes import Box, printable
from graphrt.errors import Error

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
_POINTS_PER_INCH = 72
_LONGEST_LINE = 2000  # Graphviz refuses a string of more than 16 KiB.
_LAY_OUT = """
import sys
sys.path[:] = sys.argv[1:]
import pygraphviz
sys.stdout.buffer.write(pygraphviz.AGraph(string=sys.stdin.read()).draw(format="json0", prog="dot"))
"""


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
    lines = ["ranksep=0.28", "nodesep=0.3", "nslimit=20", "edge [arrowsize=0.6]"]
    lines.append('node [shape=box, fixedsize=true, label=""]')
    for number, size in sizes.items():
        across, down = (points / _POINTS_PER_INCH for points in size)
        lines.append(f"{number} [width={across:f}, height={down:f}]")
    lines += [f"{tail} -> {head}" for tail, head in arrows]
    for number, members in enumerate(frames):
        lines.append(f"subgraph cluster{number} {{margin=40; {' '.join(map(str, members))}}}")
    placed = _run_graphviz(f"strict digraph {{{'; '.join(lines)}}}")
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


def _run_graphviz(source: str) -> Any:
    """In a process of its own, since Graphviz may take minutes and cannot be interrupted."""
    if getattr(sys, "frozen", False) or not sys.executable:  # There is no Python to start.
        import pygraphviz

        return json.loads(pygraphviz.AGraph(string=source).draw(format="json0", prog="dot"))
    command = [sys.executable, "-P", "-c", _LAY_OUT, *map(str, sys.path)]
    done = subprocess.run(command, input=source.encode(), capture_output=True)
    if done.returncode:
        *_, why = f"status {done.returncode}", *done.stderr.decode(errors="replace").splitlines()
        raise Error(f"Graphviz could not lay the page out ({why}); write .dot or text instead")
    return json.loads(done.stdout)


def _numbers(text: str) -> list[float]:
    return [float(part) for part in text.split(",")]
