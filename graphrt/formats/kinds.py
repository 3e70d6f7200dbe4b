"""Tell what a model's path holds. A file is known by its first bytes, whatever its name."""

from pathlib import Path

from graphrt.errors import ModelError
from graphrt.formats.settings import reading

MAGICS = {"grt": b"\x89GRT\r\n\x1a\n", "gguf": b"GGUF", "ggml": b"lmgg"}
_LOOKALIKES = {
    b"version https://git-lfs": "is a Git LFS pointer, not the model; fetch it with git lfs pull",
    b"<": "is a web page, not a model; download the file itself",
    b"\x89GRT": "has had its line endings changed; copy it again, as a binary file",
    b"\x1f\x8b": "is compressed; unpack it first",
    b"tjgg": "is one of llama.cpp's old decoder files; convert it to GGUF",
}


def kind_of(path: Path) -> str:
    """One of the MAGICS' names, or "folder"."""
    if path.is_dir():
        return "folder"
    if not path.is_file():
        raise ModelError(f"{path} is not a regular file, so it cannot be mapped; save it first")
    with reading(path), path.open("rb") as file:
        start = file.read(32)
    for kind, magic in MAGICS.items():
        if start.startswith(magic):
            return kind
    if any(magic.startswith(start) for magic in MAGICS.values()):
        raise ModelError(f"{path} is {'cut short' if start else 'empty'}; fetch it again")
    verdict = next(
        (verdict for first, verdict in _LOOKALIKES.items() if start.startswith(first)),
        "is not a .grt, GGUF or ggml model; give one of those, or the folder with config.json",
    )
    raise ModelError(f"{path} {verdict}")
