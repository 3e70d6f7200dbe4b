"""Where each family has dropout in transformers, and which keys of its config give the rates."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from graphrt.blocks.checkpoint import Config
from graphrt.errors import InputError, ModelError, warn
from graphrt.graph.graph import Graph
from graphrt.models.builder import Architecture
from graphrt.passes import dropout
from graphrt.passes.dropout import Site, attention_weights, branches, embeddings
from graphrt.tasks.classification import LOGITS

Finder = Callable[[Graph], list[Site]]


class Rate(NamedTuple):
    keys: tuple[str, ...]  # The first that the config sets counts.
    default: float = 0.1


def _before(*layers: str) -> Finder:
    return partial(dropout.layer_inputs, layers=layers)


def _after(*layers: str) -> Finder:
    return partial(dropout.layer_outputs, layers=layers)


def _classifier(graph: Graph) -> list[Site]:
    return dropout.classifier_inputs(graph.names[LOGITS])


_HIDDEN = ("hidden_dropout_prob", "dropout", "mlp_dropout", "hidden_dropout", "resid_pdrop")
_EMBEDDINGS = ("embedding_dropout", "embd_pdrop", *_HIDDEN)
_ATTENTION = ("attention_probs_dropout_prob", "attention_dropout", "attn_pdrop")
_HEAD = ("classifier_dropout", "classifier_dropout_prob", "seq_classif_dropout", "cls_dropout")
_OTHER_HEADS = ("qa_dropout", "summary_first_dropout", "summary_last_dropout")


class Family(NamedTuple):
    encoder: dict[Finder, Rate]
    head: dict[Finder, Rate]  # A classifier's. The heads of pre-training have none.


def _bert(default: float = 0.1, joins: Finder = branches) -> Family:
    encoder = {
        embeddings: Rate(_EMBEDDINGS, default),
        attention_weights: Rate(_ATTENTION, default),
        joins: Rate(_HIDDEN, default),
    }
    return Family(encoder, {_classifier: Rate(_HEAD + _HIDDEN, default)})


_BERT = _bert()
_ROBERTA = _BERT._replace(head=_BERT.head | {_before("classifier.dense"): _BERT.head[_classifier]})
_PROJECTIONS = ("key_proj", "query_proj", "pos_key_proj", "pos_query_proj")
_FAMILIES = {
    **dict.fromkeys(["roberta", "xlm-roberta", "camembert", "mpnet", "electra"], _ROBERTA),
    "nomic_bert": _bert(0.0),
    "albert": Family(
        _bert(0.0, _after("attention.dense")).encoder,
        {_classifier: Rate(("classifier_dropout_prob", *_HEAD))},
    ),
    "distilbert": Family(
        {
            embeddings: Rate(("dropout", *_EMBEDDINGS)),
            attention_weights: Rate(("attention_dropout", *_ATTENTION)),
            _after("ffn.lin2"): Rate(("dropout", *_HIDDEN)),
        },
        {_classifier: Rate(("seq_classif_dropout", *_HEAD), 0.2)},
    ),
    "deberta-v2": Family(
        _bert(joins=_after("output.dense", "conv.conv")).encoder
        | {partial(dropout.shared_inputs, layers=_PROJECTIONS): Rate(_HIDDEN)},
        {
            _before("pooler.dense"): Rate(("pooler_dropout",), 0.0),
            _classifier: Rate(("cls_dropout", *_HEAD, *_HIDDEN)),
        },
    ),
    "modernbert": Family(
        {
            embeddings: Rate(("embedding_dropout",), 0.0),
            attention_weights: Rate(("attention_dropout", *_ATTENTION), 0.0),
            _after("attn.Wo"): Rate(("attention_dropout", *_ATTENTION), 0.0),
            _before("mlp.Wo"): Rate(("mlp_dropout", *_HIDDEN), 0.0),
        },
        {_classifier: Rate(_HEAD, 0.0)},
    ),
}


def dropout_rates(
    graph: Graph, cfg: Config, architecture: Architecture, everywhere: float | None
) -> dict[Site, float]:
    """The rate at each site. A user's builder has BERT's places, whatever its `model_type`."""
    family = _FAMILIES.get(cfg.model_type, _BERT) if architecture.is_built_in else _BERT
    classifies = LOGITS in graph.names
    finders = family.encoder | (family.head if classifies else {})
    sites = {site: rate for find, rate in finders.items() for site in find(graph)}
    if everywhere is not None:
        if everywhere and not sites:
            raise InputError('the model has no place for dropout; name a tensor "embeddings"')
        return dict.fromkeys(sites, everywhere)

    keys = {rate: next((key for key in rate.keys if key in cfg), None) for rate in sites.values()}
    found = {rate: _read(cfg, key) if key else rate.default for rate, key in keys.items()}
    # Many configs give one rate under two names.
    used = {key for rate in found for key in rate.keys if cfg.get(key, None) == found[rate]}
    later = (*_OTHER_HEADS, *(() if classifies else (*_HEAD, "pooler_dropout")))
    for key, value in cfg.settings.values.items():
        if "drop" in key and isinstance(value, float) and value and key not in (*used, *later):
            problem = f"the config sets {key} to {value}, but the model takes no dropout from it"
            warn(UserWarning(f"{problem}; remove it, or give `dropout`"))
    return {site: found[rate] for site, rate in sites.items()}


def _read(cfg: Config, key: str) -> float:
    if not 0 <= (value := cfg.get(key, 0.0)) < 1:
        raise ModelError(f"the config's {key} must be from 0 to under 1, not {value}")
    return value
