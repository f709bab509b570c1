"""Indexing shards that have just been written."""

from pathlib import Path

from indexer.building import discover
from indexer.database.catalog import Catalog
from indexer.errors import IndexFileError, ShardError, SourceError, StaleShardError
from indexer.index import Index, build_index, open_shards
from indexer.names import Split
from indexer.storage.locations import Access
from tdfs.writing.series import ShardSeries

_MOST_REFRESHES = 4


def index_folder(series: ShardSeries) -> Index:
    """The index of the folder, or of the series alone if the folder's other files prevent that."""
    folder, split = series.pattern.folder, series.settings.split
    try:
        if series.pattern.suffix == ".tdz":
            return _refresh_until_current(folder, None)
        if _split_of(folder) == split or not _has_other_shards(series):
            return _refresh_until_current(folder, split)
        cause = "its other shards end their keys at another dot"
    except (ShardError, SourceError, StaleShardError) as error:
        cause = str(error)
    index = index_alone(series)
    series.settings.warn(f"only the new shards were indexed, and not all of {folder}: {cause}")
    return index


def index_alone(series: ShardSeries) -> Index:
    return build_index(series.paths, split=series.settings.split)


def holds_only(index: Index, series: ShardSeries) -> bool:
    return open_shards(index).catalog.shard_count == len(series.paths)


def _refresh_until_current(folder: Path, split: Split | None) -> Index:
    """A build lists the shards before it waits its turn, so it can undo a later writer's build.

    Looking again mends that. If shards keep coming, their own writer will have the last word.
    """
    index = build_index(folder, split=split)
    for _ in range(_MOST_REFRESHES):
        build_id = open_shards(index).catalog.build_id
        index.close()
        index = build_index(folder, split=split)
        if open_shards(index).catalog.build_id == build_id:
            break
    return index


def _split_of(folder: Path) -> Split:
    try:
        return Catalog(folder / discover.FOLDER_INDEX).options.split
    except IndexFileError:
        return "first"


def _has_other_shards(series: ShardSeries) -> bool:
    return len(discover.find([str(series.pattern.folder)], Access()).shards) > len(series.paths)
