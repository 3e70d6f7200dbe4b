"""Pre-training and fine-tuning, from the same builders that run a model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from graphrt.train.run import Report


def finetune(model: Any, data: Any, output: Any, **options: Any) -> Report:
    """Train a classifier on an encoder, and write it to a folder. See docs/training.md."""
    from graphrt.train import finetuning  # A start for inference should not pay for these.

    return finetuning.finetune(model, data, output, **options)


def pretrain(corpus: Any, output: Any, **options: Any) -> Report:
    """Train a new encoder on plain text, and write it to a folder. See docs/training.md."""
    from graphrt.train import pretraining

    return pretraining.pretrain(corpus, output, **options)
