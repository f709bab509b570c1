"""Finding large values in the pages of a Parquet column chunk.

A plain or dictionary page holds each value after its length. Each such value is read as a reader
will read it, and its place is filed under its hash. So the place that is found for one of pyarrow's
values has that value's bytes, whatever the page was meant to hold.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

from xxhash import xxh3_128_intdigest

from indexer.errors import DamagedShardError
from indexer.formats.columnar import snappy
from indexer.formats.columnar.snappy import Fragments, Place
from indexer.storage.stream import Stream

Struct: TypeAlias = dict[int, Any]  # by field number

_TRUE, _FALSE, _BYTE, _DOUBLE, _BINARY, _LIST, _STRUCT = 1, 2, 3, 7, 8, 9, 12
_INTEGERS = (4, 5, 6)
_LONG_LIST = 15  # in place of a length that follows

_LENGTH_BYTES = 4
_USUAL_HEADER_BYTES = 1 << 10
_PLAIN, _PLAIN_DICTIONARY = 0, 2
# The fields of a PageHeader.
_STORED_SIZE, _DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 3, 5, 7, 8


class Thrift:
    """The compact protocol, in which Parquet describes itself.

    pyarrow does not show page headers, and asking it about a column chunk that is damaged or
    encrypted ends the process. This raises `IndexError` if the data ends too soon.
    """

    def __init__(self, data: bytes) -> None:
        self._data, self.position = data, 0

    def struct(self) -> Struct:
        """Its integers, booleans, lists and structs. Any other value is None."""
        fields: Struct = {}
        number = 0
        while head := self._byte():
            number = number + (head >> 4) if head >> 4 else self._integer()
            kind = head & 15
            fields[number] = kind == _TRUE if kind in (_TRUE, _FALSE) else self._value(kind)
        return fields

    def _value(self, kind: int) -> Any:
        if kind in _INTEGERS:
            return self._integer()
        if kind == _STRUCT:
            return self.struct()
        if kind == _LIST:
            head = self._byte()
            length = self._varint() if head >> 4 == _LONG_LIST else head >> 4
            return [self._value(head & 15) for _ in range(length)]
        if kind not in (_TRUE, _FALSE, _BYTE, _DOUBLE, _BINARY):
            raise ValueError(f"its metadata has a field of the unknown type {kind}")
        size = self._varint() if kind == _BINARY else 8 if kind == _DOUBLE else 1
        self.position += size
        if self.position > len(self._data):
            raise IndexError("its metadata ends too soon")
        return None

    def _integer(self) -> int:
        zigzag = self._varint()
        return zigzag >> 1 ^ -(zigzag & 1)

    def _varint(self) -> int:
        number = shift = 0
        while (byte := self._byte()) >= 0x80:
            number, shift = number | (byte & 0x7F) << shift, shift + 7
            if shift > 63:
                raise ValueError("its metadata has a number that is too long")
        return number | byte << shift

    def _byte(self) -> int:
        self.position += 1
        return self._data[self.position - 1]


class _Page(NamedTuple):
    """The part of a page that is compressed, if any of it is."""

    offset: int
    size: int
    is_compressed: bool


class _HeldPage(Stream):
    """A page in memory, at its own offsets."""

    def __init__(self, stream: Stream, page: _Page) -> None:
        self.name, self.size, self._offset = stream.name, page.offset + page.size, page.offset
        self.data = stream.read_within(page.offset, page.size, "a page")

    def read_many(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        starts = (offset - self._offset for offset in offsets)
        return [self.data[at : at + size] for at, size in zip(starts, sizes, strict=True)]


class Places:
    """Where the values of a chunk lie, as far as they can be found."""

    def __init__(self, stream: Stream, offset: int, size: int, *, is_snappy: bool) -> None:
        self._by_hash: dict[int, Place] = {}
        # Snappy does not promise that blocks stand alone, nor Parquet that writers agree on pages.
        with suppress(DamagedShardError, ValueError, LookupError, TypeError, RecursionError):
            for page in _plain_pages(stream, offset, offset + size):
                self._add(_HeldPage(stream, page), page, is_snappy and page.is_compressed)

    def of(self, value: memoryview) -> Place | None:
        return self._by_hash.get(xxh3_128_intdigest(value))

    def _add(self, held: _HeldPage, page: _Page, is_snappy: bool) -> None:
        """A data page may start with levels, which have their length before them as a value has."""
        whole = [snappy.literal(page.offset, page.size)]
        content = Fragments(
            held, list(snappy.blocks(held.data, page.offset)) if is_snappy else whole
        )
        data, end = memoryview(content.read(0, content.size)), 0
        while (start := end + _LENGTH_BYTES) <= len(data):
            end = start + int.from_bytes(data[end:start], "little")
            if end <= len(data):
                digest = xxh3_128_intdigest(data[start:end])
                self._by_hash.setdefault(digest, content.place_of(start, end - start))


def _plain_pages(stream: Stream, offset: int, end: int) -> Iterator[_Page]:
    while offset < end:
        header, offset = _header(stream, offset, end)
        if (size := header[_STORED_SIZE]) < 0:
            raise ValueError("a page has a negative size")
        if page := _plain_page(header, offset, size):
            yield page
        offset += size


def _header(stream: Stream, offset: int, end: int) -> tuple[Struct, int]:
    """With the offset after it. One that quotes a page's least and greatest value may be long."""
    size = _USUAL_HEADER_BYTES
    while True:
        reader = Thrift(stream.read_within(offset, min(size, end - offset), "a page header"))
        try:
            return reader.struct(), offset + reader.position
        except IndexError:
            if size >= end - offset:
                raise
            size *= 16


def _plain_page(header: Struct, offset: int, size: int) -> _Page | None:
    if about := header.get(_DICTIONARY_PAGE):
        return _Page(offset, size, True) if about[2] in (_PLAIN, _PLAIN_DICTIONARY) else None
    if about := header.get(_DATA_PAGE):
        return _Page(offset, size, True) if about[2] == _PLAIN else None
    if (about := header.get(_DATA_PAGE_V2)) and about[4] == _PLAIN:
        levels = about[5] + about[6]  # which are never compressed
        return _Page(offset + levels, size - levels, about.get(7, True))
    return None
