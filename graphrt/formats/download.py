"""A model's snapshot, from huggingface_hub's cache or through its client. It is slow to import."""

import contextlib
import glob
import io
import sys
import time
from collections.abc import Iterator
from logging import CRITICAL
from pathlib import Path

import huggingface_hub as client
from huggingface_hub import constants, errors
from huggingface_hub.utils import httpx, logging  # type: ignore[attr-defined]

from graphrt.errors import ModelError, warn
from graphrt.formats.settings import one_line
from graphrt.formats.snapshots import ENTRY_FILES, Gaps, check_size, gaps, needed

_SILENCE_SECONDS = 20
_RETRY_SECONDS = (0.5, 1, 2, 4, 8)
_BUSY = (408, 429, 500, 502, 503, 504)
_DROPPED = (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError)


class Repository:
    def __init__(self, name: str, revision: str, cache: Path) -> None:
        self._name, self._revision, self._cache = name, revision, cache

    def snapshot(self) -> tuple[Path, bool]:
        """Its folder, and whether that is known to be complete."""
        constants.HF_HUB_DISABLE_TELEMETRY = True
        folder, (missing, doubtful) = None, Gaps([], [])
        try:
            if folder := self._cached():
                missing, doubtful = self._gaps(folder)
            if not folder or missing or doubtful:
                with _somewhere_for_bars():
                    return self._download(), True
        except Exception as error:
            if not folder or missing or not doubtful:
                raise ModelError(self._explain(error, folder, missing)) from error
            message = (
                f"{self._name} runs as it is cached, as the hub cannot be asked whether it also "
                f"has {' or '.join(doubtful)}; load it once with the network up to settle that"
            )
            warn(UserWarning(message))
        return folder, not doubtful

    def _look_up(self, file: str, revision: str) -> object:
        return client.try_to_load_from_cache(self._name, file, self._cache, revision)

    def _is_absent(self, file: str, commit: str) -> bool:
        return self._look_up(file, commit) is client._CACHED_NO_EXIST  # Its documented answer.

    def _cached(self) -> Path | None:
        found = (self._look_up(file, self._revision) for file in ENTRY_FILES)
        return next((Path(file).parent for file in found if isinstance(file, str)), None)

    def _gaps(self, folder: Path) -> Gaps:
        """A snapshot that merely loads may lack a module, and so be another model."""
        cached = _files_in(folder)
        try:
            with _quietly():  # Another user's listing is private, which it calls corrupt.
                tree = client.get_cached_repo_tree(
                    self._name, revision=folder.name, cache_dir=self._cache
                )
        except errors.CachedRepoTreeNotFoundError:
            return gaps(cached, cached.get, lambda file: self._is_absent(file, folder.name))
        sizes = {file.path: file.size for file in tree}
        for name in sizes.keys() & cached.keys():
            check_size(cached[name], sizes[name])
        wanted = needed(sizes, cached.get, cached)
        return Gaps([name for name in wanted if name in sizes and name not in cached], [])

    def _download(self) -> Path:
        commit, listing = self._listing()
        if not (entries := [file for file in ENTRY_FILES if file in listing]):
            raise ModelError(f"{self._name} has no config.json, so it is not a transformers model")
        files = needed(
            listing,
            lambda file: self._fetch(file, commit) if file in listing else None,
            [file for file in listing if isinstance(self._look_up(file, commit), str)],
        )
        patterns = list(map(glob.escape, files))
        with _quietly():
            folder = Path(
                client.snapshot_download(
                    self._name, revision=commit, cache_dir=self._cache, allow_patterns=patterns
                )
            )
        cached = _files_in(folder)
        if any(file in listing and file not in cached for file in files):
            raise ModelError(f"the download of {self._name} is incomplete; load the model again")
        # Asking for a file by the revision's name records its commit. Asking for an absent one
        # records that too, and unlike the listing, where other users can read it.
        self._fetch(entries[0], self._revision)
        unknown = gaps(cached, cached.get, lambda file: self._is_absent(file, commit))
        for file in {*unknown.missing, *unknown.doubtful} - listing:
            with contextlib.suppress(errors.EntryNotFoundError, errors.HfHubHTTPError), _quietly():
                self._fetch(file, commit)
        return folder

    def _fetch(self, file: str, revision: str) -> Path:
        return Path(
            client.hf_hub_download(self._name, file, revision=revision, cache_dir=self._cache)
        )

    def _listing(self) -> tuple[str, set[str]]:
        """The commit and its files. The client retries its other requests, but not this one."""
        waits = iter(_RETRY_SECONDS)
        while True:
            try:
                info = client.HfApi().model_info(
                    self._name, revision=self._revision, timeout=_SILENCE_SECONDS
                )
                return info.sha or self._revision, {x.rfilename for x in info.siblings or ()}
            except (errors.HfHubHTTPError, *_DROPPED) as error:
                if not (isinstance(error, _DROPPED) or _status(error) in _BUSY):
                    raise
                if (wait := next(waits, None)) is None:
                    raise
                time.sleep(wait)

    def _explain(self, error: Exception, folder: Path | None, missing: list[str]) -> str:
        name, revision = self._name, self._revision
        match error:
            case ModelError():
                return str(error)
            case errors.GatedRepoError():
                return f"{name} is gated; accept its terms on the Hugging Face hub and set HF_TOKEN"
            case errors.RevisionNotFoundError():
                return (
                    f"{name} has no revision {revision!r}; give a branch, tag or commit that it has"
                )
            case OSError(filename=str(file), strerror=why):
                return f"cannot cache {name} ({file}: {why}); set HF_HOME to a folder of your own"
            case _ if missing:
                return (
                    f"{name} is neither a folder nor fully cached: {missing[0]} is not in the "
                    f"cache, nor known not to exist, and cannot be downloaded "
                    f"({_cause(error)}); load it once with the network up, "
                    f"or to run what is there, give the folder {folder}"
                )
            case _ if _status(error) in (401, 403, 404):
                return (
                    f"{name} is not a folder, and the Hugging Face hub does not offer it "
                    f"at revision {revision!r}; "
                    "check the spelling, or set HF_TOKEN if it is private"
                )
        return (
            f"{name} is neither a folder nor fully cached, and cannot be downloaded "
            f"({_cause(error)}); check the name and the connection, or give a local folder"
        )


def _files_in(folder: Path) -> dict[str, Path]:
    return {x.relative_to(folder).as_posix(): x for x in folder.rglob("*") if x.is_file()}


def _cause(error: Exception) -> str:
    is_offline = isinstance(error, errors.OfflineModeIsEnabled)
    return "HF_HUB_OFFLINE is set" if is_offline else f"{one_line(error):.200}"


def _somewhere_for_bars() -> contextlib.AbstractContextManager[object]:
    is_closed = sys.stderr is None or getattr(sys.stderr, "closed", False)
    return contextlib.redirect_stderr(io.StringIO()) if is_closed else contextlib.nullcontext()


def _status(error: Exception) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    before = logging.get_verbosity()
    logging.set_verbosity(CRITICAL)
    try:
        yield
    finally:
        logging.set_verbosity(before)
