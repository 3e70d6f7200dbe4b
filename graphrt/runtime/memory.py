"""Aligned memory, and working memory that is kept from one run to the next."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from graphrt.codegen.abi import ALIGNMENT
from graphrt.errors import InputError
from graphrt.graph.op import Array

_LARGEST_KEPT = 256 << 20  # One huge input should not pin its memory for good.


class Block(NamedTuple):
    data: Array
    address: int

    @staticmethod
    def of(array: Array) -> Block:
        return Block(array.reshape(-1).view(np.uint8), array.ctypes.data)


def allocate(size: int) -> Block:
    try:
        data = np.empty(size + ALIGNMENT, np.uint8)
    except (MemoryError, ValueError):
        raise InputError(f"this needs {size / 2**30:,.1f} GiB, more than is free") from None
    address = data.ctypes.data
    skip = -address % ALIGNMENT
    return Block(data[skip : skip + size], address + skip)


def roomy(size: int) -> Block:
    """For a need that grows a little with each run. Pages that are never touched cost nothing."""
    return allocate(size + min(size // 2, _LARGEST_KEPT // 8))


class Shelf:
    """Blocks to borrow. One whose run was interrupted is never put back, so never shared."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []

    def take(self, size: int = 0) -> Block:
        try:
            block = self._blocks.pop()
        except IndexError:
            return allocate(size)
        return block if len(block.data) >= size else roomy(size)

    def put_back(self, block: Block) -> None:
        if len(block.data) <= _LARGEST_KEPT:
            self._blocks.append(block)
