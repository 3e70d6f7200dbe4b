"""Choose the blocks that lose least. The search is a graph, so the compiler makes it fast.

Scaling a group by its largest weight wastes steps on one outlier. So many scales are tried, each is
refitted by least squares to the codes that it gives, and the best is kept.
"""

from __future__ import annotations

import itertools

import numpy as np

from graphrt import ops
from graphrt.graph.encodings import Blocks, Encoding, Integers
from graphrt.graph.graph import Graph
from graphrt.graph.op import DTYPES, Array
from graphrt.graph.tensor import Tensor
from graphrt.runtime.loader import compile

_NEGLIGIBLE = 1e-30
# How far, in steps, a group's extremes may lie past its outermost codes.
_PAST_ONE_END, _PAST_BOTH_ENDS = np.linspace(-0.9, 1.3, 12), np.linspace(-0.2, 0.7, 4)
Line = tuple[Tensor, Tensor | None]  # Scales and any offsets, as [groups, candidates, 1].


class Quantiser:
    def __init__(self, encoding: Encoding, threads: int) -> None:
        self._encoding = encoding
        self._fit = compile(_fitting(encoding), threads=threads)
        self._settle = compile(_settling(encoding), threads=threads)

    def encode(self, rows: Array, importance: Array) -> Array:
        """f32 rows as rows of blocks. `importance` weighs each column's squared error."""
        encoding = self._encoding
        groups = {
            "x": rows.reshape(-1, encoding.group),
            "weights": np.broadcast_to(importance, rows.shape).reshape(-1, encoding.group),
        }
        ideal = {
            name: x.reshape(-1, encoding.groups) for name, x in self._fit.run(**groups).items()
        }
        sign = -1 if encoding.drops else 1
        unit, scales = _storable(ideal["scale"], encoding.scales, encoding.real)
        floor, drops = _storable(ideal["offset"] * sign, encoding.drops, encoding.real)
        scales, drops = scales.repeat(drops.shape[-1], -1), np.tile(drops, scales.shape[-1])
        chosen = self._settle.run(
            **groups,
            scales=(scales * unit[..., None]).reshape(-1, scales.shape[-1]),
            offsets=(drops * (floor * sign)[..., None]).reshape(-1, drops.shape[-1]),
        )

        blocks = Blocks(np.zeros((len(unit), encoding.nbytes), np.uint8))
        blocks.put_whole(encoding.codes, chosen["codes"].reshape(-1, encoding.size))
        blocks.put_real(encoding.unit, unit)
        if encoding.floor is not None:
            blocks.put_real(encoding.floor, floor)
        choice = chosen["choice"].reshape(-1, encoding.groups, 1)
        for series, candidates in ((encoding.scales, scales), (encoding.drops, drops)):
            if series:
                blocks.put_whole(series, np.take_along_axis(candidates, choice, -1)[..., 0])
        return blocks.data.reshape(len(rows), -1)


def _storable(ideal: Array, series: Integers | None, real: str) -> tuple[Array, Array]:
    """Each block's unit and, for each group, the multiples of it that are worth trying."""
    if series is None:
        return narrowed(ideal[:, :1], real), np.ones((*ideal.shape, 1), np.float32)
    low, high = series.span
    peak = np.take_along_axis(ideal, abs(ideal).argmax(axis=1)[:, None], 1)
    unit = narrowed(peak / (low or high), real)
    nearest = np.rint(ideal / np.where(unit, unit, np.inf))
    return unit, (nearest[..., None] + np.array([-1, 0, 1], np.float32)).clip(low, high)


def narrowed(numbers: Array, dtype: str) -> Array:
    """Raises FloatingPointError if one does not fit."""
    with np.errstate(over="raise", under="ignore"):
        return numbers.astype(DTYPES[dtype])


class _Groups:
    """Groups of weights as [groups, 1, size], and the arithmetic of fitting lines to them."""

    def __init__(self, graph: Graph, encoding: Encoding) -> None:
        self.encoding = encoding
        self.x = graph.input("x", ["n", encoding.group])[:, None]
        self.w = graph.input("weights", ["n", encoding.group])[:, None]

    def codes(self, line: Line) -> Tensor:
        (scale, offset), (low, high) = line, self.encoding.codes.span
        steps = (self.x if offset is None else self.x - offset) * _ratio(1.0, scale)
        return ops.minimum(ops.maximum(ops.floor(steps + 0.5), low), high)

    def total(self, terms: Tensor) -> Tensor:
        return ops.sum(self.w * terms, axis=-1, keepdims=True)

    def refitted(self, line: Line) -> tuple[Line, Tensor]:
        """The least-squares line through the codes that `line` gives, and its error less Σx²."""
        q = self.codes(line)
        xq, qq = self.total(self.x * q), self.total(q * q)
        scale = _ratio(xq, qq)
        if line[1] is None:
            return (scale, None), -scale * xq
        count = ops.sum(self.w, axis=-1, keepdims=True)
        x_mean, q_total = self.total(self.x) / count, self.total(q)
        slope = _ratio(xq - q_total * x_mean, qq - q_total * q_total / count)
        offset = x_mean - slope * q_total / count
        if self.encoding.drops:  # These can only be subtracted.
            slope, offset = ops.where(offset > 0, scale, slope), ops.minimum(offset, 0)
        return (slope, offset), -(slope * xq + offset * x_mean * count)


def _fitting(encoding: Encoding) -> Graph:
    graph, (low, high) = Graph(), encoding.codes.span
    groups = _Groups(graph, encoding)
    top, bottom = (extreme(groups.x, -1, keepdims=True) for extreme in (ops.max, ops.min))
    line: Line
    if encoding.floor is None:
        ends = np.concatenate([low - _PAST_ONE_END, high + _PAST_ONE_END[::2]])
        line = ops.where(top > -bottom, top, bottom) / ends[:, None], None
    else:
        bottom = ops.minimum(bottom, 0) if encoding.drops else bottom
        below, above = np.array([*itertools.product(_PAST_BOTH_ENDS, repeat=2)]).T[..., None]
        step = (top - bottom) / (high + below + above)
        line = step, bottom + step * below
    line, errors = groups.refitted(line)
    (scale, offset), _ = groups.refitted(_picked(line, _least(errors)))
    graph.output("scale", scale)
    graph.output("offset", scale * 0 if offset is None else offset)
    return graph


def _settling(encoding: Encoding) -> Graph:
    """Choose among scales and offsets that can be stored, and give the codes."""
    graph, count = Graph(), (3 if encoding.scales else 1) * (3 if encoding.drops else 1)
    groups = _Groups(graph, encoding)
    scales, offsets = (graph.input(name, ["n", count])[..., None] for name in ("scales", "offsets"))
    misses = groups.codes((scales, offsets)) * scales + offsets - groups.x
    choice = _least(groups.total(misses * misses))
    graph.output("choice", choice)
    graph.output("codes", ops.cast(groups.codes(_picked((scales, offsets), choice)), "i32"))
    return graph


def _least(errors: Tensor) -> Tensor:
    """The number of each group's best candidate."""
    errors = errors[:, None, :, 0]
    best = errors == ops.min(errors, axis=-1, keepdims=True)
    return ops.max(ops.where(best, ops.arange(errors.shape[-1]), 0), axis=-1, keepdims=True)


def _picked(line: Line, choice: Tensor) -> Line:
    scale, offset = line
    return ops.gather(scale, choice, 1), None if offset is None else ops.gather(offset, choice, 1)


def _ratio(above: Tensor | float, below: Tensor) -> Tensor:
    return ops.where(abs(below) > _NEGLIGIBLE, above / below, 0.0)
