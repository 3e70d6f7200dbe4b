"""The command among other processes: closed, full and inherited streams, signals and limits."""

import io
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from fixtures import MODELS

import graphrt as rt
from graphrt import progress
from graphrt.cli.main import main

MODEL = ["-m", MODELS / "bert-classifier", "--precision", "f32"]
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and /dev/full")


@pytest.fixture
def shell(tmp_path):
    """Runs a script in which "$@" is `graphrt classify` with a model."""

    def shell(script):
        command = ["sh", "-c", script, "sh", sys.executable, "-m", "graphrt", "classify", *MODEL]
        done = subprocess.run(command, cwd=tmp_path, input="", capture_output=True, text=True)
        return done.returncode, done.stdout, done.stderr

    return shell


@linux
@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("script", "message"),
    [
        ('"$@" -p a >&-', "standard output: it is closed"),
        ('"$@" <&-', "standard input: it is closed"),
        ('"$@" -p a >/dev/full', "No space left"),
        ('"$@" --help >/dev/full', "No space left"),
        ('"$@" -p a -o /dev/full', "cannot write /dev/full: No space left"),
        ('"$@" -p a -o /dev/fd/9', "cannot write /dev/fd/9"),
        ('ln -s loop loop; "$@" -p a -o loop', "levels of symbolic links"),
        ('mkdir a; cd a; rmdir ../a; "$@" -p a -o b.csv', "the working folder is gone"),
        ('ulimit -f 1; seq 500 | "$@" -o a.csv', "cannot write a.csv: File too large"),
    ],
)
def test_a_failure_of_the_system_is_one_line(shell, tmp_path, script, message):
    status, _, errors = shell(script)
    assert status in (1, 2) and message in errors and errors.count("\n") == 1
    assert not list(tmp_path.glob(".*"))


@linux
@pytest.mark.sampled(1)
@pytest.mark.parametrize("streams", ["2>&-", "2>/dev/full", "<&- >&- 2>&-"])
def test_a_file_is_written_whatever_the_streams(shell, tmp_path, streams):
    (tmp_path / "a.txt").write_text("a\n\nb\n")  # The blank line calls for a note.
    assert shell(f'"$@" -f a.txt -o a.csv {streams}')[0] == 0
    cells = [line.split(",")[0] for line in (tmp_path / "a.csv").read_text().splitlines()]
    assert cells == ['"text"', '"a"', '"b"']


@linux
@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "output", ["/dev/stderr 2", "/dev/stdout 1", "/proc/self/fd/1 1", "/dev/fd/5 5"]
)
def test_a_log_keeps_its_earlier_lines(shell, output):
    lines = shell(f'echo earlier >log; "$@" -p a -o {output}>>log; cat log')[1].splitlines()
    assert len(lines) == 2 and lines[0] == "earlier"


@linux
def test_no_memory_is_one_line(tmp_path):
    (tmp_path / "big.txt").write_text("the cat " * 2**22)
    script = """
import resource
from graphrt.cli.main import main
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 2**24,) * 2)
main()
"""
    command = [sys.executable, "-c", script, "classify", *MODEL, "-f", "big.txt", "-o", "a.csv"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("graphrt: out of memory")
    assert done.stderr.count("\n") == 1 and os.listdir(tmp_path) == ["big.txt"]  # noqa: PTH208


@pytest.mark.parametrize("waiting", [b"", b"a line\n"])
def test_input_beside_a_prompt_is_reported_and_left(monkeypatch, capsys, waiting):
    reader, writer = os.pipe()
    with os.fdopen(reader) as stdin, os.fdopen(writer, "wb", buffering=0) as pipe:
        pipe.write(waiting)
        monkeypatch.setattr(sys, "stdin", stdin)
        monkeypatch.setattr(sys, "argv", ["graphrt", "embed", *map(str, MODEL), "--prompt", "a"])
        main()
        pipe.close()
        assert os.read(reader, 100) == waiting
    output, errors = capsys.readouterr()
    assert output.count("\n") == 1
    assert "was not read" in errors and "--prefix" in errors if waiting else not errors


def test_a_prompt_that_seems_a_prefix_is_reported_before_any_input_has_come(run):
    assert "--prefix" in run("embed", *MODEL, "--prompt", "passage: ")[2]


@pytest.fixture(params=["none", "closed"])
def no_stderr(request, monkeypatch):
    def remove():
        (closed := io.StringIO()).close()
        monkeypatch.setattr(sys, "stderr", closed if request.param == "closed" else None)

    return remove


def test_a_command_needs_no_stderr(run, tmp_path, no_stderr):
    no_stderr()
    assert run("classify", *MODEL, "-o", "a.csv", stdin=b"a\n\n")[0] == 0
    assert len((tmp_path / "a.csv").read_text().splitlines()) == 2


@pytest.mark.slow
@pytest.mark.parametrize("shown", [False, True])
def test_training_needs_no_stderr(tmp_path, monkeypatch, no_stderr, shown):
    monkeypatch.setattr(progress, "_FIRST_REPORT", 0)
    rows = [{"text": "the cat", "label": "a"}, {"text": "sat", "label": "b"}]
    no_stderr()
    assert rt.finetune(MODELS / "bert", rows, tmp_path, steps=2, progress=shown).steps == 2


# A graph with many crossing arrows, which takes Graphviz minutes.
TANGLE = """
import random
import graphrt.cli.inspect, graphrt.explain.inspection
from graphrt.drawing.graphviz import lay_out
from graphrt.cli.main import main

arrows = {tuple(sorted(random.sample(range(900), 2))) for _ in range(4000)}
sizes = dict.fromkeys(range(900), (50, 20))
graphrt.explain.inspection.Inspection.page = lambda *_: lay_out(sizes, arrows, [])
main()
"""


@linux
@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_layout_can_be_stopped(tmp_path, stop):
    def graphviz():
        for maps in Path("/proc").glob("[0-9]*/maps"):
            try:
                if (maps.parent / "cwd").readlink() == tmp_path and "graphviz" in maps.read_text():
                    return True
            except OSError:
                continue
        return False

    command = [sys.executable, "-c", TANGLE, "graph", *MODEL, "-o", "page.html"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            while process.poll() is None and not graphviz():
                time.sleep(0.1)
            time.sleep(1)
            process.send_signal(stop)
            assert process.communicate(timeout=30)[1].strip() == "graphrt: interrupted"
        finally:
            process.kill()
    assert process.returncode == 130 and not graphviz() and not list(tmp_path.iterdir())
