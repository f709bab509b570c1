"""`tdfs show` and `tdfs serve`."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import click

import indexer
from indexer.extras import import_extra
from indexer.units import counted
from tdfs.cli import options
from tdfs.cli.terminal import emit, say

if TYPE_CHECKING:
    from tdfs.rendering.panels import Panel, Preview

_FIRST_FEW = 5
_WIDEST_NAME = 32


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

    snapshot = indexer.open_snapshot(options.open_source(source, root))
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
        if position:
            emit("")
        for line in _lines_of(preview_sample(snapshot, number, TERMINAL)):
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

    server, address = listen(options.open_source(source, root), indexer.public(source), port)
    emit(address)
    say("Open that address in a browser. Ctrl-C stops the viewer.")
    server.serve_forever()  # which takes Ctrl-C as its end


def _lines_of(preview: "Preview") -> Iterator[str]:
    """A value's own lines are indented, so that none can pass for a field or a sample."""
    place = f" ({preview.location.shard}, row {preview.location.row})" if preview.location else ""
    yield f"sample {preview.number}: {preview.title}{place}"
    rows = [(panel.name, _lines(panel)) for panel in preview.panels]
    rows += [(f"{panel.name} (column)", _lines(panel)) for panel in preview.columns]
    width = min(_WIDEST_NAME, max((len(name) for name, _ in rows), default=0))
    for name, lines in rows:
        for at, line in enumerate(lines):
            yield f"  {'' if at else name:{width}}  {line}".rstrip()
    if preview.note:
        yield f"  {preview.note}"


def _lines(panel: "Panel") -> list[str]:
    if panel.error:
        return [f"error: {panel.error}"]
    lines = panel.text.removesuffix("\n").split("\n")
    if panel.kind == "json":
        lines = [" ".join(line.lstrip(" ") for line in lines)]
    elif panel.kind == "tensor" and len(lines) == 1:
        lines = [f"{panel.label} = {lines[0]}"]
    elif panel.kind not in ("text", "number"):
        has_values = panel.text and not panel.thumbnails
        lines = [panel.label, *(lines if has_values else [])]
    return [*lines, f"({panel.note})"] if panel.note else lines
