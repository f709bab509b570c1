"""Where a video's packets are and when they are shown, as FFmpeg's demuxers find them.

With this table, any frame is one read away, and no container needs to stay open.
"""

import io
import json
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from indexer.cached import cached_property
from indexer.content import Content, ContentFile, peek
from indexer.decoders.ffmpeg import open_container
from indexer.extras import import_extra
from indexer.schema import Integers

_FORMATS = "mov,matroska"
_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"wide")
_MATROSKA = b"\x1a\x45\xdf\xa3"
_LONGEST_BLOCK_HEADER = 16  # in Matroska, between where FFmpeg says a packet is and its bytes
_CUT_SHORT = "the file is cut short"


class NoVideoError(ValueError):
    """The file has only audio."""


@dataclass(frozen=True)
class CodecParameters:
    """What a decoder must be told before the first packet."""

    codec: str
    extradata: str  # in hexadecimal
    color_range: int
    colorspace: int


@dataclass(frozen=True)
class Packets:
    """The arrays are in the order of decoding. A frame's number is its place as it is shown.

    Attributes:
        tick: The seconds in a unit of `times`.
        last_duration: Of the last frame, in ticks.
        quarter_turns: By which a frame is rotated anticlockwise to be shown.
        is_shown: False for a packet that an edit list hides, or that cannot be decoded.
    """

    coding: CodecParameters
    tick: float
    last_duration: int
    width: int
    height: int
    quarter_turns: int
    offsets: Integers
    sizes: Integers
    times: Integers
    is_key: NDArray[np.bool_]
    is_shown: NDArray[np.bool_]

    @cached_property
    def of_frames(self) -> Integers:
        """The packet of each frame."""
        (shown,) = self.is_shown.nonzero()
        return shown[self.times[shown].argsort(kind="stable")]

    @cached_property
    def seconds(self) -> NDArray[np.float64]:
        """At which each frame is shown, as the file states them."""
        return self.times[self.of_frames].astype(np.float64) * self.tick

    @property
    def duration(self) -> float:
        return round(float(self.seconds[-1] - self.seconds[0] + self.last_duration * self.tick), 9)

    def start_for(self, packet: int) -> int:
        """Where decoding must begin. In an open group that is one keyframe further back."""
        keys = self._keys
        at = max(0, int(keys.searchsorted(packet, "right")) - 1)
        while at and self.times[keys[at]] > self.times[packet]:
            at -= 1
        return keys.item(at)

    @cached_property
    def _keys(self) -> Integers:
        return self.is_key.nonzero()[0]

    def to_bytes(self) -> bytes:
        plain = [asdict(self.coding), self.tick, self.last_duration, self.width, self.height]
        arrays = np.stack([self.offsets, self.sizes, self.times, self.is_key, self.is_shown])
        header = json.dumps([*plain, self.quarter_turns]).encode()
        return header + b"\n" + arrays.astype("<i8").tobytes()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Packets":
        header, _, rest = data.partition(b"\n")
        coding, *plain = json.loads(header)
        *numbers, is_key, is_shown = np.frombuffer(rest, "<i8").reshape(5, -1)
        values: list[Any] = [*plain, *np.array(numbers), is_key != 0, is_shown != 0]
        return cls(CodecParameters(**coding), *values)


def read_packets(video: Content) -> Packets:
    """Of an MP4, only the header and the first frame are read. Matroska has no such header."""
    av, is_matroska = import_extra("av", "video"), peek(video, 0, 4) == _MATROSKA
    if is_matroska:
        _check_matroska_size(video)
    with ContentFile(video if is_matroska else _WithoutMediaData(video)) as file:
        try:
            with open_container(
                av, file, _FORMATS, 1 << 17, fflags="+noparse+nofillin"
            ) as container:
                return _demuxed(container, video, is_matroska)
        except av.FFmpegError as error:
            cause = f"not an MP4, MOV, MKV or WebM video, or a damaged one ({error.strerror})"
            raise ValueError(cause) from None


def _demuxed(container: Any, video: Content, is_matroska: bool) -> Packets:
    streams = (s for s in container.streams.video if not s.disposition & s.disposition.attached_pic)
    if (stream := next(streams, None)) is None:
        raise NoVideoError("the file has no video")
    if not (codec := stream.codec_context):
        raise ValueError("FFmpeg has no decoder for the video's codec")
    found, shift, last = array("q"), 0, (-(1 << 63), 0)
    for packet in container.demux(stream):
        if packet.size:
            if packet.is_corrupt or packet.pts is None or packet.pos is None:
                raise ValueError(f"the video is damaged at its packet {len(found) // 5}")
            if is_matroska and not found:
                around = peek(video, packet.pos, packet.size + _LONGEST_BLOCK_HEADER)
                if (shift := around.find(bytes(packet))) < 0:
                    raise ValueError("the video's packets are compressed by its container")
            is_shown = not packet.is_discard
            found.extend(
                (packet.pos + shift, packet.size, packet.pts, packet.is_keyframe, is_shown)
            )
            last = max(last, (packet.pts, packet.duration or 0)) if is_shown else last
    offsets, sizes, times, is_key, is_shown = np.array(found).reshape(-1, 5).T.copy()
    if not is_key.any():
        raise ValueError("the video has no frame that can be decoded")
    if (offsets + sizes).max() > video.size:
        raise ValueError(_CUT_SHORT)
    first = is_key.argmax()
    is_shown = (is_shown != 0) & (np.arange(len(times)) >= first) & (times >= times[first])
    frame = _first_frame(codec, video.read(offsets.item(first), sizes.item(first)))
    coding = CodecParameters(
        codec.name, (codec.extradata or b"").hex(), frame.color_range, frame.colorspace
    )
    usual = int(np.ptp(times[is_shown])) // max(1, int(is_shown.sum()) - 1)
    return Packets(
        *(coding, float(stream.time_base), last[1] or usual, frame.width, frame.height),
        *(round(frame.rotation / 90) % 4, offsets, sizes, times, is_key != 0, is_shown),
    )


def _first_frame(codec: Any, data: bytes) -> Any:
    """Only a frame from the container's own decoder tells the rotation and the colours."""
    codec.flush_buffers()
    codec.thread_count = 1
    frames = [*codec.decode(new_packet(data)), *codec.decode(None)]
    if not frames:
        raise ValueError("the video's first frame is damaged")
    return frames[0]


def new_packet(data: bytes | memoryview) -> Any:
    """With the padding that FFmpeg's decoders may read into."""
    packet = import_extra("av", "video").Packet(len(data))
    packet.update(data)
    return packet


class _WithoutMediaData:
    """An MP4 with zeros for its packets, so that going through them fetches none."""

    def __init__(self, video: Content) -> None:
        self._video, self.size = video, video.size
        self._edges = [edge for bounds in self._media_data() for edge in bounds]

    def read(self, offset: int, size: int) -> bytes:
        file, end = io.BytesIO(), offset + size
        while offset < end:
            at = bisect_right(self._edges, offset)
            step = min([end, *self._edges[at : at + 1]]) - offset
            file.write(bytes(step) if at % 2 else self._video.read(offset, step))
            offset += step
        return file.getvalue()

    def _media_data(self) -> Iterator[tuple[int, int]]:
        offset = 0
        while len(head := peek(self._video, offset, 16)) >= 8 and head[4:8].isalnum():
            size, header = int.from_bytes(head[:4]) or self.size - offset, 8
            if size == 1:
                size, header = int.from_bytes(head[8:]), 16
            if size < header or (offset + size > self.size and not offset):
                return  # it is no MP4, as FFmpeg will say
            if offset + size > self.size:
                raise ValueError(_CUT_SHORT)
            if head[4:8] == b"mdat":
                yield offset + header, offset + size
            offset += size


def is_whole_container(content: Content) -> bool:
    """Whether it is an MP4, a Matroska file or one of their kin. Raises if that is cut short."""
    head = peek(content, 0, 8)
    if is_matroska := head.startswith(_MATROSKA):
        _check_matroska_size(content)
    elif head.endswith(_FIRST_BOXES):
        _WithoutMediaData(content)
    return is_matroska or head.endswith(_FIRST_BOXES)


def _check_matroska_size(video: Content) -> None:
    """FFmpeg would play what there is. A live recording states no size."""
    offset = 0
    for _header_and_segment in range(2):
        head = peek(video, offset + 4, 8).ljust(8, b"\xff")
        width = 9 - head[0].bit_length()
        unknown = (1 << 7 * width) - 1
        if (size := int.from_bytes(head[:width]) & unknown) == unknown:
            return
        if (offset := offset + 4 + width + size) > video.size:
            raise ValueError(_CUT_SHORT)
