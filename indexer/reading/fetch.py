"""Getting the bytes of many spans with as few system calls as will do."""

from collections.abc import Callable, Iterable
from itertools import chain, pairwise
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from indexer.database.catalog import Catalog
from indexer.layout import Integers
from indexer.reading.spans import Spans
from indexer.storage.extents import INDIRECT, ShardStream
from indexer.storage.threads import at_once, in_turn

_LARGEST_GATHERED = 8 << 10
_FEWEST_GATHERED_ROWS = 8
_LARGEST_JOINED_READ = 32 << 10
_WIDEST_GAP = 2048  # a PAX header and padding
_COLD_BATCHES = 16  # after one cold sample, the data is likely cold in part

_Read: TypeAlias = Callable[[ShardStream, list[int], list[int]], Iterable[bytes]]


class Fetcher:
    """Reads plain local files all together, and anything else shard by shard."""

    def __init__(self, catalog: Catalog, shards: Integers, rows: Integers, spans: Spans) -> None:
        self._catalog, self._shards, self._rows = catalog, shards, rows
        self._offsets, self._sizes = spans.offsets, spans.sizes
        self._files = catalog.files
        self._opened = None if self._files.has_all(shards) else _ByShard(catalog, shards, rows)
        is_open = self._opened is None or self._files.has_all(shards)
        self._is_plain = is_open and self._offsets.max(initial=0) < INDIRECT
        self._may_gather = self._is_plain and len(shards) >= _FEWEST_GATHERED_ROWS
        if len(shards) > 1 and spans.fields and self._is_cold():
            self._by_shard().prefetch(
                *_joined(self._offsets, self._sizes) or (self._offsets, self._sizes)
            )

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

        return self._by_shard().read(self._offsets[:, [column]], self._sizes[:, [column]], read)

    def matrices(self, columns: list[int]) -> list[NDArray[np.uint8]]:
        """For columns whose spans are all of one size."""
        sizes, count = self._sizes[0].tolist(), len(self._sizes)
        small = [column for column in columns if 0 < sizes[column] <= _LARGEST_GATHERED]
        found: dict[int, NDArray[np.uint8]] = {}
        if small and self._may_gather:
            widths = [sizes[column] for column in small]
            if gathered := self._files.gather_rows(self._shards, self._offsets[:, small], widths):
                found = dict(zip(small, gathered, strict=True))
        rest = [column for column in columns if column not in found]
        for column, pieces in zip(rest, self.pieces(rest), strict=True):
            joined = np.frombuffer(bytearray().join(pieces), np.uint8)
            found[column] = joined.reshape(count, sizes[column])
        return [found[column] for column in columns]

    def _read(self, offsets: Integers, sizes: Integers) -> list[bytes]:
        pieces = self._files.read(self._shards, offsets, sizes) if self._is_plain else None
        return pieces or self._by_shard().read(offsets, sizes, ShardStream.read_many)

    def _by_shard(self) -> "_ByShard":
        self._opened = self._opened or _ByShard(self._catalog, self._shards, self._rows)
        return self._opened

    def _is_cold(self) -> bool:
        """Asks about one sample, since advising the kernel of warm ones costs a fifth more."""
        catalog, offset = self._catalog, int(self._offsets[-1, self._sizes[-1].argmax()])
        is_warm = catalog.shard(int(self._shards[-1])).stream().is_warm(offset)
        catalog.cold_batches = max(0, catalog.cold_batches - 1) if is_warm else _COLD_BATCHES
        return catalog.cold_batches > 0


class _ByShard:
    """The streams of a batch. Each is asked once, so one descriptor is enough for any batch."""

    def __init__(self, catalog: Catalog, shards: Integers, rows: Integers) -> None:
        order = self._order = shards.argsort(kind="stable")
        self._each = at_once if catalog.is_remote else in_turn
        cuts = np.flatnonzero(np.diff(shards[order], prepend=-1, append=-1)).tolist()

        def open_stream(samples: Integers) -> tuple[ShardStream, Integers]:
            shard = catalog.shard(int(shards[samples[0]]))
            stream = shard.stream_for(rows[samples].tolist())
            if file := shard.plain_file():
                catalog.files.admit(shard.number, file)
            return stream, samples

        self._runs = self._each(open_stream, [order[a:b] for a, b in pairwise(cuts)])

    def prefetch(self, offsets: Integers, sizes: Integers) -> None:
        def prefetch(run: tuple[ShardStream, Integers]) -> None:
            stream, samples = run
            stream.prefetch(offsets[samples].ravel().tolist(), sizes[samples].ravel().tolist())

        self._each(prefetch, self._runs)

    def read(self, offsets: Integers, sizes: Integers, read: _Read) -> list[bytes]:
        """Row by row, in the order of the batch."""

        def read_run(run: tuple[ShardStream, Integers]) -> Iterable[bytes]:
            stream, samples = run
            return read(stream, offsets[samples].ravel().tolist(), sizes[samples].ravel().tolist())

        pieces = list(chain.from_iterable(self._each(read_run, self._runs)))
        places = np.arange(sizes.size).reshape(sizes.shape)[self._order.argsort()]
        return list(map(pieces.__getitem__, places.ravel().tolist()))


def _joined(offsets: Integers, sizes: Integers) -> tuple[Integers, Integers] | None:
    """One span for each row, if its spans are small and only headers lie between them."""
    gaps = sizes.shape[1] - 1
    if not gaps:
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
