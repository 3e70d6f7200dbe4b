"""PEFT's LoRA adapters (Hu et al., 2021), merged into the weights of the model that they adapt."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from graphrt.errors import ModelError
from graphrt.formats.hub import locate
from graphrt.formats.mapped import Stored
from graphrt.formats.settings import Settings, reading
from graphrt.formats.tensors import ADAPTER_FILES, Tensors
from graphrt.graph.interpreter import compute
from graphrt.graph.op import Array
from graphrt.ops.stored import weights

CONFIG = "adapter_config.json"
# How the name of an embedding table ends, as it was before the adapter. A tied head reads that.
UNADAPTED = "unadapted.weight"
_PREFIX, _CLASSIFIER = "base_model.model.", "classifier."
_LORA_NAME = re.compile(
    r"(?P<module>.+)\.lora_(?P<part>(embedding_)?[AB]|magnitude_vector)(\.weight)?"
)
_TASK_CLASSES = {
    "SEQ_CLS": "ModelForSequenceClassification",
    "TOKEN_CLS": "ModelForTokenClassification",
    "QUESTION_ANS": "ModelForQuestionAnswering",
}
# The others, such as PiSSA, also change the base model's weights.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")
_KNOWN_OPTIONS = {
    "peft_type", "task_type", "auto_mapping", "base_model_name_or_path", "revision", "r",
    "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "init_lora_weights",
    # These chose what was saved, which the tensors' names show.
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern",
    "modules_to_save", "bias",
    # These matter only in training, or to layers that graphrt's models do not have.
    "peft_version", "inference_mode", "lora_dropout", "eva_config", "runtime_config",
    "fan_in_fan_out", "megatron_core", "qalora_group_size",
}  # fmt: skip


@dataclass(frozen=True)
class Adapter:
    settings: Settings
    tensors: Tensors

    @staticmethod
    def read(folder: Path) -> Adapter | None:
        if not any((folder / name).exists() for name in (CONFIG, *ADAPTER_FILES)):
            return None
        settings = Settings.read(folder / CONFIG)
        settings.choice("peft_type", ("LORA",), "")
        settings.allow(_KNOWN_OPTIONS)
        if settings.values.get("init_lora_weights", True) not in _PLAIN_INITIALISATIONS:
            raise settings.refusal("init_lora_weights", "an adapter of the unchanged base model")
        return Adapter(settings, Tensors.read(folder, ADAPTER_FILES))

    @property
    def model_class(self) -> str | None:
        """The class that it was trained in, if that has a head."""
        named = self.settings.section("auto_mapping").get("base_model_class", str, "")
        task = self.settings.get("task_type", str, "")
        return _TASK_CLASSES.get(task, named if "For" in named else None)

    @property
    def has_new_classifier(self) -> bool:
        names = (name.removeprefix(_PREFIX) for name in self.tensors)
        return any(
            x.startswith(_CLASSIFIER) and x.endswith(".weight") and "lora_" not in x for x in names
        )

    def locate_base(self) -> Path:
        name = self.settings.need("base_model_name_or_path", str)
        try:
            folder = locate(name, self.settings.get("revision", str, None))
        except ModelError as error:
            raise ModelError(
                f"{self.settings.path} adapts a model that cannot be opened: {error}"
            ) from None
        if not folder.is_dir() or (folder / CONFIG).exists():
            raise self.settings.refusal("base_model_name_or_path", "a whole transformers model")
        return folder

    def scale(self, module: str, rank: int) -> float:
        if self._setting(module, "r", "rank_pattern") != rank:
            raise self.settings.refusal("r", f"{rank}, the rank of {module} in the adapter")
        alpha = self._setting(module, "lora_alpha", "alpha_pattern")
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora", bool, False) else rank)

    def _setting(self, module: str, key: str, exceptions: str) -> float:
        patterns = self.settings.section(exceptions)
        with reading(self.settings.path):
            own = next((x for x in patterns.values if re.match(rf"(.*\.)?({x})$", module)), None)
        return self.settings.real(key, 8) if own is None else patterns.real(own, 8)


class AdaptedTensors(Tensors):
    """A model's tensors as they are under an adapter. Each is merged when it is asked for."""

    def __init__(self, base: Tensors, adapter: Adapter) -> None:
        self.path, self.files = adapter.tensors.path, base.files + adapter.tensors.files
        self._adapter, self._base = adapter, base
        self._sources = {name: (base, name) for name in base}
        self._updates: dict[str, tuple[str, dict[str, str]]] = {}  # The module, and its parts.
        self._prefixed = defaultdict(list)
        for name in base:
            self._prefixed[name.partition(".")[2]].append(name)
        if adapter.has_new_classifier:  # The old one may be of another design.
            self._sources = {
                k: x for k, x in self._sources.items() if not k.startswith(_CLASSIFIER)
            }
        for saved in adapter.tensors:
            if ".original_module." not in saved:  # What a trained copy has replaced.
                self._add(saved)
        for name, (module, parts) in self._updates.items():
            # transformers makes up a pooler for a model that has none, and PEFT then adapts it.
            if name not in self._sources and "pooler" not in module.split("."):
                raise ModelError(
                    f"the adapter in {self.path} changes {module}, "
                    f"which is not among the weights in {base.path}"
                )
            if "embedding_A" in parts:
                self._keep_for_tied_head(name)
            self._sources.pop(f"{name}_scale_inv", None)  # The merged matrix is f32.

    def adapt_config(self, config: Settings, is_bases: bool) -> None:
        """Correct a config for what the adapter changed, none of which PEFT records."""
        values, model_class = config.values, self._adapter.model_class
        for name in (x for x in self._base if "embed" in x and x in self):
            if (shape := self.shape(name))[:1] != self._base.shape(name)[:1]:
                values["vocab_size"] = shape[0] if shape else None
                model_class = model_class or "ModelForEmbedding"  # No old head has the new tokens.
        old, new = (
            {name: each.shape(name) for name in each if name.startswith(_CLASSIFIER)}
            for each in (self._base, self)
        )
        ending = (model_class or "").partition("For")[2]
        is_replaced = old and (old != new or ending not in str(values.get("architectures")))
        labels_fit = (len(config.get("id2label", dict, {})),) in new.values()  # As its bias has.
        if is_bases and self._adapter.has_new_classifier and (is_replaced or not labels_fit):
            for key in ("id2label", "label2id", "num_labels", "problem_type"):
                values.pop(key, None)
        if model_class:
            values["architectures"] = [model_class]

    def _add(self, saved: str) -> None:
        name = saved.removeprefix(_PREFIX)
        if lora := _LORA_NAME.fullmatch(name):
            target = self._in_base(f"{lora['module']}.weight")
            self._updates.setdefault(target, (lora["module"], {}))[1][lora["part"]] = saved
            return
        target = self._in_base(re.sub(r"\.(base_layer|modules_to_save)\.", ".", name))
        copied = self._adapter.settings.series("modules_to_save", str)
        is_copy = any(name.endswith(f"{module}.weight") for module in copied)
        if is_copy and "embed" in name and target in self._sources:
            self._keep_for_tied_head(target)
        self._sources[target] = self._adapter.tensors, saved

    def _keep_for_tied_head(self, name: str) -> None:
        self._sources[name.removesuffix("weight") + UNADAPTED] = self._sources[name]

    def _in_base(self, name: str) -> str:
        """The adapter or its base may have been saved under a head, and so with a prefix."""
        found = [x for x in (name, name.partition(".")[2]) if x in self._sources]
        found = found[:1] or self._prefixed[name]
        return found[0] if len(found) == 1 else name

    def __getitem__(self, name: str) -> Stored:
        if name not in self:
            raise self.missing(name)
        tensors, saved = self._sources[name]
        return self._merged(tensors[saved], name) if name in self._updates else tensors[saved]

    def shape(self, name: str) -> tuple[int, ...]:
        tensors, saved = self._sources[name]
        return tensors.shape(saved)

    def _merged(self, original: Stored, name: str) -> Stored:
        module, names = self._updates[name]
        parts = {part: self._adapter.tensors[saved] for part, saved in names.items()}
        is_table, dora = "embedding_A" in parts, self._adapter.settings.get("use_dora", bool, False)
        wanted = [f"{'embedding_' * is_table}{x}" for x in "AB"] + ["magnitude_vector"] * dora
        if set(parts) != set(wanted):
            raise ModelError(
                f"the adapter in {self.path} has lora_{' and lora_'.join(sorted(parts))} for "
                f"{module}, where its config needs lora_{' and lora_'.join(wanted)}"
            )
        down, up, *magnitudes = (_as_f32(parts[part]) for part in wanted)
        matrix = _as_f32(original).T if is_table else _as_f32(original)
        rows, rank, columns = matrix.shape[:1], down.shape[:1], matrix.shape[1:]
        shapes = [x.shape for x in (down, up, *magnitudes)]
        if matrix.ndim != 2 or shapes != [rank + columns, rows + rank, *[rows] * dora]:
            raise ModelError(
                f"the adapter in {self.path} does not fit {name}; it was trained on another model"
            )
        scale = self._adapter.scale(module, len(down))
        with np.errstate(all="ignore"):  # What is not finite is reported when the model runs.
            merged = (up * np.float32(scale)) @ down + matrix
            for magnitude in magnitudes:  # DoRA (Liu et al., 2024) learns each row's length.
                merged *= (magnitude / np.linalg.norm(merged, axis=1))[:, None]
        identity = repr([original.identity, scale, *(parts[part].identity for part in wanted)])
        return Stored(np.ascontiguousarray(merged.T if is_table else merged), "f32", identity)

    def __contains__(self, name: object) -> bool:
        return name in self._sources

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)


def _as_f32(stored: Stored) -> Array:
    ((_, values),) = compute([weights("", *stored)], {}, {})
    return values
