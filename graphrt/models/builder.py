"""The registry that finds a builder by a config's `model_type`, and builders in users' files."""

from __future__ import annotations

import os
import runpy
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graphrt import ops
from graphrt.blocks.checkpoint import Config, Weights
from graphrt.errors import GraphError, InputError, ModelError, UnusedWeightsWarning, sketch, warn
from graphrt.formats.tensors import Tensors
from graphrt.graph.origin import blaming
from graphrt.graph.tensor import Tensor
from graphrt.models.context import Context
from graphrt.models.heads import STANDARD_HEADS, Head
from graphrt.models.layout import Layout

BUILDER_KEY = "graphrt_builder"  # In the config of a model that was trained with a user's builder.


@dataclass(slots=True)
class Tokens:
    """One text, as i32 tensors of length n."""

    ids: Tensor
    segments: Tensor  # 0, or 1 in the second text of a pair.
    max_length: int | None = None  # A builder with a table of positions sets this.

    @property
    def positions(self) -> Tensor:
        return ops.arange(self.ids.shape[0])


# By the end of a name: a product's or a list's size, a tensor's shape, or its first value.
Sizes = Mapping[str, Any]
Builder = Callable[[Config, Weights, Any], Tensor]


@dataclass
class Architecture:
    """A builder from `Tokens` to hidden states, with its heads, or from a `Context` to logits."""

    encode: Builder
    registrar: str  # The module that registered it.
    source: str  # The name of that module's file.
    decodes: bool
    layout: Layout
    heads: dict[str, Head] = field(default_factory=STANDARD_HEADS.copy)
    own_sizes: Callable[[Config], Sizes] = lambda cfg: {}

    def __call__(self, cfg: Config, w: Weights, text: Tokens | Context) -> Tensor:
        return self.encode(cfg, w, text)

    @property
    def is_built_in(self) -> bool:
        return self.registrar.startswith("graphrt.")

    @property
    def users_file(self) -> str | None:
        return None if self.is_built_in else self.source

    def account_for(
        self, cfg: Config, tensors: Tensors, read: Collection[str], heads: bool = True
    ) -> None:
        """Object to wrong sizes, and to tensors that a graph leaves out, as a user's may mean to.

        Without `heads`, only those count that are inside the modules which it reads.
        """
        if self.is_built_in:
            self.layout.check_sizes(cfg, tensors, read)
        names = self.layout.unexplained(cfg, tensors, read)
        if not heads:
            modules = {name.partition(".")[0] for name in read}
            names = [name for name in names if name.partition(".")[0] in modules]
        if not names:
            return
        listed = ", ".join(names[:2]) + f" and {len(names) - 2:,} more" * (len(names) > 2)
        if self.is_built_in:
            raise ModelError(
                f"the weights in {tensors.path} have {listed}, which a model of this config does "
                "not use, so its results could be wrong; run it with a builder of your own "
                "(--builder), or save it without what it does not need"
            )
        warn(UnusedWeightsWarning(f"the builder in {self.source} does not use {listed}"))

    def sizes(self, function: Callable[[Config], Sizes]) -> Callable[[Config], Sizes]:
        """Register the sizes of new tensors, for training, where BERT's names do not give them."""
        self.own_sizes = function
        return function

    def head(self, task: str) -> Callable[[Head], Head]:
        """Register the builder from hidden states to a task's logits, in place of BERT's."""
        if task not in STANDARD_HEADS:
            raise GraphError(f"a head is for {' or '.join(STANDARD_HEADS)}, not {sketch(task)}")

        def register(head: Head) -> Head:
            self.heads[task] = head
            return head

        return register


_BUILDER_MODULE = "graphrt_builder"
_ARCHITECTURES: dict[str, Architecture] = {}


def architecture(
    *model_types: str, decoder: bool = False, layout: Layout | None = None
) -> Callable[[Builder], Architecture]:
    """Register a builder for the checkpoints whose config.json has one of these `model_type`s."""
    if not model_types or not all(isinstance(name, str) for name in model_types):
        raise GraphError(f'write @architecture("model_type"), not {sketch(model_types)}')
    caller = sys._getframe(1)
    registrar, source = caller.f_globals.get("__name__", ""), Path(caller.f_code.co_filename).name

    def register(encode: Builder) -> Architecture:
        made = Architecture(encode, registrar, source, decoder, layout or layout_of(model_types[0]))
        _ARCHITECTURES.update(dict.fromkeys(model_types, made))
        return made

    return register


def layout_of(model_type: str) -> Layout:
    """A variant of a family reads that family's checkpoints."""
    return _ARCHITECTURES[model_type].layout if model_type in _ARCHITECTURES else Layout()


def run_builder_file(path: str | os.PathLike[str]) -> dict[str, Architecture]:
    """Run a user's file, and give the users' architectures that are then known.

    The file's own are for one load alone, so one that redefines "bert" changes no other model.
    """
    if not isinstance(path, str | os.PathLike) or not Path(path).is_file():
        raise InputError(f"the builder must be a Python file, and there is no file {path!s}")
    before = dict(_ARCHITECTURES)
    try:
        with blaming("the builder"):
            runpy.run_path(str(Path(path).absolute()), run_name=_BUILDER_MODULE)
        users = {n: x for n, x in _ARCHITECTURES.items() if not x.is_built_in}
        # If none is new, the file may only import a module that has been run before.
        return {name: each for name, each in users.items() if each is not before.get(name)} or users
    finally:
        for name, each in list(_ARCHITECTURES.items()):
            # What it imported stays registered, as a module is run only once.
            if each.registrar == _BUILDER_MODULE:
                del _ARCHITECTURES[name]
                _ARCHITECTURES.update({name: before[name]} if name in before else {})


def find_architecture(cfg: Config, own: dict[str, Architecture] | None) -> Architecture:
    """`own` are from a builder file. It was given to be used, so no other will stand in."""
    model_type, known = cfg.get("model_type", ""), _ARCHITECTURES if own is None else own
    found = known.get(model_type)
    if BUILDER_KEY in cfg and own is None and (found is None or found.is_built_in):
        raise ModelError(
            f"{cfg.settings.path} is of a model that was trained with the builder in "
            f"{cfg[BUILDER_KEY]!s:.80}; give that file as --builder"
        )
    if found is None:
        names = ", ".join(sorted(known))
        advice = (
            f"graphrt runs {names}, and others from a builder file (--builder)"
            if own is None
            else f"the builder file defines {names or 'none with @rt.architecture'}"
        )
        raise ModelError(
            f"{cfg.settings.path} has model_type {model_type!r}, for which there is no builder; "
            + advice
        )
    if cfg.get(BUILDER_KEY, found.source) != found.source:
        trained = (
            f"{cfg.settings.path.parent} was trained with the builder in {cfg[BUILDER_KEY]:.80}"
        )
        warn(UserWarning(f"{trained}, and is being run with the one in {found.source}"))
    if found.is_built_in:
        found.layout.check_config(cfg)
    return found
