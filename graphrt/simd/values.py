"""Numbers and addresses inside a kernel. Python's operators on them emit instructions.

A scalar that meets a vector is repeated across the lanes, and a Python number takes the type of
the value that it meets. Nothing is reordered or contracted: a kernel rounds as it is written.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from llvmlite import ir

if TYPE_CHECKING:
    from graphrt.simd.builder import Builder

# Half-width floats are only ever loaded and widened, so they travel as their bits.
BITS = {"bool": 1, "u8": 8, "i8": 8, "i16": 16, "f16": 16, "bf16": 16, "i32": 32, "i64": 64}
FLOATS = {"f32": ir.FloatType(), "f64": ir.DoubleType()}
BITS |= {"f32": 32, "f64": 64}
POINTER = ir.PointerType()

Number: TypeAlias = "Value | int | float"
Count: TypeAlias = "Value | int"
Index: TypeAlias = "Value | Ramp | int"


def llvm_type(dtype: str, lanes: int = 1) -> Any:
    scalar = ir.HalfType() if dtype == "half" else FLOATS.get(dtype) or ir.IntType(BITS[dtype])
    return scalar if lanes == 1 else ir.VectorType(scalar, lanes)


def llvm_kind(kind: str) -> Any:
    """Of a parameter or a result: "void", a number such as "i64", or a pointer such as "f32*"."""
    return ir.VoidType() if kind == "void" else POINTER if kind.endswith("*") else llvm_type(kind)


def _binary(integer: str, real: str = "", *, swap: bool = False) -> Callable[[Value, Any], Value]:
    def emit(self: Value, other: Number) -> Value:
        if isinstance(other, Ramp):
            return NotImplemented
        a, b = self.k.alike(other, self) if swap else self.k.alike(self, other)
        if not (instruction := real if a.dtype in FLOATS else integer):
            raise TypeError(f"this operator is not for {a.dtype}; convert with .to()")
        return a.like(getattr(self.k.ir, instruction)(a.ir, b.ir))

    return emit


def _comparison(symbol: str) -> Callable[[Value, Number], Value]:
    def emit(self: Value, other: Number) -> Value:
        a, b = self.k.alike(self, other)
        if a.dtype in FLOATS:
            compare = self.k.ir.fcmp_unordered if symbol == "!=" else self.k.ir.fcmp_ordered
        else:
            compare = self.k.ir.icmp_unsigned if a.dtype == "bool" else self.k.ir.icmp_signed
        return a.like(compare(symbol, a.ir, b.ir), "bool")

    return emit


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar or a vector in a register."""

    k: Builder
    ir: Any
    dtype: str
    lanes: int = 1

    __add__ = __radd__ = _binary("add", "fadd")
    __mul__ = __rmul__ = _binary("mul", "fmul")
    __sub__, __rsub__ = _binary("sub", "fsub"), _binary("sub", "fsub", swap=True)
    __truediv__, __rtruediv__ = _binary("", "fdiv"), _binary("", "fdiv", swap=True)
    # Unsigned: these are for counts, which are never negative.
    __floordiv__, __rfloordiv__ = _binary("udiv"), _binary("udiv", swap=True)
    __mod__ = _binary("urem")
    __and__, __or__, __xor__ = _binary("and_"), _binary("or_"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("ashr")
    __lt__, __le__, __gt__, __ge__ = (_comparison(symbol) for symbol in ("<", "<=", ">", ">="))
    equals, differs = _comparison("=="), _comparison("!=")

    def __neg__(self) -> Value:
        return self.like(self.k.ir.fneg(self.ir)) if self.dtype in FLOATS else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        if self.dtype in FLOATS:
            return self.k.overloaded("llvm.fabs", self)
        return self.k.max(self, -self)

    def __bool__(self) -> bool:
        raise TypeError("a kernel value is unknown until it runs; use k.when or k.select")

    def like(self, instruction: Any, dtype: str | None = None) -> Value:
        return Value(self.k, instruction, dtype or self.dtype, self.lanes)

    @property
    def suffix(self) -> str:
        """How LLVM spells this type in an intrinsic's name."""
        scalar = f"{'f' if self.dtype in FLOATS else 'i'}{BITS[self.dtype]}"
        return scalar if self.lanes == 1 else f"v{self.lanes}{scalar}"

    def splat(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        kind = llvm_type(self.dtype, lanes)
        if isinstance(self.ir, ir.Constant):
            return Value(self.k, ir.Constant(kind, [self.ir] * lanes), self.dtype, lanes)
        first = self.k.ir.insert_element(ir.Constant(kind, None), self.ir, ir.IntType(32)(0))
        return Value(self.k, first, self.dtype, lanes).shuffle([0] * lanes)

    def shuffle(self, order: Sequence[int], other: Value | None = None) -> Value:
        """Pick lanes by number; those of `other` follow this vector's."""
        picks = ir.Constant(llvm_type("i32", len(order)), list(order))
        picked = self.k.ir.shuffle_vector(self.ir, (self if other is None else other).ir, picks)
        return Value(self.k, picked, self.dtype, len(order))

    def unzip(self) -> tuple[Value, Value]:
        """The even lanes, and the odd ones."""
        return self.shuffle(range(0, self.lanes, 2)), self.shuffle(range(1, self.lanes, 2))

    def lane(self, number: int) -> Value:
        return Value(self.k, self.k.ir.extract_element(self.ir, ir.IntType(32)(number)), self.dtype)

    def across(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine all lanes into a scalar, as a balanced tree."""
        value = self
        while value.lanes > 2:
            half = value.lanes // 2
            value = combine(value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
        return combine(value.lane(0), value.lane(1)) if value.lanes == 2 else value

    def any(self) -> Value:
        if self.lanes == 1:
            return self
        return self.k.intrinsic(f"llvm.vector.reduce.or.{self.suffix}", "bool", 1, self)

    def bits(self, dtype: str) -> Value:
        """The same bits, read as another type."""
        lanes = self.lanes * BITS[self.dtype] // BITS[dtype]
        return Value(self.k, self.k.ir.bitcast(self.ir, llvm_type(dtype, lanes)), dtype, lanes)

    def to(self, dtype: str) -> Value:
        """Convert. Floats go to integers towards zero, saturating; NaN goes to 0."""
        if dtype == self.dtype:
            return self
        if dtype == "bool":
            return self.differs(0)
        wider, unsigned = BITS[dtype] > BITS[self.dtype], self.dtype in ("bool", "u8")
        match self.dtype in FLOATS, dtype in FLOATS:
            case True, False:
                name = f"llvm.fptosi.sat.{self.like(None, dtype).suffix}.{self.suffix}"
                return self.k.intrinsic(name, dtype, self.lanes, self)
            case True, True:
                how = "fpext" if wider else "fptrunc"
            case False, True:
                how = "uitofp" if unsigned else "sitofp"
            case _:
                how = "trunc" if not wider else "zext" if unsigned else "sext"
        return self.like(getattr(self.k.ir, how)(self.ir, llvm_type(dtype, self.lanes)), dtype)


def constant(k: Builder, number: float, dtype: str) -> Value:
    if not isinstance(number, int | float | np.number):
        raise TypeError(f"expected a number or a kernel's value, not {type(number).__name__}")
    if dtype not in FLOATS and number % 1:
        raise TypeError(f'{number} is not an {dtype}; convert the value with .to("f32") first')
    with np.errstate(over="ignore"):
        held = float(np.float32(number)) if dtype == "f32" else number
    return Value(k, llvm_type(dtype)(float(held) if dtype in FLOATS else int(held)), dtype)


@dataclass(frozen=True, eq=False)
class Ramp:
    """The indices `start`, `start + step`, ... across the lanes.

    Index arithmetic keeps this form where it can, so that a load knows when it is contiguous.
    """

    k: Builder
    start: Count
    step: int = 1

    def __add__(self, other: Index) -> Index:
        if isinstance(other, Ramp):
            return Ramp(self.k, self.start + other.start, self.step + other.step)
        if isinstance(other, Value) and other.lanes > 1:
            return self.vector() + other
        return Ramp(self.k, self.start + other, self.step)

    def __mul__(self, factor: Count) -> Index:
        if isinstance(factor, Value):
            return self.vector() * factor
        return Ramp(self.k, self.start * factor, self.step * factor)

    def __sub__(self, other: Count) -> Ramp:
        return Ramp(self.k, self.start - other, self.step)

    __radd__, __rmul__ = __add__, __mul__

    def vector(self, dtype: str = "i64") -> Value:
        steps = [lane * self.step for lane in range(self.k.target.lanes)]
        return self.k.vector(steps, dtype) + self.k.index(self.start, dtype)


@dataclass(frozen=True, eq=False)
class Pointer:
    """An array in memory. A vector index touches only the lanes that the kernel's mask allows."""

    k: Builder
    ir: Any
    dtype: str

    @property
    def _cell(self) -> str:
        return "u8" if self.dtype == "bool" else self.dtype

    def cast(self, dtype: str) -> Pointer:
        return Pointer(self.k, self.ir, dtype)

    def __add__(self, offset: Count) -> Pointer:
        steps = [self.k.index(offset).ir]
        moved = self.k.ir.gep(self.ir, steps, source_etype=llvm_type(self._cell))
        return Pointer(self.k, moved, self.dtype)

    @property
    def address(self) -> Value:
        return Value(self.k, self.k.ir.ptrtoint(self.ir, llvm_type("i64")), "i64")

    def __getitem__(self, index: Index) -> Value:
        if isinstance(index, Ramp):
            loaded = self._load_run(index) if index.step in (1, 2) else self._gather(index.vector())
        elif isinstance(index, Value) and index.lanes > 1:
            loaded = self._gather(index)
        else:
            loaded = (self + index).load(1)
        return loaded.to(self.dtype)

    def __setitem__(self, index: Index, number: Number) -> None:
        k, value = self.k, self.k.typed(number, self.dtype).to(self._cell)
        if not isinstance(index, Ramp):
            k.ir.store(value.ir, (self + index).ir, align=1)
            return
        if k.mask is None:
            self.store_whole(index, value)
            return
        assert index.step == 1, "kernels write runs"
        value, place = value.splat(k.target.lanes), self + index.start
        k.intrinsic(f"llvm.masked.store.{value.suffix}.p0", None, 0, value, place, k.mask)

    def store_whole(self, index: Ramp, value: Value) -> None:
        """Write every lane, whatever the mask."""
        assert index.step == 1, "kernels write runs"
        self.k.ir.store(value.splat(self.k.target.lanes).ir, (self + index.start).ir, align=1)

    def load(self, lanes: int) -> Value:
        loaded = self.k.ir.load(self.ir, typ=llvm_type(self._cell, lanes), align=1)
        return Value(self.k, loaded, self._cell, lanes)

    def _load_run(self, run: Ramp) -> Value:
        k, place, lanes, mask = self.k, self + run.start, self.k.target.lanes, self.k.mask
        if run.step == 2:  # Twice as many, with every other one masked off, beat a gather.
            order = [lane // 2 + lanes * (lane % 2) for lane in range(2 * lanes)]
            mask = (~k.zeros("bool") if mask is None else mask).shuffle(order, k.zeros("bool"))
        if mask is None:
            return place.load(lanes)
        zeros = k.typed(0, self._cell).splat(mask.lanes)
        name = f"llvm.masked.load.{zeros.suffix}.p0"
        loaded = k.intrinsic(name, self._cell, zeros.lanes, place, mask, zeros)
        return loaded if run.step == 1 else loaded.unzip()[0]

    def _gather(self, indices: Value) -> Value:
        k, zeros = self.k, self.k.zeros(self._cell)
        addresses = self.address + indices * (BITS[self._cell] // 8)
        places = addresses.like(k.ir.inttoptr(addresses.ir, ir.VectorType(POINTER, zeros.lanes)))
        mask = ~k.zeros("bool") if k.mask is None else k.mask
        name = f"llvm.masked.gather.{zeros.suffix}.v{zeros.lanes}p0"
        return k.intrinsic(name, self._cell, zeros.lanes, places, mask, zeros)

    def prefetch(self, level: int = 2) -> None:
        """Ask for this cache line in L1 or L2. It never faults."""
        read, locality, data = (self.k.typed(flag, "i32") for flag in (0, 4 - level, 1))
        self.k.intrinsic("llvm.prefetch.p0", None, 0, self, read, locality, data)

    def acquire(self) -> Value:
        """Read a counter, and with it everything written before it was last advanced."""
        loaded = self.k.ir.load_atomic(self.ir, "acquire", 8, typ=llvm_type("i64"))
        return Value(self.k, loaded, "i64")

    def advance(self, step: Count = 1) -> Value:
        """Add to a counter that threads share, and return what it held."""
        before = self.k.ir.atomic_rmw("add", self.ir, self.k.index(step).ir, "acq_rel")
        return Value(self.k, before, "i64")


class Variable:
    """A value that changes from one turn of a loop to the next."""

    def __init__(self, initial: Value) -> None:
        self._initial, builder = initial, initial.k.ir
        # Only slots in the entry block are promoted to registers.
        with builder.goto_entry_block():
            self._slot = builder.alloca(initial.ir.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._initial.like(self._initial.k.ir.load(self._slot))

    @value.setter
    def value(self, new: Number) -> None:
        _, value = self._initial.k.alike(self._initial, new)
        self._initial.k.ir.store(value.ir, self._slot)
