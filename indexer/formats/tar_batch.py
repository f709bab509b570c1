"""Decoding the plain entries of a tar thousands at a time.

A plain entry is a regular file, alone or after one block that gives its name or its times, which
is what WebDataset writes. Entries of any other kind are only marked, for `EntryReader`.
"""

import stat
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from indexer.formats import tar_entry, tar_extensions
from indexer.formats.tar_entry import BLOCK, parse_number
from indexer.formats.tar_walk import Guesses
from indexer.layout import Integers
from indexer.names import to_text

_EXTENDED = 3  # blocks: an extension's header, its body, and the member's header
_GIVES_NAME_OR_TIMES = np.isin(np.arange(256), list(b"xL"))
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
    kinds = blocks[places, tar_entry.TYPE]
    is_extended = _GIVES_NAME_OR_TIMES.take(kinds) & (places + _EXTENDED <= stops)
    counts, extended = np.where(is_extended, _EXTENDED, 1), np.flatnonzero(is_extended)
    # The members' headers, then the extensions'.
    both = blocks.take(np.concatenate([places + counts - 1, places[extended]]), axis=0)
    all_sizes = np.where(_has_sound_checksum(both), _octal(both, tar_entry.SIZE), -1)
    headers, sizes, lengths = both[: len(places)], all_sizes[: len(places)], counts * BLOCK
    offsets = starts[:-1] + lengths
    names, has_plain_name = _names(headers)
    mtimes = np.full_like(sizes, tar_extensions.NO_TIME)
    if len(extended):
        bodies = places[extended] + 1, kinds[extended], all_sizes[len(places) :]
        mtimes[extended], long_names = tar_extensions.decode(blocks, *bodies)
        for at, name in long_names.items():
            names[extended[at]], has_plain_name[extended[at]] = name, True
    if (is_untimed := mtimes == tar_extensions.NO_TIME).any():
        mtimes = np.where(is_untimed, _octal(headers, tar_entry.MTIME), mtimes)
    is_plain = (
        has_plain_name
        & _IS_REGULAR.take(headers[:, tar_entry.TYPE])
        & (np.minimum(sizes, mtimes) >= 0)
        & (offsets + ((sizes + BLOCK - 1) & -BLOCK) == starts[1:])
        & (starts[1:] <= end)
    )
    numbers = np.array([offsets, sizes, _modes(headers) & 0o777 | stat.S_IFREG, mtimes, lengths])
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


def _modes(headers: NDArray[np.uint8]) -> Integers:
    """Old writers pad them with spaces."""
    modes = _octal(headers, tar_entry.MODE)
    if len(padded := np.flatnonzero(modes < 0)):
        texts = headers[padded, tar_entry.MODE].view("S8")[:, 0].tolist()
        modes[padded] = list(map(cache(parse_number), texts))
    return modes
