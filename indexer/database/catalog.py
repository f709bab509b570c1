"""What one build of an index says. Nothing here touches a shard."""

import io
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from indexer.database.attached import Attached
from indexer.database.connection import Database, text_parameter
from indexer.database.records import (
    RECORD_COLUMNS,
    Grids,
    Placed,
    parse_record,
    placed_spans,
    sample_record,
)
from indexer.database.rows import (
    FORMAT_1_SHARD_COLUMNS,
    FORMAT_VERSION,
    ROW_BITS,
    ROW_MASK,
    SHARD_COLUMNS,
    Scanned,
    ShardRow,
    ValueKind,
    row_seal,
)
from indexer.decoders.features import is_feature, widened
from indexer.formats import FORMATS
from indexer.formats.base import Scan
from indexer.names import folder_hash, folder_of, normalise
from indexer.options import BuildOptions
from indexer.records import Layout, Part, Record, layout_id
from indexer.schema import Field, Integers, Kind
from indexer.storage import locations
from indexer.storage.extents import Extent

_CACHED_LAYOUTS = 4096
# Opening and mounting ask for every shard five times, but no reader should keep megabytes of them.
_MOST_KEPT_SHARDS = 4096
_RECORDS_PER_QUERY = 4096


class KindCount(NamedTuple):
    """How many of a column's values are of one kind, with the first of them and its shard."""

    samples: int
    example: str
    shard: str


class ShardArrays(NamedTuple):
    """All that a reader keeps of the shards it has not read from."""

    ids: Integers
    starts: Integers  # one more than there are shards
    grid_layouts: Integers  # 0 for none
    has_records: Integers
    has_reader: Integers
    mean_sizes: Integers  # of a sample, as it is stored


class Catalog:
    """One build of an index, as typed questions and checked answers.

    Shards are known by their number, which is their place in the dataset's order; their ids stay
    inside this package. It reads formats 1 and 2 alike. `folder` is what the shards'
    locations start from, where that is not the index's own folder.
    """

    def __init__(
        self, path: str | Path, build_id: str | None = None, folder: str | None = None
    ) -> None:
        path = Path(path)
        self.database = Database(path, build_id)
        self.path, self.build_id, self._given_folder = path, self.database.build_id, folder
        self._all_shards: list[ShardRow] = []
        self._layouts: dict[int, Layout] = {}
        self.grids: dict[int, Grids] = {}  # by layout, for `placed_spans`
        self.crowded_keys: dict[tuple[int | None, str], Any] = {}  # for `find_member`

    def __reduce__(self) -> tuple[Any, ...]:
        return Catalog, (str(self.path), self.build_id, self._given_folder)

    def __len__(self) -> int:
        return self.plain_arrays[1][-1]

    def __bool__(self) -> bool:
        return True  # an index with no samples is still an index

    def close(self) -> None:
        self.database.close()

    # The build as a whole

    @cached_property
    def options(self) -> BuildOptions:
        try:
            return BuildOptions(**json.loads(self.setting("options")))
        except (ValueError, TypeError):
            raise self.database.damaged("its options are unreadable") from None

    def setting(self, name: str) -> Any:
        found = self.database.rows("SELECT value FROM settings WHERE name = ?", name)
        return found[0][0] if found else None

    @cached_property
    def fields(self) -> dict[Field, int]:
        """How many samples have each field."""
        totals: Counter[Field] = Counter()
        for field, samples in self._scanned_fields.items():
            totals[self._widened.get(field, field)] += samples
        return dict(totals)

    @cached_property
    def _widened(self) -> dict[Field, Field]:
        """A scan sees one shard, so it takes a list for a single value if it never has another."""
        found = widened(self._scanned_fields)
        for (name,) in self.database.rows("SELECT DISTINCT format FROM shard_files WHERE samples"):
            found |= FORMATS[name].reconcile(self._scanned_fields)
        return found

    def _in_common_shape(self, part: Part) -> Part:
        if part.field and is_feature(part.field):
            return part._replace(field=self._widened.get(part.field, part.field))
        return part

    @cached_property
    def _scanned_fields(self) -> dict[Field, int]:
        rows = self.database.rows("SELECT field, samples FROM field_totals")
        return {self._parse_field(text): samples for text, samples in rows}

    def layout(self, identifier: int) -> Layout:
        layout = self._layouts.get(identifier)
        if layout is None:
            if len(self._layouts) >= _CACHED_LAYOUTS:
                self._layouts.clear()
            layout = tuple(map(self._in_common_shape, self._load_layout(identifier)))
            self._layouts[identifier] = layout
        return layout

    def samples_by_layout(self) -> dict[int, int]:
        query = "SELECT layout, sum(samples) FROM layout_uses WHERE samples GROUP BY layout"
        return dict(self.database.rows(query))

    @cached_property
    def class_names(self) -> list[Field]:
        """Each list of names that some shard gives to the numbers of a label."""
        rows = self.database.rows(
            "SELECT DISTINCT layout FROM parts WHERE json_extract(field, '$[1]') = ?",
            Kind.CLASSES,
        )
        return [part.field for (at,) in rows for part in self.layout(at) if part.field]

    @cached_property
    def classes(self) -> dict[tuple[str, ...], list[tuple[str, ...]]]:
        """For a label, each list of names that some shard gives to its numbers."""
        classes: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
        for field in self.class_names:
            classes.setdefault(field.name, []).append(tuple(map(str, field.dim_names)))
        return classes

    def empty_columns(self) -> list[str]:
        """The columns that are NULL for every sample."""
        query = "SELECT 1 FROM column_values WHERE c{} IS NOT NULL LIMIT 1"
        numbered = enumerate(self.options.stored_columns)
        return [name for number, name in numbered if not self.database.rows(query.format(number))]

    @cached_property
    def value_kinds(self) -> dict[str, dict[ValueKind, KindCount]]:
        """What each column holds. Shards that were scanned for format 1 do not say."""
        names = self.options.stored_columns
        counts = [
            (name, kinds, row.name)
            for row in (self.shards() if names else ())
            for name, kinds in zip(names, json.loads(row.value_kinds), strict=False)
        ]
        counts += [
            (name, t.kinds[at], t.label) for t in self.tables for name, at in t.names.items()
        ]
        totals: dict[str, dict[ValueKind, KindCount]] = {name: {} for name in self.columns}
        for name, kinds, place in counts:
            for kind, (samples, example) in kinds.items():
                known = totals[name].get(kind, KindCount(0, example, place))
                totals[name][ValueKind(kind)] = known._replace(samples=known.samples + samples)
        return totals

    @cached_property
    def tables(self) -> list[Attached]:
        """The attached ones, with whole locations."""
        if self.database.version == 1:
            return []
        rows = self.database.rows("SELECT description FROM attached_tables ORDER BY position")
        try:
            whole = partial(locations.join, self._folder)
            return [Attached.from_json(text).relocated(whole) for (text,) in rows]
        except (ValueError, TypeError):
            raise self.database.damaged("a table's description is unreadable") from None

    @property
    def columns(self) -> dict[str, str]:
        """Those that the `samples` view has besides its own, each with where it comes from."""
        attached = {name: table.label for table in self.tables for name in table.names}
        return self.options.stored_columns | attached

    @property
    def is_downloaded(self) -> bool:
        return locations.is_url(self._folder)

    @property
    def can_be_extended(self) -> bool:
        """Whether the next build can start as a copy of this file."""
        return self.database.version == FORMAT_VERSION

    def is_original(self) -> bool:
        """Whether this is the very file that was written, and not a copy. Format 1 cannot tell."""
        return bool(self.setting("home") == str(self.database.status().st_ino))

    # Shards

    @cached_property
    def starts(self) -> Integers:
        """The number of each shard's first sample, and then the number of samples."""
        return self.arrays.starts

    @property
    def shard_count(self) -> int:
        return len(self.starts) - 1

    def place(self, numbers: Integers) -> tuple[Integers, Integers]:
        """The shard and row of each sample."""
        shards = self.starts.searchsorted(numbers, "right") - 1
        return shards, numbers - self.starts[shards]

    def shards(self) -> list[ShardRow]:
        """All of them in order, with those that were skipped."""
        shards = self._all_shards or list(self._shards_where("1").values())
        if len(shards) <= _MOST_KEPT_SHARDS:
            self._all_shards = shards
        return list(shards)

    def shard(self, number: int) -> ShardRow:
        row = self._shards_where("id = ?", self.id_of(number)).get(number)
        if row is None:
            raise self.database.damaged(f"shard {number} has no entry")
        return row

    def shard_named(self, name: str) -> int | None:
        return next(iter(self._shards_where("name = CAST(? AS TEXT)", text_parameter(name))), None)

    def has_keys(self, row: ShardRow) -> bool:
        """Whether a shard's samples have keys of their own, rather than SHARD/ROW."""
        return FORMATS[row.format].has_keys or bool(self.options.key_field)

    def skipped_shards(self) -> list[ShardRow]:
        return list(self._shards_where("error IS NOT NULL").values())

    def location(self, row: ShardRow) -> str:
        """A shard's whole location, which its row holds relative to the index."""
        return locations.join(self._folder, row.location)

    @cached_property
    def has_remote_shards(self) -> bool:
        query = "SELECT 1 FROM shard_files WHERE location LIKE '%://%' LIMIT 1"
        return locations.is_url(self._folder) or bool(self.database.rows(query))

    def extent(self, shard: int, offset: int) -> Extent:
        """The extent that holds an offset of a shard."""
        found = self.database.rows(
            "SELECT start, size, method, offset, length, detail, seal FROM extents "
            "WHERE shard = ? AND start <= ? ORDER BY start DESC LIMIT 1",
            self.id_of(shard),
            offset,
        )
        if not found or row_seal(found[0][:-1]) != found[0][-1]:
            raise self.database.damaged(f"an extent of {self.shard(shard).name} fails its checksum")
        return Extent(*found[0][:-1])

    @cached_property
    def has_readers(self) -> bool:
        return bool(self.arrays.has_reader.any())

    def scan(self, shard: int) -> Scan:
        """Of a shard that has a reader, with its fields as the whole index gives them."""
        arrays = dict(np.load(io.BytesIO(self.extent(shard, -1).detail)))
        counts = json.loads(arrays.pop("").tobytes())
        fields = {self._parse_field(text): count for text, count in counts}
        fields = {self._widened.get(field, field): count for field, count in fields.items()}
        return Scan(self.shard(shard).samples, fields, arrays=arrays)

    def fields_of(self, shard: int) -> set[Field]:
        if self.arrays.has_reader[shard]:
            return set(self.scan(shard).fields)
        layouts = self.sample_layouts(shard).values()
        return {part.field for layout in layouts for part in layout if part.field}

    def hashes(self, shard: int) -> bytes | None:
        found = self.database.rows("SELECT digests FROM hashes WHERE shard = ?", self.id_of(shard))
        return found[0][0] if found else None

    def column_values(self, shard: int, column: int) -> list[Any]:
        """Of one of `options.stored_columns`, as they are stored."""
        query = f"SELECT c{column} FROM column_values WHERE id BETWEEN ? AND ? ORDER BY id"
        return [value for (value,) in self.database.rows(query, *self.id_range(shard))]

    def agrees_with(self, shard: int, scanned: Scanned) -> bool:
        """Whether a new scan of a shard puts every sample and member where the index does."""
        then, now = ((r.samples, r.grid_layout, r.grid) for r in (self.shard(shard), scanned.row))
        query = "SELECT layout, spans, key FROM records WHERE id BETWEEN ? AND ? ORDER BY id"
        records = [
            record
            for _, columns in scanned.records
            for record in zip(
                columns["layout"],
                columns["spans"],
                columns.get("key") or [None] * len(columns["spans"]),
                strict=True,
            )
        ]
        stored = self.database.rows(query, *self.id_range(shard))
        if self.options.key_field and not FORMATS[scanned.row.format].has_keys:
            # Such keys are values, which a scan does not read, and may have records to themselves.
            samples, bare = stored[: scanned.row.samples], layout_id(())
            stored[: len(samples)] = [(*found[:2], None) for found in samples if found[0] != bare]
        return then == now and records == stored

    # Samples

    def spans(
        self, shards: Integers, rows: Integers, *, with_keys: bool
    ) -> tuple[list[Placed], list[str | None]]:
        """Where every part of these samples lies, and their keys where they have their own."""
        return placed_spans(self, shards, rows, with_keys=with_keys)

    def sample_record(self, number: int) -> tuple[int, int, int, list[int], str | None] | None:
        return sample_record(self, number)

    def keys(self, shard: int, rows: range) -> list[bytes]:
        """For a shard whose samples have keys of their own."""
        keys = self.database.rows(
            "SELECT CAST(coalesce(alias, key) AS BLOB) FROM records "
            "WHERE id BETWEEN ? AND ? ORDER BY id",
            *self.id_range(shard, rows),
        )
        if len(keys) != len(rows):
            raise self.database.damaged("records are missing")
        return [key for (key,) in keys]

    def with_key(self, key: str) -> list[tuple[int, int]]:
        """Shard and row of every record with this key, whether or not it is a sample."""
        path = normalise(key)
        found = self.database.rows(
            "SELECT id, coalesce(alias, key) FROM records "
            "WHERE folder = ? AND key = CAST(? AS TEXT)",
            folder_hash(folder_of(path)),
            text_parameter(path),
        )
        written = key.removeprefix("./")
        return [self.shard_and_row(at) for at, stored in found if stored in (key, written)]

    def sample_layouts(self, shard: int) -> dict[int, Layout]:
        """All the parts that a shard's samples have, by the layout of their records."""
        grids, has_records = self.arrays.grid_layouts, self.arrays.has_records
        shared = self.layout(int(grids[shard])) if grids[shard] else ()
        if not has_records[shard]:
            return {0: shared}
        used = self.database.rows(
            "SELECT layout FROM layout_uses WHERE shard = ? AND samples AND layout <> ?",
            self.id_of(shard),
            int(grids[shard]),
        )
        return {layout: shared + self.layout(layout) for (layout,) in used}

    def rows_with_layouts(self, shard: int, rows: range, layouts: list[int]) -> Integers:
        found = self.database.rows(
            "SELECT id FROM records "
            "WHERE id BETWEEN ? AND ? AND layout IN (SELECT value FROM json_each(?))",
            *self.id_range(shard, rows),
            json.dumps(layouts),
        )
        return np.array(found, np.int64).reshape(-1) & ROW_MASK

    # Records

    def records(self, shard: int, rows: Sequence[int]) -> list[Record]:
        ids = json.dumps([self.id_of(shard) << ROW_BITS | row for row in rows])
        return self.records_where("id IN (SELECT value FROM json_each(?))", ids)

    def records_from(self, shard: int, row: int) -> Iterator[list[Record]]:
        """The rest of a shard's records, a few thousand at a time."""
        first, last = self.id_range(shard)
        condition = f"id BETWEEN ? AND ? ORDER BY id LIMIT {_RECORDS_PER_QUERY}"
        while records := self.records_where(condition, first + row, last):
            yield records
            row = records[-1].row + 1

    # For the other modules of this package

    @property
    def ids(self) -> Integers:
        return self.arrays.ids

    def id_of(self, shard: int) -> int:
        return int(self.arrays.ids[shard])

    def id_range(self, shard: int, rows: range = range(ROW_MASK + 1)) -> tuple[int, int]:
        """The first and last record id of some rows of a shard."""
        base = self.id_of(shard) << ROW_BITS
        return base | rows[0], base | rows[-1]

    def record_id(self, record: Record) -> int:
        return self.id_of(record.shard) << ROW_BITS | record.row

    def shard_and_row(self, record: int) -> tuple[int, int]:
        return self._number_of(record >> ROW_BITS), record & ROW_MASK

    def records_where(self, condition: str, *parameters: Any) -> list[Record]:
        query = f"SELECT {RECORD_COLUMNS} FROM records WHERE {condition}"
        return [parse_record(self, *row) for row in self.database.rows(query, *parameters)]

    @cached_property
    def arrays(self) -> ShardArrays:
        rows = self.database.rows(
            "SELECT id, samples, coalesce(grid_layout, 0), has_sample_records, "
            "EXISTS (SELECT 1 FROM extents WHERE shard = id AND start = -1), "
            "size / max(samples, 1) "
            f"FROM shard_files ORDER BY {self._order}"
        )
        try:
            ids, samples, *others = np.array(rows, np.int64).reshape(-1, 6).T
        except (TypeError, ValueError, OverflowError):
            raise self.database.damaged("a shard's entry is unreadable") from None
        sealed = samples.tolist() + ([] if self._order == "id" else ids.tolist())
        if row_seal(sealed) != self.setting("counts_seal"):
            raise self.database.damaged("its sample counts fail their checksum")
        starts = np.concatenate([[0], np.cumsum(samples)])
        return ShardArrays(ids.copy(), starts, *others)

    @cached_property
    def only_grid(self) -> int:
        """The layout of a grid that is all there is to every shard, or else 0."""
        grids, has_records = self.arrays.grid_layouts, self.arrays.has_records
        return int(grids[0]) if len(set(grids.tolist())) == 1 and not has_records.any() else 0

    @cached_property
    def plain_arrays(self) -> tuple[memoryview, memoryview, memoryview]:
        """Ids, starts and grid layouts, as Python's integers: the quickest way to a single one."""
        return self.arrays.ids.data, self.arrays.starts.data, self.arrays.grid_layouts.data

    @cached_property
    def _order(self) -> str:
        return "id" if self.database.version == 1 else "position"

    @cached_property
    def _numbers_by_id(self) -> dict[int, int]:
        return {shard: number for number, shard in enumerate(self.ids.tolist())}

    def _number_of(self, shard: int) -> int:
        if 0 <= shard < len(self.ids) and self.ids[shard] == shard:  # as after a first build
            return shard
        if shard not in self._numbers_by_id:
            raise self.database.damaged("a record belongs to no shard")
        return self._numbers_by_id[shard]

    @cached_property
    def _folder(self) -> str:
        if self._given_folder:
            return self._given_folder
        real, beside_link = self.path.resolve().parent, self.path.parent.resolve()
        if real != beside_link:  # in a Hugging Face cache, the shards are beside the link
            first = self.database.rows("SELECT location FROM shard_files LIMIT 1")
            if first and (beside_link / first[0][0]).exists():
                return str(beside_link)
        return str(real)

    def _shards_where(self, condition: str, *parameters: Any) -> dict[int, ShardRow]:
        columns = FORMAT_1_SHARD_COLUMNS if self._order == "id" else SHARD_COLUMNS
        query = (
            f"SELECT id, seal, {columns} FROM shard_files WHERE {condition} ORDER BY {self._order}"
        )
        found = {}
        for shard, seal, *values in self.database.rows(query, *parameters):
            if row_seal(values) != seal:
                raise self.database.damaged(f"the entry of shard {shard} fails its checksum")
            found[self._number_of(shard)] = ShardRow(*values)
        return found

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

    def _parse_field(self, text: str) -> Field:
        try:
            return Field.from_json(text)
        except (ValueError, TypeError):
            raise self.database.damaged("a field's description is unreadable") from None
