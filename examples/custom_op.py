"""Two ops of one's own. Each fuses as graphrt's own ops of its kind do.

python examples/custom_op.py
"""

import numpy as np

import graphrt as rt
from graphrt import ops


@rt.op("leaky_square")
class LeakySquare(rt.Elementwise):
    """x * x above zero, and a gentle slope below. It joins the epilogue of a product."""

    slope: float = 0.01

    def reference(self, x):
        return np.where(x > 0, x * x, self.slope * x)

    def emit(self, k, x):
        return x * k.select(x > 0, x, self.slope)


@rt.op("log_sum_exp")
class LogSumExp(rt.RowOp):
    """One number for each row."""

    def infer(self, x):
        if x.dtype != "f32" or not x.ndim:
            raise rt.GraphError("it needs rows of f32")
        return rt.Type((*x.shape[:-1], 1), "f32")

    def reference(self, x):
        return np.logaddexp.reduce(x, axis=-1, keepdims=True)

    def emit(self, k, x):
        peak = x.max()
        return peak + k.log(x.map(lambda v: k.exp(v - peak)).sum())


def build():
    g = rt.Graph()
    w = g.constant("w", np.random.default_rng(0).normal(0, 0.2, (50, 24)))
    g.output("y", LogSumExp()(LeakySquare(0.1)(ops.mul_mat(w, g.input("x", ("n", 24))))))
    return g


if __name__ == "__main__":
    inspection = rt.inspect(build())
    print(inspection.dump("scheduled"))
    print(inspection.check({"x": np.random.default_rng(1).standard_normal((9, 24))}))
