"""The code that walks a tokenizer's tables. It reads a text in place, as far as it must."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from graphrt.exporting.tables import ITSELF, KIND_SHIFT, PAGE, STOP, Kind, Root, Tables
from graphrt.graph.op import Array
from graphrt.simd.hosted import Code, function
from graphrt.simd.records import Link, Record, Word
from graphrt.simd.values import Count, Pointer, Value

Cursor = TypeVar("Cursor", bound=Record)
_HIGH_BITS = int.from_bytes(b"\x80" * 8, signed=True)
_BELOW_KIND = (1 << KIND_SHIFT) - 1


@dataclass(eq=False)
class Reader(Record):
    """A place in a text, which it gives as symbols. Places below zero are in the prefix."""

    tables: Tables
    prefix: bytes
    text = Link("u8")
    size = Word()
    place = Word()
    character = Word()
    pending = Word()  # Where the rest of that character's symbols are.

    @function
    def first_invalid(self) -> Value:
        """The place of the first byte that is not UTF-8, or else the size."""
        k, ahead = self.k, self.copy()
        ahead.place = 0
        with k.repeat() as leave_if:
            with k.repeat() as leave_ascii_if:
                leave_ascii_if(ahead.place + 8 > self.size)
                leave_ascii_if(((self.text + ahead.place).cast("i64")[0] & _HIGH_BITS).differs(0))
                ahead.place += 8
            leave_if(ahead._decode().equals(STOP))
        return k.index(ahead.place)

    @function
    def scan(self, ids: Pointer, skip: Count, keep: Count, enough: Count) -> Value:
        """Count tokens until there are `enough`, and write `keep` of them, after `skip`."""
        k, ahead, longest = self.k, self.copy(), self.tables.longest_word
        tokens = _Tokens.new(k, self.tables, ids=ids, skip=skip, keep=keep)
        letters, length = k.stack(longest + 1, "i32"), k.var(0)
        with k.repeat() as leave_if:
            added = _longest(self.tables, Root.NORMALISED, ahead, Reader._letter)
            symbol = k.var(added | Kind.ADDED << KIND_SHIFT)
            with k.when(added.equals(STOP)):
                symbol.value = ahead._symbol()
            kind, letter = symbol.value >> KIND_SHIFT, symbol.value & _BELOW_KIND
            with k.when(kind.differs(Kind.LETTER) & (length.value > 0)):
                tokens.add_word(letters, length.value)
                length.value = 0
            letters[k.min(length.value, longest)] = letter.to("i32")
            length.value += kind.equals(Kind.LETTER).to("i64")
            with k.when(kind.equals(Kind.PUNCTUATION)):
                tokens.add_word(letters, 1)
            with k.when(kind.equals(Kind.ADDED)):
                tokens.add(letter)
            leave_if(kind.equals(Kind.END) | (tokens.count >= enough))
        return tokens.count

    def _letter(self) -> Value:
        symbol = self._symbol()
        return self.k.select(symbol < Kind.ADDED << KIND_SHIFT, symbol & _BELOW_KIND, STOP)

    @function
    def _symbol(self) -> None:
        k, tables = self.k, self.tables
        with k.repeat():
            symbol = _look_up(k, tables.symbols, self.pending)
            with k.when(symbol.differs(STOP)):
                self.pending += 1
                k.leave(k.select(symbol.equals(ITSELF), self.character, symbol))
            added = _longest(tables, Root.RAW, self, Reader._decode)
            with k.when(added.differs(STOP)):
                k.leave(added | Kind.ADDED << KIND_SHIFT)
            self.character = character = self._decode()
            with k.when(character.equals(STOP)):
                k.leave(Kind.END << KIND_SHIFT)
            page = _look_up(k, tables.pages, character // PAGE)
            self.pending = _look_up(k, tables.starts, page * PAGE + character % PAGE)

    @function
    def _decode(self) -> Value:
        """The next code point. At the end, or at what is not UTF-8, it stays and gives STOP."""
        k, place = self.k, self.place
        with k.when(place >= self.size):
            k.leave(STOP)
        lead = self._byte(place)
        with k.when(lead < 0x80):
            self.place += 1
            k.leave(lead)
        more = k.select(lead < 0xE0, 1, k.select(lead < 0xF0, 2, 3))
        with k.when((lead < 0xC0) | (lead > 0xF4) | (place + more >= self.size)):
            k.leave(STOP)
        point = k.var(lead & (k.index(0x3F) >> more))
        with k.loop(place + 1, place + 1 + more) as later:
            with k.when((self._byte(later) >> 6).differs(2)):
                k.leave(STOP)
            point.value = point.value << 6 | self._byte(later) & 0x3F
        least = k.select(more.equals(1), 0x80, k.select(more.equals(2), 0x800, 0x10000))
        surrogate = (point.value >> 11).equals(0xD800 >> 11)
        with k.when((point.value < least) | (point.value >= ITSELF) | surrogate):
            k.leave(STOP)
        self.place += 1 + more
        return point.value

    def _byte(self, place: Value) -> Value:
        k, prefix_end = self.k, self.k.data(self.prefix + b"\0") + len(self.prefix)
        origin = k.select(place < 0, prefix_end.address, self.text.address)
        return k.pointer(origin, "u8")[place].to("i64")


class _Letters(Record):
    """A place in a word."""

    word = Link("i32")
    length = Word()
    place = Word()

    def read(self) -> Value:
        letter = self.k.var(STOP)
        with self.k.when(self.place < self.length):
            letter.value = self.word[self.place].to("i64")
            self.place += 1
        return letter.value


@dataclass(eq=False)
class _Tokens(Record):
    tables: Tables
    ids = Link("i32")
    skip = Word()
    keep = Word()
    count = Word()

    @function
    def add(self, token: Count) -> None:
        place = self.count - self.skip
        with self.k.when((place >= 0) & (place < self.keep)):
            self.ids[place] = self.k.index(token, "i32")
        self.count += 1

    @function
    def add_word(self, word: Pointer, length: Count) -> None:
        """Its longest pieces in turn; or, if that fails anywhere, one unknown token."""
        k, before = self.k, self.count
        letters = _Letters.new(k, word=word, length=length)
        with k.when(letters.length <= self.tables.longest_word), k.repeat() as leave_if:
            root = k.select(letters.place.equals(0), Root.FIRST_PIECE, Root.LATER_PIECE)
            piece = _longest(self.tables, root, letters, _Letters.read)
            leave_if(piece.equals(STOP))
            self.add(piece)
            with k.when(letters.place.equals(letters.length)):
                k.leave()
        self.count = before
        self.add(self.tables.unknown)


def _longest(tables: Tables, root: Count, cursor: Cursor, read: Callable[[Cursor], Value]) -> Value:
    """The id of the longest match, which the cursor moves past; or STOP."""
    k, ahead = cursor.k, cursor.copy()
    node, found = k.var(root), k.var(STOP)
    with k.repeat() as leave_if:
        low, end = (_look_up(k, tables.children, node.value + n) for n in (0, 1))
        leave_if(low.equals(end))
        letter, span = read(ahead), k.var(end - low)
        node.value = low
        with k.repeat() as found_if:  # A binary search.
            found_if(span.value <= 1)
            middle = node.value + span.value // 2
            node.value = k.select(_look_up(k, tables.letters, middle) <= letter, middle, node.value)
            span.value -= span.value // 2
        leave_if(_look_up(k, tables.letters, node.value).differs(letter))
        token = _look_up(k, tables.ids, node.value)
        with k.when(token.differs(STOP)):
            found.value = token
            cursor.become(ahead)
    return found.value


def _look_up(k: Code, table: Array, index: Value) -> Value:
    return k.data(table.astype(np.int32).tobytes(), "i32")[index].to("i64")
