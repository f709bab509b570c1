"""Scanning one shard. This runs in worker processes, so everything in and out pickles."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from indexer.building.found import FoundShard
from indexer.building.split_archives import require_last_part, require_not_first_part
from indexer.content import Content
from indexer.database.rows import ShardRow
from indexer.database.scans import Scanned
from indexer.errors import (
    DamagedShardError,
    DecodeError,
    ShardError,
    SourceError,
    StaleShardError,
    TouchedShardError,
)
from indexer.formats.base import ScanStream, may_be_cut
from indexer.formats.detect import open_and_scan
from indexer.formats.offset_tables import InnerArchive, OffsetScan
from indexer.names import natural_key, split_in
from indexer.options import BuildOptions
from indexer.reading.column_values import column_of_scan, keys_of_scan, sql_values
from indexer.storage.extents import FILE, INDIRECT, InnerFile
from indexer.storage.globs import Exclusion
from indexer.storage.local import LocalFolder
from indexer.storage.locations import Access, is_local
from indexer.storage.loose import LooseFiles
from indexer.storage.opening import JoinedFile, open_whole
from indexer.storage.stream import Folder, Origin

_RETRIES = 2
_DEEPEST_ARCHIVE = 8
_HASHED_BYTES = 4 << 20
DIGEST_BYTES = 16
_INFLATED = "shards that are inflated into the disk cache when read (see `tdfs cache`)"


def scan_shard(wanted: FoundShard, options: BuildOptions, access: Access) -> Scanned:
    row = ShardRow(wanted.name, wanted.location, declared_split=wanted.split)

    def scan() -> Scanned:
        nonlocal row
        origin = open_whole(wanted.location, dict.fromkeys(wanted.endings), access)
        row = row._replace(**origin.stamp._asdict())
        if isinstance(origin, JoinedFile):
            row = row._replace(split_parts=origin.stamps_as_json())
        return _scan(origin, access, row, options)

    try:
        require_present(wanted)
        for _retry in range(_RETRIES):
            with suppress(TouchedShardError):  # as when a fresh copy is given its mode
                return scan()
        return scan()
    except (DecodeError, ShardError, SourceError, StaleShardError) as error:
        if options.on_error == "fail":
            raise
        return Scanned(row._replace(error=error.cause))


def require_present(shard: FoundShard) -> None:
    """Of a remote one, only opening it tells."""
    for file in filter(is_local, shard.files):
        if shard.endings and not os.path.lexists(file):
            raise SourceError(f"its part {file} is missing", shard=shard.location)
        if not os.path.exists(file):
            cause = "a symbolic link to nothing" if os.path.islink(file) else "listed, but missing"
            raise SourceError(f"the shard is {cause}", shard=file)
        if not os.path.isfile(file) and not os.path.isdir(file):
            raise SourceError("a pipe or device cannot be indexed; save it to a file", shard=file)


def digests(stream: ScanStream) -> Iterator[tuple[str, bytes]]:
    """A hash of every few megabytes as they are stored, with words for where they are."""
    files = [e for e in stream.extents if e.method == FILE]
    sources: Iterable[tuple[str, Content, int, int]] = [
        (f" of {os.fsdecode(e.detail)}", stream, e.start, e.size) for e in files
    ]
    if isinstance(folder := stream.origin, LocalFolder) and not files:  # a library reads them
        opened = ((path, folder.open_file(path, status.st_size)) for path, status in folder.files())
        sources = [(f" of {path}", file, 0, file.size) for path, file in opened]
    elif isinstance(folder, LooseFiles):
        loose = ((path, folder.file(path)) for path in folder.paths())
        sources = ((f" of {path}", file, 0, file.size) for path, file in loose)
    for place, source, start, size in sources or [("", stream.origin, 0, stream.origin.size)]:
        for at in range(0, size, _HASHED_BYTES):
            chunk = source.read(start + at, min(_HASHED_BYTES, size - at))
            yield (
                f"bytes {at} to {at + len(chunk)}{place}",
                hashlib.sha256(chunk).digest()[:DIGEST_BYTES],
            )


def _scan(
    origin: Origin, access: Access, row: ShardRow, options: BuildOptions, depth: int = 0
) -> Scanned:
    try:
        shard_format, stream, contents = open_and_scan(origin, access, options, row.name)
    except DamagedShardError as error:
        require_last_part(origin)
        require_not_first_part(origin, error)
        raise
    if may_be_cut(contents.oddities):
        require_last_part(origin)
    if options.key_field and contents.samples and not shard_format.has_keys:
        contents.keys = keys_of_scan(shard_format, stream, contents, options.key_field)
    # A compressed member of an archive is one value, so reading a sample inflates no more.
    shared = (e for e in stream.extents if e.start < INDIRECT or not shard_format.has_keys)
    if any(extent.is_cached for extent in shared):
        contents.oddities[_INFLATED] += 1
    members = contents.inner if isinstance(contents, OffsetScan) else []
    if not contents.samples and not members:
        contents.oddities["shards with no samples"] += 1
    row = row._replace(format=shard_format.name, inflated_size=stream.inflated_size)
    row = row._replace(
        companions=stream.companions.to_json(), is_folder=int(isinstance(origin, Folder))
    )
    scanned = Scanned.of(row, contents, stream.extents)
    columns = [column_of_scan(shard_format, stream, contents, s) for s in options.columns.values()]
    groups = contents.key_columns or [[None] * contents.samples for _ in options.key_columns]
    columns += map(sql_values, groups, options.key_columns)
    scanned.column_values = [values for values, _ in columns]
    scanned.row = scanned.row._replace(value_kinds=json.dumps([kinds for _, kinds in columns]))
    if options.hashes and not depth:  # the outermost shard's hashes cover all that is in it
        scanned.digests = b"".join(digest for _, digest in digests(stream))
    exclusion = Exclusion(options.exclude if members else ())
    for member in sorted(members, key=lambda member: natural_key(member.path)):
        if not exclusion.covers(f"{row.location}/{member.path}", row.location):
            inner = _scan_inner(stream, member, access, row, options, depth + 1)
            scanned.inner += [replace(inner, inner=[]), *inner.inner]
    origin.check()
    return scanned


def _scan_inner(
    stream: ScanStream,
    member: InnerArchive,
    access: Access,
    outer: ShardRow,
    options: BuildOptions,
    depth: int,
) -> Scanned:
    """While the outer shard is open, so that it is listed once for all that are in it."""
    name, location = f"{outer.name}/{member.path}", f"{outer.location}/{member.path}"
    origin = InnerFile(location, stream, member.offset, member.size)
    row = ShardRow(name, location, inside=json.dumps(member))._replace(**origin.stamp._asdict())
    row = row._replace(declared_split=outer.declared_split or split_in(member.path))
    try:
        if depth > _DEEPEST_ARCHIVE:
            raise ShardError(f"archives nest more than {_DEEPEST_ARCHIVE} deep", shard=location)
        return _scan(origin, access, row, options, depth)
    except (DecodeError, ShardError) as error:
        if options.on_error == "fail":
            raise
        return Scanned(row._replace(error=error.cause))
