"""A handle's helper threads. As in runtime/pool.py, a caller works on its own call and posts
offers, which idle helpers take up.

On Linux, a mutex or a condition variable that is all zeros is ready for use.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from graphrt.codegen import abi
from graphrt.exporting.status import Status, refuse
from graphrt.simd.hosted import Code, function
from graphrt.simd.records import Link, Record, Space, Word
from graphrt.simd.values import Count, Pointer, Value

MUTEX_WORDS = 8  # Or a condition variable's.
_SIGNAL_SET_BYTES, _SET_MASK = 128, 2
_ANY_CALL = 0


@contextmanager
def holding(k: Code, mutex: Pointer) -> Iterator[None]:
    k.c("pthread_mutex_lock", mutex)
    yield
    k.c("pthread_mutex_unlock", mutex)


class Offer(Record):
    following = Word()  # First, so that an offer's address is that of its link to the next.
    help = Word()  # A function of the subject, which returns when nothing is left to start.
    subject = Word()
    call = Word()  # What tells one call's offers from another's.
    visitors = Space()

    @property
    def is_posted(self) -> Value:
        return self.help.differs(0)


class Pool(Record):
    first = Space()  # Of the offers, oldest first.
    bell = Space()  # Advances with each offer.
    closing = Word()
    process = Word()
    helpers = Word()
    threads = Link("i64")
    mutex = Space(MUTEX_WORDS)
    changed = Space(MUTEX_WORDS)

    @function
    def start(self, count: Value) -> None:
        """If the system has fewer threads to give, it does with those."""
        k = self.k
        self.process, self.threads = k.c("getpid"), k.c("calloc", count + 1, 8)
        refuse(k, self.threads.address.equals(0), Status.NO_MEMORY, "out of memory")
        serve = k.module.define("serve", ["i64*"], lambda _, at: Pool(at)._serve(), result="u8*")
        # Threads inherit the mask, and the program's signals are not for these.
        every, before = k.stack(_SIGNAL_SET_BYTES), k.stack(_SIGNAL_SET_BYTES)
        k.c("sigfillset", every)
        k.c("pthread_sigmask", _SET_MASK, every, before)
        with k.loop(count):
            failure = k.c("pthread_create", self.threads + self.helpers, 0, serve, self)
            self.helpers += failure.equals(0).to("i64")
        k.c("pthread_sigmask", _SET_MASK, before, 0)

    @function
    def stop(self) -> None:
        k = self.k
        with k.when(self._is_in_this_process()):
            with self._announcing():
                self.closing = 1
            with k.loop(self.helpers) as helper:
                k.c("pthread_join", self.threads[helper], 0)
        k.c("free", self.threads)

    def usable(self) -> Pool:
        """A forked child has none of the helpers, and their locks may be held for ever."""
        k = self.k
        return Pool.of(k.select(self._is_in_this_process(), k.word(self), k.word(Pool.new(k))))

    @function
    def post(self, offer: Offer) -> None:
        with self._announcing():
            self._link_to(0)[0] = self.k.word(offer)

    @function
    def withdraw(self, offer: Offer) -> None:
        """Returns when its last visitor has left, and helps with its call's work till then."""
        k = self.k

        def is_deserted(_: Value) -> Value:
            deserted = offer.visitors.acquire().equals(0)
            with k.when(~deserted & self.first.acquire().differs(0)):
                self._help_once(offer.call)
            return deserted

        self._drop(offer)
        k.wait(is_deserted, lambda: k.c("sched_yield"))

    def _serve(self) -> None:
        k = self.k
        with k.repeat():
            heard = self.bell.acquire()
            with k.when(self._help_once(_ANY_CALL).equals(0)):
                k.wait(
                    lambda spins: self.bell.acquire().differs(heard) | (spins > abi.LINGER_SPINS),
                    lambda: k.c("sched_yield"),
                )
                with holding(k, self.mutex):
                    closing = self.closing.differs(0)
                    with k.when(self.first[0].equals(0) & ~closing):
                        k.c("pthread_cond_wait", self.changed, self.mutex)
                with k.when(closing):
                    k.leave()

    @function
    def _help_once(self, call: Count) -> Value:
        """Take up the oldest offer of a call, and say whether there was one."""
        k, call = self.k, self.k.index(call)
        with holding(k, self.mutex):
            address = k.var(self.first[0])
            with k.repeat() as leave_if:
                leave_if(address.value.equals(0))
                offer = Offer.of(address.value)
                suits = call.equals(_ANY_CALL) | call.equals(offer.call)
                offer.visitors.advance(suits.to("i64"))
                leave_if(suits)
                address.value = offer.following
        with k.when(address.value.differs(0)):
            offer = Offer.of(address.value)
            k.call_address(offer.help, offer.subject)
            self._drop(offer)
            offer.visitors.advance(-1)  # From here on, its owner may reuse it.
        return address.value.differs(0)

    @function
    def _drop(self, offer: Offer) -> None:
        k = self.k
        with holding(k, self.mutex):
            link = self._link_to(k.word(offer))
            with k.when(link[0].differs(0)):
                link[0] = offer.following

    def _link_to(self, address: Count) -> Pointer:
        """The word in the list that holds this address, or else the one that ends it."""
        k, link = self.k, self.k.var(self.first.address)
        with k.repeat() as leave_if:
            held = k.pointer(link.value, "i64")[0]
            leave_if(held.equals(0) | held.equals(address))
            link.value = held
        return k.pointer(link.value, "i64")

    @contextmanager
    def _announcing(self) -> Iterator[None]:
        with holding(self.k, self.mutex):
            yield
        self.bell.advance()
        self.k.c("pthread_cond_broadcast", self.changed)

    def _is_in_this_process(self) -> Value:
        return self.k.word(self.k.c("getpid")).equals(self.process)
