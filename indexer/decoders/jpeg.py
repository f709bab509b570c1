"""Ordinary JPEGs through libjpeg-turbo, at a fraction of their size and with the GIL released.

This never judges a file. Whatever it is unsure of it leaves to Pillow, which decides what is
damaged.
"""

from typing import NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray

_BASELINE, _EXTENDED, _PROGRESSIVE = 0xC0, 0xC1, 0xC2
_HUFFMAN_TABLES, _SCAN = 0xC4, 0xDA
_OTHER_SEGMENTS = frozenset({_HUFFMAN_TABLES, 0xDB, 0xDD, *range(0xE0, 0xF0), 0xFE})
_ALL_COEFFICIENTS = b"\x00\x3f\x00"  # how the header of a sequential scan ends
_WITHIN_A_SCAN = bytes([0, *range(0xD0, 0xD8)])  # after 0xFF: a byte of data, or a restart
_END = b"\xd9"
_CONTEXT_ROWS = 16  # colours are interpolated from the blocks below, too
_NARROWEST_SCALED = 64  # the library takes a size for a scale, and below this several give one size


class _Segments(NamedTuple):
    """Where the two that matter start."""

    frame: int
    data: int  # of the first scan


def decode_jpeg(raw: bytes, factor: int, rows: int) -> tuple[NDArray[np.uint8], int] | None:
    """At least the first `rows` rows as RGB, and the factor, 1 to 8, that they are reduced by."""
    try:
        height, width, _, _ = simplejpeg.decode_jpeg_header(raw)
        if (segments := _find_segments(raw)) is None:
            return None
        factor = factor if width >= _NARROWEST_SCALED else 1
        is_cut = rows + _CONTEXT_ROWS < height and _is_one_whole_scan(raw, segments)
        if is_cut:
            height = rows + _CONTEXT_ROWS
            raw = _with_height(raw, segments, height)
        reduced = -(-height // factor), -(-width // factor)
        # The rows that are left over draw a warning, which `strict` would make an error.
        pixels = simplejpeg.decode_jpeg(
            raw, min_height=reduced[0], min_width=reduced[1], strict=not is_cut
        )
    except (ValueError, LookupError):  # the latter for a subsampling that it has no name for
        return None
    return (pixels, factor) if pixels.shape[:2] == reduced else None


def _find_segments(raw: bytes) -> _Segments | None:
    """None for the rare kinds, such as lossless and arithmetic coding."""
    start, frame = 2, None
    while raw[start] == 0xFF:
        marker, end = raw[start + 1], start + 2 + int.from_bytes(raw[start + 2 : start + 4])
        if marker == _SCAN and frame is not None:
            return _Segments(frame, end)
        if marker in (_BASELINE, _EXTENDED, _PROGRESSIVE):
            frame = start
        elif marker not in _OTHER_SEGMENTS:
            break
        start = end
    return None


def _is_one_whole_scan(raw: bytes, segments: _Segments) -> bool:
    """Whether nothing but pixels lies between the header and the end mark.

    Then the file is not cut short, and the rows that are not decoded hide no cause for an error.
    """
    frame, data = segments
    if raw[frame + 1] == _PROGRESSIVE or raw[data - 3 : data] != _ALL_COEFFICIENTS:
        return False
    scan = np.frombuffer(raw, np.uint8, offset=data)
    markers = scan[np.flatnonzero(scan[:-1] == 0xFF) + 1]
    return markers.tobytes().translate(None, _WITHIN_A_SCAN).startswith(_END)


def _with_height(raw: bytes, segments: _Segments, height: int) -> bytes:
    """The library cannot stop early, so it is told that the image ends there."""
    at, view = segments.frame + 5, memoryview(raw)
    return b"".join([view[:at], height.to_bytes(2), view[at + 2 :]])
