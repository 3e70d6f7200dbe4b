import os

import pytest

from graphrt.simd.targets import host_targets

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["GRAPHRT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(params=[target.name for target in host_targets()])
def target(request, monkeypatch):
    """Runs a test once for each instruction set that this CPU has."""
    monkeypatch.setenv("GRAPHRT_TARGET", request.param)
    return request.param
