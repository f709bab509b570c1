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
from indexer.formats.tar_entry import BLOCK, clamp_time, parse_number
from indexer.formats.tar_walk import Guesses
from indexer.layout import Integers
from indexer.names import to_text

_EXTENDED = 3  # blocks: an extension's header, its body, and the member's header
_LONGEST_TIMES = 128
_ONLY_TIMES = re.compile(
    rb"(?:\d\d [ac]time=[\d.]+\n)*\d\d mtime=(\d{1,10})(?:\.\d*)?\n(?:\d\d [ac]time=[\d.]+\n)*"
)
_LONE_MTIME_DIGITS = bytes(character in b"0123456789" for character in b"28 mtime=1703500000")
_PAX = ord("x")
_IS_REGULAR = np.isin(np.arange(256), list(b"0\0"))
# Any other character outweighs all digits. Floats hold 33 bits exactly, and multiply faster.
_OCTAL_DIGITS = np.array([c - 48 if c in b"01234567" else -(2.0**40) for c in range(256)])


class Batch(NamedTuple):
    """Arguments for `Listing.extend`, of no meaning at the positions in `unusual`."""

    unusual: list[int]
    names: list[str]
    numbers: Integers


def decode(guesses: Guesses, end: int) -> Batch:
    """A plain entry is also one that ends where the next is guessed to start."""
    starts, places, stops, blocks = guesses
    is_extended = (blocks[places, tar_entry.TYPE] == _PAX) & (places + _EXTENDED <= stops)
    counts, extended = np.where(is_extended, _EXTENDED, 1), np.flatnonzero(is_extended)
    # The members' headers, then the extensions'.
    both = blocks.take(np.concatenate([places + counts - 1, places[extended]]), axis=0)
    all_sizes = np.where(_has_sound_checksum(both), _octal(both, tar_entry.SIZE), -1)
    headers, sizes, lengths = both[: len(places)], all_sizes[: len(places)], counts * BLOCK
    offsets = starts[:-1] + lengths
    names, has_plain_name = _names(headers)
    modes = _or_parsed(_octal(headers, tar_entry.MODE), headers, tar_entry.MODE, parse_number)
    is_all_extended = len(extended) == len(places)
    mtimes = np.empty_like(sizes) if is_all_extended else _octal(headers, tar_entry.MTIME)
    if len(extended):
        mtimes[extended] = _pax_mtimes(blocks, places[extended] + 1, all_sizes[len(places) :])
    is_plain = (
        has_plain_name
        & _IS_REGULAR.take(headers[:, tar_entry.TYPE])
        & (np.minimum(sizes, mtimes) >= 0)
        & (offsets + ((sizes + BLOCK - 1) & -BLOCK) == starts[1:])
        & (starts[1:] <= end)
    )
    numbers = np.array([offsets, sizes, modes & 0o777 | stat.S_IFREG, mtimes, lengths])
    return Batch(np.flatnonzero(~is_plain).tolist(), names, numbers)


def _names(headers: NDArray[np.uint8]) -> tuple[list[str], NDArray[np.bool_]]:
    """And whether each is a file's whole name."""
    rows = np.arange(len(headers))
    lengths = (headers[:, tar_entry.NAME] == 0).argmax(axis=1)  # 0 for one that fills its field
    texts = headers[:, : lengths.max() + 1].copy()
    texts[rows, lengths] = 0
    is_plain = (
        (lengths > 0)
        & (texts[rows, lengths - 1] != ord("/"))
        & (headers[:, tar_entry.PREFIX.start] == 0)
    )
    joined = texts[np.arange(texts.shape[1]) <= lengths[:, None]].tobytes()
    return to_text(joined).split("\0")[:-1], is_plain


def _pax_mtimes(blocks: NDArray[np.uint8], places: Integers, sizes: Integers) -> Integers:
    """The time in the body of each extension, or -1 where it holds anything but times."""
    bodies = blocks.reshape(-1, _LONGEST_TIMES).take(places * (BLOCK // _LONGEST_TIMES), axis=0)
    # Python's tarfile writes one record, such as "28 mtime=1703500000.1234567\n".
    digits = bodies[:, :20] - np.uint8(ord("0"))
    is_lone_mtime = (
        (digits[:, :2] @ np.array([10, 1]) == sizes)
        & (bodies[:, 2:9].view("S7")[:, 0] == b" mtime=")
        & ((digits[:, :20] < 10).view("S20")[:, 0] == _LONE_MTIME_DIGITS)
    )
    mtimes = np.where(is_lone_mtime, digits[:, 9:19] @ 10 ** np.arange(9, -1, -1), -1)
    mtimes = _or_parsed(mtimes, bodies, slice(0, _LONGEST_TIMES), _body_mtime)
    return np.where((sizes > 0) & (sizes < _LONGEST_TIMES), mtimes, -1)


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
    is_number = (values >= 0) & (headers[:, field.stop - 1] | 32 == 32)
    return np.where(is_number, values, -1).astype(np.int64)


def _or_parsed(
    values: Integers, blocks: NDArray[np.uint8], field: slice, parse: Callable[[bytes], int]
) -> Integers:
    """`values`, with each negative one worked out from its field the slow way."""
    if len(missing := np.flatnonzero(values < 0)):
        texts = blocks[missing, field].view(f"S{field.stop - field.start}")[:, 0].tolist()
        parsed = {text: parse(text) for text in set(texts)}
        values[missing] = list(map(parsed.__getitem__, texts))
    return values
