"""One description per instruction set. Kernels are written once, against these numbers."""

from __future__ import annotations

import functools
import os
import platform
from collections.abc import Mapping
from dataclasses import dataclass, field

from graphrt.errors import InputError

HOST_ARCH = {"amd64": "x86_64", "arm64": "aarch64"}.get(
    platform.machine().lower(), platform.machine().lower()
)


@dataclass(frozen=True)
class Dot:
    """An instruction that multiplies the integers within each 32-bit lane, and sums them."""

    intrinsic: str
    accumulates: bool


@dataclass(frozen=True)
class Target:
    name: str
    arch: str
    cpu: str
    features: tuple[str, ...]
    lanes: int  # Of 32 bits each.
    tile_vectors: int
    tile_rows: int = 6
    dots: Mapping[str, Dot] = field(default_factory=dict, hash=False)  # By the weights' type.

    @property
    def panel_width(self) -> int:
        """Output columns in one register tile."""
        return self.lanes * self.tile_vectors


def _x86(name: str, level: int, extra: tuple[str, ...], **dots: Dot) -> Target:
    features = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe", *extra)
    if level == 4:
        features += ("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
    # A tile's sums take 24 of 32 registers, or 12 of 16.
    lanes, vectors = (16, 4) if level == 4 else (8, 2)
    return Target(name, "x86_64", f"x86-64-v{level}", features, lanes, vectors, dots=dots)


def _baseline() -> Target:
    if HOST_ARCH != "x86_64":
        return Target("baseline", HOST_ARCH, "", (), lanes=4, tile_vectors=2)
    sse2 = {"i16": Dot("llvm.x86.sse2.pmadd.wd", accumulates=False)}
    return Target("baseline", HOST_ARCH, "x86-64", (), lanes=4, tile_vectors=2, dots=sse2)


# Fastest first.
TARGETS = (
    _x86("avx512-vnni", 4, ("avx512vnni",), i16=Dot("llvm.x86.avx512.vpdpwssd.512", True)),
    _x86("avx512", 4, (), i16=Dot("llvm.x86.avx512.pmaddw.d.512", False)),
    _x86("avx2-vnni", 3, ("avxvnni",), i16=Dot("llvm.x86.avx512.vpdpwssd.256", True)),
    _x86("avx2", 3, (), i16=Dot("llvm.x86.avx2.pmadd.wd", False)),
    _baseline(),
)


@functools.cache
def host_targets() -> tuple[Target, ...]:
    """The targets that this CPU can run, fastest first."""
    import llvmlite.binding as llvm

    present = llvm.get_host_cpu_features()
    return tuple(
        target
        for target in TARGETS
        if target.arch == HOST_ARCH and all(present.get(name) for name in target.features)
    )


def choose_target(name: str | None = None) -> Target:
    """The named target, else the one in GRAPHRT_TARGET, else the fastest."""
    name = name or os.environ.get("GRAPHRT_TARGET")
    for target in host_targets():
        if not name or target.name == name:
            return target
    problem = "cannot run on this CPU" if any(t.name == name for t in TARGETS) else "is unknown"
    choices = ", ".join(target.name for target in host_targets())
    raise InputError(f"target {name!r} {problem}; set GRAPHRT_TARGET to one of {choices}")
