"""`tdfs sql`."""

import csv
import io
import json
import re
import sys
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import click

import indexer
from indexer.names import to_bytes
from indexer.units import counted
from tdfs.cli import options
from tdfs.cli.terminal import emit, say

# A sign starts a formula too, unless all that follows is a number or a word, as in an id.
_FORMULA = re.compile(r"\s*(?:=|[-+@](?![\w.-]*\Z|[\d.]+[eE]\+\d+\Z))")


@click.command(cls=options.SourceCommand)
@click.argument("query")
@click.option("--json", "as_json", is_flag=True, help="Print an object for each row.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV for a spreadsheet.")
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
        rows = chain([result.names] if result.names else [], chain.from_iterable(result.chunks))
        (_print_csv if as_csv else _print_tabbed)(rows)


def _print_tabbed(rows: Iterable[Sequence[Any]]) -> None:
    for row in rows:
        emit(*map(_cell, row))


def _print_csv(rows: Iterable[Sequence[Any]]) -> None:
    """Into a pipe or a file every character stays as it is, since CSV can quote any."""
    formulas = 0
    for row in rows:
        marks = ["'" if isinstance(value, str) and _FORMULA.match(value) else "" for value in row]
        formulas += marks.count("'")
        cells = (mark + _cell(value) for mark, value in zip(marks, row, strict=True))
        csv.writer(text := io.StringIO()).writerow(cells)
        line = text.getvalue().removesuffix("\r\n")
        if sys.stdout.isatty():
            emit(line)
        else:
            sys.stdout.buffer.write(to_bytes(f"{line}\n"))
    if formulas:
        say(
            f"note: an apostrophe was put before {counted(formulas, 'value')} that a spreadsheet "
            "would run as a formula. --json gives the exact text."
        )


def _cell(value: Any) -> str:
    return "" if value is None else value.hex() if isinstance(value, bytes) else str(value)
