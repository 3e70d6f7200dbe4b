"""A model as transformers describes it: a config, named tensors and a tokenizer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from graphrt.errors import ModelError
from graphrt.formats.generation import GenerationSettings
from graphrt.formats.mapped import MappedFile
from graphrt.formats.sentence import Dense, SentenceSettings
from graphrt.formats.settings import Settings
from graphrt.formats.tensors import Tensors
from graphrt.formats.tokenizer_files import Pipeline, declared_length, read_pipeline
from graphrt.graph.encodings import TILE


@dataclass(frozen=True, eq=False)
class Checkpoint:
    settings: Settings
    tensors: Tensors
    sentence: SentenceSettings
    pipeline: Callable[[], Pipeline]  # Slow to build, so a faulty config is reported first.
    max_length: int | None = None  # As its tokenizer or sentence-transformers declares it.
    generation: Callable[[], GenerationSettings] = GenerationSettings

    @classmethod
    def read(cls, folder: Path) -> Self:
        sentence = SentenceSettings.read(folder)
        folder = sentence.transformer_folder
        if not (config := folder / "config.json").exists():
            raise ModelError(f"{config} is missing; give the folder that a model was saved to")
        settings = Settings.read(config)
        pipeline = partial(read_pipeline, settings, sentence.lower_case)
        length = sentence.max_length or declared_length(folder)
        tile = settings.section("quantization_config").series("weight_block_size", int)
        tensors = Tensors.read(folder, tuple(tile) or TILE)
        generation = partial(GenerationSettings.read, settings)
        return cls(settings, tensors, sentence, pipeline, length, generation)

    @property
    def files(self) -> list[MappedFile]:
        modules = [each.tensors for each in self.sentence.modules if isinstance(each, Dense)]
        return [file for tensors in (self.tensors, *modules) for file in tensors.files]
