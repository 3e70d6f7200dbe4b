"""The code for one call: each thread takes items until it has a chunk, and runs that as a job."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from graphrt.codegen import abi
from graphrt.codegen.staging import round_up
from graphrt.exporting.contents import Contents
from graphrt.exporting.pool import MUTEX_WORDS, Offer, Pool, holding
from graphrt.exporting.status import MESSAGE_BYTES, Status, attempt, message, refuse
from graphrt.runtime.chunks import CHUNK_ROWS
from graphrt.simd.hosted import Code, function
from graphrt.simd.records import Link, Record, Space, Word
from graphrt.simd.values import Count, Pointer, Value

KERNELS = "void prepare(long *job); void work(long *job, char *scratch, long heard);"
MOST_ROWS = 2 * CHUNK_ROWS  # A chunk takes no item after it has so many.


class Form(IntEnum):
    """Of a call's items."""

    IDS, TEXTS, PAIRS = range(3)


@dataclass(eq=False)
class Call(Record):
    contents: Contents
    pool = Word()
    weights = Word()
    form = Word()
    count = Word()
    items = Word()  # Addresses of texts, or all the ids.
    sizes = Link("i64")
    segments = Link("i32")
    results = Link("f32")
    offer = Space(Offer.words)
    mutex = Space(MUTEX_WORDS)  # For all that follows.
    taken = Word()
    ids_taken = Word()
    cuts = Word()
    status = Word()
    blamed = Word()
    message = Space(MESSAGE_BYTES // 8)

    @function
    def run(self) -> Value:
        k = self.k
        self.carry()
        Pool.of(self.pool).withdraw(Offer(self.offer))
        with k.when(self.status.differs(Status.OK)):
            k.c("memcpy", message(k), self.message, MESSAGE_BYTES)
        return self.status

    @function
    def carry(self) -> None:
        """Run chunks until no item is left, or one has failed."""
        k, chunk = self.k, _Chunk.new(self.k, self.contents, call=self)
        status = chunk.run_all()
        with holding(k, self.mutex):
            self.cuts += chunk.cuts
            earliest = self.status.equals(Status.OK) | (chunk.blamed < self.blamed)
            with k.when(status.differs(Status.OK) & earliest):
                self.status, self.blamed, self.taken = status, chunk.blamed, self.count
                k.c("memcpy", self.message, message(k), MESSAGE_BYTES)
        k.c("free", chunk.job)
        k.c("free", chunk.arena)

    def take(self) -> tuple[Value, Value]:
        """The number of the next item, which may be past the last, and where its ids begin."""
        k = self.k
        with holding(k, self.mutex):
            item, first_id = self.taken, self.ids_taken
            with k.when(item < self.count):
                self.taken += 1
                with k.when(self.form.equals(Form.IDS)):  # A bad length must move no one far.
                    length = k.max(0, k.min(self.sizes[item], self.contents.max_length))
                    self.ids_taken += length
        return item, first_id

    def post(self, offer: Offer, help: Callable[[Code, Pointer], Any], subject: Any) -> None:
        offer.help = self.k.module.define(help.__name__, ["i64*"], help)
        offer.subject, offer.call = subject, self
        Pool.of(self.pool).post(offer)


@dataclass(eq=False)
class _Chunk(Record):
    contents: Contents
    call = Word()
    job = Link("i64")  # One block holds the job, the items' numbers, the ids and the segments.
    numbers = Link("i64")
    ids = Link("i32")
    segments = Link("i32")
    arena = Word()
    arena_bytes = Word()
    count = Word()
    rows = Word()
    cuts = Word()
    blamed = Word()  # The item in hand.

    @property
    def _call(self) -> Call:
        return Call.of(self.call, self.contents)

    @property
    def _lengths(self) -> Pointer:
        return self.job + (abi.SLOTS + self.contents.image.slots)

    @function
    def run_all(self) -> None:
        k, call, contents = self.k, self._call, self.contents

        def help_call(_: Code, at: Pointer) -> None:
            Call(at, contents).carry()

        attempt(k, self._prepare())
        with k.repeat() as leave_if:
            attempt(k, self._fill())
            leave_if(self.count.equals(0))
            # Only the caller can get here first. A small batch is thus one chunk, run by all.
            with k.when(~Offer(call.offer).is_posted & (self.count < call.count)):
                call.post(Offer(call.offer), help_call, call)
            attempt(k, self._run())

    @function
    def _prepare(self) -> None:
        k, image, room = self.k, self.contents.image, MOST_ROWS + self.contents.max_length
        job_words = abi.SLOTS + image.slots + MOST_ROWS
        self.job = _allocate(k, 8 * (job_words + MOST_ROWS + room))
        self.numbers = self.job + job_words
        self.ids = self.numbers + MOST_ROWS
        self.segments = self.ids + room
        inputs = {"ids": self.ids, "segments": self.segments} | {
            name: k.data(np.full(MOST_ROWS, value, np.int32).tobytes())
            for name, value in self.contents.fixed_inputs.items()
        }
        for name, slot in image.inputs.items():
            self.job[abi.SLOTS + slot] = inputs[name].address
        offsets = self.contents.weights.offsets
        pairs = [n for slot, key in image.shared.items() for n in (slot, offsets[key])]
        table = k.module.table(k, pairs)
        with k.loop(0, len(pairs), 2) as row:
            self.job[table[row] + abi.SLOTS] = self._call.weights + table[row + 1]

    @function
    def _fill(self) -> None:
        k, call = self.k, self._call
        self.count = self.rows = 0
        with k.repeat() as leave_if:
            item, first_id = call.take()
            leave_if(item >= call.count)
            self.blamed = item
            attempt(k, self._add(item, first_id))
            # Judging by the items so far: is this a chunk, and would what is left be worth one?
            usual, left = self.rows // self.count, k.min(call.count - item - 1, MOST_ROWS)
            full = (self.rows + usual // 2 > CHUNK_ROWS) & (left * usual >= CHUNK_ROWS // 2)
            leave_if(full | (self.rows >= MOST_ROWS))

    @function
    def _add(self, item: Value, first_id: Value) -> None:
        k, call, contents, length = self.k, self._call, self.contents, self.k.var(0)
        ids, segments = self.ids + self.rows, self.segments + self.rows
        for form in k.cases(call.form, Form if contents.encoder else [Form.IDS]):
            if form is Form.IDS or not contents.encoder:
                length.value = self._copy_ids(item, first_id, ids, segments)
            else:
                places = [item] if form is Form.TEXTS else [2 * item, 2 * item + 1]
                texts = [self._text(item, place) for place in places]
                length.value, cut = contents.encoder.encode(k, item, texts, ids, segments)
                self._check_length(item, length.value)
                self.cuts += cut.to("i64")
        self._lengths[self.count], self.numbers[self.count] = length.value, item
        self.count += 1
        self.rows += length.value

    def _text(self, item: Value, index: Value) -> tuple[Pointer, Value]:
        k, call, size = self.k, self._call, self.k.var(0)
        text = k.pointer(k.pointer(call.items, "i64")[index], "u8")
        refuse(k, text.address.equals(0), Status.BAD_ARGUMENT, "item %ld is a null pointer", item)
        for has_sizes in k.cases(call.sizes.address.differs(0).to("i64"), (0, 1)):
            size.value = call.sizes[index] if has_sizes else k.c("strlen", text)
        return text, size.value

    def _copy_ids(self, item: Value, first: Value, ids: Pointer, segments: Pointer) -> Value:
        k, call, vocabulary = self.k, self._call, self.contents.vocabulary
        self._check_length(item, length := call.sizes[item])
        with k.loop(length) as place:
            ids[place] = token = k.pointer(call.items, "i32")[first + place]
            refuse(
                k, (token < 0) | (token >= vocabulary), Status.BAD_IDS,
                f"item %ld: id %ld is outside the vocabulary, whose ids are 0 to {vocabulary - 1}",
                item, token,
            )  # fmt: skip
            segments[place] = 0
            with k.when(call.segments.address.differs(0)):
                segments[place] = call.segments[first + place]
        return length

    def _check_length(self, item: Value, length: Value) -> None:
        least, most = self.contents.min_length, self.contents.max_length
        problem = f"item %ld has %lu tokens, and the model takes {least} to {most}"
        refuse(self.k, (length < least) | (length > most), Status.BAD_IDS, problem, item, length)

    @function
    def _run(self) -> None:
        k, call, contents, job = self.k, self._call, self.contents, self.job
        pool = Pool.of(call.pool)
        self.blamed = self.numbers[0]
        k.c("memset", job, 0, 8 * abi.SLOTS)
        job[abi.SEQUENCES], job[abi.PARTS] = self.count, pool.helpers + 1
        job[abi.YIELD] = k.word(k.imported("sched_yield"))
        job[abi.BELL] = (job + abi.SERIAL).address  # Helpers linger in the pool, not in the job.
        k.c("prepare", job)
        scratch = round_up(self.count * (4 * contents.computed_width), abi.ALIGNMENT)
        arena = scratch + round_up(job[abi.SCRATCH_BYTES], abi.ALIGNMENT)
        needed = arena + job[abi.ARENA_BYTES]
        with k.when(needed > self.arena_bytes):
            k.c("free", self.arena)
            self.arena = 0
            self.arena_bytes = needed + needed // 2  # Pages that are never touched cost nothing.
            self.arena = _allocate(k, self.arena_bytes)
        (output,) = contents.image.outputs.values()
        job[abi.SLOTS + output], job[abi.ARENA] = self.arena, self.arena + arena
        k.c("prepare", job)
        call.post(offer := Offer.new(k), _help_job, job)
        k.c("work", job, self.arena + scratch, abi.OWNER)
        pool.withdraw(offer)
        self._report_fault()
        self._deliver()

    def _report_fault(self) -> None:
        k, job = self.k, self.job
        with k.when(job[abi.FAULTS].differs(0), rarely=True):
            site, sequence, index, limit = (job[abi.FAULTS + n] for n in range(1, 5))
            self.blamed = self.numbers[sequence]
            problem = "item %ld, %s: id %ld is outside the table, whose ids are 0 to %ld"
            for number, name in self.contents.image.sites.items():
                details = (self.blamed, name, index, limit - 1)
                refuse(k, site.equals(number), Status.BAD_IDS, problem, *details)

    def _deliver(self) -> None:
        k, width = self.k, self.contents.width
        with k.loop(self.count) as sequence:
            self.blamed = item = self.numbers[sequence]
            row = k.pointer(self.arena, "f32") + sequence * self.contents.computed_width
            with k.loop(width) as column:
                problem = "the model gave NaN or infinity for item %ld"
                refuse(k, ~(abs(row[column]) < np.inf), Status.NOT_FINITE, problem, item)
                self._call.results[item * width + column] = row[column]


def _help_job(k: Code, job: Pointer) -> None:
    """With no memory for this thread, the job's owner manages alone."""
    scratch = _allocate(k, job[abi.SCRATCH_BYTES] + 1)
    k.c("work", job, scratch, abi.NO_LINGERING)
    k.c("free", scratch)


def _allocate(k: Code, size: Count) -> Pointer:
    block: Pointer = k.c("aligned_alloc", abi.ALIGNMENT, round_up(size, abi.ALIGNMENT))
    refuse(k, block.address.equals(0), Status.NO_MEMORY, "out of memory, for %ld bytes", size)
    return block
