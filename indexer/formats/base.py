"""What a format is: it claims files, scans them, and reads their rows."""

import json
import re
import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Protocol, Self, TypeAlias, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from indexer.batch import Column
from indexer.decoders.dtypes import ITEM_SIZES
from indexer.errors import ShardError, SourceError, unsupported
from indexer.limits import MAX_INFLATED_BYTES, MAX_METADATA_BYTES, MAX_SHARD_ROWS
from indexer.options import BuildOptions
from indexer.schema import Field, FieldName, Integers, Kind
from indexer.storage.companions import Companions
from indexer.storage.extents import INDIRECT, Extent, ShardStream, finder
from indexer.storage.listing import SourcePath
from indexer.storage.stream import Origin, Stream
from indexer.units import format_size

HEAD_BYTES = 1024

# The arrays of a scan that tdfs itself understands
EPISODE_STARTS = "episode starts"  # the first row of each episode
STEP_COUNTS = "step counts"  # of rows that are whole episodes, whose reader is a `StepReader`
SPLIT_ROWS = "split "  # and then its name: the first row and the end of each run that is in it

# Given an offset and a size for each of some readers, those bytes of each one's shard.
ReadRanges: TypeAlias = Callable[[Integers, Integers], list[bytes]]


class NotAManifestError(SourceError):
    """A file that has a manifest's name is damaged, or is something else."""


class ScanStream(ShardStream):
    """A shard being scanned, whose address space grows as its members are found.

    `path` leads to the files beside it, and `companions` opens those that it depends on.
    """

    shard_name = ""  # in the index

    def __init__(self, origin: Origin, compressed: list[Extent], path: SourcePath) -> None:
        self.extents, self.path = list(compressed), path
        inflated_size = compressed[-1].start + compressed[-1].size if compressed else None
        super().__init__(origin, finder(self.extents), inflated_size, Companions(path))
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
        row_bytes: About how much memory a row takes once it is read, if that is far more than its
            share of the file.
        oddities: Counts of what is unusual, but no reason to refuse the shard, each under words
            such as "records with no key, left out". If the words end in "may have been cut
            short", a reader waits a little for a file that is still growing. If they end in "left
            out" or "in no sample", `tdfs pack` warns that its output lacks these.
    """

    samples: int = 0
    fields: dict[Field, int | None] = field(default_factory=dict)
    keys: list[str] | None = None
    classes: dict[FieldName, tuple[str, ...]] = field(default_factory=dict)
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)
    oddities: Counter[str] = field(default_factory=Counter)
    row_bytes: int = 0
    key_columns: list[list[int | str | None]] = field(default_factory=list)  # `--key`'s groups

    def check(self) -> None:
        """Raises `ValueError` for the mistakes of a plug-in that would give wrong samples."""
        if self.keys is not None and len(self.keys) != self.samples:
            raise ValueError(f"it gave {len(self.keys)} keys for {self.samples} samples")
        for path, kind, dtype, *_ in self.fields:
            if not isinstance(path, tuple):
                raise ValueError(f"a field's path is a tuple of names, not {path!r}")
            if kind == Kind.NUMBERS and dtype not in ITEM_SIZES:
                raise ValueError(f"the dtype of {path} is a name such as 'int64', not {dtype!r}")


def may_be_cut(oddities: Iterable[str]) -> bool:
    return any(words.endswith("may have been cut short") for words in oddities)


class Reader(Protocol):
    """One open shard. Several threads may call it at once, and it never crosses a fork."""

    def take(self, rows: Integers, fields: Sequence[Field]) -> Iterable[Column]:
        """These fields of these rows, which come in any order and may repeat.

        A column's positions count along `rows`. A field may come as several columns, or as none.
        """


@runtime_checkable
class StepReader(Reader, Protocol):
    """A reader of rows that are each an episode."""

    def take_steps(
        self, places: Integers, rows: Integers, fields: Sequence[Field]
    ) -> Iterable[Column]:
        """As `take`, but of one step of each row. A column's field is then that of a step."""


class RecordReader(ABC):
    """A reader of rows that are each a range of bytes, which reads a batch across shards at once.

    A shuffled batch has few rows in any one shard, so a `take` for each would be most of its cost.
    """

    def __init__(self, stream: ShardStream) -> None:
        self.stream = stream

    @classmethod
    @abstractmethod
    def take_together(
        cls, readers: Sequence[Self], rows: Integers, fields: Sequence[Field], read: ReadRanges
    ) -> Iterable[Column]:
        """A row of each reader. Raises `ValueError` for a record that cannot be parsed.

        `fields` may include some that only other shards have.
        """

    def take(self, rows: Integers, fields: Sequence[Field]) -> Iterable[Column]:
        def read(offsets: Integers, sizes: Integers) -> list[bytes]:
            return self.stream.read_many(offsets.tolist(), sizes.tolist())

        return self.take_together([self] * len(rows), rows, fields, read)


def check_row_count(shard: str, rows: int) -> None:
    if rows > MAX_SHARD_ROWS:
        raise ShardError(f"more rows than the limit of {MAX_SHARD_ROWS:,}", shard=shard)


def bounds_of(offsets: Sequence[NDArray[Any]], rows: Integers) -> tuple[Integers, Integers]:
    """Where each row starts and ends, given its own shard's offsets."""
    if len(set(map(id, offsets))) == 1:
        return offsets[0][rows].astype(np.int64), offsets[0][rows + 1].astype(np.int64)
    starts, ends = (list(map(np.ndarray.item, offsets, (rows + n).tolist())) for n in (0, 1))
    return np.array(starts, np.int64), np.array(ends, np.int64)


def json_array(value: object) -> NDArray[np.uint8]:
    """For a scan, which keeps only arrays. `json_in` gives the value back."""
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def json_in(array: NDArray[np.uint8]) -> Any:
    return json.loads(array.tobytes())


class Priority(IntEnum):
    """Of the files that a source has, only those of the highest priority are shards."""

    LAST = 0  # a format that also has other uses; of several, that with the most bytes counts
    TABLE = 1  # a format that is as often a table of labels beside the shards
    SHARD = 2


class Format(ABC):
    """A kind of shard. It needs a `name`, `scan` and `open`, and a way to know its files.

    Attributes:
        name: What the index and `--format` call it.
        suffixes: In lower case. A file named so must be a shard, which may be compressed.
        possible_suffixes: Those that count only on a compressed file, or under `--format`.
        manifest: The name of a file that says which shards of its folder count. `claim` is then
            asked only about folders that have it, and a source may name it in place of the folder.
        bookkeeping: Finds the locations of caches and logs that tools keep in this format.
        is_table: Whether other tools read a folder of these as one table. Then no index is put
            there, folders that start with `_` are passed over, and the files must share a column.
        is_dialect: Whether its files are those of a later format, with more said beside them.
        options: The keys that it takes from `format_options`.
        has_keys: Whether its scans give keys. If not, a sample is SHARD/ROW, or has a key field.
    """

    name: str
    suffixes: tuple[str, ...] = ()
    possible_suffixes: tuple[str, ...] = ()
    manifest: str | None = None
    bookkeeping: re.Pattern[str] | None = None
    is_table = False
    is_dialect = False
    options: tuple[str, ...] = ()
    has_keys = False
    reads_in_blocks = False  # whether a compressed shard is entered midway where it can be
    priority = Priority.SHARD

    label: str  # what messages call it, if not by its name

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls) and "label" not in vars(cls):
            cls.label = cls.name

    # Finding shards

    def is_named(self, name: str) -> bool:
        """Whether a file's name, in lower case and without `.gz` or the like, promises it."""
        return name.endswith(self.suffixes)

    def recognises(self, head: bytes) -> bool:
        """Whether a file with these first 1,024 bytes is of this format, whatever its name."""
        return False

    @property
    def has_signature(self) -> bool:
        return type(self).recognises is not Format.recognises

    def claim(self, folder: SourcePath, options: BuildOptions) -> list[SourcePath] | None:
        """The shards that a folder declares: what its manifest lists, or `[folder]` if it is one.

        With None, its files are taken one by one, by name and by content. Raises
        `NotAManifestError` if the file with the manifest's name is something else.
        """
        return None

    def has_end(self, file: Stream) -> bool:
        """Whether a file also ends as this format does, and so is no part of a split archive."""
        return True

    def why_unfinished(self, location: str) -> str | None:
        """For a new local shard that scans well: why it may still be being copied, if it may."""
        return None

    # Reading them

    @abstractmethod
    def scan(self, stream: ScanStream, options: BuildOptions) -> Scan | None:
        """Raises `DamagedShardError` for a bad file, and gives None for one of another format."""

    @abstractmethod
    def open(self, stream: ShardStream, scan: Scan) -> Reader:
        """The file has the size and the sampled blocks of the one that was scanned.

        The scan comes without its keys, classes and oddities.
        """

    def reconcile(self, fields: Collection[Field]) -> Mapping[Field, Field]:
        """Of the fields of all its shards, those that its readers should give in another form."""
        return {}

    def checksum_failures(self, stream: ScanStream) -> Iterator[str]:
        """For `tdfs verify --deep`: what fails the checksums that the format keeps, if any."""
        return iter(())


def read_side_file(file: Origin, limit: int = MAX_METADATA_BYTES) -> bytes:
    """All of a small file that describes shards. Raises `ValueError` for a large one."""
    if file.size > limit:
        raise ValueError(f"over the limit of {limit} bytes")
    return file.read(0, file.size)
