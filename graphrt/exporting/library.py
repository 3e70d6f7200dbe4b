"""The functions that the header declares. Their types are read from it, so the two agree."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from graphrt.exporting.calls import KERNELS, Call, Form
from graphrt.exporting.contents import Contents
from graphrt.exporting.pool import Pool
from graphrt.exporting.processor import check_processor
from graphrt.exporting.status import Status, attempt, fail, message, refuse, refuse_null
from graphrt.exporting.weights import Weights
from graphrt.runtime.program import MOST_THREADS
from graphrt.simd.hosted import Code, HostedModule, function, prototypes
from graphrt.simd.records import Record, Space
from graphrt.simd.targets import baseline
from graphrt.simd.values import Count, Pointer, Value


def library_module(contents: Contents) -> HostedModule:
    """For the baseline target, so that loading can fail on any CPU without a fault."""
    module, interface = HostedModule(baseline(contents.target.arch), KERNELS), _Interface(contents)
    for name, (result, parameters, _) in prototypes(contents.header).items():
        body: Callable[..., Any] = getattr(interface, name.removeprefix(f"{contents.name}_"))
        module.define(name, parameters, body, public=True, result=result)
    return module


@dataclass(eq=False)
class _Handle(Record):
    contents: Contents
    _weights = Space(Weights.words)
    _pool = Space(Pool.words)

    @property
    def weights(self) -> Weights:
        return Weights(self._weights, self.contents.weights)

    @function
    def open(self, folder: Pointer, threads: Value) -> None:
        attempt(self.k, self.weights.open(folder))
        attempt(self.k, Pool(self._pool).start(threads - 1))

    @function
    def close(self) -> None:
        Pool(self._pool).stop()
        self.weights.close()
        self.k.c("free", self)

    def run(self, form: Form, count: Count, **arrays: Any) -> Value:
        k = self.k
        attempt(k, self.weights.verify())
        pool, weights = Pool(self._pool).usable(), self.weights.content
        call = Call.new(
            k, self.contents, pool=pool, weights=weights, form=form, count=count, **arrays
        )
        status = call.run()
        _cuts(k)[0] = call.cuts
        return status


@dataclass(frozen=True)
class _Interface:
    contents: Contents

    def load(self, k: Code, folder: Pointer, threads: Value, model: Pointer) -> None:
        refuse_null(k, model=model)
        model[0] = 0
        refuse_null(k, folder=folder)
        refuse(k, folder[0].equals(0), Status.BAD_ARGUMENT, "the folder's name is empty")
        problem = f"threads must be from 1 to {MOST_THREADS}, not %ld"
        refuse(k, (threads < 1) | (threads > MOST_THREADS), Status.BAD_ARGUMENT, problem, threads)
        attempt(k, check_processor(k, self.contents.target))
        handle = _Handle(k.c("calloc", _Handle.words, 8).cast("i64"), self.contents)
        refuse(k, k.word(handle).equals(0), Status.NO_MEMORY, "out of memory")
        status = handle.open(folder, threads.to("i64"))
        with k.when(status.differs(Status.OK)):
            handle.close()
            k.leave(status)
        model[0] = k.word(handle)

    def free(self, k: Code, model: Pointer) -> None:
        with k.when(model.address.differs(0)):
            _Handle(model, self.contents).close()

    def run(self, k: Code, model: Pointer, text: Pointer, size: Value, result: Pointer) -> Value:
        refuse_null(k, text=text, result=result)
        texts, sizes = k.stack(1, "i64"), k.stack(1, "i64")
        texts[0], sizes[0] = text.address, size
        return self.run_batch(k, model, texts, sizes, 1, result)

    def run_batch(self, k: Code, *arguments: Any) -> Value:
        return self._run_texts(k, Form.TEXTS, *arguments)

    def run_pairs(self, k: Code, *arguments: Any) -> Value:
        return self._run_texts(k, Form.PAIRS, *arguments)

    def run_ids(
        self, k: Code, model: Pointer, ids: Pointer, segments: Pointer, lengths: Pointer,
        count: Value, results: Pointer,
    ) -> Value:  # fmt: skip
        _check_batch(k, model, count, ids=ids, lengths=lengths, results=results)
        arrays = {"items": ids, "segments": segments, "sizes": lengths, "results": results}
        return _Handle(model, self.contents).run(Form.IDS, count, **arrays)

    def tokenize(self, k: Code, text: Pointer, size: Value, ids: Pointer, count: Pointer) -> None:
        self._need_tokenizer(k)
        refuse_null(k, text=text, ids=ids, count=count)
        if self.contents.encoder:
            count[0], cut = self.contents.encoder.encode(k, 0, [(text, size)], ids, None)
            _cuts(k)[0] = cut.to("i64")

    def width(self, k: Code) -> int:
        return self.contents.width

    def max_length(self, k: Code) -> int:
        return self.contents.max_length

    def label(self, k: Code, index: Value) -> None:
        for number in k.cases(index, range(len(self.contents.labels))):
            k.leave(self.contents.labels[number])

    def last_error(self, k: Code) -> Pointer:
        return message(k)

    def last_cuts(self, k: Code) -> Value:
        return _cuts(k)[0]

    def _run_texts(
        self, k: Code, form: Form, model: Pointer, texts: Pointer, sizes: Pointer, count: Count,
        results: Pointer,
    ) -> Value:  # fmt: skip
        self._need_tokenizer(k)
        if form is Form.TEXTS and self.contents.task == "rerank":
            fail(k, Status.BAD_ARGUMENT, "a reranker takes pairs, of a query and a document")
        _check_batch(k, model, count, texts=texts, results=results)
        arrays = {"items": texts, "sizes": sizes, "results": results}
        return _Handle(model, self.contents).run(form, count, **arrays)

    def _need_tokenizer(self, k: Code) -> None:
        if not self.contents.encoder:
            problem = "this model takes only token ids, as %s"
            fail(k, Status.NO_TOKENIZER, problem, self.contents.obstacle)


def _check_batch(k: Code, model: Pointer, count: Count, **arrays: Pointer) -> None:
    refuse_null(k, model=model)
    refuse(k, k.index(count) < 0, Status.BAD_ARGUMENT, "count is negative")
    with k.when(k.index(count) > 0):  # An empty container may have no address.
        refuse_null(k, **arrays)


def _cuts(k: Code) -> Pointer:
    return k.thread_local("cuts", 1, "i64")
