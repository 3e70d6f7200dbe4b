"""From a head's logits to labelled scores, as transformers' text-classification pipeline does."""

from __future__ import annotations

from dataclasses import dataclass

from graphrt import ops
from graphrt.blocks.checkpoint import Config
from graphrt.graph.op import Array
from graphrt.graph.tensor import Tensor

LOGITS = "classify.logits"  # The name of the head's row, for those who want it raw.


@dataclass(frozen=True)
class Classification:
    label: str
    score: float
    scores: dict[str, float]

    @staticmethod
    def of(labels: list[str], row: Array) -> Classification:
        scores, best = row.tolist(), int(row.argmax())
        return Classification(labels[best], scores[best], dict(zip(labels, scores, strict=True)))


def read_labels(cfg: Config, count: int) -> list[str]:
    names = cfg.get("id2label", {str(n): f"LABEL_{n}" for n in range(count)})
    if set(names) != {str(n) for n in range(count)}:
        raise cfg.settings.refusal("id2label", f"a name for each of the head's {count} outputs")
    return [str(names[str(n)]) for n in range(count)]


def scores(cfg: Config, logits: Tensor) -> Tensor:
    single, multi = "single_label_classification", "multi_label_classification"
    problem = cfg.settings.choice("problem_type", (single, multi, "regression"), single)
    if problem == "regression":
        return logits
    independent = problem == multi or logits.shape[-1] == 1
    return ops.sigmoid(logits) if independent else ops.soft_max(logits)
