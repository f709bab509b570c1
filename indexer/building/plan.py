"""What the next build of an index will hold, and which of its shards need no new scan."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, TypeAlias

from indexer.building.attach import (
    Attachment,
    TablePlan,
    are_current,
    check_clashes,
    inherited_tables,
    with_attachment,
    with_changed_files,
    with_metadata,
)
from indexer.building.discover import shards_in
from indexer.building.found import (
    Found,
    FoundShard,
    check_outranked,
    check_still_shards,
    without_tables,
)
from indexer.building.index_files import intact_index_at
from indexer.building.merge import PART_SETTING, SourcePart
from indexer.cached import cached_property
from indexer.database.catalog import Catalog
from indexer.database.connection import DamagedIndexError
from indexer.database.rows import ShardRow
from indexer.database.scans import Scanned
from indexer.database.upgrade import open_catalog
from indexer.errors import (
    IndexFileError,
    RemoteError,
    TdfsError,
)
from indexer.formats.files import are_unchanged
from indexer.formats.registry import check_format_options
from indexer.names import split_in
from indexer.options import BuildOptions
from indexer.reading.column_values import check_names, no_such_field, unknown_columns
from indexer.reading.copies import is_known_copy
from indexer.storage.local import differs_in_attributes
from indexer.storage.locations import Access, is_local, is_on_hub, is_url
from indexer.storage.loose import LooseFiles
from indexer.storage.opening import JoinedFile, open_whole
from indexer.storage.stream import Origin, thread_map

Discover: TypeAlias = Callable[[BuildOptions], Found]
HASHES_DIFFER = "shards whose bytes differ from their hashes (`tdfs index --hash` accepts them)"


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
            split = shard.split or split_in(path)
            yield FoundShard(shard.name + path, shard.location + path, split=split), inner

    def row_for(self, shard: FoundShard) -> ShardRow:
        """Its entry in the next build."""
        row = self.row._replace(
            name=shard.name, location=shard.location, declared_split=shard.split
        )
        return row._replace(version=self.version_now, is_copy=1) if self.version_now else row


class ShardPlan(NamedTuple):
    """What a build will do about one shard."""

    wanted: FoundShard
    known: IndexedShard | None  # None if the shard must be scanned


@dataclass(frozen=True)
class Plan:
    """The next build of an index.

    Attributes:
        own: The source's indexes. If one of them already is this build, nothing is written.
        previous: The one of those that would be replaced.
        donors: Those, and the indexes that the source names. Their rows may be copied.
        part_label: Which part of the source it is, if it is one.
        scans: Those that have been made already, by location.
        notes: What discovery passed over.
        warnings: To give if the plan is carried out.
    """

    shards: list[ShardPlan]
    options: BuildOptions
    tables: list[TablePlan]
    own: list[Catalog]
    previous: Catalog | None
    donors: list[Catalog]
    part_label: str | None = None
    scans: Mapping[str, Scanned] = field(default_factory=dict)
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    dropped_columns: Sequence[str] = ()
    damaged: set[str] = field(default_factory=set)  # builds, of indexes or of segments

    @property
    def unknown(self) -> list[FoundShard]:
        """The shards that must be scanned."""
        return [shard for shard, known in self.shards if not known]

    @cached_property
    def current(self) -> Catalog | None:
        return next(filter(self._is_fulfilled_by, self.own), None)

    def _is_fulfilled_by(self, index: Catalog) -> bool:
        rows = [row for row in index.shards() if not row.inside]
        return (
            (index.options, index.setting(PART_SETTING)) == (self.options, self.part_label)
            and len(rows) == len(self.shards)
            and all(
                known
                and (row.name, index.location(row)) == wanted[:2]
                and row.declared_split == wanted.split
                and row[2:] == known.row[2:]
                for row, (wanted, known) in zip(rows, self.shards, strict=True)
            )
            and are_current(self.tables, index)
        )


def plan_refresh(
    discover: Discover,
    paths: list[Path],
    asked: BuildOptions,
    part: SourcePart | None,
    access: Access,
    damaged: set[str],
    change: Attachment | None = None,
    elsewhere: Catalog | None = None,
) -> Plan:
    """For an index that goes in the last of `paths`. The rows of `damaged` builds are not used.

    `elsewhere` is an earlier index of the source at none of those paths, as before a move.
    """

    def usable(index: Catalog | None) -> Catalog | None:
        return None if index and index.build_id in damaged else index

    # The index is opened first, so that it cannot be newer than the listing.
    previous, *read_only = (usable(intact_index_at(path)) for path in reversed(paths))
    own = list(filter(None, [previous, *read_only, usable(elsewhere)]))
    damaged_index = None if previous else _damaged_index_at(paths[-1])
    last = damaged_index or next(iter(own), None)
    found = discover(asked.over(last.options) if last else asked)
    earlier = last.options if last else _options_of_named(found)
    options = asked.over(earlier)
    check_names(options.stored_columns)
    check_format_options(options)

    named = [index for index in found.indexes if usable(index)]
    is_merge = all(shard.is_indexed for shard in found.shards) and named[1:]
    damaged_builds = {*damaged, damaged_index.build_id} if damaged_index else damaged
    tables = inherited_tables(last, found.indexes, access, damaged_builds)
    if change:
        tables, columns = with_attachment(tables, options, change, access)
        options = replace(options, columns=columns)
    tables = tables if is_merge else with_changed_files(tables, access)
    if found.metadata is not None and not named:
        tables = with_metadata(tables, found.metadata)
    check_clashes([planned.table for planned in tables if planned.donor], options)

    found = without_tables(found, tables, last)
    check_outranked(found, tables, None if damaged_index else last, access)
    if last and not damaged_index and not options.format:
        check_still_shards(found, last)
    shards = part.of(found.shards) if part else found.shards
    for segments in filter(None, (index.segments for index in own + named)):
        damaged.update(one.build_id for one in segments.all if not one.is_in_place())
    plans = plan_shards(shards, own + named, options, access, damaged)
    if options.order == "arrival" and last and not found.is_in_order:
        with suppress(DamagedIndexError):  # then the order is lost with the rest
            plans = _in_order_of_arrival(plans, last)
    is_damaged = not previous and paths[-1].exists() and paths[-1].stat().st_size > 0
    return Plan(
        plans,
        options,
        tables,
        own,
        previous,
        donors=own + named,
        part_label=part.label(found.shards) if part else None,
        notes=found.notes,
        damaged=damaged,
        warnings=[_about_rebuilding(paths[-1], bool(damaged_index))] if is_damaged else [],
        dropped_columns=[name for name in earlier.columns if name not in options.columns],
    )


def plan_attachment(path: Path, change: Attachment, access: Access) -> Plan:
    """The index's word is taken for its shards, and so for the fields that a column may name."""
    index = open_catalog(path)
    tables, columns = with_attachment(
        inherited_tables(index, [], access), index.options, change, access
    )
    options = replace(index.options, columns=columns)
    check_names(options.stored_columns)
    for name, spec in unknown_columns(columns, index.fields).items():
        raise no_such_field(name, spec, index.fields)
    check_clashes([planned.table for planned in tables if planned.donor], options)
    found = without_tables(Found(shards_in(index, is_indexed=True), [index]), tables, index)
    plans = plan_shards(found.shards, [index], index.options, access)
    if columns.items() - index.options.columns.items():  # a scan notes which files they are of
        plans = [ShardPlan(s.wanted, None) if s.wanted.is_loose else s for s in plans]
    return Plan(plans, options, tables, [index], index, [index], index.setting(PART_SETTING))


def _options_of_named(found: Found) -> BuildOptions:
    """A new index starts from the options of the first one in its source, for any format."""
    return (
        replace(found.indexes[0].options, format="", config="", segment_samples=0)
        if found.indexes
        else BuildOptions()
    )


def _damaged_index_at(path: Path) -> Catalog | None:
    """A damaged index, if its options and the names of its tables can still be read."""
    with suppress(IndexFileError):
        damaged_index = open_catalog(path)
        _ = damaged_index.options, damaged_index.tables
        return damaged_index
    return None


def _about_rebuilding(path: Path, has_options: bool) -> str:
    how = "with the options that it had" if has_options else "without any columns or hashes it had"
    how += f". The damaged file is kept as .tdfs/{path.name}.damaged"
    return f"{path}: the index is damaged, so it is built afresh, {how}"


# Which shards are as an earlier index has them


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


def _in_order_of_arrival(plans: list[ShardPlan], index: Catalog) -> list[ShardPlan]:
    """The shards that `index` has come first, as it has them. A mended one has only now arrived."""
    earlier = as_indexed(index)

    def place(planned: ShardPlan) -> int:
        shard = earlier.get(planned.wanted.location)
        return (
            shard.shard if shard and (planned.known or not shard.row.error) else index.shard_count
        )

    return sorted(plans, key=place)


def plan_shards(
    shards: list[FoundShard],
    donors: Iterable[Catalog],
    options: BuildOptions,
    access: Access,
    damaged: Collection[str] = (),
) -> list[ShardPlan]:
    by_location: dict[str, list[IndexedShard]] = {}
    for donor in donors:
        if donor.options.scans_like(options):
            for shard in outer_shards(donor):
                has_error = shard.row.error or any(row.error for _, row in shard.inner)
                is_same_format = options.format in ("", donor.options.format, shard.row.format)
                if shard.row.is_loose and donor.options.exclude != options.exclude:
                    continue
                if damaged and donor.segment_of(shard.shard).build_id in damaged:
                    continue
                if is_same_format and (not has_error or options.on_error == "skip"):
                    by_location.setdefault(donor.location(shard.row), []).append(shard)

    access = replace(access, follows_branches=True)

    def plan_for(wanted: FoundShard) -> ShardPlan:
        known = by_location.get(wanted.location, [])
        if wanted.is_indexed and known:  # indexes named in the source come last, and are trusted
            return ShardPlan(wanted, next(k for k in known if k.row[2:] == known[-1].row[2:]))
        # Under `--format`, a file may have been read as another format than it is by itself.
        known = [k for k in known if k.catalog.options.format in ("", options.format)]
        alike = (_if_alike(wanted, one, access) for one in known)
        return ShardPlan(wanted, next(filter(None, alike), None))

    is_remote = by_location and any(is_url(wanted.location) for wanted in shards)
    plans = _without_lone_new_files(thread_map(plan_for, shards, when=bool(is_remote)))
    return list(map(_rescanned_if_hashes_differ, plans)) if options.asks_for_hashes else plans


def resumed_from(plan: Plan, leftovers: Iterable[Catalog], access: Access) -> Plan:
    """What a build that was stopped had finished needs no second scan."""
    resumed = iter(plan_shards(plan.unknown, leftovers, plan.options, access))
    return replace(
        plan, shards=[planned if planned.known else next(resumed) for planned in plan.shards]
    )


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
    if isinstance(origin, LooseFiles):  # whose keys start with its name
        has_values = known.catalog.options.columns or known.catalog.options.hashes
        is_written = has_values and not are_unchanged(origin, known.catalog.scan(known.shard))
        return None if is_written or row.name != wanted.name else known
    if row.companions != "{}" and row.companions_at(location, access).changed():
        return None
    if is_on_hub(location):
        return known._replace(row=_at_new_commit(row, origin))
    is_the_same_file = now.version == row.version or not is_local(location)
    if (row.is_copy or not is_the_same_file) and is_known_copy(location, row.stamp, now) is False:
        return None
    if is_the_same_file or differs_in_attributes(row.version, now.version):
        return known
    return known._replace(version_now=now.version)


def _at_new_commit(row: ShardRow, origin: Origin) -> ShardRow:
    parts = origin.stamps_as_json() if isinstance(origin, JoinedFile) else row.split_parts
    return row._replace(version=origin.stamp.version, split_parts=parts)


def _without_lone_new_files(plans: list[ShardPlan]) -> list[ShardPlan]:
    """New files that look like the old count as copies only if the whole dataset was copied."""
    alike: dict[Catalog, list[ShardPlan]] = {}
    for planned in plans:
        if planned.known and is_local(planned.wanted.location):
            alike.setdefault(planned.known.catalog, []).append(planned)
    copied = {index for index, own in alike.items() if _was_copied(index, own)}
    return [
        ShardPlan(wanted, None)
        if known and known.version_now and known.catalog not in copied
        else ShardPlan(wanted, known)
        for wanted, known in plans
    ]


def _was_copied(index: Catalog, alike: list[ShardPlan]) -> bool:
    if not all(known and known.version_now for _, known in alike):
        return False
    # Some network file systems give every file another inode each time that they are mounted.
    is_elsewhere = os.stat(alike[0].wanted.files[0]).st_dev != index.database.status().st_dev
    return not index.database.is_original() or (
        is_elsewhere and 1 < len(alike) == len(outer_shards(index))
    )


def _rescanned_if_hashes_differ(planned: ShardPlan) -> ShardPlan:
    wanted, known = planned
    hashes_differ = known and HASHES_DIFFER in known.row.oddity_counts()
    return ShardPlan(wanted, None) if hashes_differ and not wanted.is_indexed else planned
