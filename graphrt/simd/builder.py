"""Control flow. A `with` block becomes a machine loop or branch; a Python `for` writes copies."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from llvmlite import ir

from graphrt.simd.values import (
    POINTER,
    Count,
    Index,
    Number,
    Pointer,
    Ramp,
    Value,
    Variable,
    constant,
    llvm_type,
)

if TYPE_CHECKING:
    from graphrt.simd.module import Module

_SPINS_PER_YIELD = 512  # A waiter may be holding the core that the thread it waits for needs.


class Builder:
    """Writes the body of one function."""

    def __init__(self, module: Module, function: Any) -> None:
        self.module, self.target = module, module.target
        self.mask: Value | None = None  # The lanes in use, when not all are. Never none of them.
        self.mapping = False  # Whether this is inside a function that `Row.map` was given.
        entry, body = function.append_basic_block("entry"), function.append_basic_block("body")
        ir.IRBuilder(entry).branch(body)
        self.ir = ir.IRBuilder(body)

    # Values

    def typed(self, number: Number, dtype: str) -> Value:
        value = number if isinstance(number, Value) else constant(self, number, dtype)
        if value.dtype != dtype:
            raise TypeError(f"expected {dtype} but got {value.dtype}; use .to(), or 1.0 for 1")
        return value

    def index(self, index: Index, dtype: str = "i64") -> Value:
        """An index or a count as an ordinary value."""
        if isinstance(index, Ramp):
            return index.vector(dtype)
        return self.typed(index, "i64").to(dtype)

    def lanes_of(self, indices: Iterable[Index]) -> int:
        """How many elements these indices pick at once."""
        spread = (isinstance(i, Ramp) or (isinstance(i, Value) and i.lanes > 1) for i in indices)
        return self.target.lanes if any(spread) else 1

    def ramp(self, start: Count) -> Ramp:
        """The indices of one vector."""
        return Ramp(self, start)

    def vector(self, numbers: Sequence[float], dtype: str) -> Value:
        lanes = [constant(self, number, dtype).ir for number in numbers]
        return Value(self, ir.Constant(llvm_type(dtype, len(lanes)), lanes), dtype, len(lanes))

    def zeros(self, dtype: str = "f32") -> Value:
        return self.typed(0, dtype).splat(self.target.lanes)

    def alike(self, *numbers: Number) -> list[Value]:
        """Bring numbers to one type and one lane count."""
        values = [number for number in numbers if isinstance(number, Value)]
        dtype = values[0].dtype if values else "f32" if isinstance(numbers[0], float) else "i64"
        lanes = max((value.lanes for value in values), default=1)
        return [self.typed(number, dtype).splat(lanes) for number in numbers]

    def var(self, initial: Number) -> Variable:
        return Variable(*self.alike(initial))

    def pointer(self, address: Value, dtype: str) -> Pointer:
        return Pointer(self, self.ir.inttoptr(address.ir, POINTER), dtype)

    def held(self, register: Any, kind: str) -> Any:
        """A parameter or a result, as a value or a pointer."""
        if kind.endswith("*"):
            return Pointer(self, register, kind[:-1])
        return Value(self, register, kind)

    def select(self, condition: Value, yes: Number, no: Number) -> Value:
        if not isinstance(condition, Value):
            raise TypeError("a condition is a kernel's value; write a == b as a.equals(b)")
        a, b = self.alike(yes, no)
        a, b = (value.splat(max(value.lanes, condition.lanes)) for value in (a, b))
        return a.like(self.ir.select(condition.ir, a.ir, b.ir))

    def min(self, a: Number, b: Number) -> Value:
        """The smaller. If either is NaN the result is `b`, as in the hardware."""
        a, b = self.alike(a, b)
        return self.select(a < b, a, b)

    def max(self, a: Number, b: Number) -> Value:
        """The larger. If either is NaN the result is `b`, as in the hardware."""
        a, b = self.alike(a, b)
        return self.select(a > b, a, b)

    # Calls

    def intrinsic(self, name: str, dtype: str | None, lanes: int, *args: Value | Pointer) -> Value:
        """Call an LLVM intrinsic that returns `lanes` of `dtype`, or nothing."""
        result = llvm_type(dtype, lanes) if dtype else ir.VoidType()
        function = self.module.declare(name, result, [arg.ir.type for arg in args])
        return Value(self, self.ir.call(function, [arg.ir for arg in args]), dtype or "", lanes)

    def overloaded(self, name: str, *numbers: Number) -> Value:
        args = self.alike(*numbers)
        return self.intrinsic(f"{name}.{args[0].suffix}", args[0].dtype, args[0].lanes, *args)

    def finish(self, result: Any) -> None:
        """End the function, given what its body returned."""
        self.ir.ret_void()

    def call(self, function: Any, *args: Pointer | Count) -> None:
        self.ir.call(function, [(a if isinstance(a, Pointer) else self.index(a)).ir for a in args])

    def call_address(self, address: Value, *args: Pointer | Value) -> None:
        """Call a C function by its address, so that the object code need not import it."""
        kind = ir.FunctionType(ir.VoidType(), [arg.ir.type for arg in args]).as_pointer()
        self.ir.call(self.ir.inttoptr(address.ir, kind), [arg.ir for arg in args])

    def wait(self, until: Callable[[Value], Value], give_way: Callable[[], object]) -> None:
        """Spin until a condition, which is given the number of spins, holds."""
        spins = self.var(0)
        with self.repeat() as leave_if:
            leave_if(until(spins.value))
            if self.target.arch == "x86_64":
                self.intrinsic("llvm.x86.sse2.pause", None, 0)
            elif self.target.arch == "aarch64":
                self.intrinsic("llvm.aarch64.isb", None, 0, self.typed(15, "i32"))
            spins.value += 1
            with self.when((spins.value % _SPINS_PER_YIELD).equals(0)):
                give_way()

    # Branches and loops

    @contextmanager
    def when(self, condition: Value, *, rarely: bool = False) -> Iterator[None]:
        with self.ir.if_then(condition.ir, likely=False if rarely else None):
            yield

    def cases(self, value: Count, options: Iterable[int]) -> Iterator[int]:
        """Write one copy of the body per option; the copy that equals `value` runs."""
        after = self.ir.append_basic_block("after")
        switch = self.ir.switch(self.index(value).ir, after)
        for option in options:
            block = self.ir.append_basic_block("case")
            switch.add_case(option, block)
            self.ir.position_at_end(block)
            yield option
            self.ir.branch(after)
        self.ir.position_at_end(after)

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Value], None]]:
        """Loop until the body calls the function that it is given with a true condition."""
        head, after = self.ir.append_basic_block("loop"), self.ir.append_basic_block("after")

        def leave_if(condition: Value) -> None:
            rest = self.ir.append_basic_block("turn")
            self.ir.cbranch(condition.ir, after, rest)
            self.ir.position_at_end(rest)

        self.ir.branch(head)
        self.ir.position_at_end(head)
        yield leave_if
        self.ir.branch(head)
        self.ir.position_at_end(after)

    @contextmanager
    def loop(self, start: Count, stop: Count | None = None, step: Count = 1) -> Iterator[Value]:
        """Count as `range` does."""
        start, stop = (0, start) if stop is None else (start, stop)
        counter = self.var(start)
        with self.repeat() as leave_if:
            current = counter.value
            leave_if(current >= stop)
            yield current
            counter.value = current + step

    @contextmanager
    def only(self, condition: Value) -> Iterator[None]:
        """Run the block if the condition holds in any lane, touching memory in those alone."""
        outer, condition = self.mask, self.in_use(condition)
        with self.when(condition.any()):
            self.mask = condition if condition.lanes > 1 else outer
            yield
        self.mask = outer

    def in_use(self, condition: Value) -> Value:
        """`condition`, but false in lanes that the mask excludes."""
        return condition if self.mask is None or condition.lanes == 1 else condition & self.mask

    @contextmanager
    def widened(self, factor: int) -> Iterator[None]:
        """Work on several vectors as one. LLVM interleaves them, so their long chains overlap."""
        target = self.target
        self.target = replace(target, lanes=target.lanes * factor)
        yield
        self.target = target

    def vectors(self, stop: Count, start: Count = 0) -> Iterator[Ramp]:
        """Cover a range: one copy of the body loops over whole vectors, a masked one finishes."""
        lanes = self.target.lanes
        rest = (stop - start) % lanes
        whole = stop - rest
        if isinstance(whole, Value) or isinstance(start, Value) or whole > start:
            with self.loop(start, whole, lanes) as first:
                yield Ramp(self, first)
        if isinstance(rest, Value) or rest:
            with self.only(Ramp(self, 0).vector("i32") < self.index(rest, "i32")):
                yield Ramp(self, whole)
