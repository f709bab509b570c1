"""The records of a TFRecord file: a length, its checksum, the data, and the data's checksum."""

import io
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from indexer.errors import damaged, unsupported
from indexer.extras import import_extra
from indexer.limits import MAX_FIELD_BYTES
from indexer.storage.stream import Stream, StreamFile

HEADER = struct.Struct("<QI")
_CHECKSUM_BYTES = 4
_BUFFER_BYTES = 1 << 20
_CASTAGNOLI = 0x82F63B78


class Frame(NamedTuple):
    """One record, whose length has been checked."""

    row: int
    offset: int  # of its data
    data: bytes
    checksum: bytes

    @property
    def is_sound(self) -> bool:
        return _masked(_library_crc()(self.data)) == int.from_bytes(self.checksum, "little")

    @property
    def failure(self) -> str:
        return f"the data of record {self.row} fails its checksum"


def frames(stream: Stream) -> Iterator[Frame]:
    """In one pass, so that a remote file is asked for large ranges."""
    crc, offset, row = _library_crc(), 0, 0
    file = io.BufferedReader(StreamFile(stream), _BUFFER_BYTES)
    while offset < stream.size:
        header = file.read(HEADER.size)
        if len(header) < HEADER.size:
            raise damaged(stream.name, offset, f"truncated in the length of record {row}")
        size, checksum = HEADER.unpack(header)
        if _masked(crc(header[:8])) != checksum:
            raise damaged(stream.name, offset, f"the length of record {row} fails its checksum")
        end = offset + HEADER.size + size + _CHECKSUM_BYTES
        if end > stream.size:
            cause = f"truncated: record {row} runs past the end ({stream.size})"
            raise damaged(stream.name, offset, cause)
        if size > MAX_FIELD_BYTES:
            cause = f"record {row} is over the limit of {MAX_FIELD_BYTES} bytes"
            raise unsupported(stream.name, offset, cause)
        yield Frame(row, offset + HEADER.size, file.read(size), file.read(_CHECKSUM_BYTES))
        offset, row = end, row + 1


def stated_size(head: bytes) -> int | None:
    """Of the record that `head` starts with, or None if it starts with something else.

    The CRC is worked out here because every file of a source is asked, with the extra or without.
    """
    if len(head) < HEADER.size:
        return None
    size, checksum = HEADER.unpack_from(head)
    crc = size ^ 0xFFFFFFFF
    for _bit in range(64):
        crc = crc >> 1 ^ _CASTAGNOLI * (crc & 1)
    return size if _masked(crc ^ 0xFFFFFFFF) == checksum else None


def _library_crc() -> Callable[[bytes], int]:
    crc: Callable[[bytes], int] = import_extra("google_crc32c", "tfrecord").value
    return crc


def _masked(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
