"""Everything that a model's folder holds, apart from its tokenizer."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from graphrt.errors import ModelError
from graphrt.formats.hub import locate
from graphrt.formats.sentence import Dense, SentenceSettings
from graphrt.formats.settings import Settings, read_json
from graphrt.formats.tensors import Tensors


@dataclass(frozen=True, eq=False)
class Checkpoint:
    name: str  # As the user gave it.
    folder: Path  # Holds the config, the weights and the tokenizer.
    config: dict[str, Any]
    tensors: Tensors
    sentence: SentenceSettings

    @classmethod
    def open(cls, model: str | os.PathLike[str], revision: str | None = None) -> Self:
        sentence = SentenceSettings.read(locate(model, revision))
        folder = sentence.transformer_folder
        if not (config := folder / "config.json").exists():
            raise ModelError(f"{config} is missing; give the folder that a model was saved to")
        return cls(os.fspath(model), folder, read_json(config, dict), Tensors(folder), sentence)

    @property
    def settings(self) -> Settings:
        return Settings(self.folder / "config.json", self.config)

    def verify(self) -> None:
        """Raise if any mapped file was changed since it was opened. Cheap enough for every run."""
        self.tensors.verify()
        for module in self.sentence.modules:
            if isinstance(module, Dense):
                module.tensors.verify()
