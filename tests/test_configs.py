"""Each key of each family's config is changed in turn, for transformers' result or a refusal."""

import json
from pathlib import Path

import numpy as np
import pytest
from fixtures import REFERENCES
from fixtures.changes import CONFIG_IDS, sketch_of, with_config

import graphrt as rt
from graphrt.blocks.checkpoint import Config
from graphrt.formats.checkpoint import Checkpoint
from graphrt.models import builder
from graphrt.tasks.building import build
from graphrt.tasks.classification import LOGITS
from graphrt.tasks.heads import no_head

FIXTURES = REFERENCES.parent
RECORDED = json.loads((REFERENCES / "configs.json").read_text())
# Transformers ignores these where they do not apply. They could mean another model.
MAY_BE_REFUSED = {
    "is_causal", "is_decoder", "position_embedding_type", "pruned_heads", "per_layer_config",
    "sliding_window", "use_sliding_window", "attention_chunk_size", "layer_types",
    "rope_scaling", "rope_parameters", "partial_rotary_factor", "norm_topk_prob", "topk_method",
    "tie_word_embeddings",
}  # fmt: skip


def sketch(folder):
    checkpoint = Checkpoint.read(folder)
    graph, usage = build(checkpoint, builder.find_architecture(Config(checkpoint.settings), None))
    task = folder.suffix[1:] or ("classify" if "classifier" in folder.name else "logits")
    if task not in graph.entries:
        raise no_head(folder.name, task, usage.absent)
    output = graph.names[LOGITS] if task == "classify" else graph.outputs[graph.entries[task][0]]
    count = len(CONFIG_IDS)
    given = {
        "ids": CONFIG_IDS,
        "source": CONFIG_IDS,
        "segments": [0] * count,
        "masks": range(count),
    }
    inputs = {name: list(x) for name, x in given.items() if name in graph.inputs}
    return sketch_of(rt.interpret(graph.with_outputs({"y": output}), **inputs)["y"])


def test_every_family_is_covered():
    covered = {Checkpoint.read(FIXTURES / name).settings.values["model_type"] for name in RECORDED}
    assert covered == {name for name, x in builder._ARCHITECTURES.items() if x.is_built_in}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", RECORDED)
def test_a_changed_key_gives_the_references_result_or_is_refused(name, tmp_path):
    usual, faults = RECORDED[name]["usual"], []
    np.testing.assert_allclose(sketch(FIXTURES / name), usual, atol=2e-5)
    for key, value, result in RECORDED[name]["cases"]:
        folder = with_config(FIXTURES / name, tmp_path / Path(name).name, key, value)
        try:
            found = sketch(folder)
        except rt.Error as error:
            if result == "same" and key not in MAY_BE_REFUSED:
                faults.append(f"{key}={value} is harmless, but: {error}")
            continue
        # Where transformers has no result, the only right one is that of the checkpoint's tensors.
        if not np.allclose(found, usual if isinstance(result, str) else result, 0, 2e-5):
            faults.append(f"{key}={value} gives {found}, not {result}")
    assert not faults, "\n".join(faults)
