"""What each of transformers' tokenizer classes builds, and which one a checkpoint gets.

Most classes take only the vocabulary and added tokens from tokenizer.json. The rest follows the
class and tokenizer_config.json, even where tokenizer.json says otherwise.
"""

from __future__ import annotations

import base64
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import orjson
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from graphrt.formats.settings import Settings
from graphrt.formats.tokenizer_faults import check_source
from graphrt.formats.tokenizer_settings import SavedToken, TokenizerFiles


def _word_piece(files: TokenizerFiles, unknown: str | None) -> Tokenizer:
    if files.stored.values:
        vocabulary = files.stored.values["model"]["vocab"]
    else:
        vocabulary = models.WordPiece.read_file(files.required("vocab.txt"))
    if unknown is None:
        raise files.settings.refusal("unk_token", "a token")
    if unknown not in vocabulary:
        raise ValueError(f"the vocabulary lacks {unknown}, its unk_token")
    backend = Tokenizer(models.WordPiece(vocabulary, unk_token=unknown))
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=files.settings.get("tokenize_chinese_chars", bool, True),
        strip_accents=files.settings.get("strip_accents", bool, None),
        lowercase=files.settings.get("do_lower_case", bool, True),
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def _merges(files: TokenizerFiles) -> tuple[dict[str, int], list[Any]]:
    """With the vocabulary."""
    if not files.stored.values:
        return models.BPE.read_file(files.required("vocab.json"), files.required("merges.txt"))
    model = files.stored.values["model"]
    merges = [tuple(m.split(" ") if isinstance(m, str) else m) for m in model["merges"]]
    return model["vocab"], merges


def _roberta(files: TokenizerFiles, unknown: str | None) -> Tokenizer:
    backend = Tokenizer(models.BPE(*_merges(files)))
    add_prefix_space = files.flag("add_prefix_space", False)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    trims = files.settings.get("trim_offsets", bool, True)
    backend.post_processor = processors.ByteLevel(add_prefix_space, trim_offsets=trims)
    backend.decoder = decoders.ByteLevel()
    return backend


def _unigram(
    files: TokenizerFiles, unknown: str | None, by_name: bool = False, spaced: bool = False
) -> Tokenizer:
    """Some classes look the unknown piece up `by_name`, and T5's words are always `spaced`."""
    model = files.whole()["model"]
    pieces = [tuple(piece) for piece in model["vocab"]]
    if by_name or (number := model.get("unk_id")) is None:
        number = next((n for n, (text, _) in enumerate(pieces) if text == unknown), None)
    if number is None:
        raise files.settings.refusal("unk_token", "a token of the vocabulary")
    backend = Tokenizer(models.Unigram(pieces, unk_id=number))
    backend.normalizer = normalizers.Sequence(_character_table(files))
    scheme = "always" if spaced or files.flag("add_prefix_space", True) else "never"
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    )
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return backend


def _character_table(files: TokenizerFiles) -> list[normalizers.Normalizer]:
    normalizer = files.stored.get("normalizer", dict, {})
    tables = (
        step.get("precompiled_charsmap") for step in normalizer.get("normalizers", [normalizer])
    )
    return [normalizers.Precompiled(base64.b64decode(table)) for table in tables if table]


def _albert(files: TokenizerFiles, unknown: str | None) -> Tokenizer:
    steps: list[normalizers.Normalizer] = [normalizers.Replace(x, '"') for x in ("``", "''")]
    if not files.flag("keep_accents", False):
        steps += [normalizers.NFKD(), normalizers.StripAccents()]
    if files.flag("do_lower_case", True):
        steps.append(normalizers.Lowercase())
    backend = _unigram(files, unknown)
    backend.normalizer = normalizers.Sequence(steps + _character_table(files))
    return backend


def _deberta(files: TokenizerFiles, unknown: str | None) -> Tokenizer:
    backend = _unigram(files, unknown, by_name=True)
    strip = normalizers.Strip(left=False, right=True)
    if steps := _character_table(files):
        steps += [strip, normalizers.Replace(Regex(" {2,}"), " ")]
    else:
        steps = [normalizers.Replace(Regex(r"\s{2,}|[\n\r\t]"), " "), normalizers.NFC(), strip]
    lowers = files.flag("do_lower_case", False)
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase()] * lowers + steps)
    splits = files.flag("split_by_punct", False)
    scheme = "always" if files.flag("add_prefix_space", True) else "first"
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [*[pre_tokenizers.Punctuation()] * splits, pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    )
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return backend


def _as_stored(files: TokenizerFiles, unknown: str | None, **changes: object) -> Tokenizer:
    return Tokenizer.from_str(check_source(orjson.dumps(files.whole() | changes).decode()))


def _gpt2(files: TokenizerFiles, unknown: str | None) -> Tokenizer:
    """Checkpoints name these classes for many ways of splitting words, so those stay as stored."""
    spaced = {"add_prefix_space": files.flag("add_prefix_space", False)}

    def changed(step: dict[str, Any]) -> dict[str, Any]:
        if step["type"] == "Sequence":
            return step | {"pretokenizers": list(map(changed, step["pretokenizers"]))}
        return step | spaced if step["type"] == "ByteLevel" else step

    stored = files.whole().get("pre_tokenizer")
    return _as_stored(files, unknown, pre_tokenizer=stored and changed(stored))


def _llama(files: TokenizerFiles, unknown: str | None) -> Tokenizer:
    """Llama 2's tokenizer.json puts a space after each special token, whatever the settings."""
    model = files.whole()["model"]
    if "merges" not in model:  # SentencePiece's other model, which the class cannot read.
        return _as_stored(files, unknown)
    fixed = {"type": "BPE", "fuse_unk": True, "byte_fallback": True}
    model = {key: model[key] for key in ("vocab", "merges")} | fixed
    backend = _as_stored(files, unknown, model=model, normalizer=None, added_tokens=[])
    spaced = files.settings.get("add_prefix_space", bool, True)
    scheme = "never" if not spaced else "always" if files.flag("legacy", False) else "first"
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * spaced)
    return backend


def _additional(settings: Settings, usual: Sequence[str] = ()) -> Sequence[SavedToken]:
    return settings.get("additional_special_tokens", list, usual)


def _sentinels(settings: Settings) -> Sequence[SavedToken]:
    if "<extra_id_" in str(given := _additional(settings)):
        return given
    if (count := settings.get("extra_ids", int, 100)) > _MOST_SENTINELS:
        raise settings.refusal("extra_ids", f"at most {_MOST_SENTINELS}")
    return [*given, *(f"<extra_id_{number}>" for number in range(count))]


class Family(NamedTuple):
    build: Callable[[TokenizerFiles, str | None], Tokenizer]  # Takes the unknown token.
    tokens: Mapping[str, SavedToken]  # The defaults, by role.
    templates: tuple[str, str] | None = None  # For one text and for a pair.
    kind: str = "other"
    has_segments: bool = False
    extra_tokens: Callable[[Settings], Sequence[SavedToken]] = _additional


_MOST_SENTINELS = 2**16
_BERT_TOKENS = {role: f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
_BERT_ENDS = {"bos": "[CLS]", "eos": "[SEP]"}
_LLAMA_TOKENS = {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}
_ROBERTA_TOKENS = _LLAMA_TOKENS | {"cls": "<s>", "sep": "</s>", "pad": "<pad>", "mask": "<mask>"}
_GREEDY_MASK = {"mask": {"content": "<mask>", "lstrip": True}}
_SEGMENTED = ("cls $A sep", "cls $A sep $B:1 sep:1")
_DOUBLED = ("cls $A sep", "cls $A sep sep $B sep")

_ALBERT = Family(
    _albert,
    _BERT_TOKENS | _BERT_ENDS | {"unk": "<unk>", "pad": "<pad>"},
    _SEGMENTED,
    has_segments=True,  # As it was trained, though transformers 5 gives it none.
)
_BERT = Family(_word_piece, _BERT_TOKENS, _SEGMENTED, "bert", has_segments=True)
_XLM = Family(_unigram, _ROBERTA_TOKENS, ("bos $A eos", "bos $A eos eos $B eos"))
_STORED = Family(_as_stored, {})
_FAMILIES = {
    "Albert FNet": _ALBERT,
    "Bert ConvBert DPRContextEncoder DPRQuestionEncoder Electra LayoutLM Lxmert": _BERT,
    "MobileBert Realm RetriBert SqueezeBert": _BERT,
    "Camembert": _XLM._replace(
        build=partial(_unigram, by_name=True),
        tokens=_ROBERTA_TOKENS | _GREEDY_MASK,
        extra_tokens=partial(_additional, usual=("<s>NOTUSED", "</s>NOTUSED", "<unk>NOTUSED")),
    ),
    "DebertaV2": Family(_deberta, _BERT_TOKENS | _BERT_ENDS, _SEGMENTED, has_segments=True),
    "DistilBert DPRReader": _BERT._replace(has_segments=False),
    "GPT2": Family(_gpt2, dict.fromkeys(("bos", "eos", "unk"), "<|endoftext|>") | {"pad": ""}),
    "Llama": Family(_llama, _LLAMA_TOKENS),
    "MPNet": Family(
        _word_piece, _ROBERTA_TOKENS | {"unk": "[UNK]"} | _GREEDY_MASK, _DOUBLED, "bert"
    ),
    "Qwen2": Family(_gpt2, dict.fromkeys(("eos", "unk", "pad"), "<|endoftext|>")),
    "Roberta Bart LED Longformer Mvp": Family(_roberta, _ROBERTA_TOKENS, _DOUBLED, "roberta"),
    "T5": Family(
        partial(_unigram, spaced=True),
        {"eos": "</s>", "unk": "<unk>", "pad": "<pad>"},
        ("$A eos", "$A eos $B eos"),
        extra_tokens=_sentinels,
    ),
    "XLMRoberta": _XLM,
    "Bloom MT5 PreTrained": _STORED,
}
CLASSES = {
    f"{name}Tokenizer": family for names, family in _FAMILIES.items() for name in names.split()
} | {"TokenizersBackend": _STORED, "PythonBackend": _STORED}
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
    "qwen2": "Qwen2Tokenizer",
    "roberta": "RobertaTokenizer",
    "t5": "T5Tokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}
# transformers overrules the class that these name, as so many of them name a wrong one.
_MISNAMED = ("modernbert", "qwen2")


def choose_family(files: TokenizerFiles, config: Settings) -> Family:
    """`config` is the model's config.json."""
    model_type = config.get("model_type", str, "")
    source = files.config if files.config.values.get("tokenizer_class") else config
    name = _CLASS_OF_MODEL.get(model_type)
    if model_type not in _MISNAMED or not files.stored.values:
        name = source.get("tokenizer_class", str, name)
    if name is None:  # A user's own architecture: tokenizer.json is all there is to go by.
        return _STORED._replace(has_segments=True)
    if (family := CLASSES.get(name.removesuffix("Fast"))) is None:
        wanted = "a class that it knows, or TokenizersBackend if tokenizer.json is the whole of it"
        raise source.refusal("tokenizer_class", wanted)
    if family.build is _llama and '"ByteLevel"' in _stages(files):
        return _STORED
    if family is _ALBERT and (files.folder / "training.json").exists():
        # Fine-tuning records ALBERT's segments in model_input_names. Release 0.1 used none.
        return family._replace(has_segments=False)
    return family._replace(has_segments=True) if model_type == "albert" else family


def _stages(files: TokenizerFiles) -> str:
    keys = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
    return orjson.dumps([files.stored.values.get(key) for key in keys]).decode()
