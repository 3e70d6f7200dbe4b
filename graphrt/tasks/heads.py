"""Add to a model's graph an entry point for each head that its checkpoint has."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from graphrt import ops
from graphrt.blocks.checkpoint import Config, Weights
from graphrt.errors import ModelError, sketch
from graphrt.formats.tensors import MissingTensorError
from graphrt.graph.graph import Graph
from graphrt.graph.origin import blaming, brief
from graphrt.graph.sizes import Dim, fixed, names_in
from graphrt.graph.tensor import Tensor
from graphrt.models.builder import Architecture
from graphrt.tasks import classification
from graphrt.tasks.classification import LOGITS

# What each task does, and how the names of transformers' classes for it end.
_TASKS = {
    "classify": ("classifying texts", "ForSequenceClassification"),
    "tag": ("tagging tokens", "ForTokenClassification"),
    "answer": ("answering questions", "ForQuestionAnswering"),
    "fill_mask": ("filling masks", "ForMaskedLM", "ForPreTraining"),
}


class Heads(NamedTuple):
    labels: list[str]
    logits: dict[str, Tensor]
    absent: dict[str, str]  # Why each other task has no head.


def add_heads(graph: Graph, architecture: Architecture, cfg: Config, w: Weights) -> Heads:
    heads = Heads([], {}, {})
    # Heads share tensor names, so a class that names its task decides; else the tensors do.
    named = [name for name in map(str, cfg.get("architectures", list[str]())) if "For" in name]
    for task, (_, *endings) in _TASKS.items():
        if named and not any(name.endswith(tuple(endings)) for name in named):
            heads.absent[task] = f"it is a {named[0]}"
            continue
        x = graph.outputs["hidden"]
        if task == "fill_mask":
            x = x[graph.input("masks", ["m"], "i32")]
        try:
            with blaming("the head"):
                logits = architecture.heads[task](cfg, w, x)
        except MissingTensorError as error:  # The encoder is still good for other tasks.
            heads.absent[task] = f"it has no tensor {error.name}"
            if not architecture.heads[task].__module__.startswith("graphrt."):
                # It may be the builder's slip. A .grt file will keep this, so no folder is named.
                heads.absent[task] += f" ({str(error).replace(error.origin, brief(error.origin))})"
            graph.inputs.pop("masks", None)
            continue
        logits = check_rows(logits, "a head", 1 if task == "classify" else x.shape[0])
        if task == "answer" and logits.shape[1] != 2:
            heads.absent[task] = f"its head gives {logits.shape[1]} logits for a token, not 2"
            continue
        heads.logits[task] = logits
        if task in ("classify", "tag") and not heads.labels:
            heads.labels.extend(classification.read_labels(cfg, fixed(logits.shape[1])))
        _add_entry(graph, cfg, task, logits)
    return heads


def _add_entry(graph: Graph, cfg: Config, task: str, logits: Tensor) -> None:
    match task:
        case "classify":
            name, output = "scores", classification.scores(cfg, logits.named(LOGITS))[0]
        case "answer":
            name, output = "answer_logits", logits
        case _:
            name, output = "tags" if task == "tag" else "words", ops.soft_max(logits)
    graph.output(name, output)
    graph.entry(task, [name])


def no_head(model: str, task: str, absent: Mapping[str, str]) -> ModelError:
    if task not in ("score", *_TASKS):
        return ModelError(f"{model} is a decoder; it generates text, and cannot {task}")
    if task == "score" and task in absent:
        return ModelError(f"{model} cannot rank, as {absent[task]}; classify the pairs instead")
    task = "classify" if task == "score" else task
    why = absent.get(task, "it is another kind of model")
    return ModelError(
        f"{model} has no head for {_TASKS[task][0]}, as {why}; "
        f"use a model whose class ends in {_TASKS[task][1]}"
    )


def check_rows(result: Any, who: str, rows: Dim | str) -> Tensor:
    if (
        not isinstance(result, Tensor)
        or (result.dtype, result.shape[:-1]) != ("f32", (rows,))
        or names_in(result.shape[1])
    ):
        found = f"{result.type}, from {result.origin}" if isinstance(result, Tensor) else None
        raise ModelError(f"{who} must return f32[{rows}, width], not {found or sketch(result)}")
    return result
