"""Deciding which shards an earlier index can vouch for, and which must be scanned."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from indexer.building.discover import FoundShard
from indexer.database.catalog import Catalog
from indexer.database.rows import ShardRow
from indexer.database.scans import Scanned
from indexer.errors import RemoteError, TdfsError
from indexer.options import BuildOptions
from indexer.reading.verdicts import verdict
from indexer.storage.joined import JoinedFile, open_whole
from indexer.storage.local import differs_in_attributes
from indexer.storage.locations import Access, is_local, is_on_hub, is_url
from indexer.storage.stream import Origin, at_once, in_turn

_HASHES_IN_DOUBT = "shards whose bytes differ from their hashes (`tdfs index --hash` accepts them)"


class IndexedShard(NamedTuple):
    """A shard as an existing index has it."""

    catalog: Catalog
    shard: int
    row: ShardRow
    version_now: str | None = None  # of a local file that looks the same, but is another file
    inner: Sequence[tuple[int, ShardRow]] = ()  # the shards in it, with their numbers

    def with_inner(self, shard: FoundShard) -> Iterator[tuple[FoundShard, "IndexedShard"]]:
        """Itself and then the shards in it, each with its name and place in the next build."""
        yield shard, self
        for number, row in self.inner:
            path = row.name.removeprefix(self.row.name)
            inner = IndexedShard(self.catalog, number, row, self.version_now)
            yield FoundShard(shard.name + path, shard.location + path), inner

    def row_for(self, shard: FoundShard) -> ShardRow:
        """Its entry in the next build."""
        row = self.row._replace(name=shard.name, location=shard.location)
        return row._replace(version=self.version_now, is_copy=1) if self.version_now else row


class Planned(NamedTuple):
    """What a build will do about one shard."""

    wanted: FoundShard
    known: IndexedShard | None  # None if the shard must be scanned


def outer_shards(index: Catalog) -> list[IndexedShard]:
    """Those that are in no other. A plan has only these, and the rest share their fate."""
    outer: list[IndexedShard] = []
    inner: list[tuple[int, ShardRow]] = []
    for number, row in enumerate(index.shards()):
        if row.inside:
            inner.append((number, row))
        else:
            inner = []
            outer.append(IndexedShard(index, number, row, inner=inner))
    return outer


def as_indexed(index: Catalog) -> dict[str, IndexedShard]:
    return {index.location(shard.row): shard for shard in outer_shards(index)}


def in_order_of_arrival(steps: list[Planned], index: Catalog) -> list[Planned]:
    """The shards that `index` has come first, as it has them. A mended one has only now arrived."""
    earlier = as_indexed(index)

    def place(step: Planned) -> int:
        shard = earlier.get(step.wanted.location)
        return shard.shard if shard and (step.known or not shard.row.error) else index.shard_count

    return sorted(steps, key=place)


def plan_steps(
    shards: list[FoundShard], donors: Iterable[Catalog], options: BuildOptions, access: Access
) -> list[Planned]:
    by_location: dict[str, list[IndexedShard]] = {}
    for donor in donors:
        if donor.options.scans_like(options):
            for shard in outer_shards(donor):
                has_error = shard.row.error or any(row.error for _, row in shard.inner)
                is_same_format = options.format in ("", donor.options.format, shard.row.format)
                if is_same_format and (not has_error or options.on_error == "skip"):
                    by_location.setdefault(donor.location(shard.row), []).append(shard)

    access = replace(access, follows_branches=True)

    def step(wanted: FoundShard) -> Planned:
        return Planned(wanted, _choose(wanted, by_location.get(wanted.location, []), access))

    is_remote = by_location and any(is_url(wanted.location) for wanted in shards)
    steps = _without_lone_new_files((at_once if is_remote else in_turn)(step, shards))
    return list(map(_hashed_again_if_in_doubt, steps)) if options.asks_for_hashes else steps


def _choose(wanted: FoundShard, known: list[IndexedShard], access: Access) -> IndexedShard | None:
    if wanted.is_indexed and known:
        # Indexes named in the source come last, and are believed.
        return next(k for k in known if k.row[2:] == known[-1].row[2:])
    return next(filter(None, (_if_alike(wanted, k, access) for k in known)), None)


def _if_alike(wanted: FoundShard, known: IndexedShard, access: Access) -> IndexedShard | None:
    """The shard, if it still has its size, its time and its sampled blocks."""
    row, location, stamps = known.row, wanted.location, known.row.part_stamps
    parts = {ending: stamps.get(ending) for ending in wanted.endings}
    if row.fingerprint and list(parts) != list(stamps):
        return None
    try:
        origin = open_whole(location, parts, access, row.stamp if row.fingerprint else None)
    except RemoteError:
        raise
    except TdfsError:
        return known if row.error and not row.fingerprint else None  # it did not open then either
    now = origin.stamp
    if now._replace(version="") != row.stamp._replace(version=""):
        return None
    if is_on_hub(location):
        return known._replace(row=_at_new_commit(row, origin))
    is_the_same_file = now.version == row.version or not is_local(location)
    if (row.is_copy or not is_the_same_file) and verdict(location, row.stamp, now) is False:
        return None
    if is_the_same_file or differs_in_attributes(row.version, now.version):
        return known
    return known._replace(version_now=now.version)


def _at_new_commit(row: ShardRow, origin: Origin) -> ShardRow:
    parts = origin.stamps_as_json() if isinstance(origin, JoinedFile) else row.split_parts
    return row._replace(version=origin.stamp.version, split_parts=parts)


def _without_lone_new_files(steps: list[Planned]) -> list[Planned]:
    """New files that look like the old count as copies only if the whole dataset was copied."""
    alike: dict[Catalog, list[Planned]] = {}
    for step in steps:
        if step.known and is_local(step.wanted.location):
            alike.setdefault(step.known.catalog, []).append(step)
    copied = {index for index, own in alike.items() if _was_copied(index, own)}
    return [
        Planned(wanted, None)
        if known and known.version_now and known.catalog not in copied
        else Planned(wanted, known)
        for wanted, known in steps
    ]


def _was_copied(index: Catalog, alike: list[Planned]) -> bool:
    if not all(known and known.version_now for _, known in alike):
        return False
    # Some network file systems give every file another inode each time that they are mounted.
    is_elsewhere = os.stat(alike[0].wanted.files[0]).st_dev != index.database.status().st_dev
    return not index.is_original() or (is_elsewhere and 1 < len(alike) == len(outer_shards(index)))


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
        oddities = row.oddity_counts() + Counter([_HASHES_IN_DOUBT])
        return replace(scan, row=row.with_oddities(oddities), digests=stored)


def _hashed_again_if_in_doubt(step: Planned) -> Planned:
    wanted, known = step
    is_in_doubt = known and _HASHES_IN_DOUBT in known.row.oddity_counts()
    return Planned(wanted, None) if is_in_doubt and not wanted.is_indexed else step
