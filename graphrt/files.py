"""Writing files so that a failure harms nothing.

A draft lies in a hidden folder beside its destination, with a lock file that its writer holds. The
system releases the lock however the writer ends, which tells an abandoned draft from a live one.
"""

from __future__ import annotations

import errno
import os
import re
import shutil
import stat
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from graphrt.errors import InputError

if sys.platform != "win32":
    import fcntl

_DRAFT_FOLDER = re.compile(r"\.(.*)\.[0-9a-f]{12}\.graphrt-draft", re.DOTALL)
_NAME_KEPT = 50  # Characters, of up to four bytes each, in a name of at most 255 bytes.
_ACCESS_ATTRIBUTES = ("system.posix_acl_access", "system.posix_acl_default", "security.selinux")
_DESCRIPTOR = re.compile(r"(?:/dev|/proc/(\d+)(?:/task/\d+)?)/fd/(\d{1,9})", re.ASCII)
_MOST_LINKS = 40  # As in Linux.


@contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` when it is whole. A stream gets the bytes at once."""
    with _reporting(path):
        if not _is_stream(Path(path)):
            with replacing(path) as draft, draft.open("wb") as file:
                yield file
            return
        # Opened again by name, the shell's file would have a second position in it.
        own = own_descriptor(Path(path))
        with Path(path).open("ab") if own is None else os.fdopen(os.dup(own), "wb") as file:
            yield file


@contextmanager
def replacing(path: str | os.PathLike[str], mode: int | None = None) -> Iterator[Path]:
    """A draft to write to. It takes the place of `path` only if the block ends without an error.

    Its permissions are `mode`, or else those of the file that it replaces, with that file's owner.
    If `path` is a stream, the finished draft is appended to it.
    """
    with _reporting(path):
        if _is_stream(Path(path)):
            with writing(path) as stream, tempfile.TemporaryDirectory() as folder:
                yield (draft := Path(folder, "draft"))
                with draft.open("rb") as file:
                    shutil.copyfileobj(file, stream)
            return
        final = Path(os.path.realpath(path))
        if mode is None and final.exists() and not os.access(final, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        with _draft(final.parent, final.name) as draft:
            draft.touch(0o666 if mode is None else mode)
            yield draft
            if mode is None:
                _copy_access(final, draft)
            draft.replace(final)


@contextmanager
def new_folder(path: str | os.PathLike[str]) -> Iterator[Path]:
    """An empty draft to fill. It becomes `path`, which must not hold anything, when it is whole."""
    with _reporting(path):
        final = Path(os.path.realpath(path))
        with suppress(FileNotFoundError):
            final.stat()  # A loop of links should cost no work.
        # Not private, since a cluster's workers may be other users.
        with _draft(final.parent, final.name, 0o777) as draft:
            draft.mkdir()
            yield draft
            _copy_access(final, draft)
            draft.rename(final)


@contextmanager
def updating(folder: Path) -> Iterator[Path]:
    """An empty draft to fill. Its files then replace those of their names in `folder`."""
    with _reporting(folder):
        try:
            folder.stat()
        except FileNotFoundError:
            folder.mkdir(parents=True, exist_ok=True)
        with _draft(folder, "update") as draft:
            draft.mkdir()
            yield draft
            files = list(draft.iterdir())
            if taken := [file.name for file in files if (folder / file.name).is_dir()]:
                raise InputError(f"cannot write {folder / taken[0]}: it is a folder")
            for file in files:
                _copy_access(folder / file.name, file)
            for file in files:
                file.replace(folder / file.name)


@contextmanager
def _reporting(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None


def _copy_access(old: Path, new: Path) -> None:
    """The owner, group, mode and access control list, as far as this user may set them."""
    if not old.exists():
        return
    status = old.stat()
    mode = status.st_mode & (0o7777 if new.is_dir() else 0o777)  # Writing clears set-user-ID.
    # Other attributes, such as a checksum, are about the old content.
    for name in _ACCESS_ATTRIBUTES if sys.platform == "linux" else ():
        with suppress(OSError):  # Some file systems, such as FAT, have none of these.
            os.setxattr(new, name, os.getxattr(old, name))
    for owner in ((-1, status.st_gid), (status.st_uid, -1)) if sys.platform != "win32" else ():
        with suppress(OSError):
            os.chown(new, *owner)
    if new.stat().st_gid != status.st_gid:  # Another group gets no more than everyone has.
        mode &= ~0o070 | (mode & 0o007) << 3
    with suppress(OSError):
        new.chmod(mode)


# Streams


def own_descriptor(path: Path) -> int | None:
    """Which of this process's open files a path stands for, as /dev/stderr stands for 2."""
    found = _descriptor(path)
    if found and (found[1] is None or found[1] == Path("/proc/self").readlink().name):
        return int(found[2])
    return None


def _descriptor(path: Path) -> re.Match[str] | None:
    """Links are followed one at a time, because the last leads on to the open file's own name."""
    for _ in range(_MOST_LINKS):
        path = Path(os.path.realpath(path.parent), path.name)
        if (found := _DESCRIPTOR.fullmatch(str(path))) or not path.is_symlink():
            return found
        path = path.parent / path.readlink()
    return None


def _is_stream(path: Path) -> bool:
    """A device, a pipe or a file that is already open is written to, not replaced."""
    try:
        return bool(_descriptor(path)) or not stat.S_ISREG(path.stat().st_mode)
    except FileNotFoundError:
        return False


# Drafts


def is_draft(path: Path) -> bool:
    return bool(_DRAFT_FOLDER.fullmatch(path.name)) and not path.is_symlink()


def remove_abandoned_drafts(folder: Path, name: str | None = None) -> None:
    """Those that killed processes left in a folder: of the output `name`, or of any."""
    if sys.platform == "win32":
        return
    with suppress(OSError):
        for found in filter(None, map(_DRAFT_FOLDER.fullmatch, os.listdir(folder))):  # noqa: PTH208
            holder = folder / found[0]
            if is_draft(holder) and (name is None or found[1] == _shortened(name)):
                with suppress(OSError), (holder / "lock").open("r+b") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _empty(holder)
                with suppress(OSError):
                    holder.rmdir()  # It fails while a lock file is there.


@contextmanager
def _draft(folder: Path, name: str, mode: int = 0o700) -> Iterator[Path]:
    """A free path, on the file system of `folder`. What is left there at the end is removed."""
    remove_abandoned_drafts(folder, name)
    while True:
        holder = folder / f".{_shortened(name)}.{os.urandom(6).hex()}.graphrt-draft"
        lock = None
        try:
            holder.mkdir(mode)
            if lock := _locked(holder / "lock"):
                yield holder / "draft"
                return
        finally:
            with suppress(OSError):
                _empty(holder)
            if lock:
                lock.close()
            shutil.rmtree(holder, ignore_errors=True)


def _shortened(name: str) -> str:
    """Still its own: shards' names often differ only at their ends."""
    if len(name) <= _NAME_KEPT:
        return name
    return f"{name[:_NAME_KEPT]}~{zlib.crc32(os.fsencode(name)):08x}"


def _locked(path: Path) -> BinaryIO | None:
    """None if another process took the folder for abandoned, in the instant before the lock."""
    try:
        lock = path.open("xb")
    except FileNotFoundError:
        return None
    if sys.platform != "win32":
        with suppress(OSError):  # Where there are no locks, nobody takes a draft for abandoned.
            fcntl.flock(lock, fcntl.LOCK_EX)
    if path.exists():
        return lock
    lock.close()
    return None


def _empty(holder: Path) -> None:
    """The lock goes last, so that what a kill leaves here is still known to be abandoned."""
    shutil.rmtree(holder / "draft", ignore_errors=True)
    (holder / "draft").unlink(missing_ok=True)
    (holder / "lock").unlink()
