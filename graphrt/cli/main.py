"""The command group, and the one place where errors become a line and a status."""

from __future__ import annotations

import copy
import signal
import sys
import warnings
from contextlib import suppress
from typing import Any, NoReturn

import click

from graphrt import __version__
from graphrt.cli import cache, generation, inspect, serve, shipping, tasks, training
from graphrt.cli.streams import standard_streams
from graphrt.errors import Error
from graphrt.progress import note


class _Commands(click.Group):
    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        name, command, rest = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            _refuse_repeats(command, rest, ctx)
        return name, command, rest


def _refuse_repeats(command: click.Command, arguments: list[str], parent: click.Context) -> None:
    """Of an option's several values, click would keep the last and drop the others."""
    single = [x for x in command.params if isinstance(x, click.Option) and not x.multiple]
    collecting = click.Command(command.name, params=list(map(copy.copy, command.params)))
    for option in collecting.params:
        option.multiple = isinstance(option, click.Option)
    context = click.Context(collecting, parent)
    given, *_ = collecting.make_parser(context).parse_args(list(arguments))
    for option in single:
        if len(values := list(dict.fromkeys(given.get(option.name or "", ())))) > 1:
            raise click.UsageError(
                f"give {' or '.join(option.opts[-1:] + option.secondary_opts)}, not both"
                if option.is_flag
                else f"{'/'.join(option.opts)} takes one value, and was given "
                + " and ".join(map(repr, values))
            )


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__)
def graphrt() -> None:
    """Compile encoders and decoders for this CPU, and run or train them."""


for command in (
    *tasks.COMMANDS, *generation.COMMANDS, inspect.info, inspect.graph, inspect.profile,
    inspect.check, shipping.convert, shipping.export, serve.serve, *training.COMMANDS, cache.cache,
):  # fmt: skip
    graphrt.add_command(command)


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: _line(f"graphrt: {message}") + "\n"
    for stop in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(stop) == signal.SIG_DFL:  # Not under nohup.
            signal.signal(stop, signal.default_int_handler)  # So that drafts are removed.
    with standard_streams():
        _run()


def _run() -> None:
    try:
        graphrt.main(prog_name="graphrt", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        with suppress(OSError):
            error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        stray = "unexpected extra argument" in error.message
        hint = "; each text goes after its own -p, and each file after -f"
        _fail(error.format_message() + hint * stray, error.exit_code)
    except click.Abort:
        _fail("interrupted", 130)
    except Error as error:
        _fail(str(error), 1)
    except MemoryError:
        _fail("out of memory; give shorter texts, or a lower --batch-size or --max-length", 1)
    except OSError as error:  # Such as a full disk behind standard output.
        _fail(f"{error.filename or 'input or output failed'}: {error.strerror or error}", 1)


def _fail(message: str, status: int) -> NoReturn:
    note(_line(message))
    sys.exit(status)


def _line(message: str) -> str:
    return " ".join(message.splitlines())
