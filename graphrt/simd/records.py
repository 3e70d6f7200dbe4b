"""Structs for hosted code. A subclass of Record lists its fields, which take whole words."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from graphrt.simd.values import Pointer, Value

if TYPE_CHECKING:
    from graphrt.simd.hosted import Code


@dataclass(eq=False)
class Record:
    at: Pointer
    words: ClassVar[int] = 0

    @property
    def k(self) -> Code:
        return self.at.k  # type: ignore[return-value]

    @classmethod
    def new(cls, k: Code, *facts: Any, **fields: Any) -> Self:
        """On the stack, with zeros in the other fields."""
        record = cls(k.stack(cls.words, "i64"), *facts)
        k.c("memset", record, 0, 8 * cls.words)
        for name, value in fields.items():
            setattr(record, name, value)
        return record

    @classmethod
    def of(cls, address: Value, *facts: Any) -> Self:
        return cls(address.k.pointer(address, "i64"), *facts)

    def copy(self) -> Self:
        twin = replace(self, at=self.k.stack(self.words, "i64"))
        twin.become(self)
        return twin

    def become(self, other: Self) -> None:
        for word in range(self.words):
            self.at[word] = other.at[word]


class Field:
    words = 1

    def __set_name__(self, owner: type[Record], name: str) -> None:
        self.offset = owner.words
        owner.words += self.words

    def __set__(self, record: Record, value: Any) -> None:
        record.at[self.offset] = record.k.word(value)


class Word(Field):
    """A number or a bare address."""

    def __get__(self, record: Record, owner: type) -> Value:
        return record.at[self.offset]


class Link(Field):
    """A pointer to an array."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype

    def __get__(self, record: Record, owner: type) -> Pointer:
        return record.k.pointer(record.at[self.offset], self.dtype)


class Space(Field):
    """Words inside the record: a counter that threads share, a mutex, or another record."""

    def __init__(self, words: int = 1) -> None:
        self.words = words

    def __get__(self, record: Record, owner: type) -> Pointer:
        return record.at + self.offset
