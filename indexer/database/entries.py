"""What an index says of each shard as a whole: its entry, its extents and its scan."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from indexer.cached import cached_property
from indexer.database.connection import Database, text_parameter
from indexer.database.rows import (
    EVERY_ROW,
    ROW_BITS,
    ROW_MASK,
    SHARD_COLUMNS,
    ShardRow,
    extent_seal,
)
from indexer.database.segments import SegmentRow, Segments
from indexer.records import seal
from indexer.schema import Field, Integers
from indexer.storage import locations
from indexer.storage.extents import Extent

# Opening and mounting ask for every shard five times, but no reader should keep megabytes of them.
_MOST_KEPT_SHARDS = 4096


class ShardArrays(NamedTuple):
    """All that a reader keeps of the shards it has not read from."""

    ids: Integers
    starts: Integers  # one more than there are shards
    grid_layouts: Integers  # 0 for none
    has_records: Integers
    has_reader: Integers
    mean_sizes: Integers  # of a sample, as it is stored or else as its format says


class ShardEntries:
    """The shards of one build. Each is known by its number, which is its place in the order.

    Their ids stay inside this package. `folder` is what their locations start from, where that is
    not the index's own folder.
    """

    def __init__(self, database: Database, folder: str | None) -> None:
        self.database, self.path, self.build_id = database, database.path, database.build_id
        self.given_folder = folder
        self._all_shards: list[ShardRow] = []

    def __len__(self) -> int:
        return self.plain_arrays[1][-1]

    def __bool__(self) -> bool:
        return True  # an index with no samples is still an index

    def setting(self, name: str) -> Any:
        found = self.database.rows("SELECT value FROM settings WHERE name = ?", name)
        return found[0][0] if found else None

    @cached_property
    def arrays(self) -> ShardArrays:
        """Only the counts are checked here. The rest is, by its seal, before a shard is read."""
        rows = self.database.rows(
            "SELECT id, samples, first_sample, coalesce(grid_layout, 0), has_sample_records, "
            "has_reader, max(size / max(samples, 1), row_bytes) "
            "FROM shard_files ORDER BY position"
        )
        with self.database.parsing("a shard's entry"):
            ids, samples, firsts, *others = np.array(rows, np.int64).reshape(-1, 7).T
        starts = np.concatenate([[0], np.cumsum(samples)])
        if starts.tolist() != [*firsts.tolist(), self.setting("samples")]:
            raise self.database.damaged("its sample counts do not add up")
        return ShardArrays(ids.copy(), starts, *others)

    @cached_property
    def plain_arrays(self) -> tuple[memoryview, memoryview, memoryview]:
        """Ids, starts and grid layouts, as Python's integers: the quickest way to a single one."""
        return self.arrays.ids.data, self.arrays.starts.data, self.arrays.grid_layouts.data

    @cached_property
    def starts(self) -> Integers:
        """The number of each shard's first sample, and then the number of samples."""
        return self.arrays.starts

    @property
    def shard_count(self) -> int:
        return len(self.starts) - 1

    @cached_property
    def has_readers(self) -> bool:
        return bool(self.arrays.has_reader.any())

    @cached_property
    def has_only_readers(self) -> bool:
        """Whether a batch needs nothing from the index, not even keys."""
        return bool(self.arrays.has_reader.all() and not self.arrays.has_records.any())

    def shards(self) -> list[ShardRow]:
        """All of them in order, with those that were skipped."""
        shards = self._all_shards or list(self.shards_where("1").values())
        if len(shards) <= _MOST_KEPT_SHARDS:
            self._all_shards = shards
        return list(shards)

    def shard(self, number: int) -> ShardRow:
        row = self.shards_where("id = ?", self.id_of(number)).get(number)
        if row is None:
            raise self.database.damaged(f"shard {number} has no entry")
        return row

    def shard_named(self, name: str) -> int | None:
        return next(iter(self.shards_where("name = CAST(? AS TEXT)", text_parameter(name))), None)

    def skipped_shards(self) -> list[ShardRow]:
        return list(self.shards_where("error IS NOT NULL").values())

    def has_shards_of(self, format_name: str) -> bool:
        query = "SELECT 1 FROM shard_files WHERE format = ? LIMIT 1"
        return bool(self.database.rows(query, format_name))

    def location(self, row: ShardRow) -> str:
        """A shard's whole location, which its row holds relative to the index."""
        return locations.join(self.folder, row.location)

    @property
    def is_downloaded(self) -> bool:
        return locations.is_url(self.folder)

    @cached_property
    def has_remote_shards(self) -> bool:
        query = "SELECT 1 FROM shard_files WHERE location LIKE '%://%' LIMIT 1"
        return self.is_downloaded or bool(self.database.rows(query))

    def extent(self, shard: int, offset: int) -> Extent:
        """The extent that holds an offset of a shard."""
        segment = self.segment_of(shard)
        found = segment.rows(
            "SELECT start, size, method, offset, length, detail, seal FROM extents "
            "WHERE shard = ? AND start <= ? ORDER BY start DESC LIMIT 1",
            self.id_of(shard) - (segment.shift >> ROW_BITS),
            offset,
        )
        if not found or extent_seal(found[0][:-1]) != found[0][-1]:
            raise segment.damaged(f"an extent of {self.shard(shard).name} fails its checksum")
        return Extent(*found[0][:-1])

    # For the other modules of this package

    @cached_property
    def folder(self) -> str:
        return self.given_folder or folder_of_shards(self.database)

    @cached_property
    def segments(self) -> Segments | None:
        """None if the index is one file."""
        rows = [SegmentRow(*row) for row in self.database.rows("SELECT * FROM segments")]
        if rows and self.is_downloaded:
            return Segments(rows, self.path.parent, self.folder)
        return Segments(rows, Path(self.folder)) if rows else None

    def each_segment(self) -> Iterable[Database]:
        """An index in one file is its own only segment."""
        return self.segments or [self.database]

    def segment_of(self, shard: int) -> Database:
        if segments := self.segments:
            return segments.at(segments.place_of(self.plain_arrays[0][shard]))
        return self.database

    def of_records(self, query: str, shard: int, rows: range, *parameters: Any) -> list[Any]:
        """For a query whose first two parameters are the first and last id of some records."""
        segment, (first, last) = self.segment_of(shard), self.id_range(shard, rows)
        return segment.rows(query, first - segment.shift, last - segment.shift, *parameters)

    def is_listed(self, record: int) -> bool:
        """A segment may have records of shards that have left the index."""
        return not self.segments or record >> ROW_BITS in self._numbers_by_id

    def shards_where(self, condition: str, *parameters: Any) -> dict[int, ShardRow]:
        query = (
            f"SELECT seal, id, {SHARD_COLUMNS} FROM shard_files WHERE {condition} ORDER BY position"
        )
        found = {}
        for sealed, *values in self.database.rows(query, *parameters):
            if seal(values) != sealed:
                raise self.database.damaged(f"the entry of shard {values[0]} fails its checksum")
            found[self._number_of(values[0])] = ShardRow(*values[1:])
        return found

    def blob_ids(self, shard: int) -> dict[str, int]:
        query = "SELECT name, blob FROM shard_blobs WHERE shard = ?"
        return dict(self.database.rows(query, self.id_of(shard)))

    def blob(self, identifier: int, shard: int | None = None) -> bytes:
        """An array or hashes can be found only with their shard."""
        segment = self.database if shard is None else self.segment_of(shard)
        found = segment.rows("SELECT data FROM blobs WHERE id = ?", identifier)
        if not found or seal(found[0][0]) != identifier:
            raise segment.damaged(f"blob {identifier} fails its checksum")
        data: bytes = found[0][0]
        return data

    def parse_field(self, text: str) -> Field:
        with self.database.parsing("a field's description"):
            return Field.from_json(text)

    def id_of(self, shard: int) -> int:
        return int(self.arrays.ids[shard])

    def id_range(self, shard: int, rows: range = EVERY_ROW) -> tuple[int, int]:
        """The first and last record id of some rows of a shard."""
        base = self.id_of(shard) << ROW_BITS
        return base | rows[0], base | rows[-1]

    def shard_and_row(self, record: int) -> tuple[int, int]:
        return self._number_of(record >> ROW_BITS), record & ROW_MASK

    @cached_property
    def _numbers_by_id(self) -> dict[int, int]:
        return {shard: number for number, shard in enumerate(self.arrays.ids.tolist())}

    def _number_of(self, shard: int) -> int:
        ids = self.plain_arrays[0]
        if 0 <= shard < len(ids) and ids[shard] == shard:  # as after a first build
            return shard
        if shard not in self._numbers_by_id:
            raise self.database.damaged("a record belongs to no shard")
        return self._numbers_by_id[shard]


def folder_of_shards(database: Database) -> str:
    """What the locations in an index start from."""
    real: Path = database.path.resolve().parent
    beside_link = database.path.parent.resolve()
    if real != beside_link:  # in a Hugging Face cache, the shards are beside the link
        first = database.rows("SELECT location FROM shard_files LIMIT 1")
        if first and (beside_link / first[0][0]).exists():
            return str(beside_link)
    return str(real)
