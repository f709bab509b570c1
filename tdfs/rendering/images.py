"""Thumbnails that any browser shows, from image files and from arrays."""

import io
import threading
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from indexer.decoders.base import DecodeOptions
from indexer.decoders.stored_value import StoredValue
from indexer.units import format_size
from tdfs.rendering.panels import MOST_CLASSES, MOST_READ_BYTES, PAGE, Detail, Panel, Thumbnail

Extremes: TypeAlias = tuple[float, float]

_MOST_PIXELS = 50_000_000  # that are decoded; a JPEG is decoded at a fraction of its size
_MANY_PIXELS = 4_000_000
_FEW_PIXELS = 128 * 128  # so few are enlarged, and JPEG's blocks would show
_SHOWN_BY_BROWSERS = ("JPEG", "PNG", "GIF", "WEBP", "BMP", "AVIF")
_RAMP = np.array([(30, 20, 80), (50, 90, 170), (30, 170, 160), (150, 215, 90), (255, 240, 130)])

_one_large_image = threading.Lock()  # at a time, which bounds the memory of a page full of them


def image_panel(stored: StoredValue, detail: Detail) -> Panel:
    """Of an image file, which is `Content`."""
    file, width, height = stored.value, int(stored.measure("width")), int(stored.measure("height"))
    panel = Panel("image", f"{width} \N{MULTIPLICATION SIGN} {height}, {format_size(file.size)}")
    notes: list[str] = []
    is_large = width * height > _MANY_PIXELS or file.size > _MANY_PIXELS
    with _one_large_image if is_large else nullcontext():
        decoded = None
        if file.size <= MOST_READ_BYTES:
            decoded = _decode(stored, width * height, detail.side, notes)
        if decoded is None:
            panel.note = "It is too large to draw."
            return panel
        image, kind, is_exact = decoded
        panel.thumbnails = [thumbnail_of(image, detail.side)]
    panel.label = f"{kind} {panel.label}"
    panel.note = " ".join(notes)
    if is_exact and kind in _SHOWN_BY_BROWSERS and width * height <= _MOST_PIXELS:
        panel.media_type = f"image/{kind.lower()}"
    return panel


def pillow_panel(image: Image.Image, detail: Detail) -> Panel:
    if image.mode.startswith(("I", "F")):
        drawn = from_array(np.asarray(image)[..., None], detail.side)
    else:
        drawn = image.convert("RGBA" if image.has_transparency_data else "RGB")
    label = f"{image.mode} image {image.width} \N{MULTIPLICATION SIGN} {image.height}"
    return Panel("image", label, thumbnails=[thumbnail_of(drawn, detail.side)])


def _decode(
    stored: StoredValue, pixels: int, side: int, notes: list[str]
) -> tuple[Image.Image, str, bool] | None:
    """The image, its format, and whether it has the values that are stored."""
    opened = stored.decode(DecodeOptions(images="open"))
    if opened.is_plain_jpeg:
        jpeg = opened.image
        scale = min(1, side / max(jpeg.size), (_MOST_PIXELS / 4 / pixels) ** 0.5)
        jpeg.draft(None, (max(1, int(jpeg.width * scale)), max(1, int(jpeg.height * scale))))
        jpeg.load()
        with suppress(Exception):  # Pillow's parser raises many kinds, and the pixels are whole
            ImageOps.exif_transpose(jpeg, in_place=True)
        return jpeg, "JPEG", True
    if pixels > _MOST_PIXELS:
        return None
    channels, image = opened.shown(), opened.image
    kind = str(image.format)
    if getattr(image, "is_animated", False) and kind not in _SHOWN_BY_BROWSERS:
        notes.append("The first of its pages is drawn.")
    if channels.dtype != np.uint8:
        notes.append(f"Its {channels.dtype} values are drawn from the least to the greatest.")
        return from_array(channels.transpose(1, 2, 0), side), kind, False
    if image.mode == "L" and 0 < (highest := int(channels.max())) <= MOST_CLASSES:
        notes.append(f"Its values, from 0 to {highest}, are drawn as colours.")
        return from_array(channels[0], side, (0, highest)), kind, False
    if image.has_transparency_data:
        return image.convert("RGBA"), kind, True
    return Image.fromarray(channels.transpose(1, 2, 0)), kind, True


def from_array(values: NDArray[Any], side: int, extremes: Extremes | None = None) -> Image.Image:
    """Channels come last, and a fourth is left out. With none, it is a heat map.

    Values are stretched between `extremes`, by default their own. Bytes are then left as they are.
    """
    values = values[..., :3] if values.ndim == 3 else values
    if values.dtype == np.uint8 and extremes is None:
        return Image.fromarray(values[..., 0] if values.shape[2:] == (1,) else values)
    step = min(max(1, length // (2 * side)) for length in values.shape[:2])
    levels = _stretched(values[::step, ::step], extremes or extremes_of([values]))
    if values.ndim == 3:
        return from_array(levels, side)
    image, stops = Image.fromarray(levels), np.linspace(0, 255, len(_RAMP))
    palette = np.stack([np.interp(range(256), stops, channel) for channel in _RAMP.T], axis=1)
    image.putpalette(palette.astype(np.uint8).tobytes())
    return image.convert("RGB")


def extremes_of(arrays: Iterable[NDArray[Any]]) -> Extremes:
    """The least and the greatest finite value in any of them, or zeros."""
    found = []
    for values in arrays:
        if (where := np.isfinite(values)).any():
            some = values.flat[where.argmax()]
            found += [float(f(values, where=where, initial=some)) for f in (np.min, np.max)]
    return min(found, default=0), max(found, default=0)


def _stretched(values: NDArray[Any], extremes: Extremes) -> NDArray[np.uint8]:
    """A row at a time, to spare memory. An empty mask is dark, and a full one bright."""
    low, high = extremes
    if low == high:
        return np.where(values > 0, np.uint8(255), np.uint8(0))
    levels = np.zeros(values.shape, np.uint8)
    for row, level in zip(values, levels, strict=True):
        level[:] = np.nan_to_num(np.interp(row, (low, high), (0, 255))).round()
    return levels


def thumbnail_of(image: Image.Image, side: int) -> Thumbnail:
    """One that is asked for at more than a page's size loses nothing to compression."""
    image.thumbnail((side, side))
    file = io.BytesIO()
    if image.mode == "RGBA" or image.width * image.height <= _FEW_PIXELS or side > PAGE.side:
        image.save(file, kind := "png", compress_level=1)
    else:
        image.save(file, kind := "jpeg", quality=88)
    return Thumbnail(file.getvalue(), f"image/{kind}", *image.size)
