"""What a file's first bytes say that it is: a kind of media, or a Git LFS pointer."""

import re

from indexer.content import Content, peek

SIGNATURE_BYTES = 36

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


def extension_by_content(file: Content) -> str | None:
    """Of an image, audio, a video or a document."""
    head = peek(file, 0, SIGNATURE_BYTES)
    return "mp3" if _MP3_FRAME.match(head) else certain_extension(head)


def certain_extension(head: bytes) -> str | None:
    """For bytes that may be no file. An MP3's first frame is too like raw pixels to count."""
    found = _ANY.match(head, 0, SIGNATURE_BYTES)
    return found.lastgroup if found else None


# Git LFS pointers: the short texts that a clone holds in place of files that it has not pulled

LFS_CAUSE = "a Git LFS pointer, not the data"
LARGEST_POINTER = 1024
USUAL_POINTER_SIZES = range(126, 145)  # one of Git LFS's rare extensions makes it longer


def is_lfs_pointer(raw: bytes) -> bool:
    return len(raw) <= LARGEST_POINTER and raw.startswith(b"version https://git-lfs")


def refuse_pointer(value: object) -> None:
    if isinstance(value, bytes) and is_lfs_pointer(value):
        raise ValueError(f"it is {LFS_CAUSE}; run `git lfs pull` and make the shard again")


def real_failure(error: Exception, raw: object) -> Exception:
    """What to report of a parse that failed: `error`, unless the bytes are a pointer."""
    try:
        refuse_pointer(raw)
    except ValueError as refusal:
        return refusal
    return error
