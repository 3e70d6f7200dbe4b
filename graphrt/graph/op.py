"""What every op supplies, and the registry through which graphs find ops by name."""

from __future__ import annotations

import dataclasses
import enum
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    NamedTuple,
    Self,
    TypeAlias,
    TypeVar,
    dataclass_transform,
)

import numpy as np

from graphrt.errors import GraphError
from graphrt.graph.origin import locate
from graphrt.graph.sizes import Dim, Shape, Size, evaluate, spell

if TYPE_CHECKING:
    from graphrt.graph.tensor import Tensor

Array = np.ndarray[Any, Any]
Gradients: TypeAlias = "Sequence[Tensor | None]"

# NumPy has no bf16, so those arrays hold the raw bits.
DTYPES: dict[str, np.dtype[Any]] = {
    "f32": np.dtype(np.float32),
    "i32": np.dtype(np.int32),
    "bool": np.dtype(np.bool_),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(np.uint16),
    "i16": np.dtype(np.int16),
    "i8": np.dtype(np.int8),
    "u8": np.dtype(np.uint8),
}
COMPUTED = ("f32", "i32", "bool")  # The other types only hold weights or quantised rows.


def as_dtype(dtype: Any) -> Any:
    """A NumPy type by its name here. Anything else is left for a type rule to judge."""
    name = str(np.dtype(dtype) if isinstance(dtype, type) else dtype)
    return {DTYPES[ours].name: ours for ours in COMPUTED}.get(name, dtype)


class Varies(enum.IntEnum):
    """How often a tensor's numbers change."""

    NEVER = 0
    BY_RUN = 1
    BY_SEQUENCE = 2


class Type(NamedTuple):
    shape: Shape
    dtype: str

    def __str__(self) -> str:
        return self.dtype + spell(self.shape)


@dataclasses.dataclass(frozen=True)
class Op:
    """An operation with its attributes. Calling it on tensors adds a node to their graph."""

    name: ClassVar[str]
    version: ClassVar[int | None]  # None marks the compiler's own forms, which are never saved.
    family: ClassVar[str] = "plain"  # For pictures.
    varies: ClassVar[Varies] = Varies.NEVER  # Apart from what its inputs bring.

    def infer(self, *inputs: Any) -> Type:
        """The result's type; raises GraphError if the inputs do not suit."""
        raise NotImplementedError

    def reference(self, *inputs: Any) -> Any:
        """What the op means, in NumPy."""
        raise NotImplementedError("the op has no `reference` method")

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        """Given a loss's gradient at the result, that at each input; None where there is none.

        Each may still have axes that the input was broadcast along.
        """
        raise GraphError(f"{self.name}, used at {node.origin}, has no `gradient` method")

    def requires(self, *inputs: Any) -> Iterable[Dim]:
        """Sizes that must not be negative when the graph runs."""
        return ()

    def follows(self, axis: int, *inputs: Any) -> tuple[int | None, ...] | None:
        """If position i on a result axis needs only position i of each input, their axes.

        An input that lacks such an axis, and is needed whole, has None.
        """
        return None

    def resized(self, axis: int, size: Dim) -> Self:
        """This op, for inputs that were cut along an axis that it follows."""
        return self

    @property
    def attributes(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def recipe(self) -> str:
        """Equal for ops that do the same. A stored array is known by its `identity` instead."""
        return repr((self.name, [*map(_unambiguous, self.attributes.values())]))

    @property
    def code_recipe(self) -> str:
        """Equal for ops that can share a kernel."""
        return self.recipe

    def bound(self, lengths: Mapping[str, int]) -> Self:
        """This op with numbers in place of named lengths."""

        def bind(item: Any) -> Any:
            if isinstance(item, tuple):
                return tuple(map(bind, item))
            return evaluate(item, lengths) if isinstance(item, Size) else item

        return dataclasses.replace(self, **{k: bind(v) for k, v in self.attributes.items()})

    def __post_init__(self) -> None:
        if is_foreign(type(self)):
            if "name" not in vars(type(self)):
                problem = 'an op needs @rt.op("name") above its class'
            elif not _is_plain(tuple(self.attributes.values())):
                problem = "attributes are numbers, strings or tuples; pass arrays as operands"
            else:
                return
            raise locate(GraphError(problem), type(self).__name__, [])

    def __call__(self, *inputs: Any) -> Tensor:
        from graphrt.graph.tensor import Tensor

        return Tensor(self, inputs)


def is_foreign(kind: type[Op]) -> bool:
    """Whether an op is defined outside graphrt."""
    return not kind.__module__.startswith("graphrt.")


def _unambiguous(attribute: object) -> object:
    if isinstance(attribute, Size):  # As text, a length called `inf` would pass for the number.
        return attribute.terms
    return attribute.shape if isinstance(attribute, np.ndarray) else attribute


def _is_plain(item: object) -> bool:
    if isinstance(item, tuple):
        return all(map(_is_plain, item))
    return item is None or isinstance(item, int | float | str | Size)


REGISTRY: dict[str, type[Op]] = {}
OpType = TypeVar("OpType", bound=type[Op])


@dataclass_transform(frozen_default=True)
def op(name: str, version: int | None = 1) -> Callable[[OpType], OpType]:
    """Register an op; its annotated fields become attributes. A new meaning needs a new version."""
    if not isinstance(name, str) or not name.isidentifier():
        raise GraphError(f'write @op("name"), with one word as the name, not {name!r}')
    if name in REGISTRY and not is_foreign(REGISTRY[name]):
        raise GraphError(f"graphrt has an op called {name!r}; choose another name")

    def register(cls: OpType) -> OpType:
        cls.name, cls.version = name, version
        # Making a dataclass is slow enough to show at start-up, and most ops add no attribute.
        inherits_all = len(cls.__bases__) == 1 and not inspect.get_annotations(cls)
        REGISTRY[name] = cls if inherits_all else dataclasses.dataclass(frozen=True)(cls)
        return cls

    return register
