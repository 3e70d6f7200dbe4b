"""Exported libraries against the Python API, the real tokenizer, and a C compiler's programs."""

import ctypes
import json
import os
import random
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from exported import Exported, Failure
from fixtures import MODELS
from test_tokenizer import ITEMS, VARIANTS, variant_folder

import graphrt as rt
from graphrt.exporting.status import Status
from graphrt.simd.targets import HOST_ARCH, host_targets

TESTS = Path(__file__).parent
EXAMPLES = TESTS.parent / "examples"
TEXTS = [item for item in ITEMS if isinstance(item, str)]
PAIRS = [item for item in ITEMS if isinstance(item, tuple)]
WEIGHTS, VOCABULARY = "graphrt_model.weights", 93

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs a linker"),
    pytest.mark.filterwarnings("ignore::graphrt.TruncationWarning"),
    pytest.mark.xdist_group("export"),
]


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


def bare(*command, **options):
    """With no Python to be found."""
    command = [shutil.which(command[0]), *command[1:]]
    options = {"env": {"PATH": "/nowhere"}, "timeout": 200} | options
    return subprocess.run(command, capture_output=True, text=True, **options)


def build(source, folder, *libraries):
    program = folder / source.stem
    strict = ["-Wall", "-Wextra", "-Werror", "-Wno-unused-value"]
    libraries = libraries or [folder / "libgraphrt_model.a"]
    subprocess.run(
        ["cc", *strict, source, "-I", folder, *libraries, "-pthread", "-o", program], check=True
    )
    return program


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    """For AVX2 where there is such a thing, as valgrind knows nothing later."""
    folder, names = tmp_path_factory.mktemp("bert"), [target.name for target in host_targets()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRAPHRT_TARGET", "avx2" if "avx2" in names else names[0])
        model = rt.load(MODELS / "bert", max_length=24)
        rt.export(model, folder)
    return model, folder


@pytest.mark.parametrize("threads", [1, 3])
def test_results_have_the_python_apis_bits(bert, threads):
    model, folder = bert
    library = Exported(folder, threads)
    np.testing.assert_array_equal(library.run(TEXTS * 9), model.embed(TEXTS * 9))
    assert library.get("last_cuts", ctypes.c_size_t) == 9 * sum(
        model.tasks.tokenizer.encode(text).cut for text in TEXTS
    )
    np.testing.assert_array_equal(library.run(PAIRS), model.embed(PAIRS))
    inputs = model.inputs(ITEMS * 9)
    results = library.run_ids(*([each[name] for each in inputs] for name in ("ids", "segments")))
    np.testing.assert_array_equal(results, model.embed(ITEMS * 9))
    library.free()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, loading, options",
    [
        ("sentence-prompts", {"precision": "int8"}, {"prompt_name": "query", "dimensions": 5}),
        ("sentence-dense", {"precision": "f32"}, {"prompt": "un", "normalize": True}),
    ],
)
def test_embedding_options_are_built_in(name, loading, options, tmp_path):
    model = rt.load(MODELS / name, **loading)
    rt.export(model, tmp_path, **options)
    np.testing.assert_array_equal(Exported(tmp_path).run(TEXTS), model.embed(TEXTS, **options))


@pytest.mark.slow
def test_pairs_are_cut_as_in_python(tmp_path):
    model = rt.load(MODELS / "cross-encoder", max_length=12)  # An odd number of tokens to share.
    rt.export(model, tmp_path, task="rerank")
    pairs = [
        ("cat " * a, "the " * b) for a in (0, 3, 4, 5, 9, 10, 30) for b in (0, 4, 5, 10, 30, 31)
    ]
    np.testing.assert_array_equal(Exported(tmp_path).run(pairs)[:, 0], model.score(pairs))
    printed = bare(tmp_path / "graphrt_model", "-m", tmp_path, "-q", "cat", "-p", "a", "-p", "the")
    scores = np.float32([json.loads(line) for line in printed.stdout.splitlines()])
    np.testing.assert_array_equal(scores[:, 0], model.score([("cat", "a"), ("cat", "the")]))
    with pytest.raises(Failure, match="takes pairs"):
        Exported(tmp_path).run(["cat"])


@pytest.mark.slow
def test_other_tokenizers_take_ids(tmp_path, run):
    folder, model = tmp_path / "out", rt.load(MODELS / "roberta-classifier")
    status, out, _ = run(
        "export", "-m", MODELS / "roberta-classifier", "-o", folder, "--name", "mood"
    )
    assert status == 0 and "token ids only" in out
    assert "takes only token ids" in (folder / "mood.h").read_text()
    library, wanted = Exported(folder, name="mood"), model.classify("a cat").scores
    labels = [
        library.get("label", ctypes.c_char_p, ctypes.c_size_t(n)) for n in range(len(wanted) + 1)
    ]
    assert labels == [*map(str.encode, wanted), None]
    with pytest.raises(Failure, match="only token ids") as failure:
        library.run(["a cat"])
    assert failure.value.args[0] == Status.NO_TOKENIZER
    printed = bare(folder / "mood", "-m", folder, "-i", str(model.tokenize("a cat"))).stdout
    assert np.float32(json.loads(printed)).tolist() == list(wanted.values())
    assert json.loads(bare(folder / "mood", "-l").stdout) == model.labels


@pytest.mark.slow
def test_every_character_gets_the_real_tokenizers_ids(bert):
    model, folder = bert
    library, backend = Exported(folder), model.blueprint.pipeline.backend
    points = [*range(0xD800), *range(0xE000, 0x30000), *range(0x30000, 0x110000, 61)]
    texts = [
        " ".join(f"a{chr(n)}a" for n in points[at : at + 4]) for at in range(0, len(points), 4)
    ]
    for text, wanted in zip(texts, backend.encode_batch_fast(texts), strict=True):
        assert library.tokenize(text)[:-1] == wanted.ids[:-1][:23], ascii(text)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "name", [name for name in VARIANTS if "roberta" not in VARIANTS[name]["model"]]
)
def test_the_tokenizers_own_settings_are_followed(name, tmp_path):
    model = rt.load(variant_folder(name, tmp_path), max_length=24, precision="f32")
    assert rt.export(model, tmp_path, task="embed").takes_text
    library, choose = Exported(tmp_path), random.Random(0).choices
    added = model.blueprint.pipeline.backend.get_added_tokens_decoder().values()
    parts = [*"aAéÉ\u0301\0 \t.#[中한İΣ\ufffd", "cat", "un", "x" * 50, *[x.content for x in added]]
    texts = TEXTS + ["".join(choose(parts, k=n % 40)) for n in range(500)]
    assert [*map(library.tokenize, texts)] == model.tokenize(texts)
    pairs = [("b c", "d e f"), ("b c d e f g h " * 4, "i j k l m " * 3)]
    if model.tasks.tokenizer.vocabulary_size == VOCABULARY:  # Or the table lacks the added ones.
        np.testing.assert_array_equal(library.run(pairs), model.embed(pairs))


def test_utf8_is_checked_as_python_checks_it(bert):
    library, edges = (
        Exported(bert[1]),
        b"\x00\x7f\x80\x8f\x90\x9f\xa0\xbf\xc0\xc2\xdf\xe0\xed\xef\xf0\xf4\xf5",
    )
    choose = random.Random(0).choices
    for n in range(20_000):
        data = b"cat " * (n % 3 * 20) + bytes(choose(edges, k=n % 4 + 1))
        try:
            data.decode()
        except UnicodeDecodeError as error:
            with pytest.raises(Failure, match=f"UTF-8, at byte {error.start}'"):
                library.tokenize(data)
        else:
            library.tokenize(data)


@pytest.mark.parametrize(
    "checker", [[], pytest.param(["valgrind"], marks=[needs("valgrind"), pytest.mark.slow])]
)
def test_misuse_threads_and_forks(bert, checker, tmp_path):
    folder = bert[1]
    content = (folder / WEIGHTS).read_bytes()
    wrong = {"empty": b"", "cut": content[:-64], "other": bytes(len(content))}
    wrong["damaged"] = content[:-99] + bytes([content[-99] ^ 1]) + content[-98:]
    for name, data in wrong.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / WEIGHTS).write_bytes(data)
    program, options = build(TESTS / "export_checks.c", folder), {}
    if checker:  # A child would count its parent's threads as leaks.
        checker = [*checker, "-q", "--leak-check=full", "--show-leak-kinds=all", "--fair-sched=try"]
        options["env"] = {"NO_FORK": "1"}
    done = bare(*checker, program, folder, *[tmp_path / x for x in (*wrong, "absent")], **options)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.slow
def test_a_call_never_takes_on_anothers_items(bert):
    """If it did, it would meet the bad one, and its thread would have that message."""
    library, count = Exported(bert[1], threads=1), 20_000
    texts = (ctypes.c_char_p * count)(*[b"a cat"] * (count - 1), b"\xff")
    results = np.empty((count, library.width), np.float32)
    batch = (
        "run_batch",
        ctypes.c_int,
        library.handle,
        texts,
        None,
        ctypes.c_size_t(count),
        results,
    )

    def ask_meanwhile(long):
        while not long.done():
            library.run(["a"])
        return long.result(), library.get("last_error", ctypes.c_char_p)

    for _ in range(8):
        with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
            found = second.submit(ask_meanwhile, first.submit(library.get, *batch)).result()
        assert found == (Status.BAD_TEXT, b"")


def test_weights_that_change_while_in_use(bert, tmp_path):
    folder = shutil.copytree(bert[1], tmp_path / "copy")
    library, size = Exported(folder), (folder / WEIGHTS).stat().st_size
    for content in (b"", bytes(size)):
        (folder / WEIGHTS).write_bytes(content)
        with pytest.raises(Failure, match="changed while in use"):
            library.run(["a"])


def test_the_executable(bert):
    model, folder = bert
    program, texts = folder / "graphrt_model", ["a cat", "-t", "cat " * 99]
    done = bare(
        program, "-m", folder, "--threads", "2", *[x for text in texts for x in ("-p", text)]
    )
    rows = np.float32([json.loads(line) for line in done.stdout.splitlines()])
    np.testing.assert_array_equal(rows, model.embed(texts))
    assert done.stderr == "graphrt_model: cut 1 of 3 texts to max_length, 24 tokens\n"
    for arguments, status, words in [
        ([], 2, "give -m"), (["-p"], 2, "needs a value"), (["-x"], 2, "no option -x"),
        (["-t", "2x"], 2, "whole number"), (["-m", folder, "-i", "1 b"], 2, "not 'b'"),
        (["-m", folder, "-i", "1 2", "-i", "99999"], 1, "item 1: id 99999"),
        (["-m", "%n", "-p", "a"], 1, "%n/graphrt_model.weights cannot be opened: No such file"),
    ]:  # fmt: skip
        done = bare(program, *arguments)
        assert (done.returncode, done.stdout) == (status, "") and words in done.stderr


def test_it_needs_only_libc(bert):
    listed = subprocess.check_output(["readelf", "-d", bert[1] / "libgraphrt_model.so"], text=True)
    needed = re.findall(r"Shared library: \[(.*)\]", listed)
    assert needed and all(re.match(r"libc\.|libpthread\.|ld-", name) for name in needed)


@pytest.mark.slow
@needs("qemu-x86_64")
@pytest.mark.skipif(HOST_ARCH != "x86_64", reason="exports for x86")
def test_a_cpu_that_lacks_the_target_is_refused(bert, tmp_path):
    def on(cpu, folder):
        return bare("qemu-x86_64", "-cpu", cpu, folder / "graphrt_model", "-m", folder, "-p", "a")

    rt.export(bert[0], tmp_path, target="avx512-vnni")
    for cpu, folder, lacking in (("qemu64", bert[1], "avx2"), ("Haswell", tmp_path, "avx512vnni")):
        done = on(cpu, folder)
        assert done.returncode == 1 and f"this machine lacks {lacking};" in done.stderr
    assert on("Haswell", bert[1]).returncode == 0


@pytest.mark.slow
@needs("aarch64-linux-gnu-gcc")
@needs("qemu-aarch64")
def test_exporting_for_arm(tmp_path, monkeypatch):
    model = rt.load(MODELS / "bert", precision="f32")
    monkeypatch.setenv("CC", "aarch64-linux-gnu-gcc")
    rt.export(model, tmp_path, target="neon-dot")
    command = [
        "-L",
        "/usr/aarch64-linux-gnu",
        tmp_path / "graphrt_model",
        "-m",
        tmp_path,
        "-p",
        "a cát",
    ]
    vector = json.loads(bare("qemu-aarch64", "-cpu", "max", *command).stdout)
    np.testing.assert_allclose(vector, model.embed("a cát"), atol=1e-5)
    assert "lacks dotprod" in bare("qemu-aarch64", "-cpu", "cortex-a72", *command).stderr


@pytest.mark.parametrize(
    "model, options, words",
    [
        ("bert", {"task": "classify"}, "no head"),
        ("bert-tagger", {}, "cannot tag"),
        ("bert", {"task": "tag"}, "embed, classify or rerank"),
        ("bert", {"target": "sse9"}, "choose one of"),
        ("bert", {"name": "my-model"}, "C identifier"),
        ("bert-classifier", {"pooling": "cls"}, "pooling is for embedding"),
        ("../decoders/llama", {}, "is a decoder"),
    ],
)
def test_bad_requests_write_nothing(model, options, words, tmp_path):
    with pytest.raises(rt.Error, match=words):
        rt.export(MODELS / model, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_a_missing_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")
    with pytest.raises(rt.InputError, match=r"cannot run no-such-cc.*needs a C compiler"):
        rt.export(MODELS / "bert", tmp_path)


@pytest.mark.slow
@needs("go")
def test_the_go_example(bert, tmp_path):
    model, folder = bert
    flags = {"CGO_CFLAGS": f"-I{folder}", "CGO_LDFLAGS": str(folder / "libgraphrt_model.a")}
    command = ["go", "build", "-o", tmp_path / "run", EXAMPLES / "go/main.go"]
    subprocess.run(command, env=os.environ | flags, check=True)
    printed = bare(tmp_path / "run", folder, "a cat").stdout
    np.testing.assert_array_equal(np.float32(printed.strip("[]\n").split()), model.embed("a cat"))


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    ],
)
def test_the_c_example(name, tmp_path):
    model, lines = rt.load(name), [text for text in TEXTS if "\n" not in text]
    rt.export(model, tmp_path)
    shared = ["-L", tmp_path, "-lgraphrt_model", f"-Wl,-rpath,{tmp_path}"]
    program, given = build(EXAMPLES / "c/run.c", tmp_path, *shared), "\n".join(lines) + "\n"

    def printed(*mode):
        output = bare(program, tmp_path, "2", *mode, input=given, encoding="utf-8").stdout
        return [line.split() for line in output.splitlines()]

    assert [[*map(int, line)] for line in printed("ids")] == model.tokenize(lines)
    if model.labels:
        fields = [dict(field.split("=") for field in line) for line in printed()]
        found = [{label: float(np.float32(x)) for label, x in each.items()} for each in fields]
        assert found == [result.scores for result in model.classify(lines)]
    else:
        np.testing.assert_array_equal(np.float32(printed()), model.embed(lines))
