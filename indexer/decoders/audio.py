"""Audio files, read by FFmpeg through PyAV."""

import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from indexer.content import Content, ContentFile, InMemory, peek
from indexer.decoders.ffmpeg import open_container
from indexer.decoders.video_packets import is_whole_container
from indexer.extras import import_extra
from indexer.limits import MAX_FIELD_BYTES

_FORMATS = "wav,w64,aiff,au,caf,nistsphere,flac,ogg,mp3,mov,matroska"
_HEADER_ONLY: dict[str, Any] = {"max_size": "1024", "fflags": "+noparse+nofillin"}
_SAMPLES = {  # by FFmpeg's name: the dtype, silence, and full scale
    "u8": ("u1", 128, 128),
    "s16": ("i2", 0, 1 << 15),
    "s32": ("i4", 0, 1 << 31),
    "s64": ("i8", 0, 1 << 63),
    "flt": ("f4", 0, 1),
    "dbl": ("f8", 0, 1),
}
_OPEN_ENDED = 0x7EFF_0000  # and up: the sizes that SoX and arecord write to a pipe
_OPUS_RATES = (8000, 12000, 16000, 24000, 48000)


class _Endless(ContentFile):
    """Told a file's true size, FFmpeg reports the length that is there and not the one stated."""

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return (
            super().seek(offset + (1 << 40))
            if whence == os.SEEK_END
            else super().seek(offset, whence)
        )


class _Start:
    """Content that gives only its first bytes. FFmpeg would search 64 KB of a WAV for S/PDIF."""

    def __init__(self, content: Content) -> None:
        self.size, self._start = content.size, peek(content, 0, 8192)

    def read(self, offset: int, size: int) -> bytes:
        return self._start[offset : offset + size]


def duration(content: Content) -> float:
    """In seconds. Only a file that does not state it, or seems not to match it, is decoded."""
    with suppress(ValueError):  # decoding will say what is wrong
        if seconds := _stated_seconds(_Start(content) if _is_wav(content) else content):
            return seconds
    frames, rate = read_audio(content.read(0, content.size))
    return len(frames) / rate


def _is_wav(content: Content) -> bool:
    return peek(content, 0, 4).upper() in (b"RIFF", b"RF64")


def _stated_seconds(content: Content) -> float:
    with _opened(content, ContentFile, **_HEADER_ONLY) as stream:
        kind, rate = stream.container.format.name, stream.codec_context.rate
        found = _stated_frames(stream)
        if kind == "ogg" and (skipped := _opus_head(stream)[0]):
            found -= skipped + (stream.start_time or 0)
    if kind == "ogg":
        _check_ogg_end(content)
    elif kind == "mp3":
        found *= _is_one_mp3(content)
    elif kind == "w64":
        found *= int.from_bytes(peek(content, 16, 8), "little") == content.size
    elif kind != "flac" and not is_whole_container(content):
        with _opened(content, _Endless, **_HEADER_ONLY) as stream:
            found *= _stated_frames(stream) == found
    return float(max(found, 0) / rate)


def rate_and_channels(content: Content) -> tuple[int, int]:
    """From the first frame, since the header of HE-AAC may give half of each."""
    with _opened(content, ContentFile, max_size="1024") as stream:
        for frame in stream.container.decode(stream):
            return _opus_head(stream)[1] or frame.rate, frame.layout.nb_channels
        return stream.codec_context.rate, stream.codec_context.channels


def read_audio(
    raw: bytes, rate: int | None = None, mono: bool = False
) -> tuple[NDArray[np.float32], int]:
    """`[frames]` or `[frames, channels]`, and their rate, which by default is the recording's."""
    frames, decoded, recorded = _decoded(raw)
    if mono or frames.shape[1] == 1:
        frames = _mean_of_channels(frames)
    rate = rate or recorded or decoded
    if rate != decoded and len(frames):
        _check_size(frames.size * rate / decoded)
        frames = import_extra("soxr", "audio").resample(frames, decoded, rate)
    return frames, rate


def _decoded(raw: bytes) -> tuple[NDArray[np.float32], int, int]:
    """`[frames, channels]`, their rate, and the rate that Opus was recorded at."""
    if is_ogg := raw.startswith(b"OggS"):
        _check_ogg_end(InMemory(raw))
        _check_ogg_pages(raw)
    av, parts = import_extra("av", "audio"), _mp3_parts(raw)
    way = ContentFile if parts or is_ogg or is_whole_container(InMemory(raw)) else _Endless
    queue, form = av.AudioFifo(), None
    for part in parts or [raw]:
        with _opened(InMemory(part), way, 1 << 16, max_size=str(1 << 14)) as stream:
            codec = stream.codec_context
            recorded, header = _opus_head(stream)[1], (codec.rate, codec.channels)
            end = _stated_frames(stream) if _is_padded(stream) else 0
            for frame in _frames(stream):
                form = form or (frame.rate, frame.layout.nb_channels)
                if (frame.rate, frame.layout.nb_channels) != form:
                    raise ValueError("the audio changes its rate or its channels midway")
                _check_size(form[1] * (queue.samples + frame.samples))
                frame.pts = None  # each part starts again from 0
                queue.write(frame)
    if not form:
        return np.empty((0, header[1]), np.float32), header[0], recorded
    return _as_floats(queue.read(min(end * form[0] // header[0], queue.samples))), form[0], recorded


def _is_padded(stream: Any) -> bool:
    """Whether FFmpeg gives the last packet whole, although the file says where the audio ends."""
    codec, kind = stream.codec_context.name, stream.container.format.name
    return (codec, kind[:3]) in (("vorbis", "ogg"), ("aac", "mov"))


def _check_size(values: float) -> None:
    if 4 * values > MAX_FIELD_BYTES:
        raise ValueError(f"as float32 it is past the limit of {MAX_FIELD_BYTES} bytes")


def _mean_of_channels(frames: NDArray[np.float32]) -> NDArray[np.float32]:
    """NumPy's `mean` takes ten times as long over so short an axis."""
    first, *others = frames.T
    return np.asarray(sum(others, first) / np.float32(frames.shape[1]) if others else first)


def _frames(stream: Any) -> Iterator[Any]:
    kind, codec = stream.container.format.name, stream.codec_context
    stated, count, is_vorbis = _stated_frames(stream), 0, (codec.name, kind) == ("vorbis", "ogg")
    # The last packet of ALAC is short already, and FFmpeg would cut its padding off again.
    # It also cuts Vorbis of one page wrongly.
    trimming = {"flags2": "+skip_manual"} if codec.name == "alac" or is_vorbis else {}
    codec.options, codec.thread_count = {"err_detect": "crccheck+explode", **trimming}, 1
    for number, packet in enumerate(stream.container.demux(stream)):
        if packet.is_corrupt and (stated or kind == "w64"):
            raise ValueError("the audio is cut short")
        is_priming = is_vorbis and not number
        for frame in packet.decode()[is_priming:]:
            if kind == "flac" and (frame.pts or 0) > (stream.start_time or 0) + count:
                raise ValueError(f"the audio is damaged after {count} frames")
            count += frame.samples
            yield frame
    if codec.name.startswith(("pcm", "flac", "alac")) and count < stated:
        raise ValueError(f"the audio is cut short: it has {count} of {stated} frames")


def _as_floats(frame: Any) -> NDArray[np.float32]:
    channels, form = frame.layout.nb_channels, frame.format
    dtype, zero, full = _SAMPLES[form.name.removesuffix("p")]
    planes = frame.planes
    count = frame.samples * (1 if form.is_planar else channels)
    values = np.empty((count, len(planes)), np.float32)
    for at, plane in enumerate(planes):
        values[:, at] = np.frombuffer(plane, dtype, count)
    values -= zero
    values *= 1 / full
    return values.reshape(-1, channels)


@contextmanager
def _opened(
    content: Content, way: type[ContentFile], buffer_size: int = 4096, **options: str
) -> Iterator[Any]:
    """The audio stream."""
    av, stream = import_extra("av", "audio"), None
    if not _is_wav(content):
        del options["max_size"]  # of a packet; PyAV warns of an option that is not used
    with way(content) as file:
        try:
            with open_container(av, file, _FORMATS, buffer_size, **options) as container:
                stream = next(iter(container.streams.audio), None)
                if stream and (codec := stream.codec_context) and codec.rate and codec.channels:
                    yield stream
                    return
                if container.streams.video and not stream:
                    raise ValueError("the video has no audio")
        except av.FFmpegError as error:
            if stream:
                raise ValueError(f"the audio is cut short or damaged ({error.strerror})") from None
    start = peek(content, 0, 12)
    raise ValueError(
        f"not audio, damaged, or of a kind that is not read (it starts with {start!r})"
    )


def _stated_frames(stream: Any) -> int:
    """0 if the file does not say."""
    codec = stream.codec_context
    if stream.container.format.name == "caf" and codec.name.startswith("pcm"):
        return int(stream.frames)
    seconds = (stream.duration or 0) * stream.time_base
    is_open_ended = seconds * (codec.bit_rate or 0) / 8 >= _OPEN_ENDED
    return 0 if is_open_ended else max(0, round(seconds * codec.rate))


def _opus_head(stream: Any) -> tuple[int, int]:
    """The frames to skip, and the rate that was recorded. Both are 0 unless it is Opus.

    FFmpeg decodes all Opus at 48 kHz.
    """
    head = stream.codec_context.extradata or b""
    if not head.startswith(b"OpusHead"):
        return 0, 0
    recorded = int.from_bytes(head[12:16], "little")
    rate = next((rate for rate in _OPUS_RATES if 0 < recorded <= rate), stream.codec_context.rate)
    return int.from_bytes(head[10:12], "little"), rate


# The frames of MP3 and the pages of Ogg. FFmpeg plays on past one that is cut or missing.

_OGG_HEADER, _LONGEST_OGG_PAGE, _LAST_PAGE = 27, 65307, 4
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_MPEG1_KBITS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_MPEG2_KBITS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_MPEG1_RATES = (44100, 48000, 32000, 0)
_XING = re.compile(rb"(?s)(?:Xing|Info)\0\0\0(?:[\x03\x07\x0b\x0f]....(....))?")
_TRAILER = re.compile(
    rb"(?s)TAG.{125}|APETAGEX.{24}.*?APETAGEX.{24}|LYRICSBEGIN.*?LYRICS(?:200|END)|\0+\Z"
)


def _mp3_parts(raw: bytes) -> list[bytes]:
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
            raise ValueError("the audio is cut short or damaged")
        at = _after_id3(content, origin := at)
    if parts and at < len(raw):
        raise ValueError(f"the audio is cut short or damaged at byte {at}")
    return parts


def _is_one_mp3(content: Content) -> bool:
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


def _check_ogg_end(content: Content) -> None:
    tail = peek(content, max(0, content.size - _LONGEST_OGG_PAGE), _LONGEST_OGG_PAGE)
    at = len(tail)
    while (at := tail.rfind(b"OggS\0", 0, at)) >= 0:
        if (page := _ogg_page(tail, at)) and page[5] & _LAST_PAGE:
            if page[14:18] != peek(content, 14, 4):
                raise ValueError("the file holds several Ogg streams, and only one would be read")
            return
    raise ValueError("the audio is cut short: its last Ogg page is missing")


def _check_ogg_pages(raw: bytes) -> None:
    """A decoder skips a page that is damaged or missing, and stops at the first end mark."""
    at = number = 0
    while (page := _ogg_page(raw, at)) and int.from_bytes(page[18:22], "little") == number:
        at, number = at + len(page), number + 1
        if page[5] & _LAST_PAGE and not raw.startswith(b"OggS", at):
            return
    raise ValueError(f"the audio's Ogg page at byte {at} is damaged or out of place")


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
