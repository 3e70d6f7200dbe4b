"""Build the `tokenizers` pipeline that a model was trained with, from its folder."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers, processors

from graphrt.errors import InputError
from graphrt.formats.settings import Settings, reading
from graphrt.formats.tokenizer_classes import CLASSES, Family, choose_family
from graphrt.formats.tokenizer_faults import check_backend, check_source
from graphrt.formats.tokenizer_settings import ROLES, TokenizerFiles

_UNSET_LENGTH = 1e20  # transformers writes about 1e30 for "no limit".


@dataclass(frozen=True)
class Pipeline:
    backend: Tokenizer  # Neither pads nor truncates.
    kind: str  # "bert", "roberta", or "other" if nothing is known of how it splits words.
    has_segments: bool
    cuts_left: bool
    special_ids: frozenset[int]
    roles: dict[str, int]  # The ids of the tokens named "mask", "cls", "unk" and so on.
    named_tokens: dict[str, str]  # What a chat template is given: "eos_token" and the like.
    control_tokens: list[str]  # Those that the checkpoint forbids a chat's messages to spell.

    @property
    def lowers(self) -> bool:
        return bool(self.backend.normalizer and self.backend.normalizer.normalize_str("A") == "a")

    def check_message(self, text: str) -> None:
        for token in self.control_tokens:
            if token in text:
                raise InputError(
                    f"a message holds the control token {token}, and the model's tokenizer sets "
                    "sanitize_control_tokens; take the token out"
                )

    def record(self) -> dict[str, Any]:
        """As plain data, for a .grt file."""
        return vars(self) | {
            "backend": self.backend.to_str(),
            "answers_have_segments": self.has_segments,
            "splits_special_tokens": self.backend.encode_special_tokens,
            "special_ids": sorted(self.special_ids),
        }

    @staticmethod
    def of(record: Settings, answers: bool = False) -> Pipeline:
        """From a .grt file's record. `answers` is whether its model answers questions."""
        backend = Tokenizer.from_str(check_source(record.need("backend", str)))
        kind = record.choice("kind", ("bert", "roberta", "other"), "other")
        check_backend(backend, kind)
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = record.need("splits_special_tokens", bool)
        ids, names = record.section("roles"), record.section("named_tokens")
        roles = {role: ids.need(role, int) for role in ids.values}
        spelt = {f"{role}_token": backend.id_to_token(n) or "" for role, n in roles.items()}
        if not all(spelt.values()):
            raise record.refusal("roles", "ids of its tokens")
        return Pipeline(
            backend,
            kind,
            record.need("answers_have_segments" if answers else "has_segments", bool),
            record.need("cuts_left", bool),
            frozenset(record.series("special_ids", int)),
            roles,
            spelt | {name: names.need(name, str) for name in names.values},
            record.series("control_tokens", str),
        )


def declared_length(folder: Path) -> int | None:
    """The most tokens that the tokenizer's settings allow, if they say."""
    settings = Settings.read(folder / "tokenizer_config.json", optional=True)
    key = "model_max_length" if "model_max_length" in settings.values else "max_len"
    length = settings.values.get(key)
    if isinstance(length, int | float) and length >= _UNSET_LENGTH:
        return None
    return settings.count(key)


def read_pipeline(config: Settings, lower_case: bool = False) -> Pipeline:
    """From the files beside a model's config.json."""
    with reading(f"the tokenizer files in {config.path.parent}"):
        files = TokenizerFiles.read(config.path.parent)
        _refuse_unfollowed(files, config)
        return _assemble(files, choose_family(files, config), lower_case)


def make_pipeline(path: Path, settings: dict[str, Any], stored: dict[str, Any]) -> Pipeline:
    """From what a tokenizer_config.json and a tokenizer.json would hold."""
    with reading(f"the vocabulary in {path}"):
        files = TokenizerFiles(path, Settings(path, settings), Settings(path, stored))
        return _assemble(files, CLASSES[settings["tokenizer_class"]], lower_case=False)


def _refuse_unfollowed(files: TokenizerFiles, config: Settings) -> None:
    """The settings that would change transformers' ids, and that nothing here follows."""
    settings, code = files.settings, files.settings.values.get("auto_map")
    if code.get("AutoTokenizer") if isinstance(code, dict) else code:
        raise settings.refusal("auto_map", "a tokenizer that runs no code of its own")
    unfollowed = ["fast_tokenizer_files", "gguf_file"]
    if not files.stored.values:
        unfollowed += ["vocab", "merges", "tokenizer_truncation"]
    if config.get("model_type", str, "").startswith(("mistral", "ministral")):
        unfollowed.append("fix_mistral_regex")
    for key in unfollowed:
        if settings.values.get(key):
            raise settings.refusal(key, "it unset, with the whole tokenizer in tokenizer.json")


def _assemble(files: TokenizerFiles, family: Family, lower_case: bool) -> Pipeline:
    settings, named = files.settings, files.named_tokens(family.tokens)
    names = {name: token.content for name, token in named.items()}
    backend = family.build(files, names.get("unk_token"))
    backend.no_padding()
    backend.no_truncation()
    specials = [*named.values(), *files.extra_tokens(family.extra_tokens(settings))]
    _add_tokens(backend, files.added_tokens(named), specials)
    backend.encode_special_tokens = files.flag("split_special_tokens", False)
    roles = {role: _id(backend, named[key]) for role in ROLES if (key := f"{role}_token") in named}
    if family.templates:
        _add_templates(backend, family.templates, roles, settings)
    elif files.flag("add_bos_token", False) and "bos" in roles and not backend.encode("").ids:
        _add_templates(backend, ("bos $A", "bos $A bos $B"), roles, settings)
    if lower_case:
        later = [backend.normalizer] if backend.normalizer else []
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *later])
    inputs = settings.get("model_input_names", list, None)
    stored_side = files.stored.get("truncation", dict, {}).get("direction", "right").lower()
    return Pipeline(
        backend=backend,
        kind=family.kind,
        has_segments=family.has_segments if inputs is None else "token_type_ids" in inputs,
        cuts_left=settings.choice("truncation_side", ("left", "right"), stored_side) == "left",
        special_ids=frozenset(_id(backend, token) for token in specials),
        roles=roles,
        named_tokens=names,
        control_tokens=_control_tokens(backend, files),
    )


def _id(backend: Tokenizer, token: AddedToken) -> int:
    if (index := backend.token_to_id(token.content)) is None:
        raise ValueError(f"the special token {token.content!r} has no id")
    return index


def _add_tokens(backend: Tokenizer, added: list[AddedToken], specials: list[AddedToken]) -> None:
    backend.add_tokens(added)
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_tokens([token for token in specials if token.content not in known])


def _add_templates(
    backend: Tokenizer, templates: tuple[str, str], roles: dict[str, int], settings: Settings
) -> None:
    single, pair = templates
    for role in ROLES:
        if role in pair and role not in roles:
            raise settings.refusal(f"{role}_token", "a token")
    template = processors.TemplateProcessing(single, pair, list(roles.items()))
    first = [backend.post_processor] if backend.post_processor else []
    backend.post_processor = processors.Sequence([*first, template])


def _control_tokens(backend: Tokenizer, files: TokenizerFiles) -> list[str]:
    if not files.flag("sanitize_control_tokens", False):
        return []
    # Without the list, transformers guesses from the template which added tokens count.
    listed = files.settings.get("chat_control_tokens", list, None)
    added = backend.get_added_tokens_decoder().values()
    return sorted(x.content for x in added if x.special or listed is None or x.content in listed)
