"""Each task on real models beside its twin: their agreement, and the task's score.

python benchmarks/jobs.py --data FOLDER --transformers4 PYTHON
"""

from __future__ import annotations

import json
import re
import string
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import common as c
import numpy as np

import graphrt as rt

# A result is a list of (what was found, its score), in order.
Result = list[tuple[object, float]]


class Work(NamedTuple):
    rows: list[dict]
    metric: str
    score: Callable[[list[Result]], float]


def records(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def similarity(path: Path, prefix: str = "") -> Work:
    from scipy.stats import spearmanr

    pairs = records(path)

    def score(results: list[Result]) -> float:
        a, b = np.split(np.array([[x for _, x in result] for result in results]), 2)
        cosines = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
        return spearmanr(cosines, [pair["score"] for pair in pairs]).statistic

    return Work([{"text": prefix + p[side]} for side in "ab" for p in pairs], "Spearman", score)


def accuracy(rows: list[dict], wanted: list) -> Work:
    def score(results: list[Result]) -> float:
        return np.mean(
            [str(r[0][0]).strip().lower() == w for r, w in zip(results, wanted, strict=True)]
        )

    return Work(rows, "Accuracy", score)


def sentiment(data: Path) -> Work:
    rows = records(data / "sst2.jsonl")
    return accuracy(
        [{"text": r["text"]} for r in rows], [("negative", "positive")[r["label"]] for r in rows]
    )


def cloze(texts: list[str], mask: str, word: str = "[A-Za-z]+") -> Work:
    """The middle word of each text is masked."""
    found = [(text, list(re.finditer(word, text))) for text in texts]
    spots = [(text, words[len(words) // 2]) for text, words in found if words]
    rows = [{"text": text[: spot.start()] + mask + text[spot.end() :]} for text, spot in spots]
    return accuracy(rows, [spot[0].lower() for _, spot in spots])


def ranking(data: Path) -> Work:
    queries = records(data / "rerank.jsonl")

    def score(results: list[Result]) -> float:
        scores = np.reshape([result[0][1] for result in results], (len(queries), -1))
        return np.mean(scores.argmax(1) == np.ravel([query["relevant"] for query in queries]))

    rows = [{"query": each["query"], "text": doc} for each in queries for doc in each["docs"]]
    return Work(rows, "Best is first", score)


def entities(data: Path) -> Work:
    sentences, wanted = records(data / "ner.jsonl"), []
    for number, sentence in enumerate(sentences):
        start = 0
        for token, tag in zip(sentence["tokens"], sentence["tags"], strict=True):
            if tag != "O":
                first = wanted.pop()[2] if tag.startswith("I-") else start
                wanted.append((number, tag[2:], first, start + len(token)))
            start += len(token) + 1

    def score(results: list[Result]) -> float:
        found = {(number, *span) for number, result in enumerate(results) for span, _ in result}
        return 2 * len(found & set(wanted)) / (len(found) + len(wanted))

    return Work([{"text": " ".join(each["tokens"])} for each in sentences], "F1", score)


def questions(data: Path) -> Work:
    asked = records(data / "squad.jsonl")

    def words(text: str) -> Counter:
        plain = text.lower().translate(str.maketrans("", "", string.punctuation))
        return Counter(word for word in plain.split() if word not in ("a", "an", "the"))

    def overlap(row: dict, result: Result) -> float:
        found, wanted = (
            words(row["context"][slice(*result[0][0])]),
            words(row["answers"][0]["text"]),
        )
        return 2 * (found & wanted).total() / max(found.total() + wanted.total(), 1)

    rows = [{key: row[key] for key in ("question", "context")} for row in asked]
    return Work(rows, "F1", lambda results: np.mean(list(map(overlap, asked, results))))


def jobs(data: Path) -> dict[str, tuple[str, Work]]:
    english = c.column(data / "stsb.jsonl", "a")[::3]
    chinese = [row["a"] for row in records(data / "stsb-multi.jsonl") if row["lang"] == "zh"]
    return {
        "sentence-transformers/all-mpnet-base-v2": ("embed", similarity(data / "stsb.jsonl")),
        "intfloat/e5-small-v2": ("embed", similarity(data / "stsb.jsonl", "query: ")),
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": (
            "embed",
            similarity(data / "stsb-multi.jsonl"),
        ),
        c.SST2: ("classify", sentiment(data)),
        "cross-encoder/ms-marco-MiniLM-L6-v2": ("rerank", ranking(data)),
        "dslim/bert-base-NER": ("tag", entities(data)),
        "distilbert/distilbert-base-cased-distilled-squad": ("answer", questions(data)),
        "FacebookAI/xlm-roberta-base": ("fill-mask", cloze(english, "<mask>")),
        "google-bert/bert-base-chinese": ("fill-mask", cloze(chinese, "[MASK]", "[\u4e00-\u9fff]")),
        "albert/albert-base-v2": ("fill-mask", cloze(english, "[MASK]")),
        "answerdotai/ModernBERT-base": ("fill-mask", cloze(english, "[MASK]")),
    }


# For each task: graphrt's call, then its result and its twin's in one form.
TASKS = {
    "embed": (
        lambda model, texts: model.embed(texts),
        lambda ours: [(None, x) for x in ours.tolist()],
        lambda twin: [(None, x) for x in twin],
    ),
    "classify": (
        lambda model, texts: model.classify(texts),
        lambda ours: [(ours.label, ours.score)],
        lambda twin: [(twin["label"], twin["score"])],
    ),
    "rerank": (
        lambda model, *sides: model.score(list(zip(*sides, strict=True))),
        lambda ours: [(None, float(ours))],
        lambda twin: [(None, twin)],
    ),
    "tag": (
        lambda model, texts: model.tag(texts),
        lambda ours: [((x.label, x.start, x.end), x.score) for x in ours],
        lambda twin: [((x["entity_group"], x["start"], x["end"]), x["score"]) for x in twin],
    ),
    "answer": (
        lambda model, *sides: model.answer(*sides),
        lambda ours: [((ours.start, ours.end), ours.score)],
        lambda twin: [((twin["start"], twin["end"]), twin["score"])],
    ),
    "fill-mask": (
        lambda model, texts: model.fill_mask(texts),
        lambda ours: [(x.token, x.score) for x in ours[0]],
        lambda twin: [(x["token_str"], x["score"]) for x in twin],
    ),
}


def ours(model: str, task: str, precision: str, rows: list[dict]) -> list[Result]:
    loaded, (call, unify, _) = rt.load(model, precision=precision), TASKS[task]
    return list(map(unify, call(loaded, *([row[key] for row in rows] for key in rows[0]))))


def agreement(found: list[Result], wanted: list[Result]) -> str:
    """Rows in which other things were found, or in another order; and the worst gap in a score."""
    differing, gap = 0, 0.0
    for a, b in zip(found, wanted, strict=True):
        differing += [what for what, _ in a] != [what for what, _ in b]
        if len(a) == len(b):
            gaps = (abs(x - y) / max(abs(y), 1) for (_, x), (_, y) in zip(a, b, strict=True))
            gap = max([gap, *gaps])
    return f"{differing}, {gap:.0e}"


def measure(model: str, task: str, work: Work, python: str, scratch: Path) -> list[str]:
    source, out = scratch / "in.jsonl", scratch / "out.json"
    source.write_text("".join(f"{json.dumps(row)}\n" for row in work.rows))
    twin = (python, Path(__file__).with_name("twin.py"), task, model, source, out, "8")
    subprocess.run(twin, check=True, stderr=subprocess.DEVNULL)
    wanted = list(map(TASKS[task][2], json.loads(out.read_text())["results"]))
    runs = [c.isolated(ours, model, task, p, work.rows) for p in ("f32", "auto", "int8")]
    scores = [f"{100 * work.score(each):.2f}" for each in (wanted, *runs)]
    return [work.metric, *scores, *(agreement(results, wanted) for results in runs[:2])]


def main() -> None:
    parser = c.options(__doc__)
    parser.add_argument("--transformers4", default=sys.executable, help="a Python that has it")
    parser.add_argument("--only", type=c.names, default=[""], help="parts of models' names")
    args = c.begin(parser)
    gaps = [f"{name}: rows that differ, worst gap" for name in ("f32", "Default")]
    c.table("Scores", ["Model", "Task", "Measure", "Twin", "f32", "Default", "int8", *gaps])
    for model, (task, work) in jobs(args.data).items():
        if any(part in model for part in args.only):
            python = args.transformers4 if task == "answer" else sys.executable
            with tempfile.TemporaryDirectory() as scratch:
                scores = measure(model, task, work, python, Path(scratch))
            c.row(model.split("/")[1], task, *scores)


if __name__ == "__main__":
    main()
