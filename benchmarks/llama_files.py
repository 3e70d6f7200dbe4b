"""GGUF files as llama.cpp's own converter and quantiser make them."""

from __future__ import annotations

import ctypes
import subprocess
import sys
from pathlib import Path

import common as c


def gguf_file(folder: Path, kind: str, source: Path) -> Path:
    """Of a hub model's snapshot, made on first use. Its tokenizer.json is put beside it."""
    path = Path.home() / ".cache/graphrt-race/gguf" / folder.parent.parent.name / f"{kind}.gguf"
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    if kind == "f16":
        command = [sys.executable, source / "convert_hf_to_gguf.py", folder, "--outfile", path]
        subprocess.run([*command, "--outtype", "f16"], check=True, capture_output=True)
        c.isolated(_copy_tokenizer, folder, path.parent)
    else:
        c.isolated(quantise, gguf_file(folder, "f16", source), path, kind)
    return path


def quantise(source: Path, path: Path, kind: str) -> None:
    import llama_cpp as lc

    options = lc.llama_model_quantize_default_params()
    options.ftype = getattr(lc, f"LLAMA_FTYPE_MOSTLY_{kind.upper()}")
    if lc.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not make {path}")


def _copy_tokenizer(folder: Path, out: Path) -> None:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.save(str(out / "tokenizer.json"))
