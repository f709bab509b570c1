"""Checking an index against its shards."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from indexer.building.scan import DIGEST_BYTES, digests
from indexer.building.workers import Progress
from indexer.database.scans import Scanned
from indexer.errors import (
    DamagedShardError,
    MissingShardError,
    RemoteError,
    ShardError,
    SourceError,
    StaleShardError,
)
from indexer.formats.detect import open_and_scan
from indexer.reading.shards import OpenShards, Shard

_KINDS = {
    MissingShardError: "missing",
    StaleShardError: "changed",
    DamagedShardError: "damaged",
    ShardError: "unreadable",
    SourceError: "unreachable",
    RemoteError: "unreachable",
}


class Problem(NamedTuple):
    """Something that `tdfs verify` lists."""

    shard: str
    kind: str  # one of `_KINDS`, skipped or new
    detail: str


def verify(shards: OpenShards, *, deep: bool, progress: Progress) -> Iterator[Problem]:
    """Compares every header with the index; if `deep`, reads every byte as well."""
    for file in chain([shards.catalog.database], shards.catalog.segments or ()):
        file.check_intact()
        file.check_pages(deep=deep)
    total = shards.catalog.shard_count
    for number in range(total):
        progress(number, total)
        shard = shards[number]
        try:
            yield from (Problem(shard.row.name, *found) for found in _check(shards, shard, deep))
        except tuple(_KINDS) as error:
            kind = next(kind for cause, kind in _KINDS.items() if isinstance(error, cause))
            yield Problem(shard.row.name, kind, error.cause)
        shard.close()
    progress(total, total)


def _check(shards: OpenShards, shard: Shard, deep: bool) -> Iterator[tuple[str, str]]:
    if shard.row.error is not None:
        yield "skipped", shard.row.error
        return
    catalog, access, origin = shards.catalog, shards.access, shard.stream().origin
    if companion := shard.stream().companions.changed():
        yield "changed", f"{companion}, which it depends on, is not what was indexed"
        return
    if shard.row.inflated_size is not None and not deep:
        return  # its headers cannot be seen without reading every byte
    shard_format, stream, scan = open_and_scan(origin, access, catalog.options, shard.row.name)
    if not catalog.agrees_with(shard.number, Scanned.of(shard.row, scan, stream.extents)):
        if shard.row.is_reproducible:
            shard.mark_changed(origin)
            yield "changed", "its members are not those that were indexed"
            return
        shard.check_headers()  # it was indexed by older rules, so a scan may rightly differ
    if deep:
        stored = catalog.hashes(shard.number)
        # With no hashes to compare, reading still finds what the disk cannot give back.
        for at, (where, digest) in enumerate(digests(stream)):
            if stored is not None and digest != stored[at * DIGEST_BYTES : (at + 1) * DIGEST_BYTES]:
                yield "damaged", f"{where} differ from the hash taken at indexing"
        yield from (("damaged", failure) for failure in shard_format.checksum_failures(stream))
