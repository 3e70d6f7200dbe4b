"""No damaged file crashes, hangs or reads out of bounds. mutants.py can run for longer."""

import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import pytest

from graphrt.graph import saved
from graphrt.graph.op import REGISTRY, is_foreign

COUNTS = {"grt": 12, "graph": 12, "gguf": 12, "ggml": 12, "pickle": 30}


def fuzz(reader, *options):
    command = [sys.executable, Path(__file__).with_name("mutants.py"), reader, *map(str, options)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    _, refused, ran, _ = map(int, re.findall(r"\d+", result.stdout))
    assert refused and ran


@pytest.mark.parametrize("reader", COUNTS)
def test_mutants_are_refused_or_run(reader):
    fuzz(reader, "--short", "--count", COUNTS[reader])


def test_every_attribute_that_a_file_can_set_is_checked():
    kinds = [kind for kind in REGISTRY.values() if kind.version and not is_foreign(kind)]
    assert {field.type for kind in kinds for field in dataclasses.fields(kind)} == set(saved._SUITS)
