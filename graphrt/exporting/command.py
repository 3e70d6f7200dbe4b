"""The small executable. It uses the library through its header, as any program would."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from graphrt.exporting.contents import Contents
from graphrt.simd.hosted import Code, HostedModule, function
from graphrt.simd.records import Link, Record, Word
from graphrt.simd.targets import baseline
from graphrt.simd.values import Pointer, Value

_USAGE = """\
Usage: {name} -m DIR -p TEXT [-t THREADS]

Prints the {what} of each text as a JSON array, on a line of its own.

  -m, --model DIR    The folder that holds {weights}.
  -p, --prompt TEXT  May be repeated.
  -i, --ids IDS      Token ids in place of a text, such as "101 7592 102". May be repeated.
  -t, --threads N    [default: the cores available, up to {threads}]
  -l, --labels       Print a classifier's labels, in the order of its scores.
"""
_USUAL_THREADS = 4  # One text gains little from more, and a container may be allowed few.
_CPU_SET_BITS = 1024
_STANDARD_ERROR = 2
_FAILED, _MISUSED = 1, 2


def command_module(contents: Contents) -> HostedModule:
    def main(k: Code, count: Value, arguments: Pointer) -> Value:
        command = _Command.new(k, contents, threads=_usual_threads(k))
        status = command.run(count.to("i64"), arguments)
        command.call("free", command.model)
        for block in (command.texts, command.results):
            k.c("free", block)
        with k.when(k.c("fflush", 0).differs(0)):
            command.stop(_FAILED, "cannot write the output: %m")
        return status

    module = HostedModule(baseline(contents.target.arch), contents.header)
    module.define("main", ["i32", "i64*"], main, public=True, result="i32")
    return module


@dataclass(eq=False)
class _Command(Record):
    contents: Contents
    folder = Word()
    threads = Word()
    texts = Link("i64")
    count = Word()
    with_ids = Word()  # How many of the texts are lists of ids.
    model = Word()
    results = Link("f32")

    def call(self, name: str, *arguments: Any) -> Any:
        return self.k.c(f"{self.contents.name}_{name}", *arguments)

    def say(self, text: str, *details: Any) -> None:
        self.k.c("dprintf", _STANDARD_ERROR, f"{self.contents.name}: {text}\n", *details)

    def stop(self, status: int, text: str, *details: Any) -> None:
        self.say(text, *details)
        self.k.leave(status)

    @function
    def run(self, count: Value, arguments: Pointer) -> None:
        k, width = self.k, self.contents.width
        self.texts, self.results = k.c("calloc", count, 8), k.c("calloc", count, 4 * width)
        with k.when(self.texts.address.equals(0) | self.results.address.equals(0)):
            self.stop(_FAILED, "out of memory")
        self._parse(count, arguments)
        with k.when(self.folder.equals(0) | self.count.equals(0)):
            self.stop(_MISUSED, "give -m DIR and -p TEXT; -h lists the options")
        with k.when((self.with_ids > 0) & (self.with_ids < self.count)):
            self.stop(_MISUSED, "give -p or -i, not both")
        model = k.stack(1, "i64")
        self._check(self.call("load", self.folder, self.threads, model))
        self.model = model[0]
        with k.when(self.with_ids.equals(0)):
            self._check(self.call("run_batch", self.model, self.texts, 0, self.count, self.results))
        with k.when((cuts := self.call("last_cuts")) > 0):
            limit = self.contents.max_length
            self.say(f"cut %ld of %ld texts to max_length, {limit} tokens", cuts, self.count)
        with k.loop(self.with_ids) as item:
            self._run_ids(self.texts[item], self.results + item * width)
        with k.loop(self.count) as item:
            with k.loop(width) as column:
                opening = k.select(column.equals(0), k.word("["), k.word(", "))
                k.c("printf", "%s%.9g", opening, self.results[item * width + column])
            k.c("printf", "]\n")

    def _parse(self, count: Value, arguments: Pointer) -> None:
        k, contents = self.k, self.contents
        usage = _USAGE.format(
            name=contents.name,
            what="scores" if contents.labels else "vector",
            weights=contents.weights.name,
            threads=_USUAL_THREADS,
        )
        with k.loop(1, count, 2) as place:
            flag, value = arguments[place], arguments[place + 1]  # The list ends with a null.
            given = {
                name: k.c("strcmp", flag, f"-{name[0]}").equals(0)
                | k.c("strcmp", flag, f"--{name}").equals(0)
                for name in ("help", "labels", "model", "threads", "prompt", "ids")
            }
            for name, text in (("help", usage), ("labels", json.dumps(contents.labels) + "\n")):
                with k.when(given[name]):
                    k.c("printf", "%s", text)
                    k.leave()
            with k.when(~(given["model"] | given["threads"] | given["prompt"] | given["ids"])):
                self.stop(_MISUSED, "there is no option %s; -h lists them", flag)
            with k.when(value.equals(0)):
                self.stop(_MISUSED, "%s needs a value", flag)
            with k.when(given["model"]):
                self.folder = value
            with k.when(given["threads"]):
                self.threads, end = self._number(value)
                with k.when(end[0].differs(0)):
                    self.stop(_MISUSED, "%s needs a whole number, not %s", flag, value)
            with k.when(given["prompt"] | given["ids"]):
                self.texts[self.count] = value
                self.count += 1
                self.with_ids += given["ids"].to("i64")

    def _run_ids(self, text: Value, result: Pointer) -> None:
        k, most = self.k, self.contents.max_length
        ids, length, rest = k.stack(most, "i32"), k.stack(1, "i64"), k.var(text)
        length[0] = 0
        with k.repeat() as leave_if:
            rest.value += k.c("strspn", rest.value, " ,[]\t\r\n")
            leave_if(k.pointer(rest.value, "u8")[0].equals(0))
            with k.when(length[0] >= most):
                self.stop(_FAILED, f"the model takes at most {most} ids")
            token, end = self._number(rest.value)
            ids[length[0]], rest.value = token.to("i32"), end.address
            length[0] += 1
        self._check(self.call("run_ids", self.model, ids, 0, length, 1, result))

    def _number(self, text: Value) -> tuple[Value, Pointer]:
        """The whole number that a text starts with, and what follows it."""
        k, end = self.k, self.k.stack(1, "i64")
        number = k.c("strtol", text, end, 10)
        with k.when(end[0].equals(text) | number.differs(number.to("i32").to("i64"))):
            self.stop(_MISUSED, "expected a whole number of 32 bits, not '%.40s'", text)
        return number, k.pointer(end[0], "u8")

    def _check(self, status: Value) -> None:
        with self.k.when(status.differs(0)):
            self.stop(_FAILED, "%s", self.call("last_error"))


def _usual_threads(k: Code) -> Value:
    allowed, cores = k.stack(_CPU_SET_BITS // 64, "i64"), k.var(_USUAL_THREADS)
    with k.when(k.c("sched_getaffinity", 0, _CPU_SET_BITS // 8, allowed).equals(0)):
        cores.value = 0
        with k.loop(_CPU_SET_BITS // 64) as word:
            cores.value += k.overloaded("llvm.ctpop", allowed[word])
    return k.min(cores.value, _USUAL_THREADS)
