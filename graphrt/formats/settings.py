"""Settings from JSON files and binary headers. A fault is reported with its file and its key."""

import json
import reprlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from graphrt.errors import Error, ModelError

T = TypeVar("T")
Default = TypeVar("Default")


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())


@contextmanager
def reading(source: Path | str) -> Iterator[None]:
    """Blame `source` for whatever a parser raises."""
    try:
        yield
    except Error:
        raise
    except FileNotFoundError as error:
        raise ModelError(f"{source} is missing; download or save the model again") from error
    except BaseException as error:
        # A Rust panic is no Exception, and its class cannot be imported.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise ModelError(
            f"cannot read {source} ({one_line(error)}); download or save the model again"
        ) from error


def read_json(path: Path, kind: type[T]) -> T:
    with reading(path):
        value = json.loads(path.read_text(encoding="utf-8-sig"))
        if not isinstance(value, kind):
            raise ValueError(f"expected a {kind.__name__}, found {reprlib.repr(value)}")
        return value


@dataclass(frozen=True)
class Settings:
    """One JSON object, or the like. A null counts as absent."""

    path: Path
    values: dict[str, Any]

    @classmethod
    def read(cls, path: Path, *, optional: bool = False) -> Self:
        return cls(path, {} if optional and not path.exists() else read_json(path, dict))

    def get(self, key: str, kind: type[T], default: Default) -> T | Default:
        value = self.values.get(key)
        if value is None:
            return default
        if type(value) is not kind:
            raise self.refusal(key, f"a value of type {kind.__name__}")
        return value

    def count(self, key: str) -> int | None:
        value = self.get(key, int, None)
        if value is not None and value < 1:
            raise self.refusal(key, "a positive integer")
        return value

    def real(self, key: str, default: float) -> float:
        value = self.values.get(key)
        return float(value) if type(value) is int else self.get(key, float, default)

    def need(self, key: str, kind: type[T]) -> T:
        if (value := self.get(key, kind, None)) is None:
            raise ModelError(f"{self.path} does not set {key}")
        return value

    def series(self, key: str, kind: type[T]) -> list[T]:
        """A list of one type; empty if it is absent."""
        values = self.values.get(key) or []
        if not isinstance(values, list | tuple) or set(map(type, values)) - {kind}:
            raise self.refusal(key, f"a list of {kind.__name__}")
        return list(values)

    def section(self, key: str) -> Self:
        """The settings inside a setting; none if it is absent."""
        return type(self)(self.path, self.get(key, dict, {}))

    def choice(self, key: str, choices: Collection[str], default: str) -> str:
        value = self.get(key, str, default)
        if value not in choices:
            raise self.refusal(key, " or ".join(choices))
        return value

    def allow(self, keys: Collection[str]) -> None:
        """Refuse any other option that is turned on."""
        for key, value in self.values.items():
            if value and key not in keys:
                raise self.refusal(key, "a model without that option")

    def refusal(self, key: str, wanted: str) -> ModelError:
        found = json.dumps(self.values.get(key), ensure_ascii=False, default=reprlib.repr)
        return ModelError(f"{self.path} sets {key} to {found:.200}, but graphrt needs {wanted}")
