"""Aligned memory, and working memory that is kept from one run to the next."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import numpy as np

from graphrt.codegen.abi import ALIGNMENT
from graphrt.errors import NoMemoryError
from graphrt.graph.op import Array
from graphrt.runtime.system import around_fork, free_memory

_LARGEST_KEPT = 256 << 20  # One huge input should not pin its memory for good.
_LARGEST_UNCHECKED = 64 << 20  # Asking the system what is free would slow a smaller job.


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
        raise _too_large(size) from None
    address = data.ctypes.data
    skip = -address % ALIGNMENT
    return Block(data[skip : skip + size], address + skip)


def roomy(size: int) -> Block:
    """For a need that grows a little with each run. Pages that are never touched cost nothing."""
    return allocate(size + min(size // 2, _LARGEST_KEPT // 8))


def _too_large(size: int) -> NoMemoryError:
    return NoMemoryError(f"this needs {min(size, 2**90) / 2**30:,.1f} GiB, more than is free")


class _Claims:
    """Large jobs in progress. Linux lends memory that it lacks, and kills whoever touches it."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed, self._sizes = threading.Condition(), list[int]()

    @contextmanager
    def hold(self, size: int) -> Iterator[None]:
        with self._changed:
            while size + sum(self._sizes) > free_memory():
                if not self._sizes:
                    raise _too_large(size)
                self._changed.wait()
            self._sizes.append(size)
        try:
            yield
        finally:
            with self._changed:
                self._sizes.remove(size)
                self._changed.notify_all()


_CLAIMS = _Claims()
around_fork(after_in_child=_CLAIMS.reset)


def claiming(size: int) -> AbstractContextManager[None]:
    """Refuse work that would touch more than is free. Jobs that only fit one by one take turns."""
    return _CLAIMS.hold(size) if size > _LARGEST_UNCHECKED else nullcontext()


def check_free(size: int) -> None:
    with claiming(size):
        pass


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
