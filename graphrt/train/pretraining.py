"""A new encoder, taught to fill masks and to tell whether one passage follows another."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from graphrt.blocks.checkpoint import Config
from graphrt.errors import InputError, ModelError
from graphrt.formats.settings import Settings
from graphrt.formats.vocabularies import word_piece
from graphrt.models.builder import find_architecture, run_builder_file
from graphrt.runtime.loader import LOADING
from graphrt.tables.reading import Source, format_of
from graphrt.tasks.texts import check_count, check_items
from graphrt.train import naming
from graphrt.train.corpus import SPECIALS, Corpus, Lines, is_paired, learn_vocabulary
from graphrt.train.folder import as_json, saved_run
from graphrt.train.labelled import existing
from graphrt.train.network import Network
from graphrt.train.options import Options
from graphrt.train.run import Data, Job, Report, digest

_TASKS = ["fill_mask", "classify"]
_SIZES = {  # Each option's key in a config, and its usual value.
    "layers": ("num_hidden_layers", 4),
    "width": ("hidden_size", 256),
    "heads": ("num_attention_heads", None),
    "inner": ("intermediate_size", None),
    "vocabulary_size": ("vocab_size", 8192),
}
_ALIASES = {
    "distilbert": {
        "dim": "hidden_size",
        "hidden_dim": "intermediate_size",
        "n_layers": "num_hidden_layers",
        "n_heads": "num_attention_heads",
    },
    "nomic_bert": {
        "n_embd": "hidden_size",
        "n_inner": "intermediate_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
    },
}
_LATE = ("roberta", "xlm-roberta", "camembert", "mpnet")
_ROLES = {"bos": "cls", "eos": "sep", "cls": "cls", "sep": "sep"}
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 512


def pretrain(
    corpus: Any, output: Any, *, save_every: int = 200, progress: bool = True, **options: Any
) -> Report:
    return job(corpus, output, **options).run(output, save_every, progress)


def job(
    corpus: Any,
    output: Any = None,
    *,
    validation: Any = None,
    pairs: bool | None = None,
    architecture: str | None = None,
    builder: Any = None,
    config: Any = None,
    vocabulary: Any = None,
    lowercase: bool | None = None,
    max_length: int | None = None,
    threads: int | None = None,
    **given: Any,
) -> Job:
    sizes = {name: given.pop(name, None) for name in _SIZES}
    options = Options.of(given, lr=5e-4, steps=1000)
    for name, flag in {"pairs": pairs, "lowercase": lowercase}.items():
        if not isinstance(flag, bool | None):
            raise InputError(f"{name} must be True or False, not {flag!r}")
    with LOADING:
        own = None if builder is None else run_builder_file(builder)
        settings = _settings(config, architecture, own, sizes)
        built = find_architecture(Config(settings), own)
    values = settings.values
    usual = min(values.get("max_position_embeddings") or 128, 128)
    length = check_count(usual if max_length is None else max_length, "max_length")
    if length < 8:
        raise InputError("max_length must be at least 8")
    # Relatives of RoBERTa start their positions late.
    values.setdefault("max_position_embeddings", length + 2 * (values["model_type"] in _LATE))

    lines, name = _lines(corpus)
    paired, path = is_paired(lines, name, pairs), Path(name)
    choices: dict[str, Any] = {"builder": built.users_file}
    if vocabulary is None:
        lowercase = lowercase is not False
        splitter = word_piece(path, SPECIALS, lowercase).backend
        choices["vocabulary size"] = values["vocab_size"]
        if (begun := saved_run(output)) and (begun / "vocab.txt").exists():
            tokens = _read_vocabulary(begun / "vocab.txt")  # A run goes on with its own.
        else:
            tokens = learn_vocabulary(lines, values["vocab_size"], splitter)
    else:
        tokens = _read_vocabulary(vocabulary)
        if sizes["vocabulary_size"] not in (None, len(tokens)):
            raise InputError(
                f"{vocabulary} has {len(tokens):,} tokens; give it or a size, not both"
            )
    pipeline = word_piece(Path(vocabulary or name), tokens, lowercase)
    values |= {"vocab_size": len(tokens), "pad_token_id": pipeline.roles["pad"]}
    values |= {f"{key}_token_id": pipeline.roles[role] for key, role in _ROLES.items()}

    text = Corpus(lines, paired, pipeline, length)
    if validation is None:
        other, count = text, min(max(round(len(text.pairs) * _HELD_OUT_SHARE), 2), _MOST_HELD_OUT)
        learned, held = text.pairs[:-count], text.pairs[-count:]
    else:
        other = Corpus((read := _lines(validation))[0], is_paired(*read, pairs), pipeline, length)
        learned, held = text.pairs, other.pairs
    if min(len(learned), len(held)) < 2:
        raise InputError(
            f"there is too little text: {len(learned)} pairs of passages to learn from, "
            f"and {len(held)} to hold out"
        )
    random = np.random.default_rng(0)  # So that runs with any seed are scored alike.
    held_out = [other.example(held, number, random) for number in range(len(held))]

    cfg = Config(Settings(settings.path, values | {"num_labels": 2}))
    network = Network(cfg, built, {}, _TASKS, options, threads)
    _check(network, values, length)
    tokenizer = {
        "tokenizer_class": "BertTokenizer",
        "do_lower_case": pipeline.lowers,
        "strip_accents": pipeline.backend.normalizer.strip_accents,
        "model_max_length": length,
    }
    classes = naming.classes(values["model_type"], _TASKS)
    files = {
        "config.json": as_json(values | {"architectures": classes}),
        "tokenizer_config.json": as_json(tokenizer),
        "vocab.txt": "".join(f"{token}\n" for token in tokens).encode(),
    }
    data = Data(len(learned), lambda n, random: text.example(learned, n, random), held_out)
    content = digest([text.tokens, repr((learned, held_out)).encode()])
    return Job(network, data, options, values["model_type"], files, content, choices)


def _settings(
    config: Any, architecture: str | None, own: Mapping[str, Any] | None, sizes: dict[str, Any]
) -> Settings:
    """A config with every size in it: from the options, the given config, or else ours."""
    if isinstance(config, str | os.PathLike):
        settings = Settings.read(existing(config))
    elif isinstance(config, Mapping | None):
        settings = Settings(Path("the config"), dict(config or {}))
    else:
        raise InputError("config must be a JSON file or a dict")
    values = settings.values
    values["model_type"] = architecture or values.get("model_type") or next(iter(own or ()), "bert")
    aliases = _ALIASES.get(values["model_type"], {})
    values |= {key: values[alias] for alias, key in aliases.items() if alias in values}
    for option, (key, usual) in _SIZES.items():
        width = values.get("hidden_size", 0)  # It is settled before those that follow from it.
        usual = usual or (max(width // 64, 1) if option == "heads" else 4 * width)
        if sizes[option] is None:
            values[key] = settings.count(key) or usual
        else:
            values[key] = check_count(sizes[option], option)
    if (width := values["hidden_size"]) % (heads := values["num_attention_heads"]):
        raise InputError(f"{heads} attention heads do not divide the width, {width}")
    if values["vocab_size"] < 64:
        raise InputError("the vocabulary's size must be at least 64")
    for key in ("id2label", "label2id", "num_labels", "torch_dtype", "_name_or_path"):
        values.pop(key, None)
    values |= {alias: values[key] for alias, key in aliases.items()} | {"dtype": "float32"}
    values["type_vocab_size"] = max(settings.get("type_vocab_size", int, 2), 2)
    values.setdefault("layer_norm_eps", values.get("layer_norm_epsilon", 1e-12))
    if values["model_type"] in ("albert", "electra"):
        values.setdefault("embedding_size", width)
    return settings


def _check(network: Network, values: dict[str, Any], length: int) -> None:
    if network.positions and length > network.positions:
        raise InputError(f"max_length is {length}, but the model has {network.positions} positions")
    inner = {factor * values["intermediate_size"] for factor in (1, 2)}
    if not any(x.ndim == 2 and len(x) in inner for x in network.weights.values()):
        raise ModelError(
            "no product has intermediate_size rows; name those that do in @builder.sizes"
        )
    if network.classes != dict(zip(_TASKS, (values["vocab_size"], 2), strict=True)):
        raise ModelError("the heads must give vocab_size and num_labels logits; see @builder.sizes")


def _lines(corpus: Any) -> tuple[Lines, str]:
    """From a file, or from texts that stand for its lines."""
    if not isinstance(corpus, str | os.PathLike):
        items = check_items(corpus)
        if len({isinstance(x, str) for x in items if x}) > 1:
            raise InputError("the corpus has both texts and pairs; give one kind")
        texts = [x if isinstance(x, str) else "\t".join(x) for x in items]
        return lambda: texts, "the corpus"
    source = Source(existing(corpus), "lines", [], 0, print)
    if format_of(source.path) not in ("lines", "tsv"):
        raise InputError(f"{corpus} is a table; the corpus must be plain text")
    if source.rereadable:
        return source.lines, source.name
    kept = list(source.lines())
    return lambda: kept, source.name


def _read_vocabulary(path: Any) -> list[str]:
    tokens = list(Source(existing(path), "lines", [], 0, print).lines())
    while tokens and not tokens[-1].strip():
        tokens.pop()
    if missing := [token for token in SPECIALS if token not in tokens]:
        raise InputError(
            f"{path} lacks {missing[0]}; give a WordPiece vocab.txt, with a token to a line"
        )
    return tokens
