"""The small executable. It uses the library through its header, as any program would."""

from __future__ import annotations

import functools
import json
import operator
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
  -q, --query TEXT   Pair each text with this, which goes first.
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
        for block in (command.texts, command.ids, command.results):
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
    query = Word()
    texts = Link("i64")  # With room for as many again.
    count = Word()
    with_ids = Word()  # How many of the texts are lists of ids.
    ids = Link("i32")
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
        self.texts, self.results = k.c("calloc", count, 16), k.c("calloc", count, 4 * width)
        self.ids = k.c("calloc", count, 4 * self.contents.max_length)
        for block in (self.texts, self.results, self.ids):
            with k.when(block.address.equals(0)):
                self.stop(_FAILED, "out of memory")
        self._parse(count, arguments)
        with k.when(self.folder.equals(0) | self.count.equals(0)):
            self.stop(_MISUSED, "give -m DIR and -p TEXT; -h lists the options")
        with k.when((self.with_ids > 0) & ((self.with_ids < self.count) | self.query.differs(0))):
            self.stop(_MISUSED, "-i does not go with -p or -q")
        with k.when((self.with_ids | self.query).equals(0) & (self.contents.task == "rerank")):
            self.stop(_MISUSED, "give the query with -q")
        model = k.stack(1, "i64")
        self._check(self.call("load", self.folder, self.threads, model))
        self.model = model[0]
        with k.when(self.with_ids.equals(0)):
            self._run_texts()
        with k.when(self.with_ids > 0):
            self._run_ids()
        with k.when((cuts := self.call("last_cuts")) > 0):
            limit = self.contents.max_length
            self.say(f"cut %ld of %ld texts to max_length, {limit} tokens", cuts, self.count)
        with k.loop(self.count) as item:
            with k.loop(width) as column:
                opening = k.select(column.equals(0), k.word("["), k.word(", "))
                k.c("printf", "%s%.9g", opening, self.results[item * width + column])
            k.c("printf", "]\n")

    def _parse(self, count: Value, arguments: Pointer) -> None:
        k, contents = self.k, self.contents
        usage = _USAGE.format(
            name=contents.name,
            what="vector" if contents.task == "embed" else "scores",
            weights=contents.weights.name,
            threads=_USUAL_THREADS,
        )
        with k.loop(1, count, 2) as place:
            flag, value = arguments[place], arguments[place + 1]  # The list ends with a null.
            given = {
                name: k.c("strcmp", flag, f"-{name[0]}").equals(0)
                | k.c("strcmp", flag, f"--{name}").equals(0)
                for name in ("help", "labels", "model", "threads", "prompt", "query", "ids")
            }
            for name, text in (("help", usage), ("labels", json.dumps(contents.labels) + "\n")):
                with k.when(given[name]):
                    k.c("printf", "%s", text)
                    k.leave()
            with k.when(~functools.reduce(operator.or_, given.values())):
                self.stop(_MISUSED, "there is no option %s; -h lists them", flag)
            with k.when(value.equals(0)):
                self.stop(_MISUSED, "%s needs a value", flag)
            with k.when(given["model"]):
                self.folder = value
            with k.when(given["query"]):
                self.query = value
            with k.when(given["threads"]):
                self.threads, end = self._number(value)
                with k.when(end[0].differs(0)):
                    self.stop(_MISUSED, "%s needs a whole number, not %s", flag, value)
            with k.when(given["prompt"] | given["ids"]):
                self.texts[self.count] = value
                self.count += 1
                self.with_ids += given["ids"].to("i64")

    def _run_texts(self) -> None:
        k, texts, count = self.k, self.texts, self.count
        with k.when(self.query.equals(0)):
            self._check(self.call("run_batch", self.model, texts, 0, count, self.results))
        with k.when(self.query.differs(0)):
            with k.loop(count) as done:  # From the last, so that none is overwritten unread.
                item = count - 1 - done
                texts[2 * item + 1], texts[2 * item] = texts[item], self.query
            self._check(self.call("run_pairs", self.model, texts, 0, count, self.results))

    def _run_ids(self) -> None:
        k, most = self.k, self.contents.max_length
        lengths, total = self.texts + self.count, k.var(0)
        with k.loop(self.count) as item:
            rest = k.var(self.texts[item])
            with k.repeat() as leave_if:
                rest.value += k.c("strspn", rest.value, " ,[]\t\r\n")
                leave_if(k.pointer(rest.value, "u8")[0].equals(0))
                with k.when(lengths[item] >= most):
                    self.stop(_FAILED, f"item %ld has more than {most} ids", item)
                token, end = self._number(rest.value)
                self.ids[total.value], rest.value = token.to("i32"), end.address
                lengths[item] += 1
                total.value += 1
        self._check(
            self.call("run_ids", self.model, self.ids, 0, lengths, self.count, self.results)
        )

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
