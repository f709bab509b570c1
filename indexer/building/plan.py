"""Deciding which shards an earlier index can vouch for, and which must be scanned."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from indexer.building.discover import FoundShard
from indexer.database.catalog import Catalog
from indexer.database.rows import Options, Scanned, ShardRow
from indexer.errors import RemoteError, TdfsError
from indexer.oddities import Oddity
from indexer.storage import open_origin
from indexer.storage.locations import Access, is_url
from indexer.storage.stream import at_once, in_turn


class IndexedShard(NamedTuple):
    """A shard as an existing index has it."""

    catalog: Catalog
    shard: int
    row: ShardRow


class Planned(NamedTuple):
    """What a build will do about one shard."""

    wanted: FoundShard
    known: IndexedShard | None  # None if the shard must be scanned


def make_plan(
    shards: list[FoundShard], donors: Iterable[Catalog], options: Options, access: Access
) -> list[Planned]:
    by_location: dict[str, list[IndexedShard]] = {}
    for donor in donors:
        if donor.options.scans_like(options):
            for shard, row in enumerate(donor.shards()):
                if not row.error or options.on_error == "skip":
                    location = donor.location(row)
                    by_location.setdefault(location, []).append(IndexedShard(donor, shard, row))

    def step(wanted: FoundShard) -> Planned:
        return Planned(wanted, _choose(wanted, by_location.get(wanted.location, []), access))

    is_remote = by_location and any(is_url(wanted.location) for wanted in shards)
    return (at_once if is_remote else in_turn)(step, shards)


def is_fulfilled(plan: list[Planned], index: Catalog, options: Options) -> bool:
    """Whether `index` already is what the plan would build."""
    return (
        index.options == options
        and index.shard_count == len(plan)
        and all(
            known and (row.name, index.location(row)) == wanted[:2] and row[2:] == known.row[2:]
            for row, (wanted, known) in zip(index.shards(), plan, strict=True)
        )
    )


def _choose(
    wanted: FoundShard, candidates: list[IndexedShard], access: Access
) -> IndexedShard | None:
    if wanted.is_indexed and candidates:
        # Indexes named in the source come last, and are believed.
        return next(k for k in candidates if k.row[2:] == candidates[-1].row[2:])
    return next((k for k in candidates if _is_unchanged(wanted.location, k.row, access)), None)


def _is_unchanged(location: str, row: ShardRow, access: Access) -> bool:
    try:
        now = open_origin(location, access, row.stamp if row.fingerprint else None).stamp
    except RemoteError:
        raise
    except TdfsError:
        return bool(row.error) and not row.fingerprint  # it could not be opened then either
    return now._replace(version="") == row.stamp._replace(version="")


class EarlierHashes:
    """Keeps a shard's hashes through a rescan, or a damaged copy would vouch for itself."""

    def __init__(self, donors: Iterable[Catalog]) -> None:
        self._by_location: dict[str, IndexedShard] = {}
        for donor in (donor for donor in donors if donor.options.hashes):
            for shard, row in enumerate(donor.shards()):
                if not row.error:
                    self._by_location.setdefault(
                        donor.location(row), IndexedShard(donor, shard, row)
                    )

    def kept_in(self, scan: Scanned) -> Scanned:
        """A shard of the same size and sampled blocks is taken for the same shard."""
        row, known = scan.row, self._by_location.get(scan.row.location)
        if not known or (known.row.size, known.row.fingerprint) != (row.size, row.fingerprint):
            return scan
        stored = known.catalog.hashes(known.shard)
        if scan.digests is None or stored in (None, scan.digests):
            return scan
        oddities = row.oddity_counts() + Counter([Oddity.HASHES_IN_DOUBT])
        return replace(scan, row=row.with_oddities(oddities), digests=stored)


def hashed_again_if_in_doubt(step: Planned) -> Planned:
    wanted, known = step
    is_in_doubt = known and Oddity.HASHES_IN_DOUBT in known.row.oddity_counts()
    return Planned(wanted, None) if is_in_doubt and not wanted.is_indexed else step
