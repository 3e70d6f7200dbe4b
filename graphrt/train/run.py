"""The loop that both kinds of training share. A step's data depends only on its number."""

from __future__ import annotations

import functools
import hashlib
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from graphrt.errors import ModelError
from graphrt.progress import progress
from graphrt.tasks.texts import check_count
from graphrt.train import naming
from graphrt.train.folder import Folder, Log
from graphrt.train.network import Example, Network, Score
from graphrt.train.options import Options

_PREFIXES = {"fill_mask": "masked_", "classify": "next_"}  # Of the scores' names, if there are two.


@dataclass(frozen=True)
class Report:
    folder: Path
    steps: int
    parameters: int
    # Of the last steps, and with "held_out_" before them, of any such data.
    scores: dict[str, float]


@dataclass(frozen=True)
class Data:
    size: int
    example: Callable[[int, np.random.Generator], Example]
    held_out: Sequence[Example]

    def batches(self, options: Options) -> Callable[[int], tuple[list[Example], list[int]]]:
        """A step's examples, and a seed for each."""
        per_epoch = math.ceil(self.size / options.batch_size)

        @functools.lru_cache(maxsize=1)
        def order(epoch: int) -> Any:
            return np.random.default_rng([options.seed, 1, epoch]).permutation(self.size)

        def batch(step: int) -> tuple[list[Example], list[int]]:
            first = step % per_epoch * options.batch_size
            random = np.random.default_rng([options.seed, 2, step])
            chosen = order(step // per_epoch)[first : first + options.batch_size].tolist()
            examples = [self.example(n, random) for n in chosen]
            return examples, random.integers(2**31, size=len(chosen)).tolist()

        return batch


@dataclass(frozen=True)
class Job:
    network: Network
    data: Data
    options: Options
    model_type: str
    files: Mapping[str, bytes]  # The config and the tokenizer.
    content: str  # A digest of the data.
    choices: Mapping[str, Any]  # What else must be the same to resume, such as the builder.

    def run(self, output: Any, save_every: int, show: bool) -> Report:
        check_count(save_every, "save_every")
        network, steps = self.network, self.options.length(self.data.size)
        model = digest([*(x.data for x in network.weights.values()), *self.files.values()])
        identity = vars(self.options) | {"data": self.content, "model": model}
        folder = Folder(output, {**identity, **self.choices})
        if (results := folder.results) is None:
            network.compile()
            folder.begin(self.files)
            log = self._train(folder, folder.restore(network.optimiser), steps, save_every, show)
            last = log[-max(min(len(log) // 10, 50), 1) :]
            results = {key: float(np.mean([x[key] for x in last])) for key in self._named({})}
            results |= {key: x for key, x in log[-1].items() if key.startswith("held_out_")}
        folder.finish(results)
        return Report(folder.path, steps, sum(x.size for x in network.weights.values()), results)

    def _train(self, folder: Folder, log: Log, steps: int, save_every: int, show: bool) -> Log:
        network, batch, saved = self.network, self.data.batches(self.options), len(log)
        with progress("steps", shown=show) as report:
            for step in range(len(log), steps):
                began, rate = time.perf_counter(), self.options.rate(step, steps)
                scores, length = network.learn(*batch(step), rate)
                entry = {"step": step + 1, **self._named(scores), "lr": rate, "gradient": length}
                log.append(entry := entry | {"seconds": round(time.perf_counter() - began, 4)})
                saves, held_out = len(log) % save_every == 0 or len(log) == steps, {}
                if saves:
                    # With no other data, this batch shows whether the new weights are sound.
                    held_out = self._named(network.score(self.data.held_out or batch(step)[0]))
                if self.data.held_out:
                    entry |= {f"held_out_{key}": x for key, x in held_out.items()}
                if not np.isfinite([*entry.values(), *held_out.values()]).all():
                    kept = f"{folder.path} keeps step {saved:,}" if saved else "nothing was saved"
                    raise ModelError(
                        f"the loss is not finite at step {step + 1:,}, and {kept}; "
                        "try a lower lr" + " in a new folder" * bool(saved)
                    )
                if saves:
                    optimiser = network.optimiser if (saved := len(log)) < steps else None
                    folder.save(naming.tensors(network, self.model_type), log, optimiser)
                report(len(log), steps, f"loss {sum(x.loss for x in scores.values()):.3f}")
        return log

    def _named(self, scores: Mapping[str, Score]) -> dict[str, float]:
        tasks = self.network.tasks
        return {
            _PREFIXES[task] * (len(tasks) > 1) + name: value
            for task in tasks
            for name, value in scores.get(task, Score(0, 0))._asdict().items()
        }


def digest(parts: Iterable[Any]) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(part)
    return hashed.hexdigest()
