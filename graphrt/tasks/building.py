"""Run a builder on a checkpoint, and give its graph an entry point for each task."""

from __future__ import annotations

from dataclasses import replace

from graphrt.blocks.checkpoint import Config, Weights
from graphrt.errors import ModelError
from graphrt.formats.checkpoint import Checkpoint
from graphrt.formats.sentence import Normalize
from graphrt.graph.graph import Graph
from graphrt.graph.origin import blaming
from graphrt.graph.sources import Stored
from graphrt.models.builder import Architecture, Tokens
from graphrt.models.context import Context
from graphrt.tasks import embedding, ranking
from graphrt.tasks.heads import add_heads, check_rows
from graphrt.tasks.texts import check_count
from graphrt.tasks.usage import Usage

_USUAL_LENGTH = 512  # For a decoder that can take any length, and declares none.


def build(checkpoint: Checkpoint, architecture: Architecture) -> tuple[Graph, Usage]:
    cfg = Config(checkpoint.settings)
    w = Weights(checkpoint.tensors, prefix=architecture.layout.prefix)
    graph, usage = (_decoder if architecture.decodes else _encoder)(
        checkpoint, architecture, cfg, w
    )
    architecture.account_for(cfg, checkpoint.tensors, stored_labels(graph))
    return graph, replace(usage, builder=architecture.users_file)


def stored_labels(graph: Graph) -> set[str]:
    """The names of the tensors that a graph reads."""
    return {node.op.label for node in graph.nodes() if isinstance(node.op, Stored)}


def _encoder(
    checkpoint: Checkpoint, architecture: Architecture, cfg: Config, w: Weights
) -> tuple[Graph, Usage]:
    graph, sentence = Graph(), checkpoint.sentence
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
        cross_encoder="classify" in logits and ranking.is_cross_encoder(cfg, sentence, labels),
    )


def _decoder(
    checkpoint: Checkpoint, architecture: Architecture, cfg: Config, w: Weights
) -> tuple[Graph, Usage]:
    text = Context(graph := Graph())
    with blaming("the builder"):
        logits = check_rows(architecture(cfg, w, text), "a builder", "n")
    if not text.caches:
        raise ModelError("a decoder's builder must keep its keys and values, with text.remember")
    graph.output("logits", logits)
    graph.output("next", logits[-1])
    graph.outputs |= text.caches  # All that `output` would check, the logits have just passed.
    graph.entry("generate", ["next", *text.caches])
    graph.entry("logits", ["logits", *text.caches])
    # A decoder's tokenizer often declares less than it was trained for.
    declared = text.usual_length if text.max_length else checkpoint.max_length or _USUAL_LENGTH
    usage = Usage(cfg.model_type, _positions(text), declared, generation=checkpoint.generation())
    return graph, usage


def _positions(text: Tokens | Context) -> int | None:
    limit = text.max_length
    return None if limit is None else check_count(limit, "the builder's text.max_length")
