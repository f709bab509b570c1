"""Decoding the plain entries of a tar thousands at a time.

A plain entry is a regular file with a short name, alone or after a PAX record of times, which
is what WebDataset writes. Entries of any other kind are only marked, for `EntryReader`.
"""

import re
import stat
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from indexer.formats import tar_entry
from indexer.formats.tar_entry import BLOCK, clamp_time, padded, parse_number
from indexer.layout import Integers
from indexer.names import to_text
from indexer.storage.stream import Stream

EXTENDED = 3 * BLOCK  # an extension's header, its one block, and the member's header
MOST_BYTES = 2 << 20

_SMALLEST_WINDOW = 6 << 10
_WHOLE_BLOCKS = (1 << 34) - BLOCK  # a mask, which also keeps a damaged size from leading back
_WORTH_A_SEEK = 16 << 10
_ONLY_TIMES = re.compile(
    rb"(?:\d\d [ac]time=[\d.]+\n)*\d\d mtime=(\d{1,10})(?:\.\d*)?\n(?:\d\d [ac]time=[\d.]+\n)*"
)
_LONE_MTIME_DIGITS = bytes(character in b"0123456789" for character in b"28 mtime=1703500000")
_PAX, _REGULAR = b"x0"
_HEADER_LENGTHS = [EXTENDED if kind in b"xL" else BLOCK for kind in range(256)]
# Any other character outweighs all digits. Floats hold 33 bits exactly, and multiply faster.
_OCTAL_DIGITS = np.array([c - 48 if c in b"01234567" else -(2.0**40) for c in range(256)])


class Hops(NamedTuple):
    """Where entries lie, if each is as long as its header says. Valid until the next hop."""

    starts: Integers  # in the tar; one more than there are entries
    places: Integers  # of their first blocks in `blocks`
    blocks: NDArray[np.uint8]

    def first_bytes(self, entry: int) -> bytes:
        return self.blocks[self.places[entry] :][: EXTENDED // BLOCK].tobytes()


class Walker:
    """Follows the chain of sizes, reading through small members and seeking over large ones."""

    def __init__(self, stream: Stream) -> None:
        self._read_into = stream.quick_reader()
        self._arena = bytearray(min(MOST_BYTES, padded(stream.size)))
        self._blocks = np.frombuffer(self._arena, np.uint8).reshape(-1, BLOCK)

    def hop(self, position: int, most_bytes: int) -> Hops:
        """Stops early at anything it cannot measure, which includes the end of the archive."""
        arena, view, lengths = self._arena, memoryview(self._arena)[:most_bytes], _HEADER_LENGTHS
        places: list[int] = []
        window_starts, shifts = [], []  # a shift turns a place in the arena into one in the tar
        used, window, shift = 0, _SMALLEST_WINDOW, 0
        try:
            while (filled := self._read_into(view[used : used + window], position)) >= EXTENDED:
                at, shift = used, position - used
                window_starts.append(used)
                shifts.append(shift)
                used += filled
                last = used - EXTENDED
                while at <= last:
                    places.append(at)
                    at += lengths[arena[at + 156]]
                    at += int(arena[at - 388 : at - 377], 8) + 511 & _WHOLE_BLOCKS
                position = at + shift
                window = 2 * window if at - used < _WORTH_A_SEEK else _SMALLEST_WINDOW
        except ValueError:
            position = places.pop() + shift
        found = np.array(places, np.int64)
        starts = (
            found + np.array(shifts, np.int64)[np.searchsorted(window_starts, found, "right") - 1]
        )
        return Hops(np.append(starts, position), found // BLOCK, self._blocks)


class Batch(NamedTuple):
    """Arguments for `Listing.extend`, of no meaning at the positions in `unusual`."""

    unusual: list[int]
    names: list[str]
    numbers: Integers


def decode(hops: Hops, end: int) -> Batch:
    starts, places, blocks = hops
    lengths = np.array(_HEADER_LENGTHS)[blocks[places, tar_entry.TYPE]]
    headers = blocks[places + lengths // BLOCK - 1]
    sizes = _octal(headers, tar_entry.SIZE)
    offsets = starts[:-1] + lengths
    names, has_plain_name = _names(headers)
    is_plain = (
        has_plain_name
        & _has_sound_checksum(headers)
        & ((headers[:, tar_entry.TYPE] == _REGULAR) | (headers[:, tar_entry.TYPE] == 0))
        & (sizes >= 0)
        & (offsets + sizes + -sizes % BLOCK == starts[1:])
        & (starts[1:] <= end)
    )
    modes = _or_parsed(_octal(headers, tar_entry.MODE), headers, tar_entry.MODE, parse_number)
    extended = np.flatnonzero(lengths == EXTENDED)
    is_all_extended = len(extended) == len(places)
    mtimes = np.empty_like(sizes) if is_all_extended else _octal(headers, tar_entry.MTIME)
    if len(extended):
        mtimes[extended] = _pax_mtimes(blocks, places[extended])
    numbers = np.stack([offsets, sizes, modes & 0o777 | stat.S_IFREG, mtimes, lengths])
    return Batch(np.flatnonzero(~is_plain | (mtimes < 0)).tolist(), names, numbers)


def _names(headers: NDArray[np.uint8]) -> tuple[list[str], NDArray[np.bool_]]:
    """And whether each is a file's whole name."""
    names = _texts(headers, tar_entry.NAME)
    is_plain = headers[:, tar_entry.PREFIX.start] == 0
    joined = b"\0".join([*names, b""])
    if joined.count(0) != len(names) or b"/\0" in joined:
        is_plain &= [0 not in name and not name.endswith(b"/") for name in names]
        joined = b"\0".join([*(name.partition(b"\0")[0] for name in names), b""])
    return to_text(joined).split("\0")[:-1], is_plain


def _pax_mtimes(blocks: NDArray[np.uint8], positions: Integers) -> Integers:
    """The time in each extension, or -1 where it holds anything but times."""
    headers, bodies = blocks[positions], blocks[positions + 1, :128]
    sizes = _octal(headers, tar_entry.SIZE)
    # Python's tarfile writes one record, such as "28 mtime=1703500000.1234567\n".
    digits = bodies[:, :20] - np.uint8(ord("0"))
    is_lone_mtime = (
        (digits[:, :2] @ np.array([10, 1]) == sizes)
        & (bodies[:, 2:9].view("S7")[:, 0] == b" mtime=")
        & ((digits[:, :20] < 10).view("S20")[:, 0] == _LONE_MTIME_DIGITS)
    )
    mtimes = np.where(is_lone_mtime, digits[:, 9:19] @ 10 ** np.arange(9, -1, -1), -1)
    mtimes = _or_parsed(mtimes, bodies, slice(0, 128), _body_mtime)
    fits = (headers[:, tar_entry.TYPE] == _PAX) & (sizes > 0) & (sizes < 128)
    return np.where(fits & _has_sound_checksum(headers), mtimes, -1)


def _body_mtime(body: bytes) -> int:
    match = _ONLY_TIMES.fullmatch(body)
    return clamp_time(int(match[1])) if match else -1


def _has_sound_checksum(headers: NDArray[np.uint8]) -> NDArray[np.bool_]:
    # Each half's sum fits 16 bits, which add up twice as fast as 32.
    halves = headers.reshape(-1, BLOCK // 2).sum(axis=1, dtype=np.uint16).astype(np.int64)
    own_bytes = headers[:, tar_entry.CHECKSUM] @ np.ones(8)
    stored = _octal(headers, slice(tar_entry.CHECKSUM.start, tar_entry.CHECKSUM.stop - 1))
    return np.asarray(halves[::2] + halves[1::2] - own_bytes + 8 * ord(" ") == stored)


def _octal(headers: NDArray[np.uint8], field: slice) -> Integers:
    """A field of octal digits and one terminator; negative where it is anything else."""
    digits = _OCTAL_DIGITS.take(headers[:, field.start : field.stop - 1])
    values = digits @ 8.0 ** np.arange(digits.shape[1] - 1, -1, -1)
    return np.where(headers[:, field.stop - 1] | 32 == 32, values.clip(-1), -1).astype(np.int64)


def _texts(blocks: NDArray[np.uint8], field: slice) -> list[bytes]:
    texts: list[bytes] = blocks[:, field].view(f"S{field.stop - field.start}")[:, 0].tolist()
    return texts


def _or_parsed(
    values: Integers, blocks: NDArray[np.uint8], field: slice, parse: Callable[[bytes], int]
) -> Integers:
    """`values`, with each negative one worked out from its field the slow way."""
    if len(missing := np.flatnonzero(values < 0)):
        texts = _texts(blocks[missing], field)
        parsed = {text: parse(text) for text in set(texts)}
        values[missing] = list(map(parsed.__getitem__, texts))
    return values
