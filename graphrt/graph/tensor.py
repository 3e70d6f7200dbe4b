"""A tensor is a node: an op, its inputs and the type that results. It holds no numbers."""

from __future__ import annotations

import hashlib
import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from graphrt.errors import GraphError
from graphrt.graph.op import REGISTRY, Op, Type, Varies
from graphrt.graph.sizes import names_in

_PACKAGE = Path(__file__).parent.parent
_INTERNAL = (str(_PACKAGE / "graph"), str(_PACKAGE / "ops"))
_serials = itertools.count()


def _operator(name: str, *, swap: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def apply(self: Tensor, other: Any) -> Tensor:
        return REGISTRY[name]()(*((other, self) if swap else (self, other)))

    return apply


def _arithmetic(name: str) -> tuple[Callable[[Tensor, Any], Tensor], ...]:
    return _operator(name), _operator(name, swap=True)


def _caller() -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_INTERNAL):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


class Tensor:
    def __init__(self, op: Op, inputs: Sequence[Any]) -> None:
        self.op = op
        self.inputs: tuple[Tensor, ...] = tuple(inputs)
        self.origin = _caller()  # The builder's file and line.
        self.serial = next(_serials)  # Inputs are made first, so this is a topological order.
        try:
            for operand in inputs:
                if not isinstance(operand, Tensor):
                    raise GraphError(f"it takes a graph's tensors, not {type(operand).__name__}")
            self.type: Type = op.infer(*inputs)
            self.requires = tuple(op.requires(*inputs))
        except GraphError as error:
            given = ", ".join(str(x.type) if isinstance(x, Tensor) else "?" for x in inputs)
            raise GraphError(f"{op.name}({given}) at {self.origin}: {error}") from None
        self.shape, self.dtype = self.type
        self.lengths = names_in((self.shape, tuple(op.attributes.values())))
        own = Varies.BY_SEQUENCE if self.lengths else op.varies
        self.varies: Varies = max([own, *(operand.varies for operand in self.inputs)])
        # Equal keys mean equal values, whichever graph or pass made the two tensors.
        recipe = repr((op.name, op, [operand.key for operand in self.inputs]))
        self.key: str = hashlib.blake2b(recipe.encode(), digest_size=16).hexdigest()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"<{self.op.name} {self.type}>"

    __add__, __radd__ = _arithmetic("add")
    __sub__, __rsub__ = _arithmetic("sub")
    __mul__, __rmul__ = _arithmetic("mul")
    __truediv__, __rtruediv__ = _arithmetic("div")
    __floordiv__, __rfloordiv__ = _arithmetic("floor_div")
    __mod__, __rmod__ = _arithmetic("mod")
    __and__, __rand__ = _arithmetic("logical_and")
    __or__, __ror__ = _arithmetic("logical_or")
    __lt__, __gt__ = _arithmetic("less")
    __le__, __ge__ = _arithmetic("less_equal")
    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__
    __array_ufunc__ = None  # So that `array * tensor` comes here too.

    def __neg__(self) -> Tensor:
        return REGISTRY["neg"]()(self)

    def __abs__(self) -> Tensor:
        return REGISTRY["abs"]()(self)

    def __invert__(self) -> Tensor:
        return REGISTRY["logical_not"]()(self)

    def __pow__(self, exponent: Any) -> Tensor:
        if exponent in (0.5, -0.5) or exponent in range(-16, 0):
            return REGISTRY["sqrt"]()(self) if exponent == 0.5 else 1 / self**-exponent
        if exponent not in range(1, 17):
            raise GraphError(f"{self} ** {exponent!r} at {_caller()}: use ops.exp and ops.log")
        return self if exponent == 1 else self * self ** (exponent - 1)

    def __matmul__(self, other: Any) -> NoReturn:
        raise GraphError(f"{self} @ ... at {_caller()}: write x @ w.T as ops.mul_mat(w, x)")

    __rmatmul__ = __matmul__

    def __getitem__(self, index: Any) -> Tensor:
        view: Any = REGISTRY["view"]
        return view.of(self, index)  # type: ignore[no-any-return]

    def __bool__(self) -> NoReturn:
        raise GraphError(f"{self} at {_caller()} has no value while building; use ops.where")

    def __iter__(self) -> NoReturn:
        raise GraphError(f"{self} at {_caller()} cannot be looped over; index it instead")


def ancestry(tensors: Iterable[Tensor]) -> list[Tensor]:
    """These tensors and all that they are made from, each after its inputs."""
    seen, pending = set(), list(tensors)
    while pending:
        if (tensor := pending.pop()) not in seen:
            seen.add(tensor)
            pending += tensor.inputs
    return sorted(seen, key=lambda tensor: tensor.serial)
