import io
import os
import signal
import sys

import pytest

from graphrt.cli.main import main
from graphrt.simd.targets import host_targets

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["GRAPHRT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(params=[target.name for target in host_targets()])
def target(request, monkeypatch):
    """Runs a test once for each instruction set that this CPU has."""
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
