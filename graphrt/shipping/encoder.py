"""A tensor's bytes in another type, a slab of rows at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import numpy as np

from graphrt.graph.encodings import ENCODINGS, TILE
from graphrt.graph.interpreter import compute
from graphrt.graph.op import Array
from graphrt.graph.sizes import fixed
from graphrt.graph.tensor import Tensor
from graphrt.ops.stored import Rescale, stored_as
from graphrt.shipping.quantiser import Quantiser, narrowed

_SLAB = 2**19  # Weights, roughly.
_LARGEST_E5M2 = 57344


class Encoder:
    """Raises FloatingPointError for a weight that the type cannot hold."""

    def __init__(self, threads: int, advance: Callable[[int], None]) -> None:
        self._quantiser = functools.cache(lambda dtype: Quantiser(ENCODINGS[dtype], threads))
        self._advance = advance  # Is told how many weights each slab had.

    def pieces(self, tensor: Tensor, dtype: str, importance: Array | None) -> Iterator[Array]:
        held, scales, size = (stored_as(tensor) or (None, ""))[1], list[Array](), 0
        for stored, rows in _slabs(tensor):
            if dtype != "f32" and not np.isfinite(rows).all():
                raise FloatingPointError
            if dtype == "f8e5m2":
                codes, tiles = _byte_floats(rows)
                scales, size = [*scales, tiles], size + codes.size
                yield codes
            elif dtype == held:
                yield stored
            elif dtype in ENCODINGS:
                weights = np.ones(1, np.float32) if importance is None else importance
                yield self._quantiser(dtype).encode(rows, weights)
            elif dtype == "bf16":
                yield _rounded_off(rows.view(np.uint32), 16).astype(np.uint16)
            else:
                yield narrowed(rows, dtype)
            self._advance(rows.size)
        if scales:
            yield from (np.zeros(-size % 4, np.uint8), *scales)


def _slabs(tensor: Tensor) -> Iterator[tuple[Array, Array]]:
    """Runs of each matrix's rows, in whole tiles: as they are stored, and as numbers."""
    retiled = isinstance(tensor.op, Rescale) and tensor.op.tile != TILE
    if stored := bool(stored_as(tensor)) and not retiled:
        whole = [x.op.reference() for x in tensor.inputs or [tensor]]
    else:
        whole = [values for _, values in compute([tensor], {}, {})]
    stacks = [np.atleast_2d(x).reshape(-1, *np.atleast_2d(x).shape[-2:]) for x in whole]
    step = max(_SLAB // (fixed(tensor.shape[-1]) if tensor.ndim else 1) // TILE[0], 1) * TILE[0]
    for matrix, *scales in zip(*stacks, strict=True):
        for first in range(0, len(matrix), step):
            slab = np.ascontiguousarray(matrix[first : first + step])
            if stored and tensor.inputs:
                tiles = [x[first // TILE[0] :] for x in scales]
                yield slab, np.asarray(tensor.op.reference(slab, *tiles), np.float32)
            else:
                yield slab, slab


def _byte_floats(rows: Array) -> tuple[Array, Array]:
    """E5M2 codes, and each tile's scale."""
    peaks = abs(rows)
    for axis, size in enumerate(TILE):
        peaks = np.maximum.reduceat(peaks, np.arange(0, rows.shape[axis], size), axis)
    scales = np.maximum(peaks / _LARGEST_E5M2, np.finfo(np.float32).tiny)
    spread = scales.repeat(TILE[0], 0).repeat(TILE[1], 1)[: len(rows), : rows.shape[1]]
    halves = (rows / spread).astype(np.float16)
    return _rounded_off(halves.view(np.uint16), 8).astype(np.uint8), np.ascontiguousarray(scales)


def _rounded_off(bits: Array, count: int) -> Array:
    """A float's bits without the last `count`, to nearest and then to even."""
    rounded: Array = (bits + ((1 << count - 1) - 1) + (bits >> count & 1)) >> count
    return rounded
