"""An indexed shard, opened only after checking that it is what was indexed."""

import json
from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np

from indexer.database.connection import Database
from indexer.database.rows import ROW_BITS, ShardRow, id_range, row_seal
from indexer.errors import ShardError, stale
from indexer.formats import FORMATS
from indexer.formats.base import Format
from indexer.layout import Integers, Record
from indexer.storage.extents import INDIRECT, Extent, ShardStream
from indexer.storage.local import LocalFile
from indexer.storage.locations import Access
from indexer.storage.origins import open_origin

_RECORDS_PER_QUERY = 4096


class Shard:
    def __init__(
        self,
        number: int,
        row: ShardRow,
        location: str,
        database: Database,
        access: Access,
        records: Callable[..., list[Record]],
    ) -> None:
        self.number, self.row, self.location = number, row, location
        self._database, self._access, self._records = database, access, records
        self._stream: ShardStream | None = None
        self._checks_rows = False

    @property
    def format(self) -> Format:
        return FORMATS[self.row.format]

    @cached_property
    def grid(self) -> Integers:
        """Starts, strides and sizes."""
        return np.array(json.loads(self.row.grid or "[[], [], []]"), np.int64)

    def stream(self) -> ShardStream:
        return self._stream or self._open()

    def stream_for(self, rows: Iterable[int]) -> ShardStream:
        """The stream, once it is sure to have these records where the index says."""
        stream = self._stream or self._open()
        if self._checks_rows:
            ids = json.dumps([self.number << ROW_BITS | row for row in rows])
            self._confirm(stream, self._records("id IN (SELECT value FROM json_each(?))", ids))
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
        stream = ShardStream(origin, self._find_extent, self.row.inflated_size)
        # With a new time, its headers cannot be taken on trust.
        is_copy = origin.stamp.mtime_ns != indexed.mtime_ns
        if is_copy and not self.format.samples_have_headers:
            first, last = id_range(self.number)
            first += self.row.samples
            condition = f"id BETWEEN ? AND ? ORDER BY id LIMIT {_RECORDS_PER_QUERY}"
            while records := self._records(condition, first, last):
                self._confirm(stream, records)
                first += len(records)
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

    def _find_extent(self, offset: int) -> Extent:
        found = self._database.rows(
            "SELECT start, size, method, offset, length, detail, seal FROM extents "
            "WHERE shard = ? AND start <= ? ORDER BY start DESC LIMIT 1",
            self.number,
            offset,
        )
        if not found or row_seal(found[0][:-1]) != found[0][-1]:
            raise self._database.damaged(f"an extent of {self.row.name} fails its checksum")
        return Extent(*found[0][:-1])
