"""`tdfs verify` and `cache`."""

import click

from indexer import counted, format_size
from tdfs.cli import options
from tdfs.cli.terminal import emit, progress_bar, say


@click.command(cls=options.SourceCommand)
@click.option("--deep", is_flag=True, help="Read every byte, and check hashes.")
@options.root
def verify(source: str, deep: bool, root: str | None) -> None:
    """List the shards that are missing, changed or damaged. Changes nothing."""
    from indexer import Access, OpenShards, existing_index, unindexed, verify

    access = Access()
    shards = OpenShards(existing_index(source, access), root, access)
    new = list(unindexed(shards, source))  # first, since it learns the source's credentials
    bad = set()
    with progress_bar("Verifying") as progress:
        for problems in (verify(shards, deep=deep, progress=progress), new):
            for shard, kind, detail in problems:
                emit(f"{shard}: {kind}: {detail}")
                bad.add(shard)
    if bad:
        say(f"Problems in {counted(len(bad), 'shard')}.")
        click.get_current_context().exit(1)
    say(f"No problems in {counted(shards.catalog.shard_count, 'shard')}.")
    has_tars = any(row.format == "tar" for row in shards.catalog.shards())
    if deep and has_tars and not shards.catalog.options.hashes:
        say("Only the formats' own checksums were checked. Tar has none: see `tdfs index --hash`.")


@click.command()
@click.argument("action", metavar="[clear]", required=False, type=click.Choice(["clear"]))
@click.option("--clear", is_flag=True, help="Empty it, as `clear` does.")
def cache(action: str | None, clear: bool) -> None:
    """Show the disk cache of inflated and remote data, or clear it."""
    from indexer import Cache

    store = Cache()
    if clear or action:
        freed = sum(entry.size for entry in store.entries())
        store.clear()
        say(f"Freed {format_size(freed)}.")
    entries = store.entries()
    used = format_size(sum(entry.size for entry in entries))
    emit(f"folder  {store.folder}")
    emit(f"used    {used} in {counted(len(entries), 'file')}")
    emit(f"limit   {format_size(store.limit)} (TDFS_CACHE_SIZE)")
