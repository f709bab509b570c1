"""Arguments that several commands share."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

import indexer
from indexer.errors import SampleKeyError
from indexer.units import counted
from tdfs.cli import completion
from tdfs.progress import progress_bar

if TYPE_CHECKING:
    from indexer import Index, Location, Snapshot

SOURCE_HELP = "A SOURCE is an index file, a folder, a shard, a quoted glob, a brace list or a URL."
SPLITS = click.Choice(["first", "last"])

view = click.option(
    "--view",
    type=click.Choice(["shards", "raw", "merged", "samples"]),
    default="shards",
    help="How the shards are laid out as a tree. Default: shards.",
)
root = click.option(
    "--root",
    metavar="FOLDER",
    shell_complete=completion.folders,
    help="Where the shards are, if they moved without the index.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class SourceCommand(click.Command):
    """A command whose first argument is one SOURCE."""

    allow_extra_args = True  # in order to explain them

    def __init__(self, *, params: list[click.Parameter], **settings: Any) -> None:
        params = [click.Argument(["source"], shell_complete=completion.paths), *params]
        super().__init__(params=params, epilog=SOURCE_HELP, **settings)

    def invoke(self, ctx: click.Context) -> Any:
        if ctx.args:
            ctx.fail(
                "Too many arguments. If SOURCE is a glob or a brace list, put it in quotes, or the "
                "shell expands it. `tdfs index SOURCE... -o INDEX` makes one SOURCE of several."
            )
        return super().invoke(ctx)


def open_source(source: str, root: str | None = None) -> "Index":
    """Builds or refreshes the index if the source is shards."""
    with progress_bar("Indexing") as progress:
        return indexer.Index(source, root=root, progress=progress)


def named_samples(
    snapshot: "Snapshot", source: str, name: str, *, is_key: bool
) -> list["Location"]:
    """By NUMBER|KEY. Digits are a key if they have a leading zero, or are no sample's number."""
    total = len(snapshot)
    is_number = not is_key and re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name)
    if is_number and -total <= int(name) < total:
        return [snapshot.locate(int(name))]
    if found := snapshot.find_all(name):
        return found
    numbers = f", and there are only {counted(total, 'sample')}" if is_number else ""
    raise SampleKeyError(f"{indexer.public(source)}: no sample has the key {name!r}{numbers}")


def parse_columns(specs: Sequence[str]) -> dict[str, str]:
    pairs = [spec.partition("=") for spec in specs if spec]
    columns = {name.strip(): (field if equals else name).strip() for name, equals, field in pairs}
    if len(columns) < len(pairs):
        raise click.BadParameter("two columns have the same name", param_hint="--column")
    return columns
