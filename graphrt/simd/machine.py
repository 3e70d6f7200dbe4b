"""LLVM's view of a target, and loading object code into this process."""

from __future__ import annotations

from typing import Any

import llvmlite.binding as llvm

from graphrt.simd.targets import Target


def target_machine(target: Target) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # Or LLVM splits vpdpwssd in two, to shorten a chain that a tile's other sums already hide.
    tuning = ("fast-dpwssd",) if target.arch == "x86_64" else ()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=target.cpu,
        features=",".join(f"+{name}" for name in target.features + tuning),
        reloc="pic",
        codemodel="small",
    )


class Library:
    """Object code, mapped for execution for as long as this object lives."""

    def __init__(self, code: bytes, target: Target) -> None:
        # In LLVM's global context. The collector could free a private one before its engine.
        empty, self._code = llvm.parse_assembly(""), code
        self._engine = llvm.create_mcjit_compiler(empty, target_machine(target))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, function: str) -> int:
        return int(self._engine.get_function_address(function))
