"""Entities and answers, from scores that are right by construction, on each kind of tokenizer."""

import json
import re
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers

import graphrt as rt
from graphrt.formats import spans
from graphrt.formats.hub import locate
from graphrt.formats.settings import Settings
from graphrt.formats.tokenizer import Tokenizer
from graphrt.formats.tokenizer_files import make_pipeline, read_pipeline
from graphrt.tasks.answering import Answerer
from graphrt.tasks.tagging import Tagger

FAMILIES = Path(__file__).parent / "fixtures/families"
# Each has its entities between bars.
TEXTS = [
    "We live in\n|Paris|",
    "a city (|Paris|) nearby",
    "in |Paris|.",
    "|London| is far",
    "  |London|,\t|New  York|\r\n\n'|Rome|'",
    "|Paris|-|London|/|Rome|'s",
    "\u00ab|Z\u00fcrich|\u00bb and \u201c|Bogota\u0301|\u201d",
    "|Jean-Paul O'Brien| left",
    "in\u00a0|Paris|\u3000now",
    "\ufeff|Paris|\u200e, |Lon\u00addon|",
    "我住在|北京|。",
    "私は|東京|に住んでいます。弟は学生です。",
    "彼は|パリ|で|NHK|に",
    "ฉันอยู่|กรุงเทพ|นะ",
    "나는 |서울|에 산다",
    "मैं |दिल्ली| में हूँ",
    "في |القاهرة|، الآن",
    "|Paris|😀 |R2D2|™",
    "the |👩\u200d💻| and |👍🏽|!",
]
BYTES = pre_tokenizers.ByteLevel
PRE_TOKENIZERS = {
    "bytes": BYTES(add_prefix_space=False),
    "bytes with a space": BYTES(add_prefix_space=True),
    "bytes of split words": pre_tokenizers.Sequence(
        [pre_tokenizers.Whitespace(), BYTES(add_prefix_space=True), pre_tokenizers.Punctuation()]
    ),
    "metaspace": pre_tokenizers.Metaspace(),
    "metaspace of split words": pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    ),
    "metaspace unsplit": pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
    "word pieces": pre_tokenizers.BertPreTokenizer(),
    "none": None,
}
REAL = ["FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base", "albert/albert-base-v2"]
KINDS = [
    *PRE_TOKENIZERS,
    *(pytest.param(name, marks=pytest.mark.hub) for name in REAL),
]


@cache
def pipeline(kind):
    """A real tokenizer, or a small one whose tokens are a few whole words and else characters."""
    if kind in REAL:
        return read_pipeline(Settings.read(locate(kind) / "config.json"))
    backend, alphabet = tokenizers.Tokenizer(models.BPE()), list({*"".join(TEXTS), "\u2581"})
    options = {"special_tokens": ["<s>", "</s>"], "show_progress": False}
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet + BYTES.alphabet(), **options)
    backend.post_processor = processors.RobertaProcessing(("</s>", 1), ("<s>", 0))
    backend.pre_tokenizer = PRE_TOKENIZERS[kind]
    if kind == "word pieces":
        letters = {*alphabet, *normalizers.NFD().normalize_str("".join(alphabet).lower())}
        pieces = ["<s>", "</s>", "[UNK]", "paris", *letters, *(f"##{x}" for x in letters)]
        backend.model = models.WordPiece({piece: n for n, piece in enumerate(pieces)})
        backend.normalizer = normalizers.BertNormalizer()
    else:
        backend.train_from_iterator(["Paris", " Paris", " in", "Lon", "北京"], trainer)
    settings = {"tokenizer_class": "TokenizersBackend"}
    return make_pipeline(Path(kind), settings, json.loads(backend.to_str()))


def unmarked(marked):
    """The text, and the start and end of each part that was between bars."""
    bars = [match.start() - n for n, match in enumerate(re.finditer(r"\|", marked))]
    return marked.replace("|", ""), list(zip(bars[::2], bars[1::2], strict=True))


def tokens_of(kind, text, start, end):
    """The tokens that spell a part of a text, as the library itself places them."""
    bare = bare_backend(kind)
    found = bare.encode(text)
    return [
        n
        for n, (token, (a, b)) in enumerate(zip(found.tokens, found.offsets, strict=True))
        if token not in "\u2581\u0120" and text[max(a, start) : min(b, end)].strip()
    ]


@cache
def bare_backend(kind):
    stored = json.loads(pipeline(kind).backend.to_str()) | {"post_processor": None}
    return tokenizers.Tokenizer.from_str(json.dumps(stored))


def run(task, item, rows):
    """Give each window its part of `rows`, which has one for each token of the text."""
    split, outputs = task.split(item), []
    for window, cut in zip(split.sequences, split.plan.windows, strict=True):
        lead = len(window["ids"]) - 1 - (cut.stop - cut.start)
        outputs.append(split.condense(np.pad(rows[cut], ((lead, 1), (0, 0))).astype(np.float32)))
    return task.join(split.plan, outputs)


def tag(kind, text, labels, given, max_length=512):
    """`given` has the labels of some tokens, by their places. The rest have the first label."""
    numbers = [
        labels.index(given.get(n, labels[0])) for n in range(len(bare_backend(kind).encode(text)))
    ]
    tagger = Tagger(Tokenizer(pipeline(kind), max_length), labels)
    found = run(tagger, text, np.eye(len(labels))[numbers])
    assert all(x.text == text[x.start : x.end] and x.score == 1 for x in found)
    return found


def answer(kind, text, logits, max_length=512):
    """`logits` has those of starting and of ending, for some tokens by their places."""
    rows = np.zeros((len(bare_backend(kind).encode(text)), 2))
    for place, row in logits:
        rows[place] += row
    found = run(Answerer(Tokenizer(pipeline(kind), max_length)), ("a", text), rows)
    assert found.text == text[found.start : found.end]
    return found


def cases(kind):
    for marked in TEXTS:
        text, places = unmarked(marked)
        tokens = [tokens_of(kind, text, *place) for place in places]
        # A real vocabulary may have one token, such as the unknown one, for both sides of an edge.
        rest = [tokens_of(kind, text, *x) for a, b in places for x in ((0, a), (b, len(text)))]
        inner = [{*own} & {*rest[2 * n], *rest[2 * n + 1]} for n, own in enumerate(tokens)]
        if kind not in REAL or (all(tokens) and not any(inner)):
            yield text, places, tokens


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("max_length", [512, 8])
def test_entities_have_the_edges_of_their_words(kind, max_length):
    checked = list(cases(kind))
    assert len(checked) >= 10
    for text, places, tokens in checked:
        given = {n: "I-X" if n != own[0] else "B-X" for own in tokens for n in own}
        found = tag(kind, text, ["O", "B-X", "I-X"], given, max_length)
        assert [(x.start, x.end) for x in found] == places, text


@pytest.mark.parametrize("kind", KINDS)
def test_answers_have_the_edges_of_their_words(kind):
    for text, places, tokens in cases(kind):
        for place, own in zip(places, tokens, strict=True):
            if own[-1] - own[0] < 15:
                found = answer(kind, text, [(own[0], (20, 0)), (own[-1], (0, 20))])
                assert (found.start, found.end) == place, text


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("word", ["Londonderry", "Bogota\u0301", "R2D2", "दिल्ली"])
def test_a_word_is_never_cut(kind, word):
    text = f"in ({word}), far"
    own = tokens_of(kind, text, 4, 4 + len(word))
    assert [x.text for x in tag(kind, text, ["O", "B-X"], {own[0]: "B-X"})] == [word]
    assert tag(kind, text, ["O", "B-X"], dict.fromkeys(own[1:], "B-X")) == []
    assert answer(kind, text, [(own[len(own) // 2], (20, 20))], max_length=9).text == word


@pytest.mark.parametrize("kind", ["bytes", "bytes of split words", "metaspace of split words"])
def test_a_label_may_be_on_the_lone_mark_of_a_words_start(kind):
    mark = tokens_of(kind, "in Rome now", 3, 7)[0] - 1
    assert [x.text for x in tag(kind, "in Rome now", ["O", "B-X"], {mark: "B-X"})] == ["Rome"]


@pytest.mark.parametrize(
    ("text", "wanted"),
    [("(Lon).", "Lon"), ("北京。", "北京"), ("f(x).", "f(x)"), ("(a)b", "(a)b"), ("50%,", "50%")],
)
def test_punctuation_that_only_shares_a_token_with_a_word_is_left_out(text, wanted):
    stored = {"model": {"type": "WordLevel", "vocab": {text: 0, "a": 1}, "unk_token": "a"}}
    whole = Tokenizer(make_pipeline(Path(), {"tokenizer_class": "TokenizersBackend"}, stored), 9)
    tagger, answerer = Tagger(whole, ["B-X"]), Answerer(whole)
    assert tagger.join(tagger.split(text).plan, [np.array([[0, 1.0]])])[0].text == wanted
    assert answerer.join(answerer.split(("a", text)).plan, [np.ones((2, 2))]).text == wanted


@pytest.mark.parametrize("kind", PRE_TOKENIZERS)
def test_space_is_never_an_entity_or_an_answer(kind):
    text = " \n Rome \n\n "
    every = dict.fromkeys(range(99), "B-X")
    assert [x.text for x in tag(kind, text, ["O", "B-X"], every)] == ["Rome"]
    assert answer(kind, text, [(0, (20, 20)), (-1, (20, 20))]).text == "Rome"
    assert tag(kind, " \n ", ["O", "B-X"], every) == []
    with pytest.raises(rt.InputError, match="the context is empty"):
        answer(kind, " \n ", [])


@pytest.mark.parametrize("kind", PRE_TOKENIZERS)
def test_a_text_read_in_pieces_has_the_same_words(kind, monkeypatch):
    text, finder = " ".join(TEXTS).replace("|", "") + "Lon" * 20, spans.SpanFinder(pipeline(kind))
    text = text[:-60] if kind == "word pieces" else text  # Its tokens depend on the whole word.
    whole = finder.find(text)
    monkeypatch.setattr(spans, "_PIECE", 24)
    np.testing.assert_equal(finder.find(text).words(), whole.words())


@pytest.mark.parametrize(
    ("labels", "wanted"),
    [
        ("B-P I-P E-P O S-L S-L", "P:abc L:e L:f"),
        ("B-P I-P L-P O U-L U-L", "P:abc L:e L:f"),
        ("B-P M-P E-P B-P E-P S-P", "P:abc P:de P:f"),
        ("B-P I-P B-P I-L I-L O", "P:ab P:c L:de"),
        ("I-P I-P B-P I-P O I-P", "P:ab P:cd P:f"),  # IOB1
        ("I-P E-P I-P E-P E-P O", "P:ab P:cd P:e"),  # IOE
        ("I-P I-P O I-L I-P O", "P:ab L:d P:e"),
        ("P P O L P O", "P:ab L:d P:e"),
        ("b-p i-p e-p o s-l s-l", "p:abc l:e l:f"),
        ("B_P I_P B_P O B_A_B I_A_B", "P:ab P:c A_B:ef"),
        ("P-B P-I P-B O L_B L_I", "P:ab P:c L:ef"),
        ("B I B O I I", "ENTITY:ab ENTITY:c ENTITY:ef"),
        ("B-A-B I-A-B O A-B X X", "A-B:ab A-B:d X:ef"),
        ("E-P E-P I-P S-P I-P B-P", "P:a P:b P:c P:d P:e P:f"),  # Ill-formed
        ("B-P E-L O E-P B-P O", "P:a L:b P:d P:e"),
        ("SIZE_S SIZE_S O SIZE_M SIZE_L O", "SIZE_S:ab SIZE_M:d SIZE_L:e"),
        ("U L L U U L", "U:a L:bc U:de L:f"),
        ("-LRB- NN NN S S E", "-LRB-:a NN:bc S:de E:f"),
        ("E-MAIL E-MAIL O ZIP-CODE U-BAHN O", "E-MAIL:ab ZIP-CODE:d U-BAHN:e"),
        (
            "LABEL_0 LABEL_1 LABEL_1 LABEL_0 TYPE_B TYPE_B",
            "LABEL_0:a LABEL_1:bc LABEL_0:d TYPE_B:ef",
        ),
    ],
)
def test_each_scheme_of_labels(labels, wanted):
    given = dict(enumerate(labels.split()))
    found = tag("word pieces", "a b c d e f", sorted({*given.values()}), given)
    assert " ".join(f"{x.label}:{x.text.replace(' ', '')}" for x in found) == wanted


@pytest.mark.parametrize("filler", [3, 40, 200])
@pytest.mark.parametrize("which", [0, 1, 2])
def test_an_answer_points_at_the_place_that_earned_its_score(filler, which):
    text = ("a " * filler).join(["PARIS ", "Paris ", "paris "])
    logits = [(n * (filler + 1), (9, 9) if n == which else (5, 5)) for n in range(3)]
    found = answer("word pieces", text, logits, max_length=48)
    assert (found.start, found.text.lower()) == (which * (6 + 2 * filler), "paris")


def test_a_place_gains_nothing_from_lying_in_two_windows():
    text = "a " * 30 + "Paris " + "a " * 90 + "Paris"
    found = answer("word pieces", text, [(30, (5, 5)), (121, (6, 6))], max_length=48)
    assert found.start == len(text) - 5


def test_a_model_that_labels_each_token_by_its_id(tmp_path):
    folder = Path(shutil.copytree(FAMILIES / "xlm-roberta.tag", tmp_path / "model"))
    labels = ["O", "B-PER", "I-PER", "E-PER", "S-LOC", "unused"]
    config = json.loads((folder / "config.json").read_text())
    config |= {"id2label": dict(enumerate(labels)), "label2id": None}
    (folder / "config.json").write_text(json.dumps(config))
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    numbers = np.zeros(config["vocab_size"], int)
    for letter, number in {"M": 1, "A": 2, "B": 3, "P": 4, "L": 4, "中": 4}.items():
        numbers[backend.token_to_id(letter)] = number
    weights = {
        name: np.full_like(x, name.endswith("LayerNorm.weight"))
        for name, x in load_file(folder / "model.safetensors").items()
    }
    weights["roberta.embeddings.word_embeddings.weight"] = np.eye(16, dtype="f4")[numbers]
    weights["classifier.weight"] = np.eye(6, 16, dtype="f4")
    save_file(weights, folder / "model.safetensors")
    found = rt.load(folder, precision="f32").tag("Mary Ann Brown saw\nParis London, in中." * 3)
    assert [x.text for x in found] == ["Mary Ann Brown", "Paris", "London", "中"] * 3


@pytest.mark.parametrize("kind", KINDS)
def test_words_of_any_text_are_in_order_and_have_no_space_at_their_edges(kind):
    rng, finder = np.random.default_rng(0), spans.SpanFinder(pipeline(kind))
    alphabet = [*{*"".join(TEXTS)}, *"    \n\0\u0301\u200d\ufffd\u00bd\ufb01\u2581\u0120", "</s>"]
    alphabet.sort()
    for size in rng.integers(12, size=300):
        text = "".join(alphabet[n] for n in rng.integers(len(alphabet), size=size))
        found = finder.find(text)
        assert found.ids.tolist() == pipeline(kind).backend.encode(text).ids[1:-1]
        _, starts, ends = found.words()
        assert (starts < ends).all() and (ends[:-1] <= starts[1:]).all(), ascii(text)
        words = [text[start:end] for start, end in zip(starts, ends, strict=True)]
        assert all(word and word == word.strip() for word in words), ascii(text)


def test_a_vocabulary_needs_no_latin_letters():
    stored = {"model": {"type": "BPE", "vocab": {"G": 0, "T": 1}, "merges": []}}
    bases = make_pipeline(Path(), {"tokenizer_class": "TokenizersBackend"}, stored)
    assert Tokenizer(bases, 9).whole("GTT") == [0, 1, 1]


def test_windows_are_counted_before_they_are_made():
    tokenizer, text = Tokenizer(pipeline("word pieces"), 16), "a " * 100
    for task, item in ((Tagger(tokenizer, ["O"]), text), (Answerer(tokenizer), ("a", text))):
        size = sum(len(window["ids"]) for window in task.split(item).sequences)
        assert task.split(item, most_tokens=size).sequences
        with pytest.raises(rt.InputError, match="split the work"):
            task.split(item, most_tokens=size - 17)
