"""What many extension blocks say, all decoded at once: GNU long names and PAX records.

Positions are those of bytes in `text`, the blocks that a walk has read.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from indexer.formats.tar.entry import BLOCK, LATEST_TIME
from indexer.schema import Integers

UNUSUAL, NO_TIME = -1, -2  # in place of a time

_MOST_RECORDS = 10
_TIME_DIGITS = 10
_POWERS_OF_TEN = 10.0 ** np.arange(_TIME_DIGITS, -1, -1)
_NEWLINE, _DOT, _ZERO = b"\n.0"

# The keys of plain records. Their first two letters tell them apart.
_KEYS = [b"path=", b"mtime=", b"atime=", b"ctime=", b"uid=", b"gid=", b"uname=", b"gname="]
_PATH, _MTIME = 0, 1
_KEY_LENGTHS = np.array(list(map(len, _KEYS)))
_KEY_WORDS = np.array([int.from_bytes(b" " + key, "little") for key in _KEYS])
_KEY_MASKS = (256 << 8 * _KEY_LENGTHS) - 1
_KEY_BY_LETTERS = np.zeros(1 << 16, np.int8)
_KEY_BY_LETTERS[_KEY_WORDS >> 8 & 0xFFFF] = range(len(_KEYS))
# Far more than a block for what is no digit.
_DIGITS = np.array([c - _ZERO if c in b"0123456789" else 1 << 20 for c in range(256)])


class Extensions(NamedTuple):
    """For each block: its time, and where its name is. A name that starts at 0 is none."""

    mtimes: Integers
    name_starts: Integers
    name_stops: Integers


def decode_extensions(
    text: NDArray[np.uint8], starts: Integers, sizes: Integers, is_pax: NDArray[np.bool_]
) -> Extensions:
    """Each body is followed by a header, so reading a little past its end does no harm."""
    stops, fits = starts + sizes, (sizes > 0) & (sizes <= BLOCK)
    is_name = fits & ~is_pax
    found = Extensions(np.where(is_name, NO_TIME, UNUSUAL), starts * is_name, stops * is_name)
    if len(pax := np.flatnonzero(fits & is_pax)):
        for column, values in zip(found, _pax(text, starts[pax], stops[pax]), strict=True):
            column[pax] = values
    return found


def rows_at(text: NDArray[np.uint8], starts: Integers, width: int) -> NDArray[np.uint8]:
    """A matrix of the `width` bytes from each start."""
    at_each_byte = np.ndarray(len(text) - width + 1, f"V{width}", text, strides=[1])
    return at_each_byte[starts].view(np.uint8).reshape(-1, width)


def _pax(text: NDArray[np.uint8], positions: Integers, stops: Integers) -> Extensions:
    """Takes the next record of every body in each round. One that is not plain stays next."""
    word_at = np.ndarray(len(text) - 7, "<i8", text, strides=[1])
    name_starts, name_stops, time_starts, time_stops = np.zeros((4, len(positions)), np.int64)
    for _ in range(_MOST_RECORDS):
        first, second, third = _DIGITS.take(rows_at(text, positions, 3).T)
        lengths, has_three = 10 * first + second, third < 10
        ends = positions + np.where(has_three, 10 * lengths + third, lengths)
        spaces = positions + 2 + has_three
        words = word_at[spaces]
        keys = _KEY_BY_LETTERS.take(words >> 8 & 0xFFFF)
        values = spaces + 1 + _KEY_LENGTHS.take(keys)
        is_plain = (
            (words & _KEY_MASKS.take(keys) == _KEY_WORDS.take(keys))
            & (values < ends)
            & (ends <= stops)
            & (text.take(ends - 1, mode="clip") == _NEWLINE)
        )
        for key, own_starts, own_stops in (
            (_PATH, name_starts, name_stops),
            (_MTIME, time_starts, time_stops),
        ):
            if (is_own := is_plain & (keys == key)).any():
                np.copyto(own_starts, values, where=is_own)
                np.copyto(own_stops, ends - 1, where=is_own)
        positions = np.where(is_plain, ends, positions)
        if not (is_plain & (ends < stops)).any():
            break
    mtimes = np.where(time_starts > 0, _seconds(text, time_starts, time_stops), NO_TIME)
    return Extensions(np.where(positions == stops, mtimes, UNUSUAL), name_starts, name_stops)


def _seconds(text: NDArray[np.uint8], starts: Integers, stops: Integers) -> Integers:
    """The whole part of times such as `1703500000.1234567`."""
    digits = rows_at(text, starts, _TIME_DIGITS + 1) - np.uint8(_ZERO)
    counts = (digits > 9).argmax(axis=1)  # 0 also where there are too many
    with_rest = (np.minimum(digits, 9) @ _POWERS_OF_TEN).astype(np.int64)
    seconds = with_rest // (10 * _POWERS_OF_TEN.take(counts)).astype(np.int64)
    ends = starts + counts
    is_time = (counts > 0) & ((ends == stops) | (text.take(ends) == _DOT))
    return np.where(is_time, np.minimum(seconds, LATEST_TIME), UNUSUAL)
