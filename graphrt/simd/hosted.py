"""The kernel language, extended for code that lives among C: calls, results, strings and libc."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, ParamSpec

from llvmlite import ir

from graphrt.simd.kernel import Kernel
from graphrt.simd.module import Module
from graphrt.simd.records import Record
from graphrt.simd.values import BITS, POINTER, Pointer, Value, llvm_kind, llvm_type

P = ParamSpec("P")
_C_TYPES = {"void": "void", "char": "u8", "int": "i32", "int32_t": "i32", "float": "f32"}
_LIBC = """
void *aligned_alloc(size_t, size_t); void *calloc(size_t, size_t); void free(void *);
void *memcpy(void *, void *, size_t); void *memset(void *, int, size_t);
size_t strlen(char *); int strcmp(char *, char *); size_t strspn(char *, char *);
long strtol(char *, char **, int);
int snprintf(char *, size_t, char *, ...); int dprintf(int, char *, ...);
int printf(char *, ...); int fflush(void *);
int open(char *, int, ...); long lseek(int, long, int); int close(int);
void *mmap(void *, size_t, int, int, int, long); int munmap(void *, size_t);
int getpid(void); long getauxval(long);
int sched_yield(void); int sched_getaffinity(int, size_t, void *);
int sigfillset(void *); int pthread_sigmask(int, void *, void *);
int pthread_create(void *, void *, void *, void *); int pthread_join(long, void *);
int pthread_mutex_lock(void *); int pthread_mutex_unlock(void *);
int pthread_cond_wait(void *, void *); int pthread_cond_broadcast(void *);
"""


class Prototype(NamedTuple):
    result: str
    parameters: list[str]
    variadic: bool = False


def prototypes(source: str) -> dict[str, Prototype]:
    """The functions that plain C declarations name, on a 64-bit system."""

    def kind(declaration: str) -> str:
        stars, base = declaration.count("*"), re.findall(r"\w+", declaration)[0]
        held = _C_TYPES.get(base, "i64") if stars < 2 else "i64"
        return held.replace("void", "u8") + "*" if stars else held

    source = re.sub(r"(?s)/\*.*?\*/|#[^\n]*|\bconst\b", "", source)
    return {
        name: Prototype(
            kind(result),
            [kind(each) for each in listed.split(",") if each.strip() not in ("void", "...")],
            listed.endswith("..."),
        )
        for result, name, listed in re.findall(r"(\w+[\s*]+)(\w+)\(([^()]*)\);", source)
    }


class Code(Kernel):
    """Where C wants another type than it is given, it converts as a cast would."""

    module: HostedModule

    def finish(self, result: Any) -> None:
        wanted = self.ir.function.ftype.return_type
        if wanted == llvm_kind("void"):
            self.ir.ret_void()
        else:
            self.ir.ret(self._cast(0 if result is None else result, wanted))

    def leave(self, result: Any = None) -> None:
        """Return early."""
        self.finish(result)
        self.ir.position_at_end(self.ir.append_basic_block("unreached"))

    def invoke(self, function: Any, result: str, *arguments: Any) -> Any:
        fixed = function.ftype.args
        passed = [
            self._cast(x, fixed[n] if n < len(fixed) else None) for n, x in enumerate(arguments)
        ]
        return self.held(self.ir.call(function, passed), result)

    def imported(self, name: str) -> Any:
        """A function of libc, or of another object that the module was told of."""
        result, parameters, variadic = self.module.imports[name]
        return self.module.declare(name, llvm_kind(result), [*map(llvm_kind, parameters)], variadic)

    def c(self, name: str, *arguments: Any) -> Any:
        """Call an imported function."""
        return self.invoke(self.imported(name), self.module.imports[name].result, *arguments)

    def instruction(self, text: str, constraints: str, *arguments: int) -> list[Value]:
        """Inline assembly on 32-bit registers, with more than one result."""
        word, count = llvm_type("i32"), constraints.count("=")
        kind = ir.FunctionType(ir.LiteralStructType([word] * count), [word] * len(arguments))
        results = self.ir.asm(kind, text, constraints, [*map(word, arguments)], side_effect=True)
        return [self.held(self.ir.extract_value(results, n), "i32") for n in range(count)]

    def word(self, thing: Any) -> Value:
        """A number, an address, a text or a function as an i64."""
        return Value(self, self._cast(thing, llvm_type("i64")), "i64")

    def stack(self, count: int, dtype: str = "u8") -> Pointer:
        """Memory that lasts until the function returns."""
        with self.ir.goto_entry_block():
            slot = self.ir.alloca(ir.ArrayType(llvm_type(dtype), count))
        slot.type, slot.align = POINTER, 16
        return Pointer(self, slot, dtype)

    def data(self, content: bytes, dtype: str = "u8") -> Pointer:
        """Read-only memory inside the object code."""
        return Pointer(self, self.module.stored(content), dtype)

    def thread_local(self, name: str, count: int, dtype: str) -> Pointer:
        """Memory of which each thread has its own, zeros at first."""
        return Pointer(self, self.module.per_thread(name, count * BITS[dtype] // 8), dtype)

    def _cast(self, thing: Any, wanted: Any) -> Any:
        """With no type `wanted`, it is an argument such as printf's later ones: 64 bits wide."""
        if isinstance(thing, str):
            thing = self.data(thing.encode() + b"\0")
        elif isinstance(thing, Record):
            thing = thing.at
        elif isinstance(thing, ir.Function):
            thing = Pointer(self, thing, "u8")
        if isinstance(thing, Pointer) and wanted is POINTER:
            return thing.ir
        value = thing.address if isinstance(thing, Pointer) else self.alike(thing)[0]
        if wanted is None:
            return value.to("f64" if value.dtype == "f32" else "i64").ir
        if wanted is POINTER:
            return self.pointer(value, "u8").ir
        return value.to(f"i{wanted.width}").ir


class HostedModule(Module):
    writer = Code

    def __init__(self, target: Any, declarations: str = "") -> None:
        super().__init__(target)
        self.imports = prototypes(_LIBC + declarations)
        self._stored: dict[bytes, Any] = {}

    def stored(self, content: bytes) -> Any:
        if content not in self._stored:
            name = self._ir.get_unique_name("data")
            self._stored[content] = variable = self._variable(
                name, len(content), bytearray(content)
            )
            variable.global_constant = True
        return self._stored[content]

    def per_thread(self, name: str, size: int) -> Any:
        if name not in self._ir.globals:
            self._variable(name, size, None).storage_class = "thread_local"
        return self._ir.globals[name]

    def _variable(self, name: str, size: int, content: bytearray | None) -> Any:
        kind = ir.ArrayType(llvm_type("u8"), size)
        variable = ir.GlobalVariable(self._ir, kind, name)
        variable.linkage, variable.initializer = "private", ir.Constant(kind, content)
        variable.type, variable.align = POINTER, 8
        return variable


def function(write: Callable[P, Any]) -> Callable[P, Value]:
    """Makes a Python function a machine function, written at its first call. It gives an i64.

    Its first argument is the builder or a record. Numbers, pointers and records are passed when it
    runs; anything else is a fact for writing it, and must be the same at every call.
    """

    @functools.wraps(write)
    def call(*arguments: Any) -> Value:
        k = arguments[0].k if isinstance(arguments[0], Record) else arguments[0]
        passed = {n: x for n, x in enumerate(arguments) if _kind(x)}

        def body(inner: Code, *received: Any) -> Any:
            own = [inner if x is k else x for x in arguments]
            for (n, x), new in zip(passed.items(), received, strict=True):
                own[n] = replace(x, at=new) if isinstance(x, Record) else new
            return write(*own)  # type: ignore[call-arg, arg-type]

        kinds: Sequence[str] = [*map(_kind, passed.values())]
        defined = k.module.define(write.__qualname__, kinds, body, result="i64")
        return k.invoke(defined, "i64", *passed.values())  # type: ignore[no-any-return]

    return call  # type: ignore[return-value]


def _kind(argument: object) -> str:
    match argument:
        case Record():
            return "i64*"
        case Pointer(dtype=dtype):
            return f"{dtype}*"
        case Value(dtype=dtype):
            return dtype
    return "i64" if isinstance(argument, int) else ""
