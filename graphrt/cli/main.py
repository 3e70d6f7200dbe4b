"""The command group, and the one place where errors become a line and a status."""

from __future__ import annotations

import signal
import sys
import warnings
from typing import NoReturn

import click

from graphrt.cli import cache, generation, inspect, serve, shipping, tasks, training
from graphrt.errors import Error


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="graphrt")
def graphrt() -> None:
    """Compile encoders and decoders for this CPU, and run or train them."""


for command in (
    *tasks.COMMANDS, *generation.COMMANDS, inspect.info, inspect.graph, inspect.profile,
    inspect.check, shipping.convert, shipping.export, serve.serve, *training.COMMANDS, cache.cache,
):  # fmt: skip
    graphrt.add_command(command)


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"graphrt: {message}\n"
    for stop in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(stop) == signal.SIG_DFL:  # Not under nohup.
            signal.signal(stop, signal.default_int_handler)  # So that drafts are removed.
    try:
        graphrt.main(prog_name="graphrt", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        stray = "unexpected extra argument" in error.message
        _fail(error.format_message() + "; a text goes after -p" * stray, error.exit_code)
    except click.Abort:
        _fail("interrupted", 130)
    except Error as error:
        _fail(str(error), 1)
    except OSError as error:  # Such as a full disk behind standard output.
        _fail(f"{error.filename or 'input or output failed'}: {error.strerror}", 1)


def _fail(message: str, status: int) -> NoReturn:
    click.echo(f"graphrt: {' '.join(message.splitlines())}", err=True)
    sys.exit(status)
