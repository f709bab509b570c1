"""Parquet and Arrow shards, whose samples are rows. pyarrow does the decoding.

Large values are read where they lie. Any other column is an extent, which is decoded into the
disk cache when it is first read, as the bytes of one cell after another.
"""

from abc import abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING

from indexer.errors import unsupported
from indexer.extras import import_extra
from indexer.formats.base import ScanStream
from indexer.formats.offset_tables import OffsetFormat, OffsetScan
from indexer.options import BuildOptions
from indexer.records import Record
from indexer.storage.extents import Extent, ShardStream
from indexer.storage.stream import Stream

if TYPE_CHECKING:
    from indexer.formats.columnar.source import LentFile, RowSource

_PARQUET, _ENCRYPTED_PARQUET = b"PAR1", b"PARE"
_ARROW_FILE, _ARROW_MESSAGE = b"ARROW1\0\0", b"\xff\xff\xff\xff"


class _Columnar(OffsetFormat):
    """Imports pyarrow only to scan a shard, or to decode a column that is not in the cache."""

    gives_way = True

    @abstractmethod
    def _source(self, file: "LentFile") -> "RowSource": ...

    def scan(self, stream: ScanStream, options: BuildOptions) -> OffsetScan:
        import_extra("pyarrow", "parquet")
        from indexer.formats.columnar.scan import scan_rows
        from indexer.formats.columnar.source import LentFile

        with LentFile(stream, self.label, is_scan=True) as file:
            return scan_rows(stream, self._source(file))

    def decode(self, stream: ShardStream, extent: Extent) -> Iterator[bytes]:
        import_extra("pyarrow", "parquet")
        from indexer.formats.columnar.runs import decoded_run
        from indexer.formats.columnar.source import LentFile

        with LentFile(stream, self.label, is_scan=False) as file:
            yield from decoded_run(stream.name, self._source(file), extent)

    def headers_match(self, stream: ShardStream, record: Record) -> bool:
        """A value in a Parquet page comes after its length. Decoded columns have checksums."""
        spans = zip(record.layout, record.spans[::2], record.spans[1::2], strict=True)
        return all(
            stream.read(offset - part.header, part.header) == size.to_bytes(part.header, "little")
            for part, offset, size in spans
            if part.header
        )


class Parquet(_Columnar):
    """Row groups of compressed columns, and then a footer that describes them."""

    name, label = "parquet", "Parquet"
    suffixes = (".parquet", ".parq", ".pq")

    def recognises(self, head: bytes) -> bool:
        return head.startswith((_PARQUET, _ENCRYPTED_PARQUET))

    def has_end(self, file: Stream) -> bool:
        return file.size >= 12 and self.recognises(file.read(file.size - 4, 4))

    def scan(self, stream: ScanStream, options: BuildOptions) -> OffsetScan:
        if stream.read(0, 4) == _ENCRYPTED_PARQUET:
            raise unsupported(stream.name, 0, "the Parquet file is encrypted")
        return super().scan(stream, options)

    def _source(self, file: "LentFile") -> "RowSource":
        from indexer.formats.columnar.parquet import ParquetSource

        return ParquetSource(file)


class Arrow(_Columnar):
    """Arrow's IPC formats: a stream of record batches, or a file, which adds a footer."""

    name, label = "arrow", "Arrow"
    suffixes = (".arrow", ".arrows", ".feather")
    samples_have_headers = False

    def recognises(self, head: bytes) -> bool:
        length, root = (int.from_bytes(head[at : at + 4], "little") for at in (4, 8))
        is_stream = head.startswith(_ARROW_MESSAGE) and 0 < root < length < 1 << 31
        return is_stream or head.startswith(_ARROW_FILE)

    def _source(self, file: "LentFile") -> "RowSource":
        from indexer.formats.columnar.arrow import ArrowFileSource, ArrowStreamSource

        is_file = file.stream.read(0, len(_ARROW_FILE)) == _ARROW_FILE
        return ArrowFileSource(file) if is_file else ArrowStreamSource(file)
