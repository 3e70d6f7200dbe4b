"""The few things that differ between operating systems."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from graphrt.errors import InputError
from graphrt.graph.op import Array


def available_cpus() -> int:
    """The cores that this process may use, by its affinity and by its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min([cores or 1, *map(math.ceil, cpu_quotas())]))


def cpu_quotas(
    membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")
) -> Iterator[float]:
    """The quota, in cores, of each control group above this process that has one."""
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A container sees its own group at the top, whatever its path on the host.
        for folder in (path := Path(group.lstrip("/")), *path.parents):
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            match " ".join(_read(mount / controllers / folder / file) for file in files).split():
                case [quota, period] if quota.isdigit():
                    yield int(quota) / int(period)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


@functools.cache
def yield_address() -> int:
    """The C function that offers this thread's core to another."""
    return _address("sched_yield", on_windows=("kernel32", "SwitchToThread"))


def clock_address() -> int:
    """C's `timespec_get`, which writes seconds and nanoseconds."""
    return _address("timespec_get", on_windows=("ucrtbase", "_timespec64_get"))


def _address(name: str, on_windows: tuple[str, str]) -> int:
    library, name = on_windows if sys.platform == "win32" else (None, name)
    return ctypes.cast(ctypes.CDLL(library)[name], ctypes.c_void_p).value or 0


def lock_in_memory(arrays: Iterable[Array]) -> None:
    """Keep their pages in RAM, for as long as they are mapped."""
    lock = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t)(
        _address("mlock", on_windows=("kernel32", "VirtualLock"))
    )
    for array in arrays:
        if bool(lock(array.ctypes.data, array.nbytes)) != (sys.platform == "win32"):
            raise InputError(
                "the system would not lock the weights in memory; raise its limit (ulimit -l), "
                "or do without the lock"
            )


def cache_home() -> Path:
    """Where this user's programs keep caches."""
    variable = "LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME"
    return Path(os.environ.get(variable) or "~/.cache")


def is_private(status: os.stat_result) -> bool:
    """Whether no other user can have written a file. Windows keeps a user's folders private."""
    return sys.platform == "win32" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def around_fork(**hooks: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)
