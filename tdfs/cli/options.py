"""Arguments that several commands share."""

from typing import TYPE_CHECKING

import click

from tdfs.cli.terminal import progress_bar, say

if TYPE_CHECKING:
    from indexer.reading.catalog import Catalog

SOURCE_HELP = "A SOURCE is an index file, a folder, a shard, a quoted glob, a brace list or a URL."
SPLITS = click.Choice(["first", "last"])

source = click.argument("source")
view = click.option(
    "--view",
    type=click.Choice(["shards", "raw", "merged", "samples"]),
    default="shards",
    help="How the shards are laid out as a tree. Default: shards.",
)
root = click.option(
    "--root", metavar="FOLDER", help="Where the shards are, if they moved without the index."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def open_source(source: str, root: str | None = None, *, warn: bool = True) -> "Catalog":
    """Builds or refreshes the index if the source is shards."""
    from indexer.build.refresh import Request, refresh
    from indexer.index import skipped_warning
    from indexer.reading.catalog import Catalog

    with progress_bar("Indexing") as progress:
        request = Request(progress=progress)
        database = refresh(source, request).database
    catalog = Catalog(database, root, request.access)
    if warn and (warning := skipped_warning(catalog)):
        say(f"warning: {warning}")
    return catalog
