"""Where the bytes of a tar or an MDS shard go: into a file as they are, or compressed."""

import shutil
import struct
from collections.abc import Callable
from typing import BinaryIO, Self

_FRAME_BYTES = 256 << 10  # what a reader must inflate to reach any one byte
_SKIPPABLE_HEADER = struct.Struct("<II")
_SKIPPABLE_MAGIC = 0x184D2A5E
_ENTRY = struct.Struct("<II")
_FOOTER = struct.Struct("<IBI")
_SEEKABLE_MAGIC = 0x8F92EAB1
_FRAME_OVERHEAD = 64  # with a 256th of the content, the most that a frame can grow by


class Output:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def write(self, data: bytes) -> None:
        self._file.write(data)

    def append(self, other: Self) -> None:
        """Go on with what another has written."""
        other._file.seek(0)
        shutil.copyfileobj(other._file, self._file, 1 << 20)

    def mark(self) -> Callable[[], object]:
        """A function that takes back what is written from now on."""
        size = self._file.tell()
        return lambda: self._file.truncate(self._file.seek(size))

    def has_room(self, more: int, max_bytes: int) -> bool:
        return self._file.tell() + more <= max_bytes

    def finish(self) -> None:
        pass


class ZstdOutput(Output):
    """Zstandard's seekable format: independent frames, then a table of their sizes."""

    def __init__(self, file: BinaryIO) -> None:
        import zstandard

        super().__init__(file)
        self._compressor = zstandard.ZstdCompressor(write_checksum=True)
        self._pending = bytearray()
        self._table = bytearray()

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while len(rest) >= (room := _FRAME_BYTES - len(self._pending)):
            self._pending += rest[:room]
            self.end_frame()
            rest = rest[room:]
        self._pending += rest

    def end_frame(self) -> None:
        if self._pending:
            frame = self._compressor.compress(self._pending)
            self._file.write(frame)
            self._table += _ENTRY.pack(len(frame), len(self._pending))
            self._pending = bytearray()  # a mark may hold the old one

    def append(self, other: Self) -> None:
        self.end_frame()
        other.end_frame()
        super().append(other)
        self._table += other._table

    def mark(self) -> Callable[[], object]:
        pending, cut = self._pending, super().mark()
        waiting, entries = len(pending), len(self._table)

        def take_back() -> None:
            cut()
            self._pending, self._table = pending[:waiting], self._table[:entries]

        return take_back

    def has_room(self, more: int, max_bytes: int) -> bool:
        if self._largest_size(more) > max_bytes:
            self.end_frame()  # compressing what is waiting may make room
        return self._largest_size(more) <= max_bytes

    def _largest_size(self, more: int) -> int:
        """The size of the finished file if `more` bytes follow and nothing compresses."""
        content = len(self._pending) + more
        frames = content // _FRAME_BYTES + 2  # one may be ended early
        growth = content // 256 + frames * (_FRAME_OVERHEAD + _ENTRY.size)
        table = _SKIPPABLE_HEADER.size + len(self._table) + _FOOTER.size
        return self._file.tell() + content + growth + table

    def finish(self) -> None:
        self.end_frame()
        table = self._table + _FOOTER.pack(len(self._table) // _ENTRY.size, 0, _SEEKABLE_MAGIC)
        self._file.write(_SKIPPABLE_HEADER.pack(_SKIPPABLE_MAGIC, len(table)) + table)
