"""The second stage of a batch: from spans to bytes, in as few system calls as will do.

Plain local files are read all together, and any other shard through its own stream. The logger
`tdfs.read` says at debug level which way each read went.
"""

import logging
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from itertools import chain, compress, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from indexer.errors import ShardError, TouchedShardError
from indexer.limits import MAX_FIELD_BYTES
from indexer.reading.locate import Located, SpanGroup
from indexer.reading.shards import OpenShards
from indexer.schema import ANY_LENGTH, Field, Integers, Kind
from indexer.storage.extents import INDIRECT, ShardStream
from indexer.storage.stream import at_once, in_turn

# One field of some samples. A tensor field is a matrix with a row of bytes for each.
Column: TypeAlias = Sequence[bytes] | NDArray[np.uint8]
_Read: TypeAlias = Callable[[ShardStream, list[int], list[int]], Iterable[bytes]]

_LARGEST_GATHERED = 8 << 10
_FEWEST_GATHERED_ROWS = 8
_FEWEST_ROWS_IN_RUNS = 32
_LARGEST_JOINED_READ = 32 << 10
_WIDEST_GAP = 2048  # a PAX header and padding
_TRIES = 8
_COLD_BATCHES = 16  # after one cold sample, the data is likely cold in part

_log = logging.getLogger("tdfs.read")


class Group(NamedTuple):
    """The samples of a batch that have the same fields."""

    fields: tuple[Field, ...]
    positions: list[int]  # in the batch, ascending
    columns: list[Column]


class Fetched(NamedTuple):
    """The stored bytes of a batch, by column."""

    source: OpenShards
    shards: Integers
    rows: Integers
    keys: list[str | None]  # None for a sample that is known by shard and row
    groups: list[Group]

    def sizes(self) -> Integers:
        """The bytes of each sample that are tar, zip or MDS fields."""
        sizes = np.zeros(len(self.rows), np.int64)
        for fields, positions, columns in self.groups:
            for column in compress(columns, (field.is_flat for field in fields)):
                sizes[positions] += list(map(len, column))
        return sizes

    def part(self, start: int, stop: int) -> "Fetched":
        groups, chosen = [], slice(start, stop)
        for fields, positions, columns in self.groups:
            own = slice(bisect_left(positions, start), bisect_left(positions, stop))
            if shifted := [position - start for position in positions[own]]:
                groups.append(Group(fields, shifted, [column[own] for column in columns]))
        return Fetched(
            self.source, self.shards[chosen], self.rows[chosen], self.keys[chosen], groups
        )

    def place(self, position: int, field: Field | None = None) -> dict[str, Any]:
        """The keywords that tell a `TdfsError` which shard, sample and field it is about."""
        shard, key = self.source[int(self.shards[position])], self.keys[position]
        row = int(self.rows[position]) if key is None else None
        return {
            "shard": shard.location,
            "key": f"{shard.row.name}/{row}" if key is None and not shard.has_keys else key,
            "row": row,
            "field": field and "/".join(field.name),
        }


def fetch(source: OpenShards, located: Located) -> Fetched:
    """Safe to call from several threads at once."""
    batch = Fetched(source, located.shards, located.rows, located.keys, [])
    each = at_once if source.is_remote else in_turn
    for tries_left in reversed(range(_TRIES)):
        try:
            batch.groups.extend(each(partial(_fetch_group, batch), located.groups))
            break
        except TouchedShardError:  # as by `chmod -R`
            source.reopen(set(located.shards.tolist()))
            if not tries_left:
                raise
    return batch


def _fetch_group(batch: Fetched, spans: SpanGroup) -> Group:
    tensors, shared, rest = _kinds_of_column(spans.fields)
    _refuse_unreadable(batch, spans, shared)
    shards, rows = batch.shards, batch.rows
    if len(spans.positions) < len(rows):
        shards, rows = shards[spans.positions], rows[spans.positions]
    reader = _GroupReader(batch.source, shards, rows, spans)
    matrices = reader.matrices_by_runs(tensors)
    if matrices is None or shared or rest:
        reader.prepare()
    matrices = reader.matrices(tensors) if matrices is None else matrices
    read = [*matrices, *map(reader.shared, shared), *reader.pieces(rest)]
    columns: list[Any] = [()] * len(spans.fields)
    for position, column in zip(tensors + shared + rest, read, strict=True):
        columns[position] = column
    return Group(spans.fields, spans.positions.tolist(), columns)


def _refuse_unreadable(batch: Fetched, spans: SpanGroup, shared: list[int]) -> None:
    for field in map(spans.fields.__getitem__, shared):
        if field.kind == Kind.LOST:
            raise ShardError(
                f"cannot be read: {field.dtype}",
                remedy="Leave it out with fields=.",
                **batch.place(spans.positions[0], field),
            )
    if _largest(spans.sizes) > MAX_FIELD_BYTES:
        sample, column = np.argwhere(spans.sizes > MAX_FIELD_BYTES)[0]
        name = "/".join(spans.fields[column].name)
        error = ShardError(
            f"field {name!r} is over the limit of {MAX_FIELD_BYTES} bytes",
            remedy="Read it through the mount or `tdfs cat`.",
            **batch.place(spans.positions[sample]),
        )
        error.field = name
        raise error


@lru_cache(1024)
def _kinds_of_column(fields: tuple[Field, ...]) -> tuple[list[int], list[int], list[int]]:
    """Positions of tensors, of values that rows may share, and of the rest. Branches have none."""
    tensors: list[int] = []
    shared: list[int] = []
    rest: list[int] = []
    for position, field in enumerate(fields):
        if field.kind == Kind.TENSOR or (
            field.kind == Kind.NUMBERS and ANY_LENGTH not in field.shape
        ):
            tensors.append(position)
        elif not field.is_branch:
            (rest if field.is_flat else shared).append(position)
    return tensors, shared, rest


class _GroupReader:
    """Reads the columns of one group, each by the quickest way that its shards allow."""

    def __init__(
        self, source: OpenShards, shards: Integers, rows: Integers, spans: SpanGroup
    ) -> None:
        self._source, self._shards, self._rows = source, shards, rows
        self._offsets, self._sizes = spans.offsets, spans.sizes
        self._files = source.files
        self._runs: list[tuple[ShardStream, Integers]] = []
        self._is_plain = self._may_gather = False

    def prepare(self) -> None:
        """Opens the shards that are not yet open, and asks the disk for what is not in memory."""
        self._open()
        if len(self._shards) > 1 and self._sizes.size and self._is_cold():
            offsets, sizes = _joined(self._offsets, self._sizes) or (self._offsets, self._sizes)
            _log.debug("prefetching %d samples", len(sizes))
            self._each_shard(ShardStream.prefetch, offsets, sizes)

    def pieces(self, columns: list[int]) -> list[list[bytes]]:
        if not columns:
            return []
        offsets, sizes = self._offsets[:, columns], self._sizes[:, columns]
        pieces = None
        if self._may_gather and self._files.is_crowded and sizes.max() <= _LARGEST_GATHERED:
            pieces = self._files.gather_pieces(self._shards, offsets, sizes)
            _log_gather(pieces is not None, sizes.size)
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
            _log_gather(bool(gathered), offsets.size)
            if gathered and len(small) == len(columns):
                return gathered
            found.update(zip(small, gathered or (), strict=False))
        rest = [column for column in columns if column not in found]
        for column, pieces in zip(rest, self.pieces(rest), strict=True):
            joined = np.frombuffer(bytearray().join(pieces), np.uint8)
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
        runs = _GroupReader(self._source, self._shards[heads], self._rows[heads], spans)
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
            _log_gather(bool(found), sizes.size)
        rest = [column for column in columns if column not in found]
        found.update(zip(rest, self.pieces(rest), strict=True))
        return [np.frombuffer(bytearray().join(found[column]), np.uint8) for column in columns]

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
            _log.debug("read %d spans of plain files together", len(pieces))
            return pieces
        return self._read_by_shard(ShardStream.read_many, offsets, sizes)

    def _read_by_shard(self, read: _Read, offsets: Integers, sizes: Integers) -> list[bytes]:
        _log.debug("reading %d spans shard by shard", sizes.size)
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

        return (at_once if self._source.is_remote else in_turn)(call_for, self._streams())

    def _streams(self) -> list[tuple[ShardStream, Integers]]:
        """Each shard's stream, with the samples that are in it."""

        def open_stream(samples: Integers) -> tuple[ShardStream, Integers]:
            shard = self._source[int(self._shards[samples[0]])]
            stream = shard.stream_for(self._rows[samples].tolist())
            if file := shard.plain_file():
                self._files.admit(shard.number, file)
            return stream, samples

        if not self._runs:
            order = self._shards.argsort(kind="stable")
            shards = self._shards[order]
            cuts = [0, *((shards[1:] != shards[:-1]).nonzero()[0] + 1).tolist(), len(order)]
            each = at_once if self._source.is_remote else in_turn
            self._runs = each(open_stream, [order[a:b] for a, b in pairwise(cuts)])
        return self._runs

    def _is_cold(self) -> bool:
        """Asks about one sample, since advising the kernel of warm ones costs a fifth more."""
        source, offset = self._source, self._offsets.item(-1, self._sizes[-1].argmax())
        is_warm = source[self._shards.item(-1)].stream().is_warm(offset)
        source.cold_batches = max(0, source.cold_batches - 1) if is_warm else _COLD_BATCHES
        return source.cold_batches > 0


def _largest(numbers: Integers) -> int:
    """Of numbers from 0. For a batch, `max` spends longer getting ready than `argmax` takes."""
    return numbers.item(numbers.argmax()) if numbers.size else 0


def _log_gather(has_worked: bool, spans: int) -> None:
    _log.debug(
        "%s %d spans from mapped files", "gathered" if has_worked else "cannot gather", spans
    )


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
