import os

import pytest

from graphrt.simd.targets import host_targets

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(params=[target.name for target in host_targets()])
def target(request, monkeypatch):
    """Runs a test once for each instruction set that this CPU has."""
    monkeypatch.setenv("GRAPHRT_TARGET", request.param)
    return request.param
