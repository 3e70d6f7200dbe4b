"""Draw speed against error, one panel for each file that race.py wrote with --json.

python benchmarks/chart.py minilm.json bert.json --output docs/race.svg
"""

from __future__ import annotations

import argparse
import json
import math
from pathlib import Path

import matplotlib
import numpy as np
from engines import label
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox
from race import EXACT, OURS

BLUE, GREY = "#0b5cd5", "#59636e"
STYLE = {
    "svg.fonttype": "none",  # Text stays text, so the file is small.
    "svg.hashsalt": "graphrt",
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
# Where a label may go, best first: its distance in points, and its direction.
PLACES = [
    (distance, math.cos(math.radians(angle)), math.sin(math.radians(angle)))
    for distance in (7, 15, 24, 34, 46)
    for angle in (0, 180, 90, 270, 25, 335, 155, 205, 55, 305, 125, 235)
]


def draw(ax: Axes, race: dict) -> dict[str, tuple[float, float]]:
    points = {n: (max(r["mean"], EXACT), r["sentences"]) for n, r in race["results"].items()}
    ax.plot(*zip(*(p for n, p in points.items() if n not in OURS), strict=True), "o", c=GREY, ms=4)
    ax.plot(*zip(*(points[n] for n in OURS if n in points), strict=True), "o", c=BLUE, ms=8)
    ax.set(
        xscale="log", xlim=(EXACT / 3e3, 500), ylim=(0, 1.1 * max(y for _, y in points.values()))
    )
    ax.set_xticks([EXACT, 1e-8, 1e-6, 1e-4, 1e-2], ["≤ 1e-10", "1e-8", "1e-6", "1e-4", "1e-2"])
    ax.set(xlabel="Error: mean 1 - cosine against PyTorch f32", ylabel="Sentences per second")
    ax.set_title(race["model"].split("/")[-1], weight="bold")
    ax.minorticks_off()
    ax.grid(axis="y", color="#eceef1")
    return points


def annotate(ax: Axes, points: dict[str, tuple[float, float]]) -> None:
    """Give each label the nearest place that covers no dot, label or leader line."""
    dots = {name: ax.transData.transform(point) for name, point in points.items()}
    taken = [Bbox([xy, xy]).padded(6 if name in OURS else 4) for name, xy in dots.items()]
    for name in sorted(points, key=lambda n: (n not in OURS, -points[n][1])):
        style = {"color": BLUE, "weight": "bold"} if name in OURS else {"color": GREY, "size": 7.5}
        text = ax.annotate(label(name), points[name], (0, 0), textcoords="offset points", **style)

        def move(place: tuple[float, float, float], text=text) -> int:
            """Move the label there, and count what it collides with."""
            distance, x, y = place
            text.set_position((distance * x, distance * y))
            text.set_ha("center" if abs(x) < 0.1 else "left" if x > 0 else "right")
            text.set_va("center" if abs(y) < 0.5 else "bottom" if y > 0 else "top")
            box = text.get_window_extent()
            inside = all(ax.bbox.contains(*corner) for corner in box.corners())
            return box.count_overlaps(taken) + (0 if inside else len(taken))

        distance, x, y = best = min(PLACES, key=move)
        move(best)
        taken.append(text.get_window_extent().padded(1))
        if distance > PLACES[0][0]:
            step = np.array([x, y]) * (distance - 1) * ax.figure.dpi / 72
            line = np.linspace(dots[name], dots[name] + step, 8)
            taken.extend(Bbox([xy, xy]).padded(1) for xy in line)
            ax.plot(*ax.transData.inverted().transform(line[[0, -1]]).T, c=GREY, lw=0.4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("races", type=Path, nargs="+")
    parser.add_argument("--output", type=Path, required=True, help="a .svg or .png file")
    args = parser.parse_args()
    matplotlib.rcParams.update(STYLE)
    figure = Figure((6.2 * len(args.races), 5.2), facecolor="white")
    axes = figure.subplots(1, len(args.races), squeeze=False)[0]
    panels = [
        (ax, draw(ax, json.loads(p.read_text()))) for ax, p in zip(axes, args.races, strict=True)
    ]
    figure.tight_layout()
    for ax, points in panels:
        annotate(ax, points)
    figure.savefig(args.output, metadata={"Date": None})


if __name__ == "__main__":
    main()
