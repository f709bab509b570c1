"""The shards of a build that this process has open, each checked to be what was indexed."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from indexer.batch import Column, Spans, Values
from indexer.cached import cached_property
from indexer.database.catalog import Catalog
from indexer.database.rows import ShardRow
from indexer.decoders.dtypes import STORED_DTYPES
from indexer.errors import ShardError, StaleShardError, TdfsError, TouchedShardError, reason, stale
from indexer.formats.base import Format, Reader, RecordReader, Scan, StepReader
from indexer.formats.files import version_of
from indexer.formats.offset_tables import OffsetFormat
from indexer.formats.registry import format_named
from indexer.reading.copies import HeaderCheck, is_known_copy, note_copy
from indexer.schema import ANY_LENGTH, Field, Integers, Kind, Selection, is_selected
from indexer.storage import locations
from indexer.storage.cache import Cache
from indexer.storage.extents import InnerFile, ShardStream
from indexer.storage.file_set import FileSet
from indexer.storage.local import LocalFile, is_same_inode
from indexer.storage.locations import Access
from indexer.storage.loose import LooseFiles
from indexer.storage.opening import open_whole
from indexer.storage.stream import Origin, thread_map

_T = TypeVar("_T")
_R = TypeVar("_R")

_SMALLEST_SHARED_ARRAY = 256 << 10


class _OpenReader(NamedTuple):
    reader: Reader
    process: int
    selected: dict[Selection, tuple[Field, ...]]


class OpenShards:
    """A catalog, and the means to read the shards that it describes. Each opens on first use.

    `root` is the folder or URL that the shards are in now, if they have moved.
    """

    def __init__(
        self,
        catalog: Catalog,
        root: str | os.PathLike[str] | None = None,
        access: Access | None = None,
    ) -> None:
        self.catalog, self.access = catalog, access or Access()
        if catalog.is_downloaded and catalog.segments:
            catalog.segments.access = self.access
        self.root = None if root is None else os.fspath(root)
        if self.root is not None:
            is_remote = locations.is_url(self.root)
            self.root = (self.access.admit_folder if is_remote else os.path.abspath)(self.root)
        self.cold_batches = 0  # how many more to fetch ahead for
        self._shards: dict[int, Shard] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        access = None if self.access == Access() else self.access
        return OpenShards, (self.catalog, self.root, access)

    def __getitem__(self, number: int) -> "Shard":
        shard = self._shards.get(number)
        if shard is None:
            row = self.catalog.shard(number)
            shard = Shard(
                number, row, self.location(row), self.catalog, self.access, self._outer(row)
            )
            self._shards[number] = shard
        return shard

    @cached_property
    def files(self) -> FileSet:
        """The shards that have been found to be plain local files."""
        return FileSet(self.catalog.shard_count)

    @cached_property
    def is_remote(self) -> bool:
        """Whether any shard is behind a URL."""
        return locations.is_url(self.root) if self.root else self.catalog.has_remote_shards

    def each(self, function: Callable[[_T], _R], items: Sequence[_T]) -> list[_R]:
        """For calls that read shards. Remote ones wait together."""
        return thread_map(function, items, when=self.is_remote)

    def take_together(
        self, numbers: Integers, rows: Integers, selection: Selection
    ) -> list[Column] | None:
        """A row of each of these shards, if they are plain local files with one `RecordReader`.

        With None, each is asked alone, which also retries a touched one and names one that fails.
        """

        def read(offsets: Integers, sizes: Integers) -> list[bytes]:
            pieces = self.files.read(numbers, offsets[:, None], sizes[:, None])
            if pieces is None:
                raise StaleShardError
            return pieces

        try:
            first = None if self.is_remote else self[numbers.item(0)].opened().reader
            if isinstance(first, RecordReader):
                listed = numbers.tolist()
                opened: dict[int, Any] = {n: self[n].opened().reader for n in set(listed)}
                if len(set(map(type, opened.values()))) == 1 and self._are_plain(numbers):
                    readers = list(map(opened.__getitem__, listed))
                    columns = first.take_together(readers, rows, self._selected(selection), read)
                    return _checked(columns, len(rows))
        except (TdfsError, ValueError):
            for number in numbers.tolist():
                self.files.remove(number)
        return None

    def location(self, row: ShardRow) -> str:
        if self.root:
            is_prefix = row.is_folder and not row.is_loose and locations.is_url(self.root)
            return locations.join(self.root, f"./{row.name}") + "/" * is_prefix
        return self.catalog.location(row)

    def reopen(self, numbers: Iterable[int]) -> None:
        """The next read judges these shards afresh."""
        for number in numbers:
            self.files.remove(number)
            self[number].close()

    def close(self) -> None:
        for shard in list(self._shards.values()):  # which another thread may be adding to
            shard.close()
        self._shards.clear()
        vars(self).pop("files", None)
        self.catalog.close()

    @cached_property
    def _selected(self) -> Callable[[Selection], list[Field]]:
        fields = self.catalog.fields
        return lru_cache(64)(lambda selection: [f for f in fields if is_selected(f, selection)])

    def _are_plain(self, numbers: Integers) -> bool:
        if not self.files.has_all(numbers):
            for number in set(numbers.tolist()):
                if not (file := self[number].plain_file()):
                    return False
                self.files.add(number, file)
        return True

    def _outer(self, row: ShardRow) -> "Shard | None":
        if not (member := row.as_member):
            return None
        number = self.catalog.shard_named(row.name.removesuffix(f"/{member.path}"))
        if number is None:
            raise self.catalog.database.damaged(f"the shard that holds {row.name} has no entry")
        return self[number]


class Shard:
    """One indexed shard. Its stream is handed out only once the file is known to be the same.

    The very file that was indexed is trusted. Any other with the same size and sampled blocks has
    the headers of each sample checked as it is read, until one scan has shown that all are right.
    """

    def __init__(
        self,
        number: int,
        row: ShardRow,
        location: str,
        catalog: Catalog,
        access: Access,
        outer: "Shard | None",
    ) -> None:
        self.number, self.row, self.location = number, row, location
        self._catalog, self._access, self._outer = catalog, access, outer
        self._stream: ShardStream | None = None
        self._row_check: HeaderCheck | None = None
        self._opened: _OpenReader | None = None

    @property
    def format(self) -> Format:
        return format_named(self.row.format)

    @property
    def has_keys(self) -> bool:
        return self._catalog.has_keys(self.row)

    def stream(self) -> ShardStream:
        return self._stream or self._open()

    def stream_for(self, rows: Sequence[int]) -> ShardStream:
        """The stream, once it is sure to have these records where the index says."""
        stream = self._stream or self._open()
        if (check := self._row_check) and check.check_rows(rows):
            self._row_check = None
        return stream

    def read(self, row: int, offset: int, size: int) -> bytes:
        """Some of the bytes of one record."""
        try:
            return self.stream_for((row,)).read(offset, size)
        except TouchedShardError:
            self.close()
            return self.stream_for((row,)).read(offset, size)

    def scan(self) -> Scan:
        """Of a shard that has a reader."""
        return self._catalog.scan(self.number)

    def take(
        self, rows: Integers, selection: Selection, places: Integers | None = None
    ) -> list[Column]:
        """What the shard's reader gives: with `places`, for one step of each row."""
        try:
            return self._take(rows, selection, places)
        except TouchedShardError:
            self.close()
            return self._take(rows, selection, places)

    def _take(self, rows: Integers, selection: Selection, places: Integers | None) -> list[Column]:
        stream = self.stream()
        try:
            reader, fields = self._reader_for(selection)
            take = reader.take
            if places is not None and isinstance(reader, StepReader):
                take = partial(reader.take_steps, places)
            columns = _checked(take(rows, fields), len(rows)) if fields else []
        except TdfsError as error:
            if type(error) is StaleShardError:
                self.mark_changed(stream.origin)
            raise
        except Exception as error:  # a format's library has errors of its own
            raise self._unreadable(error) from error
        stream.origin.check()  # the reader may have answered from a cache
        return columns

    def opened(self) -> _OpenReader:
        if self._opened and self._opened.process != os.getpid():
            self._opened = None  # before it opens again, since a library may allow only one
        if (opened := self._opened) is None:
            scan = self.scan()
            scan.arrays = {name: self._shared(name, own) for name, own in scan.arrays.items()}
            try:
                reader = self.format.open(self.stream(), scan)
            except TdfsError:
                raise
            except Exception as error:
                raise self._unreadable(error) from error
            opened = self._opened = _OpenReader(reader, os.getpid(), {None: tuple(scan.fields)})
        return opened

    def _shared(self, name: str, array: NDArray[Any]) -> NDArray[Any]:
        """A large array of its scan, in memory that all the processes of a machine share."""
        if array.nbytes < _SMALLEST_SHARED_ARRAY:
            return array
        key = f"array {self.row.stamp} {self.row.scan} {name}"
        return np.frombuffer(Cache().mapped(key, array.tobytes), array.dtype).reshape(array.shape)

    def _unreadable(self, error: Exception) -> ShardError:
        self.stream().origin.check()  # a change is the better explanation
        cause = f"cannot be read as {self.format.label}: {reason(error)}"
        return ShardError(cause, shard=self.location)

    def _reader_for(self, selection: Selection) -> tuple[Reader, tuple[Field, ...]]:
        opened = self.opened()
        if (fields := opened.selected.get(selection)) is None:
            fields = tuple(f for f in opened.selected[None] if is_selected(f, selection))
            opened.selected[selection] = fields
        return opened.reader, fields

    def check_headers(self) -> None:
        """Raises unless the shard's own headers put every record where the index does."""
        self._header_check(self.stream()).check_headers()

    def found_once(self, question: str, find: Callable[[], Integers]) -> Integers:
        return np.frombuffer(self.kept(question, lambda: find().astype("<i8").tobytes()), "<i8")

    def kept(self, question: str, find: Callable[[], bytes]) -> bytes:
        """What `find` gives for this version of the shard. Of ranks that ask, only one calls it."""
        return Cache.for_results().get_or_make(f"{self.version()} {question}", find)

    def version(self) -> str:
        """For the key of anything that is worked out from its samples."""
        row = self.row
        key = f"{self.location!r} {row.stamp} {row.samples} {row.ring} {row.scan} {row.companions}"
        if row.is_loose:
            return f"{key} {version_of(LooseFiles(self.location, self._access, row.stamp))}"
        with suppress(OSError):  # a shard that is rewritten in place may still pass for a copy
            key += f" {os.stat(self.location).st_mtime_ns}"
        return key

    def plain_file(self) -> LocalFile | None:
        """The file, if it has the offsets below `INDIRECT` as they are and no row needs a check."""
        origin = self.stream().origin
        is_plain = self.row.inflated_size is None and not self._row_check
        return origin if is_plain and isinstance(origin, LocalFile) else None

    def close(self) -> None:
        """The next read judges the shard afresh."""
        self._stream = self._opened = None
        if self._outer:
            self._outer.close()

    def mark_changed(self, origin: Origin) -> None:
        """Tells the next refresh that the file is no copy of the one that was indexed."""
        note_copy(self.location, self.row.stamp, origin.stamp, is_same=False)
        if self._outer:
            self._outer.mark_changed(self._outer.stream().origin)

    def _open_origin(self) -> Origin:
        row = self.row
        if self._outer and (member := row.as_member):
            outer = self._outer.stream_for((member.row,))
            return InnerFile(self.location, outer, member.offset, member.size, row.stamp)
        return open_whole(self.location, row.part_stamps, self._access, row.stamp)

    def _open(self) -> ShardStream:
        indexed, origin = self.row.stamp, self._open_origin()
        if origin.stamp.size != indexed.size:
            sizes = f"{indexed.size} bytes then, {origin.stamp.size} now"
            raise stale(self.location, f"the shard has changed since it was indexed ({sizes})")
        if origin.stamp.fingerprint != indexed.fingerprint:
            if self._outer:  # whose own sampled blocks may not show it
                self.mark_changed(origin)
            raise stale(self.location, "the shard's content has changed since it was indexed")
        if origin.stamp.mtime_ns != indexed.mtime_ns and self._may_have_other_values(origin):
            raise stale(self.location, "the shard has been written to since it was indexed")
        find = partial(self._catalog.extent, self.number)
        companions = self.row.companions_at(self.location, self._access)
        stream = ShardStream(origin, find, self.row.inflated_size, companions)
        stream.is_copy = origin.stamp != indexed or bool(self.row.is_copy)
        # A reader goes by the file's own headers, so only the index's offsets can be out of date.
        own, check = self.format if stream.is_copy else None, None
        if isinstance(own, OffsetFormat) and not is_known_copy(
            self.location, indexed, origin.stamp
        ):
            if own.samples_have_headers:
                check = self._header_check(stream)
            else:
                self._header_check(stream).check_by_scan()
        self._row_check, self._stream = check, stream
        return stream

    def _may_have_other_values(self, origin: Origin) -> bool:
        """Headers cannot vouch for values that the index keeps. A copy has a new time anyway."""
        options = self._catalog.options
        return (
            bool(options.columns or options.key_field)
            and locations.is_local(self.location)
            and is_same_inode(self.row.version, origin.stamp.version)
        )

    def _header_check(self, stream: ShardStream) -> HeaderCheck:
        def no_copy(cause: str) -> StaleShardError:
            self.mark_changed(stream.origin)
            return stale(self.location, cause)

        return HeaderCheck(self._catalog, self.number, self.location, stream, self._access, no_copy)


class StoredBytes:
    """A span of a shard as `Content`, which is read only as far as it is asked for."""

    __slots__ = ("offset", "row", "shard", "size")

    def __init__(self, shard: Shard, row: int, offset: int, size: int) -> None:
        self.shard, self.row, self.offset, self.size = shard, row, offset, size

    def read(self, offset: int, size: int) -> bytes:
        return self.shard.read(self.row, self.offset + offset, size)

    @property
    def version(self) -> str:
        """The same only for the same bytes."""
        return f"{self.shard.location!r} {self.shard.stream().origin.stamp} {self.offset}"


def _checked(given: Iterable[Column], rows: int) -> list[Column]:
    """A plug-in's mistake must not become a wrong sample."""
    columns = list(given)
    for field, values, positions in columns:
        count = len(values.sizes if isinstance(values, Spans) else values)
        if count != (rows if positions is None else len(positions)):
            raise ValueError(f"its reader gave {count} values of {'/'.join(field.name)!r}")
        is_fixed = field.kind == Kind.NUMBERS and ANY_LENGTH not in field.shape
        if is_fixed and not _are_as_declared(field, values):
            declared = f"{field.dtype} {list(field.shape)}"
            raise ValueError(f"its reader's values of {'/'.join(field.name)!r} are not {declared}")
    return [column for column in columns if column.positions is None or len(column.positions)]


def _are_as_declared(field: Field, values: Values) -> bool:
    dtype = STORED_DTYPES[field.dtype]
    if isinstance(values, Spans):
        return not np.count_nonzero(values.sizes != prod(field.shape) * dtype.itemsize)
    if isinstance(values, np.ndarray):
        return bool(values.dtype == dtype) and values.shape[1:] == field.shape
    return True
