"""Audio files, read by FFmpeg through PyAV."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from indexer.content import Content, ContentFile, InMemory, peek
from indexer.decoders.framing import check_ogg_end, check_ogg_pages, is_one_mp3, mp3_parts
from indexer.decoders.packets import is_whole_container
from indexer.extras import import_extra
from indexer.limits import MAX_FIELD_BYTES

_OPTIONS = {
    # FFmpeg also knows playlists, which would have it open other files and URLs.
    "format_whitelist": "wav,w64,aiff,au,caf,nistsphere,flac,ogg,mp3,mov,matroska",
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
        if kind == "ogg" and (skipped := _opus_head(stream)[0]):
            found -= skipped + (stream.start_time or 0)
    if kind == "ogg":
        check_ogg_end(content)
    elif kind == "mp3":
        found *= is_one_mp3(content)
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
        return stream.rate, stream.channels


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
        check_ogg_end(InMemory(raw))
        check_ogg_pages(raw)
    av, parts = import_extra("av", "audio"), mp3_parts(raw)
    way = ContentFile if parts or is_ogg or is_whole_container(InMemory(raw)) else _Endless
    queue, form = av.AudioFifo(), None
    for part in parts or [raw]:
        with _opened(InMemory(part), way, 1 << 16, max_size=str(1 << 14)) as stream:
            recorded, header = _opus_head(stream)[1], (stream.rate, stream.channels)
            end = _stated_frames(stream) if _is_padded(stream) else 0
            for frame in _frames(stream):
                form = form or (frame.rate, frame.layout.nb_channels)
                if (frame.rate, frame.layout.nb_channels) != form:
                    raise ValueError("the sound changes its rate or its channels midway")
                _check_size(form[1] * (queue.samples + frame.samples))
                frame.pts = None  # each part starts again from 0
                queue.write(frame)
    if not form:
        return np.empty((0, header[1]), np.float32), header[0], recorded
    return _as_floats(queue.read(min(end * form[0] // header[0], queue.samples))), form[0], recorded


def _is_padded(stream: Any) -> bool:
    """Whether FFmpeg gives the last packet whole, although the file says where the sound ends."""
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
            raise ValueError("the sound is cut short")
        is_priming = is_vorbis and not number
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
                if container.streams.video and not stream:
                    raise ValueError("the video has no sound")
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
    """The frames to skip, and the rate that was recorded. Both are 0 unless it is Opus.

    FFmpeg decodes all Opus at 48 kHz.
    """
    head = stream.codec_context.extradata or b""
    if not head.startswith(b"OpusHead"):
        return 0, 0
    recorded = int.from_bytes(head[12:16], "little")
    rate = next((rate for rate in _OPUS_RATES if 0 < recorded <= rate), stream.rate)
    return int.from_bytes(head[10:12], "little"), rate
