"""Weights and sentence-transformers settings, from good folders and from damaged ones."""

import gc
import io
import json
import os
import pickle
import random
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from fixtures import MODELS
from fixtures.changes import copy_with_changes
from safetensors.numpy import load_file, save_file

import graphrt as rt
from graphrt.errors import ModelError
from graphrt.formats.checkpoint import Checkpoint
from graphrt.formats.sentence import POOLING_MODES, Dense, Normalize, SentenceSettings
from graphrt.formats.tensors import Tensors
from graphrt.tasks.blueprint import Blueprint

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
OPTIONS = "sentence_bert_config.json"
MODEL_CONFIG = "config_sentence_transformers.json"
posix_only = pytest.mark.skipif(os.name != "posix", reason="Windows locks mapped files")


def sentence(name):
    return Checkpoint.read(MODELS / name).sentence


def modules(*kinds):
    """A modules.json. Kinds with no package are sentence-transformers' own."""
    paths = ["", "1_Pooling", "2_Other"]
    types = [kind if "." in kind else f"sentence_transformers.models.{kind}" for kind in kinds]
    entries = [{"type": kind, "path": path} for kind, path in zip(types, paths, strict=False)]
    return {"modules.json": json.dumps(entries)}


@pytest.mark.parametrize(
    ("name", "dtype"), [("bert", "f32"), ("bert-sharded", "f32"), ("bert-f16", "f16")]
)
def test_tensors_are_read_only_views_of_what_was_saved(name, dtype):
    files = (MODELS / name).glob("*.safetensors")
    expected = {key: array for file in files for key, array in load_file(file).items()}
    tensors = Tensors.read(MODELS / name)
    assert tensors.keys() == expected.keys()
    for key, stored in tensors.items():
        np.testing.assert_array_equal(stored.array, expected[key], strict=True)
        assert stored.dtype == dtype
        assert not stored.array.flags.writeable
        assert np.shares_memory(stored.array, tensors[key].array)


def test_bf16_comes_as_its_bits():
    array, dtype, *_ = Tensors.read(MODELS / "bert-bf16")["embeddings.LayerNorm.weight"]
    assert (dtype, array.dtype) == ("bf16", np.uint16)
    assert (array.astype(np.uint32) << 16).view(np.float32).mean() == pytest.approx(1, abs=0.2)


def test_gamma_and_beta_have_their_modern_names():
    tensors = Tensors.read(MODELS / "bert-classifier")
    saved = load_file(MODELS / "bert-classifier" / WEIGHTS)
    norm = "bert.embeddings.LayerNorm"
    np.testing.assert_array_equal(tensors[f"{norm}.weight"].array, saved[f"{norm}.gamma"])
    np.testing.assert_array_equal(tensors[f"{norm}.bias"].array, saved[f"{norm}.beta"])


def test_tied_tensors_resolve(tmp_path):
    metadata = {"format": "pt", "decoder.weight": "table.weight"}
    save_file({"table.weight": np.eye(3, dtype=np.float32)}, tmp_path / WEIGHTS, metadata)
    tensors = Tensors.read(tmp_path)
    assert set(tensors) == {"table.weight", "decoder.weight"}
    np.testing.assert_array_equal(tensors["decoder.weight"].array, np.eye(3))


def test_missing_and_integer_tensors_fail_only_when_asked_for():
    tensors = Tensors.read(MODELS / "bert-classifier")
    assert tensors.get("absent.weight") is None
    with pytest.raises(ModelError, match=r"^the weights .* no tensor absent\.weight"):
        tensors["absent.weight"]
    with pytest.raises(ModelError, match=r"position_ids .* is i64"):
        tensors["bert.embeddings.position_ids"]


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_cut_file_is_named(kept, tmp_path):
    (tmp_path / WEIGHTS).write_bytes((MODELS / "bert" / WEIGHTS).read_bytes()[:kept])
    with pytest.raises(ModelError, match=r"model\.safetensors .* again"):
        Tensors.read(tmp_path)


@posix_only
@pytest.mark.parametrize("file", [WEIGHTS, f"2_Dense/{WEIGHTS}"])
@pytest.mark.parametrize("kept", [100, None], ids=["truncated", "rewritten"])
def test_verify_notices_changes_in_place(file, kept, tmp_path):
    folder = shutil.copytree(MODELS / "sentence-dense", tmp_path / "model")
    blueprint = Blueprint.open(folder)
    blueprint.verify()
    (folder / file).write_bytes((folder / file).read_bytes()[:kept])
    with pytest.raises(ModelError, match=f"{file} was changed"):
        blueprint.verify()


@posix_only
def test_replacing_or_deleting_files_is_harmless(tmp_path):
    folder = shutil.copytree(MODELS / "bert", tmp_path / "model")
    checkpoint = Checkpoint.read(folder)
    (folder / "config.json").replace(folder / WEIGHTS)
    checkpoint.files[0].verify()
    shutil.rmtree(folder)
    checkpoint.files[0].verify()
    expected = load_file(MODELS / "bert" / WEIGHTS)["pooler.dense.bias"]
    np.testing.assert_array_equal(checkpoint.tensors["pooler.dense.bias"].array, expected)


@posix_only
def test_repeated_loads_leak_no_descriptors():
    gc.collect()
    before = len(list(Path("/dev/fd").iterdir()))
    for _ in range(20):
        dict(Checkpoint.read(MODELS / "bert-sharded").tensors)
    assert len(list(Path("/dev/fd").iterdir())) == before


def test_a_plain_folder_is_mean_pooled():
    checkpoint = Checkpoint.read(MODELS / "bert")
    assert checkpoint.settings.values["model_type"] == "bert"
    assert (checkpoint.sentence.pooling, checkpoint.sentence.modules) == (("mean",), ())


def test_a_cross_encoder_opens_like_a_plain_folder():
    assert sentence("cross-encoder") == SentenceSettings(
        MODELS / "cross-encoder",
        activation="torch.nn.modules.activation.Sigmoid",
        kind="CrossEncoder",
    )


def test_the_old_layout():
    assert sentence("sentence-old") == SentenceSettings(
        MODELS / "sentence-old", modules=(Normalize(),), max_length=24, kind="SentenceTransformer"
    )
    checkpoint = Checkpoint.read(MODELS / "sentence-old-dense")
    settings = checkpoint.sentence
    assert checkpoint.settings.path.parent == MODELS / "sentence-old-dense" / "0_Transformer"
    assert (settings.pooling, settings.lower_case, settings.max_length) == (POOLING_MODES, True, 32)
    assert settings.modules[0].activation == "tanh"
    assert settings.modules[0].tensors["linear.weight"].array.shape == (20, 96)


def test_options_named_after_the_architecture_are_found(tmp_path):
    changes = {OPTIONS: None, "sentence_roberta_config.json": {"max_seq_length": 9}}
    folder = copy_with_changes(MODELS / "sentence-old", tmp_path / "model", changes)
    assert Checkpoint.read(folder).sentence.max_length == 9


def test_the_new_layout():
    assert sentence("sentence-prompts") == SentenceSettings(
        MODELS / "sentence-prompts",
        pooling=("lasttoken", "mean", "cls", "weightedmean", "max", "mean_sqrt_len_tokens"),
        include_prompt=False,
        prompts={"query": "the query: ", "document": "a film. "},
        default_prompt_name="query",
        kind="SentenceTransformer",
    )
    assert sentence("sentence-truncated").truncate_dim == 10
    assert [
        (module.activation, module.bias, module.residual) if isinstance(module, Dense) else module
        for module in sentence("sentence-dense").modules
    ] == [
        ("gelu", True, True),
        ("relu", True, True),
        Normalize(),
        ("silu", False, False),
        ("sigmoid", True, False),
        ("identity", True, False),
    ]


@pytest.mark.parametrize(
    ("model", "changes", "cause"),
    [
        ("bert", {"config.json": None}, "config.json is missing"),
        ("bert", {"config.json": "{"}, "config.json"),
        ("bert", {"config.json": "[1]"}, "config.json"),
        ("bert", {WEIGHTS: None, "pytorch_model.bin": ""}, "pytorch_model.bin"),
        ("bert-sharded", {INDEX: {"weight_map": {"a": "gone.safetensors"}}}, "gone.* is missing"),
        ("bert-sharded", {INDEX: {"weight_map": {"a": "../x.safetensors"}}}, "weight_map"),
        ("bert-sharded", {INDEX: {"weight_map": []}}, "weight_map"),
        ("cross-encoder", modules("Transformer", "LogitScore"), "LogitScore"),
        ("sentence-old", modules("Transformer", "Pooling", "LayerNorm"), "LayerNorm"),
        ("sentence-old", modules("Transformer", "mine.Pooling"), "mine.Pooling"),
        ("sentence-old", modules("Transformer"), "declares Transformer;"),
        ("sentence-old", modules(), "declares nothing"),
        ("sentence-old", {"modules.json": "[3]"}, "modules.json"),
        ("sentence-old", {"modules.json": "{}"}, "modules.json"),
        ("sentence-old", {"1_Pooling/config.json": None}, "1_Pooling.config.json is missing"),
        ("sentence-old", {"1_Pooling/config.json": {"pooling_mode": "median"}}, "median"),
        ("sentence-old", {"1_Pooling/config.json": {"pooling_mode": [[]]}}, "pooling_mode"),
        ("sentence-old", {OPTIONS: {"max_seq_length": "long"}}, "max_seq_length"),
        ("sentence-dense", {OPTIONS: {"processing_kwargs": {"text": {}}}}, "processing_kwargs"),
        ("sentence-dense", {OPTIONS: {"transformer_task": "fill-mask"}}, "fill-mask"),
        ("sentence-dense", {OPTIONS: {"modality_config": {"message": {}}}}, "modality_config"),
        ("sentence-dense", {MODEL_CONFIG: {"model_type": "SparseEncoder"}}, "SparseEncoder"),
        ("sentence-dense", {MODEL_CONFIG: {"default_prompt_name": "x"}}, "default_prompt_name"),
        ("sentence-dense", {MODEL_CONFIG: {"prompts": {"query": 3}}}, "query"),
        ("sentence-dense", {MODEL_CONFIG: {"truncate_dim": 0}}, "truncate_dim"),
        ("sentence-dense", {f"2_Dense/{WEIGHTS}": None}, f"2_Dense.{WEIGHTS} is missing"),
        ("sentence-dense", {"2_Dense/config.json": {"activation_function": "torch.nn.ELU"}}, "ELU"),
        (
            "sentence-dense",
            {"4_Normalize/config.json": {"module_input_name": "token_embeddings"}},
            "token_embeddings",
        ),
    ],
)
def test_what_cannot_be_computed_is_refused(model, changes, cause, tmp_path):
    with pytest.raises(ModelError, match=cause) as raised:
        Checkpoint.read(copy_with_changes(MODELS / model, tmp_path / "model", changes))
    assert "\n" not in str(raised.value)


class Sly:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


def test_a_pickle_that_names_code_is_refused_and_not_run(tmp_path):
    folder = copy_with_changes(MODELS / "bert-pickled", tmp_path / "model", {})
    sly = pickle.dumps({"weight": Sly(str(tmp_path / "ran"))}, protocol=2)
    with zipfile.ZipFile(zipped := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", sly)
    for content in (sly, zipped.getvalue()):
        (folder / "pytorch_model.bin").write_bytes(content)
        with pytest.raises(rt.ModelError, match=r"pytorch_model.bin asks to run _?io.open"):
            rt.load(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["bert-pickled", "bert-pickled-old"])
def test_a_damaged_pickle_gives_an_error_or_tensors_inside_its_file(tmp_path, name):
    folder = copy_with_changes(MODELS / name, tmp_path / "model", {})
    path, rng, refused = min(folder.glob("*.bin")), random.Random(0), 0
    whole = path.read_bytes()
    for trial in range(150):
        damaged = bytearray(whole[: rng.randrange(len(whole))] if trial % 5 == 0 else whole)
        damaged[rng.randrange(min(len(damaged), 3000))] = rng.randrange(256)
        path.unlink()
        path.write_bytes(damaged)
        try:
            tensors = Tensors.read(folder)
            assert all(tensors[x].array.nbytes <= len(whole) for x in tensors if "_ids" not in x)
        except rt.ModelError:
            refused += 1
    assert refused > 50
