"""Images as 8-bit RGB, for a caller that wants only a box of each, and often at a smaller size."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from indexer.decoders.images import OpenImage
from indexer.decoders.jpeg import decode_jpeg

Warn: TypeAlias = Callable[[str], None]
Pixels: TypeAlias = NDArray[np.uint8]  # [height, width, 3]

_GRAINY_BITS = 2  # a pixel; most large photos take fewer, and noise more even at a low quality


class Orientation(NamedTuple):
    """What turns stored pixels upright: first the mirrors, and then the transposition."""

    mirrors_rows: bool = False  # the top row goes to the bottom
    mirrors_columns: bool = False
    transposes: bool = False


_BY_EXIF_VALUE = {
    2: Orientation(False, True, False),
    3: Orientation(True, True, False),
    4: Orientation(True, False, False),
    5: Orientation(False, False, True),
    6: Orientation(True, False, True),
    7: Orientation(True, True, True),
    8: Orientation(False, True, True),
}


class Picture(NamedTuple):
    """An image whose size, as it is stored, is known, and whose pixels may not be decoded yet.

    `decode(factor, rows)` gives at least the first `rows` rows, and the factor that they have
    been reduced by, which is the one that was asked for or 1.
    """

    height: int
    width: int
    orientation: Orientation
    decode: Callable[[int, int], tuple[Pixels, int]]
    is_grainy: bool = False  # whether its file is so large that the finest detail must be strong


def picture_of(opened: OpenImage, exif: bool) -> Picture:
    """It refuses what the image's own decoder refuses, in the same words."""
    warn = opened.warn
    if not opened.is_plain_jpeg:
        pixels = _as_bytes(opened.shown(), warn)
        orientation = _orientation(opened.image, warn) if exif else Orientation()
        return Picture(pixels.shape[0], pixels.shape[1], orientation, lambda *_: (pixels, 1))

    def decode(factor: int, rows: int) -> tuple[Pixels, int]:
        return decode_jpeg(opened.raw, factor, rows) or (_as_bytes(opened.shown(), warn), 1)

    opened.warn_of_frames()
    width, height = opened.image.size
    orientation = _orientation(opened.image, warn) if exif else Orientation()
    is_grainy = 8 * len(opened.raw) > _GRAINY_BITS * height * width
    return Picture(height, width, orientation, decode, is_grainy)


def _as_bytes(channels: NDArray[Any], warn: Warn) -> Pixels:
    """From any dtype, channels first."""
    if channels.dtype.name == "uint16":
        channels = channels >> 8
    elif channels.dtype != np.uint8:
        warn(f"some images are {channels.dtype.name}, and their values are clipped to 0 to 255")
        channels = np.nan_to_num(channels.astype(np.float32)).clip(0, 255)
    return channels.astype(np.uint8, copy=False).transpose(1, 2, 0)


def _orientation(image: Image.Image, warn: Warn) -> Orientation:
    if image.format == "TIFF":  # which Pillow has turned already
        return Orientation()
    with suppress(Exception):  # Pillow's parser raises many kinds, and the pixels may be sound
        return _BY_EXIF_VALUE.get(image.getexif().get(ExifTags.Base.Orientation, 1), Orientation())
    warn("some images have EXIF data that cannot be read, and are not turned")
    return Orientation()
