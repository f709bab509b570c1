"""Getting the bytes of many spans with as few system calls as will do."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from indexer.layout import Integers
from indexer.reading.catalog import Catalog
from indexer.reading.spans import Spans
from indexer.storage.extents import INDIRECT, ShardStream
from indexer.storage.gather import gather
from indexer.storage.local import read_files
from indexer.storage.threads import at_once, in_turn

_LARGEST_GATHERED_ROW = 8 << 10
_FEWEST_GATHERED_ROWS = 8
_LARGEST_JOINED_READ = 32 << 10
_WIDEST_GAP = 2048  # a PAX header and padding
_PROBES = 3
_FEW_SHARDS = 4

_Run: TypeAlias = tuple[ShardStream, list[int], list[int]]  # offsets and sizes


class Fetcher:
    """Reads shard by shard, so that few descriptors are enough for any batch."""

    def __init__(self, catalog: Catalog, shards: Integers, rows: Integers, spans: Spans) -> None:
        order = shards.argsort(kind="stable")
        self._restore = order.argsort()
        self._offsets, self._sizes = spans.offsets[order], spans.sizes[order]
        shards = shards[order]
        self._bounds = [0, *(np.flatnonzero(shards[1:] != shards[:-1]) + 1).tolist(), len(shards)]
        self._each = at_once if catalog.is_remote else in_turn
        self._streams = self._open(catalog, shards[self._bounds[:-1]].tolist(), rows[order])
        if len(shards) > 1 and spans.fields and self._is_cold():
            offsets, sizes = _joined(self._offsets, self._sizes) or (self._offsets, self._sizes)
            for stream, run_offsets, run_sizes in self._runs(offsets, sizes):
                stream.prefetch(run_offsets, run_sizes)

    def pieces(self, columns: list[int]) -> list[list[bytes]]:
        if not columns:
            return []
        offsets, sizes = self._offsets[:, columns], self._sizes[:, columns]
        restore = self._restore.tolist()
        if joined := _joined(offsets, sizes):
            wholes = list(map(self._read(*joined).__getitem__, restore))
            starts = (offsets - joined[0])[self._restore].T
            bounds = zip(starts.tolist(), (starts + sizes[self._restore].T).tolist(), strict=True)
            return [
                [whole[a:b] for whole, a, b in zip(wholes, *column, strict=True)]
                for column in bounds
            ]
        pieces, width = self._read(offsets, sizes), len(columns)
        return [list(map(pieces[column::width].__getitem__, restore)) for column in range(width)]

    def shared(self, column: int) -> list[bytes]:
        """For a value that many rows have in common, and which may be large."""

        def read(run: _Run) -> Iterator[bytes]:
            stream, offsets, sizes = run
            distinct = dict(zip(offsets, sizes, strict=True))
            found = stream.read_many(list(distinct), list(distinct.values()))
            return map(dict(zip(distinct, found, strict=True)).__getitem__, offsets)

        runs = self._runs(self._offsets[:, [column]], self._sizes[:, [column]])
        pieces = list(chain.from_iterable(self._each(read, list(runs))))
        return list(map(pieces.__getitem__, self._restore.tolist()))

    def matrices(self, columns: list[int]) -> list[NDArray[np.uint8]]:
        """For columns whose spans are all of one size."""
        sizes, count = self._sizes[0].tolist(), len(self._sizes)
        small = [column for column in columns if 0 < sizes[column] <= _LARGEST_GATHERED_ROW]
        found = self._gather(small) if small and count >= _FEWEST_GATHERED_ROWS else {}
        rest = [column for column in columns if column not in found]
        for column, pieces in zip(rest, self.pieces(rest), strict=True):
            found[column] = np.frombuffer(bytearray().join(pieces), np.uint8).reshape(
                count, sizes[column]
            )
        return [found[column] for column in columns]

    def _open(self, catalog: Catalog, numbers: list[int], rows: Integers) -> list[ShardStream]:
        shards = list(map(catalog.shard, numbers))
        trusted = [stream for shard in shards if (stream := shard.trusted_stream)]
        if len(trusted) == len(shards):
            return trusted
        runs = list(zip(shards, pairwise(self._bounds), strict=True))
        return self._each(lambda run: run[0].stream_for(rows[slice(*run[1])].tolist()), runs)

    def _gather(self, columns: list[int]) -> dict[int, NDArray[np.uint8]]:
        offsets = self._offsets[:, columns]
        if offsets.max() >= INDIRECT:
            return {}
        addresses = [stream.address() for stream in self._streams]
        if None in addresses:
            return {}
        bases = np.array(addresses).repeat(np.diff(self._bounds))
        matrices = gather(
            (offsets + bases[:, None])[self._restore], self._sizes[0, columns].tolist()
        )
        for stream in self._streams:
            stream.origin.check()
        return dict(zip(columns, matrices, strict=True)) if matrices else {}

    def _read(self, offsets: Integers, sizes: Integers) -> list[bytes]:
        files = [stream.file for stream in self._streams if stream.file]
        if len(files) == len(self._streams) > _FEW_SHARDS and offsets.max() < INDIRECT:
            bounds = [bound * sizes.shape[1] for bound in self._bounds]
            if pieces := read_files(
                files, bounds, offsets.ravel().tolist(), sizes.ravel().tolist()
            ):
                return pieces
        runs = self._each(lambda run: run[0].read_many(*run[1:]), list(self._runs(offsets, sizes)))
        return list(chain.from_iterable(runs))

    def _runs(self, offsets: Integers, sizes: Integers) -> Iterator[_Run]:
        width, flat_offsets, flat_sizes = (
            sizes.shape[1],
            offsets.ravel().tolist(),
            sizes.ravel().tolist(),
        )
        for stream, (start, end) in zip(self._streams, pairwise(self._bounds), strict=True):
            run = slice(start * width, end * width)
            yield stream, flat_offsets[run], flat_sizes[run]

    def _is_cold(self) -> bool:
        """Asks about a few samples, since advising the kernel of warm ones costs a fifth more."""
        column, count = int(self._sizes[0].argmax()), len(self._sizes)
        for sample in range(0, count, count // _PROBES + 1):
            stream = self._streams[bisect_right(self._bounds, sample) - 1]
            if not stream.is_warm(int(self._offsets[sample, column])):
                return True
        return False


def _joined(offsets: Integers, sizes: Integers) -> tuple[Integers, Integers] | None:
    """One span for each row, if its spans are small and only headers lie between them."""
    if sizes.shape[1] < 2:
        return None
    starts, ends = offsets.min(axis=1, keepdims=True), (offsets + sizes).max(axis=1, keepdims=True)
    lengths = ends - starts
    gaps = lengths[:, 0] - sizes.sum(axis=1)
    is_compact = lengths.max() <= _LARGEST_JOINED_READ and gaps.max() < _WIDEST_GAP * (
        sizes.shape[1] - 1
    )
    return (starts, lengths) if is_compact and ends.max() < INDIRECT else None
