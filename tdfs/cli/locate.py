"""`tdfs locate`."""

import json

import click

import indexer
from tdfs.cli import options
from tdfs.cli.terminal import emit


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
