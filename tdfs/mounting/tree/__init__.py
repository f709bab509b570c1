"""An index as files and folders, in one of four views. It needs no FUSE."""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal, TypeAlias, get_args

import numpy as np

from indexer import (
    INDIRECT,
    Index,
    Location,
    OpenShards,
    ShardRow,
    StaleShardError,
    Subset,
    is_local,
    members_of,
    open_shards,
)
from tdfs.mounting.tree.archives import ArchiveDirectory
from tdfs.mounting.tree.nodes import (
    Directory,
    Entries,
    FixedDirectory,
    Node,
    Place,
    numbered,
    resolve,
)
from tdfs.mounting.tree.samples import BUCKET, Buckets, SampleRange
from tdfs.mounting.tree.selection import Selection

TreeView: TypeAlias = Literal["shards", "raw", "merged", "samples"]


class Tree:
    """An index as files and folders, in one view. It needs no FUSE, and reads only what is asked.

    With `chosen`, it has only those samples' files.

    Attributes:
        top: The directory that a mount shows at its mountpoint.
        size: The bytes that the shards behind it take where they are stored.
    """

    def __init__(
        self, index: Index, view: TreeView = "shards", chosen: Subset | None = None
    ) -> None:
        check_view(view)
        self.index, self.view, self.chosen = index, view, chosen
        self._shards = shards = open_shards(index)
        selection = None if chosen is None else Selection(shards, chosen)
        rows = {
            number: row
            for number, row in enumerate(shards.catalog.shards())
            if row.error is None and (not selection or selection.leads_to_shard(row.name))
        }
        self.top = _top_of(shards, rows, view, selection)
        self.size = sum(row.size for row in rows.values() if not row.inside)

    def find(self, path: str, *, follow_last: bool = True) -> Node:
        """The node at a path as people type it. Raises `PathError` if there is none."""
        return resolve(self.top, path, follow_last=follow_last)

    def read(
        self, shard: int, rows: Sequence[int], offsets: Sequence[int], sizes: Sequence[int]
    ) -> list[bytes]:
        """The bytes at some places of one shard, with the checks of opening and reading files."""
        opened, distinct = self._shards[shard], sorted(set(rows))
        try:
            return opened.stream_for(distinct).read_many(offsets, sizes)
        except StaleShardError:
            opened.close()  # it may only have been touched, or have been restored
            return opened.stream_for(distinct).read_many(offsets, sizes)

    def is_cheap(self, place: Place) -> bool:
        """Whether reading there is sure to download and decompress nothing."""
        shard, _, offset = place
        return offset < INDIRECT and shard in self._plain_shards

    @cached_property
    def _plain_shards(self) -> set[int]:
        return {
            number
            for number, row in enumerate(self._shards.catalog.shards())
            if row.inflated_size is None and not row.inside and is_local(self._shards.location(row))
        }


def check_view(view: str) -> None:
    if view not in get_args(TreeView):
        raise ValueError(f"view must be one of {get_args(TreeView)}, not {view!r}")


def _top_of(
    shards: OpenShards, rows: dict[int, ShardRow], view: TreeView, selection: Selection | None
) -> Directory:
    mtime = max((row.mtime_ns for row in rows.values()), default=0) // 10**9
    if view == "samples":
        return Buckets(shards, mtime, selection)
    if view == "merged":
        archives = ArchiveDirectory(shards, None, selection, has_added_files=False, mtime=mtime)
        tables = [
            _rows(shards, number, row, selection) for number, row in rows.items() if _is_table(row)
        ]
        return _Overlay(archives, tables) if tables else archives
    top = FixedDirectory(mtime)
    for number, row in rows.items():
        if row.inside:
            continue  # it is found in the shard that holds it
        directory: Directory
        if _is_table(row):
            directory = _rows(shards, number, row, selection)
        else:
            directory = ArchiveDirectory(
                shards,
                number,
                selection,
                has_added_files=view == "shards",
                mtime=row.mtime_ns // 10**9,
            )
        top.add(row.name.split("/"), directory)
    return top


def sample_path(location: Location) -> str:
    """Where a sample is in the `samples` view."""
    return f"{location.index - location.index % BUCKET}/{location.index}"


def paths_of(shards: OpenShards, location: Location) -> list[str]:
    """Where a sample's bytes are in the `shards` view."""
    shard = shards[int(shards.catalog.place(np.array([location.index]))[0][0])]
    if not shard.format.has_keys:
        return [f"{location.shard}/{location.row}" if _is_table(shard.row) else location.shard]
    (record,) = shards.catalog.records(shard.number, [location.row])
    paths = [m.path for m in members_of(record)] or [link.member for link in record.links.values()]
    return [f"{location.shard}/{path}" for path in paths]


def _is_table(row: ShardRow) -> bool:
    """Whether a shard holds rows alone, and no files."""
    return bool(row.samples) and not row.members


def _rows(
    shards: OpenShards, shard: int, row: ShardRow, selection: Selection | None
) -> SampleRange:
    first = int(shards.catalog.starts[shard])
    return SampleRange(shards, range(row.samples), first, row.mtime_ns // 10**9, selection)


class _Overlay(Directory):
    """The top of the `merged` view when some shards are tables, whose rows clash by number."""

    def __init__(self, archives: Directory, tables: list[SampleRange]) -> None:
        super().__init__(archives.mtime)
        self._archives, self._tables = archives, tables[::-1]
        self._rows = range(max(len(table.names) for table in tables))

    def child(self, name: str) -> Node | None:
        own = self._archives.child(name)
        row = numbered(name, self._rows)
        if row is None or isinstance(own, Directory):
            return own
        return next(filter(None, (table.child(name) for table in self._tables)), own)

    def children(self) -> Entries:
        for name, node in self._archives.children():
            if numbered(name, self._rows) is None:
                yield name, node
        for name in map(str, self._rows):
            if row := self.child(name):
                yield name, row
