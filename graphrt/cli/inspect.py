"""The commands that describe a model."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from graphrt.cli.options import (
    OUTPUT_FILE,
    Opener,
    check_suffix,
    json_option,
    output_option,
    refuse_given,
    with_model,
    write_text,
)
from graphrt.cli.texts import READING_OPTIONS, Texts, with_texts
from graphrt.drawing.boxes import printable
from graphrt.explain import FORMATS, inspect
from graphrt.graph.graph import Graph
from graphrt.graph.sizes import product
from graphrt.models.builder import run_builder_file
from graphrt.ops.stored import leaves

if TYPE_CHECKING:
    from graphrt.explain.inspection import Inspection

_FOR_ENCODERS = ("width", "labels", "pooling", "normalize")


@click.command()
@with_model(unused=("lock",))
@json_option
def info(open_model: Opener, as_json: bool) -> None:
    """Describe a model, and how it would run here."""
    model = open_model()
    blueprint, weights = model.blueprint, leaves(model.graph)
    facts = {
        "model": blueprint.name,
        "path": str(blueprint.path),
        "format": blueprint.format,
        "bytes": blueprint.size,
        "architecture": blueprint.usage.architecture,
        "parameters": sum(product(tensor.shape) for tensor in weights),
        "weight_types": sorted({dtype for _, dtype in weights.values()}),
        "vocabulary": blueprint.text and blueprint.text.backend.get_vocab_size(),
        "lowercase": blueprint.text and blueprint.text.lowers,
        "width": next(iter(model.graph.outputs.values())).shape[-1],
        "max_length": model.max_length,
        "entries": list(model.graph.entries),
        "labels": model.labels,
        "unused": blueprint.unused,
        "pooling": list(blueprint.usage.pooling),
        "normalize": blueprint.usage.normalize,
        "precision": model.precision,
        "target": model.target.name,
        "threads": model.threads,
    }
    if model.task == "generate":  # Its width is that of the logits, and it pools nothing.
        facts = {name: facts[name] for name in facts if name not in _FOR_ENCODERS}
        facts["cache_per_token"] = sum(model.generator.programs.row_bytes.values())
    if as_json:
        click.echo(json.dumps(facts))
        return
    for name, fact in facts.items():
        shown = ", ".join(fact) or "-" if isinstance(fact, list) else str(fact)
        click.echo(f"{name:16}{printable(shown)}")


entry_option = click.option(
    "--entry", help="The entry point, as `graphrt info` lists them.  [default: the model's task]"
)
_FORMATS = FORMATS | {".ll": "llvm", ".s": "asm"}


@click.command()
@with_model(unused=("lock",))
@with_texts("built-in text")
@output_option
@entry_option
@click.option("--stage", default="built", help="built, a pass, or scheduled; `list` names them.")
@click.option("--format", "form", type=click.Choice(list(_FORMATS.values())))
@click.option("--kernel", help="Show this kernel's assembly, or its LLVM IR; `list` names them.")
@click.option("--why", is_flag=True, help="Say whether each attention fused, and if not, why.")
def graph(
    open_model: Opener,
    texts: Texts,
    output: Path | None,
    entry: str | None,
    stage: str,
    form: str | None,
    kernel: str | None,
    why: bool,
) -> None:
    """Show a model's graph, at any stage of compiling.

    The output's suffix chooses the format: .html, .dot, .json or .msgpack, and .ll or .s for a
    kernel. A page has times for the texts given. -m also takes a saved .msgpack graph.
    """
    check_suffix(output, *_FORMATS)
    named = _FORMATS.get(output.suffix.lower() if output else "")
    if form == "msgpack" and named != form:
        raise click.UsageError("give -o FILE.msgpack")
    if form and output and named not in (None, "text", form):
        raise click.UsageError(f"--format {form} cannot be written to a {output.suffix} file")
    form = form or named or "text"
    listing = why or "list" in (stage, kernel)
    if form not in (("text",) if listing else ("text", "llvm", "asm") if kernel else (form,)):
        raise click.UsageError(f"this cannot be written as {form}")
    if form in ("llvm", "asm") and not kernel:
        raise click.UsageError("say which kernel with --kernel; `--kernel list` names them")
    if form != "html":
        refuse_given(("prompts", "files", *READING_OPTIONS), "except on the times in an HTML page")
    if why:
        refuse_given(("kernel",), "with --why")
    if (why or kernel) and stage != "scheduled":
        refuse_given(("stage",), f"with {'--why' if why else '--kernel'}")

    inspection = _inspect(open_model, entry)
    if stage not in ("list", *inspection.stages):
        raise click.UsageError(f"--stage must be one of {', '.join(inspection.stages)}")
    if texts.given and not inspection.model:
        raise click.UsageError("a saved graph has no tokenizer, so it cannot be given texts")
    if output and form == "msgpack":
        return inspection.save(output, stage)
    if why:
        text = "\n".join(inspection.attention()) or "the graph has no attention"
    elif listing:
        text = "\n".join(inspection.stages if stage == "list" else inspection.kernels)
    elif kernel:
        text = inspection.llvm(kernel) if form == "llvm" else inspection.assembly(kernel)
    else:
        text = (
            inspection.page(texts.all(), stage) if form == "html" else inspection.dump(stage, form)
        )
    return write_text(output, text)


def _inspect(open_model: Opener, entry: str | None) -> Inspection:
    name, options = open_model.name, open_model.options
    if not name.lower().endswith(".msgpack"):
        return inspect(open_model(), entry)
    refuse_given(("revision", "max_length", "lowercase"), "on a saved graph")
    if options["builder"]:
        run_builder_file(options["builder"])
    return inspect(Graph.load(name), entry, **{k: options[k] for k in ("precision", "threads")})


@click.command()
@with_model(unused=("lock",))
@with_texts("built-in text")
@entry_option
@json_option
@click.option(
    "-o",
    "--trace",
    "--output",
    "output",
    type=OUTPUT_FILE,
    help="Also write a Chrome trace, for Perfetto, to this .json file.",
)
def profile(
    open_model: Opener,
    texts: Texts,
    entry: str | None,
    as_json: bool,
    output: Path | None,
) -> None:
    """Time each kernel: milliseconds, share, GOP/s and GB/s."""
    check_suffix(output, ".json")
    inspection = inspect(open_model(), entry)
    timed = inspection.profile(texts.all())
    if output:
        write_text(output, timed.chrome_trace())
    if as_json:
        for each in timed.kernels:
            click.echo(json.dumps(each._asdict() | {"gops": each.gops, "gbs": each.gbs}))
    else:
        click.echo(f"{inspection.title}\n{timed}")


@click.command()
@with_model(unused=("lock",))
@with_texts("built-in text")
@entry_option
@click.option("--tolerance", type=float, help="The relative error allowed at every node.")
def check(open_model: Opener, texts: Texts, entry: str | None, tolerance: float | None) -> None:
    """Run compiled against interpreted, and name the first node that drifts.

    The status is 1 if one does.
    """
    inspection = inspect(open_model(), entry)
    result = inspection.check(texts.all(), tolerance)
    click.echo(f"{inspection.title}\n{result}")
    if not result.passed:
        sys.exit(1)
