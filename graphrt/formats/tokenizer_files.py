"""Build the `tokenizers` pipeline that transformers 5 builds from a folder.

For a named class, only the vocabulary and added tokens come from tokenizer.json. The rest
follows the class and tokenizer_config.json, even where tokenizer.json says otherwise.
"""

from __future__ import annotations

import base64
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import orjson
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from graphrt.errors import ModelError
from graphrt.formats.settings import Settings, reading

_UNSET_LENGTH = 1e20  # transformers writes about 1e30 for "no limit".
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# In the order that transformers gives ids to those that the vocabulary lacks.
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_BERT_TOKENS = {role: f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
_ROBERTA_TOKENS = {"bos": "<s>", "eos": "</s>", "cls": "<s>", "sep": "</s>"} | {
    role: f"<{role}>" for role in ("unk", "pad", "mask")
}


@dataclass(frozen=True)
class Pipeline:
    backend: Tokenizer  # Neither pads nor truncates.
    kind: str  # "bert", "roberta", or "other" if nothing is known of how it splits words.
    has_segments: bool
    answers_have_segments: bool  # Answering follows transformers 4, which also gave ALBERT them.
    cuts_left: bool
    special_ids: frozenset[int]
    roles: dict[str, int]  # The ids of the tokens named "mask", "cls", "unk" and so on.

    @property
    def lowers(self) -> bool:
        return bool(self.backend.normalizer and self.backend.normalizer.normalize_str("A") == "a")

    def record(self) -> dict[str, Any]:
        """As plain data, for a .grt file."""
        return vars(self) | {
            "backend": self.backend.to_str(),
            "splits_special_tokens": self.backend.encode_special_tokens,
            "special_ids": sorted(self.special_ids),
        }

    @staticmethod
    def of(record: Settings) -> Pipeline:
        backend, roles = Tokenizer.from_str(record.need("backend", str)), record.section("roles")
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = record.need("splits_special_tokens", bool)
        return Pipeline(
            backend,
            record.choice("kind", ("bert", "roberta", "other"), "other"),
            record.need("has_segments", bool),
            record.need("answers_have_segments", bool),
            record.need("cuts_left", bool),
            frozenset(record.series("special_ids", int)),
            {role: roles.need(role, int) for role in roles.values},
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
        files = _Files.read(config.path.parent)
        return _assemble(files, _family(files.settings, config), lower_case)


def make_pipeline(path: Path, settings: dict[str, Any], stored: dict[str, Any]) -> Pipeline:
    """From what a tokenizer_config.json and a tokenizer.json would hold."""
    with reading(f"the vocabulary in {path}"):
        files = _Files(path, Settings(path, settings), Settings(path, stored))
        return _assemble(files, _CLASSES[settings["tokenizer_class"]], lower_case=False)


def _assemble(files: _Files, family: _Family, lower_case: bool) -> Pipeline:
    named = files.named_tokens(family.tokens)
    backend = family.build(files, named)
    backend.no_padding()
    backend.no_truncation()
    specials = [*named.values(), *files.extra_tokens()]
    _add_tokens(backend, files.added_tokens(specials), specials)
    backend.encode_special_tokens = files.settings.get("split_special_tokens", bool, False)
    if family.templates:
        backend.post_processor = _post_processor(backend, family.templates, named)
    elif files.settings.get("add_bos_token", bool, False) and not backend.encode("").ids:
        backend.post_processor = _post_processor(backend, ("bos $A", "bos $A bos $B"), named)
    if lower_case:
        later = [backend.normalizer] if backend.normalizer else []
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *later])
    inputs = files.settings.get("model_input_names", list, None)
    stored_side = files.stored.get("truncation", dict, {}).get("direction", "right").lower()
    side = files.settings.choice("truncation_side", ("left", "right"), stored_side)
    has_segments = family.has_segments if inputs is None else "token_type_ids" in inputs
    return Pipeline(
        backend=backend,
        kind=family.kind,
        has_segments=has_segments,
        answers_have_segments=has_segments or family is _CLASSES["AlbertTokenizer"],
        cuts_left=side == "left",
        special_ids=frozenset(_id(backend, token) for token in specials),
        roles={role: _id(backend, token) for role, token in named.items()},
    )


class _Files:
    """A folder's settings and added tokens, from whichever generation of files it has."""

    def __init__(self, folder: Path, settings: Settings, stored: Settings) -> None:
        self.folder, self.settings, self.stored = folder, settings, stored
        self._listed = self.settings.get("added_tokens_decoder", dict, None)
        self._specials = self.settings.values
        if self._listed is None:
            self._specials = self._specials | self._legacy("special_tokens_map.json")

    @staticmethod
    def read(folder: Path) -> _Files:
        names = ("tokenizer_config.json", "tokenizer.json")
        return _Files(folder, *(Settings.read(folder / name, optional=True) for name in names))

    def whole(self) -> dict[str, Any]:
        """All of tokenizer.json, where no other file would do."""
        if not self.stored.values:
            self.required("tokenizer.json")
        return self.stored.values

    def named_tokens(self, defaults: Mapping[str, str | dict[str, Any]]) -> dict[str, AddedToken]:
        tokens = {role: self._specials.get(f"{role}_token", defaults.get(role)) for role in _ROLES}
        return {role: _token(token, special=True) for role, token in tokens.items() if token}

    def extra_tokens(self) -> list[AddedToken]:
        specials = self._specials
        tokens = [
            token
            for key, token in specials.items()
            if key.endswith("_token") and key.removesuffix("_token") not in _ROLES
            if isinstance(token, str | dict)
        ]
        extra = specials.get("extra_special_tokens") or specials.get("additional_special_tokens")
        tokens += extra.values() if isinstance(extra, dict) else extra or ()
        return [_token(token, special=True) for token in tokens]

    def added_tokens(self, specials: list[AddedToken]) -> list[AddedToken]:
        if self._listed is not None:
            by_id = {int(index): _token(token) for index, token in self._listed.items()}
        else:
            special = {token.content for token in specials}
            by_id = {
                index: _token(text, special=text in special)
                for text, index in self._legacy("added_tokens.json").items()
            } | {token["id"]: _token(token) for token in self.stored.get("added_tokens", list, [])}
        return [by_id[index] for index in sorted(by_id)]

    def required(self, name: str) -> str:
        if not (self.folder / name).exists():
            wanted = " or ".join(dict.fromkeys(("tokenizer.json", name)))
            raise ModelError(f"{self.folder} has no {wanted}; save the model's tokenizer there")
        return str(self.folder / name)

    def _legacy(self, name: str) -> dict[str, Any]:
        return Settings.read(self.folder / name, optional=True).values


def _token(saved: str | dict[str, Any], **flags: bool) -> AddedToken:
    if isinstance(saved, str):
        return AddedToken(saved, **flags)
    saved_flags = {flag: saved[flag] for flag in _TOKEN_FLAGS if flag in saved}
    return AddedToken(saved["content"], **saved_flags | flags)


def _id(backend: Tokenizer, token: AddedToken) -> int:
    if (index := backend.token_to_id(token.content)) is None:
        raise ValueError(f"the special token {token.content!r} has no id")
    return index


def _add_tokens(backend: Tokenizer, added: list[AddedToken], specials: list[AddedToken]) -> None:
    backend.add_tokens(added)
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_tokens([token for token in specials if token.content not in known])


def _post_processor(
    backend: Tokenizer, templates: tuple[str, str], named: dict[str, AddedToken]
) -> processors.PostProcessor:
    single, pair = templates
    ids = [(role, _id(backend, token)) for role, token in named.items()]
    template = processors.TemplateProcessing(single=single, pair=pair, special_tokens=ids)
    first = [backend.post_processor] if backend.post_processor else []
    return processors.Sequence([*first, template])


def _word_piece(files: _Files, named: dict[str, AddedToken]) -> Tokenizer:
    if files.stored.values:
        vocabulary = files.stored.values["model"]["vocab"]
    else:
        vocabulary = models.WordPiece.read_file(files.required("vocab.txt"))
    if (unknown := named["unk"].content) not in vocabulary:
        raise ValueError(f"the vocabulary lacks {unknown}")
    backend = Tokenizer(models.WordPiece(vocabulary, unk_token=unknown))
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=files.settings.get("tokenize_chinese_chars", bool, True),
        strip_accents=files.settings.get("strip_accents", bool, None),
        lowercase=files.settings.get("do_lower_case", bool, True),
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def _byte_pairs(files: _Files, named: dict[str, AddedToken]) -> Tokenizer:
    merges: list[Any]
    if files.stored.values:
        model = files.stored.values["model"]
        vocabulary = model["vocab"]
        merges = [tuple(m.split(" ") if isinstance(m, str) else m) for m in model["merges"]]
    else:
        paths = files.required("vocab.json"), files.required("merges.txt")
        vocabulary, merges = models.BPE.read_file(*paths)
    backend = Tokenizer(models.BPE(vocabulary, merges))
    add_prefix_space = files.settings.get("add_prefix_space", bool, False)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    trims = files.settings.get("trim_offsets", bool, True)
    backend.post_processor = processors.ByteLevel(add_prefix_space, trim_offsets=trims)
    backend.decoder = decoders.ByteLevel()
    return backend


def _unigram(
    files: _Files, named: dict[str, AddedToken], before: Sequence[normalizers.Normalizer] = ()
) -> Tokenizer:
    """SentencePiece's model. `before` come before its own table of characters."""
    pieces = [tuple(piece) for piece in files.whole()["model"]["vocab"]]
    unknown = next(n for n, (text, _) in enumerate(pieces) if text == named["unk"].content)
    backend = Tokenizer(models.Unigram(pieces, unk_id=unknown))
    backend.normalizer = normalizers.Sequence([*before, *_character_table(files)])
    scheme = "always" if files.settings.get("add_prefix_space", bool, True) else "never"
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    )
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return backend


def _character_table(files: _Files) -> list[normalizers.Normalizer]:
    normalizer = files.stored.get("normalizer", dict, {})
    tables = (
        step.get("precompiled_charsmap") for step in normalizer.get("normalizers", [normalizer])
    )
    return [normalizers.Precompiled(base64.b64decode(table)) for table in tables if table]


def _albert(files: _Files, named: dict[str, AddedToken]) -> Tokenizer:
    steps: list[normalizers.Normalizer] = [normalizers.Replace(x, '"') for x in ("``", "''")]
    if not files.settings.get("keep_accents", bool, False):
        steps += [normalizers.NFKD(), normalizers.StripAccents()]
    if files.settings.get("do_lower_case", bool, True):
        steps.append(normalizers.Lowercase())
    return _unigram(files, named, steps)


def _deberta(files: _Files, named: dict[str, AddedToken]) -> Tokenizer:
    backend, strip = _unigram(files, named), normalizers.Strip(left=False, right=True)
    if steps := _character_table(files):
        steps += [strip, normalizers.Replace(Regex(" {2,}"), " ")]
    else:
        steps = [normalizers.Replace(Regex(r"\s{2,}|[\n\r\t]"), " "), normalizers.NFC(), strip]
    lowers = files.settings.get("do_lower_case", bool, False)
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase()] * lowers + steps)
    splits = files.settings.get("split_by_punct", bool, False)
    scheme = "always" if files.settings.get("add_prefix_space", bool, True) else "first"
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [*[pre_tokenizers.Punctuation()] * splits, pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    )
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return backend


def _as_stored(files: _Files, named: dict[str, AddedToken]) -> Tokenizer:
    return Tokenizer.from_buffer(orjson.dumps(files.whole()))


class _Family(NamedTuple):
    build: Callable[[_Files, dict[str, AddedToken]], Tokenizer]
    tokens: Mapping[str, str | dict[str, Any]]
    templates: tuple[str, str] | None = None  # For one text and for a pair.
    kind: str = "other"
    has_segments: bool = False


_SEGMENTED = ("cls $A sep", "cls $A sep $B:1 sep:1")
_DOUBLED = ("cls $A sep", "cls $A sep sep $B sep")
_GREEDY_MASK = {"mask": {"content": "<mask>", "lstrip": True}}
_BERT = _Family(_word_piece, _BERT_TOKENS, _SEGMENTED, "bert", has_segments=True)
_XLM = _Family(_unigram, _ROBERTA_TOKENS, ("bos $A eos", "bos $A eos eos $B eos"))
# Also for decoders' classes, which checkpoints name for tokenizers of every kind.
_STORED = _Family(_as_stored, {})
_CLASSES = {
    "AlbertTokenizer": _Family(
        _albert, _BERT_TOKENS | {"unk": "<unk>", "pad": "<pad>"}, _SEGMENTED
    ),
    "BertTokenizer": _BERT,
    "CamembertTokenizer": _XLM._replace(tokens=_ROBERTA_TOKENS | _GREEDY_MASK),
    "DebertaV2Tokenizer": _Family(_deberta, _BERT_TOKENS, _SEGMENTED, has_segments=True),
    "DistilBertTokenizer": _BERT._replace(has_segments=False),
    "ElectraTokenizer": _BERT,
    "GPT2Tokenizer": _STORED,
    "LlamaTokenizer": _STORED,
    "Qwen2Tokenizer": _STORED,
    "T5Tokenizer": _Family(
        _unigram, {"eos": "</s>", "unk": "<unk>", "pad": "<pad>"}, ("$A eos", "$A eos $B eos")
    ),
    "MPNetTokenizer": _Family(
        _word_piece, _ROBERTA_TOKENS | {"unk": "[UNK]"} | _GREEDY_MASK, _DOUBLED, "bert"
    ),
    "RobertaTokenizer": _Family(_byte_pairs, _ROBERTA_TOKENS, _DOUBLED, "roberta"),
    "XLMRobertaTokenizer": _XLM,
    "PreTrainedTokenizer": _STORED,
    "TokenizersBackend": _STORED,
}
_CLASS_OF_MODEL = {
    "albert": "AlbertTokenizer",
    "bert": "BertTokenizer",
    "camembert": "CamembertTokenizer",
    "deberta-v2": "DebertaV2Tokenizer",
    "distilbert": "DistilBertTokenizer",
    "electra": "ElectraTokenizer",
    "modernbert": "TokenizersBackend",
    "mpnet": "MPNetTokenizer",
    "nomic_bert": "BertTokenizer",
    "roberta": "RobertaTokenizer",
    "t5": "T5Tokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}


def _family(settings: Settings, config: Settings) -> _Family:
    if settings.values.get("auto_map"):
        raise settings.refusal("auto_map", "a tokenizer that runs no code of its own")
    settings = settings if settings.values.get("tokenizer_class") else config
    usual = _CLASS_OF_MODEL.get(config.get("model_type", str, ""))
    name = settings.get("tokenizer_class", str, usual)
    if name is None:  # A user's own architecture: tokenizer.json is all there is to go by.
        return _Family(_as_stored, {}, has_segments=True)
    if (family := _CLASSES.get(name.removesuffix("Fast"))) is None:
        raise settings.refusal("tokenizer_class", " or ".join(_CLASSES))
    return family
