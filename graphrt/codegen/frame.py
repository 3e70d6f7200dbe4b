"""What a kernel has to hand: its operands, its sequence, its share of the work, private memory.

`read` is where fusion happens: it gives any tensor's value at any position, by a load if the
tensor is stored and by emitting its op if not.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from graphrt.codegen import abi
from graphrt.graph.op import DTYPES
from graphrt.graph.sizes import Dim, Shape, evaluate, product
from graphrt.graph.tensor import Tensor
from graphrt.ops.kinds import Elementwise, Indexed, Position, broadcast_position
from graphrt.ops.training import Total
from graphrt.passes.groups import Group, is_shared, is_state
from graphrt.simd.kernel import Kernel
from graphrt.simd.rows import Row
from graphrt.simd.values import Count, Index, Pointer, Value


class Batch:
    """The sequences of a job."""

    def __init__(self, k: Kernel, job: Pointer, table: Pointer, names: Sequence[str]) -> None:
        self.k, self.job, self.table, self.names = k, job, table, names

    @contextmanager
    def each(self) -> Iterator[tuple[Value, dict[str, Value]]]:
        """Loop over the sequences, giving each one's number and lengths."""
        with self.k.loop(self.job[abi.SEQUENCES]) as sequence:
            row = self.table + sequence * len(self.names)
            yield sequence, {name: row[column] for column, name in enumerate(self.names)}

    def total(self, dim: Dim) -> Value:
        total = self.k.var(0)
        with self.each() as (_, lengths):
            total.value += evaluate(dim, lengths)
        return total.value


class Frame:
    def __init__(
        self, batch: Batch, group: Group, arguments: Pointer, scratch: Pointer, part: Value
    ) -> None:
        self.k, self.batch, self.group = batch.k, batch, group
        self._first_site, self._scratch, self._part = arguments[0], scratch, part
        self._slots = arguments + 1
        self.memory = {
            tensor: self._pointer(number, tensor)
            for number, tensor in enumerate([*group.operands, *group.outputs])
        }
        self._private = [x for x in group.operands if not is_shared(x)]
        self._private += [x for x in group.outputs if not isinstance(x.op, Total)]
        self.operands = set(group.operands)
        # Nodes whose values the template has at hand, for the position that it is working on.
        self.bound: dict[Tensor, Callable[[Position], Value]] = {}
        self.scratch_bytes: Dim = 0
        self._load: Callable[[Pointer, Any], Value] = Pointer.__getitem__
        self._sequence: Count = 0
        self._lengths: dict[str, Value] = {}

    # Where in the batch

    @contextmanager
    def sequences(self) -> Iterator[None]:
        """Loop over the sequences. Inside, sizes and positions are those of one of them."""
        starts = {product(x.shape): self.k.var(0) for x in self._private}
        with self.batch.each() as (self._sequence, self._lengths):
            with self.moved(lambda x: starts[product(x.shape)].value):
                self._find_states()
                yield
            for size, start in starts.items():
                start.value += self.size(size)

    def _find_states(self) -> None:
        k, job = self.k, self.batch.job
        for number, x in enumerate([*self.group.operands, *self.group.outputs]):
            if is_state(x):
                address = k.var(self.memory[x].address)
                with k.when(job[abi.APART].differs(0)):
                    place = self._slots[number] * job[abi.SEQUENCES] + self._sequence
                    own = k.pointer(job[abi.APART], "i64")[place]
                    address.value = k.select(own.differs(0), own, address.value)
                self.memory[x] = k.pointer(address.value, x.dtype)

    @contextmanager
    def moved(self, offset: Callable[[Tensor], Count]) -> Iterator[None]:
        """Advance every tensor that sequences do not share by some elements."""
        before = self.memory
        self.memory = before | {x: before[x] + offset(x) for x in self._private}
        yield
        self.memory = before

    def share(self, count: Count, turn: Count = 0) -> tuple[Value, Value]:
        """The range of `count` pieces of work that falls to this part."""
        parts = self.batch.job[abi.PARTS]
        part = (self._part + self._sequence + turn) % parts  # Rotated, to spread remainders out.
        return part * count // parts, (part + 1) * count // parts

    @contextmanager
    def standing_for(self, options: Sequence[Sequence[Tensor]], choice: Value) -> Iterator[None]:
        """Have the first option's shared operands stand for those of the chosen one."""
        before, numbers = self.memory, {x: number for number, x in enumerate(self.group.operands)}
        self.memory = dict(before)
        for column in zip(*options, strict=True):
            table = self.k.module.table(self.k, [numbers[x] for x in column])
            self.memory[column[0]] = self._pointer(table[choice], column[0])
        yield
        self.memory = before

    def _pointer(self, number: Count, tensor: Tensor) -> Pointer:
        return self.k.pointer(self.batch.job[self._slots[number] + abi.SLOTS], tensor.dtype)

    def size(self, dim: Dim) -> Count:
        return evaluate(dim, self._lengths)

    def unravel(self, flat: Count, shape: Shape) -> Position:
        """The position that is number `flat` in row-major order."""
        position: list[Index] = [0] * len(shape)
        varying = [axis for axis, dim in enumerate(shape) if dim != 1]
        for axis in reversed(varying[1:]):
            size = self.k.index(self.size(shape[axis]))
            position[axis], flat = self.k.index(flat) % size, flat // size
        if varying:
            position[varying[0]] = flat
        return tuple(position)

    def reserve(self, count: Dim, dtype: str = "f32") -> Pointer:
        """Aligned memory that is this thread's own."""
        start = self._scratch.address + self.size(self.scratch_bytes)
        self.scratch_bytes += count * DTYPES[dtype].itemsize + abi.ALIGNMENT
        return self.k.pointer((start + (abi.ALIGNMENT - 1)) & -abi.ALIGNMENT, dtype)

    # Values

    def read(self, tensor: Tensor, at: Position) -> Value:
        values: dict[Tensor, Value] = {}

        def value(node: Tensor) -> Value:
            if node not in values:
                here = broadcast_position(at, node.shape)
                if node in self.bound:
                    values[node] = self.bound[node](here)
                elif node in self.operands:
                    values[node] = self._load(self.memory[node], self.offset(node, here))
                elif isinstance(node.op, Elementwise):
                    result = node.op.emit(self.k, *map(value, node.inputs))
                    values[node] = self.k.typed(result, node.dtype)
                else:
                    assert isinstance(node.op, Indexed)
                    values[node] = node.op.emit(self, node, here)
            return values[node]

        return value(tensor)

    def prefetch(self, tensor: Tensor, at: Position) -> None:
        """Ask for what reading one element would load. LLVM drops the rest, which is unused."""

        def ask(memory: Pointer, offset: Any) -> Value:
            (memory + offset).prefetch(level=1)
            return memory[offset]

        self._load = ask
        self.read(tensor, at)
        self._load = Pointer.__getitem__

    def row(self, tensor: Tensor, outer: Position) -> Row:
        """One row of a tensor, computed as it is read."""
        width = tensor.shape[-1] if tensor.ndim else 1
        return Row(
            self.k,
            self.size(width),
            tensor.dtype,
            lambda column: self.read(tensor, (*outer, column)),
            lambda size=width, dtype=tensor.dtype: self.reserve(size, dtype),
        )

    def offset(self, tensor: Tensor, at: Position) -> Index:
        flat: Index = 0
        for dim, index in zip(tensor.shape, at, strict=True):
            flat = index if isinstance(flat, int) and not flat else flat * self.size(dim) + index
        return flat

    def checked(self, node: Tensor, index: Value, limit: Dim) -> Value:
        k, record = self.k, self.batch.job + abi.FAULTS
        index = index.to("i64")
        bad = k.in_use((index < 0) | (index >= self.size(limit)))
        with k.when(bad.any(), rarely=True):
            with k.when(record.advance().equals(0)):
                culprit = k.select(bad, index, -(2**63)).across(k.max)
                site = self._first_site + [x.serial for x in self.group.nodes].index(node.serial)
                for word, fact in enumerate([site, self._sequence, culprit, self.size(limit)], 1):
                    record[word] = fact
        return k.select(bad, 0, index)
