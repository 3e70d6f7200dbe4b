"""Every command and snippet of the README and the manual runs.

Tiny models stand in for those of the hub, unless GRAPHRT_TEST_REAL_MODELS is set. Installing,
serving and Ray have tests of their own.
"""

import csv
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from fixtures import MODELS

from graphrt.tasks import blueprint

ROOT = Path(__file__).parent.parent
REAL_MODELS = bool(os.environ.get("GRAPHRT_TEST_REAL_MODELS"))
PAGES = ["README.md", *(f"docs/{name}.md" for name in (
    "command-line", "exporting", "files", "generating", "graphs", "inspecting", "models",
    "training", "variants",
))]  # fmt: skip
STAND_INS = {
    "all-MiniLM-L6-v2": "bert", "sst-2-english": "distilbert-classifier",
    "ms-marco-MiniLM-L6-v2": "cross-encoder", "bert-base-NER": "bert-tagger",
    "distilled-squad": "../families/bert.answer", "bert-base-uncased": "../families/bert.fill_mask",
    "135M-Instruct": "../decoders/llama", "flan-t5-small": "../decoders/t5",
}  # fmt: skip
LINES = ["The cat sat on the mat.", "A dog ran far. It was black.", "Bees eat nectar.", "We met."]


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """A folder with the files that the pages mention."""
    monkeypatch.chdir(tmp_path)
    for name in ("documents", "contract", "book", "texts"):
        Path(f"{name}.txt").write_text("\n".join(LINES))
    Path("corpus.txt").write_text("\n\n".join([" ".join(LINES * 9)] * 9))
    Path("articles.jsonl").write_text("".join(f'{{"text": "{line}"}}\n' for line in LINES))
    with Path("reviews.csv").open("w", newline="") as file:
        rows = [(line, line, n % 2) for n, line in enumerate(LINES)]
        csv.writer(file).writerows([("review", "text", "label"), *rows])
    if not REAL_MODELS:
        locate = blueprint.locate

        def stand_in(model, revision=None):
            tiny = (MODELS / x for end, x in STAND_INS.items() if str(model).endswith(end))
            return locate(next(tiny, model), revision)

        for module in ("tasks.blueprint", "train.finetuning"):
            monkeypatch.setattr(f"graphrt.{module}.locate", stand_in)


def commands(block):
    """Each line's words, with the block's variables filled in."""
    for name, value in re.findall(r"(?m)^(\w+)=(\S+)$", block):
        block = block.replace(f"{name}={value}", "").replace(f"${name}", value)
    lines = (
        shlex.split(line.split(".venv/bin/")[-1], comments=True) for line in block.splitlines()
    )
    return [words for words in lines if words and "graphrt" in words[0]]


def shortened(words):
    smaller = {"--steps": "2", "--layers": "1", "--width": "32"}
    smaller |= {} if REAL_MODELS else {"-c": "16", "--lines": "0"}
    return [smaller.get(before, word) for before, word in zip(["", *words], words, strict=False)]


@pytest.mark.filterwarnings("ignore::graphrt.ContextWarning")
@pytest.mark.parametrize(
    "page", [PAGES[0], *(pytest.param(x, marks=pytest.mark.slow) for x in PAGES[1:])]
)
def test_page(page, workplace, run):
    blocks = re.findall(r"(?s)```(\w+)\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"))
    scope = {}
    assert blocks
    for language, block in blocks:
        if name := re.match(r"# (\w+\.py)\n", block):
            Path(name[1]).write_text(block)
        elif language == "python" and page != "docs/variants.md":  # See test_the_tutorial.
            exec(block, scope)
        elif language == "c" and sys.platform == "linux":
            Path("main.c").write_text(block)
            subprocess.run(
                "cc main.c -Imodel model/*.a -pthread && ./a.out", shell=True, check=True
            )
        for program, *words in commands(block) if language == "sh" else ():
            if program == "graphrt":
                status, _, errors = run(*shortened(words), stdin=b"Hello.\n")
                assert status == 0, (words, errors)
            else:
                subprocess.run([program, *words], check=True)
