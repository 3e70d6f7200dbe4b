"""LLVM's view of a target, and loading object code into this process."""

from __future__ import annotations

from typing import Any

import llvmlite.binding as llvm

from graphrt.simd.targets import Target


def target_machine(target: Target) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=target.cpu,
        features=",".join(f"+{name}" for name in target.features),
        reloc="pic",
        codemodel="small",
    )


class Library:
    """Object code, mapped for execution for as long as this object lives."""

    def __init__(self, code: bytes, target: Target) -> None:
        empty = llvm.parse_assembly("", llvm.create_context())
        self._engine = llvm.create_mcjit_compiler(empty, target_machine(target))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, function: str) -> int:
        return int(self._engine.get_function_address(function))
