"""The rows of an index as Python sees them. `schema.sql` says what each column holds."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from indexer.formats.offset_tables import InnerArchive, Ring
from indexer.records import seal
from indexer.storage.companions import Companions
from indexer.storage.listing import source_path
from indexer.storage.locations import Access
from indexer.storage.loose import is_loose
from indexer.storage.opening import PartStamps, stamps_from_json
from indexer.storage.stream import Stamp

ROW_BITS = 32
ROW_MASK = (1 << ROW_BITS) - 1
EVERY_ROW = range(ROW_MASK + 1)


class ShardRow(NamedTuple):
    """A shard's entry in the index."""

    name: str
    location: str
    format: str = ""
    samples: int = 0
    members: int = 0
    size: int = 0
    mtime_ns: int = 0
    version: str = ""
    fingerprint: bytes = b""
    inflated_size: int | None = None
    base_mtime: int = 0
    has_sample_records: int = 0
    grid_layout: int | None = None
    grid: str | None = None
    oddities: str = "{}"
    error: str | None = None
    is_copy: int = 0
    value_kinds: str = "[]"
    split_parts: str = "{}"
    companions: str = "{}"
    is_folder: int = 0
    row_bytes: int = 0
    inside: str | None = None
    ring: str | None = None
    declared_split: str | None = None
    has_keys: int = 0
    has_reader: int = 0
    scan: int | None = None
    is_reproducible: int = 1
    awaits_scan: int = 0

    @property
    def is_loose(self) -> bool:
        """Whether it is the files of a folder. Its stamp then covers only their names."""
        return is_loose(self.location)

    @property
    def as_ring(self) -> Ring | None:
        """How its rows run in time, if it is a replay buffer."""
        return Ring(*json.loads(self.ring)) if self.ring else None

    @property
    def part_stamps(self) -> PartStamps:
        return {} if self.split_parts == "{}" else stamps_from_json(self.split_parts)

    def companions_at(self, location: str, access: Access) -> Companions:
        return Companions(source_path(location, access), stamps_from_json(self.companions))

    @property
    def as_member(self) -> InnerArchive | None:
        """Where it is in the shard that holds it, if one does."""
        return InnerArchive(*json.loads(self.inside)) if self.inside else None

    @property
    def stamp(self) -> Stamp:
        return Stamp(self.size, self.mtime_ns, self.version, self.fingerprint)

    def oddity_counts(self) -> Counter[str]:
        return Counter(json.loads(self.oddities))

    def with_oddities(self, counts: Counter[str]) -> "ShardRow":
        return self._replace(oddities=json.dumps(counts))


SHARD_COLUMNS = ", ".join(ShardRow._fields)


class TableFile(NamedTuple):
    """One file of a table. A table from memory has one with no location."""

    location: str
    version: str
    rows: int = 0
    folder: str = ""  # of the samples, with its slash, that this file's paths start from


class Attached(NamedTuple):
    """What an index knows of a table besides its rows."""

    source: str | None  # a path, a URL or a glob; None for a table from memory
    on: str
    prefix: str
    files: Sequence[TableFile]
    columns: Sequence[str] = ()  # stored as c0, c1 and so on
    dropped: Sequence[str] = ()
    kinds: Sequence[Mapping[str, Any]] = ()  # of each column's values
    has_paths: bool = False  # whether any `on` value has a dot, and so may be a member's path
    shards: Sequence[str] | None = None  # the locations of those that it is for, if not all
    id: int = -1
    # What each shard held when its rows got values as SHARD/ROW, by the name that it had then.
    owners: Mapping[str, str] | None = None
    is_carried: bool = False  # from another index, by a merge or a pack
    is_by_row: bool = False  # it names samples as SHARD/ROW even if they have keys
    folder: str = ""  # of the samples, with its slash, if the table's own paths start below it
    checksum: str = ""  # of its rows, so that they can outlast damage to the rest of the index
    to: str = ""  # the column of the samples that `on` must equal, if not their key
    is_many: bool = False  # each of its rows has lists, of all the rows that shared a value
    header: Sequence[str] = ()  # of files that have none
    is_found: bool = False  # among loose files, so that it is part of the dataset

    @property
    def label(self) -> str:
        return self.source or ("the packed table" if self.is_by_row else "the table in memory")

    @property
    def rows(self) -> int:
        return sum(file.rows for file in self.files)

    @property
    def names(self) -> dict[str, int]:
        """The place of each column, by its name in the `samples` view."""
        named = {self.prefix + column: at for at, column in enumerate(self.columns)}
        return {name: at for name, at in named.items() if name not in self.dropped}

    def relocated(self, move: Callable[[str], str]) -> "Attached":
        return self._replace(
            source=self.source and move(self.source),
            files=[f._replace(location=f.location and move(f.location)) for f in self.files],
            shards=None if self.shards is None else list(map(move, self.shards)),
        )

    def to_json(self) -> str:
        return json.dumps(self._asdict())

    @classmethod
    def from_json(cls, text: str) -> "Attached":
        saved = json.loads(text)
        table = cls(**{"is_carried": saved["shards"] is not None} | saved)
        return table._replace(files=[TableFile(*file) for file in table.files])


class ValueKind(StrEnum):
    """What a column's values are counted by, since SQL compares the kinds in different ways."""

    NUMBER = "number"
    LARGE_INTEGER = "large integer"
    NUMERIC_TEXT = "numeric text"
    TEXT = "text"
    INTEGER_ARRAY = "array of integers"
    FLOAT_ARRAY = "array of floats"
    JSON = "JSON"  # other lists, and structs. They count as text too
    UNREADABLE = "unreadable"  # NULL, because the field that it should come from is bad


def sample_ids(shard_id: int, samples: int) -> range:
    return range(shard_id << ROW_BITS, (shard_id << ROW_BITS) + samples)


def stored_integer(number: int) -> int | float | str:
    """SQLite's integers are signed, so those from 2**63 are text, padded to sort as numbers do."""
    if number >= 1 << 63:
        return f"{number:020}"
    return number if number >= -(1 << 63) else float(number)


def restored_integer(value: Any) -> Any:
    """Undoes `stored_integer`, and leaves any other value as it is."""
    is_large = isinstance(value, str) and len(value) >= 20 and value.isdecimal()
    return int(value) if is_large and stored_integer(int(value[:4000])) == value else value


def extent_seal(extent: Sequence[Any]) -> int:
    return seal([*extent[:-1], seal(extent[-1])])


def quoted(identifier: str) -> str:
    return '"' + identifier.replace('"', '""') + '"'
