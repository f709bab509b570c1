"""A zip's central directory and local headers.

`zipfile` will not do: it garbles unflagged UTF-8 names, and does not notice a directory that
has lost entries.
"""

import struct
import time
import zlib
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from indexer import limits
from indexer.errors import damaged
from indexer.names import to_text
from indexer.storage.stream import Stream

LOCAL_MAGIC, END_MAGIC = b"PK\3\4", b"PK\5\6"
_CENTRAL_MAGIC, _END64_MAGIC, _LOCATOR_MAGIC = b"PK\1\2", b"PK\6\6", b"PK\6\7"
LOCAL = struct.Struct("<4s2xHH16xHH")
_CENTRAL = struct.Struct("<4sxB2xHHHHIIIHHH4xII")
_END = struct.Struct("<4sHH2xHIIH")
_END64 = struct.Struct("<4s12xII8xQQQ")
_LOCATOR_BYTES = 20
_LONGEST_COMMENT = 0xFFFF
_SEE_ZIP64 = 0xFFFFFFFF
_ZIP64, _UNIX_TIME, _UNICODE_PATH = 0x0001, 0x5455, 0x7075
_MADE_ON_DOS = (0, 6, 11, 14)


class ZipEntry(NamedTuple):
    header_offset: int
    raw_name: bytes
    name: str
    flags: int
    method: int
    crc: int
    stored_size: int
    size: int
    unix_mode: int
    mtime: int


class Directory(NamedTuple):
    offset: int
    entry_count: int
    shift: int  # bytes of other data before the zip, which its offsets do not count
    data: bytes


def find_end(stream: Stream) -> int | None:
    start = max(0, stream.size - _END.size - _LONGEST_COMMENT)
    tail = stream.read(start, stream.size - start)
    at = tail.rfind(END_MAGIC, 0, max(0, len(tail) - _END.size + len(END_MAGIC)))
    return start + at if at >= 0 else None


def read_directory(stream: Stream) -> Directory:
    end = find_end(stream)
    if end is None:
        raise damaged(stream.name, stream.size, "truncated: the zip has no central directory")
    _, disk, first_disk, count, size, offset, _ = _END.unpack(stream.read(end, _END.size))
    end64 = end - _LOCATOR_BYTES - _END64.size
    if end64 >= 0 and stream.read(end - _LOCATOR_BYTES, 4) == _LOCATOR_MAGIC:
        magic, disk, first_disk, count, size, offset = _END64.unpack(
            stream.read(end64, _END64.size)
        )
        if magic != _END64_MAGIC:
            raise damaged(stream.name, end64, "damaged zip64 end record")
        end = end64
    if disk or first_disk:
        raise damaged(stream.name, end, "one part of a split zip; join the parts with `zip -s 0`")
    if size + offset > end:
        raise damaged(stream.name, end, "damaged zip end record")
    if size > limits.METADATA_BYTES:
        raise damaged(stream.name, end, f"a central directory of {size} bytes is over the limit")
    return Directory(end - size, count, end - size - offset, stream.read(end - size, size))


def entries(shard: str, directory: Directory) -> list[ZipEntry]:
    found, position = [], 0
    while position < len(directory.data):
        try:
            entry, position = _entry(directory, position)
        except (struct.error, ValueError, IndexError):
            raise damaged(shard, directory.offset + position, "damaged zip directory") from None
        found.append(entry)
    # Writers without zip64 let the count wrap around.
    if directory.entry_count not in (len(found), len(found) & 0xFFFF):
        cause = (
            f"the zip directory has {len(found)} entries but should have {directory.entry_count}"
        )
        raise damaged(shard, directory.offset, cause)
    return found


def _entry(directory: Directory, position: int) -> tuple[ZipEntry, int]:
    (
        magic, system, flags, method, dos_time, dos_date, crc, stored_size, size,
        name_length, extra_length, comment_length, attributes, offset,
    ) = _CENTRAL.unpack_from(directory.data, position)  # fmt: skip
    name_end = position + _CENTRAL.size + name_length
    end = name_end + extra_length + comment_length
    if magic != _CENTRAL_MAGIC or end > len(directory.data):
        raise ValueError
    raw_name = directory.data[name_end - name_length : name_end]
    name, mtime = _decode_name(raw_name, system), _local_time(dos_date, dos_time)
    for kind, body in _extras(directory.data[name_end : name_end + extra_length]):
        if kind == _ZIP64:
            wide = list(struct.unpack_from(f"<{len(body) // 8}Q", body))
            size, stored_size, offset = (
                wide.pop(0) if narrow == _SEE_ZIP64 else narrow
                for narrow in (size, stored_size, offset)
            )
        elif kind == _UNIX_TIME and len(body) >= 5 and body[0] & 1:
            mtime = int.from_bytes(body[1:5], "little")
        elif kind == _UNICODE_PATH and body[1:5] == zlib.crc32(raw_name).to_bytes(4, "little"):
            name = to_text(body[5:]) or name
    unix_mode = 0 if system in _MADE_ON_DOS else attributes >> 16
    entry = ZipEntry(
        offset + directory.shift, raw_name, name.partition("\0")[0], flags, method,
        crc, stored_size, size, unix_mode, mtime,
    )  # fmt: skip
    return entry, end


def _extras(data: bytes) -> Iterator[tuple[int, bytes]]:
    position = 0
    while position + 4 <= len(data):
        kind, length = struct.unpack_from("<HH", data, position)
        position += 4 + length
        yield kind, data[position - length : position]


def _decode_name(raw: bytes, system: int) -> str:
    if system not in _MADE_ON_DOS:
        return to_text(raw)
    try:
        name = raw.decode()
    except UnicodeDecodeError:
        name = raw.decode("cp437")
    return name if "/" in name else name.replace("\\", "/")


@lru_cache(256)
def _local_time(date: int, clock: int) -> int:
    day = 1980 + (date >> 9), date >> 5 & 15, date & 31
    return int(time.mktime((*day, clock >> 11, clock >> 5 & 63, (clock & 31) * 2, 0, 0, -1)))
