"""Products whose rows choose their weights as the program runs, such as a mixture of experts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from graphrt.codegen.frame import Frame
from graphrt.codegen.tiles import Matrix
from graphrt.errors import GraphError
from graphrt.graph.sizes import fixed, product
from graphrt.graph.tensor import Tensor
from graphrt.passes.groups import DenseGroup
from graphrt.simd.values import Value

_GATHERED = 144  # Rows that have chosen one matrix, and go through it together.


class Rows(NamedTuple):
    """A block of rows, and which weights of a stack they meet."""

    matrix: Matrix
    height: Value
    number: Callable[[Value], Value]  # Each one's place among the result's rows.
    stack: tuple[Value, ...] = ()


@contextmanager
def by_choice(frame: Frame, group: DenseGroup) -> Iterator[tuple[Rows, Value]]:
    """Loop over the matrices that any row has chosen, with those rows gathered into blocks."""
    k, (w, x, choices, *more) = frame.k, group.product.inputs
    each, stacked = fixed(choices.shape[1]), fixed(w.shape[0]) if w.ndim == 3 else 1
    options, pairs = _stored_parts(frame, [w, *more]), frame.size(product(choices.shape))
    chosen, numbers = frame.reserve(product(choices.shape), "i32"), frame.reserve(_GATHERED, "i32")
    gathered = Matrix(frame.reserve(_GATHERED * x.shape[-1], x.dtype), fixed(x.shape[-1]))
    with k.loop(pairs) as pair:
        choice = frame.read(choices, (pair // each, pair % each))
        chosen[pair] = frame.checked(group.product, choice, stacked * len(options)).to("i32")
    with k.loop(stacked * len(options)) as choice:
        cursor = k.var(0)
        with k.repeat() as leave_if:
            count = k.var(0)
            with k.repeat() as stop_if:
                stop_if(((pair := cursor.value) >= pairs) | (count.value >= _GATHERED))
                with k.when(chosen[pair].to("i64").equals(choice)):
                    frame.row(x, (pair // each, pair % each)).keep(gathered.row(count.value))
                    numbers[count.value] = pair.to("i32")
                    count.value += 1
                cursor.value += 1
            leave_if(count.value.equals(0))
            stack = (choice % stacked,) * (w.ndim - 2)
            with frame.standing_for(options, choice // stacked):
                yield Rows(gathered, count.value, lambda r: numbers[r].to("i64"), stack), choice


def _stored_parts(frame: Frame, matrices: list[Tensor]) -> list[Sequence[Tensor]]:
    """What each matrix is read from. The code is written for the first, so all must be like it."""
    if len(matrices) == 1:
        return [()]
    parts = [(w,) if w in frame.operands else w.inputs for w in matrices]
    forms = {
        (w in frame.operands or w.op.recipe, *((x.type, x in frame.operands) for x in stored))
        for w, stored in zip(matrices, parts, strict=True)
    }
    if len(forms) > 1 or not frame.operands.issuperset(parts[0]):
        raise GraphError("the matrices in mul_mat_id's list must be stored, and all in one type")
    return list(parts)
