"""Scanning one shard. This runs in worker processes, so everything in and out pickles."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress

from indexer.building.columns import scanned_column
from indexer.building.discover import FoundShard
from indexer.database.rows import Options, Scanned, ShardRow
from indexer.errors import DecodeError, ShardError, SourceError, StaleShardError, TouchedShardError
from indexer.formats import open_and_scan
from indexer.formats.base import ScanStream
from indexer.oddities import Oddity
from indexer.storage import open_origin
from indexer.storage.extents import FILE
from indexer.storage.locations import Access, is_local
from indexer.storage.stream import Origin, Stream

_RETRIES = 2
_HASHED_BYTES = 4 << 20
DIGEST_BYTES = 16


def scan_shard(wanted: FoundShard, options: Options, access: Access) -> Scanned:
    row = ShardRow(wanted.name, wanted.location)

    def scan() -> Scanned:
        nonlocal row
        origin = open_origin(wanted.location, access)
        row = row._replace(**origin.stamp._asdict())
        return _scan(origin, access, row, options)

    try:
        require_present(wanted.location)
        for _retry in range(_RETRIES):
            with suppress(
                TouchedShardError
            ):  # as when a copy that has just ended is given its mode
                return scan()
        return scan()
    except (DecodeError, ShardError, SourceError, StaleShardError) as error:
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
    columns = [scanned_column(stream, contents, spec) for spec in options.columns.values()]
    scanned.column_values = [values for values, _ in columns]
    scanned.row = scanned.row._replace(value_kinds=json.dumps([kinds for _, kinds in columns]))
    if options.hashes:
        scanned.digests = b"".join(digest for _, digest in digests(stream))
    origin.check()
    return scanned
