"""Audio files, read by FFmpeg through PyAV."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from indexer.content import Content, ContentFile, InMemory, peek
from indexer.decoders.framing import check_ogg_end, check_ogg_pages, is_one_mp3, mp3_parts
from indexer.extras import import_extra
from indexer.limits import MAX_FIELD_BYTES

_OPTIONS = {
    # FFmpeg also knows playlists, which would have it open other files and URLs.
    "format_whitelist": "wav,w64,aiff,au,caf,nistsphere,flac,ogg,mp3",
    "max_probe_packets": "1",
    "probesize": "32",
}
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
    is_wav = peek(content, 0, 4).upper() in (b"RIFF", b"RF64")
    with suppress(ValueError):  # decoding will say what is wrong
        if seconds := _stated_seconds(_Start(content) if is_wav else content):
            return seconds
    frames, rate = read_audio(content.read(0, content.size))
    return len(frames) / rate


def _stated_seconds(content: Content) -> float:
    with _opened(content, ContentFile, **_HEADER_ONLY) as stream:
        kind, rate, found = stream.container.format.name, stream.rate, _stated_frames(stream)
        if skipped := _opus_head(stream)[0]:
            found -= skipped + (stream.start_time or 0)
    if kind == "ogg":
        check_ogg_end(content)
    elif kind == "mp3":
        found *= is_one_mp3(content)
    elif kind == "w64":
        found *= int.from_bytes(peek(content, 16, 8), "little") == content.size
    elif kind != "flac":
        with _opened(content, _Endless, **_HEADER_ONLY) as stream:
            found *= _stated_frames(stream) == found
    return float(max(found, 0) / rate)


def read_audio(raw: bytes) -> tuple[NDArray[np.float32], int]:
    """`[frames]` or `[frames, channels]`, and their rate."""
    if is_ogg := raw.startswith(b"OggS"):
        check_ogg_end(InMemory(raw))
        check_ogg_pages(raw)
    av, parts = import_extra("av", "audio"), mp3_parts(raw)
    way, queue, form = ContentFile if parts or is_ogg else _Endless, av.AudioFifo(), None
    for part in parts or [raw]:
        with _opened(InMemory(part), way, 1 << 16, max_size=str(1 << 14)) as stream:
            form = form or (stream.rate, stream.channels)
            rate, channels = _opus_head(stream)[1], stream.channels
            end = _stated_frames(stream) if stream.codec_context.name == "vorbis" else 0
            for frame in _frames(stream):
                if (frame.rate, frame.layout.nb_channels) != form:
                    raise ValueError("the sound changes its rate or its channels midway")
                if 4 * channels * (queue.samples + frame.samples) > MAX_FIELD_BYTES:
                    raise ValueError(f"as float32 it is past the limit of {MAX_FIELD_BYTES} bytes")
                frame.pts = None  # each part starts again from 0
                queue.write(frame)
    blocks = [queue.read(min(end, queue.samples))] if queue.samples else []
    if blocks and blocks[0].rate != rate:
        resampler = av.AudioResampler(rate=rate)
        blocks = resampler.resample(blocks[0]) + resampler.resample(None)
    frames = np.concatenate([np.empty((0, channels), np.float32), *map(_as_floats, blocks)])
    return frames[:, 0] if channels == 1 else frames, rate


def _frames(stream: Any) -> Iterator[Any]:
    kind, codec = stream.container.format.name, stream.codec_context
    stated, count = _stated_frames(stream), 0
    # The last packet of ALAC is short already, and FFmpeg would cut its padding off again.
    # It also cuts Vorbis of one page wrongly.
    trimming = {"flags2": "+skip_manual"} if codec.name in ("alac", "vorbis") else {}
    codec.options, codec.thread_count = {"err_detect": "crccheck+explode", **trimming}, 1
    for number, packet in enumerate(stream.container.demux(stream)):
        if packet.is_corrupt and (stated or kind == "w64"):
            raise ValueError("the sound is cut short")
        is_priming = codec.name == "vorbis" and not number
        for frame in packet.decode()[is_priming:]:
            if kind == "flac" and (frame.pts or 0) > (stream.start_time or 0) + count:
                raise ValueError(f"the sound is damaged after {count} frames")
            count += frame.samples
            yield frame
    if codec.name.startswith(("pcm", "flac", "alac")) and count < stated:
        raise ValueError(f"the sound is cut short: it has {count} of {stated} frames")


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
    with way(content) as file:
        try:
            with av.open(
                file,
                container_options=_OPTIONS | options,
                buffer_size=buffer_size,
                metadata_errors="ignore",
            ) as container:
                stream = next(iter(container.streams.audio), None)
                if stream and stream.codec_context and stream.rate and stream.channels:
                    yield stream
                    return
        except av.FFmpegError as error:
            if stream:
                raise ValueError(f"the sound is cut short or damaged ({error.strerror})") from None
    start = peek(content, 0, 12)
    raise ValueError(
        f"not a sound, a damaged one, or of a kind that is not read (it starts with {start!r})"
    )


def _stated_frames(stream: Any) -> int:
    """0 if the file does not say."""
    if stream.container.format.name == "caf" and stream.codec_context.name.startswith("pcm"):
        return int(stream.frames)
    seconds = (stream.duration or 0) * stream.time_base
    is_open_ended = seconds * (stream.bit_rate or 0) / 8 >= _OPEN_ENDED
    return 0 if is_open_ended else max(0, round(seconds * stream.rate))


def _opus_head(stream: Any) -> tuple[int, int]:
    """The frames to skip, and the rate that was recorded. FFmpeg decodes all Opus at 48 kHz."""
    head = stream.codec_context.extradata or b""
    if not head.startswith(b"OpusHead"):
        return 0, stream.rate
    recorded = int.from_bytes(head[12:16], "little")
    rate = next((rate for rate in _OPUS_RATES if 0 < recorded <= rate), stream.rate)
    return int.from_bytes(head[10:12], "little"), rate
