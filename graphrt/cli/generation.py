"""The commands that run a decoder."""

from __future__ import annotations

import itertools
import json
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from graphrt.cli.options import Command, Opener, json_option, opened, output_option, with_model
from graphrt.cli.rows import choose_writer
from graphrt.cli.texts import Texts, with_texts
from graphrt.errors import InputError
from graphrt.progress import progress
from graphrt.tables.batch import Batch
from graphrt.tables.reading import PLAIN
from graphrt.tables.writing import TextWriter, Writer
from graphrt.tasks.generation.completion import Completion, finished
from graphrt.tasks.generation.passkey import puzzle
from graphrt.tasks.model import Model

_DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"
_EXAMPLE = {"completion": "", "prompt_tokens": 0, "tokens": 0, "reason": ""}
# A terminal would obey these, and a model's text is not to be trusted with it.
_CONTROLS = dict.fromkeys({*range(32), *range(127, 160)} - {9, 10})
_sinks_option = click.option(
    "--sinks", is_flag=True, help="Go on past the context, forgetting its middle."
)


def _writer(command: Command) -> click.Command:
    options: list[Callable[[Any], Any]] = [
        with_model(_DEFAULT),
        with_texts(),
        output_option,
        json_option,
        click.option(
            "-n",
            "--max-tokens",
            type=click.IntRange(0),
            default=256,
            show_default=True,
            help="0 for no limit.",
        ),
        click.option("--temperature", type=float, help="0 is greedy.  [default: the model's]"),
        click.option("--top-p", type=float, help="[default: the model's]"),
        click.option("--seed", type=int, help="Makes sampling repeatable."),
        click.option("--stop", multiple=True, help="End before this text. May be repeated."),
        _sinks_option,
    ]
    for option in reversed(options):
        command = option(command)
    return click.command()(command)


def _each(texts: Texts, plain: str) -> Iterator[Batch]:
    """Batches of one row. `plain` is how to read a file that is not a table."""
    given = texts.format
    texts.choose("text")
    if texts.file and not given and texts.format == "lines":
        texts.format = plain
    texts.batch_size = 1
    return _rows(texts)


def _rows(texts: Texts) -> Iterator[Batch]:
    return (batch.only(index) for batch in texts.batches() for index in range(len(batch.rows)))


@contextmanager
def _about(row: Batch, texts: Texts) -> Iterator[str]:
    """Gives the row's text, and names the row in errors if it is one of a table."""
    try:
        yield row.texts[0][0]
    except InputError as error:
        raise InputError(
            f"{row.place(0)}: {error}" if texts.format not in PLAIN else str(error)
        ) from None


@contextmanager
def _replies(texts: Texts, output: Path | None, as_json: bool) -> Iterator[Writer]:
    kind = choose_writer(output, as_json, vectors=False)
    with opened(output) as file:
        writer = kind(file, _EXAMPLE, texts.note)
        if isinstance(writer, TextWriter):
            writer.show = lambda _: ""  # The text has been streamed; only its line end is left.
        try:
            for batch in texts.batches() if texts.file and texts.rereadable else ():
                writer.expect(batch)  # So a bad row is found before any work is lost.
            yield writer
        finally:
            writer.finish()


def _write(
    model: Model, prompt: Any, row: Batch, writer: Writer, max_tokens: int, **options: Any
) -> str:
    """Plain text is written as it comes."""
    completion = model.generator.complete(prompt, max_tokens or None, **options)
    programs = model.generator.programs
    _ = programs.next, programs.once and programs.reading  # Compiling is not to be timed.
    began, first, file = time.perf_counter(), 0.0, writer.file
    for piece in completion.pieces:
        first = first or (time.perf_counter() if completion.tokens else 0)
        if isinstance(writer, TextWriter):
            file.write((piece.translate(_CONTROLS) if file.isatty() else piece).encode())
            file.flush()
    _record(completion, row, writer)
    rate = (len(completion.tokens) - 1) / (time.perf_counter() - first)
    full = "; the context is full, and --sinks would go on" * (completion.reason == "context")
    click.echo(
        f"graphrt: {completion.prompt_tokens:,} tokens read in {first - began:.2f} s, "
        f"{len(completion.tokens):,} written at {rate:,.1f} a second{full}",
        err=True,
    )
    return completion.text


def _write_table(
    model: Model, texts: Texts, writer: Writer, max_tokens: int, **options: Any
) -> None:
    """Nobody is waiting for one row, so they share each pass over the weights."""

    def begin(row: Batch) -> Completion:
        with _about(row, texts) as prompt:
            return model.generator.complete(prompt, max_tokens or None, **options)

    model.generator.complete([0], **options)  # A bad option is no row's fault.
    total = sum(1 for _ in map(begin, _rows(texts)))  # A bad prompt should cost no work.
    (rows, ahead), full = itertools.tee(_rows(texts)), 0
    with progress("rows", writer.file.isatty()) as report:
        for done, (row, each) in enumerate(zip(rows, finished(map(begin, ahead)), strict=True), 1):
            _record(each, row, writer)
            full += each.reason == "context"
            report(done, total)
    if full:
        texts.note(f"{full:,} of the texts filled the context, where --sinks would go on")


def _record(completion: Completion, row: Batch, writer: Writer) -> None:
    facts = completion.text, completion.prompt_tokens, len(completion.tokens), completion.reason
    writer.expect(row)
    writer.write(row, {name: [fact] for name, fact in zip(_EXAMPLE, facts, strict=True)})


@_writer
def generate(
    open_model: Opener, texts: Texts, output: Path | None, as_json: bool, **options: Any
) -> None:
    """Continue each prompt. A file that is not a table is one prompt."""
    rows = _each(texts, "document")
    with _replies(texts, output, as_json) as writer:
        model = open_model()
        if texts.format not in PLAIN and texts.rereadable and not isinstance(writer, TextWriter):
            _write_table(model, texts, writer, **options)
            return
        for row in rows:
            with _about(row, texts) as prompt:
                _write(model, prompt, row, writer, **options)


@_writer
@click.option("--system", help="A system message.")
def chat(
    open_model: Opener,
    texts: Texts,
    output: Path | None,
    as_json: bool,
    system: str | None,
    **options: Any,
) -> None:
    """Hold a conversation. Each -p, or each line, is a turn."""
    typed = not texts.given and sys.stdin.isatty()
    rows = _typed() if typed else _each(texts, "lines")
    messages = [] if system is None else [{"role": "system", "content": system}]
    with _replies(texts, output, as_json) as writer:
        model = open_model()
        for row in rows:
            asked = [*messages, {"role": "user", "content": row.texts[0][0]}]
            try:
                reply = _write(model, asked, row, writer, chat=True, **options)
            except InputError as error:
                if not typed:
                    raise
                click.echo(f"graphrt: {error}", err=True)  # The conversation is not lost.
            else:
                messages = [*asked, {"role": "assistant", "content": reply}]


def _typed() -> Iterator[Batch]:
    while True:
        click.echo("> ", nl=False, err=True)
        if not (line := sys.stdin.readline()):
            return
        if turn := line.strip():
            yield Batch("turn {}", [1], [{"text": turn}], [(turn,)])


@click.command()
@with_model(_DEFAULT)
@with_texts()
@json_option
@click.option("--source", help="What the encoder reads, for a model such as T5.")
@_sinks_option
def perplexity(
    open_model: Opener, texts: Texts, as_json: bool, source: str | None, sinks: bool
) -> None:
    """Measure how surprised a decoder is by each text. A file that is not a table is one text."""
    given, model = _each(texts, "document"), open_model()
    for row in given:
        with _about(row, texts) as text:
            (count, runs), total, done = model.generator.surprises(text, source, sinks), 0.0, 0
        with progress("tokens") as report:
            for run in runs:
                total += float(run.sum(dtype=float))
                report(done := done + len(run), count)
        facts = {"perplexity": math.exp(min(total / count, 700)), "tokens": count}
        click.echo(json.dumps(facts) if as_json else f"{facts['perplexity']:.4f}")


@click.command()
@with_model(_DEFAULT)
@json_option
@click.option(
    "--lines", type=click.IntRange(0, 10**6), help="Of filler.  [default: 250, or as many as fit]"
)
@click.option("-l", "--position", type=click.IntRange(0), help="The line.  [default: random]")
@click.option("-n", "--max-tokens", type=click.IntRange(1), default=12, show_default=True)
@click.option("--seed", type=int, help="Fixes the key and its position.")
def passkey(
    open_model: Opener,
    as_json: bool,
    lines: int | None,
    position: int | None,
    max_tokens: int,
    seed: int | None,
) -> None:
    """Hide a number in filler text, and see whether a decoder finds it."""
    model = open_model()
    if lines is None:
        bare, one = (len(model.tasks.tokenizer.whole(puzzle(n, 0, 0).prompt)) for n in (0, 1))
        lines = min(max(model.max_length - bare - max_tokens - 8, 0) // (one - bare), 250)
    key, position, prompt = puzzle(lines, position, seed)
    completion = model.generator.complete(prompt, max_tokens, temperature=0)
    answer = "".join(completion.pieces)
    facts = {"found": str(key) in answer, "key": key, "answer": answer, "position": position}
    facts |= {"lines": lines, "prompt_tokens": completion.prompt_tokens}
    verdict = f"{'found' if facts['found'] else 'missed'} {key}, at line {position} of {lines}"
    click.echo(json.dumps(facts) if as_json else f"{verdict}: {answer!r}")


COMMANDS = (generate, chat, perplexity, passkey)
