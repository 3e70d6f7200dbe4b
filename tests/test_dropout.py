"""Where dropout goes. fixtures/make_dropout.py records where transformers puts it."""

import json

import numpy as np
import pytest
from training_jobs import CORPUS, FIXTURES, ROWS, TINY

import graphrt as rt
from graphrt import blocks, ops
from graphrt.blocks.checkpoint import Config
from graphrt.formats.checkpoint import Checkpoint
from graphrt.formats.settings import Settings
from graphrt.graph.interpreter import compute
from graphrt.graph.tensor import ancestry
from graphrt.models.builder import find_architecture
from graphrt.ops.training import Noise
from graphrt.passes import dropout
from graphrt.train import finetuning, pretraining
from graphrt.train.network import Network
from graphrt.train.options import Options

pytestmark = pytest.mark.filterwarnings("error:.*dropout")
REFERENCE = json.loads((FIXTURES / "training/dropout.json").read_text())
IDS = np.int32(REFERENCE["ids"])


def network(name, rates, **options):
    checkpoint = Checkpoint.read(FIXTURES / name)
    values = {key: x for key, x in checkpoint.settings.values.items() if "drop" not in key}
    cfg = Config(Settings(checkpoint.settings.path, values | rates | {"num_labels": 2}))
    architecture = find_architecture(cfg, None)
    return Network(cfg, architecture, checkpoint.tensors, ["classify"], Options(1, **options), 1)


def dropouts(network):
    """Each one's rate, and the size and length of its input, when no mask drops anything."""
    nodes = network.with_dropout.nodes()
    masks = {x for x in nodes if any(isinstance(y.op, Noise) for y in x.inputs)}
    scaled = [x.inputs[1].inputs for x in nodes if x.inputs and x.inputs[0] in masks]
    inputs = {"ids": IDS, "segments": 0 * IDS, "seed": np.int32(0), "masks": np.int32([1])}
    wanted = [x for pair in scaled for x in pair]
    values = dict(compute(wanted, inputs, {"n": len(IDS), "m": 1}, dict.fromkeys(masks, np.True_)))
    return [
        (round(1 - 1 / float(values[scale]), 4), values[x].size, np.linalg.norm(values[x]))
        for x, scale in scaled
    ]


@pytest.mark.parametrize("name", REFERENCE["models"])
def test_places_and_rates_are_those_of_transformers(name):
    for case in REFERENCE["models"][name]:
        found, wanted = dropouts(network(name, case["rates"])), case["dropouts"]
        np.testing.assert_allclose(sorted(found), sorted(wanted), rtol=1e-4)


@pytest.mark.parametrize("name", ["models/bert-classifier", "families/modernbert.classify"])
def test_the_callers_rate_takes_the_place_of_each_of_the_configs(name):
    case = REFERENCE["models"][name][1]
    found = dropouts(network(name, case["rates"] | {"layerdrop": 0.5}, dropout=0.3))
    assert [rate for rate, *_ in found] == [0.3] * len(case["dropouts"])
    assert not dropouts(network(name, case["rates"], dropout=0))


def test_pretraining_has_none_in_its_heads():
    config = {"hidden_dropout_prob": 0.2, "attention_dropout": 0.3, "classifier_dropout": 0.4}
    found = dropouts(pretraining.job(CORPUS, config=config, **TINY).network)
    assert [rate for rate, *_ in found] == [0.2, *[0.3, 0.2, 0.2] * TINY["layers"]]


@pytest.mark.parametrize(
    ("name", "rates", "unused"),
    [
        ("bert", {"layerdrop": 0.2}, "layerdrop"),
        ("distilbert", {"dropout": 0.1, "hidden_dropout_prob": 0.3}, "hidden_dropout_prob"),
    ],
)
def test_a_rate_that_has_no_effect_is_named(name, rates, unused):
    with pytest.warns(UserWarning, match=f"sets {unused} to") as caught:
        network(f"models/{name}-classifier", rates)
    assert [each.filename for each in caught] == [__file__]


def test_a_rate_of_one_is_refused():
    with pytest.raises(rt.ModelError, match="classifier_dropout must be from 0 to under 1"):
        network("models/bert-classifier", {"classifier_dropout": 1})


def linear(x):
    random = np.random.default_rng(len(ancestry([x])) + x.serial)
    return ops.mul_mat(random.normal(size=(8, 8)), x) + random.normal(size=8)


def branch(x):
    return x.named("branch.#")


GAMMA = np.linspace(0.1, 1, 8)
LAYERS = {
    "plain": lambda x: ops.norm(branch(linear(x)) + x),
    "layer scale": lambda x: x + branch(GAMMA * linear(x)),
    "half step": lambda x: x - branch(linear(ops.norm(x)) / 2),
    "deep norm": lambda x: ops.norm(1.4 * x + branch(linear(x))),
    "sandwich": lambda x: x + branch(ops.norm(linear(ops.norm(x)))),
    "adapter": lambda x: x + branch(ops.gelu(linear(linear(x)))),
    "gated": lambda x: x + branch(ops.sigmoid(linear(x)) * linear(x)),
    "parallel": lambda x: x + branch(linear(x)) + branch(linear(ops.relu(x))),
    "summed first": lambda x: x + branch(linear(x) + linear(x)),
    "reshaped": lambda x: x + branch(blocks.merge_heads(blocks.split_heads(linear(x), 2))),
    "low rank": lambda x: x + branch(linear(linear(x) + linear(linear(x)))),
    "long skip": lambda x: ops.norm(x + branch(linear(x))) + x,
    "rotary": lambda x: x + branch(blocks.attention(linear(x), x, x, 2, rotate=blocks.rotary)),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_every_form_of_residual_branch_is_found(kind):
    g = rt.Graph()
    embedded = ops.get_rows(np.eye(8), g.input("ids", ["n"], "i32")) + blocks.sinusoids(8)
    g.output("y", LAYERS[kind](LAYERS[kind](embedded)))
    wanted = [x for name, x in g.names.items() if name.startswith("branch")]
    assert {site.tensor for site in dropout.branches(g)} == set(wanted)
    assert [id(site.tensor) for site in dropout.embeddings(g)] == [id(embedded)]


def test_attention_without_a_softmax_and_a_scaled_head_are_found():
    g = rt.Graph()
    x = g.input("x", ["n", 8])
    weights = ops.sigmoid(ops.mul_mat(linear(x), linear(x)))
    smoothed = ops.mul_mat(ops.permute(x, (1, 0)), ops.exp(-abs(blocks.distances())))
    pooled = ops.mul_mat(ops.permute(smoothed, (1, 0)), weights)[:1]
    g.output("logits", 20 * linear(pooled))
    assert {site.tensor for site in dropout.attention_weights(g)} == {weights}
    assert {site.tensor for site in dropout.classifier_inputs(g.outputs["logits"])} == {pooled}


@pytest.mark.slow
def test_a_batch_shares_the_mask_on_debertas_positions_and_each_step_has_another():
    job = finetuning.job(FIXTURES / "families/deberta-v3.fill_mask", ROWS, dropout=0.5, threads=1)
    network, batch = job.network, [job.data.example(n, None) for n in range(2)]
    graph = network.with_dropout
    for seeds in ([1, 2], [3, 2]):
        loss = network.learn(batch, seeds, 0.0)[0]["classify"].loss
        each = [rt.interpret(graph, **x, seed=seed) for x, seed in zip(batch, seeds, strict=True)]
        assert loss == pytest.approx(np.mean([x["classify"][0, 0] for x in each]), abs=1e-3)
    tables = [x for x in graph.nodes() if isinstance(x.op, Noise) and not x.inputs[0].lengths]
    assert {x.inputs[0].op.reference().item() for x in tables if x.varies == 1} == {3}
