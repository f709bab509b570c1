"""`tdfs stats`."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

import indexer
from indexer.errors import DecodeError
from indexer.units import counted
from tdfs.cli import options
from tdfs.cli.terminal import emit, say
from tdfs.progress import progress_bar

if TYPE_CHECKING:
    from indexer import Index
    from tdfs.dataset.dataset import IndexedShardDataset
    from tdfs.stats.tally import Moments, Tally

_HEADINGS = ("count", "min", "max", "mean", "std", "nans", "infs")
_MOST_DIMENSIONS_UNASKED = 16
_TRIES_FOR_AN_IMAGE = 8


@click.command(cls=options.SourceCommand)
@click.option(
    "--field",
    "names",
    metavar="NAME",
    multiple=True,
    help="Only this field or column. Images and audio are read only if named. Repeatable.",
)
@options.as_json
@options.root
def stats(source: str, names: Sequence[str], as_json: bool, root: str | None) -> None:
    """Summarise the columns and numeric fields, and find NaNs."""
    from tdfs.dataset.adapters import view_of
    from tdfs.stats.scan import StatsScan

    dataset = _dataset(options.open_source(source, root), names)
    scan = StatsScan(view_of(dataset), names)
    with progress_bar("Reading") as progress:
        scan.run(progress)
    kinds = {"fields": scan.fields, "columns": scan.columns}
    if as_json:
        facts = {k: {n: _facts(dataset, t) for n, t in of.items()} for k, of in kinds.items()}
        print(json.dumps({"samples": len(dataset), "skipped": scan.skipped, **facts}, indent=2))
    elif scan.fields or scan.columns:
        _print_table([row for kind, of in kinds.items() for row in _rows(kind, of, bool(names))])
        for name, tally in (scan.fields | scan.columns).items():
            for what, number in (("NaN", tally.first_nan), ("infinity", tally.first_inf)):
                if number is not None:
                    at = dataset.locate(number)
                    emit(f"{name}: the first {what} is in sample {number} ({at.shard}, {at.key!r})")
    else:
        say("No column or field holds numbers.")
    if scan.unread_images and not names:
        images = ", ".join(scan.unread_images)
        say(f"note: images are decoded only if --field names them: {images}")
    if scan.skipped:
        say(f"Left out {counted(scan.skipped, 'sample')} that would not decode.")
        click.get_current_context().exit(1)


def _dataset(index: "Index", names: Sequence[str]) -> "IndexedShardDataset":
    """A named field that would stay bytes gets the decoder for its extension, or for images."""
    from indexer.decoders.registry import decoder_for, named_decoders
    from indexer.schema import ANY_BYTES, Field
    from tdfs.dataset.dataset import IndexedShardDataset
    from tdfs.decoding.image_decoder import ImageDecoder

    def is_named(field: Field) -> bool:
        own = "/".join([*field.name, ""]).replace(".", "/")
        paths = (f"{name}/".replace(".", "/") for name in names)
        return any(path.startswith(own) or own.startswith(path) for path in paths)

    optional = [decoder for decoder in named_decoders().values() if not decoder.is_default]
    decode: dict[str | tuple[str, ...], Any] = {}
    for field in indexer.open_snapshot(index).schema.fields:
        if field.dtype == ANY_BYTES:
            if (is_named(field) or not names) and _holds_images(index, "/".join(field.name)):
                decode[field.name] = ImageDecoder()
        elif is_named(field) and not field.is_branch and decoder_for(field).gives == "unchanged":
            own = {field.extension, *decoder_for(field).extensions}
            for decoder in (d for d in optional if own.intersection(d.extensions)):
                decode[field.name] = decoder.name
    return IndexedShardDataset(index, decode=decode or True, split="all")


def _holds_images(index: "Index", name: str) -> bool:
    """Nothing in a TFRecord says which bytes are images, so the first few are tried."""
    from tdfs.dataset.dataset import IndexedShardDataset
    from tdfs.decoding.image_decoder import ImageDecoder

    def is_image(value: Any) -> bool:
        return any(map(is_image, value)) if isinstance(value, list) else hasattr(value, "shape")

    whole = IndexedShardDataset(
        index, fields=[name], decode={name: ImageDecoder()}, as_dict=True, split="all"
    )
    dataset = whole.having(name)
    for number in range(min(len(dataset), _TRIES_FOR_AN_IMAGE)):
        with suppress(DecodeError):
            if is_image(dataset[number][name]):
                return True
    return False


def _measures(moments: "Moments") -> dict[str, Any]:
    found = moments.finite, *moments.extremes, moments.mean, moments.std, moments.nans, moments.infs
    return dict(zip(_HEADINGS, found, strict=True))


def _facts(dataset: "IndexedShardDataset", tally: "Tally") -> dict[str, Any]:
    import numpy as np

    def plain(moments: "Moments") -> dict[str, Any]:
        """JSON has no NaN."""
        measures = _measures(moments).items()
        return {
            name: np.where(np.isfinite(v), v.astype(object), np.array(None)).tolist()
            for name, v in measures
        }

    def place(number: int | None) -> dict[str, Any] | None:
        return None if number is None else dataset.locate(number)._asdict()

    shape = tally.moments.finite.shape
    return {
        "samples": tally.samples,
        **plain(tally.moments.overall()),
        "first_nan": place(tally.first_nan),
        "first_inf": place(tally.first_inf),
        "dimensions": {"shape": shape, **plain(tally.moments)} if shape else None,
    }


def _rows(kind: str, tallies: dict[str, "Tally"], are_named: bool) -> Iterator[list[str]]:
    import numpy as np

    if tallies:
        yield [kind, "samples", *_HEADINGS]
    for name, tally in tallies.items():
        whole, each = _measures(tally.moments.overall()), _measures(tally.moments)
        yield [name, f"{tally.samples:,}", *(_number(n, value) for n, value in whole.items())]
        count = tally.moments.finite.size
        if count > 1 and (are_named or count <= _MOST_DIMENSIONS_UNASKED):
            for cell in np.ndindex(tally.moments.finite.shape):
                places = (
                    str(at) if size else ":" for at, size in zip(cell, tally.cells, strict=True)
                )
                yield [
                    f"  [{', '.join(places)}]",
                    "",
                    *(_number(n, v[cell]) for n, v in each.items()),
                ]


def _number(heading: str, value: Any) -> str:
    number = value.item()
    if isinstance(number, float):
        return f"{number:.6g}" if number == number else "-"
    return str(number) if heading in ("min", "max") else f"{number:,}"


def _print_table(rows: list[list[str]]) -> None:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        emit(name.ljust(first), *map(str.rjust, cells, widths), separator="  ")
