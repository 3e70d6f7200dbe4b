import io
import json
import shutil
import subprocess
import sys

import click
import numpy as np
import pytest
from fixtures import MODELS, reference

import graphrt as rt
from graphrt.cli.main import graphrt

CLASSIFIER = reference("distilbert-classifier")
PLAIN = [n for n, text in enumerate(CLASSIFIER.texts) if text.isprintable() and 0 < len(text) < 45]
TEXTS = [CLASSIFIER.texts[n] for n in PLAIN]
MODEL = ["-m", CLASSIFIER.model, "--precision", "f32"]
PROMPTS = [part for text in TEXTS for part in ("-p", text)]


def test_classify(run):
    scores = CLASSIFIER.scores[PLAIN]
    lines = [f"{CLASSIFIER.labels[row.argmax()]} {row.max():.4f}" for row in scores]
    assert run("classify", *MODEL, *PROMPTS)[1].splitlines() == lines
    records = [json.loads(x) for x in run("classify", *MODEL, *PROMPTS, "--json")[1].splitlines()]
    assert [record["text"] for record in records] == TEXTS
    np.testing.assert_allclose([list(r["scores"].values()) for r in records], scores, atol=1e-5)


def test_embed_reads_files_as_people_save_them_and_writes_each_form(run, tmp_path):
    saved = "\r\n\r\n".join(TEXTS).encode("utf-8-sig")
    (tmp_path / "in.txt").write_bytes(saved)
    assert run("embed", *MODEL, "-f", "in.txt", "-o", "out.npy")[:2] == (0, "")
    vectors = np.load(tmp_path / "out.npy")
    np.testing.assert_allclose(vectors, CLASSIFIER.embeddings[PLAIN], atol=1e-5)
    printed = run("embed", *MODEL, stdin=saved)[1]
    np.testing.assert_array_equal(np.loadtxt(io.StringIO(printed), "f"), vectors)
    run("embed", *MODEL, *PROMPTS, "-o", "out.jsonl")
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    np.testing.assert_array_equal(np.float32([json.loads(x)["embedding"] for x in lines]), vectors)


def test_info_and_graph(run):
    facts = json.loads(run("info", *MODEL, "--json")[1])
    assert (facts["architecture"], facts["labels"]) == ("distilbert", CLASSIFIER.labels)
    assert f"max_length      {CLASSIFIER.max_length}\n" in run("info", *MODEL)[1]
    text = run("graph", *MODEL, "--entry", "encode")[1]
    assert text.count(" = soft_max(") == 2 and "'distilbert.embeddings.LayerNorm.bias'" in text
    assert "pre_classifier" not in text and "pre_classifier" in run("graph", *MODEL)[1]


def test_graph_writes_each_form_and_reads_its_own(run, tmp_path):
    starts = {"html": "<!doctype", "dot": "digraph", "json": '{"stage": "tidy"', "txt": "%0 = "}
    for suffix, start in starts.items():
        assert run("graph", *MODEL, "--stage", "tidy", "-o", f"g.{suffix}") == (0, "", "")
        assert (tmp_path / f"g.{suffix}").read_text(encoding="utf-8").startswith(start)
    run("graph", *MODEL, "-o", "g.msgpack")
    assert run("graph", "-m", "g.msgpack") == run("graph", *MODEL)
    kernel = run("graph", *MODEL, "--kernel", "list")[1].split()[1]
    run("graph", *MODEL, "--kernel", kernel, "-o", "k.ll")
    assert f"@{kernel}(" in (tmp_path / "k.ll").read_text()
    assert f"{kernel}:" in run("graph", *MODEL, "--kernel", kernel)[1]
    assert "fused in f32" in run("graph", *MODEL, "--why")[1]


def test_profile_and_check(run, tmp_path):
    lines = run("profile", *MODEL, *PROMPTS, "--json", "--trace", "t.json")[1].splitlines()
    kernels = {json.loads(line)["kernel"] for line in lines}
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert {event["name"] for event in events} == kernels
    assert kernels == set(run("graph", *MODEL, "--kernel", "list")[1].split())
    assert run("check", *MODEL, *PROMPTS)[0] == 0
    status, output, _ = run("check", *MODEL, *PROMPTS, "--tolerance", "1e-12")
    assert status == 1 and "the first to drift" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["classify", "-m", MODELS / "bert", "-p", "a", "-o", "kept.txt"], "no head"),
        (["embed", "-m", "./nowhere", "-p", "a"], "nowhere"),
        (["embed", *MODEL, "-f", "absent.txt"], "absent.txt"),
        (["embed", *MODEL, "-f", "utf16.txt"], "not UTF-8"),
        (["embed", *MODEL, "-f", "kept.txt", "-o", "kept.txt"], "is the input"),
        (["embed", *MODEL, "-p", "a", "-o", "no/folder.npy"], "no folder"),
        (["embed", *MODEL, "-p", "a", "-t", "0"], "threads"),
        (["embed", *MODEL, "-p", "a", "--precision", "f8"], "f8"),
        (["info"], "--model"),
        (["graph", *MODEL, "--stage", "fused", "-o", "kept.txt"], "merge_products"),
        (["graph", *MODEL, "-o", "k.ll"], "--kernel"),
        (["graph", *MODEL, "--builder", "kept.txt", "-o", "kept.txt"], "is the input"),
        (["info", *MODEL, "--builder", "kept.txt"], "kept.txt:1: NameError"),
    ],
)
def test_an_error_is_one_line_and_harms_no_file(run, tmp_path, arguments, message):
    (tmp_path / "kept.txt").write_text("precious")
    (tmp_path / "utf16.txt").write_text("hello", encoding="utf-16")
    status, output, errors = run(*arguments)
    assert status and not output and message in errors and errors.count("\n") == 1
    assert (tmp_path / "kept.txt").read_text() == "precious"


@pytest.mark.hub(quick=True)
def test_the_readme_example():
    command = [
        sys.executable,
        "-m",
        "graphrt",
        "classify",
        "-p",
        "This movie is absolutely fantastic!",
    ]
    assert subprocess.check_output(command, text=True) == "POSITIVE 0.9999\n"


def test_the_version_is_the_librarys(run):
    assert run("--version") == (0, f"graphrt, version {rt.__version__}\n", "")


def single_valued_options():
    for name, command in graphrt.commands.items():
        for option in command.params:
            if isinstance(option, click.Option) and not option.multiple:
                if option.secondary_opts:
                    yield name, option.opts[0], option.secondary_opts[0]
                elif not option.is_flag:
                    yield name, option.opts[0], "1", option.opts[-1], "2"


def test_no_option_of_any_command_drops_a_value(run):
    cases = list(single_valued_options())
    assert {name for name, *_ in cases} >= {"embed", "serve", "finetune", "graph", "export"}
    for arguments in cases:
        status, _, errors = run(*arguments)
        assert status == 2 and arguments[1] in errors, arguments
        assert "takes one value" in errors or "not both" in errors
    assert run("classify", *MODEL, *MODEL, "-p", "-m", "--json", "--json")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "option"),
    [
        ("embed -p a --input-format csv", "--input-format"),
        ("embed -p a --column b", "--column"),
        ("graph -p a", "--prompt"),
        ("graph --why --kernel list", "--kernel"),
        ("graph --kernel list --stage tidy", "--stage"),
        ("profile --column b", "--column"),
        ("check --input-format csv", "--input-format"),
        ("info --lock", "--lock"),
        ("convert -o a.grt --precision int8", "--precision"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(run, arguments, option):
    status, _, errors = run(*arguments.split(), "-m", CLASSIFIER.model)
    assert status == 2 and errors.startswith(f"graphrt: {option} has no effect")


def test_generation_settings_are_the_models_unless_given(run, tmp_path):
    shutil.copytree(MODELS.with_name("decoders") / "llama", tmp_path / "llama")
    settings = '{"num_beams": 4, "max_new_tokens": 3}'
    (tmp_path / "llama" / "generation_config.json").write_text(settings)
    command = ["generate", "-m", "llama", "--precision", "f32", "-p", "the cat", "--json"]
    assert "num_beams" in run(*command)[2]
    command += ["--generation-config", '{"num_beams": 1}']
    assert [json.loads(run(*command, *n)[1])["tokens"] for n in ([], ["-n", 2])] == [3, 2]


def test_a_cross_encoder_is_inspected_but_embeds_only_with_a_pooling(run):
    model = ["-m", MODELS / "cross-encoder", "--precision", "f32"]
    status, _, errors = run("embed", *model, "-p", "a")
    assert status == 1 and "pooling" in errors and errors.count("\n") == 1
    assert run("embed", *model, "-p", "a", "--pooling", "cls")[0] == 0
    assert [run(command, *model)[::2] for command in ("info", "graph")] == [(0, "")] * 2
