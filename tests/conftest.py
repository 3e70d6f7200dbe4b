import gc
import hashlib
import io
import os
import signal
import sys

import pytest
from thinning import EXHAUSTIVE, SEED, quick_set

from graphrt.cli.main import main
from graphrt.files import replacing
from graphrt.simd.module import Module
from graphrt.simd.targets import host_targets

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # And nohup this, for every process that tests start.
gc.set_threshold(50_000)  # Or collecting takes a fifth of the time of generating code.


@pytest.hookimpl(trylast=True)  # So that it samples what -k and -m have left.
def pytest_collection_modifyitems(config, items):
    if not EXHAUSTIVE:
        kept = quick_set(items)
        config.hook.pytest_deselected(items=[x for x in items if x not in kept])
        items[:] = [x for x in items if x in kept]


def pytest_terminal_summary(terminalreporter):
    if not EXHAUSTIVE:
        terminalreporter.write_line(
            f"The quick set, with GRAPHRT_TEST_SEED={SEED}. GRAPHRT_TEST_ALL=1 runs every test."
        )


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory, worker_id):
    """One for each run, which its workers share."""
    own = tmp_path_factory.getbasetemp()
    cache = (own if worker_id == "master" else own.parent) / "cache"
    os.environ["GRAPHRT_CACHE"] = str(cache)
    return cache


@pytest.fixture(scope="session", autouse=True)
def remembered_object_code(private_cache):
    """Many tests generate the very same IR, and LLVM takes most of their time."""
    compile_anew, folder = Module.object_code, private_cache.with_name("objects")
    folder.mkdir(exist_ok=True)

    def object_code(module):
        # Targets that differ only in VNNI share whatever code has no use for it.
        text, target = str(module), module.target
        features = [name for name in target.features if "vnni" not in name or "vpdp" in text]
        key = f"{target.arch} {target.cpu} {features} {text}"
        path = folder / hashlib.sha256(key.encode()).hexdigest()
        if not path.exists():
            code = compile_anew(module)
            with replacing(path) as draft:
                draft.write_bytes(code)
        return path.read_bytes()

    Module.object_code = object_code


@pytest.fixture(scope="session", autouse=True)
def host_python():
    if python := os.environ.get("GRAPHRT_TEST_HOST_PYTHON"):
        from native_compiler import delegate

        delegate(python)


@pytest.fixture(params=[target.name for target in host_targets()])
def target(request, monkeypatch):
    """Runs a test on each instruction set that this CPU has; in the quick set, on a sample."""
    monkeypatch.setenv("GRAPHRT_TARGET", request.param)
    return request.param


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs a command in this process, and gives its status, output and errors."""

    def run(*arguments, stdin=b""):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["graphrt", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        try:
            main()
        except SystemExit as stop:
            return stop.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    return run
