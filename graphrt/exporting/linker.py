"""Object code into a shared library, an archive and an executable, by the system's tools."""

from __future__ import annotations

import os
import shlex
import subprocess
from pathlib import Path

from graphrt.codegen.abi import ENTRY_POINTS
from graphrt.errors import InputError
from graphrt.simd.targets import Target


class Linker:
    def __init__(self, target: Target) -> None:
        self._compiler = shlex.split(os.environ.get("CC") or "cc")
        machine = _run(*self._compiler, "-dumpmachine")
        if not machine.startswith(target.arch) or "linux" not in machine:
            raise InputError(
                f"{self._compiler[0]} links for {machine}, but {target.name} needs {target.arch} "
                f"Linux; set CC to a compiler such as {target.arch}-linux-gnu-gcc"
            )

    def link(self, folder: Path, name: str, kernels: bytes, library: bytes, command: bytes) -> None:
        folder = folder.absolute()  # So that no tool takes a path for an option.
        objects = {"kernels": kernels, "library": library, "command": command}
        paths = [folder / f"{name}.{part}.o" for part in objects]
        for path, code in zip(paths, objects.values(), strict=True):
            path.write_bytes(code)
        whole, shared = folder / f"{name}.o", f"lib{name}.so"
        _run(*self._compiler, "-r", "-nostdlib", *paths[:2], "-o", whole)
        # The kernels' names are the same in every export, and could be the program's own too.
        _run(self._tool("objcopy"), *[f"--localize-symbol={x}" for x in ENTRY_POINTS], whole)
        _run(self._tool("ar"), "rcsD", folder / f"lib{name}.a", whole)
        # With nodelete, a dlclose cannot pull the code from under a handle's helpers.
        options = ("-shared", f"-Wl,-soname,{shared}", "-Wl,-z,defs", "-Wl,-z,nodelete")
        _run(*self._compiler, *options, whole, "-pthread", "-o", folder / shared)
        _run(*self._compiler, paths[2], whole, "-pthread", "-o", folder / name)
        for path in (*paths, whole):
            path.unlink()

    def _tool(self, name: str) -> str:
        """The one that goes with the compiler, which may be for another machine."""
        return _run(*self._compiler, f"-print-prog-name={name}")


def _run(*command: str | Path) -> str:
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", check=False
        )
    except OSError as error:
        raise InputError(
            f"cannot run {command[0]}: {error.strerror}; exporting needs a C compiler and "
            "binutils to link with, so install them or set CC"
        ) from None
    if done.returncode:
        raise InputError(f"{command[0]} failed: {done.stderr.strip()[-1000:]}")
    return done.stdout.strip()
