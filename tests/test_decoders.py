"""Decoders against transformers. fixtures/make_decoders.py has the references."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest
from fixtures.changes import copy_with_changes
from foreign import rewritten_gguf

import graphrt as rt
from graphrt.ops.stored import leaves
from graphrt.passes import encoded
from graphrt.tasks.generation.session import Session

FIXTURES = Path(__file__).parent / "fixtures"
DECODERS = FIXTURES / "decoders"
NAMES = ["llama", "qwen2", "v2-lite", "v2", "v3", "v3-fp8", "t5", "t5-gated"]
REAL, SMOL = json.loads((DECODERS / "real.json").read_text()), "HuggingFaceTB/SmolLM2-135M-Instruct"


def reference(name):
    with np.load(DECODERS / name / "reference.npz") as file:
        return {key: x if key == "logits" else x.tolist() for key, x in file.items()}


def miss(found, wanted):
    return abs(found - wanted).max() / np.ptp(wanted)


def interpreted(model, name):
    inputs = {key: x for key, x in reference(name).items() if key in model.graph.inputs}
    return miss(rt.interpret(model.graph, **inputs)["logits"], reference(name)["logits"])


def stepped(model, wanted, runs=(7, 1, 1, 26, 1, 1, 3)):
    """The logits, with the text fed through the cache in runs of these lengths."""
    programs, ends = model.generator.programs, np.cumsum(runs)
    session = Session(programs, wanted.get("source"))
    parts = [
        session.feed(programs.logits, ids.tolist()) for ids in np.split(wanted["ids"], ends[:-1])
    ]
    return np.concatenate(parts).reshape(wanted["logits"].shape)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", NAMES)
def test_logits_match_cached_and_uncached(name):
    model, wanted = rt.load(DECODERS / name, precision="f32"), reference(name)
    assert miss(model.logits(wanted["ids"], wanted.get("source")), wanted["logits"]) < 1e-5
    assert miss(stepped(model, wanted), wanted["logits"]) < 1e-5
    assert not model.blueprint.unused


@pytest.mark.slow
@pytest.mark.parametrize("name", ["v3", "t5-gated"])
def test_greedy_tokens_match_on_every_target_in_the_default_precision(target, name):
    model, wanted = rt.load(DECODERS / name), reference(name)
    completion = model.generator.complete(wanted.get("source") or wanted["ids"][:8], 12)
    "".join(completion.pieces)
    assert completion.tokens == wanted["greedy"]


@pytest.mark.parametrize(
    ("name", "close"),
    [
        ("llama", 0.03),
        pytest.param("v3", 0.03, marks=pytest.mark.slow),
        pytest.param("t5-gated", 0.06, marks=pytest.mark.slow),  # Its scores are not scaled down.
    ],
)
def test_int8_is_close_through_the_cache(name, close):
    model, wanted = rt.load(DECODERS / name, precision="int8"), reference(name)
    errors = abs(stepped(model, wanted) - wanted["logits"]).max(axis=-1) / np.ptp(wanted["logits"])
    # By the median, as rounding may send a token to another expert.
    assert np.median(errors) < close


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("v2-lite", {"rope_parameters": {"rope_theta": 100.0}}),
        ("v2", {"topk_method": "greedy"}),
        ("v3", {"topk_group": 4}),
        ("v3", {"norm_topk_prob": False}),
        ("llama", {"rope_parameters": {"rope_theta": 100.0}}),
    ],
)
def test_the_references_depend_on_each_rule(name, change, tmp_path):
    assert interpreted(rt.load(DECODERS / name), name) < 1e-5
    changed = copy_with_changes(DECODERS / name, tmp_path / name, {"config.json": change})
    assert interpreted(rt.load(changed), name) > 1e-2


def test_the_references_depend_on_the_softmax_factor_and_the_routing_bias(monkeypatch):
    build = rt.Weights.tensor
    with monkeypatch.context() as patch:
        patch.setattr("graphrt.models.deepseek.yarn_sharpening", lambda cfg: 1)
        assert interpreted(rt.load(DECODERS / "v2"), "v2") > 1e-2
    monkeypatch.setattr(
        rt.Weights,
        "tensor",
        lambda w, name, *shape: (
            build(w, name, *shape) * 0 if "e_score" in name else build(w, name, *shape)
        ),
    )
    assert interpreted(rt.load(DECODERS / "v3"), "v3") > 1e-2


@pytest.mark.parametrize("name", NAMES[:5])
def test_gguf_from_llama_cpps_converter(name):
    model, folder = rt.load(FIXTURES / "gguf" / f"{name}.gguf"), rt.load(DECODERS / name)
    assert interpreted(model, name) < 1e-5
    assert model.tokenize("the cat's 123 mats, 中文\n") == folder.tokenize(
        "the cat's 123 mats, 中文\n"
    )
    assert (
        model.blueprint.usage.generation.chat_template
        == folder.blueprint.usage.generation.chat_template
    )


def qwen_gguf(folder, keys):
    return rt.load(rewritten_gguf(FIXTURES / "gguf" / "qwen2.gguf", folder / "m.gguf", keys))


LINEAR = {"rope_type": "linear", "factor": 4.0}


@pytest.mark.parametrize(
    ("keys", "rope"),
    [  # As llama.cpp's loader reads the first three, and as its converter writes the last.
        ({"scaling.factor": 4.0}, LINEAR),
        ({"scale_linear": 4.0}, LINEAR),
        ({"scaling.type": "linear", "scaling.factor": 0.0}, {}),
        (
            {"scaling.type": "yarn", "scaling.factor": 4.0, "scaling.yarn_truncate": False},
            {"rope_type": "yarn", "factor": 4.0, "truncate": False},
        ),
    ],
)
def test_gguf_stretches_positions_as_a_config_does(keys, rope, tmp_path):
    changes = {"config.json": {"rope_parameters": rope}}
    folder = rt.load(copy_with_changes(DECODERS / "qwen2", tmp_path / "folder", changes))
    file = qwen_gguf(tmp_path, {f"qwen2.rope.{key}": x for key, x in keys.items()})
    ids = reference("qwen2")["ids"]
    assert miss(*(rt.interpret(x.graph, ids=ids)["logits"] for x in (file, folder))) < 1e-5


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen2", "qwen2.attention.causal", False),
        ("llama", "llama.rope.scaling.attn_factor", 2.0),
        ("v3", "deepseek2.attention.temperature_scale", 0.5),
        ("nomic", "nomic-bert.rope.scaling.factor", 2.0),
    ],
)
def test_gguf_keys_that_llama_cpp_honours_are_not_ignored(name, key, value, tmp_path):
    path = rewritten_gguf(FIXTURES / "gguf" / f"{name}.gguf", tmp_path / "m.gguf", {key: value})
    with pytest.raises(rt.ModelError, match=key):
        rt.load(path)


def test_gguf_tokenizer_flags(tmp_path):
    flags = {"pre": "llama3", "add_bos_token": None, "add_eos_token": True, "normalizer.nfc": True}
    model = qwen_gguf(tmp_path, {f"tokenizer.ggml.{key}": x for key, x in flags.items()})
    assert model.tokenize("the e") == [0, 300, 224, 72, 2]  # From llama.cpp.
    assert model.tokenize("e\u0301") == model.tokenize("\u00e9")


def test_sampling_settings_outside_generation_config_json(tmp_path):
    """llama.cpp reads them from general.sampling, and transformers from an old config.json."""
    keys = {"temp": 0.5, "top_p": 0.75, "top_k": 20, "penalty_repeat": 1.25}
    file = qwen_gguf(tmp_path, {f"general.sampling.{key}": x for key, x in keys.items()})
    wanted = {"temperature": 0.5, "top_p": 0.75, "top_k": 20, "repetition_penalty": 1.25}
    wanted["do_sample"] = True
    changes = {"generation_config.json": None, "config.json": wanted}
    folder = rt.load(copy_with_changes(DECODERS / "qwen2", tmp_path / "folder", changes))
    for model in (file, folder):
        assert wanted.items() <= vars(model.blueprint.usage.generation).items()


def test_gguf_ends_at_qwens_end_of_text(tmp_path):
    """llama.cpp knows it by its spelling, as a file has room for only one eos."""
    source = gguf.GGUFReader(FIXTURES / "gguf" / "qwen2.gguf")
    tokens = [*source.fields["tokenizer.ggml.tokens"].contents()[:-1], "<|endoftext|>"]
    model = qwen_gguf(tmp_path, {"tokenizer.ggml.tokens": tokens})
    assert len(tokens) - 1 in model.blueprint.usage.generation.eos_token_id


@pytest.mark.slow
def test_logits_need_no_tokenizer(tmp_path):
    path = rewritten_gguf(
        FIXTURES / "gguf" / "v3.gguf", tmp_path / "m.gguf", {"tokenizer.ggml.model": "none"}
    )
    rt.convert(path, tmp_path / "m.grt", "f32")
    model, wanted = rt.load(tmp_path / "m.grt"), reference("v3")
    assert miss(stepped(model, wanted), wanted["logits"]) < 2e-3
    with pytest.raises(rt.ModelError, match=r'only token ids.*"none"'):
        model.generate("a")


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", ["v3-fp8", "qwen2"])
def test_a_large_model_is_read_where_it_lies(name, monkeypatch):
    monkeypatch.setattr(encoded, "MOST_PACKED", 0)
    model, wanted = rt.load(DECODERS / name, lock=True), reference(name)
    assert miss(stepped(model, wanted), wanted["logits"]) < 2e-3
    mapped = np.frombuffer(model.blueprint.files[0].data, "u1")
    copies = [
        x
        for x in model.generator.programs.logits.shared.values()
        if not np.shares_memory(x, mapped)
    ]
    assert sum(x.nbytes for x in copies) < 2000


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "close"), [("bf16", 1e-5), ("f8e5m2", 0.5), ("q8_0", 0.1)])
def test_converted_decoders(kind, close, tmp_path):
    name = {"bf16": "t5-gated", "f8e5m2": "v2-lite", "q8_0": "qwen2"}[kind]
    done = rt.convert(DECODERS / name, tmp_path / "m.grt", kind)
    model, source = rt.load(tmp_path / "m.grt"), rt.load(DECODERS / name)
    assert kind in {dtype for _, dtype in leaves(model.graph).values()}
    assert interpreted(model, name) < close and done.mean_error < close**2
    assert model.blueprint.usage.generation == source.blueprint.usage.generation
    before = {stored.label: x for x, (stored, _) in leaves(source.graph).items()}
    for x, (stored, dtype) in leaves(model.graph).items():
        if dtype == "f8e5m2" and x.ndim == 2:  # Two bits of mantissa are within an eighth.
            found, wanted = (
                each.op.reference(*(y.op.array for y in each.inputs))
                for each in (x, before[stored.label])
            )
            np.testing.assert_allclose(found, wanted, rtol=0.126, atol=1e-8)


@pytest.mark.slow
def test_inspecting_a_decoder():
    inspection = rt.inspect(rt.load(DECODERS / "v2", precision="f32"))
    assert all("fused" in x and "not fused" not in x for x in inspection.attention())
    assert inspection.check("the cat sat").passed


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "t5", "v2-lite"])
def test_sessions_side_by_side_have_the_bits_of_lone_ones(name):
    generator = rt.load(DECODERS / name).generator
    programs, turns = (
        generator.programs,
        [[[5, 6, 7], [8], [9]], [[4], [3, 2], [7]], [[9] * 8, [1], [2]]],
    )

    def sessions():
        return [Session(programs, [7] * n if name == "t5" else None) for n in (3, 1, 9)]

    alone, together = sessions(), sessions()
    for runs in zip(*turns, strict=True):
        wanted = [x.feed(programs.next, ids) for x, ids in zip(alone, runs, strict=True)]
        found = Session.feed_each(programs.next, dict(zip(together, runs, strict=True)))
        np.testing.assert_array_equal(found, np.concatenate(wanted))


@pytest.mark.hub
def test_smollm2_keeps_its_perplexity_in_int8():
    text, wanted = REAL["perplexity"]
    assert rt.load(SMOL, precision="int8").perplexity(text) == pytest.approx(wanted, rel=0.03)


@pytest.mark.hub
def test_smollm2_says_what_transformers_says():
    model, (prompt, text) = rt.load(SMOL), REAL["generate"]
    assert model.generate(prompt, 24) == text
    for turn in (1, 3, 5):
        assert model.chat(REAL["chat"][:turn], 24) == REAL["chat"][turn]["content"]
    assert model.perplexity(REAL["perplexity"][0]) == pytest.approx(REAL["perplexity"][1], rel=1e-3)


@pytest.mark.hub
def test_flan_t5_translates_as_transformers_does():
    assert (
        rt.load("google/flan-t5-small", precision="f32").generate(REAL["translate"][0])
        == REAL["translate"][1]
    )
