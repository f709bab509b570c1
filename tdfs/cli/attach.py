"""`tdfs attach`."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress

import click

import indexer
from indexer.errors import AttachedValueError
from tdfs.cli import completion, options
from tdfs.cli.terminal import emit, say
from tdfs.progress import progress_bar


@click.command(cls=options.SourceCommand)
@click.argument("table", required=False, shell_complete=completion.paths)
@click.option("--on", metavar="COLUMN", help="The table's column of keys or paths. Default: key.")
@click.option(
    "--to", metavar="COLUMN", help="The samples' column that it must equal. Default: key."
)
@click.option("--many", is_flag=True, help="Give each sample a list of the values in all its rows.")
@click.option("--names", metavar="A,B,...", help="The columns of a file that has no header.")
@click.option("--prefix", metavar="TEXT", help="Put this before the name of each of its columns.")
@click.option(
    "--column", metavar="NAME=FIELD", multiple=True, help="Add a value of each sample. Repeatable."
)
@click.option(
    "--drop", metavar="NAME", multiple=True, help="Remove a column, or a whole table. Repeatable."
)
@options.root
def attach(
    source: str,
    table: str | None,
    on: str | None,
    to: str | None,
    many: bool,
    names: str | None,
    prefix: str | None,
    column: Sequence[str],
    drop: Sequence[str],
    root: str | None,
) -> None:
    """Add columns to an index, from a table or from the samples' fields.

    TABLE is a Parquet, CSV, TSV or JSON Lines file, or a quoted glob of them.
    """
    if table is None and (on is not None or prefix is not None or to or many or names):
        raise click.UsageError("--on, --to, --many, --names and --prefix go with a TABLE.")
    if not (table or column or drop):
        raise click.UsageError("Give a TABLE, --column or --drop.")
    specs = options.parse_columns(column)
    on = "key" if on is None else on
    how = {
        "on": on,
        "prefix": prefix or "",
        "columns": specs,
        "drop": drop,
        "to": to or "",
        "many": many,
        "names": names.split(",") if names else (),
    }
    before = None
    if drop:  # a refresh would fail on the very table that is to go
        before = indexer.Indexer(source, root=root).as_it_stands()
    else:
        with suppress(AttachedValueError) if table else nullcontext():
            before = indexer.open_snapshot(options.open_source(source, root))
    with progress_bar("Attaching") as progress:
        builder = indexer.Indexer(source, root=root, progress=progress)
        if before is None:
            report = builder.attach_anew(str(table), **how)
        else:
            report = builder.attach(before, table, **how)
    for partners in report.partners:
        say(str(partners))
    columns = report.snapshot.columns
    say(f"Columns: {', '.join(columns.declared) or 'none'}" + " (unchanged)" * (not report.is_new))
    for advice in columns.advice() if report.is_new else ():
        say(f"warning: {advice}")
    emit(str(report.snapshot.path))
