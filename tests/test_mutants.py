"""No damaged file crashes, hangs or reads out of bounds. GRAPHRT_TEST_MUTANTS sets how many."""

import dataclasses
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from fixtures import MODELS
from foreign import ggml_file

from graphrt.graph import saved
from graphrt.graph.op import REGISTRY, is_foreign

HERE = Path(__file__).parent


@pytest.mark.parametrize("name", ["released/version-1.grt", "gguf/bert-q4_0.gguf", "model.bin"])
def test_mutants_are_refused_or_run(name, tmp_path):
    if (path := tmp_path / Path(name).name).suffix == ".bin":
        ggml_file(MODELS / "distilbert-classifier", path, "distilbert.", "q4_1", old=True)
    else:
        shutil.copy(HERE / "fixtures" / name, path)
    count = os.environ.get("GRAPHRT_TEST_MUTANTS", "60")
    command = [sys.executable, HERE / "mutants.py", path, count]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-200:] + result.stderr


def test_every_attribute_that_a_file_can_set_is_checked():
    kinds = [kind for kind in REGISTRY.values() if kind.version and not is_foreign(kind)]
    assert {field.type for kind in kinds for field in dataclasses.fields(kind)} == set(saved._SUITS)
