"""Pickling, and Ray. Ray runs in a network namespace that has only loopback."""

import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fixtures import MODELS, TEXTS, reference
from safetensors.numpy import load_file, save_file

import graphrt as rt
from graphrt.ray import Apply

pytestmark = pytest.mark.filterwarnings("ignore::graphrt.TruncationWarning")
ISOLATED = ["unshare", "--map-root-user", "--net"]
# Brings up loopback (SIOCSIFFLAGS), then runs the command line, and lists the programs it starts.
JOB = """
import fcntl, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
sys.addaudithook(lambda event, facts: event == "subprocess.Popen" and print("started", facts[1]))
import graphrt.ray
graphrt.ray.available_cpus = lambda: 2  # Each actor is a process to start, and takes some batches.
from graphrt.cli.main import main
main()
"""
# On a busy machine, Ray would give up on processes that are slow to start, or kill them for memory.
PATIENT = {
    "RAY_worker_register_timeout_seconds": "600",
    "RAY_raylet_start_wait_time_s": "600",
    "RAY_agent_register_timeout_ms": "600000",
    "RAY_health_check_failure_threshold": "100",
    "RAY_memory_monitor_refresh_ms": "0",
}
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

    weights = load_file(MODELS / "bert" / "model.safetensors")
    save_file({name: 2 * x for name, x in weights.items()}, tmp_path / "model/model.safetensors")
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
    with pytest.raises(rt.InputError, match="tag cannot take the columns"):
        Apply(wanted.model, "tag", columns=["a", "b"])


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


def test_files_with_other_columns_are_refused(run, tmp_path):
    pq.write_table(pa.table({"text": ["a"]}), tmp_path / "a.pq")
    pq.write_table(pa.table({"text": ["a"], "id": [1]}), tmp_path / "b.pq")
    for files in (["-f", "."], ["-f", "a.pq", "-f", "b.pq"]):
        errors = run("embed", "--ray", "-m", MODELS / "bert", *files, "-o", "out")[2]
        assert "b.pq to have the columns of" in errors


@pytest.fixture
def on_ray():
    """Runs a command with --ray, and gives the programs that it started."""
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("this system gives no network namespace")

    def on_ray(*arguments):
        command = [*ISOLATED, sys.executable, "-c", JOB, *arguments, "--ray"]
        # The limit is only against a hang.
        result = subprocess.run(
            command, capture_output=True, text=True, timeout=900, env=os.environ | PATIENT
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    return on_ray


@pytest.mark.slow
@pytest.mark.xdist_group("ray")
def test_a_killed_worker_loses_and_repeats_no_row(tmp_path, on_ray):
    texts = [f"{TEXTS[n % len(TEXTS)]} {'a ' * (n % 7)}" for n in range(480)]
    source, output, log = (tmp_path / name for name in ("in.parquet", "out.parquet", "log"))
    pq.write_table(pa.table({"id": range(len(texts)), "text": texts}), source)
    (builder := tmp_path / "builder.py").write_text(BUILDER.format(log=str(log)))
    files = ["-f", source, "-o", output, "--builder", builder]
    started = on_ray("embed", "-m", MODELS / "bert", *files, "--batch-size", "40")
    assert "raylet" in started and "dashboard/dashboard.py" not in started

    table = pq.read_table(output)
    assert table["id"].to_pylist() == list(range(len(texts)))
    np.testing.assert_array_equal(
        table["embedding"].to_pylist(), rt.load(MODELS / "bert").embed(texts)
    )
    _, *calls = map(str.split, log.read_text().splitlines())  # The first is the driver's.
    assert Path(f"{log}.killed").exists() and {threads for _, threads, _ in calls} == {"1"}
    assert {x.name for x in tmp_path.iterdir() if x.name.startswith(".")} == set()


@pytest.mark.slow
@pytest.mark.xdist_group("ray")
def test_every_file_is_read_in_order_and_pandas_reads_back_its_own(tmp_path, on_ray):
    numbers = pd.array([2**53 + 1, None, 0, 1, 2, 3], "Int64")
    given = pd.DataFrame({"text": list("abcdef"), "score": numbers}, list("uvwxyz"))
    for start, name in {0: "z/day=01/z.pq", 2: "in/day=02/a.parquet", 4: "in/day=02/b.pq"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        given.iloc[start : start + 2].to_parquet(tmp_path / name)
    files = ["-f", tmp_path / "z", "-f", tmp_path / "in", "-o", tmp_path / "out"]
    on_ray("classify", "-m", MODELS / "bert-classifier", "--precision", "f32", *files)
    found = pd.read_parquet(tmp_path / "out")
    pd.testing.assert_frame_equal(found.iloc[:, :2], given.rename(columns={"score": "input_score"}))
    assert list(found["day"]) == ["01"] * 2 + ["02"] * 4
