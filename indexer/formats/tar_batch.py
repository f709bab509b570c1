"""Decoding the plain entries of a tar a thousand at a time.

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
from indexer.formats.tar_entry import BLOCK, clamp_time, parse_number
from indexer.layout import Integers
from indexer.names import to_text
from indexer.storage.stream import Stream

EXTENDED = 3 * BLOCK  # an extension's header, its one block, and the member's header

_SMALLEST_WINDOW = 8 << 10
_LARGEST_WINDOW = 512 << 10
_WORTH_A_SEEK = 16 << 10
_ONLY_TIMES = re.compile(
    rb"(?:\d\d [ac]time=[\d.]+\n)*\d\d mtime=(\d{1,10})(?:\.\d*)?\n(?:\d\d [ac]time=[\d.]+\n)*"
)
_PAX, _LONG_NAME, _REGULAR = b"xL0"


class Hops(NamedTuple):
    """Where entries lie, if each is as long as its header says."""

    starts: list[int]  # one more than there are entries
    headers: list[bytes]  # `BLOCK` or `EXTENDED` bytes each


class Walker:
    """Follows the chain of sizes, reading through small members and seeking over large ones."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._window, self._window_start = b"", 0

    def hop(self, position: int, most: int) -> Hops:
        """Stops early at anything it cannot measure, which includes the end of the archive."""
        starts, headers = [position], []
        window, base, end = self._window, self._window_start, self._stream.size
        for _ in range(most):
            at = position - base
            if at < 0 or at + EXTENDED > len(window):
                if position + EXTENDED > end:
                    break
                window, base, at = self._slide(position), position, 0
            kind = window[at + 156]
            length = EXTENDED if kind == _PAX or kind == _LONG_NAME else BLOCK  # noqa: SIM109
            header = window[at : at + length]
            try:
                size = int(header[-388:-377], 8)
            except ValueError:
                break
            position += length + (size + 511 & -512)
            if size < 0 or position > end:
                break
            starts.append(position)
            headers.append(header)
        return Hops(starts, headers)

    def _slide(self, position: int) -> bytes:
        skipped = position - self._window_start - len(self._window)
        size = 2 * len(self._window) if 0 <= skipped + EXTENDED <= _WORTH_A_SEEK else 0
        size = min(max(size, _SMALLEST_WINDOW), _LARGEST_WINDOW, self._stream.size - position)
        self._window, self._window_start = self._stream.read(position, size), position
        return self._window


class Batch(NamedTuple):
    """Columns of a `Listing`, of no meaning at the positions in `unusual`."""

    unusual: list[int]
    names: list[str]
    offsets: list[int]
    sizes: list[int]
    modes: list[int]
    mtimes: list[int]
    headers: list[int]


def decode(hops: Hops) -> Batch:
    starts = np.array(hops.starts)
    lengths = np.fromiter(map(len, hops.headers), np.int64, len(hops.headers))
    blocks = np.frombuffer(b"".join(hops.headers), np.uint8).reshape(-1, BLOCK)
    last_blocks = np.cumsum(lengths // BLOCK) - 1
    headers = blocks[last_blocks]

    names = _texts(headers, tar_entry.NAME)
    sizes = _octal(headers, tar_entry.SIZE)
    offsets = starts[:-1] + lengths
    is_plain = (
        _has_sound_checksum(headers)
        & ((headers[:, tar_entry.TYPE] == _REGULAR) | (headers[:, tar_entry.TYPE] == 0))
        & (headers[:, tar_entry.PREFIX.start] == 0)
        & (sizes >= 0)
        & (offsets + sizes + -sizes % BLOCK == starts[1:])
    )
    joined = b"\0".join([*names, b""])
    if joined.count(0) != len(names) or b"/\0" in joined:
        is_plain &= [0 not in name and not name.endswith(b"/") for name in names]
        joined = b"\0".join([*(name.partition(b"\0")[0] for name in names), b""])

    mtimes = _each_distinct(_texts(headers, tar_entry.MTIME), _header_mtime)
    extended = np.flatnonzero(lengths == EXTENDED)
    if len(extended):
        mtimes[extended] = _pax_mtimes(blocks, last_blocks[extended] - 2)
        is_plain &= mtimes >= 0
    modes = _each_distinct(_texts(headers, tar_entry.MODE), parse_number) & 0o777 | stat.S_IFREG
    return Batch(
        np.flatnonzero(~is_plain).tolist(),
        to_text(joined).split("\0")[:-1],
        *(column.tolist() for column in (offsets, sizes, modes, mtimes, lengths)),
    )


def _pax_mtimes(blocks: NDArray[np.uint8], positions: Integers) -> Integers:
    """The time in each extension, or -1 where it holds anything but times."""
    headers = blocks[positions]
    sizes = _octal(headers, tar_entry.SIZE)
    fits = (headers[:, tar_entry.TYPE] == _PAX) & (sizes > 0) & (sizes < 128)
    bodies = _texts(blocks[positions + 1, :128], slice(0, 128))
    fits &= _has_sound_checksum(headers) & (sizes == list(map(len, bodies)))
    return np.where(fits, _each_distinct(bodies, _body_mtime), -1)


def _body_mtime(body: bytes) -> int:
    match = _ONLY_TIMES.fullmatch(body)
    return clamp_time(int(match[1])) if match else -1


def _header_mtime(field: bytes) -> int:
    return clamp_time(parse_number(field.ljust(12, b"\0")))


def _has_sound_checksum(headers: NDArray[np.uint8]) -> NDArray[np.bool_]:
    # Two steps, because summing into 16 bits is twice as fast as into 32.
    total = headers.reshape(-1, 2, BLOCK // 2).sum(axis=2, dtype=np.uint16).sum(axis=1, dtype=int)
    total += 8 * ord(" ") - headers[:, tar_entry.CHECKSUM].sum(axis=1, dtype=int)
    stored = _octal(headers, slice(tar_entry.CHECKSUM.start, tar_entry.CHECKSUM.stop - 1))
    return np.asarray(total == stored)


def _octal(headers: NDArray[np.uint8], field: slice) -> Integers:
    """A field of octal digits and one terminator; -1 where it is anything else."""
    digits = headers[:, field.start : field.stop - 1] - np.uint8(ord("0"))
    values = digits @ 8 ** np.arange(digits.shape[1] - 1, -1, -1)
    is_sound = (digits.max(axis=1) < 8) & (headers[:, field.stop - 1] & ~np.uint8(ord(" ")) == 0)
    return np.where(is_sound, values, -1)


def _texts(blocks: NDArray[np.uint8], field: slice) -> list[bytes]:
    texts: list[bytes] = blocks[:, field].view(f"S{field.stop - field.start}")[:, 0].tolist()
    return texts


def _each_distinct(texts: list[bytes], parse: Callable[[bytes], int]) -> Integers:
    parsed = {text: parse(text) for text in set(texts)}
    return np.fromiter(map(parsed.__getitem__, texts), np.int64, len(texts))
