"""BERT with ALiBi in place of its table of positions, so that texts may be of any length.

It reads a BERT checkpoint. One that was not trained with ALiBi runs too, but embeds less well:

    graphrt embed --builder examples/alibi_bert.py --max-length 2048 -p "A cat sits on the mat."
"""

import graphrt as rt
from graphrt.blocks import activation, alibi, attention, layer_norm, linear


@rt.architecture("bert")
def alibi_bert(cfg, w, text):
    eps, heads = cfg.layer_norm_eps, cfg.num_attention_heads
    x = w.embeddings.word_embeddings.weight[text.ids]
    x += w.embeddings.token_type_embeddings.weight[text.segments]
    x = layer_norm(x, w.embeddings.LayerNorm, eps)
    bias = alibi(heads)
    for layer in w.encoder.layer:
        q, k, v = (linear(x, layer.attention.self[name]) for name in ("query", "key", "value"))
        context = linear(attention(q, k, v, heads, bias=bias), layer.attention.output.dense)
        x = layer_norm(x + context, layer.attention.output.LayerNorm, eps)
        hidden = activation(cfg)(linear(x, layer.intermediate.dense))
        x = layer_norm(x + linear(hidden, layer.output.dense), layer.output.LayerNorm, eps)
        x.named("layer.#.output")
    return x
