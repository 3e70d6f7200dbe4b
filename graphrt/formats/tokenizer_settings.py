"""A tokenizer's settings and special tokens, from whichever generation of files a folder has."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from graphrt.errors import ModelError
from graphrt.formats.settings import Settings

# In the order that transformers gives ids to those that the vocabulary lacks.
ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_LISTS = ("extra_special_tokens", "additional_special_tokens")

SavedToken = str | dict[str, Any]


class TokenizerFiles:
    """`config` is tokenizer_config.json, and `stored` is tokenizer.json."""

    def __init__(self, folder: Path, config: Settings, stored: Settings) -> None:
        self.folder, self.config, self.stored = folder, config, stored
        # Where this is present, transformers reads neither of the two older files.
        self._listed = config.get("added_tokens_decoder", dict, None)
        self._map = self._older("special_tokens_map.json")
        self.settings = Settings(config.path, config.values | self._map)

    @staticmethod
    def read(folder: Path) -> TokenizerFiles:
        names = ("tokenizer_config.json", "tokenizer.json")
        return TokenizerFiles(folder, *(Settings.read(folder / x, optional=True) for x in names))

    def whole(self) -> dict[str, Any]:
        """All of tokenizer.json, where no other file would do."""
        if not self.stored.values:
            self.required("tokenizer.json")
        return self.stored.values

    def required(self, name: str) -> str:
        if not (self.folder / name).exists():
            wanted = " or ".join(dict.fromkeys(("tokenizer.json", name)))
            raise ModelError(f"{self.folder} has no {wanted}; save the model's tokenizer there")
        return str(self.folder / name)

    def flag(self, key: str, default: bool) -> bool:
        """A null is false, as transformers' classes take it."""
        return self.settings.get(key, bool, default and key not in self.settings.values)

    def named_tokens(self, defaults: Mapping[str, SavedToken]) -> dict[str, AddedToken]:
        """transformers' special_tokens_map. `defaults` are by role."""
        values = self.settings.values
        padding = {"pad": self.stored.section("padding").values.get("pad_token")}
        tokens = {f"{role}_token": (padding | dict(defaults)).get(role) for role in ROLES}
        tokens |= {
            key: token
            for key, token in values.items()
            if key in tokens or (key.endswith("_token") and isinstance(token, str | dict))
        }
        for source in (self.config.values, self._map):
            for key in ("model_specific_special_tokens", *_LISTS):
                if isinstance(source.get(key), dict):
                    tokens |= source[key]
        return {name: _token(token, special=True) for name, token in tokens.items() if token}

    def extra_tokens(self, of_class: Iterable[SavedToken]) -> list[AddedToken]:
        """The special tokens that have no name."""
        tokens = self._extras()
        return [_token(token, special=True) for token in (of_class if tokens is None else tokens)]

    def added_tokens(self, named: Mapping[str, AddedToken]) -> list[AddedToken]:
        """In the order of their ids."""
        if self._listed is not None:
            by_id = {int(index): _token(token) for index, token in self._listed.items()}
        else:
            special = {named[key].content for role in ROLES if (key := f"{role}_token") in named}
            special |= {_token(token).content for token in self._extras() or ()}
            by_id = {
                index: _token(text, special=text in special, normalized=text not in special)
                for text, index in self._older("added_tokens.json").items()
            } | {token["id"]: _token(token) for token in self.stored.get("added_tokens", list, [])}
        names = {token.content for token in named.values()}
        for token in by_id.values():
            token.special |= token.content in names
        return [by_id[index] for index in sorted(by_id)]

    def _extras(self) -> list[SavedToken] | None:
        """The list that transformers 5 calls extra_special_tokens, if there is one."""
        new, old = (self.config.values.get(key) for key in _LISTS)
        found = (old if old is not None and not new else new), self._map.get(_LISTS[0])
        lists = [each for each in found if isinstance(each, list)]
        return [token for each in lists for token in each] if lists else None

    def _older(self, name: str) -> dict[str, Any]:
        if self._listed is not None:
            return {}
        return Settings.read(self.folder / name, optional=True).values


def _token(saved: SavedToken, **flags: bool) -> AddedToken:
    if isinstance(saved, str):
        return AddedToken(saved, **flags)
    saved_flags = {flag: saved[flag] for flag in _TOKEN_FLAGS if flag in saved}
    return AddedToken(saved["content"], **saved_flags | flags)
