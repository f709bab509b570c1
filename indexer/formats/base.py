"""What a format must do, and what it is given to do it with."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from indexer import limits
from indexer.errors import damaged
from indexer.formats.contents import Contents
from indexer.layout import Record
from indexer.names import Split
from indexer.storage.extents import INDIRECT, Extent, ShardStream, finder
from indexer.storage.stream import Origin
from indexer.units import format_size

HEAD_BYTES = 1024


class ScanStream(ShardStream):
    """A shard being scanned, whose address space grows as its members are found."""

    def __init__(self, origin: Origin, compressed: list[Extent]) -> None:
        self.extents = list(compressed)
        inflated_size = compressed[-1].start + compressed[-1].size if compressed else None
        super().__init__(origin, finder(self.extents), inflated_size)
        self._next_start = INDIRECT

    def add_extent(self, size: int, method: str, offset: int, length: int, detail: bytes) -> int:
        """Give an address to a member that cannot be read where it lies."""
        start = self._next_start
        if size > limits.INFLATED_BYTES or start > INDIRECT << 8:
            limit = format_size(limits.INFLATED_BYTES)
            raise damaged(self.name, offset, f"a member expands past the limit of {limit}")
        self.extents.append(Extent(start, size, method, offset, length, detail))
        self._next_start += size + 1
        return start


class Format(ABC):
    """Scans a shard into records. Reading them back is the same for every format."""

    name: str
    suffixes: tuple[str, ...]  # a file named so must be a shard
    has_keys = False  # whether samples have keys of their own, rather than SHARD/ROW
    reads_in_blocks = False  # whether a compressed shard is entered midway where it can be
    samples_have_headers = True  # if not, a copied shard has all its headers checked at once

    @abstractmethod
    def recognises(self, head: bytes) -> bool:
        """Whether a stream with these first `HEAD_BYTES` may be of this format."""

    @abstractmethod
    def scan(self, stream: ScanStream, split: Split) -> Contents | None:
        """None if a closer look shows another format."""

    @abstractmethod
    def headers_match(self, stream: ShardStream, record: Record) -> bool:
        """Whether the shard's own headers still put the record's parts where the index does."""

    def checksum_failures(self, stream: ScanStream) -> Iterator[str]:
        """What fails the checksums that the format keeps of its payload, if it keeps any."""
        return iter(())

    def folder_is_shard(self, path: str, names: set[str]) -> bool:
        """Whether the directory with these entries is itself one shard."""
        return False

    def listed_shards(self, path: str, names: set[str]) -> list[str] | None:
        """Paths of the shards that a manifest in the directory lists, if it has one."""
        return None


def stored_members(stream: ShardStream, record: Record) -> Iterator[tuple[str, int, int, int]]:
    """Path, offset in the archive, size and header length of each member with a record's bytes."""
    for position, part in enumerate(record.layout):
        offset, size = record.spans[2 * position : 2 * position + 2]
        link = record.links.get(position)
        path = link.member if link else record.key + part.suffix
        if path and part.header:
            yield path, stream.stored_offset(offset), size, part.header
