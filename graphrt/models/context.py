"""What a decoder's builder is given: the new tokens, and a memory of those before them."""

from __future__ import annotations

from functools import cached_property

from graphrt import ops
from graphrt.graph.graph import Graph
from graphrt.graph.sizes import as_dim
from graphrt.graph.tensor import Tensor, check_tensor

ONCE = "source."  # How the names of the tensors that `once` marks begin.


class Context:
    """`n` new tokens, after `past` others."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self.ids = graph, graph.input("ids", ["n"], "i32")
        self.max_length: int | None = None
        self.usual_length: int | None = None  # The default context, if it is less than that.
        self.caches: dict[str, Tensor] = {}  # Each state's next value.
        n, past = as_dim("n"), as_dim("past")
        self.positions = ops.arange(past, past + n)
        self.distances = ops.arange(past + n)[None, :] - self.positions[:, None]
        self.visible = self.distances <= 0

    def remember(self, rows: Tensor) -> Tensor:
        """Add a row for each new token to a cache of its own, and give all `past + n` rows."""
        name = f"cache.{len(self.caches)}"
        earlier = self._graph.state(name, ("past", *check_tensor(rows).shape[1:]))
        self.caches[name] = ops.concat([earlier, rows])
        return self.caches[name]

    @cached_property
    def source(self) -> Tensor:
        """For a model with an encoder: the ids of the `m` tokens that it reads."""
        return self._graph.input("source", ["m"], "i32")

    def once(self, x: Tensor) -> Tensor:
        """Mark rows that come from `source` alone, so that each step need not work them out."""
        return x.named(f"{ONCE}#")
