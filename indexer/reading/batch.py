"""Reading a batch of samples, by column."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from indexer import limits
from indexer.errors import ShardError
from indexer.layout import Encoding, Field, Integers
from indexer.reading.catalog import Catalog
from indexer.reading.shard import Shard
from indexer.reading.spans import BatchSpans, Selection, Spans
from indexer.storage.extents import INDIRECT, ShardStream
from indexer.storage.gather import gather

# A tensor field is a matrix with a row of bytes for each sample.
Column: TypeAlias = Sequence[bytes] | NDArray[np.uint8]

_LARGEST_GATHERED_ROW = 8 << 10
_FEWEST_GATHERED_ROWS = 8
_PROBES = 4
_OFTEN_SHARED = (Encoding.JSON, Encoding.PICKLE, Encoding.PICKLED_DATA, Encoding.PICKLED_ROWS)


class Group(NamedTuple):
    """The samples of a batch that have the same fields."""

    fields: tuple[Field, ...]
    positions: list[int]
    columns: list[Column]


class Batch:
    def __init__(
        self, catalog: Catalog, numbers: Integers, selection: Selection, *, with_keys: bool = True
    ) -> None:
        self._catalog = catalog
        self.shards, self.rows = catalog.place(numbers)
        spans = BatchSpans(catalog, self.shards, self.rows, with_keys)
        self.keys = spans.keys  # None for a sample that is known by shard and row
        self.groups = (
            [self._read(group) for group in spans.groups(selection)] if len(numbers) else []
        )

    def describe(self, position: int, field: Field) -> str:
        """Shard, key and field, to start an error message with."""
        shard = self._catalog.shard(int(self.shards[position]))
        key = self.keys[position]
        sample = f"row {self.rows[position]}" if key is None else f"sample {key!r}"
        return f"{shard.location}: {sample}, field {'/'.join(field.name)!r}"

    def _read(self, spans: Spans) -> Group:
        self._refuse_unreadable(spans)
        reader = _GroupReader(
            self._catalog, self.shards[spans.positions], self.rows[spans.positions], spans
        )
        columns: dict[int, Column] = {}
        for column, field in enumerate(spans.fields):
            if field.is_branch:
                columns[column] = ()
            elif field.encoding is Encoding.TENSOR:
                columns[column] = reader.matrix(column)
            elif field.encoding in _OFTEN_SHARED:
                columns[column] = reader.shared(column)
        if rest := [column for column in range(len(spans.fields)) if column not in columns]:
            columns.update(zip(rest, reader.pieces(rest), strict=True))
        reader.check_gathered()
        return Group(spans.fields, spans.positions.tolist(), [columns[c] for c in sorted(columns)])

    def _refuse_unreadable(self, spans: Spans) -> None:
        for field in spans.fields:
            if field.encoding is Encoding.LOST:
                where = self.describe(int(spans.positions[0]), field)
                raise ShardError(
                    f"{where} cannot be read: {field.dtype}. Leave it out with fields=."
                )
        if spans.sizes.max(initial=0) > limits.FIELD_BYTES:
            sample, column = np.argwhere(spans.sizes > limits.FIELD_BYTES)[0]
            raise ShardError(
                f"{self.describe(int(spans.positions[sample]), spans.fields[column])} is over the "
                f"limit of {limits.FIELD_BYTES} bytes. Read it through the mount or `tdfs cat`."
            )


class _GroupReader:
    """Reads shard by shard, so that one descriptor is enough for any batch."""

    def __init__(self, catalog: Catalog, shards: Integers, rows: Integers, spans: Spans) -> None:
        self._spans = spans
        self._order = shards.argsort(kind="stable")
        self._restore: list[int] = self._order.argsort().tolist()
        numbers = shards[self._order]
        cuts = (np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist()
        self._starts, self._ends = [0, *cuts], [*cuts, len(shards)]
        self._shards: list[Shard] = list(map(catalog.shard, numbers[self._starts].tolist()))
        ordered_rows = rows[self._order].tolist()
        self._streams = [
            shard.stream_for(ordered_rows[start:end])
            for shard, start, end in zip(self._shards, self._starts, self._ends, strict=True)
        ]
        self._bases: Integers | None = None
        self._has_tried_mapping = False
        if len(shards) > 1 and spans.fields and self._is_cold():
            for stream, offsets, sizes in self._runs(list(range(len(spans.fields)))):
                stream.prefetch(offsets, sizes)

    def pieces(self, columns: list[int]) -> list[list[bytes]]:
        pieces: list[bytes] = []
        for stream, offsets, sizes in self._runs(columns):
            pieces += stream.read_many(offsets, sizes)
        width = len(columns)
        return [list(map(pieces[c::width].__getitem__, self._restore)) for c in range(width)]

    def shared(self, column: int) -> list[bytes]:
        """For a value that many rows have in common, and which may be large."""
        pieces: list[bytes] = []
        for stream, offsets, sizes in self._runs([column]):
            distinct = dict(zip(offsets, sizes, strict=True))
            read = stream.read_many(list(distinct), list(distinct.values()))
            pieces += map(dict(zip(distinct, read, strict=True)).__getitem__, offsets)
        return list(map(pieces.__getitem__, self._restore))

    def matrix(self, column: int) -> NDArray[np.uint8]:
        offsets, size = self._spans.offsets[:, column], int(self._spans.sizes[0, column])
        if 0 < size <= _LARGEST_GATHERED_ROW and len(offsets) >= _FEWEST_GATHERED_ROWS:
            bases = self._mapped_bases()
            if bases is not None and offsets.max() < INDIRECT:
                rows = gather(bases + offsets, size)
                if rows is not None:
                    return rows
        (pieces,) = self.pieces([column])
        return np.frombuffer(bytearray().join(pieces), np.uint8).reshape(len(offsets), size)

    def check_gathered(self) -> None:
        if self._bases is not None:
            for stream in self._streams:
                stream.origin.check()

    def _mapped_bases(self) -> Integers | None:
        if not self._has_tried_mapping:
            self._has_tried_mapping = True
            addresses = [stream.address() for stream in self._streams]
            if None not in addresses:
                counts = np.subtract(self._ends, self._starts)
                self._bases = np.repeat(np.array(addresses), counts)[self._restore]
        return self._bases

    def _runs(self, columns: list[int]) -> Iterator[tuple[ShardStream, list[int], list[int]]]:
        chosen = self._order[:, None], columns
        offsets = self._spans.offsets[chosen].ravel().tolist()
        sizes = self._spans.sizes[chosen].ravel().tolist()
        width = len(columns)
        for stream, start, end in zip(self._streams, self._starts, self._ends, strict=True):
            yield stream, offsets[start * width : end * width], sizes[start * width : end * width]

    def _is_cold(self) -> bool:
        """Asks about a few samples, since advising the kernel of warm ones costs a fifth more."""
        column = int(self._spans.sizes[0].argmax())
        count = len(self._order)
        for sample in range(0, count, count // _PROBES + 1):
            stream = self._streams[bisect_right(self._starts, sample) - 1]
            if not stream.is_warm(int(self._spans.offsets[self._order[sample], column])):
                return True
        return False
