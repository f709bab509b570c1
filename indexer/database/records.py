"""The offset tables: from sample numbers to spans, each checked against its seal and layout.

A record's spans are comma-separated text, so that SQLite can join those of a whole batch into one
value, which NumPy parses in one call. They end in a checksum, the seal, which ties them to their
row and layout, so a damaged index cannot point at other bytes.
"""

import heapq
import json
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, count, pairwise
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from indexer.cached import cached_property
from indexer.database.connection import Database, text_parameter
from indexer.database.entries import ShardEntries
from indexer.database.rows import EVERY_ROW, ROW_BITS, ROW_MASK
from indexer.formats.offset_tables import Records, by_count
from indexer.names import folder_hash, folder_of, normalise, to_bytes
from indexer.records import Layout, Link, Part, Record, layout_id
from indexer.schema import Integers

SEAL_MODULUS = 999_983

_CACHED_LAYOUTS = 4096
_PAGE = 512  # records of a folder in one query
_WHOLE = "SELECT id, key, layout, CAST(spans AS BLOB), mtimes, links FROM records WHERE"
_WITH_KEY = "folder = ? AND key = CAST(? AS TEXT)"
# One row of text crosses into Python, however large the batch.
_SPANS = """
SELECT group_concat(layout), group_concat(spans), {keys}
FROM json_each(?) AS wanted CROSS JOIN records ON records.id = wanted.value
"""
_SPANS_AND_KEYS = _SPANS.format(keys="json_group_array(coalesce(alias, records.key))")
_SPANS_ALONE = _SPANS.format(keys="NULL")
# sqlite3 builds the columns' names anew for each query, which short ones make quicker.
_ONE = "SELECT layout l, CAST(spans AS BLOB) s, coalesce(alias, key) k FROM records WHERE id = ?"


class Placed(NamedTuple):
    """Samples of one layout, with a row of the matrices for each and a column for each part."""

    layout: Layout
    positions: Integers  # among the samples that were asked for, ascending
    offsets: Integers
    sizes: Integers


class _Grids(NamedTuple):
    """The starts, strides and sizes of the shards that use one layout, loaded as they are read."""

    shards: Integers
    table: Integers
    missing: set[int]


class OffsetTables(ShardEntries):
    """The shards of one build, with the records of their samples and members."""

    def __init__(self, database: Database, folder: str | None) -> None:
        super().__init__(database, folder)
        self._layouts: dict[int, Layout] = {}
        self._grids: dict[int, _Grids] = {}  # by layout

    # Layouts

    def layout(self, identifier: int) -> Layout:
        layout = self._layouts.get(identifier)
        if layout is None:
            if len(self._layouts) >= _CACHED_LAYOUTS:
                self._layouts.clear()
            layout = self._layouts[identifier] = self._load_layout(identifier)
        return layout

    def samples_by_layout(self) -> dict[int, int]:
        query = "SELECT layout, sum(samples) FROM layout_uses WHERE samples GROUP BY layout"
        return dict(self.database.rows(query))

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
        found = self.of_records(
            "SELECT id FROM records "
            "WHERE id BETWEEN ? AND ? AND layout IN (SELECT value FROM json_each(?))",
            shard,
            rows,
            json.dumps(layouts),
        )
        return np.array(found, np.int64).reshape(-1) & ROW_MASK

    # Keys

    def keys(self, shard: int, rows: range) -> list[bytes]:
        """For a shard whose samples have keys of their own."""
        keys = self.of_records(
            "SELECT CAST(coalesce(alias, key) AS BLOB) FROM records "
            "WHERE id BETWEEN ? AND ? ORDER BY id",
            shard,
            rows,
        )
        if len(keys) != len(rows):
            raise self.segment_of(shard).damaged("records are missing")
        return [key for (key,) in keys]

    def with_key(self, key: str) -> list[tuple[int, int]]:
        """Shard and row of every record with this key, whether or not it is a sample."""
        path, spellings = normalise(key), (key, key.removeprefix("./"))
        query = f"SELECT id, coalesce(alias, key) FROM records WHERE {_WITH_KEY}"
        found = (
            at + segment.shift
            for segment in self.each_segment()
            for at, stored in segment.rows(
                query, folder_hash(folder_of(path)), text_parameter(path)
            )
            if stored in spellings
        )
        return list(map(self.shard_and_row, filter(self.is_listed, found)))

    # Whole records

    def records(self, shard: int, rows: Sequence[int]) -> list[Record]:
        segment = self.segment_of(shard)
        ids = json.dumps([(self.id_of(shard) << ROW_BITS | row) - segment.shift for row in rows])
        return self._parsed(
            segment, segment.rows(f"{_WHOLE} id IN (SELECT value FROM json_each(?))", ids)
        )

    def records_from(
        self, shard: int, row: int, condition: str = "1", *parameters: Any, step: int = 4096
    ) -> Iterator[list[Record]]:
        """The rest of a shard's records, some at a time."""
        query = f"{_WHOLE} id BETWEEN ? AND ? AND {condition} ORDER BY id LIMIT {step}"
        while found := self.of_records(query, shard, EVERY_ROW[row:], *parameters):
            yield (records := self._parsed(self.segment_of(shard), found))
            row = records[-1].row + 1

    def records_with_key(self, shard: int | None, key: str) -> list[Record]:
        """Of one shard, or of all. The key is a tidy path."""
        values = folder_hash(folder_of(key)), text_parameter(key)
        if shard is not None:
            query = f"{_WHOLE} id BETWEEN ? AND ? AND {_WITH_KEY}"
            return self._parsed(
                self.segment_of(shard), self.of_records(query, shard, EVERY_ROW, *values)
            )
        found = (
            self._parsed(s, s.rows(f"{_WHOLE} {_WITH_KEY}", *values)) for s in self.each_segment()
        )
        return list(chain.from_iterable(found))

    def records_in(self, shard: int | None, folder: str) -> Iterator[Record]:
        """Those whose keys are in a folder: of one shard by row, or of all by key."""
        hashed = folder_hash(folder)
        if shard is None:
            found = self._records_by_key(hashed)
        else:
            # The top is left out of `records_by_folder`, since most shards have everything there.
            in_folder = "folder = ? AND folder <> 0" if hashed else "+folder = ?"
            found = chain.from_iterable(self.records_from(shard, 0, in_folder, hashed, step=_PAGE))
        return (record for record in found if folder_of(record.key) == folder)  # hashes collide

    def _records_by_key(self, folder: int) -> Iterator[Record]:
        later = "(key, id) > (CAST(? AS TEXT), ?)"
        query = f"{_WHOLE} folder = ? AND {later} ORDER BY key, id LIMIT {_PAGE}"

        def of_one(segment: Callable[[], Database]) -> Iterator[Record]:
            after, key = -1, ""
            while found := segment().rows(query, folder, text_parameter(key), after):
                yield from self._parsed(segment(), found)
                after, key = found[-1][:2]

        if not (segments := self.segments):
            return of_one(lambda: self.database)
        each = (of_one(partial(segments.at, place)) for place in range(len(segments.all)))
        return heapq.merge(*each, key=lambda record: to_bytes(record.key))

    def _parsed(self, segment: Database, rows: list[Any]) -> list[Record]:
        listed = (row for row in rows if self.is_listed(row[0] + segment.shift))
        return [self._parse_record(segment, *row) for row in listed]

    # Spans

    def place(self, numbers: Integers) -> tuple[Integers, Integers]:
        """The shard and row of each sample."""
        shards = self.starts.searchsorted(numbers, "right") - 1
        return shards, numbers - self.starts[shards]

    def spans(
        self, shards: Integers, rows: Integers, *, with_keys: bool
    ) -> tuple[list[Placed], list[str | None]]:
        """Where every part of these samples lies, and their keys where they have their own.

        It is one query for each segment, and NumPy for the rest.
        """
        if not self.segments or self._only_grid:
            return self._spans(shards, rows, with_keys)
        order = np.argsort(self.arrays.ids[shards], kind="stable")
        placed, keys = self._spans(shards[order], rows[order], with_keys)
        for at, (layout, positions, offsets, sizes) in enumerate(placed):
            own = order[positions].argsort()
            placed[at] = Placed(layout, order[positions][own], offsets[own], sizes[own])
        return placed, list(map(keys.__getitem__, order.argsort().tolist()))

    def _spans(
        self, shards: Integers, rows: Integers, with_keys: bool
    ) -> tuple[list[Placed], list[str | None]]:
        """The samples of each segment are together."""
        if grid := self._only_grid:
            places = self._grid_spans(grid, shards, rows)
            return [Placed(self.layout(grid), np.arange(len(rows)), *places)], [None] * len(rows)
        layouts, numbers, keys = self._stored_spans(shards, rows, with_keys)
        grids = self.arrays.grid_layouts[shards]
        if _is_constant(grids) and _is_constant(layouts):
            self._require_length(numbers, len(rows) * self._width(int(layouts[0])))
            stored, everyone = numbers.reshape(len(rows), -1), np.arange(len(rows))
            return [self._placed(int(grids[0]), layouts, shards, rows, everyone, stored)], keys
        alike: dict[tuple[int, int], list[int]] = {}
        for position, kind in enumerate(zip(grids.tolist(), layouts.tolist(), strict=True)):
            alike.setdefault(kind, []).append(position)
        widths = {layout: self._width(layout) for _, layout in alike}
        ends = np.cumsum(list(map(widths.__getitem__, layouts.tolist())))
        self._require_length(numbers, ends[-1])
        placed = []
        for (grid, layout), positions in alike.items():
            own = np.array(positions)
            stored = numbers[ends[own, None] + np.arange(-widths[layout], 0)]
            placed.append(self._placed(grid, layouts[own], shards[own], rows[own], own, stored))
        return placed, keys

    def sample_record(self, number: int) -> tuple[int, int, int, list[int], str | None] | None:
        """The shard, row, layout, spans and key of one sample, without NumPy.

        None if it has a grid, or a record that is damaged: `spans` deals with both.
        """
        ids, starts, grid_layouts = self.plain_arrays
        shard = bisect_right(starts, number) - 1
        if grid_layouts[shard]:
            return None
        row = number - starts[shard]
        segment = self.segment_of(shard)
        found = segment.rows(_ONE, (ids[shard] << ROW_BITS | row) - segment.shift)
        try:
            ((layout, text, key),) = found
            return shard, row, layout, _unsealed(text, row, layout), key
        except (ValueError, TypeError, AttributeError):
            return None

    @cached_property
    def _only_grid(self) -> int:
        """The layout of a grid that is all there is to every shard, or else 0."""
        grids, has_records = self.arrays.grid_layouts, self.arrays.has_records
        return int(grids[0]) if len(set(grids.tolist())) == 1 and not has_records.any() else 0

    def _stored_spans(
        self, shards: Integers, rows: Integers, with_keys: bool
    ) -> tuple[Integers, Integers, list[str | None]]:
        """Each sample's layout, or 0 if it has no record; all their numbers; and their keys."""
        layouts = np.zeros(len(rows), np.int64)
        keys: list[str | None] = [None] * len(rows)
        (recorded,) = self.arrays.has_records[shards].nonzero()
        if not len(recorded):
            return layouts, layouts[:0], keys
        ids = self.arrays.ids[shards[recorded]] << ROW_BITS | rows[recorded]
        query = _SPANS_AND_KEYS if with_keys else _SPANS_ALONE
        layout_text, span_text, key_text = self._joined_answers(query, ids)
        try:
            layouts[recorded] = numbers_in(layout_text).reshape(len(ids))
            if with_keys and len(recorded) == len(rows):
                keys = json.loads(key_text)
            elif with_keys:
                for position, key in zip(recorded.tolist(), json.loads(key_text), strict=True):
                    keys[position] = key
            return layouts, numbers_in(span_text), keys
        except (ValueError, TypeError):
            raise self.database.damaged("records are missing or unreadable") from None

    def _joined_answers(self, query: str, ids: Integers) -> Sequence[Any]:
        """The three texts of `_SPANS`, as if one file had all the segments' records."""
        if not (segments := self.segments):
            return self.database.rows(query, str(ids.tolist()))[0]  # type: ignore[no-any-return]
        first_ids = np.array(segments.first_ids)
        places = first_ids.searchsorted(ids >> ROW_BITS, "right") - 1
        own = (ids - (first_ids[places] << ROW_BITS)).tolist()
        starts, answers = np.diff(places, prepend=-1).nonzero()[0].tolist(), []
        for start, stop in pairwise([*starts, len(ids)]):
            place = places.item(start)
            answers += segments.at(place).rows(query, str(own[start:stop]))
            if not answers[-1][0] or answers[-1][0].count(",") != stop - start - 1:
                raise segments.all[place].damaged("records are missing")
        layouts, spans, keys = zip(*answers, strict=True)
        all_keys = keys[0] and f"[{','.join(text[1:-1] for text in keys)}]"
        return ",".join(layouts), ",".join(spans), all_keys

    def _placed(
        self,
        grid: int,
        layouts: Integers,
        shards: Integers,
        rows: Integers,
        positions: Integers,
        stored: Integers,
    ) -> Placed:
        """For samples with one grid and one layout. `stored` has a row of numbers for each."""
        parts: Layout = ()
        blocks = []
        if grid:
            parts += self.layout(grid)
            blocks.append(self._grid_spans(grid, shards, rows))
        if layout := int(layouts[0]):
            parts += self.layout(layout)
            if (is_wrong := _seals(rows, layouts, stored[:, :-1]) != stored[:, -1]).any():
                raise self.segment_of(shards[is_wrong].item(0)).damaged(
                    "a record fails its checksum"
                )
            blocks.append((stored[:, :-1:2], stored[:, 1::2]))
        if not blocks:
            raise self.database.damaged("a shard's samples have no fields")
        if len(blocks) == 1:
            return Placed(parts, positions, *blocks[0])
        return Placed(parts, positions, *map(np.hstack, zip(*blocks, strict=True)))

    def _grid_spans(
        self, layout: int, shards: Integers, rows: Integers
    ) -> tuple[Integers, Integers]:
        grids = self._grids.get(layout)
        if grids is None:
            users = np.flatnonzero(self.arrays.grid_layouts == layout)
            table = np.zeros((3, len(users), len(self.layout(layout))), np.int64)
            grids = self._grids.setdefault(layout, _Grids(users, table, set(users.tolist())))
        for shard in grids.missing.intersection(shards.tolist()) if grids.missing else ():
            row = self.shard(shard)
            if row.grid_layout != layout or not row.grid:
                raise self.database.damaged("a shard's grid does not fit its layout")
            grids.table[:, grids.shards.searchsorted(shard)] = json.loads(row.grid)
            grids.missing.discard(shard)
        places = shards if self._only_grid else grids.shards.searchsorted(shards)
        starts, strides, sizes = grids.table.take(places, axis=1)
        return starts + strides * rows[:, None], sizes

    def _width(self, layout: int) -> int:
        """Of a record: an offset and a size for each part, and a seal."""
        return 2 * len(self.layout(layout)) + 1 if layout else 0

    def _require_length(self, numbers: Integers, expected: int) -> None:
        if len(numbers) != expected:
            raise self.database.damaged("a record does not fit its layout")

    def _parse_record(
        self,
        segment: Database,
        identifier: int,
        key: str | None,
        layout: int,
        text: bytes,
        mtimes: int | str | None,
        links: str | None,
    ) -> Record:
        shard, row = self.shard_and_row(identifier + segment.shift)
        try:
            numbers = _unsealed(text, row, layout)
            if isinstance(mtimes, str):
                times = list(map(int, mtimes.split(",")))
            else:
                times = [mtimes or 0] * (len(numbers) // 2)
            linked = {int(at): Link(*to) for at, to in json.loads(links).items()} if links else {}
        except (ValueError, TypeError, AttributeError):
            raise segment.damaged(f"record {identifier} fails its checksum") from None
        return Record(shard, row, key or "", self.layout(layout), numbers, times, linked)

    def _load_layout(self, identifier: int) -> Layout:
        rows = self.database.rows(
            "SELECT field, suffix, mode, header FROM parts WHERE layout = ? ORDER BY position",
            identifier,
        )
        layout = tuple(Part(text and self.parse_field(text), *rest) for text, *rest in rows)
        if layout_id(layout) != identifier:
            raise self.database.damaged(f"layout {identifier} fails its checksum")
        return layout


def _is_constant(values: Integers) -> bool:
    return values.tobytes() == values[:1].tobytes() * len(values)


def numbers_in(text: str) -> Integers:
    return np.fromstring(text, np.int64, sep=",")


def _seals(rows: Integers, layouts: Integers, spans: Integers) -> Integers:
    """One for each row of the matrix `spans`."""
    weighted = (spans % SEAL_MODULUS) @ np.arange(2, 2 + spans.shape[1])
    return (rows + layouts % SEAL_MODULUS + weighted) % SEAL_MODULUS


def _unsealed(text: bytes, row: int, layout: int) -> list[int]:
    """The spans of one record, for which NumPy is too slow. Raises `ValueError` if damaged."""
    numbers = [*map(int, text.split(b","))]
    if numbers.pop() != (row + layout + sum(map(mul, numbers, count(2)))) % SEAL_MODULUS:
        raise ValueError
    return numbers


# Writing


def record_columns(records: Records) -> dict[str, Sequence[Any]]:
    """By column of the `records` table, less those that are NULL throughout."""
    ends = records.counts.cumsum()
    totals = np.concatenate([[0], records.spans[:, 1].cumsum()])
    columns: dict[str, Sequence[Any]] = {
        "layout": records.layouts.tolist(),
        "spans": _sealed_texts(records),
        "size": (totals[ends] - totals[ends - records.counts]).tolist(),
    }
    if records.keys:
        columns |= {"key": records.keys, "folder": _folder_hashes(records.keys)}
    if records.aliases:
        columns["alias"] = records.aliases
    if records.mtimes is not None:
        columns["mtimes"] = _packed_runs(records.mtimes, records.counts)
    if links := records.links:
        columns["links"] = [json.dumps(links[r]) if r in links else None for r in range(len(ends))]
    return columns


def _folder_hashes(keys: list[str]) -> list[int]:
    if "/" not in "".join(keys):
        return [folder_hash("")] * len(keys)
    folders = [key.rpartition("/")[0] for key in keys]  # `folder_of`, without a call for each
    hashes = {folder: folder_hash(folder) for folder in set(folders)}
    return list(map(hashes.__getitem__, folders))


def _sealed_texts(records: Records) -> list[str]:
    """The sealed spans of each record."""
    texts = np.empty(len(records.counts), object)
    for chosen, parts in by_count(records.counts):
        matrix = records.spans[parts].reshape(len(chosen), -1)
        sealed = _seals(records.first_row + chosen, records.layouts[chosen], matrix)
        texts[chosen] = _joined_rows(np.column_stack([matrix, sealed]))
    return list(texts.tolist())


def _packed_runs(values: Integers, counts: Integers) -> list[int | str]:
    """Each run of `counts` values as the one value they share, or as comma-separated text."""
    packed = np.empty(len(counts), object)
    for chosen, parts in by_count(counts):
        runs = values[parts]
        varies = (runs != runs[:, :1]).any(axis=1)
        packed[chosen] = runs[:, 0]
        packed[chosen[varies]] = _joined_rows(runs[varies])
    return list(packed.tolist())


def _joined_rows(matrix: Integers) -> list[str]:
    """Each row as comma-separated text, a digit at a time: twice as fast as formatting."""
    if not matrix.size or matrix.min() < 0:
        return [",".join(map(str, row)) for row in matrix.tolist()]
    rest = matrix.ravel().astype(np.min_scalar_type(matrix.max()))
    text = np.empty((len(str(rest.max())) + 1, *matrix.shape), np.uint8)
    text[-1], text[-1, :, -1] = ord(","), ord("\n")
    for place, digits in enumerate(text.reshape(len(text), -1)[-2::-1]):
        higher = rest // 10
        digits[:] = (rest - higher * 10 + ord("0")) * (rest > 0 if place else True)
        rest = higher
    return text.transpose(1, 2, 0).tobytes().translate(None, b"\0").decode().splitlines()
