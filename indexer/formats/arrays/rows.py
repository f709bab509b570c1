"""Rows of arrays that a library reads. One that is stored plainly is read by its offset."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from indexer.batch import Column, Spans, positions_by_value
from indexer.decoders.dtypes import STORED_DTYPES
from indexer.errors import ShardError
from indexer.formats.base import EPISODE_STARTS, Scan, check_row_count, json_array, json_in
from indexer.schema import Field, Integers, Kind
from indexer.storage.copies import DiskCopy
from indexer.storage.extents import ShardStream

_IN_CHUNKS, _ABSENT = -1, -2  # in place of an offset
_SMALLEST_CACHED_CHUNK = 64 << 10
_LEFT_OUT = "arrays of another length or of a type that is not read, left out"
_EPISODE_ENDS = "meta/episode_ends"  # of a diffusion policy's replay buffer


class Run(NamedTuple):
    """Rows that are in one group, with the path from there of each of its arrays."""

    group: str
    rows: int
    arrays: Mapping[str, Any]


def single_run(
    shard: str, arrays: Mapping[str, Any], by: str | None
) -> tuple[Run, Integers | None]:
    """For a file with no group for each episode; with where its episodes start, if it says."""
    if _EPISODE_ENDS in arrays:
        ends = np.asarray(arrays[_EPISODE_ENDS][:], np.int64)
        if (np.diff(ends, prepend=0) < 0).any():
            raise ShardError(f"{_EPISODE_ENDS} does not ascend", shard=shard)
        own = {name[5:]: array for name, array in arrays.items() if name.startswith("data/")}
        rows = int(ends.max(initial=0))
        for name, array in own.items():
            if array.shape[:1] != (rows,):
                cause = f"data/{name} does not have the episodes' {rows} rows"
                raise ShardError(cause, shard=shard)
        return Run("data/", rows, own), np.append(0, ends[:-1])
    if by is not None:
        if by not in arrays or not arrays[by].shape:
            raise ShardError(f"it has no array {by!r} with rows", shard=shard)
        return Run("", arrays[by].shape[0], arrays), None
    sizes = Counter[int]()
    for array in (array for array in arrays.values() if array.shape):
        sizes[array.shape[0]] += prod(array.shape) * array.dtype.itemsize
    (rows, most), *others = sizes.most_common() or [(0, 0)]
    if others and 10 * others[0][1] > most:  # so these are not mere names or statistics
        one, other = (
            next(n for n in arrays if arrays[n].shape[:1] == (r,)) for r in (rows, others[0][0])
        )
        raise ShardError(
            f"{one} has {rows} rows, but {other} has {others[0][0]}",
            shard=shard,
            remedy=f"Say which are the samples, as with format_options={{'rows': {one!r}}}.",
        )
    return Run("", rows, arrays), None


class Arrays(ABC):
    """An open shard."""

    def __init__(self, stream: ShardStream) -> None:
        self.stream = stream

    @abstractmethod
    def array(self, path: str) -> Any:
        """With `shape`, `dtype` and `chunks`, and giving a NumPy array for a slice."""

    def offset_of(self, array: Any) -> int | None:
        """In the shard, if its values lie there in order."""
        return None

    def field_of(self, name: str, array: Any) -> Field | None:
        path, dtype = tuple(name.split("/")), np.dtype(array.dtype)
        if dtype.name in STORED_DTYPES:
            return Field(path, Kind.NUMBERS, dtype.name, tuple(array.shape[1:]))
        is_text = dtype.kind in "SUTO" and len(array.shape) == 1
        return Field(path, Kind.TEXT) if is_text else None

    def value_of(self, field: Field, stored: Any) -> Any:
        """Of one row of a field that is not numbers."""
        return stored.encode() if isinstance(stored, str) else bytes(stored)

    def scan(self, runs: Sequence[Run], episode_starts: Integers | None) -> Scan:
        starts = np.cumsum([0, *(run.rows for run in runs)])
        check_row_count(self.stream.name, starts[-1])
        scan, offsets, left_out = Scan(int(starts[-1])), dict[Field, Integers](), set()
        for at, (_, rows, arrays) in enumerate(runs):
            for name, array in arrays.items():
                if array.shape[:1] != (rows,) or not (field := self.field_of(name, array)):
                    left_out |= {name} if array.shape and prod(array.shape) else set()
                    continue
                is_plain = field.kind == Kind.NUMBERS and array.dtype == STORED_DTYPES[field.dtype]
                offset = self.offset_of(array) if is_plain else None
                if field not in offsets:
                    offsets[field] = np.full(len(runs), _ABSENT)
                offsets[field][at] = _IN_CHUNKS if offset is None else offset
                scan.fields[field] = (scan.fields.get(field) or 0) + rows
        widths = (prod(f.shape) * STORED_DTYPES[f.dtype].itemsize for f in offsets if f.shape)
        scan.row_bytes = sum(widths)
        scan.oddities += Counter({_LEFT_OUT: len(left_out)})
        scan.arrays = {"starts": starts, "offsets": np.array(list(offsets.values()), np.int64)}
        scan.arrays["groups"] = json_array([run.group for run in runs])
        if episode_starts is not None:
            scan.arrays[EPISODE_STARTS] = episode_starts
        return scan


class ArrayReader:
    """A chunk is decoded once for a batch. One with many rows is decoded once, into the cache."""

    def __init__(self, arrays: Arrays, scan: Scan) -> None:
        self._arrays, self._starts = arrays, scan.arrays["starts"]
        self._groups = json_in(scan.arrays["groups"])
        self._offsets = dict(zip(scan.fields, scan.arrays["offsets"], strict=True))

    def take(self, rows: Integers, fields: Sequence[Field]) -> Iterator[Column]:
        runs = self._starts.searchsorted(rows, "right") - 1
        rows = rows - self._starts[runs]
        for field in fields:
            offsets = self._offsets[field][runs]
            if offsets.min(initial=0) >= 0:
                yield Column(field, _spans(field, offsets, rows))
                continue
            if len(plain := np.flatnonzero(offsets >= 0)):
                yield Column(field, _spans(field, offsets[plain], rows[plain]), plain)
            chunked = np.flatnonzero(offsets == _IN_CHUNKS)
            for run, own in positions_by_value(runs[chunked]):
                path = self._groups[run] + "/".join(field.name)
                yield from self._from_chunks(field, path, rows[chunked[own]], chunked[own])

    def _from_chunks(
        self, field: Field, path: str, rows: Integers, positions: Integers
    ) -> Iterator[Column]:
        array = self._arrays.array(path)
        height = array.chunks[0] if array.chunks else 1
        for chunk, own in positions_by_value(rows // height):
            bounds = chunk * height, min((chunk + 1) * height, array.shape[0])
            places = rows[own] - bounds[0]
            if field.kind == Kind.NUMBERS:
                values: Any = self._numbers(field, path, array, *bounds, places)
            else:
                stored = array[slice(*bounds)]
                values = [self._arrays.value_of(field, stored[at]) for at in places.tolist()]
            yield Column(field, values, positions[own])

    def _numbers(
        self, field: Field, path: str, array: Any, start: int, stop: int, places: Integers
    ) -> NDArray[Any]:
        def decoded() -> NDArray[Any]:
            return np.ascontiguousarray(array[start:stop], dtype)

        dtype, stream = STORED_DTYPES[field.dtype], self._arrays.stream
        width = prod(field.shape) * dtype.itemsize
        if stop - start == 1 or (size := (stop - start) * width) < _SMALLEST_CACHED_CHUNK:
            return decoded()[places]
        key = f"chunk {stream.name!r} {stream.origin.stamp} {path!r} {start}"
        kept = DiskCopy(stream.name, size, lambda: iter([decoded().tobytes()]), key)
        pieces = kept.read_many((places * width).tolist(), [width] * len(places))
        return np.frombuffer(bytearray().join(pieces), dtype).reshape(len(places), *field.shape)


def _spans(field: Field, offsets: Integers, rows: Integers) -> Spans:
    width = prod(field.shape) * STORED_DTYPES[field.dtype].itemsize
    return Spans(offsets + rows * width, np.full(len(rows), width))
