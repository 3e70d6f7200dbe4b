"""From a path or a Hugging Face hub name to a model's file, or the folder of its files."""

import contextlib
import os
import re
from pathlib import Path

from graphrt.errors import InputError, ModelError
from graphrt.formats.settings import reading
from graphrt.runtime import cache

_HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


def locate(model: str | os.PathLike[str], revision: str | None = None) -> Path:
    """Return the model's path. The network is used only if the cache lacks a needed file."""
    if not isinstance(model, str | os.PathLike) or model == "":
        raise InputError(f"the model must be a hub name, a folder or a file, not {model!r:.80}")
    if not isinstance(revision, str | None):
        raise InputError(f"the revision must be a branch, tag or commit, not {revision!r:.80}")
    with reading(repr(os.fspath(model))):
        path = Path(model).expanduser()
        is_local = path.exists()
    if is_local and revision not in (None, "main"):
        raise InputError(f"{model} is a local path, and a revision is only for a hub name")
    if is_local:
        return path.absolute()
    if path.suffix.lower() in (".grt", ".gguf", ".bin"):
        raise ModelError(f"there is no file {str(path)!r}")
    if not isinstance(model, str) or not _HUB_NAME.fullmatch(model):
        raise ModelError(f"there is no folder {str(path)!r}; give a model's path or hub name")
    return _snapshot(model, revision or "main")


def _snapshot(name: str, revision: str) -> Path:
    """Importing huggingface_hub takes longer than a whole load, so its answer is remembered."""
    hub_cache = _hub_cache()
    subject = repr((str(hub_cache), name, revision))
    match cache.recall(subject):
        case {"folder": bytes(path), "state": state}:
            if _state(folder := Path(os.fsdecode(path))) == state:
                return folder
    from graphrt.formats.download import Repository

    folder, complete = Repository(name, revision, hub_cache).snapshot()
    if complete:
        facts = {"folder": os.fsencode(folder), "state": _state(folder)}
        cache.remember(subject, f"{name}: snapshot", facts)
    return folder


def _state(snapshot: Path) -> str:
    """Changes with any file that is cached for the repository, as when its branch moves on."""
    files = []
    for folder, _, names in os.walk(snapshot.parents[1]):
        for path in (Path(folder, name) for name in names):
            with contextlib.suppress(OSError):
                status = path.stat()
                files.append((str(path), status.st_size, status.st_mtime_ns))
    return ascii(sorted(files))


def _hub_cache() -> Path:
    home = os.getenv("HF_HOME", os.getenv("XDG_CACHE_HOME", "~/.cache") + "/huggingface")
    folder = os.getenv("HF_HUB_CACHE", os.getenv("HUGGINGFACE_HUB_CACHE", home + "/hub"))
    try:
        return Path(os.path.expandvars(folder)).expanduser().resolve()
    except RuntimeError as error:  # No home folder, or a loop of links.
        raise ModelError(
            f"cannot keep models in {folder} ({error}); set HF_HOME, or give a local folder"
        ) from None
