"""What a model's tasks need to know, beside its graph and its tokenizer."""

from __future__ import annotations

from dataclasses import dataclass, field

from graphrt.formats.generation import GenerationSettings
from graphrt.formats.sentence import POOLING_MODES
from graphrt.formats.settings import Settings


@dataclass(frozen=True)
class Usage:
    architecture: str
    positions: int | None  # The most tokens that the graph can take.
    max_length: int | None  # The most that the checkpoint was meant for.
    labels: list[str] = field(default_factory=list)
    absent: dict[str, str] = field(default_factory=dict)  # Why there is no entry point for a task.
    generation: GenerationSettings | None = None  # A decoder's.
    # The rest is what sentence-transformers does by default.
    pooling: tuple[str, ...] = ("mean",)
    normalize: bool = False
    include_prompt: bool = True
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    truncate_dim: int | None = None
    cross_encoder: bool = False
    builder: str | None = None  # The name of a user's file that made the graph.

    @staticmethod
    def of(record: Settings) -> Usage:
        """From `asdict` of one, as a file holds it."""
        absent, prompts, generation = map(record.section, ("absent", "prompts", "generation"))
        pooling = tuple(record.series("pooling", str))
        if not pooling or set(pooling) - set(POOLING_MODES):
            raise record.refusal("pooling", " or ".join(POOLING_MODES))
        return Usage(
            record.need("architecture", str),
            record.count("positions"),
            record.count("max_length"),
            labels := record.series("labels", str),
            {task: absent.need(task, str) for task in absent.values},
            GenerationSettings.of(generation) if generation.values else None,
            pooling,
            record.need("normalize", bool),
            record.need("include_prompt", bool),
            {name: prompts.need(name, str) for name in prompts.values},
            record.get("default_prompt_name", str, None),
            record.count("truncate_dim"),
            record.get("cross_encoder", bool, has_labels_of_pairs(labels)),
            record.get("builder", str, None),
        )


def has_labels_of_pairs(labels: list[str]) -> bool:
    """One score for relevance, or the classes of natural language inference."""
    return len(labels) == 1 or "entailment" in map(str.lower, labels)
