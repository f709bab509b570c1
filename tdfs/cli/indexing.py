"""`tdfs index`, `merge`, `verify` and `cache`."""

import re
from contextlib import ExitStack
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from indexer.units import counted, format_size
from tdfs.cli.options import SOURCE_HELP, Root, Source
from tdfs.cli.terminal import emit, progress_bar, say

if TYPE_CHECKING:
    from indexer.build.parts import Part
    from indexer.build.refresh import Outcome


class OnError(StrEnum):
    fail = "fail"
    skip = "skip"


class Split(StrEnum):
    first = "first"
    last = "last"


Output = Annotated[
    Path | None,
    typer.Option(
        "-o", "--output", metavar="INDEX", help="Default: FOLDER/tdfs.sqlite, or the cache."
    ),
]


def index(
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE...", help=SOURCE_HELP)],
    output: Output = None,
    jobs: Annotated[
        int | None, typer.Option("-j", "--jobs", min=1, help="Processes. Default: one per core.")
    ] = None,
    hashes: Annotated[
        bool | None, typer.Option("--hash/--no-hash", help="Hash every byte, for `verify --deep`.")
    ] = None,
    on_error: Annotated[
        OnError | None, typer.Option(help="Stop at a damaged shard (the default), or leave it out.")
    ] = None,
    split: Annotated[
        Split | None, typer.Option(help="The dot of a file name that ends its key. Default: first.")
    ] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=FIELD", help="Keep a value of each sample for SQL. Repeatable."),
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Scan on this Dask cluster.")
    ] = None,
    part: Annotated[
        str | None, typer.Option(metavar="K/N", help="Only part K of N, from 0, for `tdfs merge`.")
    ] = None,
) -> None:
    """Build an index, or refresh it. Options stay as they were unless given again."""
    from indexer.build.refresh import Request, refresh

    options = {
        "hashes": hashes,
        "on_error": on_error and on_error.value,
        "split": split and split.value,
        "columns": _parse_columns(column) if column else None,
    }
    try:
        request = Request(output, jobs, options, part=_parse_part(part) if part else None)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    with ExitStack() as stack:
        if scheduler:
            from tdfs.cli.cluster import dask_executor

            request.executor, threads = stack.enter_context(dask_executor(scheduler))
            request.jobs = jobs or threads or None
        request.progress = stack.enter_context(progress_bar("Indexing"))
        outcome = refresh(sources, request)
    report(outcome)


def merge(
    indexes: Annotated[list[str], typer.Argument(metavar="INDEX...", help="Parts, in any order.")],
    output: Annotated[Path, typer.Option("-o", "--output", metavar="INDEX", help="The whole.")],
) -> None:
    """Join indexes, or the parts of one, without reading any shard."""
    from indexer.build.merge import merge
    from indexer.build.refresh import Request

    with progress_bar("Merging") as progress:
        outcome = merge(indexes, Request(output, progress=progress))
    report(outcome)


def report(outcome: "Outcome") -> None:
    from indexer.reading.catalog import Catalog
    from indexer.reading.summary import summarise
    from tdfs.cli.inspecting import remarks

    summary = summarise(Catalog(outcome.database))
    work = f"scanned {counted(outcome.scanned, 'shard')}" if outcome.is_new else "unchanged"
    totals = f"{counted(summary.samples, 'sample')} in {counted(summary.shards, 'shard')}"
    say(f"{totals}, {format_size(summary.bytes)} ({work})")
    for remark in remarks(summary):
        say(remark)
    emit(str(outcome.database.path))


def _parse_part(text: str) -> "Part":
    from indexer.build.parts import Part

    match = re.fullmatch(r"\s*([0-9]{1,7})\s*/\s*([0-9]{1,7})\s*", text)
    if not match or int(match[1]) >= int(match[2]):
        raise typer.BadParameter(f"{text!r} is not K/N with K from 0 to N-1", param_hint="--part")
    return Part(int(match[1]), int(match[2]))


def _parse_columns(specs: list[str]) -> dict[str, str]:
    pairs = [spec.partition("=") for spec in specs if spec]
    columns = {name.strip(): (field if equals else name).strip() for name, equals, field in pairs}
    if len(columns) < len(pairs):
        raise typer.BadParameter("two columns have the same name", param_hint="--column")
    return columns


def verify(
    source: Source,
    deep: Annotated[
        bool, typer.Option("--deep", help="Read every byte, and check hashes.")
    ] = False,
    root: Root = None,
) -> None:
    """List the shards that are missing, changed or damaged. Changes nothing."""
    from indexer.build.refresh import existing_index
    from indexer.reading.catalog import Catalog
    from indexer.storage.access import Access
    from indexer.verify import unindexed, verify

    access = Access()
    catalog = Catalog(existing_index(source, access), root, access)
    new = list(unindexed(catalog, source))  # first, since it learns the source's credentials
    bad = set()
    with progress_bar("Verifying") as progress:
        for problems in (verify(catalog, deep=deep, progress=progress), new):
            for shard, kind, detail in problems:
                emit(f"{shard}: {kind}: {detail}")
                bad.add(shard)
    if bad:
        say(f"Problems in {counted(len(bad), 'shard')}.")
        raise typer.Exit(1)
    say(f"No problems in {counted(len(catalog.arrays.starts) - 1, 'shard')}.")
    if deep and not catalog.database.options.hashes:
        say("Only the formats' own checksums were checked. Tar has none: see `tdfs index --hash`.")


def cache(
    action: Annotated[str | None, typer.Argument(metavar="[clear]", help="Empty it.")] = None,
    clear: Annotated[bool, typer.Option("--clear", help="The same.")] = False,
) -> None:
    """Show the disk cache of inflated and remote data, or clear it."""
    from indexer.storage.cache import Cache

    if action not in (None, "clear"):
        raise typer.BadParameter(f"the only action is `clear`, not {action!r}")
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
