"""Seeded random graphs: every kind of op and of weights, on awkward shapes, views of views, two
lengths and state."""

import math
import random

import numpy as np

import graphrt as rt
from graphrt import ops
from graphrt.graph.encodings import BYTE_FLOATS, ENCODINGS, Blocks, scale_shape
from graphrt.ops.stored import weights

WIDTHS = (1, 2, 3, 5, 8, 16, 17, 24, 33, 64, 70)
LENGTHS = (3, 4, 7, 16, 17, 31, 50, 67)
PASTS = (0, 1, 15, 40)  # How many rows a cache already has.
FORMATS = ("f32", "f16", "bf16", *BYTE_FLOATS, *ENCODINGS)


def random_blocks(name, rows, width, seed=0):
    """Every bit is random, but for the floats, which are kept moderate."""
    random, encoding = np.random.default_rng(seed), ENCODINGS[name]
    blocks = Blocks(random.integers(0, 256, (rows * width // encoding.size, encoding.nbytes), "u1"))
    for start in {encoding.unit, encoding.floor} - {None}:
        reals = random.normal(0, 1e-3, len(blocks.data))
        blocks.put_real(start, reals.astype("f2" if encoding.real == "f16" else "f4"))
    return blocks.data.reshape(rows, -1)


class RandomGraph:
    def __init__(self, seed, including=None):
        """It is sure to have the move that is named by `including`."""
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.graph, self.pasts = rt.Graph(), []
        self.tile = self.random.choice([(3, 5), (32, 16), (128, 128)])  # Of 8-bit floats.
        self.pool = [self.input(("n", self.width())), self.input(("m", self.width()))]
        moves = [getattr(self, name) for name in dir(self) if name.startswith("move_")]
        for _ in range(self.random.randint(2, 8)):
            self.add(self.random.choice(moves))
        while including and not self.add(getattr(self, f"move_{including}")):
            pass
        for _ in range(self.random.randint(2, 7)):
            self.add(self.random.choice(moves))
        used = {x for node in self.pool for x in rt.graph.tensor.ancestry(node.inputs)}
        for number, tensor in enumerate(self.pool):
            if tensor not in used or self.random.random() < 0.1:
                self.graph.output(f"y{number}", tensor)

    def add(self, move):
        result = move(self.pick())
        if fits := result is not None and self.elements(result) < 150_000 and result.ndim <= 4:
            self.pool.append(result)
        return fits

    def batch(self):
        items = []
        for _ in range(self.random.randint(1, 4)):
            lengths = {name: self.random.choice(LENGTHS) for name in "nm"}
            lengths |= {name: self.random.choice(PASTS) for name in self.pasts}
            items.append({
                name: self.array([lengths.get(dim, dim) for dim in x.shape], x.dtype)
                for name, x in self.graph.inputs.items()
            })  # fmt: skip
        return items

    def elements(self, x):
        lengths = dict.fromkeys(["n", "m", *self.pasts], max(LENGTHS))
        return math.prod(rt.graph.sizes.evaluate(dim, lengths) for dim in x.shape)

    def array(self, shape, dtype="f32"):
        if dtype == "i32":
            return self.numbers.integers(0, 3, shape, np.int32)
        return self.numbers.standard_normal(shape).astype(np.float32)

    def width(self):
        return self.random.choice(WIDTHS)

    def pick(self):
        return self.pool[-1] if self.random.random() < 0.7 else self.random.choice(self.pool)

    def axis(self, x):
        return self.random.randrange(x.ndim)

    def input(self, shape, dtype="f32"):
        return self.graph.input(f"x{len(self.graph.inputs)}", shape, dtype)

    def fresh(self, shape):
        """A tensor of this shape, of any kind that can have it."""
        if all(isinstance(dim, int) for dim in shape):
            kind = self.random.choice([self.graph.constant] * 3 + [self.graph.parameter, None])
            if kind:
                return kind("w", np.asarray(self.array(shape)))
        if all(isinstance(dim, int) or dim in ("n", "m") for dim in shape):
            return self.input(shape)
        total = ops.cont(0.5)
        for axis, dim in enumerate(shape):
            total = total + ops.sin(ops.arange(dim))[(..., *[None] * (len(shape) - axis - 1))]
        return total

    def stored(self, kind, shape):
        """Weights as a file would hold them, and the size of a typical one."""
        values = self.array(shape)
        if kind in ENCODINGS:
            seed = self.random.randrange(2**32)
            blocks = random_blocks(kind, math.prod(shape[:-1]), shape[-1], seed)
            size = float(np.sqrt(np.mean(ENCODINGS[kind].decode(blocks) ** 2)))
            return weights("w", blocks.reshape(*shape[:-1], -1), kind), size
        if kind in BYTE_FLOATS:  # Any sign and mantissa, and an exponent near 0.
            codes = self.numbers.integers(0x30, 0x40, shape, "u1") | np.uint8(values < 0) << 7
            scales = self.array(scale_shape(shape, self.tile))
            return weights("w", codes, kind, "", scales, self.tile), 1
        bits = (values.view("u4") >> 16).astype("u2")
        return weights(
            "w", {"f32": values, "f16": values.astype("f2"), "bf16": bits}[kind], kind
        ), 1

    def rows_for(self, kind, x):
        """x, in rows that are whole blocks of such weights."""
        size = ENCODINGS[kind].size if kind in ENCODINGS else 1
        if x.shape[-1] % size == 0:
            return x
        depth = size * self.random.randint(1, 3 if size < 256 else 1)
        return ops.concat([x, ops.sin(self.fresh((*x.shape[:-1], depth)))], -1)[..., :depth]

    def outputs(self):
        """From 64 of them, products read quantised weights in their blocks."""
        return self.random.choice([5, 33, 64, 64, 70, 70, 131])

    def partner(self, x):
        """Something that broadcasts against x."""
        if self.random.random() < 0.4:
            return self.random.choice([y for y in self.pool if y.shape == x.shape] or [x])
        shape = [dim if self.random.random() < 0.7 else 1 for dim in x.shape]
        return self.fresh(shape[self.random.randint(0, x.ndim) :])

    def move_function(self, x):
        return self.random.choice([
            ops.gelu, ops.relu, ops.silu, ops.tanh, ops.sigmoid, ops.abs, ops.sin, ops.cos,
            ops.cont, lambda x: -x, lambda x: x / 3, lambda x: ops.scale(x, 0.7),
            lambda x: ops.exp(-abs(x)), lambda x: ops.sqrt(x * x + 1),
            lambda x: ops.log(abs(x) + 1),
        ])(x)  # fmt: skip

    def move_arithmetic(self, x):
        y = self.partner(x)
        return self.random.choice([
            lambda: x + y, lambda: y - x, lambda: ops.tanh(x) * y, lambda: x / (abs(y) + 1),
            lambda: ops.maximum(x, y), lambda: ops.minimum(y, x), lambda: x * ops.tanh(y) + x,
        ])()  # fmt: skip

    def move_mask(self, x):
        if x.ndim:
            axis = self.axis(x)
            position = ops.arange(x.shape[axis])[(..., *[None] * (x.ndim - axis - 1))]
            return ops.where((position % 3 == 1) | (position // 2 > 4), x, self.partner(x))
        return None

    def move_row(self, x):
        if x.ndim:
            norms = [lambda x: ops.norm(x, 0.1), lambda x: ops.rms_norm(x, 0.1)]
            return self.random.choice([*norms, ops.soft_max, lambda x: ops.cumsum(x) / 8])(x)
        return None

    def move_reduce(self, x):
        reduce = self.random.choice([ops.mean, ops.max, ops.min, lambda *a: ops.sum(*a) / 50])
        axis = self.axis(x) if x.ndim and self.random.random() < 0.9 else None
        return reduce(x, axis, self.random.random() < 0.5)

    def move_permute(self, x):
        return ops.permute(x, self.random.sample(range(x.ndim), x.ndim))

    def move_reshape(self, x):
        if x.ndim < 2:
            return x[None]
        shape, axis = list(x.shape), self.random.randrange(x.ndim - 1)
        if isinstance(shape[-1], int) and shape[-1] % 2 == 0 and self.random.random() < 0.5:
            return ops.reshape(x, [*shape[:-1], 2, -1])
        pair = self.random.choice([[-1], [shape[axis + 1], shape[axis]]])
        return ops.reshape(x, [*shape[:axis], *pair, *shape[axis + 2 :]])

    def move_view(self, x):
        def index(dim):
            choices = [slice(None), slice(None), 0, -1, slice(None, None, -1), slice(1)]
            if dim in ("n", "m") or (isinstance(dim, int) and dim > 2):
                choices += [slice(1, None), slice(None, -1), slice(1, 3), slice(-2, None)]
            return self.random.choice(choices + [slice(None, None, 2)] * isinstance(dim, int))

        return x[tuple(map(index, x.shape))]

    def move_concat(self, x):
        if x.ndim:
            shape, axis = list(x.shape), self.axis(x)
            shape[axis] = self.random.choice([self.width(), self.width(), "m"])
            parts = [x, self.fresh(rt.graph.sizes.as_shape(shape)), -x]
            return ops.concat(self.random.sample(parts, self.random.randint(2, 3)), axis)
        return None

    def move_lookup(self, x):
        if not x.ndim:
            return ops.broadcast_to(x, ("n", 3))
        if self.random.random() < 0.5:
            return ops.get_rows(x, self.input(("m",), "i32") % x.shape[0])
        axis = self.axis(x)
        shape = [dim if dim in ("n", "m", *WIDTHS) else 1 for dim in x.shape]
        shape[axis] = self.width()
        return ops.gather(x, self.input(shape, "i32") % x.shape[axis], axis)

    def move_linear(self, x):
        if not x.ndim or not isinstance(x.shape[-1], int):
            return None
        width = self.width()
        layers = [
            ops.mul_mat(self.fresh((width, x.shape[-1])), x) / math.sqrt(x.shape[-1])
            + self.fresh((width,))
            for _ in range(self.random.randint(1, 2))
        ]
        return layers[0] if len(layers) == 1 else ops.tanh(layers[0]) * layers[1]

    def move_product(self, x):
        if x.ndim < 2:
            return None
        stack = [self.random.choice([dim, 1]) for dim in x.shape[:-2]]
        columns = rt.graph.sizes.as_dim(self.random.choice([self.width(), "m"]))
        if self.random.random() < 0.5:
            return ops.mul_mat(self.fresh((*stack, columns, x.shape[-1])), x) / 8
        flipped = self.fresh((x.shape[-1], columns))
        return ops.mul_mat(ops.permute(flipped, (1, 0)), x) / 8

    def move_attention(self, x):
        if x.ndim < 2:
            return None
        keys = rt.graph.sizes.as_dim(self.random.choice(["n", "m", 5]))
        scores = ops.mul_mat(self.fresh((*x.shape[:-2], keys, x.shape[-1])), x) / 8
        distance = ops.arange(x.shape[-2])[:, None] % keys - ops.arange(keys)
        scores = self.random.choice([
            lambda: scores, lambda: scores - 0.1 * abs(distance), lambda: 2 * ops.tanh(scores),
            lambda: ops.where(distance >= 0, scores, -math.inf),
            lambda: ops.where(abs(distance) > 2, -math.inf, scores),
            lambda: scores + ops.get_rows(self.fresh((4,)), ops.minimum(abs(distance), 3)),
        ])()  # fmt: skip
        values = self.fresh((*x.shape[:-2], keys, self.width()))
        order = (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)
        return ops.mul_mat(ops.permute(values, order), ops.soft_max(scores))

    def move_quantised(self, x):
        if not x.ndim or not isinstance(x.shape[-1], int):
            return None
        x = self.rows_for(kind := self.random.choice(FORMATS[1:]), x)
        w, size = self.stored(kind, (self.outputs(), x.shape[-1]))
        if x.ndim > 1 and x.shape[-2] in ("n", "m") and self.random.random() < 0.4:  # As if tied.
            x += ops.get_rows(w, self.input(x.shape[-2:-1], "i32") * 2) / size
        return ops.mul_mat(w, x) / (size * math.sqrt(x.shape[-1]))

    def move_experts(self, x):
        if x.ndim != 2 or not isinstance(x.shape[1], int):
            return None
        kind = self.random.choice([self.random.choice(FORMATS[:5]), self.random.choice(FORMATS)])
        rows, count = self.rows_for(kind, x), self.random.randint(1, 3)
        shape = (self.outputs(), rows.shape[-1])
        if self.random.random() < 0.5:
            experts, size = self.stored(kind, (4, *shape))
        else:
            experts, sizes = zip(*(self.stored(kind, shape) for _ in range(4)), strict=True)
            size = max(sizes)
        # Integers choose, as a rounding error in a router's scores would change the whole result.
        shift = self.input((x.shape[0] if x.shape[0] in ("n", "m") else 1, count), "i32")
        choices = (ops.arange(x.shape[0])[:, None] // 5 + shift) % self.random.randint(1, 4)
        rows = rows[:, None] * self.random.choice([1, self.fresh((count, 1))])
        y = ops.mul_mat_id(experts, rows, choices) / (size * math.sqrt(shape[1]))
        return self.random.choice([y, ops.sum(y * ops.soft_max(self.fresh((count,)))[:, None], 1)])

    def move_state(self, x):
        """A cache that gains x's rows, or an average of one size."""
        if not x.ndim or not all(isinstance(dim, int) for dim in x.shape[1:]):
            return None
        name = f"state{len(self.graph.states)}"
        if self.random.random() < 0.6:
            self.pasts.append(past := f"past{len(self.pasts)}")
            state = self.graph.state(name, (past, *x.shape[1:]))
            self.graph.update(state, grown := ops.concat([state, x]))
            return grown
        state = self.graph.state(name, x.shape[1:])
        self.graph.update(state, average := 0.5 * state + ops.mean(x, 0))
        return x + self.random.choice([state, average])
