"""The few things that differ between operating systems."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from graphrt.errors import InputError
from graphrt.graph.op import Array

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def available_cpus() -> int:
    """The cores that this process may use, by its affinity and by its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min([cores or 1, *map(math.ceil, cpu_quotas())]))


def cpu_quotas(membership: Path = _MEMBERSHIP, mount: Path = _CGROUPS) -> Iterator[float]:
    """The quota, in cores, of each control group above this process that has one."""
    for folder in _control_groups("cpu", membership, mount):
        match _read(
            folder / "cpu.max", folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"
        ).split():
            case [quota, period] if quota.isdigit():
                yield int(quota) / int(period)


def free_memory(
    membership: Path = _MEMBERSHIP, mount: Path = _CGROUPS, meminfo: Path = Path("/proc/meminfo")
) -> float:
    """The bytes that this process could still touch before the system would kill it."""
    host = _figures(meminfo)
    rooms = [(host.get("MemAvailable", math.inf) + host.get("SwapFree", 0)) * 1024]
    for folder in _control_groups("memory", membership, mount):
        limit = _read(folder / "memory.max", folder / "memory.limit_in_bytes").strip()
        if limit.isdigit():
            used = _figures(folder / "memory.stat")
            rooms.append(int(limit) - used.get("anon", used.get("total_rss", 0)))
    return max(min(rooms), 0)


def _control_groups(controller: str, membership: Path, mount: Path) -> Iterator[Path]:
    """The folders of this process's group and of those above it, in cgroup v1 and v2."""
    for line in _read(membership).strip().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            tops = [mount]
        elif controller in controllers.split(","):  # Its folder may name them in another order.
            tops = [x for x in mount.glob(f"*{controller}*") if controller in x.name.split(",")][:1]
        else:
            continue
        # A container sees its own group at the top, whatever its path on the host.
        path = Path(group.lstrip("/"))
        yield from (top / folder for top in tops for folder in (path, *path.parents))


def _figures(path: Path) -> dict[str, int]:
    return {name: int(x) for name, x in re.findall(r"^(\w+):? +(\d+)", _read(path), re.MULTILINE)}


def _read(*paths: Path) -> str:
    """The text of those that can be read."""
    text = ""
    for path in paths:
        with contextlib.suppress(OSError):
            text += os.fsdecode(path.read_bytes()) + "\n"
    return text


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
