"""A set of functions, and their way through LLVM to position-independent object code."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from graphrt.simd.kernel import Kernel
from graphrt.simd.machine import target_machine
from graphrt.simd.targets import Target
from graphrt.simd.values import POINTER, Pointer, llvm_kind, llvm_type

_ATTRIBUTES = (
    "noinline",  # Layers share kernels; inlining would undo that.
    "nounwind",
    "align 64",  # So that loops lie alike in cache lines, wherever the code is linked.
    "alignstack(64)",  # Or vectors are spilled across cache lines.
    '"no-builtins"',  # Or a copying loop becomes a call to memcpy, which is an import.
    '"prefer-vector-width"="512"',
    '"min-legal-vector-width"="512"',
)


class Module:
    writer = Kernel

    def __init__(self, target: Target) -> None:
        self.target = target
        self._ir = ir.Module()

    def __str__(self) -> str:
        return str(self._ir)

    def declare(
        self, name: str, result: Any, arguments: Sequence[Any], variadic: bool = False
    ) -> Any:
        known = self._ir.globals.get(name)
        return known or ir.Function(self._ir, ir.FunctionType(result, arguments, variadic), name)

    def define(
        self,
        name: str,
        parameters: Sequence[str],
        body: Callable[..., Any],
        public: bool = False,
        result: str = "void",
    ) -> Any:
        """The function `name`, written by `body(k, *arguments)` on first use.

        A parameter or result is a number such as "i64", or a pointer such as "f32*".
        """
        if name in self._ir.globals:
            return self._ir.globals[name]
        function = self.declare(name, llvm_kind(result), list(map(llvm_kind, parameters)))
        function.linkage = "" if public else "internal"
        set.update(function.attributes, _ATTRIBUTES)  # Its own `add` knows no string attributes.
        k = self.writer(self, function)
        k.finish(body(k, *map(k.held, function.args, parameters)))
        return function

    def table(self, k: Kernel, numbers: Sequence[int]) -> Pointer:
        """Read-only i64s inside the object code."""
        kind = ir.ArrayType(llvm_type("i64"), len(numbers))
        table = ir.GlobalVariable(self._ir, kind, self._ir.get_unique_name("table"))
        table.linkage, table.global_constant = "private", True
        table.initializer = ir.Constant(kind, list(numbers))
        return Pointer(k, k.ir.bitcast(table, POINTER), "i64")

    @contextmanager
    def optimised(self) -> Iterator[tuple[Any, Any]]:
        """LLVM's machine and module. They are closed here: the collector knows no safe order."""
        with (
            target_machine(self.target) as machine,
            llvm.create_context() as context,
            llvm.parse_assembly(str(self), context) as module,
        ):
            module.triple, module.data_layout = machine.triple, str(machine.target_data)
            module.verify()
            # Kernels are vectorised and unrolled as written; LLVM only tidies them.
            options = llvm.create_pipeline_tuning_options(speed_level=1)
            options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
            with llvm.create_pass_builder(machine, options) as builder:
                passes = builder.getModulePassManager()
                passes.run(module, builder)
                llvm.NewPassManager._dispose(passes)  # Its own `close` frees nothing.
                passes.detach()
            yield machine, module

    def object_code(self) -> bytes:
        with self.optimised() as (machine, module):
            return bytes(machine.emit_object(module))

    def assembly(self) -> str:
        with self.optimised() as (machine, module):
            return str(machine.emit_assembly(module))
