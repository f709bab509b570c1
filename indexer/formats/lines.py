"""What the formats of text have in common: rows that are lines, and fields that no schema gives."""

import io
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, compress
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from indexer.batch import Column
from indexer.errors import DecodeError, ShardError, SourceError, stale
from indexer.formats.base import (
    Format,
    Priority,
    ReadRanges,
    RecordReader,
    Scan,
    bounds_of,
    check_row_count,
)
from indexer.limits import MAX_LINE_BYTES
from indexer.schema import EXACT_IN_A_FLOAT, Field, Integers, Kind
from indexer.storage.extents import ShardStream
from indexer.units import format_size

NOT_UTF8 = "its encoding is not UTF-8; save it as UTF-8"
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_BAD_LINES = "lines that cannot be parsed, and are errors when they are read"


class Block(NamedTuple):
    """Some rows with their line endings, and the offset and the first line of each."""

    rows: list[bytes]
    offsets: Integers
    lines: Integers


def split_lines(data: bytes) -> list[bytes]:
    return data.splitlines(keepends=True) if b"\r" in data else io.BytesIO(data).readlines()


class TextFile(NamedTuple):
    """A shard or a table, whose `chunks` are its bytes once they are decompressed."""

    name: str
    chunks: Callable[[], Iterable[bytes]]

    @classmethod
    def of(cls, stream: ShardStream) -> "TextFile":
        return cls(stream.name, lambda: stream.chunks(0, stream.size))

    def blocks(
        self,
        split: Callable[[bytes], list[bytes]] = split_lines,
        is_blank: Callable[[bytes], Any] = bytes.isspace,
        skipped_lines: int = 0,
    ) -> Iterator[Block]:
        """`split` cuts bytes into rows, of which the last may go on in the next chunk."""
        offset, line, held, size, least = 0, 1, list[bytes](), 0, 4
        for chunk in chain(filter(None, self.chunks()), [b""]):
            held.append(chunk)
            if (size := size + len(chunk)) < least and chunk:
                continue
            data = b"".join(held)
            if not offset:
                if b"\0" in data[:4]:
                    raise SourceError(NOT_UTF8, shard=self.name)
                data = data.removeprefix(_BYTE_ORDER_MARK)
                offset = size - len(data)
            if line <= skipped_lines:
                above = split_lines(data)[: -1 if chunk else None][: skipped_lines + 1 - line]
                size = sum(map(len, above))
                data, offset, line = data[size:], offset + size, line + len(above)
            rows = split(data) if line > skipped_lines else [data]
            held = [rows.pop()] if chunk and rows else []
            size = sum(map(len, held))
            least = 2 * size  # so that a long row is not split again for each chunk
            ends = offset + np.cumsum([0, *map(len, rows)])
            counts = [1] * len(rows) if split is split_lines else map(len, map(split_lines, rows))
            lines = line + np.cumsum([0, *counts])
            offset, line = ends.item(-1), lines.item(-1)
            is_kept = ~np.fromiter(map(bool, map(is_blank, rows)), bool, len(rows))
            if is_kept.any():
                yield Block(list(compress(rows, is_kept)), ends[:-1][is_kept], lines[:-1][is_kept])
            if size > MAX_LINE_BYTES:
                cause = f"is over the limit of {format_size(MAX_LINE_BYTES)}, or has an open quote"
                raise SourceError(f"line {line} {cause}", shard=self.name)


class LineScanner:
    """The index keeps each row's offset, and its line if those are not simply counted."""

    def __init__(self, stream: ShardStream) -> None:
        self._stream, self._scan = stream, Scan()
        self._offsets, self._lines = list[NDArray[Any]](), list[NDArray[Any]]()
        self._dtype = np.min_scalar_type(stream.size)
        self._first_failure = ""

    def add(self, block: Block, failures: Mapping[int, str]) -> None:
        """`failures` says why some of its rows cannot be parsed, by their places."""
        self._offsets.append(block.offsets.astype(self._dtype))
        self._lines.append(block.lines.astype(self._dtype))
        self._scan.samples += len(block.rows)
        check_row_count(self._stream.name, self._scan.samples)
        for at, cause in failures.items():
            self._first_failure = self._first_failure or f"line {block.lines[at]}: {cause}"
            self._scan.oddities[_BAD_LINES] += 1

    def finish(self, fields: Mapping[Field, int | None]) -> Scan:
        scan, end = self._scan, np.array([self._stream.size], self._dtype)
        if 2 * scan.oddities[_BAD_LINES] > scan.samples:
            cause = f"most of its lines cannot be parsed, such as {self._first_failure}"
            raise ShardError(cause, shard=self._stream.name)
        scan.fields |= fields
        scan.arrays["offsets"] = np.concatenate([*self._offsets, end])
        if scan.samples:
            lines = np.concatenate(self._lines)
            is_counted = lines.item(-1) - lines.item(0) == len(lines) - 1
            scan.arrays["lines"] = lines[:1] if is_counted else lines
        return scan


class LineReader(RecordReader):
    """A row's bytes reach to the next row, and so may end in blank lines."""

    def __init__(self, stream: ShardStream, scan: Scan) -> None:
        super().__init__(stream)
        self._offsets, self._lines = scan.arrays["offsets"], scan.arrays.get("lines")
        self.fields = frozenset(scan.fields)

    @classmethod
    @abstractmethod
    def parsed(
        cls, readers: Sequence[Self], rows: Integers, data: list[bytes], fields: Sequence[Field]
    ) -> Iterable[list[Any]]:
        """For each field, each row's Python value; or None, also if its shard lacks the field."""

    @classmethod
    def take_together(
        cls, readers: Sequence[Self], rows: Integers, fields: Sequence[Field], read: ReadRanges
    ) -> Iterable[Column]:
        starts, ends = bounds_of([reader._offsets for reader in readers], rows)
        if any(reader.stream.is_copy for reader in set(readers)):
            cls._check_bounds(list(zip(readers, rows.tolist(), strict=True)), starts, ends, read)
        data = read(starts, ends - starts)
        return list(map(_column, fields, cls.parsed(readers, rows, data, fields)))

    def bad_line(self, row: int, cause: str) -> DecodeError:
        assert self._lines is not None
        line = self._lines.item(0) + row if len(self._lines) == 1 else self._lines.item(row)
        return DecodeError(f"line {line}: {cause}", shard=self.stream.name)

    @staticmethod
    def _check_bounds(
        places: Sequence[tuple["LineReader", int]],
        starts: Integers,
        ends: Integers,
        read: ReadRanges,
    ) -> None:
        """A file that only looks like the indexed one may have its lines elsewhere."""
        ones = np.ones(len(places), np.int64)
        around = zip(places, read((starts - 1).clip(0), ones), read(ends - 1, ones), strict=True)
        for (reader, row), before, last in around:
            is_last = row + 2 == len(reader._offsets)
            if (row and before not in b"\r\n") or not (is_last or last in b"\r\n"):
                raise stale(reader.stream.name, f"row {row} is no longer where it was indexed")


class LineFormat(Format):
    """Text beside shards of any other format is as a rule their labels."""

    priority = Priority.LAST
    is_table = True

    @abstractmethod
    def common(self, fields: Collection[Field]) -> Field:
        """The one that holds the values of all these, which have one name."""

    def reconcile(self, fields: Collection[Field]) -> Mapping[Field, Field]:
        """A key that is a value in one shard is one in all, with whatever is below it."""
        paths, alike = {field.path for field in fields}, defaultdict(list)
        for field in fields:
            above = (field.path[:depth] for depth in range(1, len(field.path) + 1))
            alike[next(path for path in above if path in paths)].append(field)
        common = {
            path: self.common(group)
            if all(f.path == path for f in group)
            else Field(path, Kind.VALUE)
            for path, group in alike.items()
        }
        return {field: common[path] for path, group in alike.items() for field in group}


def _column(field: Field, values: list[Any]) -> Column:
    positions = None
    if None in values:
        positions = np.flatnonzero([value is not None for value in values])
        values = [value for value in values if value is not None]
    if field.kind == Kind.TEXT:
        return Column(field, list(map(str.encode, values)), positions)
    if field.kind != Kind.NUMBERS:
        return Column(field, values, positions)
    whole = None if field.shape else _exact_array(values, field.dtype, 1)
    if isinstance(whole, np.ndarray):
        return Column(field, whole, positions)
    return Column(
        field, [_exact_array(v, field.dtype, len(field.shape)) for v in values], positions
    )


def _exact_array(value: Any, dtype: str, dimensions: int) -> Any:
    """Or the value as it is, if it is ragged, holds a null, or has an integer that would round."""
    with suppress(TypeError, ValueError, OverflowError):
        array = np.array(value, dtype)
        if dtype != "int64" and not (dtype == "float64" and _is_plain(array)):
            written = np.array(value, object)
            pairs = zip(written.ravel().tolist(), array.ravel().tolist(), strict=True)
            if any(one != other and one == one for one, other in pairs):
                return value
        return array.reshape(array.shape + (0,) * (dimensions - array.ndim))
    return value


def _is_plain(floats: NDArray[Any]) -> bool:
    """A null would have become NaN."""
    return bool((np.abs(floats) < EXACT_IN_A_FLOAT).all())
