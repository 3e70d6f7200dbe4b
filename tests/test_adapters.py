"""LoRA adapters are merged at load, and give what PEFT gives without merging."""

import json
import shutil

import numpy as np
import pytest
from fixtures import MODELS
from fixtures.changes import CONFIG_IDS, copy_with_changes, sketch_of
from safetensors.numpy import load_file, save_file

import graphrt as rt

ADAPTERS, CONFIG = MODELS.with_name("adapters"), "adapter_config.json"
OUTPUTS = {
    "dora": "hidden", "bare-on-prefixed": "hidden", "classifier": "classify.logits",
    "tagger": "tags", "tied": "logits", "pickled": "logits", "new-head": "classify.logits",
    "resized": "hidden",
}  # fmt: skip


@pytest.fixture(autouse=True)
def beside_the_bases(monkeypatch):
    monkeypatch.chdir(MODELS.parent)


def reference(name):
    return json.loads((ADAPTERS / name / "reference.json").read_text())


def with_base(name, folder):
    """The adapter's files in a copy of its base, which it no longer names."""
    shutil.copytree(
        json.loads((ADAPTERS / name / CONFIG).read_text())["base_model_name_or_path"], folder
    )
    changed = copy_with_changes(
        ADAPTERS / name, folder.with_name("adapter"), {CONFIG: {"base_model_name_or_path": "/gone"}}
    )
    return shutil.copytree(changed, folder, dirs_exist_ok=True)


@pytest.mark.parametrize("beside", [False, True])
@pytest.mark.parametrize("name", OUTPUTS)
def test_an_adapter_gives_pefts_result(name, beside, tmp_path):
    graph = rt.load(with_base(name, tmp_path / "model") if beside else ADAPTERS / name).graph
    given = {"ids": CONFIG_IDS, "source": CONFIG_IDS, "segments": [0] * len(CONFIG_IDS)}
    output = graph.outputs[x] if (x := OUTPUTS[name]) in graph.outputs else graph.names[x]
    inputs = {key: ids for key, ids in given.items() if key in graph.inputs}
    found = rt.interpret(graph.with_outputs({"y": output}), **inputs)["y"]
    np.testing.assert_allclose(sketch_of(found), reference(name)["sketch"], atol=2e-5)


def test_a_sentence_adapter_embeds_converts_and_is_not_confused_with_its_base(tmp_path):
    wanted = reference("sentence")
    base = rt.load(MODELS / "sentence-old", precision="f32").embed(wanted["texts"])
    assert abs(base - wanted["vectors"]).max() > 0.01
    # With none of sentence-transformers' files, it is pooled as its base is.
    bare = tmp_path / "bare"
    shutil.copytree(
        ADAPTERS / "sentence",
        bare,
        ignore=lambda _, names: [x for x in names if "adapter_" not in x],
    )
    rt.convert(bare, tmp_path / "merged.grt", "f32")
    for model in (ADAPTERS / "sentence", bare, tmp_path / "merged.grt"):
        found = rt.load(model, precision="f32").embed(wanted["texts"])
        np.testing.assert_allclose(found, wanted["vectors"], atol=1e-5)


def test_the_cache_tells_two_scales_apart(tmp_path):
    folder = shutil.copytree(ADAPTERS / "sentence", tmp_path / "model")
    rt.load(folder, precision="f32").embed("the cat")
    (folder / CONFIG).write_text(
        json.dumps(json.loads((folder / CONFIG).read_text()) | {"lora_alpha": 0})
    )
    base = rt.load(MODELS / "sentence-old", precision="f32").embed("the cat")
    np.testing.assert_allclose(rt.load(folder, precision="f32").embed("the cat"), base, atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({CONFIG: {"peft_type": "IA3"}}, "IA3"),
        ({CONFIG: {"init_lora_weights": "pissa"}}, "pissa"),
        ({CONFIG: {"layer_replication": [[0, 2], [1, 2]]}}, "layer_replication"),
        ({CONFIG: {"alora_invocation_tokens": [5]}}, "alora_invocation_tokens"),
        ({CONFIG: {"r": 4}}, "sets r to 4"),
        ({CONFIG: {"use_dora": True}}, "needs .* lora_magnitude_vector"),
        ({CONFIG: {"rank_pattern": {"(": 1}}}, CONFIG),
        ({CONFIG: {"base_model_name_or_path": "./gone"}}, "adapts a model that cannot be opened"),
        ({CONFIG: {"base_model_name_or_path": "adapters/dora"}}, "a whole transformers model"),
        ({CONFIG: {"base_model_name_or_path": "models/bert"}}, "does not fit"),
        ({CONFIG: {"base_model_name_or_path": "families/distilbert.tag"}}, "not among the weights"),
        ({"tokenizer.json": None}, "has no .*tokenizer.json"),  # Its settings are not the base's.
        ({CONFIG: None}, f"{CONFIG} is missing"),
        ({"adapter_model.safetensors": None}, "adapter_model.safetensors is missing"),
    ],
)
def test_what_cannot_be_merged_is_refused(changes, cause, tmp_path):
    with pytest.raises(rt.ModelError, match=cause):
        rt.load(copy_with_changes(ADAPTERS / "sentence", tmp_path / "model", changes))


def test_an_adapters_unknown_tensor_is_refused(tmp_path):
    file = shutil.copytree(ADAPTERS / "sentence", tmp_path / "model") / "adapter_model.safetensors"
    name = "encoder.layer.0.attention.self.query.lora_E"
    save_file(load_file(file) | {f"base_model.model.{name}": np.ones(2, np.float32)}, file)
    with pytest.raises(rt.ModelError, match=name):
        rt.load(file.parent)
