"""How to train, checked before anything starts."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from graphrt.errors import InputError
from graphrt.tasks.texts import check_count


@dataclass(frozen=True)
class Options:
    """All that the weights depend on, beside the model and the data."""

    lr: float
    epochs: float | None = None
    steps: int | None = None  # In place of epochs.
    batch_size: int = 32
    warmup: float = 0.1  # The share of the steps over which the rate rises. Then it falls to 0.
    weight_decay: float = 0.01
    clip: float = 1.0  # The longest that the gradient may be; 0 for any length.
    dropout: float | None = None  # In place of the config's.
    seed: int = 0
    precision: str = "auto"  # Of the large products.

    @staticmethod
    def of(given: dict[str, Any], **usual: Any) -> Options:
        if unknown := set(given) - {field.name for field in fields(Options)}:
            raise InputError(f"there is no option {min(unknown)!r}")
        given = {name: value for name, value in given.items() if value is not None}
        # They are recorded as JSON, which has no place for NumPy's numbers.
        given |= {name: x.item() for name, x in given.items() if isinstance(x, np.generic)}
        if {"epochs", "steps"} <= set(given):
            raise InputError("give epochs or steps, not both")
        if {"epochs", "steps"} & set(given):
            usual |= {"epochs": None, "steps": None}
        return Options(**usual | given)

    def __post_init__(self) -> None:
        check_count(self.batch_size, "batch_size")
        if self.steps is not None:
            check_count(self.steps, "steps")
        if self.precision not in ("auto", "f32", "int16"):
            raise InputError(f"precision must be auto, f32 or int16, not {self.precision!r}")
        if type(self.seed) is not int or self.seed < 0:
            raise InputError(f"seed must be a whole number of at least 0, not {self.seed!r}")
        for name in ("lr", "epochs", "warmup", "weight_decay", "clip", "dropout"):
            value, most = getattr(self, name), 1 if name in ("warmup", "dropout") else math.inf
            positive = name in ("lr", "epochs")
            is_number = isinstance(value, int | float) and not isinstance(value, bool)
            if value is not None and not (
                is_number and 0 <= value < most and (value or not positive)
            ):
                wanted = "above 0" if positive else "from 0" + " to under 1" * (most == 1)
                raise InputError(f"{name} must be a number {wanted}, not {value!r}")

    def length(self, examples: int) -> int:
        return self.steps or math.ceil((self.epochs or 1) * math.ceil(examples / self.batch_size))

    def rate(self, step: int, steps: int) -> float:
        """For a step counted from 0."""
        rising = math.ceil(self.warmup * steps)
        share = (step + 1) / rising if step < rising else (steps - step) / (steps - rising)
        return self.lr * share
