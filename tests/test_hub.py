"""Finding and downloading models, with the real client and a small hub on the loopback address."""

import hashlib
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from fixtures import MODELS
from huggingface_hub import constants, hf_hub_download, snapshot_download

from graphrt.errors import InputError, ModelError
from graphrt.formats import hub as hub_module
from graphrt.formats.checkpoint import Checkpoint
from graphrt.formats.hub import locate

NAME = "tiny/sentence-dense"
COMMIT = "c0ffee00" * 5
CLUTTER = ["README.md", "pytorch_model.bin", "onnx/config.json", "onnx/model.onnx"]
REFUSALS = {"tiny/gated": (403, "GatedRepo"), "tiny/unknown": (404, "RepoNotFound")}


def files_in(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def digest(content):
    return hashlib.sha1(content).hexdigest()


class Hub(BaseHTTPRequestHandler):
    """Serves each fixture folder as tiny/<folder>."""

    def do_GET(self):
        self.server.requests.append((self.path, self.headers["User-Agent"]))
        path = self.path.partition("?")[0].removeprefix("/api/models")
        _, owner, model, route, revision, *file = path.split("/")
        if model == "silent":
            return self.server.closing.wait()
        if refusal := REFUSALS.get(f"{owner}/{model}"):
            return self.reply(b"", *refusal)
        if revision not in ("main", COMMIT):
            return self.reply(b"", 404, "RevisionNotFound")
        files = files_in(MODELS / model) | dict.fromkeys(CLUTTER, b"unused")
        if route == "resolve":
            return self.reply(files["/".join(file)])
        info = {"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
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
        self.send_header("X-Repo-Commit", COMMIT)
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
        address = f"http://127.0.0.1:{server.server_port}"
        # The client read its environment on import, so its settings are replaced instead.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.mark.parametrize(
    "model", ["sentence-dense", "sentence-old-dense", "bert-sharded", "bert-classifier"]
)
def test_only_what_is_needed_is_downloaded(hub, model):
    assert files_in(locate(f"tiny/{model}")) == files_in(MODELS / model)


def test_downloads_report_nothing_about_the_user(hub):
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
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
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
    monkeypatch.setattr(hub_module, "_SILENCE_SECONDS", 0.2)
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
    for arguments in [("",), (None,), (b"bert",), ("bert", 3)]:
        with pytest.raises(InputError):
            locate(*arguments)
    assert not hub.requests


@pytest.mark.hub
def test_a_real_model_comes_with_its_modules():
    sentence = Checkpoint.read(locate("sentence-transformers/all-MiniLM-L6-v2")).sentence
    assert (sentence.pooling, len(sentence.modules), sentence.max_length) == (("mean",), 1, 256)
