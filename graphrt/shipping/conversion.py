"""Write a model as a .grt file, a slab of one tensor at a time, and measure what that lost."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from graphrt.errors import InputError, ModelError
from graphrt.files import replacing
from graphrt.formats import grt
from graphrt.graph.encodings import ENCODINGS
from graphrt.graph.op import Array
from graphrt.graph.sizes import fixed
from graphrt.graph.tensor import Tensor
from graphrt.ops.encoded import leaves, stored_as
from graphrt.shipping.probes import Loss, column_importance, loss, results
from graphrt.shipping.quantiser import Quantiser, narrowed
from graphrt.shipping.types import TYPES, choose_types
from graphrt.tasks.blueprint import Blueprint
from graphrt.tasks.model import Model

_SLAB = 2**19  # Weights that are converted at a time.
Progress = Callable[[int, int], None]  # Takes how many weights are done, and their total.


@dataclass(frozen=True)
class Converted(Loss):
    bytes: int
    source_bytes: int


def convert(
    model: Model, output: str | os.PathLike[str], asked: str, progress: Progress
) -> Converted:
    blueprint, path = model.blueprint, Path(output).expanduser()
    if path.exists() and any(
        path.samefile(file.path) for file in blueprint.files if file.path.exists()
    ):
        raise InputError(f"{path} is the model itself; write the new one to another file")
    blueprint.verify()
    wanted = results(model, blueprint)
    with replacing(path) as draft:
        with draft.open("wb") as file:
            writer = grt.Writer(file)
            numbers = _write_tensors(model, writer, asked, progress)
            usage = replace(blueprint.usage, max_length=model.max_length)
            writer.finish(replace(blueprint, usage=usage).header(numbers))
        lost = loss(wanted, results(model, Blueprint.open(draft)))
        size = draft.stat().st_size
    return Converted(**vars(lost), bytes=size, source_bytes=blueprint.size)


def check_request(output: object, asked: str) -> None:
    if asked not in list(TYPES):
        raise InputError(f"the type must be one of {', '.join(TYPES)}, not {asked!r}")
    if not isinstance(output, str | os.PathLike) or Path(output).suffix.lower() != ".grt":
        raise InputError(f"the output's name must end in .grt, and {output!s:.200} does not")
    if (path := Path(output).expanduser()).exists() and not path.is_file():
        raise InputError(f"cannot write {path}: it is not a regular file")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")


def _write_tensors(
    model: Model, writer: grt.Writer, asked: str, progress: Progress
) -> dict[Tensor, int]:
    types, sources = choose_types(model.graph, asked), leaves(model.graph)
    importance = column_importance(model) if asked in ENCODINGS else {}
    quantiser = functools.cache(lambda dtype: Quantiser(ENCODINGS[dtype], model.threads))
    done, total = 0, sum(math.prod(map(fixed, tensor.shape)) for tensor in types)

    def pieces(tensor: Tensor, dtype: str) -> Iterator[Array]:
        nonlocal done
        source, held = sources[tensor]
        for stored, rows in _slabs(tensor, model.blueprint):
            if not np.isfinite(rows).all() and dtype != "f32":
                raise ModelError(f"{source.label} holds NaN or infinity; convert it to f32")
            try:
                if dtype == held:
                    yield stored
                elif dtype in ENCODINGS:
                    yield quantiser(dtype).encode(
                        rows, importance.get(tensor, np.ones(1, np.float32))
                    )
                else:
                    yield narrowed(rows, dtype)
            except FloatingPointError:
                raise ModelError(
                    f"{source.label} is too large for {dtype}; convert it to f32"
                ) from None
            progress(done := done + rows.size, total)

    return {
        x: writer.add(sources[x][0].label, dtype, tuple(map(fixed, x.shape)), pieces(x, dtype))
        for x, dtype in types.items()
    }


def _slabs(tensor: Tensor, blueprint: Blueprint) -> Iterator[tuple[Array, Array]]:
    """Runs of a tensor's rows: as they are stored, and as numbers."""
    stored = stored_as(tensor)
    assert stored
    array = np.atleast_1d(stored[0].array)
    rows = array.reshape(-1, array.shape[-1])
    step = max(1, _SLAB // (fixed(tensor.shape[-1]) if tensor.ndim else 1))
    for first in range(0, len(rows), step):
        blueprint.verify()
        slab = rows[first : first + step]
        numbers = tensor.op.reference(slab) if tensor.inputs else slab
        yield slab, numbers.astype(np.float32) if tensor.inputs else numbers
        blueprint.release()
