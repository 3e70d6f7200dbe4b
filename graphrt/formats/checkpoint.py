"""A model as transformers describes it: a config, named tensors and a tokenizer."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

from graphrt.errors import ModelError
from graphrt.formats.adapters import AdaptedTensors, Adapter
from graphrt.formats.generation import GenerationSettings
from graphrt.formats.mapped import MappedFile
from graphrt.formats.sentence import Dense, SentenceSettings
from graphrt.formats.settings import Settings
from graphrt.formats.tensors import WEIGHT_FILES, Tensors
from graphrt.formats.tokenizer_files import Pipeline, declared_length, read_pipeline
from graphrt.graph.encodings import TILE

TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "vocab.txt", "vocab.json", "merges.txt",
)  # fmt: skip


@dataclass(frozen=True, eq=False)
class Checkpoint:
    settings: Settings
    tensors: Tensors
    sentence: SentenceSettings
    pipeline: Callable[[], Pipeline]  # Slow to build, so a faulty config is reported first.
    max_length: int | None = None  # As its tokenizer or sentence-transformers declares it.
    generation: Callable[[], GenerationSettings] = GenerationSettings
    tokenizer_folder: Path | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        sentence = SentenceSettings.read(folder)
        folders = [sentence.transformer_folder]  # Each file comes from the first that has it.
        adapter = Adapter.read(folders[0])
        if adapter and not any((folders[0] / name).exists() for name in WEIGHT_FILES):
            base = SentenceSettings.read(adapter.locate_base())
            folders.append(base.transformer_folder)
            if not sentence.kind and not adapter.model_class:
                sentence = base

        def holding(*names: str) -> Path:
            return next((x for x in folders if any((x / n).exists() for n in names)), folders[-1])

        if not (config := holding("config.json") / "config.json").exists():
            raise ModelError(f"{config} is missing; give the folder that a model was saved to")
        settings = Settings.read(config)
        tensors = _read_tensors(folders[-1], settings)
        if adapter:
            tensors = AdaptedTensors(tensors, adapter)
            tensors.adapt_config(settings, is_bases=config.parent == folders[-1])
        words = holding(*TOKENIZER_FILES)
        beside_words = replace(settings, path=words / config.name)
        return cls(
            settings,
            tensors,
            sentence,
            partial(read_pipeline, beside_words, sentence.lower_case),
            sentence.max_length or declared_length(words),
            partial(GenerationSettings.read, settings, folders),
            words,
        )

    @property
    def files(self) -> list[MappedFile]:
        modules = [each.tensors for each in self.sentence.modules if isinstance(each, Dense)]
        return [file for tensors in (self.tensors, *modules) for file in tensors.files]


def _read_tensors(folder: Path, config: Settings) -> Tensors:
    quantisation = config.section("quantization_config")
    if quantisation.values and quantisation.values.get("quant_method") != "fp8":
        raise config.refusal("quantization_config", "weights in floats; use the unquantised model")
    tile = tuple(quantisation.series("weight_block_size", int)) or TILE
    named = config.get("transformers_weights", str, "")
    if named and (Path(named).name != named or ".safetensors" not in Path(named).suffixes):
        raise config.refusal("transformers_weights", "a safetensors file in the same folder")
    return Tensors.read(folder, [named] if named else WEIGHT_FILES, tile)
