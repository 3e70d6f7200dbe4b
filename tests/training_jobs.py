"""Small made-up data that a tiny model can learn, and the runs that PyTorch has taken too."""

import itertools
from pathlib import Path

from graphrt.train import finetuning, pretraining

FIXTURES = Path(__file__).parent / "fixtures"
BERT, LOSSES = FIXTURES / "models/bert", ("loss", "masked_loss", "next_loss")
_WORDS = [
    ["the cat", "a dog", "my old friend", "she"],
    ["sat on", "ran to", "saw", "did not like"],
    ["the mat", "a very big house", "it"],
]
ROWS = [
    {"text": f"{who} {did} {what}.", "label": "still" if did[0] == "s" else "moving"}
    for who, did, what in itertools.product(*_WORDS)
]
CORPUS = [" ".join(row["text"] for row in ROWS[n : n + 5]) for n in range(len(ROWS))]
TINY = {"layers": 2, "width": 32, "heads": 2, "max_length": 32, "batch_size": 8}
_EXACT = {"steps": 50, "dropout": 0, "lr": 2e-3, "weight_decay": 0.1}
REFERENCE_JOBS = {
    "finetune": lambda: finetuning.job(BERT, ROWS, batch_size=8, **_EXACT),
    "pretrain": lambda: pretraining.job(CORPUS, **TINY, **_EXACT),
}
