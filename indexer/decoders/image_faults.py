"""The images that Pillow opens without a word, but does not read as they are stored.

Each format's header tells which these are, before any pixel is decoded.
"""

import re
import struct
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL.ExifTags import Base as Tag
from PIL.ImageFile import ImageFile

Reopen: TypeAlias = Callable[[], ImageFile]

_OTHER_BYTE = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B"}
# libtiff hands over numbers in the machine's byte order, and Pillow swaps these once more.
_AFTER_LIBTIFF = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}
_WHITE_IS_ZERO, _YCBCR = 0, 6
_UNSIGNED, _SIGNED = 1, 2
_PREMULTIPLIED = 1
_IMAGE_DEPTH = 32997


class PillowFault(NamedTuple):
    """How Pillow's pixels would differ from those of a file.

    Attributes:
        effect: What Pillow does, as the rest of a sentence that starts with its name.
        read: Gives the stored pixels, channels last. None if they cannot be had.
        is_rescaling: Whether Pillow still gives the same image, in other numbers.
    """

    effect: str
    read: Callable[[Reopen], NDArray[Any]] | None = None
    is_rescaling: bool = False


def find_fault(image: ImageFile, raw: bytes) -> PillowFault | None:
    """Of an image that is not loaded yet. What can be put right in `image` itself, is."""
    find = _BY_FORMAT.get(image.format or "")
    return find(image, raw) if find else None


def _in_colour(image: ImageFile, _: bytes) -> PillowFault | None:
    if image.mode not in ("RGB", "RGBA"):
        return None
    raw_mode = str(decoder_arguments(image)[0])
    if raw_mode[-4:] not in _OTHER_BYTE:
        return None
    return _shallow("16-bit colour", partial(_deep_colour, raw_mode))


def _shallow(what: str, read: Callable[[Reopen], NDArray[Any]] | None = None) -> PillowFault:
    return PillowFault(f"keeps only 8 bits of {what}", read, is_rescaling=True)


def _deep_colour(raw_mode: str, reopen: Reopen) -> NDArray[Any]:
    """Pillow keeps the high byte of 16-bit colour. Told the other byte order, it keeps the low."""
    if raw_mode.startswith("LA"):
        as_bytes = load_as(reopen(), "RGBA")
        high, low = as_bytes[..., ::2], as_bytes[..., 1::2]
    else:
        high = load_as(reopen(), raw_mode)
        low = load_as(reopen(), raw_mode[:-4] + _OTHER_BYTE[raw_mode[-4:]])
    return high.astype(np.uint16) << 8 | low


def _in_tiff(image: Any, raw: bytes) -> PillowFault | None:
    tags, raw_mode = image.tag_v2, str(decoder_arguments(image)[0])
    bits, kind = tags.get(Tag.BitsPerSample, (1,))[0], tags.get(Tag.SampleFormat, (_UNSIGNED,))[0]
    is_compressed = image.info["compression"] != "raw"
    is_planar = tags.get(Tag.PlanarConfiguration) == 2
    if layout := _misread_tiff_layout(image, bits, is_compressed):
        return PillowFault(f"misreads a TIFF {layout}")
    if is_compressed and raw_mode in _AFTER_LIBTIFF:
        set_raw_mode(image, _AFTER_LIBTIFF[raw_mode])
    if (bits, kind) in ((8, _SIGNED), (32, _UNSIGNED)):
        dtype = np.dtype(np.int8 if kind == _SIGNED else np.uint32)
        return PillowFault(
            f"misreads the sign of a TIFF of {dtype}",
            lambda reopen: np.asarray(reopen()).view(dtype),
        )
    if bits == 16 and len(image.getbands()) > 1:
        if is_planar or not raw_mode.startswith(("RGB;", "RGBA;", "RGBX;")):
            return _shallow("a 16-bit TIFF that is planar, CMYK or has premultiplied alpha")
        return _in_colour(image, raw)
    if image.mode == "RGBA" and tags.get(Tag.ExtraSamples, ())[:1] == (_PREMULTIPLIED,):
        stored = raw_mode.replace("RGBa", "RGBA")
        read = None if is_planar else lambda reopen: load_as(reopen(), stored)
        return PillowFault("divides a TIFF's colours by their alpha", read, is_rescaling=True)
    return None


def _misread_tiff_layout(image: Any, bits: int, is_compressed: bool) -> str | None:
    tags = image.tag_v2
    colours = tags.get(Tag.PhotometricInterpretation)
    if tags.get(_IMAGE_DEPTH, 1) != 1:
        return "that is a volume"
    if 0 in (tags.get(Tag.StripOffsets) or tags.get(Tag.TileOffsets) or ()):
        return "that leaves out its empty blocks"
    if colours == _WHITE_IS_ZERO and bits > 8:
        return "of more than 8 bits in which white is zero"
    if colours == _YCBCR and not is_compressed and tags.get(Tag.YCbCrSubSampling) != (1, 1):
        return "of uncompressed, subsampled YCbCr"
    if tags.get(Tag.PlanarConfiguration) != 2:
        return None
    if is_compressed:
        return "of separate grey and alpha planes" if image.mode in ("LA", "PA") else None
    # Pillow takes each uncompressed plane to be laid out as its own memory is.
    is_native = bits == {"1": 1, "I": 32, "F": 32}.get(image.mode, 8) and (
        bits != 32 or tags.prefix == b"II"
    )
    is_plain = colours != _WHITE_IS_ZERO and tags.get(Tag.FillOrder, 1) == 1
    return None if is_native and is_plain else f"of uncompressed {bits}-bit planes"


def _in_netpbm(image: ImageFile, raw: bytes) -> PillowFault | None:
    arguments = decoder_arguments(image)
    if image.mode == "F" or len(arguments) < 2 or arguments[1] == 255:
        return None
    maximum, start = arguments[1], data_offset(image)
    shape = (image.height, image.width, len(image.getbands()))

    def read(_: Reopen) -> NDArray[Any]:
        dtype, count = np.dtype("u1" if maximum < 256 else ">u2"), int(np.prod(shape))
        if raw.startswith((b"P2", b"P3")):  # the numbers are written as text
            numbers = re.sub(rb"#[^\r\n]*", b"", raw[start:]).split()[:count]
            return np.array(list(map(int, numbers)), dtype).reshape(shape)
        return np.frombuffer(raw, dtype, count, start).reshape(shape)

    return PillowFault(f"rescales an image whose maximum is {maximum}", read, is_rescaling=True)


def _in_jpeg_2000(image: ImageFile, raw: bytes) -> PillowFault | None:
    sizes = raw.index(b"\xff\x4f\xff\x51", max(0, raw.find(b"jp2c\xff\x4f"))) + 40
    (count,) = struct.unpack_from(">H", raw, sizes)
    depths = set(raw[sizes + 2 : sizes + 2 + 3 * count : 3])
    bits, is_signed = (max(depths) & 0x7F) + 1, max(depths) >= 0x80
    kept = 16 if image.mode == "I;16" else 8
    if len(depths) > 1 or bits > kept:
        return PillowFault(f"rescales this {bits}-bit JPEG 2000 to {kept} bits", is_rescaling=True)
    if bits == kept and not is_signed:
        return None

    def read(reopen: Reopen) -> NDArray[Any]:
        values: NDArray[Any] = np.asarray(reopen()) >> kept - bits
        return (values - (1 << bits - 1)).view(f"i{kept // 8}") if is_signed else values

    effect = f"rescales a {'signed ' * is_signed}{bits}-bit JPEG 2000"
    return PillowFault(effect, None if image.mode in ("P", "PA", "CMYK") else read, True)


def _in_avif(_: ImageFile, raw: bytes) -> PillowFault | None:
    is_deep = raw[raw.index(b"av1C") + 6] & 0x40  # `high_bitdepth` of the codec's configuration
    return _shallow("a 10-bit or 12-bit AVIF") if is_deep else None


_BY_FORMAT: dict[str, Callable[[Any, bytes], PillowFault | None]] = {
    "PNG": _in_colour,
    "TIFF": _in_tiff,
    "PPM": _in_netpbm,
    "JPEG2000": _in_jpeg_2000,
    "AVIF": _in_avif,
}


# Every use of Pillow's private parts, which is `Image.tile`. Only the arguments that an image holds
# for its decoder tell that 16-bit colour is about to be cut to 8 bits, or can prevent it.


def decoder_arguments(image: ImageFile) -> tuple[Any, ...]:
    """Of an image that is not loaded yet. The first is the raw mode; a PPM's second its maximum."""
    arguments = image.tile[0][3] if image.tile else ""
    return arguments if isinstance(arguments, tuple) and arguments else (arguments,)


def data_offset(image: ImageFile) -> int:
    """Where the header ends, in the file of an image that is not loaded yet."""
    return image.tile[0].offset


def set_raw_mode(image: ImageFile, raw_mode: str) -> None:
    image.tile = [
        tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
        for tile in image.tile
    ]


def load_as(image: ImageFile, raw_mode: str) -> NDArray[np.uint8]:
    """The pixels, if the file held them in another raw mode."""
    set_raw_mode(image, raw_mode)
    return np.asarray(image)
