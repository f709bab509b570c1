"""Guessing where a tar's entries start, from the magic in their headers.

A member's bytes can look like headers, so no guess counts until the entry before it is known to
end there.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from indexer.formats.tar_entry import BLOCK, EXTENSIONS, MAGIC, SIZE, TYPE, USTAR, padded
from indexer.layout import Integers
from indexer.storage.stream import Stream

FEWEST_BYTES = 6 << 10  # a large member's header, and the small members before it
MOST_BYTES = 2 << 20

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
    """Reads through small members and seeks over large ones."""

    def __init__(self, stream: Stream) -> None:
        self._read_into = stream.quick_reader()
        self._arena = bytearray(min(MOST_BYTES, padded(stream.size)))
        self._blocks = np.frombuffer(self._arena, np.uint8).reshape(-1, BLOCK)

    def walk(self, position: int, most_bytes: int) -> Guesses | None:
        """The entries from `position`. None if no header with a magic starts there."""
        edges, positions = map(np.array, self._read_windows(position, most_bytes))
        if len(edges) == 1 or not self._arena.startswith(USTAR, _MAGIC_AT):
            return None
        edges //= BLOCK
        blocks = self._blocks[: edges[-1]]
        magics = blocks[:, _MAGIC_AT : _MAGIC_AT + 4].view("<u4")[:, 0]
        headers = np.flatnonzero(magics == int.from_bytes(USTAR[:4], "little"))
        places = headers[np.append(True, ~_IS_EXTENSION[blocks[headers[:-1], TYPE]])]
        windows = edges.searchsorted(places, "right") - 1
        starts = positions[windows] + (places - edges[windows]) * BLOCK
        return Guesses(np.append(starts, positions[-1]), places, edges[windows + 1], blocks)

    def _read_windows(self, position: int, most_bytes: int) -> tuple[list[int], list[int]]:
        """Where each starts in the arena and in the tar, and then where the next would.

        A window is kept as far as its last header, whose size alone is needed to go on.
        """
        arena, view = self._arena, memoryview(self._arena)[:most_bytes]
        used, window = 0, FEWEST_BYTES
        edges, positions = [used], [position]
        last_seek = longest_run = 0  # of the headers and small members between two seeks
        while (filled := self._read_into(view[used : used + window], position)) >= BLOCK:
            last = arena.rfind(USTAR, used, used + filled - _AFTER_MAGIC) - _MAGIC_AT
            while last > used and last % BLOCK:
                last = arena.rfind(USTAR, used, last + _MAGIC_AT) - _MAGIC_AT
            if last < used:
                break
            try:
                size = int(arena[last + _SIZE_START : last + _SIZE_STOP], 8)
            except ValueError:
                size = -1
            if size >= 0 and arena[last + TYPE] not in EXTENSIONS:
                kept = last + BLOCK - used
                step = kept + size + -size % BLOCK
            elif last > used or window < FEWEST_BYTES:
                kept = step = last - used  # the next window starts with it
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
