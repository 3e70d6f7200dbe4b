"""Do one job with transformers or sentence-transformers.

    python benchmarks/twin.py TASK MODEL IN.jsonl OUT.json [BATCH]

Without BATCH, it tries several on some of the rows and keeps the fastest. Texts are sorted by
length, so that batches need little padding. Answering needs transformers 4.
"""

from __future__ import annotations

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

Run = Callable[[list[dict], int], list]


def embed(model: str) -> Run:
    from sentence_transformers import SentenceTransformer

    encode = SentenceTransformer(model, device="cpu").encode
    return lambda rows, batch: encode([row["text"] for row in rows], batch_size=batch).tolist()


def rerank(model: str) -> Run:
    from sentence_transformers import CrossEncoder

    predict = CrossEncoder(model, device="cpu").predict
    return lambda rows, batch: predict([[*r.values()] for r in rows], batch_size=batch).tolist()


def pipeline(task: str, model: str, **options: object) -> Run:
    import transformers

    run = transformers.pipeline(task, model, device="cpu", **options)

    def each(rows: list[dict], batch: int) -> list:
        results = run([row.get("text", row) for row in rows], batch_size=batch)
        unwraps = len(rows) == 1 and task in ("question-answering", "fill-mask")
        return [results] if unwraps else results

    return each


def generate(model: str) -> Run:
    import transformers

    run = transformers.pipeline("text-generation", model, device="cpu", dtype="float32")
    return lambda rows, _: [
        run(x["text"], max_new_tokens=x["tokens"], do_sample=False) for x in rows
    ]


TWINS: dict[str, Callable[[str], Run]] = {
    "embed": embed,
    "rerank": rerank,
    "generate": generate,
    "classify": lambda model: pipeline("text-classification", model),
    "tag": lambda model: pipeline("token-classification", model, aggregation_strategy="first"),
    "answer": lambda model: pipeline("question-answering", model),
    "fill-mask": lambda model: pipeline("fill-mask", model),
}


def timed(run: Run, rows: list[dict], batch: int) -> tuple[float, list]:
    began = time.perf_counter()
    results = run(rows, batch)
    return time.perf_counter() - began, results


def main(task: str, model: str, source: str, out: str, batch: str = "") -> None:
    rows = [json.loads(line) for line in Path(source).read_text("utf-8").splitlines()]
    order = sorted(range(len(rows)), key=lambda index: len(str(rows[index])))
    rows, run = [rows[index] for index in order], TWINS[task](model)
    some = rows[len(rows) // 2 :][: 32 if task in ("rerank", "answer") else 96]
    sizes = [size for size in (4, 1, 8, 32) if size == 1 or size < 2 * len(rows)]
    size = int(batch) if batch else min(sizes, key=lambda n: timed(run, some, n)[0])
    seconds, results = timed(run, rows, size)
    if not batch and seconds < 1:
        seconds = statistics.median(timed(run, rows, size)[0] for _ in range(5))
    results = [result for _, result in sorted(zip(order, results, strict=True))]
    facts = {"seconds": seconds, "batch": size, "results": results}
    Path(out).write_text(json.dumps(facts, default=float))


if __name__ == "__main__":
    main(*sys.argv[1:])
