"""Decoding many extended headers at once, where they hold only a name and times."""

import re

import numpy as np
from numpy.typing import NDArray

from indexer.formats.tar_entry import BLOCK, clamp_time
from indexer.layout import Integers
from indexer.names import to_text

UNUSUAL, NO_TIME = -1, -2  # in place of a time

_PAX = ord("x")
_HEAD = 32
_LONE_MTIME_DIGITS = bytes(character in b"0123456789" for character in b"28 mtime=1703500000")
_GNU_NAME = re.compile(rb"([^\0]*[^\0/])\0*")
_PAX_NAME = re.compile(rb"(\d+) path=([^\0\n]*[^\0\n/])\n")
_PAX_TIME = re.compile(rb"(\d\d) ([acm])time=(\d{1,10})(?:\.\d*)?\n")


def decode(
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
