"""Run a builder on a checkpoint, and give its graph an entry point for each task."""

from __future__ import annotations

from graphrt.blocks.checkpoint import Config, Weights
from graphrt.errors import ModelError
from graphrt.formats.checkpoint import Checkpoint
from graphrt.formats.sentence import Normalize
from graphrt.graph.graph import Graph
from graphrt.graph.origin import blaming
from graphrt.models.builder import Architecture, Tokens
from graphrt.models.context import Context
from graphrt.tasks import embedding, ranking
from graphrt.tasks.heads import add_heads, check_rows
from graphrt.tasks.texts import check_count
from graphrt.tasks.usage import Usage

_USUAL_LENGTH = 512  # For a decoder that can take any length, and declares none.


def build(checkpoint: Checkpoint, architecture: Architecture) -> tuple[Graph, Usage]:
    return (_decoder if architecture.decodes else _encoder)(checkpoint, architecture)


def _encoder(checkpoint: Checkpoint, architecture: Architecture) -> tuple[Graph, Usage]:
    cfg, w, sentence = Config(checkpoint.settings), Weights(checkpoint.tensors), checkpoint.sentence
    graph = Graph()
    text = Tokens(graph.input("ids", ["n"], "i32"), graph.input("segments", ["n"], "i32"))
    with blaming("the builder"):
        graph.output("hidden", check_rows(architecture(cfg, w, text), "a builder", "n"))
    graph.entry("encode", ["hidden"])
    # A last Normalize is left to each call, which may say otherwise.
    normalize = sentence.modules[-1:] == (Normalize(),)
    modules = sentence.modules[: len(sentence.modules) - normalize]
    embedding.add_entry(graph, sentence.pooling, modules, normalize)
    labels, logits, absent = add_heads(graph, architecture, cfg, w)
    if "classify" in logits:
        absent |= ranking.add_entry(graph, logits["classify"], cfg, sentence.activation)
    return graph, Usage(
        architecture=cfg.get("model_type", ""),
        positions=_positions(text),
        max_length=checkpoint.max_length,
        labels=labels,
        absent=absent,
        pooling=sentence.pooling,
        normalize=normalize,
        include_prompt=sentence.include_prompt,
        prompts=sentence.prompts,
        default_prompt_name=sentence.default_prompt_name,
        truncate_dim=sentence.truncate_dim,
    )


def _decoder(checkpoint: Checkpoint, architecture: Architecture) -> tuple[Graph, Usage]:
    cfg, text = Config(checkpoint.settings), Context(graph := Graph())
    with blaming("the builder"):
        logits = check_rows(architecture(cfg, Weights(checkpoint.tensors), text), "a builder", "n")
    if not text.caches:
        raise ModelError("a decoder's builder must keep its keys and values, with text.remember")
    graph.output("logits", logits)
    graph.output("next", logits[-1])
    graph.outputs |= text.caches  # All that `output` would check, the logits have just passed.
    graph.entry("generate", ["next", *text.caches])
    graph.entry("logits", ["logits", *text.caches])
    # A decoder's tokenizer often declares less than it was trained for.
    declared = None if text.max_length else checkpoint.max_length or _USUAL_LENGTH
    usage = Usage(cfg.model_type, _positions(text), declared, generation=checkpoint.generation())
    return graph, usage


def _positions(text: Tokens | Context) -> int | None:
    limit = text.max_length
    return None if limit is None else check_count(limit, "the builder's text.max_length")
