"""`tdfs cache`."""

import click

import indexer
from indexer.units import counted, format_size
from tdfs.cli.terminal import emit, say


@click.command()
@click.argument("action", metavar="[clear]", required=False, type=click.Choice(["clear"]))
@click.option("--clear", is_flag=True, help="Empty it, as `clear` does.")
def cache(action: str | None, clear: bool) -> None:
    """Show the disk cache of inflated and remote data, or clear it."""
    sections = (store := indexer.Cache()), indexer.Cache.for_results(), indexer.Cache("gathered")
    if clear or action:
        freed = sum(entry.size for section in sections for entry in section.entries())
        for section in sections:
            section.clear()
        say(f"Freed {format_size(freed)}.")
    entries = [entry for section in sections for entry in section.entries()]
    used = format_size(sum(entry.size for entry in entries))
    emit(f"folder  {store.folder}")
    emit(f"used    {used} in {counted(len(entries), 'file')}")
    emit(f"limit   {format_size(store.limit)} (TDFS_CACHE_SIZE)")
