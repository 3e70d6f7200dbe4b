"""From hidden states to one vector, as sentence-transformers does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphrt import ops
from graphrt.blocks.checkpoint import Weights
from graphrt.blocks.layers import ACTIVATIONS, linear
from graphrt.errors import GraphError, InputError, ModelError
from graphrt.formats.sentence import POOLING_MODES, Dense, Normalize
from graphrt.graph.graph import Graph
from graphrt.graph.tensor import Tensor, substituted
from graphrt.tasks.texts import check_flag, check_text
from graphrt.tasks.usage import Usage

# The row before a checkpoint's own modules, and after them.
POOLED, PROJECTED = "embedding.pooled", "embedding.projected"


@dataclass(frozen=True)
class Recipe:
    """The choices that change the graph. Sizes are inputs, so that new ones compile nothing."""

    pooling: tuple[str, ...]
    normalize: bool
    cuts: bool = False  # Reads "dimensions": how many leading elements make up the unit vector.
    skips: bool = False  # Reads "skipped": how many leading tokens are left out of the pooling.

    @staticmethod
    def chosen(
        usage: Usage,
        pooling: Any = None,
        normalize: bool | None = None,
        dimensions: int | None = None,
        prompted: bool = False,
    ) -> Recipe:
        """None means what the checkpoint declares."""
        if pooling is not None and pooling not in POOLING_MODES:
            raise InputError(f"pooling must be one of {', '.join(POOLING_MODES)}, not {pooling!r}")
        unit = usage.normalize if normalize is None else check_flag(normalize, "normalize")
        # A checkpoint's own truncate_dim comes after its Normalize; a caller's cut comes before.
        cuts = dimensions is not None or (bool(normalize) and usage.truncate_dim is not None)
        modes = usage.pooling if pooling is None else (pooling,)
        return Recipe(modes, unit, unit and cuts, prompted and not usage.include_prompt)


def choose_prompt(usage: Usage, prompt: str | None, name: str | None) -> str:
    if prompt is not None:
        check_text(prompt, "prompt")
        if name is not None:
            raise InputError("give prompt or prompt_name, not both")
        return prompt
    name = usage.default_prompt_name if name is None else name
    if name not in (None, *usage.prompts):
        raise InputError(f"the model has no prompt named {name!r}; it has {list(usage.prompts)}")
    return "" if name is None else usage.prompts[name]


def choose_width(usage: Usage, dimensions: Any, width: int) -> int:
    if dimensions is None:
        return min(usage.truncate_dim or width, width)
    whole = isinstance(dimensions, int | np.integer) and not isinstance(dimensions, bool)
    if not whole or not 1 <= dimensions <= width:
        raise InputError(f"dimensions must be a whole number from 1 to {width}, not {dimensions!r}")
    return int(dimensions)


def add_entry(
    graph: Graph, pooling: Sequence[str], modules: Sequence[Dense | Normalize], normalize: bool
) -> None:
    x = _pooled(graph, pooling, None).named(POOLED)
    for module in modules:
        x = _dense(x, module, Weights(module.tensors)) if isinstance(module, Dense) else _unit(x)
    x.named(PROJECTED)
    graph.output("embedding", (_unit(x) if normalize else x)[0])
    graph.entry("embed", ["embedding"])


def graph_for(model: Graph, recipe: Recipe) -> Graph:
    """Pool as the recipe says, and put the result through the model's modules again."""
    graph, names = model.with_outputs({}), model.names
    skipped = graph.input("skipped", (), "i32") if recipe.skips else None
    pooled = _pooled(model, recipe.pooling, skipped)
    try:
        (x,) = substituted([names[PROJECTED]], {names[POOLED]: pooled})
    except GraphError:
        raise InputError("this model's modules need its own poolings, side by side") from None
    if recipe.cuts:
        x = ops.where(ops.arange(x.shape[-1]) < graph.input("dimensions", (), "i32"), x, 0)
    return graph.with_outputs({"embedding": (_unit(x) if recipe.normalize else x)[0]})


def _pooled(graph: Graph, modes: Sequence[str], skipped: Tensor | None) -> Tensor:
    return ops.concat([_pool(graph.outputs["hidden"], mode, skipped) for mode in modes], axis=-1)


def _pool(x: Tensor, mode: str, skipped: Tensor | None) -> Tensor:
    """[n, width] to [1, width]."""
    positions = ops.arange(x.shape[0])[:, None]
    pooled = None if skipped is None else positions >= skipped

    def only_pooled(values: Tensor, otherwise: float = 0) -> Tensor:
        return values if pooled is None else ops.where(pooled, values, otherwise)

    def total(values: Tensor) -> Tensor:
        return ops.sum(only_pooled(values), axis=0, keepdims=True)

    count = ops.maximum(total(ops.broadcast_to(ops.cont(1.0), positions.shape)), 1e-9)
    match mode:
        case "cls":
            return x[:1] if skipped is None else x[ops.minimum(skipped, x.shape[0] - 1)[None]]
        case "lasttoken":
            return x[-1:]
        case "max":
            return ops.max(only_pooled(x, -np.inf), axis=0, keepdims=True)
        case "mean":
            return total(x) / count
        case "mean_sqrt_len_tokens":
            return total(x) / ops.sqrt(count)
        case _:
            return total(x * (positions + 1)) / ops.maximum(total(positions + 1.0), 1e-9)


def _dense(x: Tensor, module: Dense, w: Weights) -> Tensor:
    y = ACTIVATIONS[module.activation](linear(x, w.linear, bias=module.bias))
    projects = module.residual and x.shape != y.shape
    if len(module.tensors) > 1 + module.bias + projects:
        raise ModelError(
            f"the weights in {module.tensors.path} have {', '.join(module.tensors):.200}, "
            "which is more than its config.json declares"
        )
    if not module.residual:
        return y
    return y + (linear(x, w.residual, bias=False) if projects else x)


def _unit(x: Tensor) -> Tensor:
    return x / ops.maximum(ops.sqrt(ops.sum(x * x, axis=-1, keepdims=True)), 1e-12)
