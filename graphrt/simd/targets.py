"""One description per instruction set. Kernels are written once, against these numbers."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from graphrt.errors import InputError

HOST_ARCH = {"amd64": "x86_64", "arm64": "aarch64"}.get(
    platform.machine().lower(), platform.machine().lower()
)
ARM_CAPABILITIES, ARM_DOT_PRODUCT = 16, 1 << 20  # Linux's AT_HWCAP and HWCAP_ASIMDDP.


@dataclass(frozen=True)
class Dot:
    """An instruction that multiplies the integers within each 32-bit lane, and sums them."""

    intrinsic: str
    # "accumulate" takes the total and both factors; "multiply" takes the factors alone; "widen"
    # only adds neighbouring 16-bit products, which plain arithmetic must supply.
    # "halves" multiplies small unsigned bytes by signed ones, and keeps two 16-bit sums in a lane.
    does: Literal["accumulate", "multiply", "widen", "halves"] = "accumulate"


@dataclass(frozen=True)
class Target:
    name: str
    arch: str
    cpu: str
    features: tuple[str, ...]
    lanes: int  # Of 32 bits each.
    tile_vectors: int
    tile_rows: int = 6
    dots: Mapping[str, Dot] = field(default_factory=dict, hash=False)  # By the rows' type.
    # Whether it has vector adders to spare beside its multipliers; see ops.packed.PairedMulMat.
    pairs: bool = False
    marks: tuple[str, ...] = ()  # Features that only tell which CPU this is.
    lookup: str = ""  # The intrinsic that looks bytes up in a table of sixteen.

    @property
    def widens_halves(self) -> bool:
        return "f16c" in self.features or self.arch == "aarch64"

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
    lookup = "llvm.x86.avx512.pshuf.b.512" if level == 4 else "llvm.x86.avx2.pshuf.b"
    cpu = f"x86-64-v{level}"
    return Target(name, "x86_64", cpu, features, lanes, vectors, dots=dots, lookup=lookup)


def baseline(arch: str = HOST_ARCH) -> Target:
    """What every CPU of an architecture can run."""
    if arch != "x86_64":
        return Target("baseline", arch, "", (), lanes=4, tile_vectors=2)
    sse2 = {"i16": Dot("llvm.x86.sse2.pmadd.wd", "multiply")}
    return Target("baseline", arch, "x86-64", (), lanes=4, tile_vectors=2, dots=sse2)


def _vnni(bits: int) -> dict[str, Dot]:
    names = {"i16": "vpdpwssd", "u8": "vpdpbusd"}
    return {dtype: Dot(f"llvm.x86.avx512.{name}.{bits}") for dtype, name in names.items()}


def _madd(words: str, nibbles: str) -> dict[str, Dot]:
    return {"i16": Dot(f"llvm.x86.{words}", "multiply"), "u4": Dot(f"llvm.x86.{nibbles}", "halves")}


def _neon(name: str, features: tuple[str, ...], bytes_dot: Dot) -> Target:
    # Five rows leave registers for the weights when they must be split into halves.
    dots, lookup = {"i8": bytes_dot}, "llvm.aarch64.neon.tbl1.v16i8"
    return Target(name, "aarch64", "", features, 4, 4, tile_rows=5, dots=dots, lookup=lookup)


# Fastest first.
TARGETS = (
    replace(
        _x86("avx512-zen5", 4, ("avx512vnni",), **_vnni(512)),
        pairs=True,
        marks=("sse4a", "avx512vp2intersect"),
    ),
    _x86("avx512-vnni", 4, ("avx512vnni",), **_vnni(512)),
    _x86("avx512", 4, (), **_madd("avx512.pmaddw.d.512", "avx512.pmaddubs.w.512")),
    _x86("avx2-vnni", 3, ("avxvnni",), **_vnni(256)),
    _x86("avx2", 3, (), **_madd("avx2.pmadd.wd", "avx2.pmadd.ub.sw")),
    _neon("neon-dot", ("dotprod",), Dot("llvm.aarch64.neon.sdot.v4i32.v16i8")),
    _neon("neon", (), Dot("llvm.aarch64.neon.saddlp.v4i32.v8i16", "widen")),
    baseline(),
)
WIDEST_PANEL = max(target.panel_width for target in TARGETS)


@functools.cache
def host_targets() -> tuple[Target, ...]:
    """The targets that this CPU can run, fastest first."""
    present = _host_features()
    return tuple(
        t for t in TARGETS if t.arch == HOST_ARCH and present.issuperset(t.features + t.marks)
    )


def _host_features() -> set[str]:
    # On Arm, LLVM knows few features, and on some systems none. The system itself knows.
    if HOST_ARCH == "aarch64" and sys.platform == "linux":
        capabilities = ctypes.CDLL(None).getauxval(ARM_CAPABILITIES)
        return {"dotprod"} if capabilities & ARM_DOT_PRODUCT else set()
    if HOST_ARCH != "x86_64":
        return {"dotprod"} if sys.platform == "darwin" else set()  # All Apple silicon has it.
    import llvmlite.binding as llvm

    return {name for name, present in llvm.get_host_cpu_features().items() if present}


def named_target(name: str) -> Target:
    """Any target, whether or not this CPU can run it."""
    for target in TARGETS:
        if target.name == name:
            return target
    choices = ", ".join(target.name for target in TARGETS)
    raise InputError(f"target {name!r} is unknown; choose one of {choices}")


def choose_target(name: str | None = None) -> Target:
    """The named target, else the one in GRAPHRT_TARGET, else the fastest."""
    name = name or os.environ.get("GRAPHRT_TARGET")
    for target in host_targets():
        if not name or target.name == name:
            return target
    problem = "cannot run on this CPU" if any(t.name == name for t in TARGETS) else "is unknown"
    choices = ", ".join(target.name for target in host_targets())
    raise InputError(f"target {name!r} {problem}; set GRAPHRT_TARGET to one of {choices}")
