"""Plain zip shards, grouped into samples like tars."""

import stat
import zlib
from collections.abc import Iterator

from indexer import limits
from indexer.errors import ShardError, damaged
from indexer.formats import zip_directory
from indexer.formats.base import Format, ScanStream, stored_members
from indexer.formats.contents import Contents
from indexer.formats.grouping import group_samples
from indexer.formats.listing import Listing
from indexer.formats.zip_directory import END_MAGIC, LOCAL, LOCAL_MAGIC, Directory, ZipEntry
from indexer.layout import Record
from indexer.names import Split, normalise, to_text
from indexer.storage.extents import ShardStream
from indexer.storage.stream import Stream

_CODECS = {8: "deflate", 12: "bz2", 14: "zip-lzma", 93: "zstd", 95: "xz"}
_ENCRYPTED, _HAS_DESCRIPTOR = 0x1, 0x8
_DESCRIPTOR_SIZES = (12, 16, 20, 24)
_HEADERS_AT_ONCE, _USUAL_HEADER_BYTES = 256, 1024


class Zip(Format):
    name = "zip"
    suffixes: tuple[str, ...] = (".zip",)
    has_keys = True

    def recognises(self, head: bytes) -> bool:
        return head.startswith((LOCAL_MAGIC, END_MAGIC))

    def scan(self, stream: ScanStream, split: Split) -> Contents | None:
        archive = ZipArchive(stream, zip_directory.read_directory(stream))
        return group_samples(archive.listing, split)

    def headers_match(self, stream: ShardStream, record: Record) -> bool:
        for path, offset, _, header in stored_members(stream, record):
            raw = stream.read_within(offset - header, header, "a zip header")
            magic, _, _, name_length, extra_length = LOCAL.unpack_from(raw)
            if magic != LOCAL_MAGIC or LOCAL.size + name_length + extra_length != header:
                return False
            if not _may_be_named(raw[LOCAL.size : LOCAL.size + name_length], path):
                return False
        return True

    def checksum_failures(self, stream: ScanStream) -> Iterator[str]:
        archive = ZipArchive(stream, zip_directory.read_directory(stream))
        for member, entry in enumerate(archive.entries):
            try:
                if not archive.passes_crc(member) and not self.may_have_stale_crc(entry):
                    yield f"{entry.name} fails its CRC"
            except ShardError as error:
                yield f"{entry.name}: {str(error).removeprefix(f'{stream.name}: ')}"

    def may_have_stale_crc(self, entry: ZipEntry) -> bool:
        return False


class ZipArchive:
    """A zip's members, each checked against its local header."""

    def __init__(self, stream: ScanStream, directory: Directory) -> None:
        self._stream = stream
        self.entries = sorted(zip_directory.entries(stream.name, directory))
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
            raise self._refuse(entry, "overlaps what follows it")
        offset = self._address(entry, stored_at)
        self._spans.append((offset, entry.size))
        # A gap is legal, but is also how a damaged header length would show.
        expected_gaps = _DESCRIPTOR_SIZES if entry.flags & _HAS_DESCRIPTOR else (0,)
        if gap not in expected_gaps and not self.passes_crc(member):
            raise self._refuse(entry, "fails its CRC")

        size, permissions = entry.size, entry.unix_mode & 0o777
        if entry.name.endswith("/"):
            mode, size = stat.S_IFDIR | (permissions or 0o755), 0
        elif stat.S_ISLNK(entry.unix_mode & 0xFFFF):
            if size > limits.PATH_BYTES:
                raise self._refuse(entry, "is a link whose text is over the limit")
            self.listing.link_targets[member] = to_text(self._stream.read(offset, size))
            mode, size = stat.S_IFLNK | 0o777, 0
        else:
            mode = stat.S_IFREG | (permissions or 0o644)
        self.listing.add(entry.name, offset, size, mode, entry.mtime, header)

    def _address(self, entry: ZipEntry, stored_at: int) -> int:
        if entry.flags & _ENCRYPTED:
            raise self._refuse(entry, "is encrypted")
        if len(entry.raw_name) > limits.PATH_BYTES:
            raise self._refuse(entry, f"has a name over the limit of {limits.PATH_BYTES} bytes")
        if entry.method == 0:
            if entry.size != entry.stored_size:
                raise self._refuse(entry, "is not compressed, yet has two sizes")
            return stored_at
        if entry.method not in _CODECS:
            raise self._refuse(entry, f"uses compression method {entry.method}, which is not read")
        if entry.crc and not entry.size:
            raise self._refuse(entry, "is empty, yet has a CRC")
        checksum = entry.crc.to_bytes(4, "little")
        return self._stream.add_extent(
            entry.size, _CODECS[entry.method], stored_at, entry.stored_size, checksum
        )

    def _refuse(self, entry: ZipEntry, cause: str) -> ShardError:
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
