"""Plain zip shards, grouped into samples like tars.

`zipfile` will not do for the directory: it garbles unflagged UTF-8 names, and does not notice one
that has lost entries.
"""

import stat
import struct
import time
import zlib
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from indexer.errors import ShardError, damaged, unsupported
from indexer.formats.archive import Listing
from indexer.formats.base import ScanStream
from indexer.formats.grouping import group_samples
from indexer.formats.offset_tables import OffsetFormat, OffsetScan, stored_members
from indexer.limits import MAX_METADATA_BYTES, MAX_PATH_BYTES
from indexer.names import normalise, to_text
from indexer.options import BuildOptions
from indexer.records import Record
from indexer.storage.extents import ShardStream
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

_CODECS = {8: "deflate", 9: "deflate64", 12: "bz2", 14: "zip-lzma", 93: "zstd", 95: "xz"}
_UNREAD_METHODS = {6: "method 6 (implode)", 98: "method 98 (PPMd)"}
_ENCRYPTED, _HAS_DESCRIPTOR = 0x1, 0x8
_DESCRIPTOR_SIZES = (12, 16, 20, 24)
_HEADERS_AT_ONCE, _USUAL_HEADER_BYTES = 256, 1024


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


class ZipDirectory(NamedTuple):
    offset: int
    entry_count: int
    shift: int  # bytes of other data before the zip, which its offsets do not count
    data: bytes


def find_end(stream: Stream) -> int | None:
    start = max(0, stream.size - _END.size - _LONGEST_COMMENT)
    tail = stream.read(start, stream.size - start)
    at = tail.rfind(END_MAGIC, 0, max(0, len(tail) - _END.size + len(END_MAGIC)))
    return start + at if at >= 0 else None


def read_directory(stream: Stream) -> ZipDirectory:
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
        raise unsupported(
            stream.name, end, "one part of a split zip; join the parts with `zip -s 0`"
        )
    if size + offset > end:
        raise damaged(stream.name, end, "damaged zip end record")
    if size > MAX_METADATA_BYTES:
        cause = f"a central directory of {size} bytes is over the limit"
        raise unsupported(stream.name, end, cause)
    return ZipDirectory(end - size, count, end - size - offset, stream.read(end - size, size))


def _read_entries(shard: str, directory: ZipDirectory) -> list[ZipEntry]:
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


def _entry(directory: ZipDirectory, position: int) -> tuple[ZipEntry, int]:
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


class Zip(OffsetFormat):
    name = "zip"
    suffixes: tuple[str, ...] = (".zip",)
    has_keys = True

    def recognises(self, head: bytes) -> bool:
        return head.startswith((LOCAL_MAGIC, END_MAGIC))

    def scan(self, stream: ScanStream, options: BuildOptions) -> OffsetScan | None:
        archive = ZipArchive(stream, read_directory(stream))
        return group_samples(stream, archive.listing, options)

    def headers_match(self, stream: ShardStream, record: Record) -> bool:
        for path, offset, _, header in stored_members(stream, record):
            raw = stream.read_within(offset - header, header, "a zip header")
            magic, _, _, name_length, extra_length = LOCAL.unpack_from(raw)
            if magic != LOCAL_MAGIC or LOCAL.size + name_length + extra_length != header:
                return False
            if not _may_be_named(raw[LOCAL.size : LOCAL.size + name_length], path):
                return False
        return True

    def has_end(self, file: Stream) -> bool:
        return find_end(file) is not None

    def checksum_failures(self, stream: ScanStream) -> Iterator[str]:
        archive = ZipArchive(stream, read_directory(stream))
        for member, entry in enumerate(archive.entries):
            try:
                if not archive.passes_crc(member) and not self.may_have_stale_crc(entry):
                    yield f"{entry.name} fails its CRC"
            except ShardError as error:
                yield f"{entry.name}: {error.cause}"

    def may_have_stale_crc(self, entry: ZipEntry) -> bool:
        return False


class ZipArchive:
    """A zip's members, each checked against its local header."""

    def __init__(self, stream: ScanStream, directory: ZipDirectory) -> None:
        self._stream = stream
        self.entries = sorted(_read_entries(stream.name, directory))
        self.listing = Listing()
        self._spans: list[tuple[int, int]] = []
        ends = [entry.header_offset for entry in self.entries[1:]] + [directory.offset]
        for member, (entry, end) in enumerate(zip(self.entries, ends, strict=False)):
            if (
                stream.origin.is_remote
                and not stream.inflated_size
                and not member % _HEADERS_AT_ONCE
            ):
                starts = [e.header_offset for e in self.entries[member : member + _HEADERS_AT_ONCE]]
                stream.origin.prefetch(starts, [_USUAL_HEADER_BYTES] * len(starts))
            self._add(entry, end)
        self.listing.check_depth(stream)

    def passes_crc(self, member: int) -> bool:
        checksum = 0
        for chunk in self._stream.chunks(*self._spans[member]):
            checksum = zlib.crc32(chunk, checksum)
        return checksum == self.entries[member].crc

    def _add(self, entry: ZipEntry, end: int) -> None:
        member = len(self._spans)
        header = _header_length(self._stream, entry)
        stored_at = entry.header_offset + header
        gap = end - stored_at - entry.stored_size
        if gap < 0:
            raise self._damaged(entry, "overlaps what follows it")
        offset = self._address(entry, stored_at)
        self._spans.append((offset, entry.size))
        # A gap is legal, but is also how a damaged header length would show.
        expected_gaps = _DESCRIPTOR_SIZES if entry.flags & _HAS_DESCRIPTOR else (0,)
        if gap not in expected_gaps and not self.passes_crc(member):
            raise self._damaged(entry, "fails its CRC")

        size, permissions = entry.size, entry.unix_mode & 0o777
        if entry.name.endswith("/"):
            mode, size = stat.S_IFDIR | (permissions or 0o755), 0
        elif stat.S_ISLNK(entry.unix_mode & 0xFFFF):
            if size > MAX_PATH_BYTES:
                raise self._unsupported(entry, "is a link whose text is over the limit")
            self.listing.link_targets[member] = to_text(self._stream.read(offset, size))
            mode, size = stat.S_IFLNK | 0o777, 0
        else:
            mode = stat.S_IFREG | (permissions or 0o644)
        self.listing.add(entry.name, offset, size, mode, entry.mtime, header)

    def _address(self, entry: ZipEntry, stored_at: int) -> int:
        if entry.flags & _ENCRYPTED:
            raise self._unsupported(entry, "is encrypted")
        if len(entry.raw_name) > MAX_PATH_BYTES:
            raise self._unsupported(entry, f"has a name over the limit of {MAX_PATH_BYTES} bytes")
        if entry.method == 0:
            if entry.size != entry.stored_size:
                raise self._damaged(entry, "is not compressed, yet has two sizes")
            return stored_at
        if entry.method not in _CODECS:
            method = _UNREAD_METHODS.get(entry.method, f"method {entry.method}")
            raise self._unsupported(entry, f"uses compression {method}, which is not read")
        if entry.crc and not entry.size:
            raise self._damaged(entry, "is empty, yet has a CRC")
        checksum = entry.crc.to_bytes(4, "little")
        return self._stream.add_extent(
            entry.size, _CODECS[entry.method], stored_at, entry.stored_size, checksum
        )

    def _unsupported(self, entry: ZipEntry, cause: str) -> ShardError:
        return unsupported(self._stream.name, entry.header_offset, f"{entry.name[:200]} {cause}")

    def _damaged(self, entry: ZipEntry, cause: str) -> ShardError:
        return damaged(self._stream.name, entry.header_offset, f"{entry.name[:200]} {cause}")


def _header_length(stream: Stream, entry: ZipEntry) -> int:
    raw = stream.read_within(entry.header_offset, LOCAL.size + len(entry.raw_name), "a zip header")
    magic, _, method, name_length, extra_length = LOCAL.unpack_from(raw)
    found = magic, method, name_length, raw[LOCAL.size :]
    if found != (LOCAL_MAGIC, entry.method, len(entry.raw_name), entry.raw_name):
        cause = f"the header of {entry.name[:200]} disagrees with the zip directory"
        raise damaged(stream.name, entry.header_offset, cause)
    return int(LOCAL.size + name_length + extra_length)


def _may_be_named(raw_name: bytes, path: str) -> bool:
    """Only the directory says which code page a name is in, so other text than UTF-8 passes."""
    try:
        name = raw_name.decode()
    except UnicodeDecodeError:
        return not path.isascii()
    return path in (normalise(name), normalise(name.replace("\\", "/")))
