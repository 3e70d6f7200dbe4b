"""No damaged file crashes, hangs or reads out of bounds. mutants.py can run for longer."""

import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import pytest

from graphrt.graph import saved
from graphrt.graph.op import REGISTRY, is_foreign

COUNTS = {"grt": 24, "graph": 24, "gguf": 40, "ggml": 40, "pickle": 60}


@pytest.mark.sampled(1)
@pytest.mark.parametrize("reader", COUNTS)
def test_mutants_are_refused_or_run(reader):
    script, count = Path(__file__).with_name("mutants.py"), str(COUNTS[reader])
    command = [sys.executable, script, reader, "--short", "--count", count]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    _, refused, ran, _ = map(int, re.findall(r"\d+", result.stdout))
    assert refused and ran


def test_every_attribute_that_a_file_can_set_is_checked():
    kinds = [kind for kind in REGISTRY.values() if kind.version and not is_foreign(kind)]
    assert {field.type for kind in kinds for field in dataclasses.fields(kind)} == set(saved._SUITS)
