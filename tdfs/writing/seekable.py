"""Zstandard's seekable format: independent frames, then a table of their sizes."""

import struct
import sys
from typing import BinaryIO

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_FRAME_BYTES = 256 << 10  # what a reader must inflate to reach any one byte

_SKIPPABLE_HEADER = struct.Struct("<II")
_SKIPPABLE_MAGIC = 0x184D2A5E
_ENTRY = struct.Struct("<II")
_FOOTER = struct.Struct("<IBI")
_SEEKABLE_MAGIC = 0x8F92EAB1
_FRAME_OVERHEAD = 64  # with a 256th of the content, the most that a frame can grow by


class SeekableWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.checksum_flag: 1})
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
            frame = self._compressor.compress(self._pending, zstd.ZstdCompressor.FLUSH_FRAME)
            self._file.write(frame)
            self._table += _ENTRY.pack(len(frame), len(self._pending))
            self._pending.clear()

    def largest_size(self, more: int) -> int:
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
