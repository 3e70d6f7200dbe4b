"""What a caller gives to training takes effect, or is refused."""

import json

import pytest
from training_jobs import BERT, CORPUS, ROWS, TINY

import graphrt as rt
from graphrt.train import finetuning, pretraining
from graphrt.train.corpus import SPECIALS


def test_a_format_needs_a_file():
    with pytest.raises(rt.InputError, match="input_format is for a file"):
        finetuning.job(BERT, ROWS, input_format="csv")


@pytest.mark.parametrize(
    ("corpus", "options", "message"),
    [
        (CORPUS, {"lowercase": "no"}, "lowercase must be True or False"),
        (CORPUS, {"pairs": 0}, "pairs must be True or False"),
        ([*CORPUS, ("a", "b")], {}, "both texts and pairs"),
    ],
)
def test_what_pretraining_cannot_use_is_refused(corpus, options, message):
    with pytest.raises(rt.InputError, match=message):
        pretraining.job(corpus, **TINY, **options)


def test_a_vocabulary_has_its_own_size(tmp_path):
    (path := tmp_path / "vocab.txt").write_text("\n".join([*SPECIALS, "the", "cat"]))
    with pytest.raises(rt.InputError, match="has 7 tokens"):
        pretraining.job(CORPUS, **TINY, vocabulary=path, vocabulary_size=100)


def test_nomics_own_names_for_sizes_take_effect():
    config = {"n_layer": 1, "n_embd": 32, "n_head": 2, "n_inner": 48, "layer_norm_epsilon": 1e-5}
    job = pretraining.job(CORPUS, architecture="nomic_bert", config=config)
    inner = [x.shape for name, x in job.network.weights.items() if name.endswith("fc11.weight")]
    written = json.loads(job.files["config.json"])
    assert (inner, written["num_attention_heads"]) == ([(48, 32)], 2)
    assert written["layer_norm_eps"] == 1e-5
