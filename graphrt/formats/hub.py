"""From a path or a Hugging Face hub name to a model's file, or the folder of its files."""

import json
import os
import re
from collections.abc import Collection
from pathlib import Path

from graphrt.errors import InputError, ModelError
from graphrt.formats.settings import one_line, reading
from graphrt.formats.tensors import WEIGHT_FILES

_HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_SILENCE_SECONDS = 20

# Files that graphrt reads, at the root or in a numbered sentence-transformers module folder.
_USEFUL = re.compile(
    r"""(?P<folder>(\d+_\w+/)?)
    ( (config|generation_config|modules|config_sentence_transformers|sentence_[\w-]+_config)\.json
    | (tokenizer|tokenizer_config|special_tokens_map|added_tokens)\.json
    | model\.safetensors | chat_template\.jinja
    | (?P<vocabulary>vocab\.txt|vocab\.json|merges\.txt)
    | (?P<shard>model\.safetensors\.index\.json|[\w.-]+-\d+-of-\d+\.safetensors)
    | (?P<pickle>pytorch_model\.bin)
    | (?P<pickled_shard>pytorch_model\.bin\.index\.json|pytorch_model-\d+-of-\d+\.bin)
    )""",
    re.VERBOSE,
)
_SUPERSEDED_BY = {
    "vocabulary": ("tokenizer.json",),
    "shard": WEIGHT_FILES[:1],
    "pickle": WEIGHT_FILES[:2],
    "pickled_shard": WEIGHT_FILES[:3],
}


def locate(model: str | os.PathLike[str], revision: str | None = None) -> Path:
    """Return the model's path. The network is used only if the cache lacks a needed file."""
    if not isinstance(model, str | os.PathLike) or model == "":
        raise InputError(f"the model must be a hub name, a folder or a file, not {model!r:.80}")
    if not isinstance(revision, str | None):
        raise InputError(f"the revision must be a branch, tag or commit, not {revision!r:.80}")
    with reading(repr(os.fspath(model))):
        path = Path(model).expanduser()
        if path.exists():
            return path.absolute()
    if path.suffix.lower() in (".grt", ".gguf", ".bin"):
        raise ModelError(f"there is no file {str(path)!r}")
    if not isinstance(model, str) or not _HUB_NAME.fullmatch(model):
        raise ModelError(f"there is no folder {str(path)!r}; give a model's path or hub name")
    return _cached(model, revision or "main") or _download(model, revision or "main")


def _needed(listing: Collection[str]) -> list[str]:
    return [
        match.string
        for match in filter(None, map(_USEFUL.fullmatch, listing))
        if not any(
            match[kind] and match["folder"] + better in listing
            for kind, betters in _SUPERSEDED_BY.items()
            for better in betters
        )
        and (match["folder"] + "config.json" in listing or not match["pickle"])  # A stray.
    ]


def _is_complete(snapshot: Path, sizes: dict[str, int]) -> bool:
    """Compare with the repository's listing: a snapshot that merely loads may lack a module."""
    for name in _needed(sizes):
        file = snapshot / name
        if not file.exists():
            return False
        if (size := file.stat().st_size) < sizes[name]:
            raise ModelError(
                f"the cached {name} is cut short ({size} of {sizes[name]} bytes); "
                f"delete {file.resolve()} and load the model again"
            )
    return True


def _cache_folder() -> Path:
    home = os.getenv("HF_HOME", os.getenv("XDG_CACHE_HOME", "~/.cache") + "/huggingface")
    folder = os.getenv("HF_HUB_CACHE", os.getenv("HUGGINGFACE_HUB_CACHE", home + "/hub"))
    return Path(os.path.expandvars(folder)).expanduser().resolve()


def _cached(name: str, revision: str) -> Path | None:
    """Read huggingface_hub's cache directly, as importing it takes longer than a whole load."""
    repository = _cache_folder() / f"models--{name.replace('/', '--')}"
    try:
        ref = repository / "refs" / revision
        commit = ref.read_text().strip() if ref.exists() else revision
        tree = json.loads((repository / "trees" / f"{commit}.json").read_bytes())
        sizes = {file: entry["size"] for file, entry in tree["files"].items()}
        snapshot = repository / "snapshots" / commit
        return snapshot if _is_complete(snapshot, sizes) else None
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None  # No usable listing: the download writes a new one.


def _download(name: str, revision: str) -> Path:
    from huggingface_hub import HfApi, constants, get_cached_repo_tree, snapshot_download

    constants.HF_HUB_DISABLE_TELEMETRY = True
    cache = _cache_folder()
    try:
        # Asked first because snapshot_download would wait for ever on a silent server.
        info = HfApi().model_info(name, revision=revision, timeout=_SILENCE_SECONDS)
        files = _needed({file.rfilename for file in info.siblings or ()})
        if not any(file.endswith("config.json") for file in files):
            raise ValueError("it has no config.json, so it is not a transformers model")
        folder = snapshot_download(name, revision=revision, cache_dir=cache, allow_patterns=files)
        tree = get_cached_repo_tree(name, revision=revision, cache_dir=cache)
    except Exception as error:
        raise ModelError(_explain(error, name, revision)) from error
    if not _is_complete(Path(folder), {file.path: file.size for file in tree}):
        raise ModelError(f"the download of {name} is incomplete; load the model again")
    return Path(folder)


def _explain(error: Exception, name: str, revision: str) -> str:
    from huggingface_hub import errors

    match error:
        case errors.GatedRepoError():
            return f"{name} is gated; accept its terms on the Hugging Face hub and set HF_TOKEN"
        case errors.RevisionNotFoundError():
            return f"{name} has no revision {revision!r}; give a branch, tag or commit that it has"
        case errors.HfHubHTTPError() if error.response.status_code in (401, 403, 404):
            return (
                f"{name} is not a folder, and the Hugging Face hub does not offer it "
                f"at revision {revision!r}; "
                "check the spelling, or set HF_TOKEN if it is private"
            )
    return (
        f"{name} is neither a folder nor fully cached, and cannot be downloaded "
        f"({one_line(error):.200}); check the name and the connection, or give a local folder"
    )
