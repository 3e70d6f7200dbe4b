"""The names under which transformers would look for a trained model's class and tensors."""

from __future__ import annotations

from collections.abc import Collection

from graphrt.graph.op import Array
from graphrt.train.network import Network

_FAMILIES = {  # By model_type: the prefixes of its classes and of its encoder's tensors.
    "albert": ("Albert", "albert"), "bert": ("Bert", "bert"), "camembert": ("Camembert", "roberta"),
    "deberta-v2": ("DebertaV2", "deberta"), "distilbert": ("DistilBert", "distilbert"),
    "electra": ("Electra", "electra"), "modernbert": ("ModernBert", "model"),
    "mpnet": ("MPNet", "mpnet"), "nomic_bert": ("NomicBert", "nomic_bert"),
    "roberta": ("Roberta", "roberta"), "xlm-roberta": ("XLMRoberta", "roberta"),
}  # fmt: skip
_POOL_INSIDE = ("albert", "bert", "nomic_bert")


def classes(model_type: str, tasks: Collection[str]) -> list[str]:
    stem = _FAMILIES.get(model_type, ("Model",))[0]
    if "fill_mask" not in tasks:
        return [f"{stem}ForSequenceClassification"]
    return [f"{stem}For{'PreTraining' if model_type == 'bert' else 'MaskedLM'}"]


def tensors(network: Network, model_type: str) -> dict[str, Array]:
    """Only BERT has a class with a head for the next sentence, so the others' is left out."""
    prefix, named = _FAMILIES.get(model_type, ("", ""))[1], {}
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
