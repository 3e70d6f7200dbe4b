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
from graphrt.graph.sizes import MOST_AXES, Dim, Shape, as_shape, names_in, spell

_serials = itertools.count()


def _operator(name: str, *, swap: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def apply(self: Tensor, other: Any) -> Tensor:
        return REGISTRY[name]()(*((other, self) if swap else (self, other)))

    return apply


def _arithmetic(name: str) -> tuple[Callable[[Tensor, Any], Tensor], ...]:
    return _operator(name), _operator(name, swap=True)


class Tensor:
    op: Op
    inputs: tuple[Tensor, ...]
    origin: str
    names: tuple[str, ...]
    serial: int  # Inputs are made first, so this is a topological order.
    type: Type
    shape: Shape
    dtype: str
    requires: tuple[Dim, ...]
    lengths: set[str]
    varies: Varies
    key: str  # Equal keys mean equal values, whichever graph or pass made the two tensors.

    def __init__(self, op: Op, inputs: Sequence[Any]) -> None:
        try:
            for operand in inputs:
                check_tensor(operand)
            kind = _checked_type(op, inputs)
            requires = tuple(op.requires(*inputs))
        except GraphError as error:
            raise locate(error, op.name, inputs) from None
        lengths = names_in((*kind.shape, *op.attributes.values()))
        own = Varies.BY_SEQUENCE if lengths else op.varies
        recipe = repr((op.recipe, [operand.key for operand in inputs]))
        vars(self).update(
            op=op,
            inputs=tuple(inputs),
            origin=caller(),
            names=(),
            serial=next(_serials),
            type=kind,
            shape=kind.shape,
            dtype=kind.dtype,
            requires=requires,
            lengths=lengths,
            varies=max([own, *(operand.varies for operand in inputs)]),
            key=hashlib.blake2b(recipe.encode(), digest_size=16).hexdigest(),
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("origin", "names"):
            why = f"a tensor's {name} cannot be set; use ops.reshape, ops.cast or Tensor.named"
            self._refuse("setattr", why)
        vars(self)[name] = value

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
    try:
        result = op.infer(*inputs)
    except TypeError as error:  # Such as the wrong number of operands.
        raise GraphError(str(error)) from error
    if is_foreign(type(op)):
        if not isinstance(result, Type) or result.dtype not in COMPUTED:
            raise GraphError(
                f"infer must give an rt.Type of f32, i32 or bool, not {sketch(result)}"
            )
        result = Type(as_shape(result.shape), result.dtype)
    if len(result.shape) > MOST_AXES:
        raise GraphError(f"a tensor may have up to {MOST_AXES} axes")
    if any(isinstance(dim, int) and dim < 1 for dim in result.shape):
        raise GraphError(f"the result, {spell(result.shape)}, would be empty")
    return result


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
