"""`tdfs info`."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from itertools import groupby
from typing import TYPE_CHECKING

import click

import indexer
from indexer.units import counted, format_size
from tdfs.cli import options
from tdfs.cli.terminal import emit, say
from tdfs.progress import progress_bar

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
