"""The decoders of images, audio and video, and of bytes that may be any of those.

The libraries that read them are slow to import, so their modules wait for the first value.
"""

import io
from abc import ABC, abstractmethod
from collections import deque
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from indexer.content import Content, InMemory, is_content, peek, read_all
from indexer.decoders.base import DecodeOptions, Decoder, Files, Gives, Shape, files_by_type
from indexer.decoders.signatures import SIGNATURE_BYTES, certain_extension, extension_by_content
from indexer.decoders.video_packets import NoVideoError
from indexer.extras import import_extra
from indexer.schema import ANY_BYTES, Field, Kind


class ImageFile(Decoder):
    """Its content decides how it is read, whatever its extension."""

    name = "image"
    extensions = (
        *("img", "image", "jpg", "jpeg", "jfif", "png", "webp", "bmp", "gif", "tif", "tiff"),
        *("jp2", "avif", "ppm", "pgm", "pbm", "pnm"),
    )
    gives = "image"
    measures = ("width", "height")

    def decode(self, value: bytes, field: Field, options: DecodeOptions) -> Any:
        from indexer.decoders.images import OpenImage

        return OpenImage(value, field, options).as_wanted()

    def measure(self, name: str, stored: Content, field: Field) -> float:
        from indexer.decoders.images import size_of

        return size_of(stored)[self.measures.index(name)]


class AudioFile(Decoder):
    name = "audio"
    extensions = (
        *("wav", "flac", "ogg", "oga", "opus", "mp3", "m4a"),
        *("aif", "aiff", "au", "caf", "w64", "sph"),
    )
    is_default = False
    gives = "audio"
    measures = ("duration", "rate", "channels")

    def __init__(self, rate: int | None = None, mono: bool = False) -> None:
        self._rate, self._mono = rate, mono

    def check_installed(self) -> None:
        import_extra("av", "audio")
        import_extra("soxr", "audio")

    def decode(self, value: bytes, field: Field, options: DecodeOptions) -> Any:
        from indexer.decoders.audio import read_audio

        return read_audio(value, self._rate, self._mono)

    def measure(self, name: str, stored: Content, field: Field) -> float:
        from indexer.decoders.audio import duration, rate_and_channels

        if name == "duration":
            return duration(stored)
        return rate_and_channels(stored)[name == "channels"]


class VideoFile(Decoder):
    """All the frames. The Dataset's `VideoDecoder` takes some."""

    name = "video"
    extensions = ("mp4", "m4v", "mov", "mkv", "webm")
    is_default = False
    gives = "array"
    measures = ("duration", "fps", "frames", "height", "width", "rate", "channels")

    def check_installed(self) -> None:
        import_extra("av", "video")

    def decode(self, value: bytes, field: Field, options: DecodeOptions) -> Any:
        from indexer.decoders.video import Video

        return Video(value).whole()

    def check(self, value: bytes) -> None:
        from indexer.decoders.video import Video

        try:
            video = Video(value)
        except NoVideoError:
            _AUDIO.check(value)
        else:
            deque(video.frames(range(len(video))), 0)

    def measure(self, name: str, stored: Content, field: Field) -> float:
        from indexer.decoders.video import Video

        if name in ("rate", "channels"):
            return _AUDIO.measure(name, stored, field)
        try:
            video = Video(stored)
        except NoVideoError:
            if name != "duration":
                raise
            return _AUDIO.measure(name, stored, field)
        found = video.packets.duration, len(video) / video.packets.duration, len(video), *video.size
        return found[self.measures.index(name)]


_IMAGE, _AUDIO, _VIDEO = ImageFile(), AudioFile(), VideoFile()


class CameraFrame(ABC):
    """A value of the kind `CAMERA`: an image in no file of its own, not yet decoded."""

    @abstractmethod
    def pixels(self) -> NDArray[np.uint8]:
        """RGB, as `[height, width, 3]`."""

    def fetch(self) -> None:  # noqa: B027
        """Reads what `pixels` will need, so that a remote batch can wait for all at once."""


class Decoded(NamedTuple):
    """An image for an `ImageDecoder` to crop, which is RGB already."""

    pixels: NDArray[np.uint8]


class Camera(Decoder):
    name, kinds = "camera", (Kind.CAMERA,)
    gives = "image"
    measures = ("width", "height")
    is_required = True

    def decode(self, value: CameraFrame, field: Field, options: DecodeOptions) -> Any:
        pixels = value.pixels()
        if options.images == "pil":
            from PIL import Image

            return Image.fromarray(pixels)
        return Decoded(pixels) if options.images == "open" else pixels.transpose(2, 0, 1)

    def describe(self, field: Field) -> tuple[str, Shape | None]:
        return "image", None

    def measure(self, name: str, stored: CameraFrame, field: Field) -> float:
        return int(stored.pixels().shape[name == "width"])

    def files(self, stored: CameraFrame, field: Field) -> Files:
        return {".png": InMemory(self.to_bytes(stored, field))}

    def to_bytes(self, value: CameraFrame, field: Field) -> bytes:
        image = self.decode(value, field, DecodeOptions(images="pil"))
        image.save(file := io.BytesIO(), "png", compress_level=1)
        return file.getvalue()


class Bytes(Decoder):
    """Bytes that stay as they are, or lists of them."""

    name = "bytes"
    kinds: tuple[str, ...] = (Kind.BYTES,)
    gives: Gives = "unchanged"
    measures: tuple[str, ...] = _VIDEO.measures  # with those of images and audio

    def for_field(self, field: Field) -> Decoder:
        return _ANY_BYTES if field.dtype == ANY_BYTES else self

    def decode(self, value: bytes, field: Field, options: DecodeOptions) -> Any:
        return value

    def describe(self, field: Field) -> tuple[str, Shape | None]:
        return "bytes", field.shape or None

    def measure(self, name: str, stored: Any, field: Field) -> float:
        if name == "length":
            return len(stored) if isinstance(stored, list) else 1
        if not is_content(stored):
            raise ValueError("it is not one file")
        if name in ("fps", "frames") or extension_by_content(stored) in _VIDEO.extensions:
            return _VIDEO.measure(name, stored, field)
        return (_AUDIO if name in _AUDIO.measures else _IMAGE).measure(name, stored, field)

    def items(self, stored: Any, field: Field) -> list[tuple[Field, Any]] | None:
        return [(field, item) for item in stored] if isinstance(stored, list) else None

    def files(self, stored: Any, field: Field) -> Files:
        if isinstance(stored, list):
            items = enumerate(InMemory(i) if isinstance(i, bytes) else i for i in stored)
            shown = ((n, self.files(item, field)) for n, item in items if item is not None)
            return {f".{n}{ending}": file for n, files in shown for ending, file in files.items()}
        if not is_content(stored):
            return files_by_type(stored)
        return {f".{self.extension(stored, field) or 'bin'}": stored}

    def to_bytes(self, value: Any, field: Field) -> bytes:
        if isinstance(value, list):  # JSON cannot hold bytes
            import msgpack

            return bytes(msgpack.packb(value))
        return super().to_bytes(value, field)


class AnyBytes(Bytes):
    """Strings that may be text, a file or neither, since their format does not say."""

    measures = (*Bytes.measures, "length")

    def decode(self, value: bytes, field: Field, options: DecodeOptions) -> Any:
        is_image = options.images == "pil" and certain_extension(value) in _IMAGE.extensions
        return _IMAGE.decode(value, field, options) if is_image else value

    def extension(self, stored: Any, field: Field) -> str | None:
        return certain_extension(peek(stored, 0, SIGNATURE_BYTES)) if is_content(stored) else None

    def files(self, stored: Any, field: Field) -> Files:
        texts = as_text(stored) if isinstance(stored, list) else None
        return files_by_type(texts) if _is_all_text(texts) else super().files(stored, field)


class Media(Bytes):
    """Files with no names. `dtype` says what they are, and only images are decoded unasked."""

    name = "media"
    kinds = (Kind.MEDIA,)

    def __init__(self, extensions: tuple[str, ...] = (), unknown_extension: str = "bin") -> None:
        self.extensions, self._unknown_extension = extensions, unknown_extension

    def for_field(self, field: Field) -> Decoder:
        return _MEDIA.get(field.dtype, self)

    def describe(self, field: Field) -> tuple[str, Shape | None]:
        return field.dtype, field.shape or None

    def extension(self, stored: Any, field: Field) -> str | None:
        if not is_content(stored):
            return None
        return extension_by_content(stored) or self._unknown_extension


class MediaImages(Media):
    gives = "image"
    measures = _IMAGE.measures

    def decode(self, value: bytes, field: Field, options: DecodeOptions) -> Any:
        return _IMAGE.decode(value, field, options)

    def measure(self, name: str, stored: Any, field: Field) -> float:
        from indexer.decoders.images import upright_size_of

        if not is_content(stored):
            return super().measure(name, stored, field)
        return upright_size_of(stored)[self.measures.index(name)]


_ANY_BYTES = AnyBytes()
_MEDIA = {
    "image": MediaImages(_IMAGE.extensions, "img"),
    "audio": Media((*_AUDIO.extensions, "mp4", "webm")),
    "video": Media(("mp4", "mov", "webm", "mkv", "avi")),
    "pdf": Media(("pdf",), "pdf"),
}
DECODERS = ImageFile, AudioFile, VideoFile, Camera, Bytes, Media


def as_text(value: Any) -> Any:
    """Bytes, or lists of them, as text where they are UTF-8."""
    if isinstance(value, list):
        return list(map(as_text, value))
    raw = read_all(value)
    try:
        return raw.decode() if isinstance(raw, bytes) else raw
    except UnicodeDecodeError:
        return raw


def _is_all_text(value: Any) -> bool:
    return all(map(_is_all_text, value)) if isinstance(value, list) else isinstance(value, str)
