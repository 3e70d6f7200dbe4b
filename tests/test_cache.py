"""The cache may save time, and may never change an answer."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import zipfile
import zipimport
from pathlib import Path

import numpy as np
import pytest
from fixtures import MODELS, reference
from safetensors.numpy import load_file, save

import graphrt as rt
from graphrt.graph.op import op
from graphrt.models.bert import bert
from graphrt.ops.kinds import Elementwise
from graphrt.runtime import cache, compiler

WANTED = reference("bert")
TEXT, VECTOR = WANTED.texts[1], WANTED.embeddings[1]
MINE = f"my-{'0' * 64}.program-notes"
posix = pytest.mark.skipif(os.name != "posix", reason="uses Unix permissions")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHRT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch):
    """Grows by one each time that code is generated."""
    calls, generate = [], compiler.generate
    monkeypatch.setattr(compiler, "generate", lambda *args: calls.append(1) or generate(*args))
    return calls


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(WANTED.model, tmp_path / "model")


def embed(model=WANTED.model, precision="f32"):
    return rt.load(model, precision=precision).embed(TEXT)


def spawn(script="", **options):
    code = f"import graphrt as rt; print(rt.load({str(WANTED.model)!r}).embed({TEXT!r}).tolist())"
    return subprocess.Popen(
        [sys.executable, "-c", code + script], stdout=subprocess.PIPE, **options
    )


def answer(process):
    first, *rest = process.communicate(timeout=120)[0].decode().splitlines()
    assert process.returncode == 0
    return np.array(json.loads(first)), *rest


@pytest.mark.parametrize("precision", ["f32", "int16", "int8"])
def test_a_warm_load_compiles_nothing_and_gives_the_same_bits(compiles, precision):
    cold, count = embed(precision=precision), len(compiles)
    np.testing.assert_array_equal(embed(precision=precision), cold)
    assert len(compiles) == count > 0


def test_a_warm_start_does_not_import_the_compiler():
    heavy = "{'networkx', 'graphrt.simd.module', 'huggingface_hub', 'graphrt.passes.fuse'}"
    script = f"; import sys; print(sorted({heavy} & set(sys.modules)))"
    assert answer(spawn(script))[1] == "['graphrt.passes.fuse', 'graphrt.simd.module']"
    assert answer(spawn(script))[1] == "[]"


@pytest.mark.slow
def test_precisions_targets_and_tasks_have_entries_of_their_own(monkeypatch):
    embed(), embed(precision="int16"), rt.load(WANTED.model).hidden_states(TEXT)
    monkeypatch.setenv("GRAPHRT_TARGET", "baseline")
    embed()
    assert len(cache.entries()) == 3 + (len(rt.simd.targets.host_targets()) > 1)


def test_changed_weights_are_seen_though_size_inode_and_time_stay(copy, monkeypatch):
    file = copy / "model.safetensors"
    tensors = load_file(file)
    file.write_bytes(save(tensors))
    before, status = embed(copy), file.stat()
    tensors["encoder.layer.0.output.dense.weight"] *= -1
    file.write_bytes(save(tensors))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert (file.stat().st_size, file.stat().st_ino) == (status.st_size, status.st_ino)
    after = embed(copy)
    monkeypatch.setenv("GRAPHRT_CACHE_MIB", "0")
    assert (after == embed(copy)).all() and abs(after - before).max() > 0.01


def rewrite_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def test_a_changed_config_is_seen(copy):
    embed(copy)
    rewrite_config(copy, hidden_act="relu")
    assert abs(embed(copy) - VECTOR).max() > 1e-3


@pytest.mark.parametrize("kind", ["number", "array", "op"])
def test_a_changed_builder_is_seen(copy, kind):
    rewrite_config(copy, model_type="variant")
    for shift in (1.0, 2.0):

        @op("shift")
        class Shift(Elementwise):
            def emit(self, k, x, shift=shift):
                return x + shift

        @rt.architecture("variant")
        def variant(cfg, w, text, shift=shift, Shift=Shift):
            x = bert(cfg, w, text)
            return {"number": x + shift, "array": x + np.full(1, shift), "op": Shift()(x)}[kind]

        np.testing.assert_allclose(embed(copy), VECTOR + shift, atol=1e-5)


@pytest.mark.slow
def test_a_changed_graphrt_is_seen(tmp_path):
    package = shutil.copytree(Path(rt.__file__).parent, tmp_path / "graphrt")
    before = answer(spawn(cwd=tmp_path))[0]
    source = package / "ops" / "functions.py"
    source.write_text(source.read_text().replace("k.max(0, x))", "k.max(0, x * 2))"))
    assert abs(answer(spawn(cwd=tmp_path))[0] - before).max() > 0.01


def test_a_zip_is_known_by_its_modules_and_a_frozen_program_is_not_cached(tmp_path, monkeypatch):
    def digest(extra):
        with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
            for file in (package := Path(rt.__file__).parent).rglob("*.py"):
                source = file.read_bytes() + extra * (file.name == "functions.py")
                archive.writestr(str(file.relative_to(package.parent)), source)
        monkeypatch.setattr(cache, "__file__", str(tmp_path / "app.zip/graphrt/runtime/cache.py"))
        monkeypatch.setitem(sys.modules, "graphrt", imported_from(tmp_path / "app.zip"))
        return cache._own_code()

    def imported_from(archive):
        (importer := zipimport.zipimporter(str(archive))).invalidate_caches()
        return importlib.util.module_from_spec(importer.find_spec("graphrt"))

    assert digest(b"") == cache._OWN_CODE
    assert digest(b"\n") not in (None, cache._OWN_CODE)
    monkeypatch.undo()
    monkeypatch.setenv("GRAPHRT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    monkeypatch.setattr(cache, "_OWN_CODE", cache._own_code())
    np.testing.assert_allclose(embed(), VECTOR, atol=1e-4)
    assert not cache.entries()


def flip(data, position):
    return data[:position] + bytes([data[position] ^ 0x40]) + data[position:][1:]


DAMAGE = {
    "empty": lambda data: b"",
    "cut in the header": lambda data: data[:100],
    "cut in the weights": lambda data: data[:-100],
    "length": lambda data: flip(data, 39),
    "code": lambda data: flip(data, 2000),
    "weights": lambda data: flip(data, len(data) - 3000),
    "zeroed": lambda data: data[:-9000] + bytes(9000),
}


@pytest.mark.parametrize("how", DAMAGE)
def test_a_damaged_entry_is_replaced(folder, how):
    expected = embed()
    (entry,) = folder.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(DAMAGE[how](whole))
    np.testing.assert_array_equal(embed(), expected)
    assert entry.read_bytes() == whole


@posix
def test_entries_are_private_and_one_that_others_could_write_is_not_run(folder, compiles):
    embed()
    (entry,) = folder.iterdir()
    assert (folder.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)
    entry.chmod(0o666)
    embed()
    assert len(compiles) == 2 and entry.stat().st_mode & 0o777 == 0o600


@posix
def test_an_entry_cut_while_in_use_is_an_error_and_a_link_is_not_written_through(folder, tmp_path):
    embed()
    model, (entry,) = rt.load(WANTED.model, precision="f32"), folder.iterdir()
    model.embed(TEXT)
    entry.write_bytes(b"")
    with pytest.raises(rt.ModelError, match="cut while in use"):
        model.embed(TEXT)
    (mine := tmp_path / "mine").write_text("precious")
    entry.unlink()
    entry.symlink_to(mine)
    np.testing.assert_allclose(embed(), VECTOR, atol=2e-5)
    assert mine.read_text() == "precious"


def test_a_user_with_no_home_runs_uncached(monkeypatch):
    monkeypatch.setenv("GRAPHRT_CACHE", "~no-such-user/cache")
    np.testing.assert_allclose(embed(), VECTOR, atol=2e-5)


@pytest.mark.slow
def test_processes_may_race(folder, compiles):
    for process in [spawn() for _ in range(3)]:
        np.testing.assert_allclose(answer(process)[0], VECTOR, atol=3e-3)
    embed(precision="auto")
    assert len(list(folder.iterdir())) == 1 and not compiles


@posix
def test_a_home_that_cannot_be_written_costs_only_time(tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.mkdir()
    (home / ".cache").touch()  # Permissions alone would not stop root.
    home.chmod(0o555)
    monkeypatch.delenv("GRAPHRT_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(home))
    np.testing.assert_allclose(embed(), VECTOR, atol=2e-5)
    assert cache.folder().is_relative_to(home) and not cache.entries()


def test_the_least_recently_used_entries_go_first(monkeypatch, compiles):
    models = [MODELS / name for name in ("bert", "bert-f16", "bert-bf16")]
    embed(models[0]), embed(models[1]), embed(models[0])
    room = int(sum(entry.size for entry in cache.entries()) * 1.3)
    monkeypatch.setattr(cache, "limit", lambda: room)
    embed(models[2]), embed(models[0])
    assert len(compiles) == 3 and len(cache.entries()) == 2


def test_the_command_shows_and_clears_only_its_own_files(folder):
    def command(*arguments):
        return subprocess.check_output([sys.executable, "-m", "graphrt", "cache", *arguments])

    embed()
    model = rt.load(WANTED.model, precision="f32")
    before = model.embed(TEXT)
    (folder / MINE).write_text("mine")
    assert b"bert: embedding, f32" in command()
    assert b"embedding" not in command("clear")
    assert [path.name for path in folder.iterdir()] == [MINE]
    np.testing.assert_array_equal(model.embed(TEXT), before)
