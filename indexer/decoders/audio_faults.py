"""The damage that libsndfile passes over: it reads a file that is cut short as a shorter one.

Each container says somewhere how much it holds. Those that are not listed here are refused.
"""

import re
import struct
import zlib
from collections.abc import Callable

from indexer.content import Content, peek

# What ffmpeg, SoX and arecord put in place of a size when they write to a pipe.
_OPEN_ENDED = (range(0x7F00_0000 - 64, 0x8000_0040), range(0xFFFF_FF00, 1 << 32))
_CHUNK_NAME = re.compile(rb"[\w ]{4}")
_OGG_HEADER, _LONGEST_OGG_PAGE, _LAST_PAGE = 27, 65307, 4
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_MPEG1_KBITS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_MPEG2_KBITS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_MPEG1_RATES = (44100, 48000, 32000, 0)
_MP3_TRAILERS = (b"TAG", b"APE", b"LYR", b"ID3")


def promised_frames(container: str, content: Content, found: int) -> int:
    """How long the sound should be, where libsndfile has `found` so many frames.

    Raises `ValueError` if the file is seen to be cut short without decoding it.
    """
    if container not in _BY_CONTAINER:
        raise ValueError(f"sounds in the format {container} are not read")
    return _BY_CONTAINER[container](content, found)


def _require(content: Content, end: int) -> None:
    if end > content.size:
        raise ValueError(f"the sound is cut short: it has {content.size} of {end} bytes")


def _require_stated(content: Content, start: int, size: int) -> None:
    if not any(size in sizes for sizes in _OPEN_ENDED):
        _require(content, start + size)


def _chunk(content: Content, at: int, header: str, name: bytes, align: int) -> tuple[int, int]:
    """The start and stated size of the first chunk of this name."""
    length = struct.calcsize(header)
    while True:
        _require(content, at + length)
        found, size = struct.unpack(header, content.read(at, length))
        if found == name:
            return at + length, size
        at += length + size + size % align


def _after_id3(content: Content) -> int:
    at = 0
    while (head := peek(content, at, 10)).startswith(b"ID3") and len(head) == 10:
        at += 10 + sum(byte << 7 * place for place, byte in enumerate(head[:5:-1]))
    return at


def _wav(content: Content, found: int) -> int:
    at = _after_id3(content)
    header = ">4sI" if peek(content, at, 4) == b"RIFX" else "<4sI"
    start, size = _chunk(content, at + 12, header, b"data", 2)
    _require_stated(content, start, size)
    if not found and (rest := peek(content, start, 4)) and not _CHUNK_NAME.match(rest):
        raise ValueError("the sound's header was never finished, and says that it is empty")
    return found


def _rf64(content: Content, found: int) -> int:
    sizes, _ = _chunk(content, 12, "<4sI", b"ds64", 2)
    start, _ = _chunk(content, 12, "<4sI", b"data", 2)
    _require(content, start + int.from_bytes(peek(content, sizes + 8, 8), "little"))
    return found


def _w64(content: Content, found: int) -> int:
    _require(content, int.from_bytes(peek(content, 16, 8), "little"))
    return found


def _aiff(content: Content, found: int) -> int:
    _require_stated(content, *_chunk(content, 12, ">4sI", b"SSND", 2))
    return found


def _au(content: Content, found: int) -> int:
    head = content.read(0, 12)
    _require_stated(content, *struct.unpack(">4xII" if head[:4] == b".snd" else "<4xII", head))
    return found


def _caf(content: Content, found: int) -> int:
    start, size = _chunk(content, 8, ">4sQ", b"data", 1)
    if size != (1 << 64) - 1:
        _require(content, start + size)
    return found


def _sphere(content: Content, found: int) -> int:
    stated = re.search(rb"\nsample_count -i (\d+)", peek(content, 0, 1024))
    if stated and int(stated[1]) > found:
        raise ValueError(f"the sound is cut short: it has {found} of {int(stated[1])} frames")
    return found


def _ogg(content: Content, found: int) -> int:
    tail = peek(content, max(0, content.size - _LONGEST_OGG_PAGE), _LONGEST_OGG_PAGE)
    at = len(tail)
    while (at := tail.rfind(b"OggS\0", 0, at)) >= 0:
        if (page := _ogg_page(tail, at)) and page[5] & _LAST_PAGE:
            if page[14:18] != peek(content, 14, 4):
                raise ValueError("the file holds several Ogg streams, and only one would be read")
            return found
    raise ValueError("the sound is cut short: its last Ogg page is missing")


def check_ogg_pages(raw: bytes) -> None:
    """A decoder skips a page that is damaged or missing, and stops at the first end mark."""
    at = number = 0
    while (page := _ogg_page(raw, at)) and int.from_bytes(page[18:22], "little") == number:
        at, number = at + len(page), number + 1
        if page[5] & _LAST_PAGE and not raw.startswith(b"OggS", at):
            return
    raise ValueError(f"the sound's Ogg page at byte {at} is damaged or out of place")


def _ogg_page(raw: bytes, at: int) -> bytes | None:
    """The page that starts here, if it is whole."""
    if len(raw) < at + _OGG_HEADER:
        return None
    body = at + _OGG_HEADER + raw[at + _OGG_HEADER - 1]
    page = raw[at : body + sum(raw[at + _OGG_HEADER : body])]
    # Ogg's checksum is zlib's with the bits in the other order, and not inverted.
    mirrored = (page[:22] + bytes(4) + page[26:]).translate(_REVERSED_BITS)
    checksum = zlib.crc32(mirrored, 0xFFFF_FFFF) ^ 0xFFFF_FFFF
    return page if checksum.to_bytes(4).translate(_REVERSED_BITS) == page[22:26] else None


def _mp3(content: Content, found: int) -> int:
    """Without a Xing header, libsndfile guesses the length, so the blocks are counted."""
    at, frames = _after_id3(content), 0
    if not _mp3_block(peek(content, at, 4)):  # another layer of MPEG, or a free bit rate
        return found
    if xing := re.search(rb"(?s)(?:Xing|Info)\0\0\0(.)(.{8})", peek(content, at, 56)):
        if xing[1][0] & 3 == 3:  # it states the blocks, and then the bytes
            _require(content, int.from_bytes(xing[2][4:]))
        return found
    while block := _mp3_block(head := peek(content, at, 4)):
        at, frames = at + block[0], frames + block[1]
        _require(content, at)
    if not head.startswith(_MP3_TRAILERS) and any(peek(content, at, content.size)):
        raise ValueError(f"the sound is damaged at byte {at}")
    return frames


def _mp3_block(head: bytes) -> tuple[int, int] | None:
    """The bytes and the frames of the block that has this header."""
    if len(head) < 4 or head[0] != 0xFF or head[1] & 0xE6 != 0xE2:
        return None
    divisor = (4, 0, 2, 1)[head[1] >> 3 & 3]
    kbits, frames = (_MPEG1_KBITS, 1152) if divisor == 1 else (_MPEG2_KBITS, 576)
    bits, rate = 1000 * kbits[head[2] >> 4], _MPEG1_RATES[head[2] >> 2 & 3]
    if not (bits and rate and divisor):
        return None
    return frames // 8 * bits * divisor // rate + (head[2] >> 1 & 1), frames


_BY_CONTAINER: dict[str, Callable[[Content, int], int]] = {
    "WAV": _wav,
    "WAVEX": _wav,
    "RF64": _rf64,
    "W64": _w64,
    "AIFF": _aiff,
    "AU": _au,
    "CAF": _caf,
    "NIST": _sphere,
    "FLAC": lambda _, found: found,  # libsndfile gives what the header says
    "OGG": _ogg,
    "MP3": _mp3,
}
