"""Each file, tensor and setting of a checkpoint is used, or harmless, or refused by name."""

import json
import shutil
import warnings

import gguf
import numpy as np
import pytest
from fixtures import MODELS, PAIRS
from fixtures.changes import copy_with_changes
from safetensors.numpy import load_file, save_file

import graphrt as rt
from graphrt.formats import gguf_decoders
from graphrt.formats.settings import Settings

FIXTURES, WEIGHTS, ONES = MODELS.parent, "model.safetensors", np.ones((4, 4), np.float32)
PLAIN_BUILDER = """
import graphrt as rt
from graphrt.models.bert import bert

rt.architecture("bert")(bert.encode)
"""


def with_tensors(source, folder, added):
    shutil.copytree(FIXTURES / source, folder)
    tensors = load_file(folder / WEIGHTS)
    save_file(tensors | (added(tensors) if callable(added) else added), folder / WEIGHTS)
    return folder


def hidden(model, ids=(2, 7, 8, 3)):
    graph = model.graph.select("encode")
    return rt.interpret(graph, ids=list(ids), segments=[0] * len(ids))["hidden"]


@pytest.fixture
def plain_builder(tmp_path):
    (tmp_path / "plain.py").write_text(PLAIN_BUILDER)
    return tmp_path / "plain.py"


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("models/bert", "linear.weight"),  # ColBERT's projection.
        ("models/bert", "encoder.layer.0.attention.self.query.lora_A.weight"),
        ("models/bert", "encoder.layer.2.output.dense.weight"),
        ("models/bert", "embeddings.task_type_embeddings.weight"),
        ("models/bert", "delta.encoder.layer.0.output.dense.weight"),
        ("models/bert", "bert.encoder.layer.0.output.dense.weight"),
        ("models/bert-tagger", "crf.transitions"),
        ("models/bert-one-logit", "classifier.LayerNorm.weight"),
        ("models/bert-one-logit", "pre_classifier.weight"),
        ("families/modernbert.tag", "model.layers.1.attn.Wqkv.bias"),
    ],
)
def test_an_unknown_tensor_is_refused_by_name(source, name, tmp_path):
    with pytest.raises(rt.ModelError, match=name):
        rt.load(with_tensors(source, tmp_path / "model", {name: ONES}))


def test_a_users_builder_is_only_warned(plain_builder, tmp_path):
    folder = with_tensors("models/bert", tmp_path / "model", {"linear.weight": ONES})
    with pytest.warns(rt.UnusedWeightsWarning, match=r"plain\.py .* linear\.weight") as caught:
        model = rt.load(folder, builder=plain_builder)
    assert caught[0].filename == __file__
    np.testing.assert_array_equal(hidden(model), hidden(rt.load(MODELS / "bert")))


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("models/bert", ["embeddings.position_ids", "cls.predictions.bias", "lm_head.bias"]),
        ("models/bert-tagger", ["bert.pooler.dense.weight", "cls.seq_relationship.weight"]),
        ("families/electra.tag", ["discriminator_predictions.dense.weight"]),
        ("families/albert.fill_mask", ["sop_classifier.classifier.weight", "albert.pooler.bias"]),
        (
            "families/deberta-v3.tag",
            ["deberta.embeddings.position_embeddings.weight", "mask_predictions.dense.weight"],
        ),
    ],
)
def test_spare_heads_poolers_and_buffers_make_no_noise(source, names, tmp_path):
    with warnings.catch_warnings(action="error"):
        model = rt.load(with_tensors(source, tmp_path / "model", dict.fromkeys(names, ONES)))
    np.testing.assert_array_equal(hidden(model), hidden(rt.load(FIXTURES / source)))


def test_deepseeks_multi_token_layer_is_spare_only_if_it_is_declared(tmp_path):
    source, name = FIXTURES / "decoders/v3", "model.layers.2.eh_proj.weight"
    index = {"weight_map": {"a": "first.safetensors", name: "second.safetensors"}}
    folder = copy_with_changes(source, tmp_path / "model", {f"{WEIGHTS}.index.json": index})
    (folder / WEIGHTS).rename(folder / "first.safetensors")
    save_file({name: ONES}, folder / "second.safetensors")
    assert rt.load(folder).blueprint.unused == [name]
    changes = {"config.json": {"num_nextn_predict_layers": 0}}
    with pytest.raises(rt.ModelError, match=name):
        rt.load(copy_with_changes(folder, tmp_path / "undeclared", changes))


@pytest.mark.parametrize("other", ["teacher", "alpha"])
def test_of_two_models_in_a_file_the_familys_own_is_run(other, tmp_path):
    def second(tensors):
        return {f"{other}.{name.removeprefix('bert.')}": x + 1 for name, x in tensors.items()}

    model = rt.load(with_tensors("models/bert-one-logit", tmp_path / "model", second))
    np.testing.assert_array_equal(hidden(model), hidden(rt.load(MODELS / "bert-one-logit")))
    assert f"{other}.classifier.weight" in model.blueprint.unused


def test_a_pooler_is_spare_under_any_prefix(tmp_path):
    folder = shutil.copytree(MODELS / "bert", tmp_path / "model")
    save_file({f"model.{k}": x for k, x in load_file(folder / WEIGHTS).items()}, folder / WEIGHTS)
    np.testing.assert_array_equal(hidden(rt.load(folder)), hidden(rt.load(MODELS / "bert")))


def test_two_models_under_strange_prefixes_are_refused(tmp_path):
    folder = shutil.copytree(MODELS / "bert", tmp_path / "model")
    tensors = load_file(folder / WEIGHTS)
    save_file(
        {f"{x}.{k}": v for x in ("query", "passage") for k, v in tensors.items()}, folder / WEIGHTS
    )
    with pytest.raises(rt.ModelError, match=r"both (query|passage)\.embeddings"):
        rt.load(folder)


@pytest.mark.slow
def test_a_model_trained_with_a_builder_is_refused_without_it(plain_builder, tmp_path):
    rows = [{"text": "the cat", "label": "a"}, {"text": "a film", "label": "b"}]
    options = {"steps": 1, "progress": False, "precision": "f32"}
    rt.finetune(MODELS / "bert", rows, tmp_path / "own", builder=plain_builder, **options)
    assert rt.load(tmp_path / "own", builder=plain_builder).labels == ["a", "b"]
    with pytest.raises(rt.ModelError, match=r"trained with the builder in plain\.py"):
        rt.load(tmp_path / "own")
    with pytest.raises(rt.ModelError, match=r"trained with the builder in plain\.py"):
        rt.finetune(tmp_path / "own", rows, tmp_path / "again", **options)
    with pytest.warns(UserWarning, match=r"builder in plain\.py, .* other\.py"):
        rt.load(tmp_path / "own", builder=shutil.copy(plain_builder, tmp_path / "other.py"))
    with pytest.raises(rt.InputError, match="differs in its builder"):
        rt.finetune(MODELS / "bert", rows, tmp_path / "own", **options)


def test_fine_tuning_refuses_unknown_tensors_in_the_layers(tmp_path):
    name = "encoder.layer.0.adapter.weight"
    rows = [{"text": "the cat", "label": "a"}, {"text": "a film", "label": "b"}]
    folder = with_tensors("models/bert", tmp_path / "model", {name: ONES, "linear.weight": ONES})
    with pytest.raises(rt.ModelError, match=f"have {name}, which"):
        rt.finetune(folder, rows, tmp_path / "out")
    changes = {"config.json": {"vocab_size": 7}}
    with pytest.raises(rt.ModelError, match="vocab_size"):
        rt.finetune(
            copy_with_changes(MODELS / "bert", tmp_path / "sized", changes), rows, tmp_path / "out"
        )


def test_the_weights_file_that_a_config_names_is_the_one_read(tmp_path):
    changes = {"config.json": {"transformers_weights": "other.safetensors"}}
    folder = copy_with_changes(MODELS / "bert", tmp_path / "model", changes)
    (folder / WEIGHTS).rename(folder / "other.safetensors")
    shutil.copy(MODELS / "bert-f16" / WEIGHTS, folder)
    np.testing.assert_array_equal(hidden(rt.load(folder)), hidden(rt.load(MODELS / "bert")))


@pytest.mark.parametrize(
    ("source", "changes", "cause"),
    [
        ("bert", {"config.json": {"auto_map": {"AutoModel": "mine.Model"}}}, "auto_map"),
        ("bert", {"config.json": {"quantization_config": {"load_in_4bit": True}}}, "quantization"),
        ("bert", {"config.json": {"transformers_weights": "../x.safetensors"}}, "same folder"),
        ("sentence-dense", {"modules.json": None}, "modules.json is missing"),
        ("sentence-prompts", {"modules.json": None}, "1_Pooling is a module"),
        ("sentence-old", {"1_Pooling/config.json": {"pooling_mode_median": True}}, "median"),
        ("sentence-old-dense", {"2_Dense/config.json": {"bias": False}}, "linear.bias"),
        (
            "sentence-old",
            {"sentence_bert_config.json": {"config_args": {"num_hidden_layers": 1}}},
            "config_args",
        ),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(source, changes, cause, tmp_path):
    with pytest.raises(rt.ModelError, match=cause):
        rt.load(copy_with_changes(MODELS / source, tmp_path / "model", changes))


def test_what_is_harmless_changes_nothing(tmp_path):
    modules = json.loads((MODELS / "sentence-old" / "modules.json").read_text())
    modules.insert(2, {"type": "sentence_transformers.models.Dropout", "path": "9_Dropout"})
    changes = {
        "modules.json": json.dumps(modules),
        "sentence_bert_config.json": {"model_args": {"torch_dtype": "float16"}},
        "config.json": {"auto_map": {"AutoProcessor": "mine.Processor"}, "finetuning_task": "sts"},
    }
    folder = copy_with_changes(MODELS / "sentence-old", tmp_path / "model", changes)
    plain = rt.load(MODELS / "sentence-old").embed("the cat")
    np.testing.assert_array_equal(rt.load(folder).embed("the cat"), plain)


@pytest.mark.slow
def test_repeated_labels_stop_only_classifying(tmp_path):
    changes = {"config.json": {"id2label": {"0": "a", "1": "a", "2": "b"}}}
    model = rt.load(copy_with_changes(MODELS / "bert-classifier", tmp_path / "model", changes))
    plain = rt.load(MODELS / "bert-classifier").embed("the cat")
    np.testing.assert_array_equal(model.embed("the cat"), plain)
    with pytest.raises(rt.ModelError, match="id2label"):
        model.classify("the cat")


def test_an_embedders_prompt_is_not_put_before_a_pair_to_score(tmp_path):
    folder = shutil.copytree(MODELS / "sentence-prompts", tmp_path / "model")
    for name in ("config.json", WEIGHTS):
        shutil.copy(MODELS / "bert-one-logit" / name, folder)
    model, plain = (
        rt.load(folder, precision="f32"),
        rt.load(MODELS / "bert-one-logit", precision="f32"),
    )
    np.testing.assert_array_equal(model.score(PAIRS[:1]), plain.score(PAIRS[:1]))
    assert model.embed("the cat").ndim == 1


def test_yarn_allows_the_length_that_it_scales_to(tmp_path):
    changes = {"config.json": {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}}
    folder = copy_with_changes(FIXTURES / "decoders/qwen2", tmp_path / "model", changes)
    assert (rt.load(folder).max_length, rt.load(folder, max_length=2560).max_length) == (640, 2560)
    with pytest.raises(rt.InputError, match="2560 positions"):
        rt.load(folder, max_length=2561)


@pytest.mark.parametrize("source", ["decoders/qwen2", "families/nomic.classify"])
def test_dynamic_rope_runs_only_within_the_trained_length(source, tmp_path):
    changes = {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}, "n_positions": 4096}
    folder = copy_with_changes(FIXTURES / source, tmp_path / "model", {"config.json": changes})
    trained = json.loads((folder / "config.json").read_text())["max_position_embeddings"]
    assert rt.load(folder).max_length == trained
    with pytest.raises(rt.InputError, match="positions"):
        rt.load(folder, max_length=trained + 1)


def test_a_huge_head_size_is_refused_before_it_takes_memory(tmp_path):
    changes = {"config.json": {"head_dim": 2**31}}
    with pytest.raises(rt.GraphError, match="2,147,483,648"):
        rt.load(copy_with_changes(FIXTURES / "decoders/llama", tmp_path / "model", changes))


def test_an_unknown_gguf_key_of_the_architecture_is_refused(tmp_path):
    reader = gguf.GGUFReader(FIXTURES / "gguf/bert.gguf")
    writer = gguf.GGUFWriter(tmp_path / "alibi.gguf", "bert")
    for field in reader.fields.values():
        if field.name.startswith(("bert.", "tokenizer.")):
            writer.add_key_value(field.name, field.contents(), *field.types)
    writer.add_max_alibi_bias(8.0)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with pytest.raises(rt.ModelError, match="max_alibi_bias"):
        rt.load(tmp_path / "alibi.gguf")


def test_gguf_text_ends_where_llama_cpp_ends_it():
    def ends(*tokens):
        keys = Settings(MODELS, {"tokenizer.ggml.tokens": list(tokens)})
        return gguf_decoders.generation(keys).eos_token_id

    assert ends("a", "<|end|>", "<end_of_turn>", "b", "</s>") == (1, 2, 4)
    assert ends("<|end|>", "<|return|>", "<|call|>") == (1, 2)
