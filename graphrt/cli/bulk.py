"""Stream a command's texts through a model and out to a file, a batch at a time."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

from graphrt.cli.options import Opener, check_suffix, is_stdout, opened
from graphrt.cli.rows import choose_writer, placing
from graphrt.cli.texts import Texts
from graphrt.errors import TruncationWarning
from graphrt.progress import progress
from graphrt.tables.batch import Batch, Row
from graphrt.tables.writing import Results, TextWriter, Writer
from graphrt.tasks.jobs import JOBS, items_of
from graphrt.tasks.model import Model

Done = Iterable[tuple[Batch, Results]]


@dataclass
class Work:
    """A job, as one command does it."""

    task: str
    show: Callable[[Row], str]  # A row of results as plain text.
    options: dict[str, Any] = field(default_factory=dict)
    first: str | None = None  # From -q: the first of every pair.
    pairs: bool = False  # Whether it takes pairs in place of texts.
    arrange: Callable[[Done], Done] = iter
    adds: Row = field(default_factory=dict)  # An example of the results that `arrange` adds.
    doubts: Callable[[Model, tuple[str, ...]], bool] | None = None  # Might it refuse these texts?

    def compute(self, model: Model, batch: Batch) -> Results:
        return JOBS[self.task].compute(model, items_of(batch, self.first), **self.options)


def run(
    job: Work, texts: Texts, open_model: Opener, output: Path | None, as_json: bool, on_ray: bool
) -> None:
    if on_ray and (not texts.files or is_stdout(output) or as_json):
        raise click.UsageError("--ray takes Parquet from -f, and writes Parquet to -o")
    columns = JOBS[job.task].columns[job.first is not None :]
    texts.choose(*columns, counts=(1, 2) if job.pairs else (), hint="-q")
    if on_ray and output:
        return _run_on_ray(job, texts, open_model, output)
    return _run_here(
        job, texts, open_model, output, choose_writer(output, as_json, job.task == "embed")
    )


def _run_on_ray(job: Work, texts: Texts, open_model: Opener, output: Path) -> None:
    from graphrt.ray import run

    check_suffix(output, ".parquet", ".pq")
    if others := [source.name for source in texts.sources() if source.format != "parquet"]:
        raise click.UsageError(f"--ray reads Parquet, and {others[0]} is not")
    if output.exists():
        raise click.UsageError(f"{output} exists; --ray writes a new folder")
    arguments = {"task": job.task, "columns": texts.columns, "query": job.first, **job.options}
    cpus = open_model.options["threads"] or 1
    run(open_model(), arguments, texts.files, output, cpus, texts.batch_size)


def _run_here(
    job: Work, texts: Texts, open_model: Opener, output: Path | None, kind: type[Writer]
) -> None:
    with ExitStack() as stack:
        file = stack.enter_context(opened(output, kind.seeks))
        next(texts.batches(ahead=True), None)  # A fault near the top should wait for no download.
        model = open_model()
        writer = kind(file, job.adds | JOBS[job.task].example(model), texts.note)
        stack.callback(writer.finish)  # After a failure, that only lets go of the draft.
        if isinstance(writer, TextWriter):
            writer.show = job.show
        # Reading is far quicker than the model, so a bad row is found before any work is lost.
        total = _survey(job, model, texts, writer)
        for batch, results in job.arrange(_computed(job, model, texts, writer, total)):
            writer.write(batch, results)


def _survey(job: Work, model: Model, texts: Texts, writer: Writer) -> int | None:
    """The number of rows, unless some come from a pipe."""
    total = 0
    for batch in texts.batches(ahead=True):
        writer.expect(batch)
        total += len(batch.rows)
        for index, row in enumerate(batch.texts):
            if job.doubts and job.doubts(model, row):
                with placing(single := batch.only(index)):
                    job.compute(model, single)
    return total if texts.rereadable else None


def _computed(job: Work, model: Model, texts: Texts, writer: Writer, total: int | None) -> Done:
    done = cut = 0
    empty, first_empty = 0, ""
    with progress("rows", writer.file.isatty()) as report:
        for batch in texts.batches():
            if total is None:
                writer.expect(batch)
            if not batch.rows:
                continue
            with warnings.catch_warnings(record=True) as caught, placing(batch):
                warnings.simplefilter("always", TruncationWarning)
                results = job.compute(model, batch)
            for warning in caught:
                if isinstance(warning.message, TruncationWarning):
                    cut += warning.message.cut
                else:
                    texts.note(str(warning.message))
            if blanks := [n for n, row in enumerate(batch.texts) if not all(map(str.strip, row))]:
                empty, first_empty = empty + len(blanks), first_empty or batch.place(blanks[0])
            yield batch, results
            report(done := done + len(batch.rows), total)
    if not done:
        texts.note("there are no texts")
        yield Batch(""), job.compute(model, Batch(""))
    if empty:  # Such as a spreadsheet's row of totals.
        texts.note(f"{empty:,} of {done:,} rows had an empty text; the first is {first_empty}")
    if cut:
        texts.note(str(TruncationWarning(cut, done, model.max_length)))
