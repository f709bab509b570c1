"""Images, audio, video and other bytes, and what their first bytes say they are.

The libraries that read them are slow to import, so their modules wait for the first value.
"""

import re
from collections import deque
from typing import Any

from indexer.content import Content, InMemory, is_content, peek, read_all
from indexer.decoders.base import DecodeOptions, Decoder, Files, Gives, Shape, files_by_type
from indexer.decoders.cameras import Camera
from indexer.decoders.packets import NoVideoError
from indexer.extras import import_extra
from indexer.schema import ANY_BYTES, Field, Kind

_SIGNATURE_BYTES = 36

_BINARY = rb"(?=.{0,24}[\x00-\x08])"  # a byte that no text has is near
_MP3_FRAME = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")

# These name files, so they must not change with a library's version. No ordinary text may match,
# so letters count only beside a binary byte or as a whole line of a header.
_SIGNATURES = {
    "jpg": rb"\xff\xd8\xff",
    "png": rb"\x89PNG",
    "gif": rb"GIF8[79]a" + _BINARY,
    "webp": _BINARY + rb"RIFF....WEBP",
    "bmp": rb"BM....\0\0\0\0",
    "tif": rb"II[*+]\0|MM\0[*+]",
    "avif": rb"\0...ftypavi[fs]",
    "jp2": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "wav": _BINARY + rb"(?:RIFF|RF64)....WAVE",
    "flac": rb"fLaC[\0\x80]",
    "opus": rb"OggS\0.{23}OpusHead",
    "ogg": rb"OggS\0",
    "mp3": rb"ID3[\x02-\x04]\0",
    "aiff": _BINARY + rb"FORM....AIF[FC]",
    "sph": rb"NIST_1A\n +[0-9]+\n",
    "m4a": rb"\0...ftypM4A",
    "mp4": rb"\0...ftyp(?:iso|mp4|avc|M4V|dash)",
    "mov": rb"\0...ftypqt  ",
    "webm": rb"\x1a\x45\xdf\xa3.*webm",
    "mkv": rb"\x1a\x45\xdf\xa3",
    "avi": _BINARY + rb"RIFF....AVI ",
    "pdf": rb"%PDF-[0-9]\.[0-9] *[\r\n]",
}
_ANY = re.compile(
    b"|".join(b"(?P<%s>%s)" % (name.encode(), start) for name, start in _SIGNATURES.items()),
    re.DOTALL,
)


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
        is_image = options.images == "pil" and _extension(value) in _IMAGE.extensions
        return _IMAGE.decode(value, field, options) if is_image else value

    def extension(self, stored: Any, field: Field) -> str | None:
        return _extension(peek(stored, 0, _SIGNATURE_BYTES)) if is_content(stored) else None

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


def extension_by_content(file: Content) -> str | None:
    """Of an image, audio, a video or a document."""
    head = peek(file, 0, _SIGNATURE_BYTES)
    return "mp3" if _MP3_FRAME.match(head) else _extension(head)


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


def _extension(head: bytes) -> str | None:
    """For bytes that may be no file. An MP3's first frame is too like raw pixels to count."""
    found = _ANY.match(head, 0, _SIGNATURE_BYTES)
    return found.lastgroup if found else None
