"""Guessing where a tar's entries start, without decoding their headers.

A member's bytes can look like headers, so no guess counts until the entry before it is known to
end there.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from indexer.formats.tar_entry import BLOCK, EXTENSIONS, MAGIC, SIZE, TYPE, USTAR, padded
from indexer.layout import Integers
from indexer.storage.stream import Stream

_FEWEST_BYTES = 6 << 10  # a large member's header, and the small members before it
_MOST_BYTES = 2 << 20
_WORTH_A_SEEK = 16 << 10
_MAGIC_AT, _SIZE_START, _SIZE_STOP = MAGIC.start, SIZE.start, SIZE.stop - 1
_AFTER_MAGIC = BLOCK - _MAGIC_AT - len(USTAR)
_HEADER_BLOCKS = 8  # enough for the extensions of all but very long names
_IS_EXTENSION = np.isin(np.arange(256), list(EXTENSIONS))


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
