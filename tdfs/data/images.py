"""Image bytes as Pillow images or as RGB arrays."""

import io
import struct
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, UnidentifiedImageError

EXTENSIONS = frozenset((
    "jpg", "jpeg", "jfif", "png", "webp", "bmp", "gif", "tif", "tiff", "jp2", "avif",
    "ppm", "pgm", "pbm", "pnm", "img", "image",
))  # fmt: skip
# Pillow would also hand PostScript to Ghostscript, whatever the member is called.
_COMMON_FORMATS = ("JPEG", "PNG")
_OTHER_FORMATS = ("WEBP", "BMP", "GIF", "TIFF", "JPEG2000", "PPM", "AVIF")
_OTHER_BYTE = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B"}


def to_pillow(raw: bytes) -> Image.Image:
    image = _open(raw)
    image.load()
    return image


def to_array(raw: bytes) -> NDArray[Any]:
    """Three channels first, at the depth that is stored."""
    image = _open(raw)
    arguments = image.tile[0][3] if image.tile else ""
    raw_mode = str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)
    if image.mode in ("RGB", "RGBA") and raw_mode[-4:] in _OTHER_BYTE:
        return _deep_colour(raw, raw_mode)
    is_colour_ppm = image.format == "PPM" and image.mode == "RGB"
    if is_colour_ppm and isinstance(arguments, tuple) and arguments[1] > 255:
        raise ValueError("Pillow cannot read a 16-bit colour PPM at its full depth")
    pixels = pixels_of(image)
    return pixels.astype(np.uint16) if image.mode == "I" and image.format != "TIFF" else pixels


def pixels_of(image: Image.Image) -> NDArray[Any]:
    if image.mode.startswith(("I", "F")):
        grey = np.asarray(image)
        return np.broadcast_to(grey, (3, *grey.shape))
    if image.mode == "P":
        image = image.convert("RGBA")  # going straight to RGB warns if there is transparency
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB")).transpose(2, 0, 1)


def from_mds_pixels(raw: bytes) -> Image.Image:
    width, height, mode_length = struct.unpack_from("<III", raw)
    mode, pixels = raw[12 : 12 + mode_length].decode(), raw[12 + mode_length :]
    if width * height > 8 * len(pixels):
        raise ValueError(f"{len(pixels)} bytes are too few for {width} x {height} pixels")
    return Image.frombytes(mode, (width, height), pixels)


def _open(raw: bytes) -> ImageFile.ImageFile:
    with suppress(UnidentifiedImageError):
        return Image.open(io.BytesIO(raw), formats=_COMMON_FORMATS)
    Image.init()  # imports every plugin, which takes a new worker as long as 20 photos do
    try:
        return Image.open(io.BytesIO(raw), formats=[f for f in _OTHER_FORMATS if f in Image.OPEN])
    except UnidentifiedImageError:
        raise ValueError(f"not an image (it starts with {raw[:12]!r})") from None


def _deep_colour(raw: bytes, raw_mode: str) -> NDArray[Any]:
    """Pillow keeps the high byte of 16-bit colour. Told the other byte order, it keeps the low."""
    if raw_mode.startswith("LA"):
        as_bytes = _decode_as(raw, "RGBA")
        high, low = as_bytes[..., [0, 0, 0]], as_bytes[..., [1, 1, 1]]
    else:
        high = _decode_as(raw, raw_mode)[..., :3]
        low = _decode_as(raw, raw_mode[:-4] + _OTHER_BYTE[raw_mode[-4:]])[..., :3]
    return (high.astype(np.uint16) << 8 | low).transpose(2, 0, 1)


def _decode_as(raw: bytes, raw_mode: str) -> NDArray[np.uint8]:
    image = _open(raw)
    image.tile = [
        tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
        for tile in image.tile
    ]
    return np.asarray(image)
