"""What a sentence-transformers folder does around its transformer, in the old or new layout."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from graphrt.errors import ModelError
from graphrt.formats.settings import Settings, read_json
from graphrt.formats.tensors import WEIGHT_FILES, Tensors

# Each mode's flag in the old layout, in the order that several are concatenated.
_POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
POOLING_MODES = tuple(_POOLING_FLAGS)
_POOLING_OPTIONS = (
    "pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension",
    *_POOLING_FLAGS.values(),
)  # fmt: skip

_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")
_BLANK_PROMPTS = {"query": "", "document": ""}  # Every sentence-transformers model has these.
_KNOWN_TRANSFORMER_OPTIONS = {
    "backend",
    "do_lower_case",
    "max_seq_length",
    "modality_config",
    "module_output_name",
    "transformer_task",
    "unpad_inputs",
}
# Arguments to transformers, under their old names and their new, that change no result in f32.
_LOADING_OPTIONS = (
    "model_args", "tokenizer_args", "config_args", "model_kwargs", "processor_kwargs",
    "config_kwargs",
)  # fmt: skip
_HARMLESS_ARGUMENTS = (
    "dtype", "torch_dtype", "attn_implementation", "trust_remote_code", "device_map",
    "low_cpu_mem_usage", "use_safetensors",
)  # fmt: skip


@dataclass(frozen=True)
class Dense:
    """activation(linear(x)), from `linear.weight` and perhaps `linear.bias`.

    A residual adds x afterwards, projected by `residual.weight` if the widths differ.
    """

    tensors: Tensors
    bias: bool
    activation: str  # "identity", "tanh", "relu", "gelu", "silu" or "sigmoid"
    residual: bool


@dataclass(frozen=True)
class Normalize:
    """Scale to unit Euclidean length."""


@dataclass(frozen=True)
class SentenceSettings:
    """The defaults are what sentence-transformers does with a plain transformers folder."""

    transformer_folder: Path
    pooling: tuple[str, ...] = ("mean",)
    include_prompt: bool = True
    modules: tuple[Dense | Normalize, ...] = ()
    prompts: dict[str, str] = field(default_factory=_BLANK_PROMPTS.copy)
    default_prompt_name: str | None = None
    truncate_dim: int | None = None
    max_length: int | None = None
    lower_case: bool = False
    activation: str | None = None  # A cross-encoder's, as the name of a class in PyTorch.
    kind: str | None = None  # "SentenceTransformer" or "CrossEncoder", if it was saved as one.

    @classmethod
    def read(cls, folder: Path) -> Self:
        listing = folder / "modules.json"
        if not listing.exists():
            _check_no_modules(listing)
            return cls(folder)
        model = Settings.read(folder / "config_sentence_transformers.json", optional=True)
        kind = model.choice(
            "model_type", ("SentenceTransformer", "CrossEncoder"), "SentenceTransformer"
        )
        match kind, (declared := _declared_modules(listing)):
            case "SentenceTransformer", [("Transformer", root), ("Pooling", pooler), *rest]:
                options = _transformer_options(root, "feature-extraction", "last_hidden_state")
                pooling = Settings.read(pooler / "config.json")
                pooling.allow(_POOLING_OPTIONS)
            case "CrossEncoder", [("Transformer", root), *rest] if not rest:
                options = _transformer_options(root, "sequence-classification", "logits")
                pooling = Settings(listing, {})
            case _:
                raise _unsupported(listing, " + ".join(module.kind for module in declared))
        prompts = _prompts(model)
        default_prompt_name = model.get("default_prompt_name", str, None)
        if default_prompt_name not in (None, *prompts):
            raise model.refusal("default_prompt_name", f"one of its prompts: {list(prompts)}")
        return cls(
            transformer_folder=root,
            pooling=_pooling_modes(pooling),
            include_prompt=pooling.get("include_prompt", bool, True),
            modules=tuple(_after_pooling(module, listing) for module in rest),
            prompts=prompts,
            default_prompt_name=default_prompt_name,
            truncate_dim=model.count("truncate_dim"),
            max_length=options.count("max_seq_length"),
            lower_case=options.get("do_lower_case", bool, False),
            activation=model.get("activation_fn", str, None),
            kind=kind,
        )


class _Declared(NamedTuple):
    kind: str
    folder: Path


def _declared_modules(listing: Path) -> list[_Declared]:
    modules = []
    for entry in read_json(listing, list):
        match entry:
            case {"type": str(kind), "path": str(path)}:
                # The built-in classes move between releases, so only their names are compared.
                if kind.startswith("sentence_transformers."):
                    kind = kind.rpartition(".")[2]
                modules.append(_Declared(kind, listing.parent / path))
            case _:
                raise _unsupported(listing, "a module with no type or no path")
    return [module for module in modules if module.kind != "Dropout"]  # It is for training.


def _check_no_modules(listing: Path) -> None:
    """A copy that has lost its listing would be mean-pooled, whatever its modules say."""
    for config in listing.parent.glob("[1-9]_*/config.json"):
        has_weights = any(config.with_name(name).exists() for name in WEIGHT_FILES)
        if has_weights or _pooling_modes(Settings.read(config)) != ("mean",):
            raise ModelError(
                f"{listing} is missing, but {config.parent.name} is a module that it would list; "
                "download or save the model again"
            )


def _unsupported(listing: Path, what: str) -> ModelError:
    return ModelError(
        f"{listing} declares {what or 'nothing'}; use a model made of a Transformer, "
        "a Pooling module, then any Dense and Normalize modules"
    )


def _transformer_options(folder: Path, task: str, output: str) -> Settings:
    path = folder / "sentence_bert_config.json"
    if not path.exists():  # Early releases named the file after the architecture.
        path = min(folder.glob("sentence_*_config.json"), default=path)
    options = Settings.read(path, optional=True)
    options.choice("transformer_task", (task,), task)
    if task == "feature-extraction":
        options.choice("module_output_name", ("token_embeddings",), "token_embeddings")
    plain_text = {"text": {"method": "forward", "method_output_name": output}}
    if options.get("modality_config", dict, plain_text) != plain_text:
        raise options.refusal("modality_config", f"plain text in and {output} out")
    options.allow({*_KNOWN_TRANSFORMER_OPTIONS, *_LOADING_OPTIONS})
    for key in _LOADING_OPTIONS:
        if set(options.section(key).values).difference(_HARMLESS_ARGUMENTS):
            raise options.refusal(key, "those settings in the model's own files")
    return options


def _pooling_modes(pooling: Settings) -> tuple[str, ...]:
    flagged = [mode for mode, flag in _POOLING_FLAGS.items() if pooling.get(flag, bool, False)]
    declared = pooling.values.get("pooling_mode") or flagged or "mean"
    modes = tuple(declared) if isinstance(declared, list) else (declared,)
    if not all(mode in POOLING_MODES for mode in modes):
        raise pooling.refusal("pooling_mode", " or ".join(POOLING_MODES))
    return modes


def _prompts(model: Settings) -> dict[str, str]:
    prompts = model.section("prompts")
    return _BLANK_PROMPTS | {name: prompts.get(name, str, "") for name in prompts.values}


def _after_pooling(module: _Declared, listing: Path) -> Dense | Normalize:
    if module.kind not in ("Dense", "Normalize"):
        raise _unsupported(listing, f"{module.kind} after pooling")
    settings = Settings.read(module.folder / "config.json", optional=module.kind == "Normalize")
    for key in ("module_input_name", "module_output_name"):
        settings.choice(key, ("sentence_embedding",), "sentence_embedding")
    if module.kind == "Normalize":
        return Normalize()
    torch_class = settings.get("activation_function", str, "torch.nn.Tanh")
    return Dense(
        tensors=Tensors.read(module.folder),
        bias=settings.get("bias", bool, True),
        activation=activation_of(torch_class, settings.path),
        residual=settings.get("use_residual", bool, False),
    )


def activation_of(torch_class: str, source: object) -> str:
    name = torch_class.rpartition(".")[2]
    if not torch_class.startswith("torch.") or name not in _ACTIVATIONS:
        raise ModelError(
            f"{source} has the activation_function {torch_class!r:.200}, "
            f"but graphrt needs torch's {' or '.join(_ACTIVATIONS)}"
        )
    return name.lower()
