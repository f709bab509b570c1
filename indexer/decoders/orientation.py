"""Which way up an image is, by its EXIF data."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from numpy.typing import NDArray
from PIL import ExifTags, Image


class Orientation(NamedTuple):
    """What turns stored pixels upright: first the mirrors, and then the transposition."""

    mirrors_rows: bool = False  # the top row goes to the bottom
    mirrors_columns: bool = False
    transposes: bool = False

    def applied(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """A view of pixels that have their channels first."""
        rows, columns = (-1 if mirrors else 1 for mirrors in self[:2])
        pixels = pixels[..., ::rows, ::columns]
        return pixels.swapaxes(-2, -1) if self.transposes else pixels


_BY_EXIF_VALUE = {
    2: Orientation(False, True, False),
    3: Orientation(True, True, False),
    4: Orientation(True, False, False),
    5: Orientation(False, False, True),
    6: Orientation(True, False, True),
    7: Orientation(True, True, True),
    8: Orientation(False, True, True),
}


def orientation_of(image: Image.Image, warn: Callable[[str], None]) -> Orientation:
    if image.format == "TIFF":  # which Pillow has turned already
        return Orientation()
    with suppress(Exception):  # Pillow's parser raises many kinds, and the pixels may be sound
        return _BY_EXIF_VALUE.get(image.getexif().get(ExifTags.Base.Orientation, 1), Orientation())
    warn("some images have EXIF data that cannot be read, and are not turned")
    return Orientation()
