"""Reading a part of raw snappy data.

Snappy's usual compressor starts afresh every 64 KiB, so such a block can be decompressed alone. A
block that would not compress, as most of a JPEG's do not, is one literal and is read where it lies.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from typing import TypeAlias

import pyarrow as pa

from indexer.errors import damaged, reason
from indexer.storage.stream import Stream

# Stored bytes that need no others: their offset and length, the size that they decompress to (0
# if they are not compressed), and the start and size of the part of that which is wanted.
Fragment: TypeAlias = Sequence[int]
_FRAGMENT_NUMBERS = 5
# Of a value: its offset and size if it is stored as it is, or else its fragments end to end.
Place: TypeAlias = tuple[int, ...]

_BLOCK = 64 << 10
_SHORT_LITERALS = 60  # longer ones have their length in the bytes after the tag
_CODEC = pa.Codec("snappy")


def _measure(tag: int) -> tuple[int, int]:
    """The bytes that an element with this tag gives, and those that it takes; 0 if more follows."""
    kind, number = tag & 3, tag >> 2
    if kind == 0:
        return (number + 1, number + 2) if number < _SHORT_LITERALS else (0, 0)
    return (4 + (number & 7), 2) if kind == 1 else (number + 1, 3 if kind == 2 else 5)


_GIVES, _TAKES = zip(*map(_measure, range(256)), strict=True)


def literal(offset: int, size: int) -> Fragment:
    return offset, size, 0, 0, size


def fragments_in(place: Place) -> list[Fragment]:
    return [place[at : at + _FRAGMENT_NUMBERS] for at in range(0, len(place), _FRAGMENT_NUMBERS)]


def blocks(data: bytes, offset: int) -> Iterator[Fragment]:
    """Cuts snappy data that is stored at `offset`. Only reading them shows that the cuts hold."""
    at, end, gives, takes = 0, len(data), _GIVES, _TAKES
    while at < end and data[at] & 0x80:  # the whole length, as a varint
        at += 1
    at += 1
    while at < end:
        start, size, last_literal = at, 0, 0
        while size < _BLOCK and at < end:
            tag = data[at]
            if step := takes[tag]:
                size += gives[tag]
                at += step
            else:
                first = at + 2 + (tag >> 2) - _SHORT_LITERALS
                last_literal = int.from_bytes(data[at + 1 : first], "little") + 1
                size, at = size + last_literal, first + last_literal
        if at > end:
            raise ValueError("snappy data ends too soon")
        if size == last_literal:
            yield literal(offset + at - size, size)
        else:
            yield offset + start, at - start, size, 0, size


class Fragments(Stream):
    """What some fragments of `source` give, end to end."""

    def __init__(self, source: Stream, fragments: Sequence[Fragment]) -> None:
        self._source, self._fragments = source, fragments
        self._starts = list(accumulate([fragment[-1] for fragment in fragments], initial=0))
        self.name, self.size = source.name, self._starts[-1]

    def read_many(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        ranges = list(map(self._fragments_of, offsets, sizes))
        wanted = [fragment for own in ranges for fragment in own]
        stored = iter(self._source.read_many([s[0] for s in wanted], [s[1] for s in wanted]))
        return [
            b"".join([self._part(next(stored), fragment) for fragment in own]) for own in ranges
        ]

    def place_of(self, offset: int, size: int) -> Place:
        place = tuple(chain.from_iterable(self._fragments_of(offset, size)))
        return place[:2] if len(place) == _FRAGMENT_NUMBERS and not place[2] else place

    def _fragments_of(self, offset: int, size: int) -> list[Fragment]:
        """Those that give just this range."""
        found, end = list[Fragment](), offset + size
        number = bisect_right(self._starts, offset) - 1
        while offset < end:
            stored_at, length, whole, start, most = self._fragments[number]
            skipped = offset - self._starts[number]
            size = min(most - skipped, end - offset)
            if whole:
                found.append((stored_at, length, whole, start + skipped, size))
            else:
                found.append(literal(stored_at + skipped, size))
            offset, number = offset + size, number + 1
        return found

    def _part(self, stored: bytes, fragment: Fragment) -> bytes | memoryview:
        offset, _, whole, start, size = fragment
        if not whole:
            return stored
        try:
            block = _CODEC.decompress(_varint(whole) + stored, whole, asbytes=True)
        except (OSError, pa.ArrowException) as error:
            raise damaged(self.name, offset, f"damaged snappy data ({reason(error)})") from None
        return memoryview(block)[start : start + size]


def _varint(number: int) -> bytes:
    return (
        bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
    )
