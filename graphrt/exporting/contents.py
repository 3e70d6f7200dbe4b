"""All that an export's code is written from."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files

import jinja2

from graphrt.exporting.status import Status
from graphrt.exporting.texts import Encoder
from graphrt.exporting.weights import Layout
from graphrt.runtime.executable import Image
from graphrt.simd.targets import Target


@dataclass(frozen=True, eq=False)
class Contents:
    name: str  # Of the files, the handle's type, and the start of each function's.
    task: str
    precision: str
    target: Target
    image: Image
    weights: Layout
    fixed_inputs: dict[str, int]  # The same for every sequence.
    computed_width: int
    width: int  # How much of that is the result.
    labels: list[str]
    min_length: int
    max_length: int
    vocabulary: int
    encoder: Encoder | None
    obstacle: str | None  # Why there is no encoder.

    @cached_property
    def header(self) -> str:
        source = files(__package__).joinpath("header.h.in").read_text(encoding="utf-8")
        template = jinja2.Template(source, trim_blocks=True, keep_trailing_newline=True)
        return str(template.render(vars(self), NAME=self.name.upper(), statuses=Status))
