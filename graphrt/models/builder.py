"""The registry that finds a builder by a config's `model_type`, and builders in users' files."""

from __future__ import annotations

import os
import runpy
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from graphrt import ops
from graphrt.blocks.checkpoint import Config, Weights
from graphrt.errors import GraphError, InputError, ModelError, sketch
from graphrt.graph.origin import blaming
from graphrt.graph.tensor import Tensor
from graphrt.models.heads import STANDARD_HEADS, Head


@dataclass
class Tokens:
    """One text, as i32 tensors of length n."""

    ids: Tensor
    segments: Tensor  # 0, or 1 in the second text of a pair.
    max_length: int | None = None  # A builder with a table of positions sets this.

    @property
    def positions(self) -> Tensor:
        return ops.arange(self.ids.shape[0])


Encoder = Callable[[Config, Weights, Tokens], Tensor]


@dataclass
class Architecture:
    """A builder from tokens to hidden states [n, width], and the heads that can follow it."""

    encode: Encoder
    heads: dict[str, Head] = field(default_factory=STANDARD_HEADS.copy)

    def __call__(self, cfg: Config, w: Weights, text: Tokens) -> Tensor:
        return self.encode(cfg, w, text)

    def head(self, task: str) -> Callable[[Head], Head]:
        """Register the builder from hidden states to a task's logits, in place of BERT's."""
        if task not in STANDARD_HEADS:
            raise GraphError(f"a head is for {' or '.join(STANDARD_HEADS)}, not {sketch(task)}")

        def register(head: Head) -> Head:
            self.heads[task] = head
            return head

        return register


_ARCHITECTURES: dict[str, Architecture] = {}


def architecture(model_type: str) -> Callable[[Encoder], Architecture]:
    """Register a builder for the checkpoints whose config.json has this `model_type`."""
    if not isinstance(model_type, str):
        raise GraphError(f'write @architecture("model_type"), not {sketch(model_type)}')

    def register(encode: Encoder) -> Architecture:
        _ARCHITECTURES[model_type] = Architecture(encode)
        return _ARCHITECTURES[model_type]

    return register


def run_builder_file(path: str | os.PathLike[str]) -> dict[str, Architecture]:
    """Run a user's file, and give the architectures that it registers.

    They are for one load alone, so a file that redefines "bert" changes no other model.
    """
    if not isinstance(path, str | os.PathLike) or not Path(path).is_file():
        raise InputError(f"the builder must be a Python file, and there is no file {path!s}")
    before = dict(_ARCHITECTURES)
    try:
        with blaming("the builder"):
            runpy.run_path(str(Path(path).absolute()), run_name="graphrt_builder")
        return {name: new for name, new in _ARCHITECTURES.items() if new is not before.get(name)}
    finally:
        _ARCHITECTURES.update(before)
        for name in set(_ARCHITECTURES) - set(before):
            del _ARCHITECTURES[name]


def find_architecture(cfg: Config, own: dict[str, Architecture]) -> Architecture:
    """`own` are from a builder file. It was given to be used, so no other will stand in."""
    model_type, known = cfg.get("model_type", ""), own or _ARCHITECTURES
    if model_type not in known:
        names = ", ".join(sorted(known))
        advice = (
            f"the builder file defines {names}"
            if own
            else f"graphrt runs {names}, and others from a builder file (--builder)"
        )
        raise ModelError(
            f"{cfg.settings.path} has model_type {model_type!r}, for which there is no builder; "
            + advice
        )
    return known[model_type]
