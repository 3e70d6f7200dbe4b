"""Read a pickle as plain data, in time and memory that are in proportion to its size.

Python's unpickler cannot be held to that, whatever names it is allowed: it overflows the C stack
when it hashes a deep tuple, and never ends on a tuple that shares its halves.
"""

from __future__ import annotations

import pickletools
from collections.abc import Callable
from typing import Any

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = ("INT", "INT1", "INT2", "LONG", "LONG1", "FLOAT", "STRING", "UNICODE", "BYTES")


def unpickle(file: Any, find: Callable[[str, str], Any], persistent: Callable[[Any], Any]) -> Any:
    """`find` gives a stand-in for each global, which is called with its tuple of arguments.

    Sets become lists. Objects' attributes, and keys that are not strings, are dropped.
    """
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}

    def take(count: int | None = None) -> list[Any]:
        start = marks.pop() if count is None else len(stack) - count
        if not 0 <= start <= len(stack):
            raise ValueError("its pickle is damaged")
        items, stack[start:] = stack[start:], []
        return items

    argument: Any
    for opcode, argument, _ in pickletools.genops(file):
        match name := opcode.name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                marks.append(len(stack))
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(take(int(name[-1]) if name != "TUPLE" else None)))
            case "EMPTY_LIST" | "EMPTY_SET" | "LIST" | "FROZENSET":
                stack.append([] if name.startswith("EMPTY") else take())
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = take(1 if name == "APPEND" else None)
                list.extend(stack[-1], items)
            case "EMPTY_DICT":
                stack.append({})
            case "SETITEM" | "SETITEMS":
                items = take(2 if name == "SETITEM" else None)
                pairs = zip(items[::2], items[1::2], strict=True)
                dict.update(stack[-1], {k: value for k, value in pairs if isinstance(k, str)})
            case "GLOBAL" | "INST" | "STACK_GLOBAL":
                names = take(2) if argument is None else argument.split(" ", 1)
                stack.append(find(*map(str.strip, names)))
            case "REDUCE":
                function, arguments = take(2)
                stack.append(function(arguments))
            case "BINPERSID":
                stack.append(persistent(stack.pop()))
            case "BUILD" | "POP":
                stack.pop()
            case _ if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case _ if name.endswith(_LITERALS):
                stack.append(argument)
            case _:
                raise ValueError(f"its pickle has the opcode {name}, which tensors do not need")
    return stack.pop()
