"""The architecture of codertimo's BERT-pytorch: pre-norm, with sinusoids. It is not Google's BERT.

There, save the weights and the words:

    torch.save(bert.state_dict(), "state.pt")
    Path("words.txt").write_text("\\n".join(vocab.itos), encoding="utf-8")

Here, make a model's folder of them, given the number of heads, and use it like any other:

    python examples/bert_pytorch.py state.pt words.txt 8 FOLDER
    graphrt embed -m FOLDER --builder examples/bert_pytorch.py -p "the cat sat"

Or train one: graphrt pretrain --builder examples/bert_pytorch.py -f corpus.txt -o FOLDER
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import graphrt as rt
from graphrt import ops
from graphrt.blocks import attention, gelu_tanh, linear, sinusoids


def norm(x, w):
    """It has the n - 1 standard deviation, and epsilon outside the root."""
    x -= ops.mean(x, axis=-1, keepdims=True)
    deviation = ops.sqrt(ops.sum(x * x, axis=-1, keepdims=True) / (x.shape[-1] - 1))
    return x * (1 / (deviation + 1e-6)) * w.a_2 + w.b_2


@rt.architecture("bert-pytorch")
def bert_pytorch(cfg, w, text):
    text.max_length = 512
    x = w.embedding.token.weight[text.ids]
    x += sinusoids(x.shape[-1]) + w.embedding.segment.weight[text.segments + 1]
    x.named("embeddings")
    for block in w.transformer_blocks:
        y = norm(x, block.input_sublayer.norm)
        q, k, v = (linear(y, part) for part in block.attention.linear_layers)
        context = attention(q, k, v, cfg.num_attention_heads, visible=text.ids != 0)
        x += linear(context, block.attention.output_linear)
        y = norm(x, block.output_sublayer.norm)
        x += linear(gelu_tanh(linear(y, block.feed_forward.w_1)), block.feed_forward.w_2)
    return x


@bert_pytorch.head("classify")
def next_sentence(cfg, w, x):
    """The training wrapper's state dict has this head."""
    return linear(x[:1], w.next_sentence.linear)


@bert_pytorch.head("fill_mask")
def masked_words(cfg, w, x):
    return linear(x, w.mask_lm.linear)


@bert_pytorch.sizes
def sizes(cfg):
    """For `graphrt pretrain`, which has no checkpoint to take them from."""
    width = cfg.hidden_size
    return {
        "token.weight": (cfg.vocab_size, width),
        "segment.weight": (3, width),
        "linear_layers": 3,
        "w_1": cfg.intermediate_size,
        "a_2": np.ones(width),
        "b_2": np.zeros(width),
        "next_sentence.linear": cfg.num_labels,
        "mask_lm.linear": cfg.vocab_size,
    }


def make_folder(state, words, heads, folder):
    words = Path(words).read_text(encoding="utf-8").splitlines()
    tokenizer = Tokenizer(models.WordLevel({w: n for n, w in enumerate(words)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(
        "<sos> $A <eos>", "<sos> $A <eos> $B:1 <eos>:1", [("<eos>", 2), ("<sos>", 3)]
    )
    folder = Path(folder)
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    shutil.copyfile(state, folder / "pytorch_model.bin")
    config = {"model_type": "bert-pytorch", "num_attention_heads": int(heads)}
    (folder / "config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    make_folder(*sys.argv[1:])
