"""The standard streams, any of which may be closed, full or left unread."""

from __future__ import annotations

import errno
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn


class _Closed(io.RawIOBase):
    """Stands for a closed stream, so that only a command that uses it fails."""

    def __init__(self, name: str) -> None:
        self.name = name

    def readable(self) -> bool:
        return True

    writable = readable

    def _fail(self, _: Any) -> NoReturn:
        raise OSError(errno.EBADF, "it is closed", self.name)

    readinto = write = _fail


@contextmanager
def standard_streams() -> Iterator[None]:
    # A file that is opened later must not get one of these numbers, and with it stray messages.
    for number in range(3):
        try:
            os.fstat(number)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    if _is_closed(sys.stdin):
        sys.stdin = io.TextIOWrapper(io.BufferedReader(_Closed("standard input")), "utf-8")
    if _is_closed(sys.stdout):
        sys.stdout = io.TextIOWrapper(io.BufferedWriter(_Closed("standard output")), "utf-8")
    if _is_closed(sys.stderr):
        sys.stderr = open(os.devnull, "w", errors="ignore")  # noqa: PTH123, SIM115
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may not fit the locale.
    try:
        yield
    finally:
        # Python would try again as it exits, print a traceback and change the status.
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except OSError:
                with suppress(OSError):
                    stream.close()


def _is_closed(stream: Any) -> bool:
    return stream is None or bool(stream.closed)


def input_is_waiting() -> bool:
    """Whether a pipe or a file on standard input has bytes. This neither waits nor takes any."""
    if sys.platform == "win32" or sys.stdin.isatty():
        return False
    import fcntl
    import termios

    with suppress(OSError):
        if sys.stdin.seekable() and os.lseek(sys.stdin.fileno(), 0, os.SEEK_CUR):
            return False  # Something else is reading the file, such as a shell's loop.
        return any(fcntl.ioctl(sys.stdin, termios.FIONREAD, bytes(4)))
    return False
