"""A line chart as SVG."""

from __future__ import annotations

import html
import math
from collections.abc import Mapping, Sequence

_COLOURS = ("#1f77b4", "#d62728", "#2ca02c", "#ff7f0e", "#9467bd", "#8c564b")
_LEFT, _TOP, _WIDTH, _HEIGHT, _MOST_POINTS = 60, 20, 560, 320, 200
Points = Sequence[tuple[float, float]]


def curves(lines: Mapping[str, Points], across: str, up: str) -> str:
    """Both axes start at 0. A long line is drawn as the means of runs of its points."""
    lines = {name: _thinned(points) for name, points in lines.items() if points}
    xs, ys = (
        _ticks(max(point[axis] for each in lines.values() for point in each)) for axis in (0, 1)
    )

    def place(x: float, y: float) -> tuple[float, float]:
        return round(_LEFT + x / xs[-1] * _WIDTH, 1), round(_TOP + (1 - y / ys[-1]) * _HEIGHT, 1)

    def text(x: float, y: float, words: str, anchor: str = "end", colour: str = "#333") -> str:
        style = f'text-anchor="{anchor}" fill="{colour}"'
        return f'<text x="{x}" y="{y}" {style}>{html.escape(words)}</text>'

    def line(points: Points, colour: str) -> str:
        path = " ".join("{},{}".format(*place(*point)) for point in points)
        return f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-linecap="round"/>'

    parts = [
        line([(0, y), (xs[-1], y)], "#ddd") + text(_LEFT - 6, place(0, y)[1] + 4, f"{y:g}")
        for y in ys
    ]
    parts += [text(place(x, 0)[0], _TOP + _HEIGHT + 18, f"{x:g}", "middle") for x in xs]
    parts += [
        text(_LEFT + _WIDTH / 2, _TOP + _HEIGHT + 38, across, "middle"),
        text(_LEFT + 6, 14, up, "start"),
    ]
    for number, (name, points) in enumerate(lines.items()):
        colour = _COLOURS[number % len(_COLOURS)]
        parts += [
            line([points[0], *points], colour),
            text(_LEFT + _WIDTH - 6, _TOP + 18 * (number + 1), name, colour=colour),
        ]
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 390" font-family="sans-serif" '
        'font-size="13" stroke-width="1.5"><rect width="640" height="390" fill="white"/>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )


def _thinned(points: Points) -> Points:
    size = math.ceil(len(points) / _MOST_POINTS)
    runs = (points[first : first + size] for first in range(0, len(points), size))
    return [(run[-1][0], sum(y for _, y in run) / len(run)) for run in runs]


def _ticks(most: float) -> list[float]:
    unit = 10 ** math.floor(math.log10((most := most or 1) / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if most / (unit * factor) <= 8)
    return [step * count for count in range(math.ceil(most / step) + 1)]
