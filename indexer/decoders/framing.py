"""The frames of MP3 and the pages of Ogg. FFmpeg plays on past one that is cut or missing."""

import re
import zlib

from indexer.content import Content, InMemory, peek

_OGG_HEADER, _LONGEST_OGG_PAGE, _LAST_PAGE = 27, 65307, 4
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_MPEG1_KBITS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_MPEG2_KBITS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_MPEG1_RATES = (44100, 48000, 32000, 0)
_XING = re.compile(rb"(?s)(?:Xing|Info)\0\0\0(?:[\x03\x07\x0b\x0f]....(....))?")
_TRAILER = re.compile(
    rb"(?s)TAG.{125}|APETAGEX.{24}.*?APETAGEX.{24}|LYRICSBEGIN.*?LYRICS(?:200|END)|\0+\Z"
)


def mp3_parts(raw: bytes) -> list[bytes]:
    """The files that were joined to make an MP3, less their tags. Nothing for another format."""
    content, parts = InMemory(raw), []
    at = _after_id3(content, origin := 0)
    while size := _mp3_frame_size(raw[at : at + 4]):
        start, xing = at, _XING.search(raw, at, at + 56)
        at += size
        while (size := _mp3_frame_size(raw[at : at + 4])) and not _XING.search(raw, at, at + 44):
            at += size
        parts.append(raw[start:at])
        while trailer := _TRAILER.match(raw, at):
            at = trailer.end()
        stated = int.from_bytes((xing and xing[1]) or b"")  # some encoders count the tags in
        if at > len(raw) or (stated > at - start and at - origin - stated not in (0, 128)):
            raise ValueError("the sound is cut short or damaged")
        at = _after_id3(content, origin := at)
    if parts and at < len(raw):
        raise ValueError(f"the sound is cut short or damaged at byte {at}")
    return parts


def is_one_mp3(content: Content) -> bool:
    """Whether its Xing header counts all its bytes, and so gives its length."""
    at = _after_id3(content, 0)
    xing = _XING.search(peek(content, at, 56))
    rest = content.size - at - int.from_bytes((xing and xing[1]) or b"")
    return rest == 0 or (rest == 128 and peek(content, content.size - rest, 3) == b"TAG")


def _after_id3(content: Content, at: int) -> int:
    while (head := peek(content, at, 10)).startswith(b"ID3") and len(head) == 10:
        at += 10 + sum(byte << 7 * place for place, byte in enumerate(head[:5:-1]))
        at += 10 * bool(head[5] & 0x10)  # a footer
    return at


def _mp3_frame_size(head: bytes) -> int:
    """0 unless this is a frame's header."""
    if len(head) < 4 or head[0] != 0xFF or head[1] & 0xE6 != 0xE2:
        return 0
    divisor = (4, 0, 2, 1)[head[1] >> 3 & 3]
    kbits, samples = (_MPEG1_KBITS, 1152) if divisor == 1 else (_MPEG2_KBITS, 576)
    bits, rate = 1000 * kbits[head[2] >> 4] * divisor, _MPEG1_RATES[head[2] >> 2 & 3]
    return samples // 8 * bits // rate + (head[2] >> 1 & 1) if bits and rate else 0


def check_ogg_end(content: Content) -> None:
    tail = peek(content, max(0, content.size - _LONGEST_OGG_PAGE), _LONGEST_OGG_PAGE)
    at = len(tail)
    while (at := tail.rfind(b"OggS\0", 0, at)) >= 0:
        if (page := _ogg_page(tail, at)) and page[5] & _LAST_PAGE:
            if page[14:18] != peek(content, 14, 4):
                raise ValueError("the file holds several Ogg streams, and only one would be read")
            return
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
