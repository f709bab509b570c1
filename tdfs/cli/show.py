"""`tdfs show` and `tdfs serve`."""

from collections.abc import Sequence

import click

from indexer import open_snapshot, public
from indexer.extras import import_extra
from indexer.units import counted
from tdfs.cli import options
from tdfs.cli.terminal import emit, say

_FIRST_FEW = 5


@click.command(cls=options.SourceCommand)
@click.argument("samples", nargs=-1, metavar="[NUMBER|KEY]...")
@click.option("--where", metavar="SQL", help="Show only samples that meet this condition.")
@click.option("--key", "are_keys", is_flag=True, help="Take digits as a key.")
@options.root
def show(
    source: str, samples: Sequence[str], where: str | None, are_keys: bool, root: str | None
) -> None:
    """Print samples readably: the first few, unless some are named."""
    from tdfs.rendering.panels import TERMINAL
    from tdfs.rendering.samples import preview_sample
    from tdfs.rendering.terminal import lines_of

    snapshot = open_snapshot(options.open_source(source, root))
    places = (options.named_samples(snapshot, source, name, is_key=are_keys) for name in samples)
    named = [location.index for found in places for location in found]
    numbers: Sequence[int] = named or range(len(snapshot))
    count = len(numbers)
    if where is not None:
        matches = snapshot.columns.where(where)
        first = map(matches.number_at, range(min(len(matches), _FIRST_FEW)))
        numbers = [n for n in named if matches.position_of(n) is not None] if named else list(first)
        count = len(numbers) if named else len(matches)
    shown = numbers if named else numbers[:_FIRST_FEW]
    for position, number in enumerate(shown):
        for line in [""] * bool(position) + list(
            lines_of(preview_sample(snapshot, number, TERMINAL))
        ):
            emit(line)
    if count > len(shown):
        say(f"These are the first {len(shown)} of {counted(count, 'sample')}.")
    elif not count:
        say("There are no samples." if where is None else "No sample meets the condition.")


@click.command(cls=options.SourceCommand)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="N",
    help="The port to listen on. Default: 8337, or any if that is taken.",
)
@options.root
def serve(source: str, port: int | None, root: str | None) -> None:
    """Browse the samples in a web page on this machine, until Ctrl-C."""
    import_extra("flask", "viewer")
    from tdfs.viewer.server import listen

    server = listen(options.open_source(source, root), public(source), port)
    emit(f"http://{server.host}:{server.port}/")
    say("Open that address in a browser. Ctrl-C stops the viewer.")
    server.serve_forever()  # which takes Ctrl-C as its end
