"""Checking an index against its shards."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from indexer.building import discover
from indexer.building.refresh import Progress
from indexer.building.scan import DIGEST_BYTES, digests, open_and_scan
from indexer.database.catalog import Catalog
from indexer.database.rows import ROW_BITS, id_range
from indexer.errors import MissingShardError, RemoteError, ShardError, SourceError, StaleShardError
from indexer.formats.base import Contents, ScanStream
from indexer.reading.shard import Shard

_KINDS = {
    MissingShardError: "missing",
    StaleShardError: "changed",
    ShardError: "damaged",
    SourceError: "unreachable",
    RemoteError: "unreachable",
}


class Problem(NamedTuple):
    shard: str
    kind: str  # one of `_KINDS`, skipped or new
    detail: str


def verify(catalog: Catalog, *, deep: bool, progress: Progress) -> Iterator[Problem]:
    """Compares every header with the index; if `deep`, reads every byte as well."""
    database = catalog.database
    check = database.rows("PRAGMA integrity_check(1)" if deep else "PRAGMA quick_check(1)")
    if check != [("ok",)]:
        raise database.damaged(str(check[0][0]))
    total = len(catalog.arrays.starts) - 1
    for number in range(total):
        progress(number, total)
        shard = catalog.shard(number)
        try:
            yield from (Problem(shard.row.name, *found) for found in _check(catalog, shard, deep))
        except tuple(_KINDS) as error:
            kind = next(kind for cause, kind in _KINDS.items() if isinstance(error, cause))
            cause = str(error).removeprefix(f"{shard.location}: ").partition(". Restore")[0]
            yield Problem(shard.row.name, kind, cause)
        shard.close()
    progress(total, total)


def unindexed(catalog: Catalog, source: discover.Source) -> Iterator[Problem]:
    """Shards that the source has and the index lacks."""
    known = {location for _, location in discover.indexed_shards(catalog.database).values()}
    with suppress(SourceError):  # every shard is gone, which `verify` reports
        for wanted in discover.find(discover.items_of(source), catalog.access).shards:
            if wanted.location not in known and not wanted.is_indexed:
                yield Problem(wanted.name, "new", "not in the index; run `tdfs index`")


def _check(catalog: Catalog, shard: Shard, deep: bool) -> Iterator[tuple[str, str]]:
    if shard.row.error is not None:
        yield "skipped", shard.row.error
        return
    origin = shard.stream().origin
    if shard.row.inflated_size is not None and not deep:
        return  # its headers cannot be seen without reading every byte
    shard_format, stream, contents = open_and_scan(origin, catalog.database.options.split)
    if not _has_same_records(catalog, shard, contents):
        yield "changed", "its members are not those that were indexed"
    elif deep:
        stored = catalog.database.rows("SELECT digests FROM hashes WHERE shard = ?", shard.number)
        failures = _hash_failures(stream, stored[0][0]) if stored else _read_all(stream)
        yield from (("damaged", failure) for failure in failures)
        yield from (("damaged", failure) for failure in shard_format.checksum_failures(stream))


def _has_same_records(catalog: Catalog, shard: Shard, contents: Contents) -> bool:
    base = shard.number << ROW_BITS
    scanned = [
        (base + records.first_row + offset, *values)
        for records in contents.records
        for offset, values in enumerate(
            zip(
                records.columns["layout"],
                records.columns["spans"],
                records.columns.get("key") or [None] * len(records.columns["spans"]),
                strict=True,
            )
        )
    ]
    query = "SELECT id, layout, spans, key FROM records WHERE id BETWEEN ? AND ? ORDER BY id"
    grid = (
        (contents.grid.layout, list(contents.grid[1:])) if contents.grid else (None, [[], [], []])
    )
    return (
        contents.samples == shard.row.samples
        and grid == (shard.row.grid_layout, shard.grid.tolist())
        and scanned == catalog.database.rows(query, *id_range(shard.number))
    )


def _hash_failures(stream: ScanStream, stored: bytes) -> Iterator[str]:
    for number, (where, digest) in enumerate(digests(stream)):
        if digest != stored[number * DIGEST_BYTES : (number + 1) * DIGEST_BYTES]:
            yield f"{where} differ from the hash taken at indexing"


def _read_all(stream: ScanStream) -> list[str]:
    """With nothing to compare against, reading still finds what the disk cannot give back."""
    for _ in digests(stream):
        pass
    return []
