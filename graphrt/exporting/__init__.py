"""A model as a C library. All of its code is generated; the system's C compiler only links."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphrt.tasks.model import Model, load

if TYPE_CHECKING:
    from graphrt.exporting.bundle import Exported

DEFAULT_NAME = "graphrt_model"


def export(
    model: Model | str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    task: str | None = None,
    target: str | None = None,
    name: str = DEFAULT_NAME,
    **options: Any,
) -> Exported:
    """Write a model, or what `load` would open, into a folder as a library that needs no Python.

    `task` is "embed", "classify" or "rerank". The other options are those of `Model.embed`.
    """
    from graphrt.exporting.bundle import Exporter  # It imports the IR builder.

    exporter = Exporter(target, name)
    loaded = model if isinstance(model, Model) else load(model)
    return exporter.export(loaded, Path(output).expanduser(), task, options)
