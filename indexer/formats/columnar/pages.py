"""Finding large values in the pages of a Parquet column chunk.

A plain or dictionary page holds each value after its length. Each such value is read as a reader
will read it, and its place is filed under its hash. So the place that is found for one of pyarrow's
values has that value's bytes, whatever the page was meant to hold.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from xxhash import xxh3_128_intdigest

from indexer.errors import DamagedShardError
from indexer.formats.columnar import snappy
from indexer.formats.columnar.snappy import Segment, Segments
from indexer.formats.columnar.thrift import Struct, Thrift
from indexer.storage.stream import Stream

_LENGTH_BYTES = 4
_USUAL_HEADER_BYTES = 1 << 10
_PLAIN, _PLAIN_DICTIONARY = 0, 2
# The fields of a PageHeader.
_STORED_SIZE, _DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 3, 5, 7, 8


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
        self._by_hash: dict[int, list[Segment]] = {}
        # Snappy does not promise that blocks stand alone, nor Parquet that writers agree on pages.
        with suppress(DamagedShardError, ValueError, LookupError, TypeError, RecursionError):
            for page in _plain_pages(stream, offset, offset + size):
                self._add(_HeldPage(stream, page), page, is_snappy and page.is_compressed)

    def of(self, value: memoryview) -> list[Segment] | None:
        return self._by_hash.get(xxh3_128_intdigest(value))

    def _add(self, held: _HeldPage, page: _Page, is_snappy: bool) -> None:
        """A data page may start with levels, which have their length before them as a value has."""
        whole = [snappy.literal(page.offset, page.size)]
        content = Segments(
            held, list(snappy.blocks(held.data, page.offset)) if is_snappy else whole
        )
        data, end = memoryview(content.read(0, content.size)), 0
        while (start := end + _LENGTH_BYTES) <= len(data):
            end = start + int.from_bytes(data[end:start], "little")
            if end <= len(data):
                digest = xxh3_128_intdigest(data[start:end])
                self._by_hash.setdefault(digest, content.segments_of(start, end - start))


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
