"""What a model's tasks need to know, beside its graph and its tokenizer."""

from __future__ import annotations

from dataclasses import dataclass

from graphrt.formats.sentence import POOLING_MODES
from graphrt.formats.settings import Settings


@dataclass(frozen=True)
class Usage:
    architecture: str
    positions: int | None  # The most tokens that the graph can take.
    max_length: int | None  # The most that the checkpoint was meant for.
    labels: list[str]
    absent: dict[str, str]  # Why there is no entry point for a task.
    # The rest is what sentence-transformers does by default.
    pooling: tuple[str, ...]
    normalize: bool
    include_prompt: bool
    prompts: dict[str, str]
    default_prompt_name: str | None
    truncate_dim: int | None

    @staticmethod
    def of(record: Settings) -> Usage:
        """From `vars` of one, as a file holds it."""
        absent, prompts = (record.section(key) for key in ("absent", "prompts"))
        pooling = tuple(record.series("pooling", str))
        if not pooling or set(pooling) - set(POOLING_MODES):
            raise record.refusal("pooling", " or ".join(POOLING_MODES))
        return Usage(
            record.need("architecture", str),
            record.count("positions"),
            record.count("max_length"),
            record.series("labels", str),
            {task: absent.need(task, str) for task in absent.values},
            pooling,
            record.need("normalize", bool),
            record.need("include_prompt", bool),
            {name: prompts.need(name, str) for name in prompts.values},
            record.get("default_prompt_name", str, None),
            record.count("truncate_dim"),
        )
