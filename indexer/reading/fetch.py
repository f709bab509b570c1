"""The second stage of a batch: from spans to values, in as few system calls as will do.

Plain local files are read all together, and any other shard through its own stream.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from indexer.batch import Batch, Column, Spans, positions_by_value
from indexer.content import Excerpt
from indexer.decoders.dtypes import as_values
from indexer.errors import ShardError, TouchedShardError
from indexer.limits import MAX_FIELD_BYTES
from indexer.reading.keys import error_place
from indexer.reading.locate import Located, SpanGroup
from indexer.reading.shards import OpenShards, StoredBytes
from indexer.schema import ANY_LENGTH, KEY, Field, Integers, Kind
from indexer.storage.extents import INDIRECT, ShardStream

_Read: TypeAlias = Callable[[ShardStream, list[int], list[int]], Iterable[bytes]]

_LARGEST_GATHERED = 8 << 10
_FEWEST_GATHERED_ROWS = 8
_FEWEST_ROWS_IN_RUNS = 32
_LARGEST_JOINED_READ = 32 << 10
_WIDEST_GAP = 2048  # a PAX header and padding
_TRIES = 8
_COLD_BATCHES = 16  # after one cold sample, the data is likely cold in part


def fetch(opened: OpenShards, located: Located) -> Batch:
    """Safe to call from several threads at once."""
    for tries_left in reversed(range(_TRIES)):
        try:
            groups = opened.each(partial(_fetch_group, opened, located), located.groups)
            taken = opened.each(_from_own_stream, located.taken)
            break
        except TouchedShardError:  # as by `chmod -R`
            opened.reopen(set(located.shards.tolist()))
            if not tries_left:
                raise
    length, keys = len(located.rows), _key_columns(located.keys)
    if len(groups) == 1 and not taken:
        return Batch(length, groups[0] + keys)
    return Batch.gathered(length, chain(*groups, taken, keys))


def leave_unread(opened: OpenShards, located: Located) -> Batch:
    """With `Content` in place of each span."""
    parts = []
    for fields, positions, offsets, sizes in located.groups:
        shards = list(map(opened.__getitem__, located.shards[positions].tolist()))
        rows = located.rows[positions].tolist()
        for field, *spans in zip(fields, offsets.T.tolist(), sizes.T.tolist(), strict=True):
            parts.append(Column(field, list(map(StoredBytes, shards, rows, *spans)), positions))
    for column in located.taken:
        if isinstance(own := column.values, Spans) and own.stream:
            places = zip(own.offsets.tolist(), own.sizes.tolist(), strict=True)
            column = column._replace(values=[Excerpt(own.stream, *place) for place in places])
        parts.append(column)
    return Batch.gathered(len(located.rows), parts)


def _key_columns(keys: list[str | None]) -> list[Column]:
    if (keyless := keys.count(None)) in (0, len(keys)):
        return [Column(KEY, keys)] if keys and not keyless else []
    having = [position for position, key in enumerate(keys) if key is not None]
    return [Column(KEY, [keys[at] for at in having], np.array(having))]


def _from_own_stream(column: Column) -> Column:
    field, spans, positions = column
    if not isinstance(spans, Spans):
        return column
    assert spans.stream
    pieces = spans.stream.read_many(spans.offsets.tolist(), spans.sizes.tolist())
    return Column(field, _values_of(field, pieces), positions)


def _values_of(field: Field, pieces: list[bytes]) -> Any:
    """Numbers become arrays, and any other value stays bytes."""
    if field.kind != Kind.NUMBERS:
        return pieces
    if ANY_LENGTH in field.shape:
        return [as_values(_own_copy([raw]), field.dtype, field.shape) for raw in pieces]
    return as_values(_own_copy(pieces), field.dtype, (len(pieces), *field.shape))


def _own_copy(pieces: Iterable[bytes]) -> NDArray[np.uint8]:
    return np.frombuffer(bytearray().join(pieces), np.uint8)


class _Routes(NamedTuple):
    """The places of a group's fields, by how they are read. Branches have no bytes."""

    arrays: list[int]  # all of one size
    shared: list[int]  # which many rows may have in common
    others: list[int]


@lru_cache(1024)
def _routes(fields: tuple[Field, ...]) -> _Routes:
    routes = _Routes([], [], [])
    for place, field in enumerate(fields):
        if field.kind in (Kind.TENSOR, Kind.NUMBERS) and ANY_LENGTH not in field.shape:
            routes.arrays.append(place)
        elif not field.is_branch:
            (routes.others if field.is_flat else routes.shared).append(place)
    return routes


def _fetch_group(opened: OpenShards, located: Located, group: SpanGroup) -> list[Column]:
    fields, (arrays, shared, others) = group.fields, _routes(group.fields)
    shards, rows, positions = located.shards, located.rows, None
    if len(group.positions) < len(rows):
        positions = group.positions
        shards, rows = shards[positions], rows[positions]
    if _largest(group.sizes) > MAX_FIELD_BYTES:
        raise _too_large(opened, group, opened.catalog.starts[shards] + rows)
    reader = _GroupReader(opened, shards, rows, group)
    matrices = reader.matrices_by_runs(arrays)
    if matrices is None or shared or others:
        reader.prepare()
    values: list[Any] = [()] * len(fields)
    for place, raw in zip(arrays, matrices or reader.matrices(arrays), strict=True):
        field = fields[place]
        values[place] = as_values(raw, field.dtype, (len(rows), *field.shape))
    for place in shared:
        values[place] = reader.shared(place)
    for place, pieces in zip(others, reader.pieces(others), strict=True):
        values[place] = _values_of(fields[place], pieces)
    return [Column(field, own, positions) for field, own in zip(fields, values, strict=True)]


def _too_large(opened: OpenShards, group: SpanGroup, numbers: Integers) -> ShardError:
    sample, place = np.argwhere(group.sizes > MAX_FIELD_BYTES)[0]
    return ShardError(
        f"it is over the limit of {MAX_FIELD_BYTES} bytes",
        remedy="Read it through the mount or `tdfs cat`.",
        **error_place(opened, int(numbers[sample]), group.fields[place]),
    )


class _GroupReader:
    """Reads the columns of one group, each by the quickest way that its shards allow."""

    def __init__(
        self, opened: OpenShards, shards: Integers, rows: Integers, spans: SpanGroup
    ) -> None:
        self._opened, self._shards, self._rows = opened, shards, rows
        self._offsets, self._sizes = spans.offsets, spans.sizes
        self._files = opened.files
        self._runs: list[tuple[ShardStream, Integers]] = []
        self._is_plain = self._may_gather = False

    def prepare(self) -> None:
        """Opens the shards that are not yet open, and asks the disk for what is not in memory."""
        self._open()
        if len(self._shards) > 1 and self._sizes.size and self._is_cold():
            offsets, sizes = _joined(self._offsets, self._sizes) or (self._offsets, self._sizes)
            self._each_shard(ShardStream.prefetch, offsets, sizes)

    def pieces(self, columns: list[int]) -> list[list[bytes]]:
        if not columns:
            return []
        offsets, sizes = self._offsets[:, columns], self._sizes[:, columns]
        pieces = None
        if self._may_gather and self._files.is_crowded and sizes.max() <= _LARGEST_GATHERED:
            pieces = self._files.gather_pieces(self._shards, offsets, sizes)
        if not pieces and (joined := _joined(offsets, sizes)):
            return _cut(self._read(*joined), offsets - joined[0], sizes)
        pieces = pieces or self._read(offsets, sizes)
        return [pieces[column :: len(columns)] for column in range(len(columns))]

    def shared(self, column: int) -> list[bytes]:
        """For a value that many rows have in common, and which may be large."""

        def read(stream: ShardStream, offsets: list[int], sizes: list[int]) -> Iterable[bytes]:
            distinct = dict(zip(offsets, sizes, strict=True))
            found = stream.read_many(list(distinct), list(distinct.values()))
            return map(dict(zip(distinct, found, strict=True)).__getitem__, offsets)

        return self._read_by_shard(read, self._offsets[:, [column]], self._sizes[:, [column]])

    def matrices(self, columns: list[int]) -> list[NDArray[np.uint8]]:
        """For columns whose spans are all of one size."""
        if not columns:
            return []
        sizes, count = self._sizes[0].tolist(), len(self._sizes)
        small = [column for column in columns if 0 < sizes[column] <= _LARGEST_GATHERED]
        found: dict[int, NDArray[np.uint8]] = {}
        if small and self._may_gather:
            offsets, widths = self._offsets.T.take(small, 0), tuple(map(sizes.__getitem__, small))
            gathered = self._files.gather_rows(self._shards, offsets, widths)
            if gathered and len(small) == len(columns):
                return gathered
            found.update(zip(small, gathered or (), strict=False))
        rest = [column for column in columns if column not in found]
        for column, pieces in zip(rest, self.pieces(rest), strict=True):
            joined = _own_copy(pieces)
            found[column] = joined.reshape(count, sizes[column])
        return [found[column] for column in columns]

    def matrices_by_runs(self, columns: list[int]) -> list[NDArray[np.uint8]] | None:
        """`matrices`, with one read for rows that follow each other. None if few of them do."""
        heads = self._run_heads(columns)
        if heads is None:
            return None
        count, widths = len(self._rows), self._sizes[0, columns]
        if count < _FEWEST_ROWS_IN_RUNS and widths.max() <= _LARGEST_GATHERED:
            self._open()
            if self._may_gather:  # one system call for all fields, where runs take one for each
                return None
        lengths = np.diff(heads, append=count)
        spans = SpanGroup((), heads, self._offsets[heads][:, columns], lengths[:, None] * widths)
        runs = _GroupReader(self._opened, self._shards[heads], self._rows[heads], spans)
        runs.prepare()
        own = list(range(len(columns)))
        joined = runs.matrices(own) if (lengths == lengths[0]).all() else runs.end_to_end(own)
        return [raw.reshape(count, size) for raw, size in zip(joined, widths.tolist(), strict=True)]

    def end_to_end(self, columns: list[int]) -> list[NDArray[np.uint8]]:
        """Each column's bytes, for spans of any sizes."""
        is_small = self._sizes.max(axis=0) <= _LARGEST_GATHERED
        small = [column for column in columns if is_small[column] and self._may_gather]
        found: dict[int, list[bytes]] = {}
        if small:
            offsets, sizes = self._offsets[:, small], self._sizes[:, small]
            if gathered := self._files.gather_pieces(self._shards, offsets, sizes):
                found = {column: gathered[at :: len(small)] for at, column in enumerate(small)}
        rest = [column for column in columns if column not in found]
        found.update(zip(rest, self.pieces(rest), strict=True))
        return [_own_copy(found[column]) for column in columns]

    def _open(self) -> None:
        is_open = self._files.has_all(self._shards)
        if not is_open:
            self._streams()
            is_open = self._files.has_all(self._shards)
        self._is_plain = is_open and _largest(self._offsets) < INDIRECT
        self._may_gather = self._is_plain and len(self._shards) >= _FEWEST_GATHERED_ROWS

    def _run_heads(self, columns: list[int]) -> Integers | None:
        """The rows whose bytes do not go on from those of the row before."""
        count, offsets, sizes = len(self._rows), self._offsets, self._sizes
        if not columns or count < 2:
            return None
        first = offsets[:, columns[0]]
        follows = first[1:] - first[:-1] == sizes.item(0, columns[0])
        if np.count_nonzero(follows) < max(1, count // 4):
            return None
        follows &= self._shards[1:] == self._shards[:-1]
        for column in columns[1:]:
            follows &= offsets[1:, column] - offsets[:-1, column] == sizes[0, column]
        return np.flatnonzero(np.concatenate([[True], ~follows]))

    def _read(self, offsets: Integers, sizes: Integers) -> list[bytes]:
        """Row by row, in the order of the batch."""
        if self._is_plain and (pieces := self._files.read(self._shards, offsets, sizes)):
            return pieces
        return self._read_by_shard(ShardStream.read_many, offsets, sizes)

    def _read_by_shard(self, read: _Read, offsets: Integers, sizes: Integers) -> list[bytes]:
        pieces = list(chain.from_iterable(self._each_shard(read, offsets, sizes)))
        order = np.concatenate([samples for _, samples in self._runs])
        places = np.arange(sizes.size).reshape(sizes.shape)[order.argsort()]
        return list(map(pieces.__getitem__, places.ravel().tolist()))

    def _each_shard(
        self, call: Callable[..., Any], offsets: Integers, sizes: Integers
    ) -> list[Any]:
        """Each stream is asked once, so one descriptor is enough for any batch."""

        def call_for(run: tuple[ShardStream, Integers]) -> Any:
            stream, samples = run
            return call(stream, offsets[samples].ravel().tolist(), sizes[samples].ravel().tolist())

        return self._opened.each(call_for, self._streams())

    def _streams(self) -> list[tuple[ShardStream, Integers]]:
        """Each shard's stream, with the samples that are in it."""

        def open_stream(samples: Integers) -> tuple[ShardStream, Integers]:
            shard = self._opened[int(self._shards[samples[0]])]
            stream = shard.stream_for(self._rows[samples].tolist())
            if file := shard.plain_file():
                self._files.add(shard.number, file)
            return stream, samples

        if not self._runs:
            by_shard = [samples for _, samples in positions_by_value(self._shards)]
            self._runs = self._opened.each(open_stream, by_shard)
        return self._runs

    def _is_cold(self) -> bool:
        """Asks about one sample, since advising the kernel of warm ones costs a fifth more."""
        opened, offset = self._opened, self._offsets.item(-1, self._sizes[-1].argmax())
        is_warm = opened[self._shards.item(-1)].stream().is_warm(offset)
        opened.cold_batches = max(0, opened.cold_batches - 1) if is_warm else _COLD_BATCHES
        return opened.cold_batches > 0


def _largest(numbers: Integers) -> int:
    """Of numbers from 0. For a batch, `max` spends longer getting ready than `argmax` takes."""
    return numbers.item(numbers.argmax()) if numbers.size else 0


def _joined(offsets: Integers, sizes: Integers) -> tuple[Integers, Integers] | None:
    """One span for each row, if its spans are small and only headers lie between them."""
    gaps = sizes.shape[1] - 1
    if not gaps or offsets[0, 0] >= INDIRECT:
        return None
    starts, ends = offsets.min(axis=1, keepdims=True), (offsets + sizes).max(axis=1, keepdims=True)
    lengths = ends - starts
    unused = lengths[:, 0] - sizes.sum(axis=1)
    is_compact = lengths.max() <= _LARGEST_JOINED_READ and unused.max() < _WIDEST_GAP * gaps
    return (starts, lengths) if is_compact and ends.max() < INDIRECT else None


def _cut(wholes: list[bytes], starts: Integers, sizes: Integers) -> list[list[bytes]]:
    """By column, the spans within each row's bytes."""
    return [
        [whole[a:b] for whole, a, b in zip(wholes, *bounds, strict=True)]
        for bounds in zip(starts.T.tolist(), (starts + sizes).T.tolist(), strict=True)
    ]
