"""How a decoder's makers meant it to be run: its end tokens, sampling and chat template."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graphrt.formats.settings import Settings, reading

USUAL_TOP_K = 50  # As transformers has it, when sampling.

# The other settings that can change a text in transformers, and the value at which each does not.
NEUTRAL: dict[str, object] = {
    **dict.fromkeys(("num_beams", "typical_p", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("min_length", "min_p", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("token_healing", "is_assistant"), False),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids"), ()),
    **dict.fromkeys(("sequence_bias", "stop_strings"), ()),
    **dict.fromkeys(("max_length", "max_new_tokens", "min_new_tokens", "max_time", "top_h")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config")),
    **dict.fromkeys(("dola_layers", "constraints", "assistant_ensemble_weight")),
}
# These are about speed, memory, what else is returned, or beams, of which there is only one.
INERT = frozenset({
    "assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind",
    "bos_token_id", "cache_config", "cache_implementation", "compile_config",
    "continuous_batching_config", "disable_compile", "diversity_penalty", "early_stopping",
    "length_penalty", "low_memory", "max_cache_len", "max_matching_ngram_size",
    "num_assistant_tokens", "num_assistant_tokens_schedule", "num_beam_groups",
    "num_return_sequences", "output_attentions", "output_hidden_states", "output_logits",
    "output_scores", "pad_token_id", "prefill_chunk_size", "prompt_lookup_num_tokens",
    "remove_invalid_values", "renormalize_logits", "return_dict_in_generate", "speculation_type",
    "target_lookbehind", "transformers_version", "use_cache", "use_mtp", "_from_model_config",
})  # fmt: skip
_OLD_MAX_LENGTH = 20  # transformers once wrote its own defaults into every config.json.


@dataclass(frozen=True)
class GenerationSettings:
    """The names are those of generation_config.json."""

    eos_token_id: tuple[int, ...] = ()
    decoder_start_token_id: int | None = None
    do_sample: bool = False
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0
    chat_template: str | None = None
    # Those of NEUTRAL that are set. They are checked only if text is generated.
    others: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(settings: Settings) -> GenerationSettings:
        one, samples = settings.values.get("eos_token_id"), settings.get("do_sample", bool, False)
        return GenerationSettings(
            (one,) if isinstance(one, int) else tuple(settings.series("eos_token_id", int)),
            settings.get("decoder_start_token_id", int, None),
            samples,
            settings.real("temperature", 1.0),
            settings.real("top_p", 1.0),
            settings.get("top_k", int, USUAL_TOP_K * samples),
            settings.real("repetition_penalty", 1.0),
            settings.get("chat_template", str, None),
            {
                key: value
                for key, value in settings.get("others", dict, {}).items()
                if not is_neutral(key, value)
            },
        )

    @staticmethod
    def read(config: Settings, folders: Sequence[Path] = ()) -> GenerationSettings:
        """From the files beside a config.json, or from the first of `folders` that has each."""
        folders = folders or [config.path.parent]
        paths = (folder / "generation_config.json" for folder in folders)
        # Old checkpoints keep them in config.json.
        own = next((Settings.read(path) for path in paths if path.exists()), config)
        ids = {key: config.values.get(key) for key in ("eos_token_id", "decoder_start_token_id")}
        given = {key: value for key, value in own.values.items() if value is not None}
        others = {key: given[key] for key in NEUTRAL if key in given}
        if own is config and others.get("max_length") == _OLD_MAX_LENGTH:
            del others["max_length"]
        first = given.get("bos_token_id")
        if given.get("force_bos_token_to_be_generated") and (
            own is config or given.get("_from_model_config")
        ):
            others["forced_bos_token_id"] = first
        if ids["decoder_start_token_id"] is None and config.values.get("is_encoder_decoder"):
            ids["decoder_start_token_id"] = first
        templates = (x for x in map(_chat_template, folders) if x is not None)
        rest = {"chat_template": next(templates, None), "others": others}
        return GenerationSettings.of(Settings(own.path, ids | given | rest))


def is_neutral(key: str, value: object) -> bool:
    return value is None or (() if value == [] else value) == NEUTRAL.get(key)


def _chat_template(folder: Path) -> object:
    if (path := folder / "chat_template.jinja").exists():
        with reading(path):
            return path.read_text(encoding="utf-8-sig")
    settings = Settings.read(path.with_name("tokenizer_config.json"), optional=True)
    if not isinstance(found := settings.values.get("chat_template"), list):
        return found
    named = settings.series("chat_template", dict)
    return next((each.get("template") for each in named if each.get("name") == "default"), None)
