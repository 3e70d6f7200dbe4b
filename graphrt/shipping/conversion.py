"""Write a model as a .grt file, a slab of one tensor at a time, and measure what that lost."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from graphrt.errors import InputError, ModelError
from graphrt.files import replacing
from graphrt.formats import grt
from graphrt.graph.encodings import ENCODINGS
from graphrt.graph.sizes import fixed
from graphrt.graph.tensor import Tensor
from graphrt.shipping.encoder import Encoder
from graphrt.shipping.probes import Loss, column_importance, loss, results
from graphrt.shipping.types import TYPES, choose_types, tensors_of
from graphrt.tasks.blueprint import Blueprint
from graphrt.tasks.model import Model

Progress = Callable[[int, int], None]  # Takes how many weights are done, and their total.


@dataclass(frozen=True)
class Converted(Loss):
    bytes: int
    source_bytes: int


def convert(
    model: Model, output: str | os.PathLike[str], asked: str, progress: Progress
) -> Converted:
    blueprint, path = model.blueprint, Path(output).expanduser()
    sources = (file.path for file in blueprint.files if file.path.exists())
    if path.exists() and any(map(path.samefile, sources)):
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
    names = tensors_of(model.graph)
    types = choose_types(model.graph, names, asked)
    importance = column_importance(model) if asked in ENCODINGS else {}
    shapes = {tensor: tuple(map(fixed, tensor.shape)) for tensor in names}
    done, total = 0, sum(map(math.prod, shapes.values()))

    def advance(count: int) -> None:
        nonlocal done
        model.blueprint.verify()
        model.blueprint.release()
        progress(done := done + count, total)

    encoder, numbers = Encoder(model.threads, advance), {}
    for tensor, name in names.items():
        pieces = encoder.pieces(tensor, types[tensor], importance.get(tensor))
        try:
            numbers[tensor] = writer.add(name, types[tensor], shapes[tensor], pieces)
        except FloatingPointError:
            raise ModelError(
                f"{name} is too large for {types[tensor]}, or is not finite; convert to f32"
            ) from None
    return numbers
