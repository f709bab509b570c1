"""`tdfs sql`."""

import csv
import io
import json
import sys
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import click

import indexer
from indexer.names import to_bytes
from tdfs.cli import options
from tdfs.cli.terminal import emit


@click.command(cls=options.SourceCommand)
@click.argument("query")
@click.option("--json", "as_json", is_flag=True, help="Print an object for each row.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, with a header.")
@options.root
def sql(source: str, query: str, as_json: bool, as_csv: bool, root: str | None) -> None:
    """Run a SELECT over the views `shards`, `samples` and `members`."""
    if as_json and as_csv:
        raise click.UsageError("Give --json or --csv, not both.")
    columns = indexer.open_snapshot(options.open_source(source, root)).columns
    if as_json:
        for record in columns.query_dicts(query):
            print(json.dumps(record, default=bytes.hex))
        return
    with columns.query(query) as result:
        for rows in chain([[result.names]] if result.names else [], result.chunks):
            (_print_csv if as_csv else _print_tabbed)([list(map(_cell, row)) for row in rows])


def _print_tabbed(rows: Iterable[Sequence[str]]) -> None:
    for row in rows:
        emit(*row)


def _print_csv(rows: Iterable[Sequence[str]]) -> None:
    """Into a pipe or a file every character stays as it is, since CSV can quote any."""
    for row in rows:
        csv.writer(text := io.StringIO()).writerow(row)
        line = text.getvalue().removesuffix("\r\n")
        if sys.stdout.isatty():
            emit(line)
        else:
            sys.stdout.buffer.write(to_bytes(f"{line}\n"))


def _cell(value: Any) -> str:
    return "" if value is None else value.hex() if isinstance(value, bytes) else str(value)
