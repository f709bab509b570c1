"""What a format is: it claims files, scans them, and reads their rows."""

import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from numpy.typing import NDArray

from indexer.batch import Column
from indexer.errors import SourceError, unsupported
from indexer.limits import MAX_INFLATED_BYTES, MAX_METADATA_BYTES
from indexer.oddities import Oddity
from indexer.options import BuildOptions
from indexer.schema import Field, FieldName, Integers
from indexer.storage.extents import INDIRECT, DecodeExtent, Extent, ShardStream, finder
from indexer.storage.listing import SourcePath
from indexer.storage.stream import Origin, Stream
from indexer.units import format_size

HEAD_BYTES = 1024


class NotAManifestError(SourceError):
    """A file that has a manifest's name is damaged, or is something else."""


class ScanStream(ShardStream):
    """A shard being scanned, whose address space grows as its members are found.

    `path` leads to the files beside it.
    """

    has_format_1_rules = False  # under which dot folders held samples, and paths had any depth

    def __init__(
        self, origin: Origin, compressed: list[Extent], path: SourcePath, decode: DecodeExtent
    ) -> None:
        self.extents, self.path = list(compressed), path
        inflated_size = compressed[-1].start + compressed[-1].size if compressed else None
        super().__init__(origin, finder(self.extents), inflated_size, decode)
        self._next_start = INDIRECT

    def add_extent(
        self, size: int, method: str, offset: int, length: int, detail: bytes, follows: bool = False
    ) -> int:
        """Give an address to a member that cannot be read where it lies.

        One that `follows` starts just where the last one ended.
        """
        start = self._next_start - follows
        if size > MAX_INFLATED_BYTES or start > INDIRECT << 8:
            limit = format_size(MAX_INFLATED_BYTES)
            raise unsupported(self.name, offset, f"a member expands past the limit of {limit}")
        self.extents.append(Extent(start, size, method, offset, length, detail))
        self._next_start = start + size + 1
        return start

    def _open(self, extent: Extent) -> Stream:
        """An open extent refers to its stream. Doing so weakly frees both when the scan ends."""
        return ShardStream._open(weakref.proxy(self), extent)


@dataclass
class Scan:
    """What a format found in one shard. The index keeps it, and gives it back to `Format.open`.

    Attributes:
        samples: How many rows the shard has.
        fields: How many rows have each field; or None, where only reading them would tell.
        keys: Each row's key. Without them a row is known as SHARD/ROW.
        classes: For a label, what its numbers stand for.
        arrays: What the format needs to find its rows again, such as their offsets.
        oddities: Counts of what is unusual, but no reason to refuse the shard.
    """

    samples: int = 0
    fields: dict[Field, int | None] = field(default_factory=dict)
    keys: list[str] | None = None
    classes: dict[FieldName, tuple[str, ...]] = field(default_factory=dict)
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)
    oddities: Counter[Oddity] = field(default_factory=Counter)


class Reader(Protocol):
    """One open shard. Several threads may call it at once, and it never crosses a fork."""

    def take(self, rows: Integers, fields: Sequence[Field]) -> Iterable[Column]:
        """These fields of these rows, which come in any order and may repeat.

        A column's positions count along `rows`. A field may come as several columns, or as none.
        """


class Format(ABC):
    """A kind of shard."""

    name: str
    label = ""  # in messages, for a format that gives way
    gives_way = False  # whether its files are no shards beside those of a format that does not
    suffixes: tuple[str, ...]  # a file named so must be a shard
    manifest: str | None = None  # the name of a file that says which shards of its folder count
    has_keys = False  # if not, a sample is SHARD/ROW, unless the index has a key field
    reads_in_blocks = False  # whether a compressed shard is entered midway where it can be

    @abstractmethod
    def recognises(self, head: bytes) -> bool:
        """Whether a stream with these first `HEAD_BYTES` may be of this format."""

    @abstractmethod
    def scan(self, stream: ScanStream, options: BuildOptions) -> Scan | None:
        """None if a closer look shows another format."""

    @abstractmethod
    def open(self, stream: ShardStream, scan: Scan) -> Reader:
        """The file has the size and the sampled blocks of the one that was scanned.

        The scan comes without its keys, classes and oddities.
        """

    def reconcile(self, fields: Collection[Field]) -> Mapping[Field, Field]:
        """Given the fields of a whole index, those that its readers should give in another form."""
        return {}

    def decode(self, stream: ShardStream, extent: Extent) -> Iterator[bytes]:
        """The bytes of an extent that its scan gave the method `DECODED`."""
        raise NotImplementedError

    def checksum_failures(self, stream: ScanStream) -> Iterator[str]:
        """What fails the checksums that the format keeps of its payload, if it keeps any."""
        return iter(())

    def has_end(self, file: Stream) -> bool:
        """Whether a file that starts as this format also ends as it, as far as a glance tells."""
        return True

    def folder_is_shard(self, folder: SourcePath) -> bool:
        return False

    def listed_shards(self, folder: SourcePath) -> list[SourcePath]:
        """What the folder's manifest lists. Raises `NotAManifestError` if it is some other file."""
        return []


def read_side_file(file: Origin, limit: int = MAX_METADATA_BYTES) -> bytes:
    """All of a small file that describes shards. Raises `ValueError` for a large one."""
    if file.size > limit:
        raise ValueError(f"over the limit of {limit} bytes")
    return file.read(0, file.size)
