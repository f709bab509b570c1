"""`tdfs index` and `merge`."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import indexer
from indexer.errors import DamagedShardError, ShardError, TdfsError, reason
from indexer.extras import import_extra
from indexer.units import counted, format_size
from tdfs.cli import completion, options
from tdfs.cli.info import remarks
from tdfs.cli.terminal import emit, say
from tdfs.progress import progress_bar

if TYPE_CHECKING:
    from indexer import Report

_FILE = click.Path(path_type=Path, readable=False)
_WORTH_SEGMENTS_BYTES = 1 << 30
_segment_samples = click.option(
    "--segment-samples",
    metavar="N",
    type=click.IntRange(0),
    help="Write a folder of segments of about N samples.",
)


@click.command(epilog=options.SOURCE_HELP)
@click.argument(
    "sources", metavar="SOURCE...", nargs=-1, required=True, shell_complete=completion.paths
)
@click.option(
    "-o", "--output", metavar="INDEX", type=_FILE, help="Default: FOLDER/tdfs.sqlite, or the cache."
)
@click.option(
    "-j", "--jobs", metavar="JOBS", type=click.IntRange(1), help="Processes. Default: one per core."
)
@click.option(
    "--hash/--no-hash", "hashes", default=None, help="Hash every byte, for `verify --deep`."
)
@click.option(
    "--on-error",
    type=click.Choice(["fail", "skip"]),
    help="Stop at a damaged shard (the default), or leave it out.",
)
@click.option(
    "--split", type=options.SPLITS, help="The dot of a file name that ends its key. Default: first."
)
@click.option("--key", metavar="REGEX", help="Finds (?P<key>...) in each member's path.")
@click.option("--key-field", metavar="FIELD", help="The field that is the key of rows.")
@click.option(
    "--recursive/--no-recursive", default=None, help="Make shards of tars and zips inside archives."
)
@click.option("--exclude", metavar="GLOB", multiple=True, help="Leave these files out. Repeatable.")
@click.option(
    "--order",
    type=click.Choice(["name", "arrival"]),
    help="arrival puts new shards last. Default: name.",
)
@click.option("--format", metavar="NAME", help="Take only this format's files as shards.")
@click.option(
    "-O",
    "format_option",
    metavar="KEY=VALUE",
    multiple=True,
    help="An option for the format. Repeatable.",
)
@click.option("--config", metavar="NAME", help="One configuration of a Hub repository.")
@click.option(
    "--locate/--no-locate", default=None, help="Keep the places of Parquet's large values."
)
@click.option(
    "--column",
    metavar="NAME=FIELD",
    multiple=True,
    help="Keep a value of each sample for SQL. Repeatable.",
)
@_segment_samples
@click.option("--scheduler", metavar="ADDRESS", help="Scan on this Dask cluster.")
@click.option("--part", metavar="K/N", help="Only part K of N, from 0, for `tdfs merge`.")
def index(
    sources: Sequence[str],
    output: Path | None,
    jobs: int | None,
    exclude: Sequence[str],
    format_option: Sequence[str],
    column: Sequence[str],
    scheduler: str | None,
    part: str | None,
    **chosen: object,
) -> None:
    """Build an index, or refresh it. Options stay as they were unless given again."""
    try:
        asked = indexer.BuildOptions.of(
            columns=options.parse_columns(column) if column else None,
            exclude=exclude or None,
            format_options=_parse_format_options(format_option) if format_option else None,
            **chosen,
        )
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    which = _parse_part(part) if part else None
    with ExitStack() as stack:
        executor, threads = stack.enter_context(_dask(scheduler)) if scheduler else (None, 0)
        builder = indexer.Indexer(
            sources,
            output=output,
            jobs=jobs or threads or None,
            executor=executor,
            progress=stack.enter_context(progress_bar("Indexing")),
        )
        try:
            done = builder.update(asked, part=which, checks_index=True)
        except ShardError as error:
            remedy = error.remedy or _remedy(error, sources)
            raise ShardError(error.cause, shard=error.shard, remedy=remedy) from None
    _print_report(done)


def _remedy(error: ShardError, sources: Sequence[str]) -> str:
    is_damaged = isinstance(error, DamagedShardError)
    if [os.path.realpath(source) for source in sources] == [os.path.realpath(error.shard or "/")]:
        return "Replace the shard." if is_damaged else ""  # skipping it would leave nothing
    start = "Replace the shard, or pass" if is_damaged else "Pass"
    return f"{start} --on-error skip to leave out all such shards."


@click.command()
@click.argument(
    "indexes", metavar="INDEX...", nargs=-1, required=True, shell_complete=completion.paths
)
@click.option("-o", "--output", metavar="INDEX", type=_FILE, required=True, help="The whole.")
@_segment_samples
def merge(indexes: Sequence[str], output: Path, segment_samples: int | None) -> None:
    """Join indexes, or the parts of one, without reading any shard."""
    with progress_bar("Merging") as progress:
        done = indexer.Indexer(indexes, output=output, progress=progress).merge(segment_samples)
    _print_report(done)


def _print_report(report: "Report") -> None:
    summary = report.snapshot.summary()
    work = f"scanned {counted(report.scanned, 'shard')}" if report.is_new else "unchanged"
    totals = f"{counted(summary.samples, 'sample')} in {counted(summary.shards, 'shard')}"
    say(f"{totals}, {format_size(summary.bytes)} ({work})")
    for partners in report.partners:
        say(str(partners))
    for note in report.notes:
        say(f"note: {note}")
    for remark in remarks(summary):
        say(remark)
    if (
        not report.snapshot.options.segment_samples
        and report.snapshot.path.stat().st_size > _WORTH_SEGMENTS_BYTES
    ):
        say("note: each refresh copies this index. With --segment-samples 4000000, none would")
    if report.dropped_columns:
        dropped = ", ".join(report.dropped_columns)
        say(f"warning: --column replaces all the earlier columns, so these are gone: {dropped}")
    emit(str(report.snapshot.path))


def _parse_format_options(pairs: Sequence[str]) -> dict[str, Any]:
    """A value is JSON if it can be, as `7` and `true` are, and otherwise text."""
    parsed: dict[str, Any] = {}
    for key, equals, text in (pair.partition("=") for pair in pairs if pair):
        if not equals or key in parsed:
            raise click.BadParameter(f"give {key!r} once, as KEY=VALUE", param_hint="-O")
        try:
            parsed[key] = json.loads(text)
        except ValueError:
            parsed[key] = text
    return parsed


def _parse_part(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([0-9]{1,7})\s*/\s*([0-9]{1,7})\s*", text)
    if not match or int(match[1]) >= int(match[2]):
        raise click.BadParameter(f"{text!r} is not K/N with K from 0 to N-1", param_hint="--part")
    return int(match[1]), int(match[2])


@contextmanager
def _dask(address: str) -> Iterator[tuple[Executor, int]]:
    """An executor, and how many scans the cluster can run at once."""
    distributed = import_extra("distributed", "dask")
    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        cause = f"no Dask scheduler there: {reason(error)}"
        raise TdfsError(f"{indexer.public(address)}: {cause}") from None
    with client:
        threads = sum(client.nthreads().values())
        if not threads:
            say("The cluster has no workers yet; waiting for some.")
        yield client.get_executor(), threads
