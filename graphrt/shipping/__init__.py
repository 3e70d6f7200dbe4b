"""A model made ready to hand on: as one file."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from graphrt.tasks.model import Model, load

if TYPE_CHECKING:
    from graphrt.shipping.conversion import Converted


def convert(
    model: Model | str | os.PathLike[str],
    output: str | os.PathLike[str],
    type: str = "f16",
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Converted:
    """Write a model, or what `load` would open, as one .grt file with weights of this type."""
    from graphrt.shipping import conversion  # It imports the whole compiler.

    conversion.check_request(output, type)
    loaded = model if isinstance(model, Model) else load(model)
    return conversion.convert(loaded, output, type, progress)
