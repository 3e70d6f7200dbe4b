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

from graphrt.cli.options import (
    Command,
    Opener,
    json_option,
    opened,
    output_option,
    refuse_given,
    with_model,
)
from graphrt.cli.rows import choose_writer
from graphrt.cli.texts import READING_OPTIONS, Texts, with_texts
from graphrt.errors import InputError
from graphrt.progress import note, progress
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
_settings_option = click.option(
    "--generation-config",
    type=json.loads,
    metavar="JSON",
    help='Settings in place of the model\'s, such as {"num_beams": 1}.',
)


def _writer(command: Command) -> click.Command:
    options: list[Callable[[Any], Any]] = [
        with_model(_DEFAULT),
        with_texts(batch_size=1),
        output_option,
        json_option,
        click.option(
            "-n",
            "--max-tokens",
            type=click.IntRange(0),
            callback=lambda _, __, count: ... if count is None else count or None,
            help="0 for no limit.  [default: the model's, or 256]",
        ),
        click.option("--temperature", type=float, help="0 is greedy.  [default: the model's]"),
        click.option("--top-p", type=float, help="[default: the model's]"),
        click.option("--seed", type=int, help="Makes sampling repeatable."),
        click.option("--stop", multiple=True, help="End before this text. May be repeated."),
        _sinks_option,
        _settings_option,
    ]
    for option in reversed(options):
        command = option(command)
    return click.command()(command)


def _choose(texts: Texts, plain: str) -> None:
    texts.plain = plain
    texts.choose("text")


def _rows(texts: Texts, writer: Writer | None = None) -> Iterator[Batch]:
    """Batches of one row. The `writer` learns of their columns."""
    for batch in texts.batches():
        if writer:
            writer.expect(batch)
        yield from map(batch.only, range(len(batch.rows)))


def _has_many(texts: Texts) -> bool:
    return len(texts.files) > 1 or any(source.format not in PLAIN for source in texts.sources())


@contextmanager
def _about(row: Batch, texts: Texts) -> Iterator[str]:
    """Gives the row's text, and names the row in errors if it is one of many."""
    try:
        yield row.texts[0][0]
    except InputError as error:
        raise InputError(f"{row.place(0)}: {error}" if _has_many(texts) else str(error)) from None


@contextmanager
def _replies(texts: Texts, output: Path | None, as_json: bool) -> Iterator[Writer]:
    kind = choose_writer(output, as_json, vectors=False)
    with opened(output) as file:
        writer = kind(file, _EXAMPLE, texts.note)
        if isinstance(writer, TextWriter):
            writer.show = lambda _: ""  # The text has been streamed; only its line end is left.
        try:
            for batch in texts.batches(ahead=True):
                writer.expect(batch)  # So a bad row is found before any work is lost.
            yield writer
            if not writer.started:
                texts.note("there are no texts")
                writer.write(Batch(""), {name: [] for name in _EXAMPLE})
        finally:
            writer.finish()


def _write(model: Model, prompt: Any, row: Batch, writer: Writer, **options: Any) -> str:
    """Plain text is written as it comes."""
    completion = model.generator.complete(prompt, **options)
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
    note(
        f"{completion.prompt_tokens:,} tokens read in {first - began:.2f} s, "
        f"{len(completion.tokens):,} written at {rate:,.1f} a second{full}"
    )
    return completion.text


def _write_table(model: Model, texts: Texts, writer: Writer, **options: Any) -> None:
    """Nobody is waiting for one row, so they share each pass over the weights."""

    def begin(row: Batch) -> Completion:
        with _about(row, texts) as prompt:
            return model.generator.complete(prompt, **options)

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
    writer.write(row, {name: [fact] for name, fact in zip(_EXAMPLE, facts, strict=True)})


@_writer
def generate(
    open_model: Opener, texts: Texts, output: Path | None, as_json: bool, **options: Any
) -> None:
    """Continue each prompt. A file that is not a table is one prompt."""
    _choose(texts, "document")
    with _replies(texts, output, as_json) as writer:
        model = open_model()
        if _has_many(texts) and texts.rereadable and not isinstance(writer, TextWriter):
            _write_table(model, texts, writer, **options)
            return
        for row in _rows(texts, writer):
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
    if typed:
        refuse_given(READING_OPTIONS, "on turns that are typed")
    else:
        _choose(texts, "lines")
    messages = [] if system is None else [{"role": "system", "content": system}]
    with _replies(texts, output, as_json) as writer:
        model = open_model()
        for row in _typed(writer) if typed else _rows(texts, writer):
            asked = [*messages, {"role": "user", "content": row.texts[0][0]}]
            try:
                reply = _write(model, asked, row, writer, chat=True, **options)
            except InputError as error:
                if not typed:
                    raise
                note(str(error))  # The conversation is not lost.
            else:
                messages = [*asked, {"role": "assistant", "content": reply}]


def _typed(writer: Writer) -> Iterator[Batch]:
    while True:
        click.echo("> ", nl=False, err=True)
        if not (line := sys.stdin.readline()):
            return
        if turn := line.strip():
            writer.expect(row := Batch("turn {}", [1], [{"text": turn}], [(turn,)]))
            yield row


@click.command()
@with_model(_DEFAULT)
@with_texts(batch_size=1)
@json_option
@click.option("--source", help="What the encoder reads, for a model such as T5.")
@_sinks_option
def perplexity(
    open_model: Opener, texts: Texts, as_json: bool, source: str | None, sinks: bool
) -> None:
    """Measure how surprised a decoder is by each text. A file that is not a table is one text."""
    _choose(texts, "document")
    model = open_model()
    for row in _rows(texts):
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
@_settings_option
def passkey(
    open_model: Opener,
    as_json: bool,
    lines: int | None,
    position: int | None,
    max_tokens: int,
    seed: int | None,
    generation_config: Any,
) -> None:
    """Hide a number in filler text, and see whether a decoder finds it."""
    model = open_model()
    if lines is None:
        bare, one = (len(model.tasks.tokenizer.whole(puzzle(n, 0, 0).prompt)) for n in (0, 1))
        lines = min(max(model.max_length - bare - max_tokens - 8, 0) // (one - bare), 250)
    key, position, prompt = puzzle(lines, position, seed)
    completion = model.generator.complete(
        prompt, max_tokens, temperature=0, generation_config=generation_config
    )
    answer = "".join(completion.pieces)
    facts = {"found": str(key) in answer, "key": key, "answer": answer, "position": position}
    facts |= {"lines": lines, "prompt_tokens": completion.prompt_tokens}
    verdict = f"{'found' if facts['found'] else 'missed'} {key}, at line {position} of {lines}"
    click.echo(json.dumps(facts) if as_json else f"{verdict}: {answer!r}")


COMMANDS = (generate, chat, perplexity, passkey)
