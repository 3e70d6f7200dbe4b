"""Notes and progress on standard error. Work goes on if that is missing, closed or full."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from rich.progress import Progress

_FIRST_REPORT, _REPORT_EVERY = 2, 10  # In seconds, when no terminal is watching.
_UNWRITABLE = (AttributeError, OSError, ValueError)  # None, full or broken, and closed.


def note(message: str) -> None:
    with suppress(*_UNWRITABLE):
        click.echo(f"graphrt: {message}", err=True)


@contextmanager
def progress(unit: str, scrolls: bool = False, shown: bool = True) -> Iterator[Callable[..., None]]:
    """Gives a function that takes how many are done, their total if known, and any remark.

    A terminal gets a bar, and anything else a line now and then. Short runs show neither.
    """
    began, due = time.monotonic(), float(_FIRST_REPORT)
    bar: Progress | None = None
    watched = False
    with suppress(*_UNWRITABLE):
        # Results that scroll past on the same terminal would tear a bar.
        watched = sys.stderr.isatty() and not scrolls

    def report(done: int, total: int | None, remark: str = "") -> None:
        nonlocal due, bar
        elapsed = time.monotonic() - began
        if not shown:
            return
        if watched and (bar or done != total):
            with suppress(*_UNWRITABLE):
                bar = bar or _bar(unit, total)
                bar.update(bar.task_ids[0], completed=done, description=remark)
        elif elapsed >= due and done != total:
            due, whole = elapsed + _REPORT_EVERY, f" of {total:,}" if total else ""
            remark = remark or f"{done / elapsed:,.1f} a second"
            note(f"{done:,}{whole} {unit}, {remark}")

    try:
        yield report
    finally:
        if bar:
            with suppress(*_UNWRITABLE):  # The terminal may have gone, as after `disown`.
                bar.stop()


def _bar(unit: str, total: int | None) -> Progress:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    remaining = TimeRemainingColumn(elapsed_when_finished=True)
    columns = (BarColumn(), MofNCompleteColumn(), unit, remaining, "{task.description}")
    bar = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
    bar.add_task("", total=total)
    bar.start()
    return bar
