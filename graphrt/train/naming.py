"""The names under which transformers would look for a trained model's class and tensors."""

from __future__ import annotations

from collections.abc import Collection

from graphrt.graph.op import Array
from graphrt.models.builder import layout_of
from graphrt.train.network import Network

_CLASS_STEMS = {
    "albert": "Albert", "bert": "Bert", "camembert": "Camembert", "deberta-v2": "DebertaV2",
    "distilbert": "DistilBert", "electra": "Electra", "modernbert": "ModernBert", "mpnet": "MPNet",
    "nomic_bert": "NomicBert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta",
}  # fmt: skip
_POOL_INSIDE = ("albert", "bert", "nomic_bert")


def classes(model_type: str, tasks: Collection[str]) -> list[str]:
    stem = _CLASS_STEMS.get(model_type, "Model")
    if "fill_mask" not in tasks:
        return [f"{stem}ForSequenceClassification"]
    return [f"{stem}For{'PreTraining' if model_type == 'bert' else 'MaskedLM'}"]


def tensors(network: Network, model_type: str) -> dict[str, Array]:
    """Only BERT has a class with a head for the next sentence, so the others' is left out."""
    prefix, named = layout_of(model_type).prefix, {}
    pretrained = "fill_mask" in network.tasks
    for label, array in network.weights.items():
        name = label.removeprefix(f"{prefix}.")
        if pretrained and model_type == "bert":
            name = name.replace("classifier.", "cls.seq_relationship.")
        elif pretrained and label not in network.parts["fill_mask"]:
            continue
        inside = label in network.parts["encoder"] or (
            name.startswith("pooler.") and model_type in _POOL_INSIDE
        )
        named[f"{prefix}.{name}" if prefix and inside else name] = array
    return named
