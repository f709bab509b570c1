"""Scanning a tar thousands of entries at a time.

The `Walker` guesses where entries start, without decoding their headers. A member's bytes can look
like headers, so no guess counts until the entry before it is known to end there.

`decode_entries` then decodes the plain ones: files and directories, alone or after one block that
gives a name or times. Entries of any other kind are only marked, for `EntryReader`.
"""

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
    padded,
    parse_number,
)
from indexer.formats.tar.extensions import NO_TIME, decode_extensions, rows_at
from indexer.names import to_text
from indexer.schema import Integers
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
_PAX, _DIRECTORY, _SLASH = b"x5/"

# Octal numbers are decoded eight characters at a time, from these places in a header.
_WORDS = [
    entry.MODE.start,
    entry.CHECKSUM.start,
    *(at for field in (SIZE, entry.MTIME) for at in (field.start, field.stop - 8)),
]
_EACH_BYTE = 0x0101010101010101
# What is left of each word: the digits of the mode and of the checksum, then the first four and the
# last seven of the size and of the time. They are shifted to end in the word's last byte.
_SHIFTS = np.array([8, 16, 32, 8, 32, 8], np.uint64)[:, None]
_TERMINATOR_BITS = np.array([0xDF, 0xDF, 0, 0xDF, 0, 0xDF], np.uint64)[:, None]  # NUL or space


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
    text, count = blocks.reshape(-1), len(places)
    kinds = blocks[places, TYPE]
    is_extended = _GIVES_NAME_OR_TIMES.take(kinds) & (places + _EXTENDED <= stops)
    counts, extended = np.where(is_extended, _EXTENDED, 1), np.flatnonzero(is_extended)
    own_places = places + counts - 1
    # The members' headers, then the extensions'.
    both = blocks.take(np.concatenate([own_places, places[extended]]), axis=0)
    all_modes, all_sizes, all_mtimes = _numbers(both)
    headers, sizes, mtimes = both[:count], all_sizes[:count], all_mtimes[:count]
    name_starts = own_places * BLOCK
    name_stops, has_prefix = name_starts + entry.NAME.stop, headers[:, entry.PREFIX.start] > 0
    if len(extended):
        bodies, is_pax = (places[extended] + 1) * BLOCK, kinds[extended] == _PAX
        given = decode_extensions(text, bodies, all_sizes[count:], is_pax)
        mtimes[extended] = np.where(given.mtimes == NO_TIME, mtimes[extended], given.mtimes)
        if (is_named := given.name_starts > 0).any():
            named = extended[is_named]
            name_starts[named] = given.name_starts[is_named]
            name_stops[named], has_prefix[named] = given.name_stops[is_named], False
    names, last_bytes = _texts(text, name_starts, name_stops)
    if has_prefix.any():
        _add_prefixes(names, headers, has_prefix)
    is_directory = (headers[:, TYPE] == _DIRECTORY) & (sizes == 0)
    lengths = counts * BLOCK
    offsets = starts[:-1] + lengths
    is_plain = (
        (is_directory | _IS_REGULAR.take(headers[:, TYPE]) & (last_bytes != _SLASH))
        & (last_bytes > 0)
        & (np.minimum(sizes, mtimes) >= 0)
        & (offsets + ((sizes + BLOCK - 1) & -BLOCK) == starts[1:])
        & (starts[1:] <= end)
    )
    modes = _mended_modes(all_modes[:count], headers) & 0o777
    modes |= np.where(is_directory, stat.S_IFDIR, stat.S_IFREG)
    numbers = np.array([offsets, sizes, modes, mtimes, lengths])
    return PlainEntries(np.flatnonzero(~is_plain).tolist(), names, numbers)


def _texts(
    text: NDArray[np.uint8], starts: Integers, stops: Integers
) -> tuple[list[str], NDArray[np.uint8]]:
    """Each as far as its stop or its first NUL, and its last byte, which is 0 if it has none."""
    limits, rows = stops - starts, np.arange(len(starts))
    width = int(limits.max()) + 1
    if starts.max() + width > len(text):  # a long name is wider than the last header
        text = np.append(text, np.zeros(width, np.uint8))
    texts = rows_at(text, starts, width)
    texts[rows, limits] = 0
    lengths = (texts == 0).argmax(axis=1)
    width = int(lengths.max()) + 1
    is_kept = np.arange(width, dtype=np.int16) <= lengths.astype(np.int16)[:, None]
    joined = texts[:, :width][is_kept].tobytes()
    return to_text(joined).split("\0")[:-1], texts[rows, np.maximum(lengths - 1, 0)]


def _add_prefixes(
    names: list[str], headers: NDArray[np.uint8], has_prefix: NDArray[np.bool_]
) -> None:
    """Where ustar keeps the start of a long path, other dialects keep other things."""
    is_ustar = (headers[:, MAGIC] == np.frombuffer(entry.POSIX_MAGIC, np.uint8)).all(axis=1)
    if len(rows := np.flatnonzero(has_prefix & is_ustar)):
        field, at = entry.PREFIX, rows * BLOCK
        prefixes, _ = _texts(headers.reshape(-1), at + field.start, at + field.stop)
        for row, prefix in zip(rows.tolist(), prefixes, strict=True):
            names[row] = f"{prefix}/{names[row]}"


def _numbers(headers: NDArray[np.uint8]) -> tuple[Integers, Integers, Integers]:
    """Modes, sizes and times, negative unless they are octal digits and then a NUL or a space.

    A size is also negative if the header fails its checksum.
    """
    words = np.array([headers[:, at : at + 8].view("<u8")[:, 0] for at in _WORDS])
    terminators = words >> (np.uint64(64) - _SHIFTS)
    digits = (words ^ np.uint64(ord("0") * _EACH_BYTE)) << _SHIFTS
    is_bad = digits & np.uint64(0xF8 * _EACH_BYTE) != 0
    is_bad |= terminators & _TERMINATOR_BITS != 0
    for width, mask in ((8, 0x00FF00FF00FF00FF), (16, 0x0000FFFF0000FFFF), (32, 0xFFFFFFFF)):
        # Each number joins the one after it, which halves how many there are.
        digits *= np.uint64((8 ** (width // 8) << width) + 1)
        digits >>= np.uint64(width)
        digits &= np.uint64(mask)
    values = digits.view(np.int64)
    values[is_bad] = -1
    modes, checksums, sizes, size_ends, mtimes, mtime_ends = values
    # Each half's sum fits 16 bits, which add up twice as fast as 32.
    halves = headers.reshape(-1, BLOCK // 2).sum(axis=1, dtype=np.uint16).astype(np.int64)
    own_bytes = headers[:, entry.CHECKSUM] @ np.ones(8, np.float32)
    is_valid = halves[::2] + halves[1::2] - own_bytes + 8 * ord(" ") == checksums
    return modes, np.where(is_valid, sizes << 21 | size_ends, -1), mtimes << 21 | mtime_ends


def _mended_modes(modes: Integers, headers: NDArray[np.uint8]) -> Integers:
    """Old writers pad them with spaces."""
    if len(padded := np.flatnonzero(modes < 0)):
        texts = headers[padded, entry.MODE].view("V8")[:, 0].tolist()
        modes[padded] = list(map(cache(parse_number), texts))
    return modes
