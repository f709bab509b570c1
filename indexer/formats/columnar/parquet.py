"""Parquet files: what the footer says, and decoding or locating the values of row groups."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from indexer.cached import cached_property
from indexer.errors import damaged, unsupported
from indexer.formats.base import Scan
from indexer.formats.columnar import cached_arrays
from indexer.formats.columnar.file import (
    DECODED_ITEM_BYTES,
    ColumnarFile,
    LeafSummary,
    ShardFile,
)
from indexer.formats.columnar.leaves import Leaf, array_at, leaves_of, nodes_of
from indexer.formats.columnar.pages import Places, Struct, Thrift
from indexer.formats.columnar.snappy import Place
from indexer.schema import Kind
from indexer.storage.extents import ShardStream

_LARGE_VALUE = 4 << 10  # on average; smaller ones would each cost a whole block of snappy
_BYTES_PER_ARRAY, _MOST_ROWS_PER_ARRAY = 8 << 20, 1 << 14
_READ_BYTES = 1 << 20  # at a time from a chunk, unless a page is larger
_MEMORY_PER_FOOTER_BYTE = 10

_MARK, _ENCRYPTED_MARK = b"PAR1", b"PARE"
_UNCOMPRESSED, _SNAPPY = 0, 1
_DELTA_ENCODINGS = {6, 7}  # of byte arrays
_ROW_GROUPS, _ENCRYPTION = 4, 8  # fields of the FileMetaData
_COLUMNS, _ROWS = 1, 3  # of a RowGroup


class _Chunk(NamedTuple):
    """One column of one row group."""

    offset: int
    size: int
    decoded_bytes: int
    nulls: int | None  # in a list, empty ones and null items count too
    codec: int
    is_plain: bool  # whether each value is in one piece, once a page is decompressed

    @classmethod
    def of(cls, column_chunk: Struct) -> "_Chunk":
        about = column_chunk[3]  # a ColumnMetaData
        encodings, codec, values, uncompressed, size = (about[field] for field in (2, 4, 5, 6, 7))
        offset = min(filter(None, [about[9], about.get(11)]), default=0)
        statistics, sizes = about.get(12, {}), about.get(16, {})
        decoded = max(uncompressed, sizes.get(1, 0), DECODED_ITEM_BYTES * values)
        is_plain = codec in (_UNCOMPRESSED, _SNAPPY) and _DELTA_ENCODINGS.isdisjoint(encodings)
        return cls(offset, size, decoded, statistics.get(3), codec, is_plain)


class ParquetFile(ColumnarFile):
    """Checks the pages that have checksums."""

    label, locates_by_group = "Parquet", True

    def __init__(self, stream: ShardStream, scan: Scan | None = None) -> None:
        super().__init__(stream)
        self._kept = dict(scan.arrays) if scan else {}
        self._footer = _footer(stream)
        self.held_bytes = _MEMORY_PER_FOOTER_BYTE * len(self._footer)
        whole = b"".join([_MARK, self._footer, len(self._footer).to_bytes(4, "little"), _MARK])
        described = pq.ParquetFile(pa.BufferReader(whole))
        self._metadata, schema = described.metadata, described.schema_arrow
        self.leaves, self._schema = leaves_of(schema), schema
        # Only a node with none inside it is stored, as a column.
        self._first_columns = [0, *accumulate(not kind.num_fields for kind in nodes_of(schema))]

    def summary(self) -> tuple[list[int], list[LeafSummary]]:
        group_rows = [rows for rows, _ in self._groups]
        return group_rows, [self._summary_of(leaf, sum(group_rows)) for leaf in self.leaves]

    def read(
        self, leaves: Sequence[Leaf], in_place: Sequence[bool], group_rows: dict[int, int]
    ) -> Iterator[list[Any]]:
        """A leaf that is in place comes by itself, and one group at a time."""
        for group, rows in group_rows.items():
            if group >= len(self._groups) or self._groups[group][0] != rows:
                raise self.not_as_indexed("row groups")
        if any(in_place) and (kept := self._kept_places(leaves[0], min(group_rows))):
            yield kept
            return
        if self.stream.origin.is_remote:
            columns = self._columns(leaves)
            chunks = [self._groups[group][1][column] for group in group_rows for column in columns]
            self.stream.prefetch([c.offset for c in chunks], [c.size for c in chunks])
        if any(in_place) and (located := self._locate(leaves[0], min(group_rows))):
            yield located
        else:
            yield from self._decode(leaves, list(group_rows))

    def keep_places(self, leaves: list[int]) -> None:
        for at in leaves:
            found = (self._locate(self.leaves[at], group) for group in range(len(self._groups)))
            parts = [cached_arrays.serialised(own) if own else b"" for own in found]
            self._kept[f"places {at}"] = np.frombuffer(b"".join(parts), np.uint8)
            self._kept[f"place ends {at}"] = np.cumsum([0, *map(len, parts)])

    def _kept_places(self, leaf: Leaf, group: int) -> list[Any] | None:
        at = self.leaves.index(leaf)
        if f"places {at}" not in self._kept:
            return None
        start, end = self._kept[f"place ends {at}"][group : group + 2]
        kept = self._kept[f"places {at}"][start:end]
        return cached_arrays.deserialised(kept.data) if len(kept) else None

    @cached_property
    def _groups(self) -> list[tuple[int, list[_Chunk]]]:
        """Each one's number of rows, and its chunks."""
        footer, size = Thrift(self._footer).struct(), self.stream.size
        if _ENCRYPTION in footer:
            raise unsupported(self.stream.name, 0, "the Parquet file is encrypted")
        groups = [(g[_ROWS], list(map(_Chunk.of, g[_COLUMNS]))) for g in footer[_ROW_GROUPS]]
        for number, (_, chunks) in enumerate(groups):
            is_inside = all(0 <= c.offset <= c.offset + c.size <= size for c in chunks)
            if len(chunks) != self._first_columns[-1] or not is_inside:
                raise ValueError(f"the columns of row group {number} are not all in the file")
        return groups

    def _columns(self, leaves: Sequence[Leaf]) -> list[int]:
        first = self._first_columns
        ranges = (range(first[leaf.nodes.start], first[leaf.nodes.stop]) for leaf in leaves)
        return sorted(column for own in ranges for column in own)

    def _chunks(self, column: int) -> list[_Chunk]:
        return [chunks[column] for rows, chunks in self._groups if rows]

    def _nulls(self, node: int) -> int | None:
        """Of the first column at or inside a node, if the footer tells."""
        column = self._first_columns[node]
        if not self._metadata.schema.column(column).max_definition_level:
            return 0
        counts = [chunk.nulls for chunk in self._chunks(column)]
        return None if None in counts else sum(filter(None, counts))

    def _summary_of(self, leaf: Leaf, rows: int) -> LeafSummary:
        nulls, content = self._nulls(leaf.content_node), self._first_columns[leaf.content_node]
        is_exact = nulls == 0 or len(leaf.nodes) == 1
        count = rows - nulls if nulls is not None and is_exact else None
        size = sum(c.decoded_bytes for at in self._columns([leaf]) for c in self._chunks(at))
        is_in_place = (
            (leaf.is_file or leaf.field.kind in (Kind.TEXT, Kind.BYTES))
            and self._metadata.schema.column(content).physical_type == "BYTE_ARRAY"
            and all(chunk.is_plain for chunk in self._chunks(content))
            and size >= _LARGE_VALUE * (rows - (nulls or 0)) > 0
        )
        no_path = self._nulls(leaf.file_node("path")) if leaf.is_file else None
        elsewhere = 0 if nulls is None or no_path is None else nulls - no_path
        return LeafSummary(count, size, is_in_place, elsewhere)

    def _decode(self, leaves: Sequence[Leaf], groups: list[int]) -> Iterator[list[Any]]:
        if not any(map(self._is_int96, leaves)):
            yield from self._arrays(leaves, groups, None)
            return
        in_units = (self._arrays(leaves, groups, unit) for unit in ("us", "ns"))
        for micros, nanos in zip(*in_units, strict=True):
            yield list(map(cached_arrays.times_array, micros, nanos))

    def _is_int96(self, leaf: Leaf) -> bool:
        described = self._metadata.schema
        return any(described.column(at).physical_type == "INT96" for at in self._columns([leaf]))

    def _arrays(
        self, leaves: Sequence[Leaf], groups: list[int], int96_unit: str | None
    ) -> Iterator[list[Any]]:
        # Columns go by number, since `a.b` may be a column's name as well as a part of a struct.
        read = list({leaf.places: leaf for leaf in [*leaves, *self._inseparable(leaves)]}.values())
        columns, places = self._columns(read), _pruned_places(read)[: len(leaves)]
        with ShardFile(self.stream) as file:
            reader = pq.ParquetFile(
                file,
                metadata=self._metadata,
                buffer_size=_READ_BYTES,
                pre_buffer=False,
                coerce_int96_timestamp_unit=int96_unit,
                page_checksum_verification=True,
            ).reader
            for group in groups:
                rows, chunks = self._groups[group]
                size = sum(chunks[column].decoded_bytes for column in columns)
                step = min(rows * _BYTES_PER_ARRAY // max(1, size) + 1, _MOST_ROWS_PER_ARRAY)
                for batch in reader.iter_batches(step, [group], columns, False) if rows else ():
                    rows -= batch.num_rows
                    found = (array_at(batch, own) for own in places)
                    yield list(map(cached_arrays.cached_form, leaves, found))
                if rows and columns:
                    raise ValueError(f"row group {group} has other rows than the footer says")

    def _inseparable(self, leaves: Sequence[Leaf]) -> Iterator[Leaf]:
        """pyarrow reads a struct of an extension type, such as pandas's intervals, only whole."""
        for leaf in leaves:
            kind = self._schema.field(leaf.places[0]).type
            for depth, place in enumerate(leaf.places[1:], 1):
                if isinstance(kind, pa.BaseExtensionType):
                    yield from (o for o in self.leaves if o.places[:depth] == leaf.places[:depth])
                    break
                kind = kind.field(place).type

    def _locate(self, leaf: Leaf, group: int) -> list[Any] | None:
        """None unless every value has a place."""
        chunk = self._groups[group][1][self._first_columns[leaf.content_node]]
        places = Places(self.stream, chunk.offset, chunk.size, is_snappy=chunk.codec == _SNAPPY)
        found: list[Place | None] = []
        paths = []
        for (array,) in self._decode([leaf], [group]):
            paths += [array.field("path")] if leaf.is_file else []
            for value in cached_arrays.strings_in(array.field("bytes") if leaf.is_file else array):
                found.append(None if value is None else places.of(value))
                if value is not None and found[-1] is None:
                    return None
        numbers = np.array([number for place in found for number in place or ()], np.int64)
        lengths = np.array([len(place or ()) for place in found], np.int64)
        located = cached_arrays.places_array(
            numbers, lengths, np.array([p is not None for p in found])
        )
        return [cached_arrays.files_array(located, pa.concat_arrays(paths)) if paths else located]


def _pruned_places(leaves: Sequence[Leaf]) -> list[tuple[int, ...]]:
    """Their places in a record batch that has nothing else."""
    kept: dict[tuple[int, ...], dict[int, int]] = {}
    for places in sorted(leaf.places for leaf in leaves):
        for depth, place in enumerate(places):
            siblings = kept.setdefault(places[:depth], {})
            siblings.setdefault(place, len(siblings))
    return [
        tuple(kept[leaf.places[:depth]][place] for depth, place in enumerate(leaf.places))
        for leaf in leaves
    ]


def _footer(stream: ShardStream) -> bytes:
    end = stream.size - 8
    tail = stream.read_within(end, 8, "the footer")
    if tail[4:] == _ENCRYPTED_MARK:
        raise unsupported(stream.name, 0, "the Parquet file is encrypted")
    size = int.from_bytes(tail[:4], "little")
    if tail[4:] != _MARK or size > end - len(_MARK):
        raise damaged(stream.name, end, "the Parquet file has no footer, so it may be cut short")
    return stream.read(end - size, size)
