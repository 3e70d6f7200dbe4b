"""The ops that graphs are built from. Axes are in NumPy order, and each means what its twin does.

An op's type rule, NumPy meaning and lowering sit together in one class.
"""

from graphrt.ops import arithmetic, functions, stored
from graphrt.ops.arithmetic import scale
from graphrt.ops.lookups import concat, gather, get_rows
from graphrt.ops.numbers import arange, cast
from graphrt.ops.products import mul_mat, mul_mat_id, relative_mul_mat
from graphrt.ops.reductions import max, mean, min, sum
from graphrt.ops.rows import cumsum, log_soft_max, norm, rms_norm, soft_max
from graphrt.ops.views import broadcast_to, permute, reshape, split, view

add, sub, mul, div = arithmetic.Add(), arithmetic.Sub(), arithmetic.Mul(), arithmetic.Div()
abs, cont, where = arithmetic.Abs(), arithmetic.Cont(), arithmetic.Where()
maximum, minimum = arithmetic.Maximum(), arithmetic.Minimum()
gelu, relu, silu = functions.Gelu(), functions.Relu(), functions.Silu()
sigmoid, tanh = functions.Sigmoid(), functions.Tanh()
exp, log, sqrt, floor = functions.Exp(), functions.Log(), functions.Sqrt(), functions.Floor()
in_place = stored.InPlace()
sin, cos = functions.Sin(), functions.Cos()

__all__ = [
    "abs", "add", "arange", "broadcast_to", "cast", "concat", "cont", "cos", "cumsum", "div", "exp",
    "floor", "gather", "gelu", "get_rows", "in_place", "log", "log_soft_max", "max", "maximum",
    "mean", "min", "minimum", "mul", "mul_mat", "mul_mat_id", "norm", "permute", "relative_mul_mat",
    "relu", "reshape", "rms_norm", "scale", "sigmoid", "silu", "sin", "soft_max", "split", "sqrt",
    "sub", "sum", "tanh", "view", "where",
]  # fmt: skip
