"""The encoders' names and keys in GGUF."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from graphrt.errors import ModelError
from graphrt.formats.gguf_keys import Family, Keys

POOLINGS = {0: "mean", 1: "mean", 2: "cls", 3: "lasttoken", 4: "cls"}


def _head(keys: Keys, tensors: Collection[str]) -> dict[str, Any]:
    dense, output = (f"{name}.weight" in tensors for name in ("cls", "cls.output"))
    if dense != output:
        raise ModelError(
            f"{keys.settings.path} is a classifier whose pooler was dropped by llama.cpp's "
            "converter, so its scores would be wrong; use the original checkpoint"
        )
    if not output:
        return {"architectures": ["BertModel"]}
    labels = keys.settings.series(f"{keys.prefix}.classifier.output_labels", str)
    # The converter sorts the labels' numbers as strings, so that 10 comes before 2.
    names = dict(zip(sorted(map(str, range(len(labels)))), labels, strict=True))
    return {"architectures": ["BertForSequenceClassification"], "id2label": names or None}


def _encoder(keys: Keys, tensors: Collection[str]) -> dict[str, Any]:
    keys.require("attention.causal", False)
    keys.stretching(kinds=())
    return _head(keys, tensors) | {
        "num_hidden_layers": keys.need("block_count"),
        "num_attention_heads": keys.need("attention.head_count"),
        "max_position_embeddings": keys.need("context_length"),
        # The converter takes ModernBERT's `norm_eps` for that of an RMS norm.
        "layer_norm_eps": keys.get("attention.layer_norm_rms_epsilon", 0.0)
        or keys.need("attention.layer_norm_epsilon", float),
    }


_EMBEDDINGS = {
    "token_embd": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
}
_BERT_EMBEDDINGS = _EMBEDDINGS | {
    "position_embd": "embeddings.position_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
}
_BERT_LAYER = {  # BERT's name for each, and DistilBERT's.
    "attn_q": ("attention.self.query", "attention.q_lin"),
    "attn_k": ("attention.self.key", "attention.k_lin"),
    "attn_v": ("attention.self.value", "attention.v_lin"),
    "attn_output": ("attention.output.dense", "attention.out_lin"),
    "attn_output_norm": ("attention.output.LayerNorm", "sa_layer_norm"),
    "ffn_up": ("intermediate.dense", "ffn.lin1"),
    "ffn_down": ("output.dense", "ffn.lin2"),
    "layer_output_norm": ("output.LayerNorm", "output_layer_norm"),
}


def _bert(keys: Keys, tensors: Collection[str]) -> Family:
    """Also RoBERTa, whose unused positions have been cut off, and DistilBERT."""
    config, activation = _encoder(keys, tensors), keys.get("hidden_activation", "gelu")
    if "token_types.weight" in tensors:
        return Family(
            config | {"model_type": "bert", "hidden_act": activation},
            _BERT_EMBEDDINGS | {"cls": "pooler.dense", "cls.output": "classifier"},
            "encoder.layer",
            {name: ours for name, (ours, _) in _BERT_LAYER.items()},
        )
    sizes = {"n_layers": config["num_hidden_layers"], "n_heads": config["num_attention_heads"]}
    return Family(
        config | sizes | {"model_type": "distilbert", "activation": activation},
        _BERT_EMBEDDINGS | {"cls": "pre_classifier", "cls.output": "classifier"},
        "transformer.layer",
        {name: ours for name, (_, ours) in _BERT_LAYER.items()},
    )


def _nomic_bert(keys: Keys, tensors: Collection[str]) -> Family:
    return Family(
        _encoder(keys, tensors)
        | {"model_type": "nomic_bert", "rotary_emb_base": keys.get("rope.freq_base", 1000.0)},
        _EMBEDDINGS | {"token_embd_norm": "emb_ln"},
        "encoder.layers",
        {
            "attn_qkv": "attn.Wqkv", "attn_output": "attn.out_proj", "attn_output_norm": "norm1",
            "ffn_up": "mlp.fc11", "ffn_gate": "mlp.fc12", "ffn_down": "mlp.fc2",
            "layer_output_norm": "norm2",
        },
    )  # fmt: skip


def _modern_bert(keys: Keys, tensors: Collection[str]) -> Family:
    config = _encoder(keys, tensors)
    config |= {
        "model_type": "modernbert",
        "norm_eps": config["layer_norm_eps"],
        "hidden_activation": keys.get("hidden_activation", "gelu"),
        "local_attention": keys.need("attention.sliding_window"),
        "global_attn_every_n_layers": keys.get("attention.sliding_window_pattern", 3),
        "global_rope_theta": keys.need("rope.freq_base", float),
        "local_rope_theta": keys.get("rope.freq_base_swa", 10000.0),
        "attention_bias": "blk.0.attn_qkv.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "norm_bias": "output_norm.bias" in tensors,
        "classifier_bias": "cls.bias" in tensors,
        "classifier_activation": keys.get("classifier.activation", "gelu"),
    }
    if "cls.output.weight" in tensors:
        config["classifier_pooling"] = POOLINGS.get(keys.need("classifier.pooling_type"), "")
    return Family(
        config,
        {
            "token_embd": "embeddings.tok_embeddings", "token_embd_norm": "embeddings.norm",
            "output_norm": "final_norm", "cls": "head.dense", "cls.norm": "head.norm",
            "cls.output": "classifier",
        },
        "layers",
        {
            "attn_norm": "attn_norm", "attn_qkv": "attn.Wqkv", "attn_output": "attn.Wo",
            "ffn_norm": "mlp_norm", "ffn_up": "mlp.Wi", "ffn_down": "mlp.Wo",
        },
    )  # fmt: skip


FAMILIES = {"bert": _bert, "nomic-bert": _nomic_bert, "modern-bert": _modern_bert}
