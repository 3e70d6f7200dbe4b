"""LLVM's view of a target, and loading object code into this process."""

from __future__ import annotations

import ctypes
import functools
import itertools
import mmap
import sys
from collections.abc import Iterable
from typing import Any

import llvmlite.binding as llvm

from graphrt.errors import ModelError
from graphrt.simd.targets import HOST_ARCH, Target

_serials = itertools.count()


def target_machine(target: Target) -> Any:
    if target.arch == HOST_ARCH:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.initialize_native_asmparser()
        triple = llvm.get_process_triple()
    else:  # An export for another machine.
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        triple = f"{target.arch}-unknown-linux-gnu"
    # Or LLVM splits vpdpwssd in two, to shorten a chain that a tile's other sums already hide.
    tuning = ("fast-dpwssd",) if target.arch == "x86_64" else ()
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=target.cpu,
        features=",".join(f"+{name}" for name in target.features + tuning),
        reloc="pic",
        codemodel="small",
    )


@functools.cache
def _linker() -> Any:
    # JITLink puts code and its constants in one block. MCJIT can leave them too far apart to
    # reach each other, and then aborts the process.
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)


def _may_make_code() -> bool:
    """Try what LLVM is about to do with a page, as it aborts the process if that fails."""
    if sys.platform != "linux":
        return True
    with mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE) as page:
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(page)))
        size, rights = ctypes.c_size_t(len(page)), mmap.PROT_READ | mmap.PROT_EXEC
        return not ctypes.CDLL(None).mprotect(address, size, rights)


class Library:
    """Object code, mapped for execution for as long as this object lives."""

    def __init__(self, code: bytes, functions: Iterable[str]) -> None:
        if not _may_make_code():
            raise ModelError(
                "this process may not make memory executable, which compiled code needs; allow it "
                "(in systemd, MemoryDenyWriteExecute=no), or use a library from graphrt export"
            )
        builder = llvm.JITLibraryBuilder().add_object_img(code)
        for function in functions:
            builder.export_symbol(function)
        self._linked = builder.link(_linker(), f"graphrt{next(_serials)}")

    def address(self, function: str) -> int:
        return int(self._linked[function])
