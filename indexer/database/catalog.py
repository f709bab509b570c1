"""One opened build: where its samples are, and what its rows mean."""

import json
import os
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from indexer.database.connection import Database
from indexer.database.rows import ROW_BITS, ROW_MASK, ShardRow, row_seal
from indexer.layout import Field, Integers, Layout, Link, Part, Record, layout_id, seal
from indexer.reading.shard import Shard
from indexer.storage import locations
from indexer.storage.gather import FileSet
from indexer.storage.locations import Access

_RECORD_COLUMNS = "id, key, layout, spans, mtimes, links"
_CACHED_LAYOUTS = 4096


class ShardArrays(NamedTuple):
    """All that a reader keeps of the shards it has not read from."""

    starts: Integers  # one more than there are shards
    grid_layouts: Integers  # 0 for none
    has_records: Integers


class Catalog:
    """`root` is the folder or URL that the shards are in now, if they have moved."""

    def __init__(
        self,
        database: Database,
        root: str | os.PathLike[str] | None = None,
        access: Access | None = None,
    ) -> None:
        self.database, self.access = database, access or Access()
        self.root = None if root is None else os.fspath(root)
        if self.root is not None:
            is_remote = locations.is_url(self.root)
            self.root = (self.access.admit_folder if is_remote else os.path.abspath)(self.root)
        self.layout = lru_cache(_CACHED_LAYOUTS)(self._load_layout)
        self.grids = lru_cache(_CACHED_LAYOUTS)(self._empty_grids)
        self.cold_batches = 0  # how many more to fetch ahead for
        self._shards: dict[int, Shard] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Catalog, (self.database, self.root, self.access)

    def __len__(self) -> int:
        return int(self.arrays.starts[-1])

    @cached_property
    def arrays(self) -> ShardArrays:
        rows = self.database.rows(
            "SELECT samples, coalesce(grid_layout, 0), has_sample_records "
            "FROM shard_files ORDER BY id"
        )
        if row_seal([row[0] for row in rows]) != self.database.setting("counts_seal"):
            raise self.database.damaged("its sample counts fail their checksum")
        try:
            samples, grid_layouts, has_records = np.array(rows, np.int64).reshape(-1, 3).T
        except (TypeError, ValueError):
            raise self.database.damaged("a shard's entry is unreadable") from None
        return ShardArrays(np.concatenate([[0], np.cumsum(samples)]), grid_layouts, has_records)

    @cached_property
    def files(self) -> FileSet:
        """The shards that have been found to be plain local files."""
        return FileSet(len(self.arrays.has_records))

    @cached_property
    def fields(self) -> dict[Field, int]:
        """How many samples have each field."""
        rows = self.database.rows("SELECT field, samples FROM field_totals")
        return {self._parse_field(text): samples for text, samples in rows}

    @cached_property
    def is_remote(self) -> bool:
        """Whether any shard is behind a URL."""
        if self.root:
            return locations.is_url(self.root)
        query = "SELECT 1 FROM shard_files WHERE location LIKE '%://%' LIMIT 1"
        return locations.is_url(self.database.locate(".")) or bool(self.database.rows(query))

    def location(self, row: ShardRow) -> str:
        if self.root:
            return locations.join(self.root, f"./{row.name}")
        return self.database.locate(row.location)

    def shard(self, number: int) -> Shard:
        shard = self._shards.get(number)
        if shard is None:
            row = self.database.shard_rows("id = ?", number).get(number)
            if row is None:
                raise self.database.damaged(f"shard {number} has no entry")
            shard = Shard(number, row, self.location(row), self.database, self.access, self.records)
            self._shards[number] = shard
        return shard

    def place(self, numbers: Integers) -> tuple[Integers, Integers]:
        """The shard and row of each sample."""
        shards = self.arrays.starts.searchsorted(numbers, "right") - 1
        return shards, numbers - self.arrays.starts[shards]

    def records(self, condition: str, *parameters: Any) -> list[Record]:
        query = f"SELECT {_RECORD_COLUMNS} FROM records WHERE {condition}"
        return [self._parse_record(*row) for row in self.database.rows(query, *parameters)]

    def close(self) -> None:
        for shard in self._shards.values():
            shard.close()
        self._shards.clear()
        vars(self).pop("files", None)
        self.database.close()

    def _parse_record(
        self,
        identifier: int,
        key: str | None,
        layout: int,
        spans: str,
        mtimes: int | str | None,
        links: str | None,
    ) -> Record:
        row = identifier & ROW_MASK
        try:
            *numbers, sealed = map(int, spans.split(","))
            if seal(row, layout, numbers) == sealed:
                return Record(
                    identifier >> ROW_BITS,
                    row,
                    key or "",
                    self.layout(layout),
                    numbers,
                    list(map(int, mtimes.split(",")))
                    if isinstance(mtimes, str)
                    else [mtimes or 0] * (len(numbers) // 2),
                    {int(at): Link(*link) for at, link in json.loads(links).items()}
                    if links
                    else {},
                )
        except (ValueError, TypeError, AttributeError):
            pass
        raise self.database.damaged(f"record {identifier} fails its checksum")

    def _load_layout(self, identifier: int) -> Layout:
        rows = self.database.rows(
            "SELECT field, suffix, mode, header FROM parts WHERE layout = ? ORDER BY position",
            identifier,
        )
        layout = tuple(Part(text and self._parse_field(text), *rest) for text, *rest in rows)
        try:
            if layout_id(layout) == identifier:
                return layout
        except TypeError:
            pass
        raise self.database.damaged(f"layout {identifier} fails its checksum")

    def _empty_grids(self, layout: int) -> "Grids":
        shards = np.flatnonzero(self.arrays.grid_layouts == layout)
        return Grids(shards, len(self.layout(layout)), self._load_grid)

    def _load_grid(self, number: int) -> Integers:
        shard = self.shard(number)
        if shard.row.grid_layout != self.arrays.grid_layouts[number]:
            raise self.database.damaged("a shard's grid does not fit its layout")
        return shard.grid

    def _parse_field(self, text: str) -> Field:
        try:
            return Field.from_json(text)
        except (ValueError, TypeError):
            raise self.database.damaged("a field's description is unreadable") from None


class Grids:
    """The starts, strides and sizes of the shards that use one layout, loaded as they are read."""

    def __init__(self, shards: Integers, width: int, load: Callable[[int], Integers]) -> None:
        self._shards, self._load = shards, load
        self._table = np.zeros((3, len(shards), width), np.int64)
        self._missing = set(shards.tolist())

    def spans(self, shards: Integers, rows: Integers) -> tuple[Integers, Integers]:
        """Offsets and sizes, with a row for each sample."""
        for shard in self._missing.intersection(shards.tolist()) if self._missing else ():
            self._table[:, self._shards.searchsorted(shard)] = self._load(shard)
            self._missing.discard(shard)
        starts, strides, sizes = self._table.take(self._shards.searchsorted(shards), axis=1)
        return starts + strides * rows[:, None], sizes
