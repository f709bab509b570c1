"""`tdfs pack`."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

import indexer
from indexer.errors import SourceError
from indexer.names import Split, mixes_training
from indexer.units import counted, format_size, parse_size
from tdfs.cli import completion, options
from tdfs.cli.terminal import emit, say
from tdfs.progress import progress_bar

if TYPE_CHECKING:
    from collections.abc import Callable

    from indexer import Snapshot
    from indexer.schema import Integers
    from tdfs.writing.folder import Pattern
    from tdfs.writing.series import ShardLimits, ShardSeries


@click.command(cls=options.SourceCommand)
@click.argument("pattern", shell_complete=completion.paths)
@click.option(
    "--max-samples", metavar="N", type=click.IntRange(1), help="The most samples in a shard."
)
@click.option(
    "--max-bytes", metavar="SIZE", help="The largest shard. Default, with neither limit: 1GB."
)
@click.option("--shuffle", metavar="SEED", type=int, help="Shuffle all the samples.")
@click.option(
    "--keep-together", metavar="COLUMN", help="Never part a run of equal values. May be a field."
)
@click.option("--where", metavar="SQL", help="A condition on the `samples` view.")
@click.option("--field", metavar="NAME", multiple=True, help="Keep only this field. Repeatable.")
@click.option("--files", is_flag=True, help="SOURCE is a folder of loose files.")
@click.option(
    "--split", type=options.SPLITS, help="With --files, the dot that ends a key. Default: first."
)
@click.option("--all-splits", is_flag=True, help="Merge a training split with the others.")
@click.option("--nested", is_flag=True, help="For .tdz or .mds, name fields as nested=True does.")
@click.option("--overwrite", is_flag=True, help="Replace all shards that have the pattern's names.")
@click.option("--allow-pickle", is_flag=True, help="Load pickles, which can run code; write them.")
@options.root
def pack(
    source: str,
    pattern: str,
    max_samples: int | None,
    max_bytes: str | None,
    shuffle: int | None,
    keep_together: str | None,
    where: str | None,
    field: tuple[str, ...],
    files: bool,
    split: Split | None,
    all_splits: bool,
    nested: bool,
    overwrite: bool,
    allow_pickle: bool,
    root: str | None,
) -> None:
    """Split, merge, shuffle, filter or convert shards, or pack files.

    PATTERN is as in out/train-%05d.tar, or .tar.zst, .tdz, .mds or .mds.zst.
    """
    from tdfs.writing.copiers import Copier, MdsCopier, TdzCopier
    from tdfs.writing.pack import FolderSamples, IndexedSamples, pack
    from tdfs.writing.series import ShardSeries

    names, limits = _parse_output(pattern, max_samples, max_bytes)
    for is_wrong, cause in (
        (files and (where is not None or field or root), "--where, --field and --root need shards"),
        (files and keep_together is not None, "--keep-together needs shards; pack the files first"),
        (split and not files, "--split goes with --files; shards are split as they were indexed"),
        (nested and names.has_files, "--nested needs a pattern that ends in .tdz or .mds"),
        (files and Path(source).resolve() == names.folder, "the shards would be among the files"),
    ):
        if is_wrong:
            raise click.BadParameter(cause)

    kind = Copier if names.has_files else MdsCopier if names.is_mds else TdzCopier
    copier = kind(nested=nested, allow_pickle=allow_pickle)
    samples: FolderSamples | IndexedSamples
    snapshot = together = None
    if files:
        key_split = split or "first"
        samples = FolderSamples(Path(source), copier, split=key_split, output=names.folder)
    else:
        snapshot = indexer.open_snapshot(options.open_source(source, root))
        _check_overlap(source, snapshot, names)
        key_split = snapshot.options.split
        samples = IndexedSamples(
            snapshot, copier, where=where, fields=list(field), for_tar=names.has_files, warn=_warn
        )
        together = None if keep_together is None else samples.values(keep_together)
    if not all_splits and mixes_training(splits := samples.splits()):
        how = "its folder" if files else f"--where \"split = '{splits[0]}'\""
        raise SourceError(
            f"{indexer.public(source)}: packing would merge the splits {', '.join(splits)}",
            remedy=f"Choose one with {how}, or pass --all-splits.",
        )
    for what in samples.left_out():
        _warn(f"not packed: {what}")
    if not len(samples):
        cause = "there are no samples" if where is None else "no sample meets the condition"
        raise SourceError(f"{source}: {cause}, so nothing was written")
    series = ShardSeries(
        names,
        limits,
        warn=_warn,
        overwrite=overwrite,
        allow_pickle=allow_pickle,
        split=key_split,
    )
    with progress_bar("Packing") as progress:
        numbers = pack(samples, series, seed=shuffle, progress=progress, together=together)
    _index_and_report(series, snapshot, numbers)


def _parse_output(
    pattern: str, max_samples: int | None, max_bytes: str | None
) -> tuple["Pattern", "ShardLimits"]:
    from tdfs.writing.folder import Pattern
    from tdfs.writing.series import ShardLimits

    try:
        names = Pattern(pattern)
        size = None if max_bytes is None else parse_size(max_bytes)
        return names, ShardLimits.of(names, max_samples, size)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _check_overlap(source: str, snapshot: "Snapshot", pattern: "Pattern") -> None:
    with suppress(OSError):  # writing will say what is wrong with the folder
        taken = set(map(os.path.realpath, pattern.existing()))
        for shard in map(snapshot.location, snapshot.shards() if taken else ()):
            if os.path.realpath(shard) in taken:
                raise click.BadParameter(f"it would replace {shard}, which is part of the source")
    if os.path.isdir(source) and pattern.folder.is_relative_to(Path(source).resolve()):
        _warn(f"the new shards are inside {source}, which will then hold their samples twice")


def _index_and_report(
    series: "ShardSeries", source: "Snapshot | None", numbers: "Callable[[Integers], Integers]"
) -> None:
    from tdfs.writing.series import index_folder

    size = format_size(sum(path.stat().st_size for path in series.paths))
    shards = counted(len(series.paths), "shard")
    say(f"Wrote {counted(series.samples, 'sample')} in {shards}, {size}")
    if series.settings.split == "last" and series.pattern.has_files:
        _warn("keys end at the last dot here; any other index of these shards needs --split last")
    built = indexer.Indexer(series.pattern.folder).after_pack(
        series.paths, lambda: indexer.open_snapshot(index_folder(series)), source, numbers
    )
    emit(str(built.path))


def _warn(message: str) -> None:
    say(f"warning: {message}")
