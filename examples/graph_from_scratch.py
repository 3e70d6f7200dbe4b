"""A graph with no checkpoint: attention pooling, built, compiled, compared and saved.

python examples/graph_from_scratch.py [FOLDER]
"""

import sys
from pathlib import Path

import numpy as np

import graphrt as rt
from graphrt import ops

rng = np.random.default_rng(0)

g = rt.Graph()
x = g.input("x", ("n", 64))  # One sequence, of any length.
w = g.constant("w", rng.normal(0, 0.1, (96, 64)))
probes = g.constant("probes", rng.normal(0, 0.1, (4, 96)))
hidden = ops.gelu(ops.mul_mat(w, ops.norm(x)))
weights = ops.soft_max(ops.mul_mat(hidden, probes)).named("weights")  # [4, n]
g.output("pooled", ops.mul_mat(ops.permute(hidden), weights))
print(g)

batch = [{"x": rng.standard_normal((n, 64))} for n in (3, 50, 17)]
for item, result in zip(batch, rt.compile(g).run_batch(batch), strict=True):
    error = abs(result["pooled"] - rt.interpret(g, **item)["pooled"]).max()
    print(f"n = {len(item['x'])}: compiled is within {error:.0e} of interpreted")

print(rt.compile(g.tap("weights")).run(**batch[0])["weights"].round(2))
print(rt.inspect(g).profile(batch))

if len(sys.argv) > 1:
    g.save(Path(sys.argv[1]) / "pooling.msgpack")
    (Path(sys.argv[1]) / "pooling.html").write_text(rt.inspect(g).page(batch), encoding="utf-8")
