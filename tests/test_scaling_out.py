"""Pickling, and Ray. Ray runs in a network namespace that has only loopback."""

import multiprocessing
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fixtures import MODELS, TEXTS, reference

import graphrt as rt
from graphrt.ray import Apply

pytestmark = pytest.mark.filterwarnings("ignore::graphrt.TruncationWarning")
ISOLATED = ["unshare", "--map-root-user", "--net"]
# Brings up loopback (SIOCSIFFLAGS), then runs the command line, and lists the programs it starts.
JOB = """
import fcntl, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
sys.addaudithook(lambda event, facts: event == "subprocess.Popen" and print("started", facts[1]))
from graphrt.cli.main import main
main()
"""
# Runs in each actor: it notes each batch, and kills the first actor to reach its third.
BUILDER = """
import os, signal, sys
from graphrt.tasks.model import Model
import graphrt as rt, graphrt.models.bert

rt.architecture("bert")(graphrt.models.bert.bert.encode)
if not hasattr(Model, "calls"):
    Model.calls, embed = 0, Model.embed

    def dying(self, *arguments, **options):
        Model.calls += 1
        with open({log!r}, "a+") as log:
            print(os.getpid(), self.threads, Model.calls, file=log)
        if Model.calls == 3 and not os.path.exists({log!r} + ".killed"):
            open({log!r} + ".killed", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        return embed(self, *arguments, **options)

    Model.embed = dying
"""


def test_a_model_pickles_as_its_address(tmp_path, monkeypatch):
    shutil.copytree(MODELS / "bert", tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    model = rt.load("model", precision="f32", max_length=48)
    monkeypatch.chdir(MODELS)
    pickled = pickle.dumps(model)
    assert len(pickled) < 1000
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        vectors = pool.map(model.embed, TEXTS)
    np.testing.assert_allclose(vectors, reference("bert").embeddings, atol=2e-5)

    shutil.copy(MODELS / "bert-f16" / "model.safetensors", tmp_path / "model")
    with pytest.raises(rt.ModelError, match="not the model that was pickled"):
        pickle.loads(pickled).embed("a")


def test_the_batch_callable_needs_no_cluster():
    wanted = reference("bert-classifier")
    apply = Apply(rt.load(wanted.model, precision="f32"), "classify", columns="review")
    table = apply({"Review": np.array(wanted.texts, object), "label": np.arange(len(wanted.texts))})
    assert table.column_names == ["Review", "input_label", "label", "score", "scores"]
    scores = [list(row.values()) for row in table["scores"].to_pylist()]
    np.testing.assert_allclose(scores, wanted.scores[: len(wanted.texts)], atol=2e-5)
    with pytest.raises(rt.InputError, match="null as its 'review'"):
        apply(pa.table({"review": ["a", None]}))


def test_ray_options_are_checked_before_a_cluster_starts(run, tmp_path):
    pq.write_table(pa.table({"words": ["a"]}), tmp_path / "in.parquet")
    (tmp_path / "in.txt").write_text("a")
    for arguments, message in [
        (["-p", "a", "-o", "out"], "takes Parquet from -f"),
        (["-f", "in.txt", "-o", "out"], "reads Parquet"),
        (["-f", "in.parquet", "-o", "in.txt"], "in.txt exists"),
        (["-f", "in.parquet", "-o", "out"], "no column 'text'"),
    ]:
        assert message in run("embed", "--ray", "-m", MODELS / "bert", *arguments)[2]


def test_a_killed_worker_loses_and_repeats_no_row(tmp_path):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("this system gives no network namespace")
    texts = [f"{TEXTS[n % len(TEXTS)]} {'a ' * (n % 7)}" for n in range(1600)]
    source, output, log = (tmp_path / name for name in ("in.parquet", "out.parquet", "log"))
    pq.write_table(pa.table({"id": range(len(texts)), "text": texts}), source)
    (builder := tmp_path / "builder.py").write_text(BUILDER.format(log=str(log)))
    command = [*ISOLATED, sys.executable, "-c", JOB, "embed", "--ray", "-m", MODELS / "bert"]
    command += ["-f", source, "-o", output, "--batch-size", "100", "--builder", builder]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert "raylet" in result.stdout and "dashboard/dashboard.py" not in result.stdout

    table = pq.read_table(output)
    assert table["id"].to_pylist() == list(range(len(texts)))
    np.testing.assert_array_equal(
        table["embedding"].to_pylist(), rt.load(MODELS / "bert").embed(texts)
    )
    _, *calls = map(str.split, log.read_text().splitlines())  # The first is the driver's.
    assert Path(f"{log}.killed").exists() and {threads for _, threads, _ in calls} == {"1"}
    assert {x.name for x in tmp_path.iterdir() if x.name.startswith(".")} == set()
