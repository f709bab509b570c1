"""Where the columns are kept, and how they are read: for some samples, as a view, or as arrays.

SQLite gives a value in about a microsecond, which is most of a minute before a loader can bucket
ten million samples by a few columns. So every build derives a cache of arrays from its tables, each
for a run of one shard's samples: of numbers, and of text with few distinct values.
"""

import json
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from indexer.batch import in_chunks
from indexer.database.entries import ShardEntries
from indexer.database.rows import ROW_BITS, ROW_MASK, Attached, quoted, sample_ids
from indexer.database.segments import Segments
from indexer.options import BuildOptions
from indexer.schema import EXACT_IN_A_FLOAT, Integers

Rows: TypeAlias = Callable[..., Iterable[Any]]  # runs a query with its parameters

# For the shard `s`, the record `r` if the sample has one, and the sample's id.
_BUILT_IN = {
    "number": f"s.first_sample + ({{id}} & {ROW_MASK})",
    "shard": "s.name",
    "row": f"{{id}} & {ROW_MASK}",
    "key": f"coalesce({{key}}, s.name || '/' || ({{id}} & {ROW_MASK}))",
    "size": "{size} + s.grid_size",
}
BUILT_IN_COLUMNS = tuple(_BUILT_IN)
_NO_RECORD = {"key": "NULL", "size": "0"}

# Every connection parses the stored view, so each column is in it once, and in few words.
_VIEW = f"""
WITH RECURSIVE counted (id, last) AS (
    SELECT id << {ROW_BITS}, (id << {ROW_BITS}) + samples - 1
    FROM shard_files WHERE samples > 0 {{but_for_records}}
    UNION ALL
    SELECT id + 1, last FROM counted WHERE id < last
)
SELECT {{columns}} FROM (
    {{of_records}}SELECT {{of_the_rest}} FROM counted AS c CROSS JOIN shard_files AS s
    ON s.id = c.id >> {ROW_BITS}
)
"""
_OF_RECORDS = f"""SELECT {{}} FROM shard_files AS s CROSS JOIN records AS r
    ON r.id >= s.id << {ROW_BITS} AND r.id < (s.id << {ROW_BITS}) + s.samples
    UNION ALL
    """


class Readable(NamedTuple):
    """An index or a draft."""

    rows: Rows
    segments: Segments | None = None


class ColumnTable(NamedTuple):
    """An SQL table that holds columns: those that come from fields, or an attached table's."""

    name: str
    matches: str | None  # the table that has each sample's row in it, unless it is by samples' ids
    places: Mapping[str, int]  # by name; they are stored as c0, c1 and so on
    origins: Mapping[str, str]  # what each holds, in words that outlast a change of name or place

    def cells(self, index: Readable, names: Sequence[str], ids: Sequence[int]) -> Iterable[Any]:
        """A row of these columns for each of these samples."""
        if self.matches or not index.segments:
            return self._read(index.rows, names, ids)
        return index.segments.gather(lambda segment, own: self._read(segment.rows, names, own), ids)

    def _read(self, rows: Rows, names: Sequence[str], ids: Sequence[int]) -> Iterable[Any]:
        select = "SELECT " + ", ".join(f"c{self.places[name]}" for name in names)
        by_id = self.matches or self.name
        join = f"LEFT JOIN {self.name} USING (row)" if self.matches else ""
        if isinstance(ids, range):  # a quarter quicker, if none of them lacks a row
            between = f"WHERE id BETWEEN {ids[0]} AND {ids[-1]}"
            if list(rows(f"SELECT count(*) FROM {by_id} {between}")) == [(len(ids),)]:
                return rows(f"{select} FROM {by_id} {join} {between} ORDER BY id")
        wanted = f"json_each(?) AS wanted LEFT JOIN {by_id} AS m ON m.id = wanted.value"
        return rows(f"{select} FROM {wanted} {join}", str(list(ids)))


def column_tables(options: BuildOptions, attached: Sequence[Attached]) -> list[ColumnTable]:
    """Several have the same name if merged indexes each brought one, for their own shards."""
    specs = options.stored_columns
    places = {name: at for at, name in enumerate(specs)}
    tables = [ColumnTable("column_values", None, places, specs)]
    for table in attached:
        places = table.names
        origins = {name: f"c{at}" for name, at in places.items()}
        tables.append(ColumnTable(f"attached_{table.id}", f"matches_{table.id}", places, origins))
    return tables


def _origin_of(name: str, tables: Sequence[ColumnTable]) -> str:
    return json.dumps([[t.name, t.origins[name]] for t in tables if name in t.places])


def declared_values(
    index: Readable, tables: Sequence[ColumnTable], names: Sequence[str], ids: Sequence[int]
) -> dict[str, list[Any]]:
    """The values of the samples with these ids, as they are stored."""
    values: dict[str, list[Any]] = {}
    for table in tables:
        if own := [name for name in names if name in table.places]:
            found = list(chain.from_iterable(table.cells(index, own, ids)))
            for at, name in enumerate(own):
                column = found[at :: len(own)]
                if name in values:
                    pairs = zip(values[name], column, strict=True)
                    column = [later if first is None else first for first, later in pairs]
                values[name] = column
    return values


def built_in_values(index: Readable, name: str, ids: Sequence[int]) -> list[Any]:
    """As `declared_values`. The size of a sample that has a reader is None."""
    records = "LEFT JOIN records AS r ON r.id = wanted.value"
    parts = {"key": "r.alias, r.key", "size": "coalesce(r.size, 0)"}
    value = _BUILT_IN[name].format(id="wanted.value", **(_NO_RECORD if index.segments else parts))
    query = (
        f"SELECT {value} FROM json_each(?) AS wanted "
        f"LEFT JOIN shard_files AS s ON s.id = wanted.value >> {ROW_BITS} "
    )
    values = [v for (v,) in index.rows(query + records * (not index.segments), str(ids))]
    if not index.segments or name not in parts:
        return values
    query = f"SELECT coalesce({parts[name]}, NULL) FROM json_each(?) AS wanted {records}"
    own = index.segments.gather(lambda segment, some: segment.rows(query, str(some)), ids)
    pairs = zip(values, chain.from_iterable(own), strict=True)
    if name == "key":
        return [by_row if key is None else key for by_row, key in pairs]
    return [None if of_grid is None else of_grid + size for of_grid, size in pairs]


def samples_view(
    tables: Sequence[ColumnTable],
    names: Sequence[str],
    computed: Mapping[str, str] = {},
    arrays: Container[str] = (),
    *,
    has_records: bool = True,
) -> str:
    """The SELECT of the view `samples`, with these of its columns.

    `computed` has SQL for more, over the built-in ones. Each replaces any column of its name.
    Those among `arrays` go through the function `as_json`.
    """
    used = {*names, *re.findall(r"\w+", " ".join(computed.values()))}
    inner = {name: sql for name, sql in _BUILT_IN.items() if name in used}

    def value(table: ColumnTable, name: str) -> str:
        # Given a join, SQLite would index `label = 3` on the fly, and walk that for each shard.
        matched = f"(SELECT row FROM {table.matches} WHERE id = {{id}})"
        inner[table.name] = matched if table.matches else "+{id}"
        return f"(SELECT c{table.places[name]} FROM {table.name} WHERE rowid = {table.name})"

    def of_samples(**sql: str) -> str:
        return ", ".join(f"{own.format(**sql)} AS {name}" for name, own in inner.items())

    columns = {
        name: _first_of([value(table, name) for table in tables if name in table.places] or [name])
        for name in names
    }
    columns |= {name: f"as_json({sql})" for name, sql in columns.items() if name in arrays}
    spellings = {name.lower(): name for name in columns}
    columns |= {spellings.get(name.lower(), name): sql for name, sql in computed.items()}
    return _VIEW.format(
        columns=",".join(f"\n    {sql} AS {quoted(name)}" for name, sql in columns.items()),
        but_for_records="AND NOT has_sample_records" * has_records,
        of_records=has_records
        * _OF_RECORDS.format(of_samples(id="r.id", key="r.alias, r.key", size="r.size")),
        of_the_rest=of_samples(id="c.id", **_NO_RECORD),
    )


def _first_of(values: list[str]) -> str:
    """As a tree, since a function takes at most 127 arguments."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return f"coalesce({_first_of(values[:half])}, {_first_of(values[half:])})"


# Arrays

SAMPLES_PER_RUN = 1 << 14

# What the 64 bits of a value are. An object's are its place in a list.
_NULL, _INTEGER, _FLOAT, _OBJECT, _UNSIGNED = range(5)
_TAGS = {type(None): _NULL, int: _INTEGER, float: _FLOAT, str: _OBJECT, bytes: _OBJECT}
_INSERT = "INSERT INTO column_arrays VALUES (?, ?, ?)"
_COLUMNS_PER_QUERY = 32
_FEW_VALUES = 256
_MOST_TEXTS, _LONGEST_TEXT = 2048, 200


class Values(NamedTuple):
    """Some values of a column, of any types. A number takes 9 bytes, and not an object."""

    tags: NDArray[np.uint8]
    bits: Integers
    objects: list[Any]

    @classmethod
    def of(cls, values: Sequence[Any]) -> "Values":
        """From what SQLite gives."""
        types = set(map(type, values))
        if types in ({int}, {float}):
            (only,) = types
            bits = np.fromiter(values, only, len(values)).view(np.int64)
            return cls(np.full(len(values), _TAGS[only], np.uint8), bits, [])
        if types == {str}:
            return cls(np.full(len(values), _OBJECT, np.uint8), *_numbered(values))
        tags = np.fromiter(map(_TAGS.__getitem__, map(type, values)), np.uint8, len(values))
        cells, bits = np.array(values, object), np.zeros(len(values), np.int64)
        bits[tags == _INTEGER] = cells[tags == _INTEGER]
        bits.view(np.float64)[tags == _FLOAT] = cells[tags == _FLOAT]
        bits[tags == _OBJECT], objects = _numbered(cells[tags == _OBJECT].tolist())
        return cls(tags, bits, objects)

    @classmethod
    def of_integers(cls, integers: Integers) -> "Values":
        return cls(np.full(len(integers), _INTEGER, np.uint8), integers, [])

    @classmethod
    def joined(cls, runs: Iterable["Values"]) -> "Values":
        places: dict[Any, int] = {}
        all_tags, all_bits = [], []
        for tags, bits, objects in runs:
            own = np.array([places.setdefault(one, len(places)) for one in objects])
            all_tags.append(tags)
            all_bits.append(
                np.where(tags == _OBJECT, own.take(bits, mode="clip"), bits) if objects else bits
            )
        return cls(np.concatenate(all_tags), np.concatenate(all_bits), list(places))

    @classmethod
    def from_bytes(cls, data: bytes) -> "Values":
        end = data.index(b"\n")
        (count, width, tag, texts), body = json.loads(data[:end]), memoryview(data)[end + 1 :]
        bits = np.frombuffer(body, f"<i{width}", count).astype(np.int64)
        if tag is None:
            return cls(np.frombuffer(body, np.uint8, count, count * width), bits, texts)
        return cls(np.full(count, tag, np.uint8), bits, texts)

    def to_bytes(self) -> bytes | None:
        """A line of JSON, the bits in as few bytes as they need, and the tags if they differ.

        None if they are not worth keeping, as captions are not.
        """
        tags, bits, texts = self
        is_short = (isinstance(text, str) and len(text) <= _LONGEST_TEXT for text in texts)
        if len(texts) > min(_MOST_TEXTS, max(256, len(tags) // 4)) or not all(is_short):
            return None
        largest = max(int(bits.max()), ~int(bits.min()))
        width = next(width for width in (1, 2, 4, 8) if largest < 1 << 8 * width - 1)
        tag = int(tags[0]) if (tags == tags[0]).all() else None
        header = json.dumps([len(tags), width, tag, texts]).encode()
        body = bits.astype(f"<i{width}").tobytes() + (tags.tobytes() if tag is None else b"")
        return header + b"\n" + body

    def at(self, chosen: NDArray[Any]) -> "Values":
        return Values(self.tags[chosen], self.bits[chosen], self.objects)

    def tolist(self) -> list[Any]:
        tags, bits, objects = self
        cells = np.full(len(tags), None, object)
        cells[tags == _INTEGER] = bits[tags == _INTEGER]
        cells[tags == _FLOAT] = bits.view(np.float64)[tags == _FLOAT]
        cells[tags == _OBJECT] = np.array(objects, object)[bits[tags == _OBJECT]]
        return list(cells)

    def keys(self, constants: Sequence[float] | None) -> list[Integers]:
        """Arrays that all agree for two values only if they are the same.

        Given `constants`, two numbers also agree if they compare alike with each of those.
        """
        tags, bits, _ = self
        is_mixed = tags.min() != tags.max()
        if constants is not None and int(bits.max()) - int(bits.min()) > _FEW_VALUES:
            numbers = np.where(tags == _FLOAT, bits.view(np.float64), bits)
            if not (abs(numbers) >= EXACT_IN_A_FLOAT).any():
                edges = np.unique([*constants, np.inf])  # NaN alone sorts after infinity
                below = edges.searchsorted(numbers)
                intervals = 2 * below + (edges.take(below, mode="clip") == numbers)
                bits = np.where(tags == _OBJECT, bits, intervals) if self.objects else intervals
        return [bits, tags.astype(np.int64)] if is_mixed else [bits]

    def with_text_as_integers(self) -> "Values":
        """For a column whose only text is integers that are too large for SQLite."""
        tags, bits, integers = self.tags.copy(), self.bits.copy(), list(map(int, self.objects))
        (texts,) = np.nonzero(tags == _OBJECT)
        large = np.array(integers, object)[bits[texts]]
        fits = large < 1 << 64
        tags[texts[fits]], bits.view(np.uint64)[texts[fits]] = _UNSIGNED, large[fits]
        return Values(tags, bits, integers)


def one_array(length: int, runs: Iterable[Values]) -> NDArray[Any]:
    """int64 or uint64 for integers; float64, with NaN for NULL, if that is exact; else objects."""
    tags, bits = np.empty(length, np.uint8), np.empty(length, np.int64)
    objects: NDArray[Any] | None = None
    end = 0
    for run in runs:
        own = slice(end, end := end + len(run.tags))
        tags[own], bits[own] = run.tags, run.bits
        if run.objects:
            objects = np.empty(length, object) if objects is None else objects
            is_object = run.tags == _OBJECT
            objects[own][is_object] = np.array(run.objects, object)[run.bits[is_object]]
    present = {tag for tag in range(_UNSIGNED + 1) if (tags == tag).any()}
    if present <= {_INTEGER}:
        return bits
    if present <= {_INTEGER, _UNSIGNED} and not ((bits < 0) & (tags == _INTEGER)).any():
        return bits.view(np.uint64)
    integers = bits[tags == _INTEGER]
    is_exact = not ((integers > EXACT_IN_A_FLOAT) | (integers < -EXACT_IN_A_FLOAT)).any()
    if present <= {_INTEGER, _FLOAT, _NULL} and is_exact:
        floats = bits.view(np.float64)
        floats[tags == _INTEGER] = integers
        floats[tags == _NULL] = np.nan
        return floats
    objects = np.empty(length, object) if objects is None else objects
    for tag, dtype in {_INTEGER: np.int64, _FLOAT: np.float64, _UNSIGNED: np.uint64}.items():
        objects[tags == tag] = bits.view(dtype)[tags == tag]
    return objects


def runs_of_shards(index: ShardEntries) -> Iterator[tuple[int, range]]:
    """All the samples in order, as a shard's number and some of its rows."""
    for shard, samples in enumerate(np.diff(index.starts).tolist()):
        yield from ((shard, rows) for rows in _runs([(0, samples)]))


def recorded_sizes(index: ShardEntries, shard: int, rows: range) -> Integers:
    """For a shard with no reader. One text takes a fifth of the time of a row for each."""
    query = "SELECT grid_size FROM shard_files WHERE id = ?"
    sizes = np.full(len(rows), index.database.rows(query, index.plain_arrays[0][shard])[0][0])
    if index.arrays.has_records[shard]:
        query = "SELECT group_concat(size) FROM records WHERE id BETWEEN ? AND ?"
        with index.segment_of(shard).parsing("a sample's size"):
            sizes += np.fromstring(index.of_records(query, shard, rows)[0][0], np.int64, sep=",")
    return sizes


def cached_runs(
    index: ShardEntries, tables: Sequence[ColumnTable], name: str
) -> Iterator[Values] | None:
    """One for each of `runs_of_shards`. None unless the cache has them all."""
    origin, is_by_segment = _origin_of(name, tables), name in tables[0].places
    query = "SELECT first_id FROM column_arrays WHERE origin = ?"
    segments = index.each_segment() if is_by_segment else [index.database]
    cached = {
        first + segment.shift for segment in segments for (first,) in segment.rows(query, origin)
    }
    shards = list(zip(index.arrays.ids.tolist(), np.diff(index.starts).tolist(), strict=True))
    if not all(ids[0] in cached for ids in _runs(shards)):
        return None

    def runs() -> Iterator[Values]:
        query = "SELECT data FROM column_arrays WHERE origin = ? AND first_id = ?"
        for ids in _runs(shards):
            segment = (
                index.segment_of(index.shard_and_row(ids[0])[0])
                if is_by_segment
                else index.database
            )
            with segment.parsing("a column's array"):
                values = Values.from_bytes(
                    segment.rows(query, origin, ids[0] - segment.shift)[0][0]
                )
            if len(values.tags) != len(ids):
                raise segment.damaged("a column's array does not fit its shard")
            yield values

    return runs()


def update_cache(rows: Rows, tables: Sequence[ColumnTable]) -> None:
    """In a draft that has all its shards and tables: drops what is stale, and adds what is new."""
    origins = {name: _origin_of(name, tables) for table in tables for name in table.places}
    rows(
        "DELETE FROM column_arrays WHERE origin NOT IN (SELECT value FROM json_each(?)) "
        f"OR first_id >> {ROW_BITS} NOT IN (SELECT id FROM shard_files)",
        json.dumps(list(origins.values())),
    )
    names = list({origin: name for name, origin in origins.items()}.values())
    shards = list(rows("SELECT id, samples FROM shard_files ORDER BY id")) if names else []
    for some in in_chunks(names, _COLUMNS_PER_QUERY):
        query = "SELECT first_id FROM column_arrays WHERE origin = ?"
        cached = {name: {at for (at,) in rows(query, origins[name])} for name in some}
        for ids in _runs(shards):
            if new := [name for name, firsts in cached.items() if ids[0] not in firsts]:
                for name, values in declared_values(Readable(rows), tables, new, ids).items():
                    if data := Values.of(values).to_bytes():
                        rows(_INSERT, origins[name], ids[0], data)
                    else:
                        del cached[name]


def _runs(shards: Iterable[tuple[int, int]]) -> Iterator[range]:
    """The ids of the samples of each run, given each shard's id and count."""
    for shard, samples in shards:
        yield from in_chunks(sample_ids(shard, samples), SAMPLES_PER_RUN)


def _numbered(objects: Sequence[Any]) -> tuple[Integers, list[Any]]:
    """Each one's place among the distinct ones, so that a million labels are a few strings."""
    places = {value: place for place, value in enumerate(dict.fromkeys(objects))}
    return np.fromiter(map(places.__getitem__, objects), np.int64, len(objects)), list(places)
