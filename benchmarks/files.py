"""Run llama.cpp and graphrt on the same GGUF files, and set graphrt's own files beside them.

    python benchmarks/files.py google-bert/bert-base-uncased --data FOLDER --llama CHECKOUT

llama.cpp's own converter and quantiser make the files. Errors are 1 - cosine: against the source
in f32, and against transformers in f32 on the file's dequantised weights.
"""

from __future__ import annotations

from pathlib import Path

import common as c
import numpy as np
from engines import ENGINES, Setup, layouts
from llama_files import gguf_file

TYPES = ["f16", "q8_0", "q4_0"]


def timed(entrant: str, path: Path, work: c.Work) -> dict:
    """Engines take the path as their model, or as their folder of converted models."""
    result = {"sentences": 0.0, "passages": 0.0, "query": np.inf}
    for embed in layouts(entrant, path, path.parent):
        result["vectors"] = np.concatenate([embed(work["sentences"]), embed(work["passages"])])
        for name in ("sentences", "passages"):
            result[name] = max(result[name], c.rate(embed, work[name]))
        result["query"] = min(result["query"], c.latency(embed, work["queries"]))
    return result


def dequantised(folder: Path, converted: Path, path: Path | None, texts: list[str]) -> np.ndarray:
    """transformers' vectors, with the weights of a GGUF file if one is given."""
    import tempfile

    import gguf
    import torch
    from convert import GGUF_NAMES, renamed
    from transformers import AutoModel

    model = AutoModel.from_pretrained(folder, dtype=torch.float32)
    stored = {each.name: each for each in gguf.GGUFReader(path).tensors} if path else {}
    for name, tensor in model.state_dict().items():
        if (found := stored.pop(renamed(name, GGUF_NAMES), None)) is not None:
            tensor.copy_(torch.tensor(gguf.dequantize(found.data, found.tensor_type)))
    assert not stored, f"no place for {list(stored)}"
    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(scratch)
        return ENGINES["torch"](Setup(Path(scratch), converted, "f32"))(texts)


def ours(folder: Path, path: Path, kind: str, texts: list[str]) -> np.ndarray:
    import graphrt as rt

    rt.convert(folder, path, kind)
    return ENGINES["graphrt"](Setup(path, None, "default"))(texts)


def main() -> None:
    parser = c.options(__doc__)
    parser.add_argument("model", help="a hub name, of a BERT")
    parser.add_argument("--llama", type=Path, required=True, help="llama.cpp's source")
    parser.add_argument("--types", type=c.names, default=TYPES)
    parser.add_argument("--sentences", type=int, default=120)
    parser.add_argument("--passages", type=int, default=12)
    args = c.begin(parser)
    folder, work = c.checkpoint(args.model), c.workload(args.data, args.sentences, args.passages)
    texts = work["sentences"] + work["passages"]
    work["queries"] = c.column(args.data / "squad.jsonl", "question")[::9][:30]
    paths = {kind: gguf_file(folder, kind, args.llama) for kind in args.types}
    truth = c.isolated(dequantised, folder, paths[args.types[0]].parent, None, texts)

    speeds = ["Sentences/s", "Passages/s", "Query, ms", "Times llama.cpp"]
    c.table(args.model, ["File", "Run by", *speeds, "Against its weights"])
    errors = {}
    for kind, path in paths.items():
        exact, peer = c.isolated(dequantised, folder, path.parent, path, texts), {}
        errors[kind] = c.stray(exact, truth)
        for entrant in (f"llamacpp-{kind}", "graphrt-default", "graphrt-int8"):
            r = c.isolated(timed, entrant, path, work)
            peer = peer or r
            ratios = [r[name] / peer[name] for name in ("sentences", "passages")]
            c.row(
                kind, "llama.cpp" if r is peer else entrant.replace("-", " "),
                f"{r['sentences']:,.0f}", f"{r['passages']:.1f}", f"{r['query']:.2f}",
                " / ".join(f"{x:.2f}" for x in (*ratios, peer["query"] / r["query"])),
                f"{c.stray(r['vectors'], exact)['mean']:.1e}",
            )  # fmt: skip

    c.table(
        "Size, and mean error against the source", ["", "GGUF, MiB", "Error", ".grt, MiB", "Error"]
    )
    for kind, path in paths.items():
        own = c.stray(c.isolated(ours, folder, path.with_suffix(".grt"), kind, texts), truth)
        sizes = [f"{x.stat().st_size / 2**20:.1f}" for x in (path, path.with_suffix(".grt"))]
        c.row(kind, sizes[0], f"{errors[kind]['mean']:.1e}", sizes[1], f"{own['mean']:.1e}")


if __name__ == "__main__":
    main()
