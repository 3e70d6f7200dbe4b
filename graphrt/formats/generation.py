"""How a decoder's makers meant it to be run: its end tokens, sampling and chat template."""

from __future__ import annotations

from dataclasses import dataclass

from graphrt.formats.settings import Settings, reading

USUAL_TOP_K = 50  # As transformers has it, when sampling.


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
        )

    @staticmethod
    def read(config: Settings) -> GenerationSettings:
        """From the files beside a config.json."""
        path = config.path.with_name("generation_config.json")
        own = Settings.read(path) if path.exists() else config  # Where old checkpoints keep them.
        ids = {key: config.values.get(key) for key in ("eos_token_id", "decoder_start_token_id")}
        given = {key: value for key, value in own.values.items() if value is not None}
        template = {"chat_template": _chat_template(config)}
        return GenerationSettings.of(Settings(own.path, ids | given | template))


def _chat_template(config: Settings) -> object:
    if (path := config.path.with_name("chat_template.jinja")).exists():
        with reading(path):
            return path.read_text(encoding="utf-8-sig")
    settings = Settings.read(path.with_name("tokenizer_config.json"), optional=True)
    if not isinstance(found := settings.values.get("chat_template"), list):
        return found
    named = settings.series("chat_template", dict)
    return next((each.get("template") for each in named if each.get("name") == "default"), None)
