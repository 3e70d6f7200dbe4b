"""Pre-training and fine-tuning, from their data to the folder that they write."""

import copy
import json
import os

import numpy as np
import pandas as pd
import pytest
from training_jobs import BERT, CORPUS, FIXTURES, LOSSES, REFERENCE_JOBS, ROWS, TINY

import graphrt as rt
from graphrt.errors import TruncationWarning
from graphrt.train import finetuning, pretraining
from graphrt.train.folder import Folder
from graphrt.train.network import Network

FAMILIES = sorted(x.name for x in FIXTURES.glob("families/*.fill_mask"))


def log_of(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", REFERENCE_JOBS)
def test_the_loss_follows_pytorchs(name, tmp_path):
    REFERENCE_JOBS[name]().run(tmp_path, 50, False)
    found = [sum(each.get(key, 0) for key in LOSSES) for each in log_of(tmp_path)]
    wanted = json.loads((FIXTURES / "training/losses.json").read_text())[name]
    np.testing.assert_allclose(found, wanted, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_the_saved_classifier_is_the_one_that_was_trained(name, tmp_path):
    model = FIXTURES / "families" / name
    report = rt.finetune(model, ROWS, tmp_path, validation=ROWS, steps=30, lr=2e-3, batch_size=16)
    saved = rt.load(tmp_path, precision="f32")
    chosen = [saved.classify(row["text"]).scores[row["label"]] for row in ROWS]
    assert -np.log(chosen).mean() == pytest.approx(report.scores["held_out_loss"], abs=1e-4)
    assert report.scores["held_out_loss"] < log_of(tmp_path)[0]["loss"]


@pytest.mark.slow
def test_a_users_builder_is_pretrained_from_the_command_line(run, tmp_path):
    (tmp_path / "text").write_text("\n".join(CORPUS))
    builder = ["--builder", FIXTURES.parents[1] / "examples/bert_pytorch.py"]
    options = "-f text -o out --layers 1 --width 32 --steps 40 --lr 5e-3 --max-length 32 --json"
    status, out, _ = run("pretrain", *builder, *options.split())
    assert status == 0
    assert (
        json.loads(out)["held_out_masked_loss"] < 0.8 * log_of(tmp_path / "out")[0]["masked_loss"]
    )
    assert run("fill-mask", *builder, "-m", "out", "-p", "the [MASK] sat")[0] == 0


@pytest.mark.slow
def test_a_run_stopped_at_any_write_resumes_to_the_same_bits(tmp_path, monkeypatch):
    job = pretraining.job(CORPUS, **TINY, steps=6, threads=1)
    optimiser, replace, left = job.network.optimiser, os.replace, 0
    first = copy.deepcopy(optimiser.state)

    def train(folder):
        """As a new process would, without compiling again."""
        for kind, tensors in first.items():
            for name, array in tensors.items():
                optimiser.state[kind][name][...] = array
        optimiser.steps = 0
        job.run(tmp_path / folder, 2, False)

    def failing(source, target):
        nonlocal left
        if "stopped" in str(target) and (left := left - 1) < 0:
            raise KeyboardInterrupt
        replace(source, target)

    monkeypatch.setattr(os, "replace", failing)
    for writes in (0, 2, 4, 5, 6, 7):
        left = writes
        with pytest.raises(KeyboardInterrupt):
            train("stopped")
    left = 99
    train("whole")
    assert (tmp_path / "stopped/checkpoint.npz").exists()
    rt.pretrain(CORPUS, tmp_path / "stopped", **TINY, steps=6, threads=2)
    assert len({path.read_bytes() for path in tmp_path.glob("*/model.safetensors")}) == 1
    assert [each["step"] for each in log_of(tmp_path / "stopped")] == [1, 2, 3, 4, 5, 6]
    with pytest.raises(rt.InputError, match="differs in its steps"):
        rt.pretrain(CORPUS, tmp_path / "stopped", **TINY, steps=7)


@pytest.mark.slow
def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(tmp_path, monkeypatch):
    learn = Network.learn

    def diverging(self, batch, seeds, rate):
        return learn(self, batch, seeds, 1e38 if self.optimiser.steps == 3 else rate)

    monkeypatch.setattr(Network, "learn", diverging)
    with pytest.raises(rt.ModelError, match=r"not finite at step 4.*keeps step 2"):
        rt.pretrain(CORPUS, tmp_path, **TINY, steps=6, save_every=2)
    assert np.isfinite(rt.load(tmp_path).embed("the cat")).all()
    monkeypatch.undo()
    assert rt.pretrain(CORPUS, tmp_path, **TINY, steps=6).steps == len(log_of(tmp_path))


def test_masks_and_next_sentences_come_in_berts_shares():
    data, random = (
        pretraining.job(CORPUS, **TINY | {"max_length": 64}).data,
        np.random.default_rng(0),
    )
    examples = [data.example(n % data.size, random) for n in range(3000)]
    shown = np.array([x["ids"][place] for x in examples for place in x["masks"]])
    hidden = np.concatenate([x["fill_mask"] for x in examples])
    assert len(shown) / sum(len(x["ids"]) - 3 for x in examples) == pytest.approx(0.15, abs=0.01)
    assert [np.mean(shown == 4), np.mean(shown == hidden)] == pytest.approx([0.8, 0.1], abs=0.015)
    assert np.mean([x["classify"] for x in examples]) == pytest.approx(0.5, abs=0.03)
    assert hidden.min() > 4


@pytest.mark.parametrize(
    ("command", "text", "message"),
    [
        ("finetune", "text,kind\na,1\nb,2\n", "--label"),
        ("finetune", "words,label\na,1\nb,2\n", "--column"),
        ("finetune", "text,label\na,1\nb,1\n", "two or more"),
        ("finetune", "text,label\na,1\nb,\n", "as its label"),
        ("finetune", "text,label\na,Yes\nb,yes\n", "spell them alike"),
        ("finetune", "text,label\na,1\nb,0.5\n", "as its label"),
        ("finetune", "text,label\na,1\nb,0\nc,NA\n", "looks missing"),
        ("finetune --label text", "text\na\nb\n", "both the texts"),
        ("pretrain", "a b\t1\nc d\t0\n" * 9, "looks like labels"),
        ("finetune", "text,label\na,yes.\nb,yes\n", "spell them alike"),
        ("finetune", "text,label\n,1\n,2\n", "every text is empty"),
        ("finetune --lr 0", "text,label\na,1\nb,2\n", "lr must be"),
        ("pretrain", " \n\n", "has no text"),
        ("pretrain", "Hello there.\n", "too little text"),
        ("pretrain", "a\tb\nc\td\ne\n", "line 3"),
        ("pretrain --heads 3", "a\n", "do not divide"),
    ],
)
def test_refusals_come_before_anything_is_written(run, tmp_path, command, text, message):
    tunes = command.startswith("finetune")
    (path := tmp_path / ("data.csv" if tunes else "data.txt")).write_text(text)
    status, _, errors = run(*command.split(), *["-m", BERT] * tunes, "-f", path, "-o", "out")
    assert status
    assert message in errors
    assert not (tmp_path / "out").exists()


def test_a_folder_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(rt.InputError, match="already holds other files"):
        rt.finetune(BERT, ROWS, tmp_path)
    assert [(x.name, x.read_text()) for x in tmp_path.iterdir()] == [("config.json", "mine")]


def test_a_run_that_saved_nothing_may_be_changed(tmp_path):
    Folder(tmp_path, {"lr": 1e30}).begin({"config.json": b"{}"})
    Folder(tmp_path, {"lr": 1e-4}).begin({})
    assert json.loads((tmp_path / "training.json").read_text())["lr"] == 1e-4


@pytest.mark.slow
def test_options_may_be_numpys_numbers(tmp_path):
    options = {"steps": np.int64(2), "batch_size": np.int32(4), "lr": np.float64(1e-4)}
    assert rt.finetune(BERT, ROWS, tmp_path, **options).steps == 2


def test_a_max_length_of_zero_is_refused():
    with pytest.raises(rt.InputError, match="max_length must be"):
        pretraining.job(CORPUS, **TINY | {"max_length": 0})


def test_the_warning_of_cut_texts_names_the_callers_line():
    with pytest.warns(TruncationWarning) as caught:
        finetuning.job(BERT, ROWS, max_length=4)
    assert caught.pop(TruncationWarning).filename == __file__


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (pd.DataFrame(ROWS), {}, "to_dict"),
        ({"text": ["a", "b"], "label": [0, 1]}, {}, "a dict for each row"),
        (ROWS, {"validation": ROWS[0]}, "a dict for each row"),
        (ROWS, {"label": "Text"}, "both the texts and the labels"),
        (ROWS, {"label": 1}, "a column's name"),
        (__file__, {"input_format": "json"}, "input_format must be one of jsonl"),
        (ROWS, {"dropout": False}, "dropout must be a number"),
        (ROWS, {"warmup": 100}, "warmup must be"),
        (ROWS, {"seed": True}, "seed must be"),
        (ROWS, {"layers": 2}, "no option 'layers'"),
    ],
)
def test_what_fine_tuning_cannot_use_is_refused(data, options, message):
    with pytest.raises(rt.InputError, match=message):
        finetuning.job(BERT, data, **options)


def test_a_vocabulary_is_a_file():
    with pytest.raises(rt.InputError, match="a file's path, not list"):
        pretraining.job(CORPUS, **TINY, vocabulary=["a", "b"])


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (("the cat " * 20, "a dog"), "cut 1 of 49 texts to max_length, 32"),
        (("the cat", "[SEP]"), "left out 1 of the pairs"),
    ],
)
def test_pairs_that_are_cut_or_left_out_are_reported(extra, message):
    pairs = [(row["text"], row["text"]) for row in ROWS]
    with pytest.warns(UserWarning, match=message) as caught:
        pretraining.job([*pairs, extra], **TINY)
    assert [each.filename for each in caught] == [__file__]


@pytest.mark.filterwarnings("error")
def test_a_script_with_thousands_of_characters_is_not_lost():
    lines = ["".join(chr(0x4E00 + n) for n in range(at, at + 20)) for at in range(0, 2000, 10)]
    tokens = pretraining.job(lines, **TINY).files["vocab.txt"].decode().split()
    assert set("".join(lines[:-1])) <= set(tokens)
    with pytest.warns(UserWarning, match=r"\d+% of the text's tokens are .UNK."):
        pretraining.job(lines, **TINY, vocabulary_size=1000)
