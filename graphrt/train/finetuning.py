"""A classifier of texts or pairs, on a trained encoder."""

from __future__ import annotations

import os
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from graphrt.blocks.checkpoint import Config, other_models
from graphrt.errors import InputError, ModelError, TruncationWarning, warn
from graphrt.formats.checkpoint import TOKENIZER_FILES, Checkpoint
from graphrt.formats.hub import locate
from graphrt.formats.settings import Settings
from graphrt.formats.tokenizer import Tokenizer
from graphrt.formats.tokenizer_files import read_pipeline
from graphrt.models.builder import find_architecture, run_builder_file
from graphrt.runtime.loader import LOADING
from graphrt.tasks.model import choose_length
from graphrt.tasks.runner import about, inputs_of
from graphrt.train import naming
from graphrt.train.folder import as_json, saved_run
from graphrt.train.fresh import LABELLED
from graphrt.train.labelled import Labelled, classes_of, read_labelled
from graphrt.train.network import Example, Network
from graphrt.train.options import Options
from graphrt.train.run import Data, Job, Report, digest

# Settings of the head that it had, if any, and of its files.
_STALE = (
    "sbert_ce_default_activation_function",
    "sentence_transformers",
    "torch_dtype",
    "_name_or_path",
    "auto_map",
    "transformers_weights",
    "quantization_config",
)


def finetune(
    model: Any,
    data: Any,
    output: Any,
    *,
    save_every: int = 200,
    progress: bool = True,
    **options: Any,
) -> Report:
    return job(model, data, output, **options).run(output, save_every, progress)


def job(
    model: Any,
    data: Any,
    output: Any = None,
    *,
    validation: Any = None,
    columns: str | Sequence[str] = "text",
    label: str = "label",
    input_format: str | None = None,
    max_length: int | None = None,
    revision: str | None = None,
    builder: Any = None,
    threads: int | None = None,
    **given: Any,
) -> Job:
    options = Options.of(given, lr=5e-5, epochs=3)
    columns = [columns] if isinstance(columns, str) else columns
    if not isinstance(columns, Sequence) or len(columns) not in (1, 2):
        raise InputError("give one column of texts, or two for pairs")
    if input_format and not any(isinstance(x, str | os.PathLike) for x in (data, validation)):
        raise InputError("input_format is for a file, and the data is not one")
    how = (columns, label, input_format, lambda message: warn(UserWarning(message)))
    rows = read_labelled(data, *how)
    held = Labelled([], []) if validation is None else read_labelled(validation, *how)
    numbers = {name: number for number, name in enumerate(classes_of(rows.labels))}
    if unseen := set(held.labels) - set(numbers):
        raise InputError(f"the validation data has a label, {min(unseen)!r}, that no other row has")

    if not (folder := locate(model, revision)).is_dir():
        raise InputError(f"{model} is a file; fine-tune the folder or hub model that it came from")
    checkpoint = Checkpoint.read(folder)
    settings = _classifying(checkpoint.settings, list(numbers))
    cfg = Config(settings)
    with LOADING:
        own = None if builder is None else run_builder_file(builder)
        architecture = find_architecture(Config(checkpoint.settings), own)
    # A run goes on with the tokens that it began with.
    words = saved_run(output) or checkpoint.tokenizer_folder or folder
    pipeline = read_pipeline(Settings(words / settings.path.name, settings.values))
    if checkpoint.sentence.lower_case and not pipeline.lowers:
        raise ModelError(
            f"{model} lower-cases texts outside its tokenizer, which a classifier's "
            "folder cannot record; lower-case the data, and remove do_lower_case "
            "from a copy's sentence_bert_config.json"
        )
    tensors = checkpoint.tensors
    others = other_models(tensors, architecture.layout.prefix)
    names = [name for name in tensors if _is_kept(name) and name.partition(".")[0] not in others]
    network = Network(
        cfg, architecture, {x: tensors[x] for x in names}, ["classify"], options, threads
    )
    architecture.account_for(cfg, tensors, network.parts["encoder"], heads=False)
    if (count := network.classes["classify"]) != len(numbers):
        raise InputError(
            f"the head gives {count} logits for {len(numbers)} labels; see @builder.sizes"
        )
    length = choose_length(str(model), checkpoint.max_length, network.positions, max_length)
    tokenizer = Tokenizer(pipeline, length)
    examples, held_out = (_examples(each, tokenizer, numbers) for each in (rows, held))

    config = {key: x for key, x in settings.values.items() if key != "num_labels"}
    stated: dict[str, Any] = {"model_max_length": length}
    if (
        len(columns) == 2
        and pipeline.has_segments
        and cfg.model_type == "albert"
        and _is_alberts(words)
    ):
        stated["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    files = _tokenizer_files(words, stated) | {"config.json": as_json(config)}
    content = (repr(each).encode() for each in (*examples, *held_out))
    learned = Data(len(examples), lambda n, _: examples[n], held_out)
    choices = {"builder": architecture.users_file}
    return Job(network, learned, options, cfg.model_type, files, digest(content), choices)


def _is_kept(name: str) -> bool:
    """An old head's last product is for other labels, and a buffer is no weight."""
    return name.rpartition(".")[0] not in LABELLED and not name.endswith("_ids")


def _classifying(settings: Settings, labels: list[str]) -> Settings:
    values = {key: value for key, value in settings.values.items() if key not in _STALE}
    values |= {
        "architectures": naming.classes(settings.get("model_type", str, ""), ["classify"]),
        "problem_type": "single_label_classification",
        "dtype": "float32",
        "num_labels": len(labels),
        "id2label": {str(number): name for number, name in enumerate(labels)},
        "label2id": {name: number for number, name in enumerate(labels)},
    }
    return Settings(settings.path, values)


def _examples(rows: Labelled, tokenizer: Tokenizer, numbers: dict[str, int]) -> list[Example]:
    examples: list[Example] = []
    cut = 0
    for index, (item, name) in enumerate(zip(*rows, strict=True)):
        cut += (encoded := about(index, tokenizer.encode, item)).cut
        compact = {key: array("i", ids) for key, ids in inputs_of(encoded).items()}
        examples.append({**compact, "classify": [numbers[name]]})
    if cut:
        warn(TruncationWarning(cut, len(examples), tokenizer.max_length))
    return examples


def _is_alberts(folder: Path) -> bool:
    """transformers gives the pairs of this tokenizer no segments, unless its settings ask."""
    settings = Settings.read(folder / "tokenizer_config.json", optional=True)
    return not settings.values.get("model_input_names") and settings.get(
        "tokenizer_class", str, "Albert"
    ).startswith("Albert")


def _tokenizer_files(folder: Path, stated: dict[str, Any]) -> dict[str, bytes]:
    files = {
        name: (folder / name).read_bytes() for name in TOKENIZER_FILES if (folder / name).exists()
    }
    settings = Settings.read(folder / "tokenizer_config.json", optional=True).values
    return files | {"tokenizer_config.json": as_json(settings | stated)}
