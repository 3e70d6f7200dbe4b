"""Products with so few rows that staging the other operand would cost more than multiplying.

Each sum is taken in the tiles' order, so a row gives the same bits here as there.
"""

from __future__ import annotations

from graphrt.codegen.abi import CACHE_LINE
from graphrt.codegen.frame import Frame
from graphrt.codegen.staging import runs_along_depth
from graphrt.codegen.tiles import Matrix
from graphrt.graph.tensor import Tensor
from graphrt.ops.kinds import Position
from graphrt.simd.values import Count, Pointer

_CHAINS = 12  # Independent sums, so that a multiply-add need not wait for the one before.
_LINE = CACHE_LINE // 4  # In f32s.
# The hardware does not foresee short runs that lie apart, as a head's keys do in a decoder's cache.
_SHORT_RUN, _RUNS_AHEAD = 1024, 16


def thin_product(
    frame: Frame,
    w: Tensor,
    stack: Position,
    first: Count,
    count: Count,
    rows: list[Pointer],
    out: Matrix,
) -> None:
    """Rows of f32 against `count` rows of `w` from `first`. `out` has room for whole vectors."""
    if runs_along_depth(frame, w) and isinstance(w.shape[-1], int):
        _flipping(frame, w, stack, first, count, rows, out, w.shape[-1])
        return
    k, vectors = frame.k, 1 << (max(_CHAINS // len(rows), 1).bit_length() - 1)
    with k.widened(min(vectors, max(k.target.tile_vectors, 4))):
        for i in k.vectors(count):
            sums = [k.var(k.zeros()) for _ in rows]
            with k.loop(depth := frame.size(w.shape[-1])) as step:
                soon = k.min(step + _RUNS_AHEAD, depth - 1)
                for line in range(0, k.target.lanes, _LINE):
                    frame.prefetch(w, (*stack, first + k.min(i.start + line, count - 1), soon))
                columns = frame.read(w, (*stack, i + first, step))
                for row, total in zip(rows, sums, strict=True):
                    total.value = k.fma(row[step], columns, total.value)
            for r, total in enumerate(sums):
                out.row(r)[i] = total.value


def _flipping(
    frame: Frame,
    w: Tensor,
    stack: Position,
    first: Count,
    count: Count,
    rows: list[Pointer],
    out: Matrix,
    depth: int,
) -> None:
    """Load squares of `w` along its rows, and flip them in registers so that lanes are columns."""
    k, lanes, last = frame.k, frame.k.target.lanes, frame.size(w.shape[-2]) - 1
    with k.loop(0, count, lanes) as column:
        # The last row stands in for those past the end.
        places = [first + k.min(column + lane, count - 1) for lane in range(lanes)]
        sums = [k.var(k.zeros()) for _ in rows]
        for i in k.vectors(depth):
            for line in range(0, lanes * lanes, _LINE) if depth < _SHORT_RUN else ():
                done = k.index(i.start * lanes + line)
                soon = k.min(first + column + _RUNS_AHEAD + done // depth, last)
                frame.prefetch(w, (*stack, soon, done % depth))
            flipped = k.transpose([frame.read(w, (*stack, x, i)).splat(lanes) for x in places])
            for step, columns in enumerate(flipped[: lanes if k.mask is None else depth % lanes]):
                for row, total in zip(rows, sums, strict=True):
                    total.value = k.fma(row[i.start + step], columns, total.value)
        for r, total in enumerate(sums):
            out.row(r)[k.ramp(column)] = total.value
