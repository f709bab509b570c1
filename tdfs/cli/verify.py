"""`tdfs verify`."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

import indexer
from indexer.errors import describe_place
from indexer.units import counted
from tdfs.cli import options
from tdfs.cli.terminal import emit, say
from tdfs.progress import progress_bar

if TYPE_CHECKING:
    from indexer import Snapshot
    from tdfs.decoding.verify import BadField

_NOT_WORTH_DECODING = ("missing", "changed", "unreachable")


@click.command(cls=options.SourceCommand)
@click.option("--deep", is_flag=True, help="Read every byte, and check hashes.")
@click.option("--decode", is_flag=True, help="Also list every sample that will not decode.")
@click.option("--json", "as_json", is_flag=True, help="Print an object for each problem.")
@options.root
def verify(source: str, deep: bool, decode: bool, as_json: bool, root: str | None) -> None:
    """List the shards that are missing, changed or damaged. Changes nothing."""
    bad, left_out = set(), set()
    with progress_bar("Verifying") as progress:
        builder = indexer.Indexer(source, root=root, progress=progress)
        snapshot = builder.as_it_stands()
        for problem in builder.verify(snapshot, deep=deep):
            emit(json.dumps(problem._asdict()) if as_json else ": ".join(problem))
            bad.add(problem.shard)
            if problem.kind in _NOT_WORTH_DECODING:
                left_out.add(problem.shard)
    bad_samples, last = 0, None
    for found in _bad_fields(snapshot, left_out) if decode else ():
        place = describe_place(None, found.key, field=found.field)
        line = f"{found.shard}: {found.kind}: {place}: {found.detail}"
        emit(json.dumps(found._asdict()) if as_json else line)
        bad.add(found.shard)
        bad_samples, last = bad_samples + (found.number != last), found.number
    if bad:
        samples = f"{counted(bad_samples, 'sample')} will not decode. " if bad_samples else ""
        say(f"{samples}Problems in {counted(len(bad), 'shard')}.")
        click.get_current_context().exit(1)
    say(f"No problems in {counted(len(snapshot.shards()), 'shard')}.")
    if deep and not snapshot.options.hashes:
        say("Only the formats' own checksums were checked, and a tar has none: see `index --hash`.")


def _bad_fields(snapshot: "Snapshot", left_out: set[str]) -> Iterator["BadField"]:
    from tdfs.decoding.verify import DecodeCheck

    check = DecodeCheck(snapshot, left_out)
    with progress_bar("Decoding") as progress:
        yield from check.run(progress)
    for (field, cause), count in check.untried.items():
        say(f"warning: {field!r} was not decoded in {counted(count, 'sample')}: {cause}")
