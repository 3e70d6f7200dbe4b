"""Which of a hub repository's files a model needs, and which of them a cached snapshot lacks."""

import posixpath
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from graphrt.errors import ModelError
from graphrt.formats.settings import read_json
from graphrt.formats.tensors import ADAPTER_FILES, WEIGHT_FILES

ENTRY_FILES = ("config.json", "modules.json", "adapter_config.json")  # A model has one or more.
_VOCABULARIES = ("vocab.txt", "vocab.json", "merges.txt")
_SETTINGS = re.compile(
    r"""( config | (generation|adapter|tokenizer|sentence_[\w-]+)_config | modules
        | config_sentence_transformers | tokenizer | special_tokens_map | added_tokens )\.json
        | chat_template\.jinja""",
    re.VERBOSE,
)
# Embedders are saved from bare encoders, and often keep the name of their masked language model.
_TASK_HEAD = re.compile(r"For(\w+Classification|QuestionAnswering)")
_GENERATOR = re.compile(r"For(CausalLM|ConditionalGeneration)")

Fetch = Callable[[str], Path | None]  # A file of the repository, by its name there.


def needed(listing: Collection[str], fetch: Fetch, cached: Collection[str] = ()) -> list[str]:
    """The files that graphrt reads. Of two forms of the weights, a `cached` one is preferred."""
    files = []
    for folder in _module_folders(fetch):
        own = [x.removeprefix(folder) for x in listing if x.startswith(folder)]
        names = [x for x in own if _SETTINGS.fullmatch(x)]
        if "tokenizer.json" not in own:
            names += [x for x in _VOCABULARIES if x in own]
        files += [folder + name for name in names]
        for forms in _weights(folder, listing, fetch):
            if there := [x for x in forms if x in cached] or [x for x in forms if x in listing]:
                files += [there[0], *_shards(there[0], fetch)]
    return files


class Gaps(NamedTuple):
    missing: list[str]  # The model cannot be run without these, or without knowing of them.
    doubtful: list[str]  # Few models have these, but they would change one that did.


def gaps(cached: Collection[str], fetch: Fetch, is_absent: Callable[[str], bool]) -> Gaps:
    """Judge a snapshot whose repository's listing is not at hand, by what its own files say."""
    missing = [x for x in needed(cached, fetch) if x not in cached]
    essential, optional = list[str](), list[str]()
    if "modules.json" in cached:
        essential.append("config_sentence_transformers.json")
    for folder, kind in _module_folders(fetch).items():
        classes = str(_json(fetch, folder + "config.json", dict).get("architectures"))
        weights, *_ = _weights(folder, [folder + "config.json"], fetch)
        is_adapter = folder + "adapter_config.json" in cached
        if is_adapter:
            weights = [folder + name for name in ADAPTER_FILES]
        elif kind in ("Transformer", "Pooling", "Dense") and folder + "config.json" not in cached:
            missing.append(folder + "config.json")
        if kind in ("Transformer", "Dense") and not any(x in cached for x in weights):
            missing.append(weights[0])
        if kind != "Transformer":
            continue
        # An adapter may leave the tokenizer to its base.
        (optional if is_adapter else essential).append(folder + "tokenizer_config.json")
        optional.append(folder + "adapter_config.json")
        if folder + "tokenizer.json" not in cached:
            optional.append(folder + "added_tokens.json")
        if _GENERATOR.search(classes):
            optional.append(folder + "generation_config.json")
        elif "modules.json" not in cached:
            (optional if _TASK_HEAD.search(classes) else essential).append("modules.json")
        elif not any(re.fullmatch(rf"{re.escape(folder)}sentence_.+\.json", x) for x in cached):
            essential.append(folder + "sentence_bert_config.json")
    # Only a download of everything fetches .gitattributes, and only sentence-transformers, which
    # looks for all of these, fetches the model card with the modules.
    if ".gitattributes" in cached or ("README.md" in cached and "modules.json" in cached):
        return Gaps(missing, [])
    unknown = [x for x in essential + optional if x not in cached and not is_absent(x)]
    return Gaps(
        missing + [x for x in unknown if x in essential], [x for x in unknown if x in optional]
    )


def check_size(file: Path, size: int) -> None:
    if (found := file.stat().st_size) < size:
        raise ModelError(
            f"the cached {file.name} is cut short ({found} of {size} bytes); "
            f"delete {file.resolve()} and load the model again"
        )


def _module_folders(fetch: Fetch) -> dict[str, str]:
    """The kind of module in each folder, by the prefix of its files' names."""
    folders: dict[str, str] = {}
    for entry in _json(fetch, "modules.json", list):
        match entry:
            case {"type": str(kind), "path": str(path)}:
                prefix = f"{posixpath.normpath(path)}/".removeprefix("./")
                folders.setdefault(prefix, kind.rpartition(".")[2])
    return {"": "" if folders else "Transformer"} | folders


def _weights(folder: str, listing: Collection[str], fetch: Fetch) -> Iterator[list[str]]:
    """For a module's weights and for its adapter's, the names that they may have, best first."""
    if folder + "config.json" in listing:
        named = _json(fetch, folder + "config.json", dict).get("transformers_weights")
        names = [posixpath.normpath(named)] if isinstance(named, str) else WEIGHT_FILES
        yield [folder + name for name in names]
    if folder + "adapter_config.json" in listing:
        yield [folder + name for name in ADAPTER_FILES]


def _shards(name: str, fetch: Fetch) -> list[str]:
    shards = _json(fetch, name, dict).get("weight_map") if name.endswith(".json") else None
    names = map(str, shards.values()) if isinstance(shards, dict) else ()
    return sorted({posixpath.join(posixpath.dirname(name), shard) for shard in names})


def _json(fetch: Fetch, name: str, kind: type) -> Any:
    return read_json(path, kind) if (path := fetch(name)) else kind()
