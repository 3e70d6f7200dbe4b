"""A checkpoint's generation settings under a caller's. Each is honoured, or refused by its name."""

from __future__ import annotations

import json
import math
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, cast

from graphrt.errors import Error, InputError, ModelError, sketch
from graphrt.formats.generation import INERT, NEUTRAL, USUAL_TOP_K, GenerationSettings, is_neutral
from graphrt.tasks.generation.sampling import CUTS

Test = Callable[[Any], bool]
_DEFAULTS = {
    key: x
    for key, x in vars(GenerationSettings()).items()
    if key not in ("chat_template", "others")
}
_SAMPLING = ("temperature", "top_p", "top_k", *CUTS)


class Config:
    def __init__(self, model: str, usual: GenerationSettings, overrides: Any) -> None:
        self._model, self._usual = model, usual
        if not isinstance(overrides, Mapping | None):
            raise InputError(f"generation_config must be a dict, not {sketch(overrides)}")
        self._own: dict[str, Any] = {
            key: x.tolist() if hasattr(x, "tolist") else x for key, x in (overrides or {}).items()
        }
        for key in self._own:
            if not any(key in known for known in (_DEFAULTS, NEUTRAL, INERT, usual.others)):
                raise InputError(f"generation_config has no setting {key!r:.80}")
            asks_for_more = key.startswith(("output_", "return_dict")) and self._own[key]
            if asks_for_more or (key == "num_return_sequences" and self._own[key] not in (None, 1)):
                raise InputError(f"generation_config sets {key}, but a prompt gives just one text")
        self._values = {key: getattr(usual, key) for key in _DEFAULTS} | usual.others
        for key, value in self._own.items():
            if key not in INERT:
                self._values[key] = _DEFAULTS.get(key) if value is None else value
        self._values = {
            key: x for key, x in self._values.items() if key in _DEFAULTS or not is_neutral(key, x)
        }

    def checked(self, vocabulary: int) -> GenerationSettings:
        """The settings that are honoured, with a list wherever one value may stand for it."""
        values: dict[str, Any] = {}
        for key, (test, wanted) in _kinds(vocabulary).items():
            if (value := self._values.get(key)) is not None:
                if key in ("eos_token_id", "forced_eos_token_id", "stop_strings"):
                    value = value if isinstance(value, list | tuple) else [value]
                if not test(value):
                    raise self._refusal(key, f"which must be {wanted}")
                values[key] = value
        if self._own.get("do_sample") is None:  # Whoever tunes the sampling wants it.
            values["do_sample"] |= any(map(self._tunes_sampling, _SAMPLING))
        elif values["do_sample"] and not self._usual.do_sample and "top_k" not in self._own:
            values["top_k"] = values["top_k"] or USUAL_TOP_K
        fields = {key: values.pop(key, None) for key in _DEFAULTS}
        return replace(self._usual, **fields, others=values)

    def refuse_unsupported(self, is_greedy: bool) -> None:
        idle = "top_h" if is_greedy else "penalty_alpha"  # Each belongs to one way of choosing.
        for key in sorted(self._values.keys() - _kinds(0).keys() - {idle}):
            raise self._refusal(key, "which graphrt does not do")

    def limit(self, prompt_tokens: int, default: int | None) -> int | None:
        """The most new tokens, for a caller who gave no max_tokens."""
        own_length = self._own.get("max_length") and not self._own.get("max_new_tokens")
        if "max_new_tokens" in self._values and not own_length:
            return int(self._values["max_new_tokens"])
        if "max_length" not in self._values:
            return default
        if (room := int(self._values["max_length"]) - prompt_tokens) < 1:
            raise InputError(
                f"the prompt has {prompt_tokens:,} tokens, and max_length in the generation config "
                f"is {self._values['max_length']:,}; give max_tokens (-n)"
            )
        # A checkpoint's is mostly just the size of its context, and no wish for so long a text.
        return room if own_length or default is None else min(room, default)

    def _tunes_sampling(self, key: str) -> bool:
        if self._own.get(key) is None or key not in self._values:
            return False
        return bool(self._values[key] > 0 and (key, self._values[key]) != ("top_p", 1))

    def _refusal(self, key: str, why: str) -> Error:
        found = f"{key} to {reprlib.repr(self._values[key])}"
        if key in self._own:
            return InputError(f"generation_config sets {found}, {why}")
        off = json.dumps({key: NEUTRAL.get(key)})
        return ModelError(
            f"the generation config of {self._model} sets {found}, {why}; to do without it, "
            f"give {off} as generation_config (--generation-config)"
        )


def _kinds(vocabulary: int) -> dict[str, tuple[Test, str]]:
    """For each setting that is honoured, a test of its value and words for that."""

    def number(low: float, high: float = math.inf, kind: type = Real) -> Test:
        return lambda x: (
            isinstance(x, kind) and type(x) is not bool and low <= cast(float, x) <= high
        )

    def many(test: Test, least: int = 0) -> Test:
        return lambda x: isinstance(x, list | tuple) and len(x) >= least and all(map(test, x))

    def is_bias(x: Any) -> bool:
        return many(lambda _: True)(x) and len(x) == 2 and words(x[0]) and bias(x[1])

    whole, token = number(-(2**63), 2**63, Integral), number(0, vocabulary - 1, Integral)
    words, bias = many(token, 1), number(-math.inf, 1e30)
    ids = f"token ids below {vocabulary:,}"
    groups: list[tuple[str, Test, str]] = [
        ("do_sample", lambda x: isinstance(x, bool), "true or false"),
        ("temperature", number(0, 1e30), "a number of at least 0"),
        (" ".join(("top_p", *CUTS)), number(0, 1), "a number from 0 to 1"),
        ("repetition_penalty encoder_repetition_penalty", number(1e-6, 1e6), "a positive number"),
        ("top_k min_length min_new_tokens", whole, "a whole number"),
        ("no_repeat_ngram_size encoder_no_repeat_ngram_size", whole, "a whole number"),
        ("max_length max_new_tokens", number(1, 2**63, Integral), "a positive whole number"),
        ("eos_token_id suppress_tokens begin_suppress_tokens", many(whole), "a list of token ids"),
        ("decoder_start_token_id", whole, "a token id"),
        ("forced_bos_token_id", token, f"one of the {ids}"),
        ("forced_eos_token_id", words, f"one or more {ids}"),
        ("bad_words_ids", many(words), f"a list of lists of {ids}"),
        ("sequence_bias", many(is_bias), f"a list of pairs: a list of {ids}, and a number"),
        ("stop_strings", many(lambda x: isinstance(x, str) and x != ""), "texts, none empty"),
    ]
    return {key: (test, wanted) for keys, test, wanted in groups for key in keys.split()}
