"""The segments of an index, which hold what it has for each sample.

A segment is itself an index, of some whole shards, and never changes. The manifest is an index of
all the shards that lacks the tables `records` and `column_values`. It gives each segment a range of
shard ids, so an id in the manifest is that in the segment, plus the first of the range.
"""

import os
import re
import shutil
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from indexer.batch import positions_by_value
from indexer.database.connection import Connection, DamagedIndexError, Database
from indexer.database.rows import ROW_BITS
from indexer.errors import IndexFileError, MissingShardError, reason
from indexer.storage.local import capacity, sync
from indexer.storage.locations import Access, join
from indexer.storage.locks import locked

MANIFEST = "manifest.sqlite"
_MOST_OPEN = 512
_OWN_NAME = re.compile(r"[0-9a-f]{16}\.(?:sqlite|(?:\d+\.)?draft(?:-journal)?)")


def folder_for_segments(manifest: Path) -> Path:
    return manifest.with_name(manifest.name.removesuffix(".sqlite") + ".segments")


class SegmentRow(NamedTuple):
    """What a manifest says of a segment. Some of its shards may have left the index."""

    first_id: int
    ids: int
    file: str  # from the manifest's folder
    build: str
    size: int


class Segment(Database):
    """It opens on first use, and is downloaded then if its manifest was."""

    page_cache_kib = 256

    def __init__(self, row: SegmentRow, owner: "Segments") -> None:
        super().__init__(owner.folder / row.file, row.build)
        folder, _, name = row.file.partition("/")
        if not (folder.endswith(".segments") and _OWN_NAME.fullmatch(name)):  # it may be anyone's
            raise self.damaged("its manifest puts a segment outside their folder")
        self.row, self.shift, self._owner = row, row.first_id << ROW_BITS, owner

    def is_in_place(self) -> bool:
        """A quick look, which finds one that is missing or cut short."""
        with suppress(OSError):
            return self.path.stat().st_size == self.row.size
        return self._owner.url is not None

    def paths(self) -> Iterator[Path]:
        if self._owner.url and not self.path.exists():
            from indexer.storage.remote.objects import RemoteObject

            url, access = join(self._owner.url, self.row.file), self._owner.access
            try:
                with suppress(MissingShardError):
                    download_once(lambda: RemoteObject(url, access).download(), self.path)
            except OSError as error:
                cause = f"cannot keep a copy of this segment: {reason(error)}"
                raise IndexFileError(cause, index=self.path) from None
        yield self.path

    def gone(self) -> DamagedIndexError:  # type: ignore[override]
        return self.damaged("this segment is missing, or is another one")

    def _share(self, connection: Connection) -> Connection:
        """The hold on its manifest is what keeps a segment."""
        super()._share(connection)
        self._held = None
        return connection


class Segments:
    """Those of one manifest, of which a bounded number are open. `url` is that of its folder."""

    def __init__(self, rows: Iterable[SegmentRow], folder: Path, url: str | None = None) -> None:
        self.folder, self.url, self.access = folder, url, Access()
        self.all: list[Segment] = []
        self.first_ids: list[int] = []
        self._open: deque[Segment] = deque()
        for row in rows:
            self.add(row)

    def __iter__(self) -> Iterator[Segment]:
        return map(self.at, range(len(self.all)))

    def add(self, row: SegmentRow) -> None:
        """In the order of their ids."""
        self.all.append(Segment(row, self))
        self.first_ids.append(row.first_id)

    def at(self, place: int) -> Segment:
        """For a query that is about to be made."""
        segment = self.all[place]
        if not segment.is_open:
            self._open.append(segment)
            if len(self._open) > min(_MOST_OPEN, capacity() // 4 + 1):
                with suppress(IndexError):  # other threads took them
                    self._open.popleft().close()
        return segment

    def place_of(self, shard_id: int) -> int:
        return bisect_right(self.first_ids, shard_id) - 1

    def gather(
        self, read: Callable[[Segment, Sequence[int]], Iterable[Any]], ids: Sequence[int]
    ) -> list[Any]:
        """What `read` gives for each of these records, when it is given their own segment's ids."""
        if isinstance(ids, range):  # of one shard
            segment = self.at(self.place_of(ids[0] >> ROW_BITS))
            return list(read(segment, range(ids[0] - segment.shift, ids[-1] + 1 - segment.shift)))
        wanted, found = np.array(ids, np.int64), list[Any]([None] * len(ids))
        places = np.searchsorted(self.first_ids, wanted >> ROW_BITS, "right") - 1
        for place, positions in positions_by_value(places) if ids else ():
            segment = self.at(place)
            values = read(segment, (wanted[positions] - segment.shift).tolist())
            for position, value in zip(positions.tolist(), values, strict=True):
                found[position] = value
        return found

    def close(self) -> None:
        for segment in self.all:
            segment.close()


def link_or_copy(index: Path, segment: Path) -> None:
    if segment.exists() and segment.samefile(index):
        return
    segment.parent.mkdir(exist_ok=True)
    (draft := segment.with_suffix(".draft")).unlink(missing_ok=True)
    try:
        draft.hardlink_to(index)
    except OSError:  # it is on another file system
        shutil.copy(index, draft)
        sync(draft)
    draft.replace(segment)


def remove_unless_needed(folder: Path, manifests: Iterable[Path]) -> None:
    """Of the files in a folder of segments. Nothing goes if a manifest cannot be read."""
    with suppress(OSError, IndexFileError):
        listed = (Database(path).rows("SELECT file FROM segments") for path in manifests)
        needed = {os.path.basename(file) for rows in listed for (file,) in rows}
        for path in folder.iterdir():
            if path.name not in needed and _OWN_NAME.fullmatch(path.name):
                path.unlink()
        folder.rmdir()


def download_once(download: Callable[[], Iterable[bytes]], path: Path) -> None:
    """An index or a segment, however many processes ask for it."""
    with locked(path.with_suffix(".lease")):
        if path.exists():
            return
        draft = path.with_suffix(f".{os.getpid()}.draft")
        try:
            with draft.open("wb") as file:
                file.writelines(download())
            sync(draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
