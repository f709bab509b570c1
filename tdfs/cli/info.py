"""`tdfs info`, `locate` and `sql`."""

import csv
import io
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import chain, groupby
from typing import TYPE_CHECKING, Any

import click

import indexer
from indexer.names import to_bytes
from indexer.units import counted, format_size
from tdfs.cli import options
from tdfs.cli.terminal import emit, progress_bar, say

if TYPE_CHECKING:
    from indexer import FieldSummary, Snapshot, Summary

_LISTED_FIELDS = 100
_LISTED_SHARDS = 3


@click.command(cls=options.SourceCommand)
@options.as_json
@options.root
def info(source: str, as_json: bool, root: str | None) -> None:
    """Count samples, shards and bytes, and describe each field."""
    with progress_bar("Indexing") as progress:
        report = indexer.Indexer(source, root=root, progress=progress).open()
    for warning in report.warnings:
        say(f"warning: {warning}")
    snapshot = report.snapshot
    summary = snapshot.summary()
    if as_json:
        print(json.dumps({"index": str(snapshot.path), **asdict(summary)}, indent=2))
        return
    formats = ", ".join(f"{count:,} {name}" for name, count in summary.formats.items())
    emit(f"index    {snapshot.path}")
    emit(f"samples  {summary.samples:,}")
    emit(f"shards   {summary.shards:,}" + (f" ({formats})" if formats else ""))
    emit(f"bytes    {format_size(summary.bytes)}")
    for number, line in enumerate(_columns(snapshot)):
        emit(f"{'' if number else 'columns':9}{line}")
    emit("fields")
    commonest = sorted(summary.fields, key=lambda field: -field.samples)[:_LISTED_FIELDS]
    rows = list(_field_tree(sorted(commonest, key=lambda f: f.name), 0, "", summary.samples))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        emit("  ".join(map(str.ljust, row, widths)).rstrip())
    if len(summary.fields) > len(commonest):
        emit(f"... and {len(summary.fields) - len(commonest):,} rarer ones, which --json lists")
    for line in remarks(summary):
        emit(line)


def _columns(snapshot: "Snapshot") -> Iterator[str]:
    """Those of fields on one line, and those of each table on another."""
    specs, tables = snapshot.options.stored_columns, dict[str, list[str]]()
    if specs:
        yield ", ".join(f"{name}={spec}" for name, spec in specs.items())
    for name, table in snapshot.columns.declared.items():
        if name not in specs:
            tables.setdefault(table, []).append(name)
    yield from (f"{', '.join(names)} (from {table})" for table, names in tables.items())


def remarks(summary: "Summary") -> Iterator[str]:
    for oddity, count in summary.oddities.items():
        shards = summary.oddity_shards[oddity]
        more = " and others" if len(shards) > _LISTED_SHARDS else ""
        yield f"note: {oddity}: {count:,} (see {', '.join(shards[:_LISTED_SHARDS])}{more})"
    yield from (f"warning: {advice}" for advice in summary.advice)
    if summary.skipped:
        yield f"warning: {counted(len(summary.skipped), 'shard')} skipped:"
    yield from (f"  {shard}: {cause}" for shard, cause in summary.skipped.items())


def _field_tree(
    fields: list["FieldSummary"], depth: int, indent: str, total: int
) -> Iterator[tuple[str, str, str]]:
    groups = [(key, list(group)) for key, group in groupby(fields, lambda f: f.name[depth])]
    for position, (key, group) in enumerate(groups, 1):
        branch, below = ("└── ", "    ") if position == len(groups) else ("├── ", "│   ")
        is_leaf = len(group[0].name) == depth + 1
        yield indent + branch + key, *(_describe(group.pop(0), total) if is_leaf else ("", ""))
        yield from _field_tree(group, depth + 1, indent + below, total)


def _describe(field: "FieldSummary", total: int) -> tuple[str, str]:
    kind = field.dtype or ""
    if field.shape is not None:
        kind += f" [{', '.join('*' if dim is None else str(dim) for dim in field.shape)}]"
    # Rounded down, so that 100% means every sample.
    return kind, f"{1000 * field.samples // total / 10:g}% ({field.samples:,})"


@click.command(cls=options.SourceCommand)
@click.argument("sample", metavar="NUMBER|KEY")
@click.option("--key", "is_key", is_flag=True, help="Take digits as a key.")
@options.as_json
@options.root
def locate(source: str, sample: str, is_key: bool, as_json: bool, root: str | None) -> None:
    """Show a sample's shard, row, key and paths in the mount."""
    from tdfs.mounting.tree import sample_path

    snapshot = indexer.open_snapshot(options.open_source(source, root))
    found = options.named_samples(snapshot, source, sample, is_key=is_key)
    for position, location in enumerate(found):
        paths, in_samples = snapshot.members.paths(location), sample_path(location)
        if as_json:
            print(json.dumps({**location._asdict(), "paths": paths, "samples_view": in_samples}))
            continue
        lines = [*zip(("sample", "shard", "row", "key"), location, strict=True)]
        lines += [*(("path", path) for path in paths), ("path", f"{in_samples} (--view samples)")]
        for label, value in [("", "")] * bool(position) + lines:
            emit(f"{label:8}{value}".rstrip())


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
