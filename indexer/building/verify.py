"""Checking an index against its shards."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from indexer.building import discover
from indexer.building.attaching import TableStep, with_changed_files
from indexer.building.giving_way import without_tables
from indexer.building.jobs import Progress
from indexer.building.scan import DIGEST_BYTES, digests
from indexer.building.spellings import Source, items_of
from indexer.database.rows import Scanned
from indexer.errors import (
    DamagedShardError,
    MissingShardError,
    RemoteError,
    ShardError,
    SourceError,
    StaleShardError,
)
from indexer.formats import open_and_scan
from indexer.formats.base import ScanStream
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
    shards.catalog.database.check_whole()
    shards.catalog.database.check_pages(deep=deep)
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


def unindexed(shards: OpenShards, source: Source) -> Iterator[Problem]:
    """Shards that the source has and the index lacks."""
    known = {(shards.catalog.location(r), tuple(r.part_stamps)) for r in shards.catalog.shards()}
    with suppress(SourceError):  # every shard is gone, which `verify` reports
        items, exclude = items_of(source), shards.catalog.options.exclude
        found = discover.find_shards(items, shards.access, exclude)
        tables = with_changed_files(
            [TableStep(t, shards.catalog) for t in shards.catalog.tables], shards.access
        )
        for wanted in without_tables(found, tables, shards.catalog).shards:
            if (wanted.location, wanted.endings) not in known and not wanted.is_indexed:
                yield Problem(wanted.name, "new", "not in the index; run `tdfs index`")


def _check(shards: OpenShards, shard: Shard, deep: bool) -> Iterator[tuple[str, str]]:
    if shard.row.error is not None:
        yield "skipped", shard.row.error
        return
    catalog, access, origin = shards.catalog, shards.access, shard.stream().origin
    if shard.row.inflated_size is not None and not deep:
        return  # its headers cannot be seen without reading every byte
    shard_format, stream, contents = open_and_scan(origin, access, catalog.options)
    agrees = catalog.agrees_with(shard.number, Scanned.of(shard.row, contents, stream.extents))
    if not agrees and not shard.row.is_reproducible:
        shard.check_headers()
    if not agrees and shard.row.is_reproducible:
        shard.condemn(origin)
        yield "changed", "its members are not those that were indexed"
    elif deep:
        stored = catalog.hashes(shard.number)
        failures = _hash_failures(stream, stored) if stored is not None else _read_all(stream)
        yield from (("damaged", failure) for failure in failures)
        yield from (("damaged", failure) for failure in shard_format.checksum_failures(stream))


def _hash_failures(stream: ScanStream, stored: bytes) -> Iterator[str]:
    for number, (where, digest) in enumerate(digests(stream)):
        if digest != stored[number * DIGEST_BYTES : (number + 1) * DIGEST_BYTES]:
            yield f"{where} differ from the hash taken at indexing"


def _read_all(stream: ScanStream) -> list[str]:
    """With nothing to compare against, reading still finds what the disk cannot give back."""
    for _ in digests(stream):
        pass
    return []
