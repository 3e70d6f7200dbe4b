"""Keep web pages from using a server that has no key.

A browser sends any page's POST to any address, but names the page in `Origin`. By DNS rebinding a
page can also give its own name this server's address; `Host` then holds that name.
"""

from __future__ import annotations

import contextlib
import functools
import ipaddress
import re
from dataclasses import dataclass

from graphrt.errors import InputError
from graphrt.serve.replies import Refusal

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://(\[[0-9a-f:.]+\]|[a-z0-9_.-]+)(:\d+)?")
_OPEN = {"/", "/health", "/ping", "/metrics", "/docs", "/openapi.json"}
_PRIVATE_SUFFIXES = (".internal", ".local", ".home.arpa")  # Nobody can register these.


@dataclass(frozen=True)
class Origins:
    allowed: tuple[str, ...] = ()  # As browsers spell them, or "*".
    host: str = ""  # The name or address that the server was told to listen on.
    loopback: bool = False

    def check(self, origin: str | None, host: str) -> None:
        """Takes the two headers."""
        if "*" in self.allowed:
            return
        name = _name(host)
        own = _is_fixed(name) or name in self._names
        # A name with no dot is a proxy's or a container's, and cannot be a public site's.
        if self.loopback and not own and "." in name:
            raise Refusal(
                f"this server has no API key, so it does not answer to the name {name[:99]!r}; "
                "behind a proxy, set a key or give its address to --cors-allow-origin",
                403,
            )
        if origin is None or origin in self.allowed:
            return
        private = not self.loopback and ("." not in name or name.endswith(_PRIVATE_SUFFIXES))
        if not ((own or private) and origin.partition("://")[2] == host.lower() != ""):
            raise Refusal(
                "this server has no API key, so web pages may not use it; "
                f"to allow this one, start it with --cors-allow-origin {origin[:99]}",
                403,
            )

    @functools.cached_property
    def _names(self) -> set[str]:
        return {_name(self.host), *(_name(each.partition("://")[2]) for each in self.allowed)}


def is_open(path: str) -> bool:
    """Whether a GET of it needs no key. Such a route tells nothing of any text."""
    return path in _OPEN or path.startswith("/docs/")


def parse_origin(given: str) -> str:
    """As a browser would send it, since any other spelling would never match."""
    origin = given.strip().lower().removesuffix("/")
    if origin not in ("*", "null") and not _ORIGIN.fullmatch(origin):
        raise InputError(
            f"--cors-allow-origin takes * or an origin such as https://example.com:8443, "
            f"with no path, not {given!r}"
        )
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)


def _name(host: str) -> str:
    return re.sub(r":\d*$", "", host).lower().removesuffix(".")


@functools.lru_cache(maxsize=16)
def _is_fixed(name: str) -> bool:
    """Whether it is beyond the reach of anyone's DNS."""
    with contextlib.suppress(ValueError):
        ipaddress.ip_address(name.strip("[]"))
        return True
    return name in ("localhost", "host.docker.internal") or name.endswith(".localhost")
