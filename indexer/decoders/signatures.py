"""The extension for a file that is stored without a name."""

import re

SIGNATURE_BYTES = 36

_BINARY = rb"(?=.{0,24}[\x00-\x08])"  # a byte that no text has is near
_MP3_FRAME = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")

# These go into indexes, so they must not change with a library's version. No ordinary text may
# match, so letters count only beside a binary byte or as a whole line of a header.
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
    "webm": rb"\x1a\x45\xdf\xa3.*webm",
    "mkv": rb"\x1a\x45\xdf\xa3",
    "avi": _BINARY + rb"RIFF....AVI ",
    "pdf": rb"%PDF-[0-9]\.[0-9] *[\r\n]",
}
_ANY = re.compile(
    b"|".join(b"(?P<%s>%s)" % (name.encode(), start) for name, start in _SIGNATURES.items()),
    re.DOTALL,
)


def extension_by_content(head: bytes) -> str | None:
    """`head` is the first `SIGNATURE_BYTES` of an image, a sound, a video or a document."""
    return "mp3" if _MP3_FRAME.match(head) else extension_of_string(head)


def extension_of_string(data: bytes) -> str | None:
    """For bytes that may be no file. An MP3's first frame is too like raw pixels to count."""
    found = _ANY.match(data, 0, SIGNATURE_BYTES)
    return found.lastgroup if found else None
