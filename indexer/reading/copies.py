"""Files that have the indexed size and sampled blocks, but are not the very ones that were indexed.

Such a file is likely a copy, but only its headers can tell. The answer is kept in the disk cache
for that version of a local file. It spares other processes the work, and tells the next refresh to
scan a file that is no copy.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import cast

from indexer.database.catalog import Catalog
from indexer.database.scans import Scanned
from indexer.errors import ShardError
from indexer.formats.detect import open_and_scan
from indexer.formats.offset_tables import OffsetFormat
from indexer.formats.registry import format_named
from indexer.records import Record
from indexer.storage.cache import Cache
from indexer.storage.extents import INDIRECT, ShardStream
from indexer.storage.locations import Access, is_local
from indexer.storage.stream import Stamp

_FEWEST_ROWS_WORTH_A_SCAN = 256
_MOST_SCANNED_MEMBERS = 200_000
_LARGEST_SCANNED_SAMPLE = 32 << 10


def is_known_copy(location: str, indexed: Stamp, now: Stamp) -> bool | None:
    """Whether the file's members are where the index has them. None if nobody has checked."""
    found = Cache().get(_key(location, indexed, now)) if is_local(location) else None
    return None if found is None else found == b"same"


def note_copy(location: str, indexed: Stamp, now: Stamp, *, is_same: bool) -> None:
    if is_local(location):  # a store may have no version that changes with its bytes
        Cache().put({_key(location, indexed, now): b"same" if is_same else b"other"})


def _key(location: str, indexed: Stamp, now: Stamp) -> str:
    return f"is copy {location!r} {indexed} {now}"


class HeaderCheck:
    """Compares an open shard's own headers with the offsets that the index has for it.

    `no_copy` is given what differs, and makes the error.
    """

    def __init__(
        self,
        catalog: Catalog,
        shard: int,
        location: str,
        stream: ShardStream,
        access: Access,
        no_copy: Callable[[str], Exception],
    ) -> None:
        self._catalog, self._shard, self._row = catalog, shard, catalog.shard(shard)
        self._location, self._stream = location, stream
        self._format = cast(OffsetFormat, format_named(self._row.format))
        self._access, self._no_copy = access, no_copy
        self._last_rows: Sequence[int] = ()
        self._rows_checked = 0

    def check_rows(self, rows: Sequence[int]) -> bool:
        """Says whether a scan has now shown that all the other rows are right too."""
        if rows == self._last_rows:
            return False
        self._check(self._catalog.records(self._shard, rows))
        self._last_rows, before = rows, self._rows_checked
        self._rows_checked += len(rows)
        return before <= self._rows_worth_a_scan() < self._rows_checked and self._scans_the_same()

    def check_headers(self) -> None:
        """Of every record that has one."""
        first_row = 0 if self._format.samples_have_headers else self._row.samples
        for records in self._catalog.records_from(self._shard, first_row):
            self._check(records)

    def check_by_scan(self) -> None:
        """For a format whose samples have no headers of their own."""
        if not self._row.is_reproducible:
            self.check_headers()
        elif not self._scans_the_same():
            raise self._no_copy("its contents are no longer those that were indexed")

    def _check(self, records: list[Record]) -> None:
        stream = self._stream
        if stream.origin.is_remote:
            headers = [
                (offset - part.header, part.header)
                for record in records
                for part, offset in zip(record.layout, record.spans[::2], strict=True)
                if offset < INDIRECT
            ]
            stream.prefetch([start for start, _ in headers], [size for _, size in headers])
        for record in records:
            with suppress(ShardError):
                if self._format.headers_match(stream, record):
                    continue
            what = record.key or f"row {record.row}"
            raise self._no_copy(f"{what} is no longer where it was indexed")

    def _rows_worth_a_scan(self) -> float:
        """A scan costs about as much as checking an eighth of the rows, if they are small."""
        row = self._row
        is_cheap = (
            is_local(self._location)
            and row.is_reproducible
            and row.inflated_size is None
            and row.members <= _MOST_SCANNED_MEMBERS
            and row.size <= row.samples * _LARGEST_SCANNED_SAMPLE
        )
        return max(_FEWEST_ROWS_WORTH_A_SCAN, row.samples // 8) if is_cheap else math.inf

    def _scans_the_same(self) -> bool:
        origin = self._stream.origin
        try:
            _, scanned, contents = open_and_scan(origin, self._access, self._catalog.options)
        except ShardError:
            return False
        origin.check()
        found = Scanned.of(self._row, contents, scanned.extents)
        if is_same := self._catalog.agrees_with(self._shard, found):
            note_copy(self._location, self._row.stamp, origin.stamp, is_same=True)
        return is_same
