"""Parquet and Arrow shards, whose samples are rows.

A scan reads only the file's description of itself. A reader finds large values where they lie, and
has pyarrow decode the other columns into the disk cache, when they are first read.

    leaves          the fields that a schema gives
    partitions      the fields that folders give
    file            what the two kinds of file have in common, and what the index keeps of them
    parquet         row groups; `pages` and `snappy` find the large values in them
    arrow           record batches
    reader          which rows are cached together, and which of them a process keeps open
    cached_arrays   a column's form in the cache, and its values
"""

import re
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING

from indexer.errors import ShardError
from indexer.formats.base import Format, Priority, Reader, Scan, ScanStream
from indexer.formats.columnar.partitions import with_one_type
from indexer.options import BuildOptions
from indexer.schema import Field
from indexer.storage.extents import ShardStream
from indexer.storage.stream import Stream

if TYPE_CHECKING:
    from indexer.formats.columnar.file import ColumnarFile

_PARQUET_MARKS = b"PAR1", b"PARE"  # plain and encrypted
_ARROW_FILE, _ARROW_MESSAGE = b"ARROW1\0\0", b"\xff\xff\xff\xff"


class _Columnar(Format):
    """Its modules are imported late, since they import pyarrow."""

    priority = Priority.TABLE
    is_table = True

    @abstractmethod
    def _file_type(self) -> "type[ColumnarFile]": ...

    def scan(self, stream: ScanStream, options: BuildOptions) -> Scan:
        with self._file_type().named_errors(stream):
            return self._file_type()(stream).scan(locate=options.locate)

    def open(self, stream: ShardStream, scan: Scan) -> Reader:
        from indexer.formats.columnar.reader import ColumnarReader

        return ColumnarReader(stream, scan, self._file_type())

    def reconcile(self, fields: Collection[Field]) -> Mapping[Field, Field]:
        return with_one_type(fields)

    def checksum_failures(self, stream: ScanStream) -> Iterator[str]:
        """Decodes everything, which also checks the pages that have checksums."""
        try:
            with self._file_type().named_errors(stream):
                self._file_type()(stream).decode_all()
        except ShardError as error:
            yield error.cause


class Parquet(_Columnar):
    """Row groups of compressed columns, and then a footer that describes them."""

    name, label = "parquet", "Parquet"
    suffixes = (".parquet", ".parq", ".pq")
    bookkeeping = re.compile(r"/(?:tmp[a-z0-9_]{8}|_(?:common_)?metadata)\Z")

    def recognises(self, head: bytes) -> bool:
        return head.startswith(_PARQUET_MARKS)

    def has_end(self, file: Stream) -> bool:
        return file.size >= 12 and self.recognises(file.read(file.size - 4, 4))

    def _file_type(self) -> "type[ColumnarFile]":
        from indexer.formats.columnar.parquet import ParquetFile

        return ParquetFile


class Arrow(_Columnar):
    """Arrow's IPC formats: a stream of record batches, or a file, which adds a footer."""

    name, label = "arrow", "Arrow"
    suffixes = (".arrow", ".arrows", ".feather")
    bookkeeping = re.compile(r"/(?:cache-[^/]*\.arrow|tmp[a-z0-9_]{8})\Z")  # of `datasets`

    def recognises(self, head: bytes) -> bool:
        length, root = (int.from_bytes(head[at : at + 4], "little") for at in (4, 8))
        is_stream = head.startswith(_ARROW_MESSAGE) and 0 < root < length < 1 << 31
        return is_stream or head.startswith(_ARROW_FILE)

    def _file_type(self) -> "type[ColumnarFile]":
        from indexer.formats.columnar.arrow import ArrowFile

        return ArrowFile
