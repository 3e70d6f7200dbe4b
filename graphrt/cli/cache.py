"""The command that shows and clears the cache."""

from __future__ import annotations

import json
import time

import click

from graphrt.cli.options import json_option
from graphrt.runtime import cache as stored


@click.command()
@click.argument("action", type=click.Choice(["show", "clear"]), default="show")
@click.option("--clear", is_flag=True, help="The same as `graphrt cache clear`.")
@json_option
def cache(action: str, clear: bool, as_json: bool) -> None:
    """Show or clear the compiled programs kept on disk.

    They are in GRAPHRT_CACHE, which is held to GRAPHRT_CACHE_MIB. Clearing costs only time.
    """
    if clear or action == "clear":
        stored.shrink(0)
    entries = stored.entries()
    for entry in entries:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
        facts = {"program": stored.label(entry), "bytes": entry.size, "last_used": used}
        line = f"{entry.size / 2**20:8.1f} MiB  {used}  {facts['program']}"
        click.echo(json.dumps(facts | {"path": str(entry.path)}) if as_json else line)
    if not as_json:
        total = sum(entry.size for entry in entries) / 2**20
        click.echo(f"{total:8.1f} MiB  of at most {stored.limit() >> 20}, in {stored.folder()}")
