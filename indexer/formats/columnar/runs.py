"""Giving addresses to a leaf's cells. Groups that follow each other share one extent, a run.

A decoded run's `detail` says which leaf of which groups it is, with a checksum of the cells as they
were at indexing. So neither a damaged page nor another release of pyarrow can change them unseen.

A leaf that is tiny beside its shard, as labels are beside images, goes into the index instead.
Decoding it again would take a request for each group of a remote file, or all of an Arrow stream.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from xxhash import xxh3_64

from indexer.errors import DamagedShardError
from indexer.formats.base import ScanStream
from indexer.formats.columnar.flatten import Cells, cells_of
from indexer.formats.columnar.leaves import leaves_of
from indexer.formats.columnar.source import InPlace, RowSource
from indexer.schema import Integers
from indexer.storage import snappy
from indexer.storage.extents import DECODED, INLINE, SNAPPY_SEGMENTS, Extent

# Larger runs would be slow to start, and smaller ones too many to keep open.
_FULL = {DECODED: 32 << 20, SNAPPY_SEGMENTS: 256 << 20}
_PIECE = 1 << 20


@dataclass
class _Run:
    method: str | None  # None for cells that are simply at their offsets
    groups: range
    offset: int  # of its first group
    size: int = 0
    offsets: list[Integers] = field(default_factory=list)  # of each group's rows, within the run
    segments: list[snappy.Segment] = field(default_factory=list)
    checksum: xxh3_64 = field(default_factory=xxh3_64)
    pieces: list[bytes] = field(default_factory=list)  # its cells, while they may go inline

    def detail(self, leaf: int) -> bytes:
        if self.method == SNAPPY_SEGMENTS:
            return snappy.packed(self.segments)
        groups = self.groups.start, self.groups.stop
        return json.dumps([leaf, *groups, self.checksum.hexdigest()]).encode()


class Runs:
    """Those of the leaf with this number, as its groups are added in order."""

    def __init__(self, leaf: int, most_inline: int) -> None:
        self._leaf, self._room = leaf, most_inline
        self._runs: list[_Run] = []

    def add(self, offset: int, cells: list[Cells], in_place: InPlace | None) -> None:
        if in_place is None:
            run = self._extended(DECODED, offset, is_empty=not any(len(c.data) for c in cells))
            for _, _, sizes, data in cells:
                run.offsets.append(run.size + np.cumsum(sizes) - sizes)
                run.checksum.update(data.data)
                run.size += len(data)
                self._room -= len(data)
                run.pieces += [data.tobytes()] if self._room >= 0 else []
        else:
            run = self._extended(SNAPPY_SEGMENTS if in_place.segments else None, offset)
            run.offsets.append(run.size + in_place.offsets)
            run.segments += in_place.segments
            run.size += sum(segment.size for segment in in_place.segments)

    def addresses(self, stream: ScanStream) -> Integers:
        """Of each row's cell. Runs of one method have no gap, so that numbers can be a grid."""
        found, previous = [], None
        for run in self._runs:
            start = 0
            if run.method:
                method, detail = run.method, run.detail(self._leaf)
                if method == DECODED and self._room >= 0:
                    method, detail = INLINE, b"".join(run.pieces)
                follows = run.method == previous
                start = stream.add_extent(run.size, method, run.offset, 0, detail, follows)
            found += [start + offsets for offsets in run.offsets]
            previous = run.method
        return np.concatenate(found)

    def _extended(self, method: str | None, offset: int, *, is_empty: bool = False) -> _Run:
        """The run that takes the next group. None but the first is empty, or two would clash."""
        last = self._runs[-1] if self._runs else None
        if last and last.method == method and (is_empty or not method or last.size < _FULL[method]):
            last.groups = range(last.groups.start, last.groups.stop + 1)
        else:
            group = last.groups.stop if last else 0
            self._runs.append(_Run(method, range(group, group + 1), offset))
        return self._runs[-1]


def decoded_run(shard: str, source: RowSource, extent: Extent) -> Iterator[bytes]:
    number, first, stop, expected = json.loads(extent.detail)
    leaf, checksum = leaves_of(source.schema)[number], xxh3_64()
    for array in source.arrays(leaf, range(first, stop), extent.offset):
        data = cells_of(leaf, array).data
        checksum.update(data.data)
        yield from (data[at : at + _PIECE].tobytes() for at in range(0, len(data), _PIECE))
    if checksum.hexdigest() != expected:
        raise DamagedShardError(
            f"the values of {'/'.join(leaf.name)!r} are not those that were indexed",
            shard=shard,
            remedy="Restore the shard, or delete the index and run `tdfs index` again.",
        )
