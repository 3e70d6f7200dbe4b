"""A training folder that release 0.1 left half way opens and resumes as it would have there."""

import json
import shutil

import pytest
from fixtures import MODELS
from training_jobs import CORPUS, TINY

import graphrt as rt
from graphrt.train import pretraining

STOPPED = MODELS.with_name("released") / "training-1"
ALBERT = MODELS.with_name("families") / "albert.fill_mask"
RUN = json.loads(STOPPED.with_suffix(".json").read_text())  # With that release's scores.
PAIRS = [(row["a"], row["b"]) for row in RUN["rows"]]
BUILDER = """
import graphrt as rt
from graphrt.models.albert import albert

rt.architecture("albert")(albert.encode).heads |= albert.heads
"""


def scores(folder):
    return [x.scores["yes"] for x in rt.load(folder, precision="f32").classify(PAIRS)]


def test_it_opens():
    assert scores(STOPPED) == pytest.approx(RUN["stopped"], abs=1e-5)


@pytest.mark.slow
def test_it_resumes_without_segments_and_a_new_run_records_its_own(tmp_path):
    rt.finetune(ALBERT, RUN["rows"], shutil.copytree(STOPPED, tmp_path / "old"), **RUN["options"])
    assert scores(tmp_path / "old") == pytest.approx(RUN["finished"], abs=1e-3)
    for _ in range(2):  # The second finds the run finished.
        rt.finetune(ALBERT, RUN["rows"], tmp_path / "new", **RUN["options"])
    (tmp_path / "own.py").write_text(BUILDER)
    with pytest.raises(rt.InputError, match="differs in its builder"):
        rt.finetune(
            ALBERT, RUN["rows"], tmp_path / "new", builder=tmp_path / "own.py", **RUN["options"]
        )
    assert 1 in rt.load(tmp_path / "new").inputs(PAIRS)[0]["segments"]


@pytest.mark.slow
def test_pre_training_resumes_with_the_vocabulary_that_it_has(tmp_path, monkeypatch):
    options = TINY | {"steps": 1, "progress": False}
    report = rt.pretrain(CORPUS, tmp_path, **options)
    monkeypatch.setattr(pretraining, "learn_vocabulary", lambda *_: pytest.fail("learned again"))
    assert rt.pretrain(CORPUS, tmp_path, **options) == report
    with pytest.raises(rt.InputError, match="differs in its vocabulary size"):
        rt.pretrain(CORPUS, tmp_path, **options | {"vocabulary_size": 999})
