"""Any frames of a video, each decoded from the keyframe before it by FFmpeg through PyAV."""

import os
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from indexer.content import Content, InMemory
from indexer.decoders.video_packets import CodecParameters, Packets, new_packet, read_packets
from indexer.extras import import_extra
from indexer.limits import MAX_FIELD_BYTES
from indexer.storage.cache import Cache

Pixels: TypeAlias = NDArray[np.uint8]  # [height, width, 3]

_REMEMBERED_BYTES = 128 << 20  # of packet tables, in each process
_SMALLEST_KEPT_ON_DISK = 4 << 20  # a smaller video's table is made again as soon
_LARGEST_READ = 16 << 20
_IDLE_DECODERS = 8


class Video:
    """`content.version`, if it has one, names these very bytes, so that their table can be kept."""

    def __init__(self, content: Content | bytes) -> None:
        self._content = InMemory(content) if isinstance(content, bytes) else content
        self.packets = _packets_of(self._content)

    def __len__(self) -> int:
        return len(self.packets.of_frames)

    @property
    def size(self) -> tuple[int, int]:
        """The height and width as it is shown."""
        sides = self.packets.height, self.packets.width
        return sides[::-1] if self.packets.quarter_turns % 2 else sides

    def runs(self, numbers: Iterable[int]) -> dict[int, list[int]]:
        """Some frames, by the packet from which each group of them is decoded in one go."""
        by_start, runs, end = defaultdict(list), dict[int, list[int]](), -1
        for number in sorted(set(numbers)):
            by_start[self.packets.start_for(self.packets.of_frames.item(number))].append(number)
        for start, own in sorted(by_start.items()):
            if start > end:
                run = runs[start] = []
            run += own
            end = max(end, int(self.packets.of_frames[own].max()))
        return runs

    def frames(self, numbers: Iterable[int]) -> Iterator[tuple[int, Pixels]]:
        """Each of these once, in the order in which they are shown."""
        for start, run in self.runs(numbers).items():
            yield from self._decoded(start, run)

    def whole(self) -> NDArray[np.uint8]:
        """`[frames, 3, height, width]`."""
        frames = empty_frames(len(self), self.size)
        for number, pixels in self.frames(range(len(self))):
            frames[number] = pixels.transpose(2, 0, 1)
        return frames

    def fetch(self, numbers: Iterable[int]) -> None:
        """Reads what these frames need, so that a remote video has it in the cache."""
        for start, run in self.runs(numbers).items():
            deque(self._stored(start, int(self.packets.of_frames[run].max())), 0)

    def _stored(self, first: int, last: int) -> Iterator[tuple[int, memoryview]]:
        """The packets from one to another, in one read unless that would be very large."""
        offsets = self.packets.offsets[first : last + 1]
        ends, low, data = offsets + self.packets.sizes[first : last + 1], 0, memoryview(b"")
        for at, (start, end) in enumerate(zip(offsets.tolist(), ends.tolist(), strict=True)):
            if not low <= start <= end <= low + len(data):
                low, high = start, max(end, min(int(ends[at:].max()), start + _LARGEST_READ))
                data = memoryview(self._content.read(low, high - low))
            yield first + at, data[start - low : end - low]

    def _decoded(self, start: int, numbers: list[int]) -> Iterator[tuple[int, Pixels]]:
        av, table = import_extra("av", "video"), self.packets
        packets = table.of_frames[numbers]
        wanted = dict(zip(packets.tolist(), numbers, strict=True))
        with _decoder(table.coding) as (codec, converter):

            def frames() -> Iterator[Any]:
                for at, data in self._stored(start, int(packets.max())):
                    if table.times[at] >= table.times[start]:  # or it is of the group before
                        packet = new_packet(data)
                        packet.pts = at  # which comes back with its frame
                        if table.coding.codec == "h264":  # where that is safe
                            codec.skip_frame = "DEFAULT" if at in wanted else "NONREF"
                        yield from codec.decode(packet)
                yield from codec.decode(None)

            try:
                for frame in frames():
                    if frame.is_corrupt:
                        break
                    if frame.pts in wanted:
                        yield wanted.pop(frame.pts), self._pixels(frame, converter)
            except av.FFmpegError:
                pass  # what is still wanted tells where
        for number in wanted.values():
            raise ValueError(f"the video is damaged at or before its frame {number}")

    def _pixels(self, frame: Any, converter: Any) -> Pixels:
        """A video that changes its size midway keeps its first."""
        table = self.packets
        rgb = converter.reformat(frame, table.width, table.height, "rgb24", threads=1)
        pixels: Pixels = rgb.to_ndarray()
        return np.rot90(pixels, table.quarter_turns) if table.quarter_turns else pixels


def empty_frames(count: int, size: tuple[int, int]) -> NDArray[np.uint8]:
    if 3 * count * size[0] * size[1] > MAX_FIELD_BYTES:
        raise ValueError(
            f"its {count:,} frames are past the limit of {MAX_FIELD_BYTES} bytes; choose fewer or "
            "smaller ones with a VideoDecoder"
        )
    return np.empty((count, 3, *size), np.uint8)


# What a process keeps: the tables that it used last, and a few decoders for any video to use


class _Decoder(NamedTuple):
    codec: Any
    converter: Any


class _Kept:
    def __init__(self) -> None:
        self.lock, self.idle = threading.Lock(), deque[tuple[CodecParameters, _Decoder]]()
        self.tables = LRUCache[str, Packets](_REMEMBERED_BYTES, _memory_of)


def _memory_of(table: Packets) -> int:
    return 2048 + 50 * len(table.times)


_kept = _Kept()


def _forget_in_child() -> None:
    global _kept
    _kept = _Kept()


os.register_at_fork(after_in_child=_forget_in_child)


def _packets_of(content: Content) -> Packets:
    version = getattr(content, "version", None)
    if version is None:
        return read_packets(content)
    with _kept.lock:
        table = _kept.tables.get(version)
    if table is None:
        if content.size < _SMALLEST_KEPT_ON_DISK:
            table = read_packets(content)
        else:
            kept = Cache.for_results().get_or_make(
                f"packets {version}", lambda: read_packets(content).to_bytes()
            )
            table = Packets.from_bytes(kept)
        with _kept.lock, suppress(ValueError):  # it is larger than all the room
            _kept.tables[version] = table
    return table


@contextmanager
def _decoder(coding: CodecParameters) -> Iterator[_Decoder]:
    """For one thread. One that has failed is not used again."""
    with _kept.lock:
        if found := next((pair for pair in _kept.idle if pair[0] == coding), None):
            _kept.idle.remove(found)
    decoder = found[1] if found else _new_decoder(coding)
    yield decoder
    decoder.codec.flush_buffers()
    with _kept.lock:
        _kept.idle.appendleft((coding, decoder))
        if len(_kept.idle) > _IDLE_DECODERS:
            _kept.idle.pop()


def _new_decoder(coding: CodecParameters) -> _Decoder:
    av = import_extra("av", "video")
    codec = av.CodecContext.create(coding.codec, "r")
    codec.extradata, codec.thread_count = bytes.fromhex(coding.extradata) or None, 1
    codec.color_range, codec.colorspace = coding.color_range, coding.colorspace
    # H.264 marks a damaged frame, and would take an open group's missing references for damage.
    codec.options = {} if coding.codec == "h264" else {"err_detect": "explode"}
    return _Decoder(codec, av.video.reformatter.VideoReformatter())
