"""Jinja's sandbox keeps a template from Python. This also bounds its time and its memory."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from jinja2 import Environment, Template, nodes, pass_context
from jinja2.exceptions import SecurityError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

BUDGET = "the budget"  # No template can spell it.
_LONGEST_REPEAT = 2**20
_SIZED = (str, list, tuple, dict, range)
_WIDE_FIELD = re.compile(r"(%|\{[^{}]*:)[^{}\s]{0,3}\d{7}")  # As in "%0999999999d".


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = (abs(x) if isinstance(x, int | float) else len(x) for x in (left, right))
        if operator == "**" or next(sizes) * next(sizes) > _LONGEST_REPEAT:
            raise SecurityError("it asks for too much memory")
        return super().call_binop(context, operator, left, right)


@dataclass
class Budget:
    """A metered template must be given one, under the name `BUDGET`."""

    steps: int
    longest: int  # Of any text or list, and the largest number.

    def spend(self, steps: int, size: float) -> None:
        self.steps -= steps
        if self.steps < 0 or size > self.longest:
            raise SecurityError("it asks for too much time or memory")


def metered(sandbox: Environment, source: str, given: dict[str, Any]) -> Template:
    sandbox.filters["metered"] = _meter
    tree = _Metering().visit(sandbox.parse(source)).set_environment(sandbox)
    return sandbox.from_string(tree, given)


@pass_context  # Which also keeps Jinja from working it out as it compiles.
def _meter(context: Any, value: Any, loops: bool) -> Any:
    if loops and isinstance(value, Iterable) and not isinstance(value, _SIZED):
        value = list(value)
    size = abs(value) if type(value) is int else len(value) if isinstance(value, _SIZED) else 0
    context.parent[BUDGET].spend(1 + size * loops, size)
    return value


class _Metering(NodeTransformer):
    """Every loop, and every expression that can make a larger value, reports to the budget."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _reported(node.iter, loops=True)
        elif isinstance(node, nodes.CallBlock):  # Jinja needs its call as it was.
            node.call = node.call.node  # type: ignore[assignment]
        elif isinstance(
            node, nodes.Concat | nodes.BinExpr | nodes.Call | nodes.Filter | nodes.Name
        ):
            return node if getattr(node, "ctx", "load") != "load" else _reported(node)
        elif isinstance(node, nodes.Const) and _WIDE_FIELD.search(str(node.value)):
            raise SecurityError("it asks for too much memory")
        elif isinstance(node, nodes.Const) and isinstance(node.value, int):
            return _reported(node)
        return node


def _reported(node: Any, loops: bool = False) -> nodes.Filter:
    return nodes.Filter(node, "metered", [nodes.Const(loops)], [], None, None, lineno=node.lineno)
