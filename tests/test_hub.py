"""Finding and downloading models, with the real client and a small hub on the loopback address."""

import contextlib
import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest
from fixtures import MODELS
from huggingface_hub import constants, hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError

from graphrt.errors import InputError, ModelError
from graphrt.formats import download
from graphrt.formats.checkpoint import Checkpoint
from graphrt.formats.hub import locate

NAME = "tiny/sentence-dense"
COMMIT = "c0ffee00" * 5
CLUTTER = ["README.md", "pytorch_model.bin", "onnx/config.json", "onnx/model.onnx"]
REFUSALS = {"tiny/gated": (403, "GatedRepo"), "tiny/unknown": (404, "RepoNotFound")}


def files_in(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def made_up(**files):
    """Each file's name has __ for a slash, and ends in .json."""
    return {f"{x.replace('__', '/')}.json": json.dumps(y).encode() for x, y in files.items()}


def modules(**paths):
    return [{"type": f"sentence_transformers.models.{x}", "path": y} for x, y in paths.items()]


ADAPTER = made_up(adapter_config={}) | {"adapter_model.safetensors": b"a"}
MADE_UP = {
    "adapter": ADAPTER,
    "pickled-adapter": made_up(adapter_config={}) | {"adapter_model.bin": b"a"},
    "adapted": files_in(MODELS / "sentence-dense") | ADAPTER,
    "adapted-classifier": files_in(MODELS / "bert-classifier") | ADAPTER,
    "named": made_up(config={"transformers_weights": "w[1].safetensors"})
    | {"w[1].safetensors": b"w"},
    "named-shards": made_up(config={"transformers_weights": "w.safetensors.index.json"})
    | {
        "w.safetensors.index.json": b'{"weight_map": {"x": "a.safetensors"}}',
        "a.safetensors": b"a",
    },
    "folders": made_up(
        modules=modules(Transformer="encoder", Pooling="./pool/", Dense="heads/my dense"),
        encoder__config={},
        encoder__tokenizer={},
        pool__config={},
    )
    | {"encoder/model.safetensors": b"e", "heads/my dense/config.json": b"{}"}
    | {"heads/my dense/pytorch_model.bin": b"d"},
}


def digest(content):
    return hashlib.sha1(content).hexdigest()


class Hub(BaseHTTPRequestHandler):
    """Serves each fixture folder as tiny/<folder>."""

    def do_GET(self):
        self.server.requests.append((self.path, self.headers["User-Agent"]))
        path = unquote(self.path.partition("?")[0]).removeprefix("/api/models")
        _, owner, model, route, revision, *file = path.split("/")
        if model == "silent":
            return self.server.closing.wait()
        if mishap := self.server.mishaps.pop(route, None):
            return None if mishap == "dropped" else self.reply(b"", mishap)
        if refusal := REFUSALS.get(f"{owner}/{model}"):
            return self.reply(b"", *refusal)
        if revision not in ("main", self.server.commit):
            return self.reply(b"", 404, "RevisionNotFound")
        files = dict.fromkeys(CLUTTER, b"unused") | (MADE_UP.get(model) or files_in(MODELS / model))
        if route == "resolve" and "/".join(file) not in files:
            return self.reply(b"", 404, "EntryNotFound")
        if route == "resolve":
            return self.reply(files["/".join(file)])
        info = {
            "id": NAME,
            "sha": self.server.commit,
            "siblings": [{"rfilename": name} for name in files],
        }
        tree = [
            {"type": "file", "path": name, "size": len(content), "oid": digest(content)}
            for name, content in files.items()
        ]
        return self.reply(json.dumps(tree if route == "tree" else info).encode())

    do_HEAD = do_GET

    def reply(self, body, status=200, error=""):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", digest(body))
        self.send_header("X-Repo-Commit", self.server.commit)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.closing = [], threading.Event()
        server.mishaps, server.commit = {}, COMMIT
        address = f"http://127.0.0.1:{server.server_port}"
        # The client read its environment on import, so its settings are replaced instead.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.mark.parametrize(
    "model", ["sentence-dense", "sentence-old-dense", "bert-sharded", "bert-classifier"]
)
def test_only_what_is_needed_is_downloaded(hub, model):
    assert files_in(locate(f"tiny/{model}")) == files_in(MODELS / model)


def test_downloads_report_nothing_about_the_user(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    locate(NAME)
    fields = {field.split("/")[0] for _, agent in hub.requests for field in agent.split("; ")}
    assert fields <= {"unknown", "hf_hub", "python"}


def test_a_cached_model_needs_neither_the_network_nor_the_client(hub):
    folder = locate(NAME)
    hub.requests.clear()
    assert locate(NAME) == locate(NAME, COMMIT) == folder
    assert not hub.requests
    script = (
        f"import sys; sys.modules['huggingface_hub'] = None\nimport graphrt; graphrt.load({NAME!r})"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("listed", [False, True], ids=["file by file", "by pattern"])
def test_a_partly_cached_model_is_completed_or_refused(hub, listed, tmp_path, monkeypatch):
    plain = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    for file in plain:
        hf_hub_download(NAME, file, cache_dir=tmp_path)
    if listed:
        snapshot_download(NAME, allow_patterns=plain, cache_dir=tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="nor fully cached"):
        Checkpoint.read(locate(NAME))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert Checkpoint.read(locate(NAME)).sentence.pooling == ("max",)


@pytest.mark.parametrize("model", MADE_UP)
def test_adapters_and_files_that_others_name_are_downloaded(hub, model):
    assert files_in(locate(f"tiny/{model}")) == MADE_UP[model]


def fetch_as_others_do(name, files, cache):
    """One file at a time, which leaves no listing, but a record of each that does not exist."""
    for file in files:
        with contextlib.suppress(EntryNotFoundError):
            hf_hub_download(name, file, cache_dir=cache)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("model", "more"),
    [
        ("sentence-dense", ["adapter_config.json"]),
        ("sentence-dense", ["README.md"]),  # Through a mirror, nothing is recorded as absent.
        ("bert-sharded", ["adapter_config.json", "modules.json", "added_tokens.json"]),
    ],
)
def test_what_another_library_downloaded_needs_no_network(hub, tmp_path, model, more):
    fetch_as_others_do(f"tiny/{model}", [*files_in(MODELS / model), *more], tmp_path)
    hub.requests.clear()
    assert files_in(locate(f"tiny/{model}")).items() >= files_in(MODELS / model).items()
    assert not hub.requests


@pytest.mark.parametrize(
    ("model", "lacking"),
    [
        ("sentence-dense", "modules.json"),
        ("sentence-dense", "1_Pooling/config.json"),
        ("sentence-dense", "2_Dense/model.safetensors"),
        ("sentence-dense", "sentence_bert_config.json"),
        ("sentence-dense", "config_sentence_transformers.json"),
        ("sentence-dense", "tokenizer_config.json"),
        ("adapted", "adapter_model.safetensors"),
        ("named-shards", "a.safetensors"),
    ],
)
def test_a_file_that_may_matter_is_named_or_fetched(hub, tmp_path, monkeypatch, model, lacking):
    files = MADE_UP.get(model) or files_in(MODELS / model)
    fetch_as_others_do(f"tiny/{model}", files.keys() - {lacking}, tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match=f": {lacking} is not in the cache"):
        locate(f"tiny/{model}")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert files_in(locate(f"tiny/{model}")) == files


def test_a_classifier_opens_as_transformers_left_it_until_the_hub_can_be_asked(
    hub, tmp_path, monkeypatch
):
    name, plain = "tiny/adapted-classifier", files_in(MODELS / "bert-classifier")
    fetch_as_others_do(name, plain, tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.warns(UserWarning, match=r"whether it also has adapter_config\.json"):
        assert files_in(locate(name)) == plain
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert files_in(locate(name)) == plain | ADAPTER


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("model", ["bert-sharded", "sentence-dense", "bert-classifier"])
def test_another_user_needs_only_the_files_that_all_may_read(hub, tmp_path, monkeypatch, model):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "theirs"))
    before = os.umask(0o022)
    try:
        locate(f"tiny/{model}")
    finally:
        os.umask(before)
    shutil.copytree(
        tmp_path / "theirs",
        tmp_path / "readable",
        symlinks=True,
        ignore=lambda top, names: [x for x in names if not Path(top, x).stat().st_mode & 0o004],
    )
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "readable"))
    hub.requests.clear()
    assert files_in(locate(f"tiny/{model}")) == files_in(MODELS / model)
    assert not hub.requests


def test_a_branch_that_another_library_moved_is_followed(hub, tmp_path):
    assert locate(NAME).name == COMMIT
    hub.commit = "decaf000" * 5
    assert locate(NAME).name == COMMIT
    hf_hub_download(NAME, "config.json", cache_dir=tmp_path)
    assert locate(NAME).name == hub.commit


@pytest.mark.parametrize("mishap", [503, "dropped"])
@pytest.mark.parametrize("route", ["revision", "tree", "resolve"])
def test_a_passing_failure_is_retried(hub, monkeypatch, route, mishap):
    monkeypatch.setattr("time.sleep", lambda _: None)
    hub.mishaps[route] = mishap
    assert files_in(locate(NAME)) == files_in(MODELS / "sentence-dense")
    assert not hub.mishaps


@pytest.mark.parametrize("closed", [False, True])
def test_a_download_needs_no_stderr(hub, monkeypatch, closed):
    with Path(os.devnull).open("w") as stream:
        monkeypatch.setattr(sys, "stderr", stream if closed else None)
    assert files_in(locate(NAME)) == files_in(MODELS / "sentence-dense")


def test_a_user_with_no_home_is_told_what_to_set(monkeypatch):
    for name in ("HOME", "HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pytest.importorskip("pwd"), "getpwuid", {}.__getitem__)
    with pytest.raises(ModelError, match="set HF_HOME"):
        locate(NAME)


def test_a_cut_cached_file_is_named_with_a_remedy_that_works(hub):
    file = (locate("tiny/bert-classifier") / "vocab.txt").resolve()
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(ModelError, match=r"vocab\.txt is cut short") as raised:
        locate("tiny/bert-classifier")
    assert f"delete {file} " in str(raised.value)
    file.unlink()
    assert files_in(locate("tiny/bert-classifier")) == files_in(MODELS / "bert-classifier")


@pytest.mark.parametrize(
    ("name", "revision", "cause"),
    [
        ("tiny/unknown", None, "check the spelling"),
        ("tiny/gated", None, "is gated"),
        ("tiny/no-files", None, "no config.json"),
        (NAME, "v9", "no revision 'v9'"),
    ],
)
def test_refusals_are_explained(hub, name, revision, cause):
    with pytest.raises(ModelError, match=cause) as raised:
        locate(name, revision)
    assert name in str(raised.value)
    assert "\n" not in str(raised.value)


def test_a_silent_server_is_given_up_on(hub, monkeypatch):
    monkeypatch.setattr(download, "_SILENCE_SECONDS", 0.2)
    with pytest.raises(ModelError, match="connection"):
        locate("tiny/silent")


def test_local_paths_never_reach_the_hub(hub, monkeypatch):
    monkeypatch.chdir(MODELS)
    assert locate("bert").samefile(MODELS / "bert")
    assert locate("bert").is_absolute()
    assert locate("bert/config.json").is_file()
    for missing in ("./absent", "a/b/c", "nul\0", Path("absent")):
        with pytest.raises(ModelError, match="no folder"):
            locate(missing)
    for arguments in [("",), (None,), (b"bert",), ("bert", 3), ("bert", "v2")]:
        with pytest.raises(InputError):
            locate(*arguments)
    assert not hub.requests


@pytest.mark.hub
def test_a_real_model_comes_with_its_modules():
    sentence = Checkpoint.read(locate("sentence-transformers/all-MiniLM-L6-v2")).sentence
    assert (sentence.pooling, len(sentence.modules), sentence.max_length) == (("mean",), 1, 256)
