"""TFRecord shards. An Example's features are fields, and any other record is one field of bytes."""

import re
import zlib
from collections.abc import Iterator

from indexer.formats.base import ScanStream
from indexer.formats.offset_tables import OffsetFormat, OffsetScan
from indexer.formats.tfrecord.frames import HEADER, frames, stated_size
from indexer.formats.tfrecord.places import is_in_place
from indexer.formats.tfrecord.scan import WHOLE_RECORD, scan_records
from indexer.options import BuildOptions
from indexer.records import Part, Record
from indexer.storage.extents import ShardStream

NUMBERED = re.compile(r"-[0-9]{3,}-of-[0-9]{3,}(?=(?:\.gz)?\Z)")  # as TensorFlow ends their names


class TfRecord(OffsetFormat):
    """Records one after another, with no header before them and no mark after."""

    name, label = "tfrecord", "TFRecord"
    suffixes = (".tfrecord", ".tfrecords", ".tfrec")
    gives_way = True
    reads_in_blocks = True

    def recognises(self, head: bytes) -> bool:
        return stated_size(head) is not None

    def scan(self, stream: ScanStream, options: BuildOptions) -> OffsetScan:
        return scan_records(stream)

    def headers_match(self, stream: ShardStream, record: Record) -> bool:
        spans = zip(record.layout, record.spans[::2], record.spans[1::2], strict=True)
        return all(_header_matches(stream, *span) for span in spans)

    def checksum_failures(self, stream: ScanStream) -> Iterator[str]:
        failed = (frame for frame in frames(stream) if not frame.is_sound)
        if first := next(failed, None):
            others = sum(1 for _ in failed)
            yield first.failure + f", and so does that of {others:,} more" * bool(others)


def is_zlib_compressed(head: bytes) -> bool:
    """TensorFlow's ZLIB option. zlib has next to no magic, so the first record must show too."""
    inflater = zlib.decompressobj()
    try:
        start = inflater.decompress(head, HEADER.size)
    except zlib.error:
        return False
    return stated_size(start) is not None if start else inflater.eof and not inflater.unused_data


def _header_matches(stream: ShardStream, part: Part, offset: int, size: int) -> bool:
    if part == WHOLE_RECORD:
        return stated_size(stream.read(offset - HEADER.size, HEADER.size)) == size
    assert part.field
    return is_in_place(stream, part.field, part.header, offset, size)
