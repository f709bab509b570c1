"""Scanning one shard. This runs in worker processes, so everything in and out pickles."""

import hashlib
import os
from collections.abc import Iterator

from indexer.building.columns import column_values
from indexer.building.discover import FoundShard
from indexer.database.rows import Options, Scanned, ShardRow
from indexer.errors import ShardError, SourceError, StaleShardError
from indexer.formats import detect
from indexer.formats.base import Contents, Format, ScanStream
from indexer.names import Split
from indexer.oddities import Oddity
from indexer.storage import open_origin
from indexer.storage.extents import FILE, blocks, whole_stream
from indexer.storage.listing import source_path
from indexer.storage.locations import Access, is_local
from indexer.storage.stream import Origin, Stream

_HASHED_BYTES = 4 << 20
DIGEST_BYTES = 16


def scan_shard(wanted: FoundShard, options: Options, access: Access) -> Scanned:
    row = ShardRow(wanted.name, wanted.location)
    try:
        require_present(wanted.location)
        origin = open_origin(wanted.location, access)
        row = row._replace(**origin.stamp._asdict())
        return _scan(origin, access, row, options)
    except (ShardError, SourceError, StaleShardError) as error:
        if options.on_error == "fail":
            raise
        return Scanned(row._replace(error=error.cause))


def require_present(location: str) -> None:
    if not is_local(location):
        return  # opening it tells
    if not os.path.exists(location):
        cause = "a symbolic link to nothing" if os.path.islink(location) else "listed, but missing"
        raise SourceError(f"the shard is {cause}", shard=location)
    if not os.path.isfile(location) and not os.path.isdir(location):
        raise SourceError("a pipe or device cannot be indexed; save it to a file", shard=location)


def open_and_scan(
    origin: Origin, access: Access, split: Split
) -> tuple[Format, ScanStream, Contents]:
    candidates, codec = detect(origin)
    extents = []
    if codec:
        cut = blocks if candidates[0].reads_in_blocks else whole_stream
        extents = cut(origin, codec)
    for shard_format in candidates:
        stream = ScanStream(origin, extents, source_path(origin.name, access))
        if contents := shard_format.scan(stream, split):
            return shard_format, stream, contents
    raise ShardError("not a shard of any format that tdfs reads", shard=origin.name)


def digests(stream: ScanStream) -> Iterator[tuple[str, bytes]]:
    """A hash of every few megabytes as they are stored, with words for where they are."""
    files = [e for e in stream.extents if e.method == FILE]
    sources: list[tuple[str, Stream, int, int]] = [
        (f" of {os.fsdecode(e.detail)}", stream, e.start, e.size) for e in files
    ]
    for place, source, start, size in sources or [("", stream.origin, 0, stream.origin.size)]:
        for number, chunk in enumerate(source.chunks(start, size, _HASHED_BYTES)):
            where = (
                f"bytes {number * _HASHED_BYTES} to {number * _HASHED_BYTES + len(chunk)}{place}"
            )
            yield where, hashlib.sha256(chunk).digest()[:DIGEST_BYTES]


def _scan(origin: Origin, access: Access, row: ShardRow, options: Options) -> Scanned:
    shard_format, stream, contents = open_and_scan(origin, access, options.split)
    if any(extent.is_cached for extent in stream.extents) and shard_format.name != "zip":
        contents.oddities[Oddity.INFLATED_INTO_CACHE] += 1
    if not contents.samples:
        contents.oddities[Oddity.NO_SAMPLES] += 1
    row = row._replace(format=shard_format.name, inflated_size=stream.inflated_size)
    scanned = Scanned.of(row, contents, stream.extents)
    scanned.column_values = [column_values(stream, contents, s) for s in options.columns.values()]
    if options.hashes:
        scanned.digests = b"".join(digest for _, digest in digests(stream))
    origin.check()
    return scanned
