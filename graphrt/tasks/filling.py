"""The likeliest tokens for each mask, as transformers' fill-mask pipeline gives them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from graphrt.errors import InputError, ModelError
from graphrt.formats.tokenizer import Tokenizer
from graphrt.graph.op import Array
from graphrt.tasks.runner import Split, inputs_of
from graphrt.tasks.texts import Item


@dataclass(frozen=True)
class Filling:
    token: str
    score: float
    id: int


class Filler:
    def __init__(self, tokenizer: Tokenizer, top_k: int) -> None:
        if tokenizer.mask_token is None:
            raise ModelError("the model's tokenizer_config.json names no mask_token")
        self._tokenizer, self._top_k, self._spelt = tokenizer, top_k, tokenizer.mask_token

    def split(self, item: Item) -> Split:
        encoded = self._tokenizer.encode(item)
        places, spelt = self._tokenizer.mask_places(encoded), self._spelt
        texts = [item] if isinstance(item, str) else item
        if encoded.cut and len(places) < sum(text.count(spelt) for text in texts):
            raise InputError(
                f"a {spelt} lies beyond max_length, {len(encoded.ids)} tokens; shorten the text"
            )
        if not places:
            raise InputError(f"it has no mask; this model's is written {spelt}")
        return Split([{**inputs_of(encoded), "masks": places}], cut=encoded.cut)

    def join(self, _: None, outputs: list[Array]) -> list[list[Filling]]:
        (scores,) = outputs
        count, results = min(self._top_k, scores.shape[1]), []
        for row in scores:
            tokens = np.sort(np.argpartition(row, -count)[-count:])
            tokens = tokens[np.argsort(-row[tokens], kind="stable")].tolist()
            results.append([Filling(self._tokenizer.decode(n), float(row[n]), n) for n in tokens])
        return results
