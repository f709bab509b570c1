"""Arguments that several commands share."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from tdfs.cli.terminal import progress_bar, say

if TYPE_CHECKING:
    from indexer.reading.catalog import Catalog


class ViewName(StrEnum):
    shards = "shards"
    raw = "raw"
    merged = "merged"
    samples = "samples"


SOURCE_HELP = "An index file, a folder, a shard, a quoted glob, a brace list or a URL."

Source = Annotated[str, typer.Argument(metavar="SOURCE", help=SOURCE_HELP)]
View = Annotated[ViewName, typer.Option(help="How the shards are laid out as a tree.")]
Root = Annotated[
    str | None,
    typer.Option(metavar="FOLDER", help="Where the shards are, if they moved without the index."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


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
