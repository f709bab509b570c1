"""Image files as Pillow images or RGB arrays. It is imported for the first image."""

import io
import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import IO, Any, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from indexer.content import Content, ContentFile, peek
from indexer.decoders.base import DecodeOptions
from indexer.decoders.image_faults import PillowFault, data_offset, decoder_arguments, find_fault
from indexer.schema import Field, Kind

Warn: TypeAlias = Callable[[str], None]  # is told what a result leaves out of its file
_Result = TypeVar("_Result")

# Pillow would also hand PostScript to Ghostscript, whatever the member is called.
_COMMON_FORMATS = ("JPEG", "PNG")
_OTHER_FORMATS = ("WEBP", "BMP", "GIF", "TIFF", "JPEG2000", "PPM", "AVIF")
_JPEG_SIGNATURE = b"\xff\xd8\xff"
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_METADATA = (b"iCCP", b"tEXt", b"zTXt", b"iTXt")
_STRETCHED_GREYS = {"L;2": 85, "L;4": 17}  # what Pillow multiplies them by, to fill 8 bits
_HEADER_BUFFER = 1024
_ALPHA_LEFT_OUT = "some images have an alpha channel or a fourth band, which is left out"


class OpenImage:
    """An image of which only the header has been read. Its pixels can be asked for once.

    Attributes:
        image: Pillow's, which is not loaded yet.
        raw: Its file, or nothing if it was made from pixels.
        is_turned: Whether its EXIF orientation applies unasked, as `datasets` has it for `Image`.
    """

    def __init__(self, source: bytes | Image.Image, field: Field, options: DecodeOptions) -> None:
        self.warn: Warn = partial(options.warn, field)
        self._form, self.is_turned = options.images, field.kind == Kind.MEDIA
        self.raw = source if isinstance(source, bytes) else b""
        self.image: Any = source
        if isinstance(source, bytes):
            self.image = self._despite_metadata(lambda: _open(self.raw))

    def as_wanted(self) -> Any:
        """In the form that the options ask for."""
        if self._form == "open":
            return self
        found: Any = self._despite_metadata(self._pillow if self._form == "pil" else self._pixels)
        if not self.is_turned or not any(turn := orientation_of(self.image, self.warn)):
            return found
        return ImageOps.exif_transpose(found) if self._form == "pil" else turn.applied(found)

    @property
    def is_plain_jpeg(self) -> bool:
        """Whether it is a JPEG in colour or grey, and not in inks."""
        return self.raw.startswith(_JPEG_SIGNATURE) and self.image.mode in ("RGB", "L")

    def warn_of_frames(self) -> None:
        _warn_of_frames(self.image, self.warn)

    def shown(self) -> NDArray[Any]:
        """Three channels first, with values that fill the range of their dtype."""
        return self._despite_metadata(self._shown)

    def _pillow(self) -> Image.Image:
        fault = find_fault(self.image, self.raw)
        if fault and not fault.is_rescaling:
            raise ValueError(f"Pillow {fault.effect}")
        left_out = _left_out_by_pillow(self.image, self.raw)
        self.image.load()
        if fault:
            self.warn(f"Pillow {fault.effect}")
        if left_out:
            self.warn(left_out)
        return cast(Image.Image, self.image)

    def _pixels(self) -> NDArray[Any]:
        fault = find_fault(self.image, self.raw)
        return _exact_array(self.image, fault, self.raw, self.warn, self._form == "stored")

    def _shown(self) -> NDArray[Any]:
        fault = find_fault(self.image, self.raw)
        # In any case, for its errors and warnings.
        pixels = _exact_array(self.image, fault, self.raw, self.warn)
        return _array_by_pillow(self.image, self.warn) if fault and fault.is_rescaling else pixels

    def _despite_metadata(self, read: Callable[[], _Result]) -> _Result:
        """Pillow refuses a PNG whose colour profile or text is over 1 MiB. Pixels need neither."""
        try:
            return read()
        except ValueError:
            if not self.raw.startswith(_PNG_SIGNATURE):
                raise
        self.raw = _without_metadata(self.raw)
        self.image = _open(self.raw)
        return read()


def size_of(content: Content) -> tuple[int, int]:
    """Width and height, from the header alone."""
    head = peek(content, 0, 33)
    # Pillow would read a PNG's metadata, which it may refuse, and all of a WebP.
    if head.startswith(_PNG_SIGNATURE) and zlib.crc32(head[12:29]).to_bytes(4) == head[29:]:
        return int.from_bytes(head[16:20]), int.from_bytes(head[20:24])
    if head[8:12] == b"WEBP" and len(head) >= 30 and (size := _webp_size(head)):
        return size
    with ContentFile(content) as file:
        return _open_file(io.BufferedReader(file, _HEADER_BUFFER), head).size


def upright_size_of(content: Content) -> tuple[int, int]:
    """Once its EXIF orientation is applied."""
    width, height = size_of(content)
    with ContentFile(content) as file, suppress(ValueError):  # metadata that Pillow refuses
        image = _open_file(io.BufferedReader(file, _HEADER_BUFFER), peek(content, 0, 33))
        needs_pixels = image.format == "PNG" and "exif" not in image.info  # to look any further
        if not needs_pixels and orientation_of(image, lambda _: None).transposes:
            return height, width
    return width, height


def _webp_size(head: bytes) -> tuple[int, int] | None:
    def bits(start: int, width: int) -> int:
        return int.from_bytes(head, "little") >> start & (1 << width) - 1

    if head[12:16] == b"VP8 " and head[23:26] == b"\x9d\x01\x2a":
        return bits(208, 14), bits(224, 14)
    if head[12:16] == b"VP8L" and head[20] == 0x2F:
        return bits(168, 14) + 1, bits(182, 14) + 1
    return (bits(192, 24) + 1, bits(216, 24) + 1) if head[12:16] == b"VP8X" else None


def _exact_array(
    image: Image.Image,
    fault: PillowFault | None,
    raw: bytes,
    warn: Warn,
    keeps_channels: bool = False,
) -> NDArray[Any]:
    left_out = _left_out_by_pillow(image, raw)
    if not fault:
        pixels = _array_by_pillow(image, warn, keeps_channels)
    elif fault.read:
        stored = fault.read(partial(_open, raw))
        pixels = _channels_first(stored) if keeps_channels else _three_channels(stored, warn)
    else:
        raise ValueError(f"Pillow {fault.effect}")
    if left_out:
        warn(left_out)
    _warn_of_frames(image, warn)
    return pixels


def _array_by_pillow(image: Image.Image, warn: Warn, keeps_channels: bool = False) -> NDArray[Any]:
    pixels = _own_channels(image) if keeps_channels else pixels_of(image, warn)
    is_held_in_32_bits = image.mode == "I" and image.format not in ("TIFF", None)
    return pixels.astype(np.uint16) if is_held_in_32_bits else pixels


def _warn_of_frames(image: Image.Image, warn: Warn) -> None:
    if getattr(image, "is_animated", False):
        warn("some images have several pages or frames, of which only the first is read")


def pixels_of(image: Image.Image, warn: Warn) -> NDArray[Any]:
    if image.mode.startswith(("I", "F")):
        return _three_channels(np.asarray(image), warn)
    if image.mode in ("P", "PA"):
        # Going straight to RGB warns if there is transparency.
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    if image.mode in ("LA", "RGBA") and not _is_solid(image):
        warn(_ALPHA_LEFT_OUT)
    if image.mode not in ("RGB", "RGBA"):
        image = image.convert("RGB")
    colours = np.frombuffer(image.tobytes("raw", "RGB"), np.uint8)
    return colours.reshape(image.height, image.width, 3).transpose(2, 0, 1)


def _own_channels(image: Image.Image) -> NDArray[Any]:
    """Of an image that is not loaded yet."""
    raw_mode = str(decoder_arguments(image)[0]) if isinstance(image, ImageFile.ImageFile) else ""
    pixels = _channels_first(np.asarray(image))
    if image.mode == "1":
        return pixels.view(np.uint8).clip(max=1)
    stretch = _STRETCHED_GREYS.get(raw_mode[:3])
    return pixels // stretch if stretch else pixels


def _channels_first(pixels: NDArray[Any]) -> NDArray[Any]:
    return np.atleast_3d(pixels).transpose(2, 0, 1)


def _is_solid(image: Image.Image) -> bool:
    return bool(np.asarray(image.getchannel("A")).min() == 255)


def _three_channels(pixels: NDArray[Any], warn: Warn) -> NDArray[Any]:
    """From grey or colour, with or without alpha, channels last."""
    channels = _channels_first(pixels)
    if len(channels) in (2, 4):
        if (channels[-1] != np.iinfo(channels.dtype).max).any():
            warn(_ALPHA_LEFT_OUT)
        channels = channels[:-1]
    return channels if len(channels) == 3 else np.broadcast_to(channels, (3, *channels.shape[1:]))


def _left_out_by_pillow(image: Any, raw: bytes) -> str | None:
    """What of the file is not in the image, even if one seeks through its frames."""
    if image.format == "TIFF":
        if image.tag_v2.get(ExifTags.Base.SamplesPerPixel, 1) > (kept := len(image.getbands())):
            return f"some images have more bands than the first {kept}, and those are left out"
        description = str(image.tag_v2.get(ExifTags.Base.ImageDescription))
        if re.match(r"(?s)ImageJ=.*\nimages=(?!1\n)", description) and not image.is_animated:
            return "some images are ImageJ stacks, of which only the first page is read"
    elif image.format == "PPM" and raw.startswith((b"P5", b"P6")):
        values = image.width * image.height * len(image.getbands())
        ends = (data_offset(image) + values * width for width in (1, 2))
        if any(re.match(rb"\s*P[56]\s+\d+\s+\d+\s", raw[end : end + 32]) for end in ends):
            return "some files hold several images, of which only the first is read"
    elif ImageFile.LOAD_TRUNCATED_IMAGES and _lacks_its_end(image.format, raw):
        return "some images are cut short, and are padded because LOAD_TRUNCATED_IMAGES is set"
    return None


def _lacks_its_end(image_format: str, raw: bytes) -> bool:
    if image_format == "JPEG":
        return raw.rfind(b"\xff\xd9") < raw.rfind(b"\xff\xda")  # the end mark; the last scan
    return image_format == "PNG" and raw.rfind(b"IEND") < 0


def _without_metadata(raw: bytes) -> bytes:
    chunks, start = [_PNG_SIGNATURE], len(_PNG_SIGNATURE)
    while start < len(raw):
        end = start + 12 + int.from_bytes(raw[start : start + 4])
        if raw[start + 4 : start + 8] not in _PNG_METADATA:
            chunks.append(raw[start:end])
        start = end
    return b"".join(chunks)


def _open(raw: bytes) -> ImageFile.ImageFile:
    return _open_file(io.BytesIO(raw), raw)


def _open_file(file: IO[bytes], head: bytes) -> ImageFile.ImageFile:
    with suppress(UnidentifiedImageError):
        return Image.open(file, formats=_COMMON_FORMATS)
    # This imports every plugin, which takes a new worker as long as 20 photos do.
    known = Image.registered_extensions().values()
    try:
        return Image.open(file, formats=[f for f in _OTHER_FORMATS if f in known])
    except UnidentifiedImageError:
        cause = (
            f"not an image, or of a kind that Pillow does not read (it starts with {head[:12]!r})"
        )
        raise ValueError(cause) from None


# Which way up an image is, by its EXIF data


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


def orientation_of(image: Image.Image, warn: Warn) -> Orientation:
    if image.format == "TIFF":  # which Pillow has turned already
        return Orientation()
    with suppress(Exception):  # Pillow's parser raises many kinds, and the pixels may be intact
        return _BY_EXIF_VALUE.get(image.getexif().get(ExifTags.Base.Orientation, 1), Orientation())
    warn("some images have EXIF data that cannot be read, and are not turned")
    return Orientation()
