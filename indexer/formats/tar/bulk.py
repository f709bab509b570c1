"""Scanning a tar thousands of entries at a time.

The `Walker` guesses where entries start, without decoding their headers. A member's bytes can look
like headers, so no guess counts until the entry before it is known to end there.

`decode_entries` then decodes the plain ones: regular files, alone or after one block that gives a
name or times. Entries of any other kind are only marked, for `EntryReader`.
"""

import re
import stat
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from indexer.formats.tar import entry
from indexer.formats.tar.entry import (
    BLOCK,
    EXTENSIONS,
    MAGIC,
    SIZE,
    TYPE,
    USTAR,
    clamp_time,
    padded,
    parse_number,
)
from indexer.layout import Integers
from indexer.names import to_text
from indexer.storage.stream import Stream

_FEWEST_BYTES = 6 << 10  # a large member's header, and the small members before it
_MOST_BYTES = 2 << 20
_WORTH_A_SEEK = 16 << 10
_MAGIC_AT, _SIZE_START, _SIZE_STOP = MAGIC.start, SIZE.start, SIZE.stop - 1
_AFTER_MAGIC = BLOCK - _MAGIC_AT - len(USTAR)
_HEADER_BLOCKS = 8  # enough for the extensions of all but very long names
_IS_EXTENSION = np.isin(np.arange(256), list(EXTENSIONS))

_EXTENDED = 3  # blocks: an extension's header, its body, and the member's header
_GIVES_NAME_OR_TIMES = np.isin(np.arange(256), list(b"xL"))
_IS_REGULAR = np.isin(np.arange(256), list(b"0\0"))
# Any other character outweighs all digits. Floats hold 33 bits exactly, and multiply faster.
_OCTAL_DIGITS = np.array([c - 48 if c in b"01234567" else -(2.0**40) for c in range(256)])

UNUSUAL, NO_TIME = -1, -2  # in place of a time

_PAX = ord("x")
_HEAD = 32
_LONE_MTIME_DIGITS = bytes(character in b"0123456789" for character in b"28 mtime=1703500000")
_GNU_NAME = re.compile(rb"([^\0]*[^\0/])\0*")
_PAX_NAME = re.compile(rb"(\d+) path=([^\0\n]*[^\0\n/])\n")
_PAX_TIME = re.compile(rb"(\d\d) ([acm])time=(\d{1,10})(?:\.\d*)?\n")


class Guesses(NamedTuple):
    """Entries, and the blocks that were read to find them. Valid until the next walk."""

    starts: Integers  # in the tar; one more than there are entries
    places: Integers  # of their first blocks in `blocks`
    stops: Integers  # where `blocks` leaves off following the tar, after each place
    blocks: NDArray[np.uint8]

    def first_bytes(self, entry: int) -> bytes:
        return self.blocks[self.places[entry] : self.stops[entry]][:_HEADER_BLOCKS].tobytes()


class Walker:
    """Reads windows of the tar into an arena, through small members and over large ones.

    Headers are found by their magic, which takes no Python for each. Where they have none, and
    once it has misled, they are found by following their sizes.
    """

    def __init__(self, stream: Stream) -> None:
        self._read_into = stream.quick_reader()
        self._arena = bytearray(min(_MOST_BYTES, padded(stream.size)))
        self._blocks = np.frombuffer(self._arena, np.uint8).reshape(-1, BLOCK)
        self._most_bytes, self._trusts_magic = _MOST_BYTES, True

    def walk(self, position: int) -> Guesses | None:
        """The entries from `position`. None if nothing that can be measured starts there."""
        self._read_into(memoryview(self._arena)[:BLOCK], position)
        by_magic = self._trusts_magic and self._arena.startswith(USTAR, _MAGIC_AT)
        followed: list[int] = []
        find_last = self._last_by_magic if by_magic else partial(self._last_by_sizes, followed)
        edges, positions = map(np.array, self._read_windows(position, find_last))
        edges //= BLOCK
        if not len(blocks := self._blocks[: edges[-1]]):
            return None
        headers = _with_magic(blocks) if by_magic else np.unique(followed) // BLOCK
        headers = headers[headers < len(blocks)]
        # A header that comes after an extension is part of the same entry.
        places = headers[np.append(True, ~_IS_EXTENSION[blocks[headers[:-1], TYPE]])]
        windows = edges.searchsorted(places, "right") - 1
        starts = positions[windows] + (places - edges[windows]) * BLOCK
        return Guesses(np.append(starts, positions[-1]), places, edges[windows + 1], blocks)

    def learn(self, *, was_right: bool) -> None:
        """A walk past a wrong guess is wasted, so walks stay short until guesses come right."""
        self._most_bytes = min(4 * self._most_bytes, _MOST_BYTES) if was_right else _FEWEST_BYTES
        self._trusts_magic &= was_right

    def _read_windows(
        self, position: int, find_last: Callable[[int, int], int]
    ) -> tuple[list[int], list[int]]:
        """Where each starts in the arena and in the tar, and then where the next would.

        A window is kept as far as its last header, whose size alone is needed to go on.
        """
        arena, view = self._arena, memoryview(self._arena)[: self._most_bytes]
        used, window = 0, _FEWEST_BYTES
        edges, positions = [used], [position]
        last_seek = longest_run = 0  # of the headers and small members between two seeks
        while (filled := self._read_into(view[used : used + window], position)) >= BLOCK:
            if (last := find_last(used, used + filled)) < used:
                break
            size = _size(arena, last)
            if size >= 0 and arena[last + TYPE] not in EXTENSIONS:
                kept = last + BLOCK - used
                step = kept + padded(size)
            elif last > used or window < _FEWEST_BYTES:
                kept = step = last - used  # a wider window starts with that header
            else:
                break
            edges.append(used := used + kept)
            positions.append(position := position + step)
            if step - filled < _WORTH_A_SEEK:
                window *= 2
                continue
            if used - last_seek > longest_run:
                longest_run = min(used - last_seek, _WORTH_A_SEEK)
            window, last_seek = longest_run, used
        return edges, positions

    def _last_by_magic(self, start: int, stop: int) -> int:
        """The last whole header in this part of the arena; less than `start` if there is none."""
        last = self._arena.rfind(USTAR, start, stop - _AFTER_MAGIC) - _MAGIC_AT
        while last > start and last % BLOCK:
            last = self._arena.rfind(USTAR, start, last + _MAGIC_AT) - _MAGIC_AT
        return last

    def _last_by_sizes(self, followed: list[int], start: int, stop: int) -> int:
        """The same, adding every header on the way to `followed`."""
        last = -1
        while start + BLOCK <= stop and (size := _size(self._arena, start)) >= 0:
            followed.append(last := start)
            start += BLOCK + padded(size)
        return last


def _size(arena: bytearray, header: int) -> int:
    """Negative unless it is plain octal."""
    try:
        return int(arena[header + _SIZE_START : header + _SIZE_STOP], 8)
    except ValueError:
        return -1


def _with_magic(blocks: NDArray[np.uint8]) -> Integers:
    starts = blocks[:, _MAGIC_AT : _MAGIC_AT + 4].view("<u4")[:, 0]
    return np.flatnonzero(starts == int.from_bytes(USTAR[:4], "little"))


class PlainEntries(NamedTuple):
    """Arguments for `Listing.extend`, of no meaning at the positions in `unusual`."""

    unusual: list[int]
    names: list[str]
    numbers: Integers


def decode_entries(guesses: Guesses, end: int) -> PlainEntries:
    """A plain entry is also one that ends where the next is guessed to start."""
    starts, places, stops, blocks = guesses
    kinds = blocks[places, entry.TYPE]
    is_extended = _GIVES_NAME_OR_TIMES.take(kinds) & (places + _EXTENDED <= stops)
    counts, extended = np.where(is_extended, _EXTENDED, 1), np.flatnonzero(is_extended)
    # The members' headers, then the extensions'.
    both = blocks.take(np.concatenate([places + counts - 1, places[extended]]), axis=0)
    all_sizes = np.where(_has_sound_checksum(both), _octal(both, entry.SIZE), -1)
    headers, sizes, lengths = both[: len(places)], all_sizes[: len(places)], counts * BLOCK
    offsets = starts[:-1] + lengths
    names, has_plain_name = _names(headers)
    mtimes = np.full_like(sizes, NO_TIME)
    if len(extended):
        bodies = places[extended] + 1, kinds[extended], all_sizes[len(places) :]
        mtimes[extended], long_names = _decode_extensions(blocks, *bodies)
        for at, name in long_names.items():
            names[extended[at]], has_plain_name[extended[at]] = name, True
    if (is_untimed := mtimes == NO_TIME).any():
        mtimes = np.where(is_untimed, _octal(headers, entry.MTIME), mtimes)
    is_plain = (
        has_plain_name
        & _IS_REGULAR.take(headers[:, entry.TYPE])
        & (np.minimum(sizes, mtimes) >= 0)
        & (offsets + ((sizes + BLOCK - 1) & -BLOCK) == starts[1:])
        & (starts[1:] <= end)
    )
    numbers = np.array([offsets, sizes, _modes(headers) & 0o777 | stat.S_IFREG, mtimes, lengths])
    return PlainEntries(np.flatnonzero(~is_plain).tolist(), names, numbers)


def _names(headers: NDArray[np.uint8]) -> tuple[list[str], NDArray[np.bool_]]:
    """And whether each is a file's whole name."""
    rows = np.arange(len(headers))
    lengths = (headers[:, entry.NAME] == 0).argmax(axis=1)  # 0 for one that fills its field
    texts = headers[:, : lengths.max() + 1].copy()
    texts[rows, lengths] = 0
    is_plain = (
        (lengths > 0)
        & (texts[rows, lengths - 1] != ord("/"))
        & (headers[:, entry.PREFIX.start] == 0)
    )
    joined = texts[np.arange(texts.shape[1]) <= lengths[:, None]].tobytes()
    return to_text(joined).split("\0")[:-1], is_plain


def _has_sound_checksum(headers: NDArray[np.uint8]) -> NDArray[np.bool_]:
    # Each half's sum fits 16 bits, which add up twice as fast as 32.
    halves = headers.reshape(-1, BLOCK // 2).sum(axis=1, dtype=np.uint16).astype(np.int64)
    own_bytes = headers[:, entry.CHECKSUM] @ np.ones(8)
    stored = _octal(headers, slice(entry.CHECKSUM.start, entry.CHECKSUM.stop - 1))
    return np.asarray(halves[::2] + halves[1::2] - own_bytes + 8 * ord(" ") == stored)


def _octal(headers: NDArray[np.uint8], field: slice) -> Integers:
    """A field of octal digits and one terminator; negative where it is anything else."""
    digits = _OCTAL_DIGITS.take(headers[:, field.start : field.stop - 1])
    values = digits @ 8.0 ** np.arange(digits.shape[1] - 1, -1, -1)
    is_number = (values >= 0) & (headers[:, field.stop - 1] | 32 == 32)
    return np.where(is_number, values, -1).astype(np.int64)


def _modes(headers: NDArray[np.uint8]) -> Integers:
    """Old writers pad them with spaces."""
    modes = _octal(headers, entry.MODE)
    if len(padded := np.flatnonzero(modes < 0)):
        texts = headers[padded, entry.MODE].view("S8")[:, 0].tolist()
        modes[padded] = list(map(cache(parse_number), texts))
    return modes


def _decode_extensions(
    blocks: NDArray[np.uint8], places: Integers, kinds: NDArray[np.uint8], sizes: Integers
) -> tuple[Integers, dict[int, str]]:
    """The time in each of the bodies at `places`, and by position the names of those with one."""
    heads = blocks.reshape(-1, _HEAD).take(places * (BLOCK // _HEAD), axis=0)
    # Python's tarfile mostly writes one record, such as "28 mtime=1703500000.1234567\n".
    digits = heads[:, :20] - np.uint8(ord("0"))
    is_lone_mtime = (
        (kinds == _PAX)
        & (sizes > len(_LONE_MTIME_DIGITS))
        & (digits[:, :2] @ np.array([10, 1]) == sizes)
        & (heads[:, 2:9].view("S7")[:, 0] == b" mtime=")
        & ((digits < 10).view("S20")[:, 0] == _LONE_MTIME_DIGITS)
    )
    mtimes = np.where(is_lone_mtime, digits[:, 9:19] @ 10 ** np.arange(9, -1, -1), UNUSUAL)
    others = np.flatnonzero(~is_lone_mtime & (sizes > 0) & (sizes <= BLOCK))
    bodies = blocks[places[others]].view(f"V{BLOCK}")[:, 0].tolist()
    details = others.tolist(), kinds[others].tolist(), sizes[others].tolist()
    names, times = {}, []
    for body, at, kind, size in zip(bodies, *details, strict=True):
        name, mtime = (_pax if kind == _PAX else _gnu)(body[:size])
        times.append(mtime)
        if name:
            names[at] = to_text(name)
    mtimes[others] = times
    return mtimes, names


def _gnu(body: bytes) -> tuple[bytes, int]:
    match = _GNU_NAME.fullmatch(body)
    return (match[1], NO_TIME) if match else (b"", UNUSUAL)


def _pax(body: bytes) -> tuple[bytes, int]:
    name, mtime, position = b"", NO_TIME, 0
    if (match := _PAX_NAME.match(body)) and int(match[1]) == match.end():
        name, position = match[2], match.end()
    while (match := _PAX_TIME.match(body, position)) and int(match[1]) == len(match[0]):
        position = match.end()
        if match[2] == b"m":
            mtime = clamp_time(int(match[3]))
    return (name, mtime) if position == len(body) else (b"", UNUSUAL)
