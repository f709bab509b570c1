"""The shards of a build that this process has open, each checked to be what was indexed."""

import os
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

from indexer.database.catalog import Catalog
from indexer.database.rows import ShardRow
from indexer.errors import ShardError, stale
from indexer.formats import FORMATS
from indexer.formats.base import Format
from indexer.layout import Record
from indexer.storage import locations, open_origin
from indexer.storage.extents import INDIRECT, ShardStream
from indexer.storage.gather import FileSet
from indexer.storage.local import LocalFile
from indexer.storage.locations import Access


class OpenShards:
    """A catalog, and the means to read the shards that it describes. Each opens on first use.

    `root` is the folder or URL that the shards are in now, if they have moved.
    """

    def __init__(
        self,
        catalog: Catalog,
        root: str | os.PathLike[str] | None = None,
        access: Access | None = None,
    ) -> None:
        self.catalog, self.access = catalog, access or Access()
        self.root = None if root is None else os.fspath(root)
        if self.root is not None:
            is_remote = locations.is_url(self.root)
            self.root = (self.access.admit_folder if is_remote else os.path.abspath)(self.root)
        self.cold_batches = 0  # how many more to fetch ahead for
        self._shards: dict[int, Shard] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenShards, (
            self.catalog,
            self.root,
            None if self.access == Access() else self.access,
        )

    def __getitem__(self, number: int) -> "Shard":
        shard = self._shards.get(number)
        if shard is None:
            row = self.catalog.shard(number)
            shard = Shard(number, row, self.location(row), self.catalog, self.access)
            self._shards[number] = shard
        return shard

    @cached_property
    def files(self) -> FileSet:
        """The shards that have been found to be plain local files."""
        return FileSet(self.catalog.shard_count)

    @cached_property
    def is_remote(self) -> bool:
        """Whether any shard is behind a URL."""
        return locations.is_url(self.root) if self.root else self.catalog.has_remote_shards

    def location(self, row: ShardRow) -> str:
        if self.root:
            return locations.join(self.root, f"./{row.name}")
        return self.catalog.location(row)

    def close(self) -> None:
        for shard in self._shards.values():
            shard.close()
        self._shards.clear()
        vars(self).pop("files", None)
        self.catalog.close()


class Shard:
    """One indexed shard. Its stream is handed out only once the file is known to be the same."""

    def __init__(
        self, number: int, row: ShardRow, location: str, catalog: Catalog, access: Access
    ) -> None:
        self.number, self.row, self.location = number, row, location
        self._catalog, self._access = catalog, access
        self._stream: ShardStream | None = None
        self._checks_rows = False

    @property
    def format(self) -> Format:
        return FORMATS[self.row.format]

    def stream(self) -> ShardStream:
        return self._stream or self._open()

    def stream_for(self, rows: Sequence[int]) -> ShardStream:
        """The stream, once it is sure to have these records where the index says."""
        stream = self._stream or self._open()
        if self._checks_rows:
            self._confirm(stream, self._catalog.records(self.number, rows))
        return stream

    def plain_file(self) -> LocalFile | None:
        """The file, if it has the offsets below `INDIRECT` as they are and no row needs a check."""
        origin = self.stream().origin
        is_plain = self.row.inflated_size is None and not self._checks_rows
        return origin if is_plain and isinstance(origin, LocalFile) else None

    def close(self) -> None:
        """The next read judges the shard afresh."""
        self._stream = None

    def _open(self) -> ShardStream:
        indexed = self.row.stamp
        origin = open_origin(self.location, self._access, indexed)
        if origin.stamp.size != indexed.size:
            sizes = f"{indexed.size} bytes then, {origin.stamp.size} now"
            raise stale(self.location, f"the shard has changed since it was indexed ({sizes})")
        if origin.stamp.fingerprint != indexed.fingerprint:
            raise stale(self.location, "the shard's content has changed since it was indexed")
        stream = ShardStream(
            origin, partial(self._catalog.extent, self.number), self.row.inflated_size
        )
        # With a new time, its headers cannot be taken on trust.
        is_copy = origin.stamp.mtime_ns != indexed.mtime_ns
        if is_copy and not self.format.samples_have_headers:
            for records in self._catalog.records_from(self.number, self.row.samples):
                self._confirm(stream, records)
        self._checks_rows = is_copy and self.format.samples_have_headers
        self._stream = stream
        return stream

    def _confirm(self, stream: ShardStream, records: list[Record]) -> None:
        if stream.origin.is_remote:
            headers = [
                (offset - part.header, part.header)
                for record in records
                for part, offset in zip(record.layout, record.spans[::2], strict=True)
                if offset < INDIRECT
            ]
            stream.prefetch([start for start, _ in headers], [size for _, size in headers])
        for record in records:
            try:
                matches = self.format.headers_match(stream, record)
            except ShardError:
                matches = False
            if not matches:
                what = record.key or f"row {record.row}"
                raise stale(self.location, f"{what} is no longer where it was indexed")
