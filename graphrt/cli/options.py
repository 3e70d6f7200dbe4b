"""Options that commands share."""

from __future__ import annotations

import functools
import os
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import click

from graphrt.files import own_descriptor, replacing, writing
from graphrt.formats.sentence import POOLING_MODES
from graphrt.passes.precision import PRECISIONS
from graphrt.tables.reading import BY_SUFFIX, UNREAD
from graphrt.tasks.model import Model, load

Command = Callable[..., None]
_FORMAT_SUFFIXES = {*BY_SUFFIX, *UNREAD, ".npz", ".html", ".dot", ".svg", ".png", ".msgpack"}
_MODEL_HELP = "A hub name, a folder, or a .grt, GGUF or ggml file."

json_option = click.option("--json", "as_json", is_flag=True, help="Write JSON Lines.")
OUTPUT_FILE = click.Path(dir_okay=False, readable=False, path_type=Path)
output_option = click.option("-o", "--output", type=OUTPUT_FILE, help="Write to this file.")


@dataclass(frozen=True)
class Opener:
    """A model as the command line names it. Nothing is loaded until the options have passed."""

    name: str
    options: dict[str, Any]

    def __call__(self) -> Model:
        return load(self.name, **self.options)


def with_model(
    default: str | None = None, many: bool = False, unused: Sequence[str] = ()
) -> Callable[[Command], Command]:
    """Adds the options of `load`, and hands the command `open_model`, which applies them.

    If -m may be given `many` times, it hands the command `open_models`. The `unused` options
    would do nothing in this command.
    """
    choice: dict[str, Any] = {"default": default, "show_default": True} if default else {}
    choice |= {"multiple": many, "help": _MODEL_HELP + " May be repeated." * many}

    def decorate(command: Command) -> Command:
        @click.option("-m", "--model", required=not default, **choice)
        @click.option("--revision", help="A branch, tag or commit on the hub.")
        @click.option(
            "--precision",
            type=click.Choice(PRECISIONS),
            default="auto",
            show_default=True,
            hidden="precision" in unused,
            help="Of products. auto is int16 on x86; int8 is faster, and less faithful.",
        )
        @click.option("-t", "--threads", type=int, help="[default: the cores available]")
        @click.option(
            "-c",
            "--max-length",
            "--context",
            type=int,
            help="In tokens: where texts are cut, or a decoder's context.",
        )
        @click.option(
            "--lock", is_flag=True, hidden="lock" in unused, help="Pin the weights in RAM."
        )
        @click.option("--builder", metavar="FILE.py", help="Run this file, to define the model.")
        @click.option(
            "--lowercase/--no-lowercase",
            default=None,
            help="For a GGUF or ggml file that does not record its casing.",
        )
        @functools.wraps(command)
        def run(model: Any, **options: Any) -> None:
            keywords = (
                "revision",
                "precision",
                "threads",
                "max_length",
                "builder",
                "lowercase",
                "lock",
            )
            refuse_given(unused, f"on `{click.get_current_context().info_name}`")
            loading = {keyword: options.pop(keyword) for keyword in keywords}
            if many:
                return command(open_models=[Opener(each, loading) for each in model], **options)
            for source in (loading["builder"], Path(os.path.expanduser(model))):  # noqa: PTH111
                check_output(options.get("output"), source)
            return command(open_model=Opener(model, loading), **options)

        return run

    return decorate


def with_embedding_options(command: Command) -> Command:
    """Adds the options of `Model.embed`, and hands the command them as `embedding`."""

    @click.option("--pooling", type=click.Choice(POOLING_MODES), help="[default: the model's]")
    @click.option("--normalize/--no-normalize", default=None, help="[default: the model's]")
    @click.option("--prefix", "prompt", help="Put this before each text.")
    @click.option("--prompt-name", help="Put the model's prompt of this name before each text.")
    @click.option("--dimensions", type=int, help="Keep this many, before normalising.")
    @functools.wraps(command)
    def run(**options: Any) -> None:
        names = ("pooling", "normalize", "prompt", "prompt_name", "dimensions")
        embedding = {name: options.pop(name) for name in names}
        command(embedding=embedding, **options)

    return run


def refuse_given(names: Sequence[str], where: str) -> None:
    """If the user gave any of these parameters, say that it has no effect `where`."""
    context = click.get_current_context()
    for option in context.command.params:
        source = context.get_parameter_source(option.name or "")
        if option.name in names and source is click.core.ParameterSource.COMMANDLINE:
            long = next(name for name in option.opts if name.startswith("--"))
            raise click.UsageError(f"{long} has no effect {where}; leave it out")


def check_output(output: Path | None, source: str | Path | None) -> None:
    """A `source` of "-" is standard input."""
    output = None if str(output) == "-" else output
    if output and not output.is_absolute():
        try:
            Path.cwd()
        except FileNotFoundError:
            raise click.UsageError(f"cannot write {output}: the working folder is gone") from None
    if output and not output.parent.is_dir():
        raise click.UsageError(f"cannot write {output}: there is no folder {output.parent}")
    read = source and _regular_file(sys.stdin if str(source) == "-" else Path(source))
    if read and read == _regular_file(sys.stdout if is_stdout(output) else output):
        raise click.UsageError(f"{output or 'the output'} is the input; writing would spoil it")


def is_stdout(output: Path | None) -> bool:
    return output is None or str(output) == "-" or own_descriptor(output) == 1


def _regular_file(file: Any) -> tuple[int, int] | None:
    """What tells a path's or a stream's file from all others, if it is a regular one."""
    with suppress(OSError, ValueError):
        status = file.stat() if isinstance(file, Path) else os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode):
            return status.st_dev, status.st_ino
    return None


def check_suffix(output: Path | None, *written: str) -> None:
    """Refuse a name that promises a format which the command would not write."""
    if output and output.suffix.lower() in _FORMAT_SUFFIXES - set(written):
        choices = ", ".join([*written, "plain text"])
        raise click.UsageError(f"cannot write {output.suffix}; this command writes {choices}")


@contextmanager
def opened(output: Path | None, seekable: bool = False) -> Iterator[IO[bytes]]:
    if output and seekable:
        with replacing(output) as draft, draft.open("wb") as file:
            yield file
    elif output is None or is_stdout(output):
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    else:
        with writing(output) as stream:
            yield stream


def write_text(output: Path | None, text: str) -> None:
    with opened(output) as file:
        file.write(f"{text}\n".encode(errors="backslashreplace"))
