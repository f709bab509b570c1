"""`packed`: documents laid in rows of one length.

End to end, the rows are one line of tokens. A layout says where on that line each piece of a
document starts, and whatever lies between pieces is padding. Each shard has rows of its own.
"""

import json
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from indexer import Cache
from indexer.batch import Batch, Column, narrowed
from indexer.cached import cached_property
from indexer.schema import NOT_LEARNED, Integers
from tdfs.arguments import integer, positive
from tdfs.permutation import Permutation
from tdfs.views.base import FieldInfo, Origin, Request, View, ViewSchema
from tdfs.views.documents import LABELS, Documents
from tdfs.views.table import digest
from tdfs.views.tokenized import INPUT_IDS

Fit: TypeAlias = Literal["cut", "whole"]

_FIELDS = INPUT_IDS, INPUT_IDS._replace(path=("position_ids",)), LABELS


class _Layout(NamedTuple):
    """The first four have a value for each piece, in the order of the line.

    Under "whole", a document has a piece for the rows that it fills, and another for the rest.
    """

    starts: Integers
    documents: NDArray[Any]
    lengths: NDArray[Any]  # of the whole document
    is_rest: NDArray[np.bool_]
    shard_starts: Integers  # the first row of each shard, and then the number of rows
    shard_digests: NDArray[np.bytes_]

    def to_bytes(self) -> bytes:
        parts = [json.dumps([(array.dtype.str, len(array)) for array in self]).encode() + b"\n"]
        parts += [array.tobytes() for array in self]
        return b"".join(part + bytes(-len(part) % 8) for part in parts)

    @classmethod
    def over(cls, data: memoryview) -> "_Layout":
        """With no copy, so that all processes share the pages."""
        header = bytes(data[:1024]).partition(b"\n")[0]
        arrays, end = list[Any](), len(header) + 1
        for dtype, count in json.loads(header):
            arrays.append(np.frombuffer(data, dtype, count, end := end + -end % 8))
            end += arrays[-1].nbytes
        return cls(*arrays)


class Packed(View):
    """The arguments are those of `packed`. Documents are counted when its length is first asked."""

    def __init__(self, parent: View, length: int, fit: Fit, pad: int, seed: int) -> None:
        if fit not in ("cut", "whole"):
            raise ValueError(f"fit must be 'cut' or 'whole', not {fit!r}")
        super().__init__(parent)
        self._length, self._fit = positive("length", length), fit
        self._pad, self._seed = integer("pad", pad), integer("seed", seed)
        self.name, self.table, self._documents = f"packed({length})", None, Documents(parent)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_layout"}

    def __len__(self) -> int:
        return int(self._layout.shard_starts[-1])

    @property
    def schema(self) -> ViewSchema:
        return {field.name: FieldInfo() for field in _FIELDS}

    def take(self, request: Request) -> Batch:
        count, length = len(request.numbers), self._length
        if request.seeds is not None:
            request.seeds.taken += count
        if not count:
            return Batch(0, list(self._documents.containers))
        rows, documents, lengths, skips, sizes = self._pieces(request.numbers)
        ids, labels = self._documents.read(documents, lengths, skips, sizes)
        # Each row's padding counts as one more piece.
        filled = np.bincount(rows, sizes, count).astype(np.int64)
        runs = np.insert(sizes, rows.searchsorted(np.arange(count), "right"), length - filled)
        firsts = runs.cumsum() - runs
        positions = np.arange(count * length)
        positions -= firsts.repeat(runs)
        labels = _padded(ids.copy() if labels is None else labels, filled, length, NOT_LEARNED)
        labels[firsts[runs > 0]] = NOT_LEARNED
        arrays = _padded(ids, filled, length, self._pad), positions, labels
        tensors = (torch.from_numpy(array.reshape(count, length)) for array in arrays)
        return Batch(count, [*map(Column, _FIELDS, tensors), *self._documents.containers])

    def over(self, *parents: View) -> View:
        return Packed(parents[0], self._length, self._fit, self._pad, self._seed)

    def origins(self, number: int) -> list[Origin]:
        """Of the row's first document."""
        return self.parent.origins(self._pieces(np.array([number]))[1].item(0))

    @property
    def classes(self) -> None:
        return None

    def shard_starts(self) -> Integers:
        return self._layout.shard_starts

    def identity(self) -> str:
        return self._identity_of_shards(len(self._layout.shard_digests))

    def earlier_identities(self, length: int) -> Iterable[str]:
        counts = np.flatnonzero(self._layout.shard_starts == length)[:1]
        return map(self._identity_of_shards, counts.tolist())

    def _identity_of_shards(self, count: int) -> str:
        digests = filter(None, self._layout.shard_digests[:count].tolist())
        return digest("packed", self._length, self._fit, self._seed, *digests)

    def _pieces(self, numbers: Integers) -> tuple[Integers, Integers, Integers, Integers, Integers]:
        """For each part of a row: which row, the document and its length, where in it, how much."""
        layout, lows = self._layout, numbers * self._length
        firsts = layout.starts.searchsorted(lows, "right") - 1
        counts = layout.starts.searchsorted(lows + self._length) - firsts
        rows = np.arange(len(numbers)).repeat(counts)
        pieces = np.arange(len(rows)) + (firsts - counts.cumsum() + counts)[rows]
        starts, lengths = layout.starts[pieces], layout.lengths[pieces].astype(np.int64)
        skips, sizes = np.zeros_like(lengths), lengths
        if self._fit == "whole":
            is_rest, rests = layout.is_rest[pieces], lengths % self._length
            skips, sizes = (lengths - rests) * is_rest, np.where(is_rest, rests, lengths - rests)
        low = np.maximum(starts, lows[rows])
        high = np.minimum(starts + sizes, lows[rows] + self._length)
        documents = layout.documents[pieces].astype(np.int64)
        return rows, documents, lengths, skips + low - starts, high - low

    @cached_property
    def _layout(self) -> _Layout:
        """Of the ranks on a machine, one counts and lays out while the others wait."""
        key = f"packed {self._documents.key} {self._length} {self._fit} {self._seed}"
        return _Layout.over(Cache().mapped(key, lambda: self._lay_out().to_bytes()))

    def _lay_out(self) -> _Layout:
        table, lay = self.parent.table_for("packed"), _cut if self._fit == "cut" else _whole
        shards = zip(table.snapshot.shards(), self._documents.lengths(), strict=True)
        parts, row_starts, digests, first = [], [0], [], 0
        for shard, lengths in shards:
            # By the shard's content, so that its rows stay the same wherever it comes to stand.
            seed = self._seed, shard.fingerprint.hex()
            order = Permutation(len(lengths), "documents", *seed)[np.arange(len(lengths))]
            order = order[lengths[order] > 0]
            rows, starts, chosen, is_rest = lay(lengths[order], self._length, seed)
            own = order[chosen]
            starts += row_starts[-1] * self._length
            parts.append((starts, narrowed(first + own), narrowed(lengths[own]), is_rest))
            kept = table.numbers(first + np.arange(len(lengths)))
            what = shard.size, shard.fingerprint, (kept - kept[:1]).tobytes(), lengths.tobytes()
            digests.append(digest(*what) if rows else "")
            row_starts.append(row_starts[-1] + rows)
            first += len(lengths)
        arrays: list[Any] = [*map(np.concatenate, zip(*parts, strict=True)), np.array(row_starts)]
        arrays.append(np.array(digests, "S24"))
        return _Layout(*arrays)


# Each of these gives the number of rows, and each piece's start, document and `is_rest`.
# Checkpoints depend on them: like a shuffle, a layout never changes once released.
_Laid: TypeAlias = tuple[int, Integers, Integers, NDArray[np.bool_]]


def _cut(lengths: Integers, length: int, seed: tuple[int, str]) -> _Laid:
    rows = -(-int(lengths.sum()) // length)
    return rows, lengths.cumsum() - lengths, np.arange(len(lengths)), np.zeros(len(lengths), bool)


def _whole(lengths: Integers, length: int, seed: tuple[int, str]) -> _Laid:
    full_rows, rests = np.divmod(lengths, length)
    (long,), largest_first = full_rows.nonzero(), (-rests).argsort(kind="stable")
    short = largest_first[: np.count_nonzero(rests)]
    places = np.fromiter(_best_fit(rests[short].tolist(), length), np.int64, len(short))
    shared, offsets = np.divmod(places, length)
    # Shuffled, or a shard would go from long documents to short ones.
    heights = np.concatenate([full_rows[long], np.ones(shared.max(initial=-1) + 1, np.int64)])
    order = Permutation(len(heights), "rows", *seed)[np.arange(len(heights))]
    tops = np.empty_like(heights)
    tops[order] = (heights[order].cumsum() - heights[order]) * length
    starts = np.concatenate([tops[: len(long)], tops[len(long) + shared] + offsets])
    pieces = starts.argsort()
    return int(heights.sum()), starts[pieces], np.append(long, short)[pieces], pieces >= len(long)


def _best_fit(sizes: list[int], length: int) -> Iterator[int]:
    """Where on the line each starts, if it goes into the fullest row that has room for it."""
    rooms, ends_by_room, rows = list[int](), defaultdict[int, list[int]](list), 0
    for size in sizes:
        if (at := bisect_left(rooms, size)) == len(rooms):
            room, start, rows = length, rows * length, rows + 1
        else:
            start = ends_by_room[room := rooms[at]].pop()
            if not ends_by_room[room]:
                del rooms[at]
        yield start
        if not ends_by_room[room := room - size]:
            insort(rooms, room)
        ends_by_room[room].append(start + size)


def _padded(values: Integers, filled: Integers, length: int, fill: int) -> Integers:
    if len(values) == len(filled) * length:
        return values
    rows = np.full((len(filled), length), fill)
    for row, end, size in zip(rows, filled.cumsum().tolist(), filled.tolist(), strict=True):
        row[:size] = values[end - size : end]
    return rows.ravel()
