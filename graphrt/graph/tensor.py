"""A tensor is a node: an op, its inputs and the type that results. It holds no numbers."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from graphrt.errors import GraphError, sketch
from graphrt.graph.op import COMPUTED, REGISTRY, Op, Type, Varies, is_foreign
from graphrt.graph.origin import caller, locate
from graphrt.graph.sizes import as_shape, names_in

_serials = itertools.count()


def _operator(name: str, *, swap: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def apply(self: Tensor, other: Any) -> Tensor:
        return REGISTRY[name]()(*((other, self) if swap else (self, other)))

    return apply


def _arithmetic(name: str) -> tuple[Callable[[Tensor, Any], Tensor], ...]:
    return _operator(name), _operator(name, swap=True)


class Tensor:
    def __init__(self, op: Op, inputs: Sequence[Any]) -> None:
        self.op = op
        self.inputs: tuple[Tensor, ...] = tuple(inputs)
        self.origin = caller()
        self.names: tuple[str, ...] = ()
        self.serial = next(_serials)  # Inputs are made first, so this is a topological order.
        try:
            for operand in inputs:
                check_tensor(operand)
            self.type = _checked_type(op, inputs)
            self.requires = tuple(op.requires(*inputs))
        except GraphError as error:
            raise locate(error, op.name, inputs) from None
        self.shape, self.dtype = self.type
        self.lengths = names_in((self.shape, tuple(op.attributes.values())))
        own = Varies.BY_SEQUENCE if self.lengths else op.varies
        self.varies: Varies = max([own, *(operand.varies for operand in self.inputs)])
        # Equal keys mean equal values, whichever graph or pass made the two tensors.
        recipe = repr((op.recipe, [operand.key for operand in self.inputs]))
        self.key: str = hashlib.blake2b(recipe.encode(), digest_size=16).hexdigest()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def named(self, name: str) -> Tensor:
        """This tensor, now to be had by name. A `#` becomes 0, then 1 the next time, and so on."""
        if not isinstance(name, str) or not name:
            self._refuse("named", f"a name must be a string, not {name!r}")
        self.names += (name,)
        return self

    def _refuse(self, who: str, why: str) -> NoReturn:
        raise locate(GraphError(why), who, [self])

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
        if isinstance(exponent, Tensor):
            self._refuse("pow", "for a tensor as the exponent, use ops.exp and ops.log")
        if exponent in (0.5, -0.5) or exponent in range(-16, 0):
            return REGISTRY["sqrt"]()(self) if exponent == 0.5 else 1 / self**-exponent
        if exponent not in range(1, 17):
            self._refuse("pow", f"for the exponent {exponent!r}, use ops.exp and ops.log")
        return self if exponent == 1 else self * self ** (exponent - 1)

    def __matmul__(self, other: Any) -> NoReturn:
        self._refuse("matmul", "write x @ w.T as ops.mul_mat(w, x)")

    __rmatmul__ = __matmul__

    def __getitem__(self, index: Any) -> Tensor:
        view: Any = REGISTRY["view"]
        return view.of(self, index)  # type: ignore[no-any-return]

    def __bool__(self) -> NoReturn:
        self._refuse("bool", "a tensor has no value while building; use ops.where")

    def __iter__(self) -> NoReturn:
        self._refuse("iter", "a tensor cannot be looped over; index it instead")


def _checked_type(op: Op, inputs: Sequence[Tensor]) -> Type:
    if not is_foreign(type(op)):
        return op.infer(*inputs)
    try:
        result = op.infer(*inputs)
    except TypeError as error:  # Such as the wrong number of operands.
        raise GraphError(str(error)) from error
    if not isinstance(result, Type) or result.dtype not in COMPUTED:
        raise GraphError(f"infer must give an rt.Type of f32, i32 or bool, not {sketch(result)}")
    return Type(as_shape(result.shape), result.dtype)


def check_tensor(x: Any) -> Tensor:
    if not isinstance(x, Tensor):
        hint = "; ops.cont makes one of an array" if isinstance(x, np.ndarray) else ""
        raise GraphError(f"it takes a graph's tensors, not {sketch(x)}{hint}")
    return x


def ancestry(tensors: Iterable[Tensor], stop: Container[Tensor] = frozenset()) -> list[Tensor]:
    """These tensors and all that they are made from, as far back as `stop`, in order."""
    seen, pending = set(), list(tensors)
    while pending:
        if (tensor := pending.pop()) not in seen:
            seen.add(tensor)
            pending += () if tensor in stop else tensor.inputs
    return sorted(seen, key=lambda tensor: tensor.serial)


def substituted(tensors: Sequence[Tensor], new: Mapping[Tensor, Tensor]) -> list[Tensor]:
    """The tensors as they would be if some that they are made from were replaced."""
    made = dict(new)
    for node in ancestry(tensors, stop=new):
        if node not in new and any(x in made for x in node.inputs):
            made[node] = Tensor(node.op, [made.get(x, x) for x in node.inputs])
            made[node].origin, made[node].names = node.origin, node.names
    return [made.get(tensor, tensor) for tensor in tensors]
