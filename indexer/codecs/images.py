"""Image files as Pillow images or RGB arrays, and back. It is imported for the first image."""

import io
import struct
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, UnidentifiedImageError

from indexer.codecs.pillow_private import decoder_arguments, load_as
from indexer.codecs.values import Opaque, RawTensor, Saver

# Pillow would also hand PostScript to Ghostscript, whatever the member is called.
_COMMON_FORMATS = ("JPEG", "PNG")
_OTHER_FORMATS = ("WEBP", "BMP", "GIF", "TIFF", "JPEG2000", "PPM", "AVIF")
_OTHER_BYTE = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B"}

# Pillow converts other modes without a word, or fails.
_MODES = {
    "PNG": ("1", "L", "LA", "P", "RGB", "RGBA", "I;16"),
    "JPEG": ("L", "RGB", "CMYK"),
    "TIFF": ("1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "I;16", "I", "F"),
    "PPM": ("1", "L", "RGB", "I;16"),
    "BMP": ("1", "L", "P", "RGB"),
    "WEBP": ("RGB", "RGBA"),
    "JPEG2000": ("L", "RGB", "RGBA"),
    "GIF": ("L", "P"),
}
_OPTIONS: dict[str, dict[str, Any]] = {
    "JPEG": {"quality": 100, "subsampling": 0},
    "WEBP": {"lossless": True, "exact": True},
    "GIF": {"optimize": False},
}
_MODES_THAT_RGB_HOLDS = ("1", "L", "RGB", "I;16", "I", "F")


def to_pillow(raw: bytes) -> Image.Image:
    image = _open(raw)
    image.load()
    return image


def to_array(raw: bytes) -> NDArray[Any]:
    """Three channels first, at the depth that is stored."""
    image = _open(raw)
    arguments = decoder_arguments(image)
    raw_mode = str(arguments[0])
    if image.mode in ("RGB", "RGBA") and raw_mode[-4:] in _OTHER_BYTE:
        return _deep_colour(raw, raw_mode)
    is_colour_ppm = image.format == "PPM" and image.mode == "RGB"
    if is_colour_ppm and len(arguments) > 1 and arguments[1] > 255:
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
    # This imports every plugin, which takes a new worker as long as 20 photos do.
    known = Image.registered_extensions().values()
    try:
        return Image.open(io.BytesIO(raw), formats=[f for f in _OTHER_FORMATS if f in known])
    except UnidentifiedImageError:
        raise ValueError(f"not an image (it starts with {raw[:12]!r})") from None


def _deep_colour(raw: bytes, raw_mode: str) -> NDArray[Any]:
    """Pillow keeps the high byte of 16-bit colour. Told the other byte order, it keeps the low."""
    if raw_mode.startswith("LA"):
        as_bytes = load_as(_open(raw), "RGBA")
        high, low = as_bytes[..., [0, 0, 0]], as_bytes[..., [1, 1, 1]]
    else:
        high = load_as(_open(raw), raw_mode)[..., :3]
        low = load_as(_open(raw), raw_mode[:-4] + _OTHER_BYTE[raw_mode[-4:]])[..., :3]
    return (high.astype(np.uint16) << 8 | low).transpose(2, 0, 1)


def lossless_extension(image: Image.Image) -> str:
    return "png" if image.mode in _MODES["PNG"] else "tiff"


def write(image_format: str, value: Any, saver: Saver) -> bytes:
    """NumPy arrays have their channels last, and tensors first."""
    image = value.value if isinstance(value, Opaque) else value
    if not isinstance(image, Image.Image):
        image = Image.fromarray(_channels_last(image, saver))
    _require_one_frame(image)
    if image.mode not in _MODES.get(image_format, ()):
        raise TypeError(f"an image of mode {image.mode} is not written as {image_format}")
    file = io.BytesIO()
    image.save(file, image_format, **_OPTIONS.get(image_format, {}))
    return file.getvalue()


def exact_pixels(image: Image.Image | bytes) -> NDArray[Any]:
    """What the Dataset would decode, if that is all there is to the image."""
    opened = to_pillow(image) if isinstance(image, bytes) else image
    _require_one_frame(opened)
    is_solid = opened.mode in ("LA", "RGBA") and opened.getchannel("A").getextrema() == (255, 255)
    if not (is_solid or opened.mode in _MODES_THAT_RGB_HOLDS) or "transparency" in opened.info:
        raise TypeError(
            f"as RGB pixels, this image of mode {opened.mode} would lose its palette, inks or "
            "transparency; write it as an array, or to a tar"
        )
    return to_array(image) if isinstance(image, bytes) else pixels_of(image)


def _require_one_frame(image: Image.Image) -> None:
    if getattr(image, "n_frames", 1) > 1:
        raise TypeError("the image would lose all its frames but one; write its bytes to a tar")


def _channels_last(value: Any, saver: Saver) -> NDArray[Any]:
    tensor = saver.typed(value)
    if not isinstance(tensor, RawTensor) or tensor.dtype not in ("uint8", "uint16"):
        raise TypeError("an image is a Pillow image, or an array or tensor of uint8 or uint16")
    array = tensor.array()
    if isinstance(value, RawTensor) and (array.ndim != 3 or len(array) != 3):
        raise TypeError("it would not be read back in its own shape")
    if array.ndim == 3 and not isinstance(value, np.ndarray):
        array = array.transpose(1, 2, 0)
    if array.ndim == 2:
        array = array[..., None]
    if array.ndim != 3 or not array.size or array.shape[2] > 4:
        raise TypeError(
            f"{list(tensor.shape)} is not the shape of an image: an array has its channels last, "
            "and a tensor first"
        )
    # The Dataset gives 16-bit grey as three equal channels.
    is_deep_grey = tensor.dtype == "uint16" and (array == array[..., :1]).all()
    return array[..., 0] if array.shape[2] == 1 or is_deep_grey else array
