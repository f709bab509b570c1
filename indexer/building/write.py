"""Carrying out a plan: scanning what it must, and publishing the next build."""

import json
import uuid
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from indexer.building.found import FoundShard
from indexer.building.merge import PART_SETTING
from indexer.building.plan import (
    HASHES_DIFFER,
    IndexedShard,
    Plan,
    ShardPlan,
    as_indexed,
    outer_shards,
    resumed_from,
)
from indexer.building.scan import require_present, scan_shard
from indexer.building.segments import finished_segments, new_segments
from indexer.building.workers import Workers
from indexer.building.write_tables import TablesWritten, write_tables
from indexer.database.catalog import Catalog
from indexer.database.draft import Draft, WriteFailure
from indexer.database.rows import ShardRow
from indexer.database.scans import Scanned
from indexer.database.segments import Segment, folder_for_segments
from indexer.database.workspace import Workspace
from indexer.errors import IndexFileError, SourceError, TdfsWarning, reason
from indexer.formats.registry import format_named
from indexer.options import BuildOptions
from indexer.reading.column_values import indexed_column, near_miss, no_such_field, unknown_columns
from indexer.reading.shards import OpenShards
from indexer.schema import Field
from indexer.storage.locations import Access

_PROBED_SHARDS = 8


def write_build(
    plan: Plan, workspace: Workspace, workers: Workers, access: Access, root: str | None
) -> tuple[int, TablesWritten]:
    """With the lock held. Says how many shards were scanned, and how new tables fit."""
    leftovers = workspace.claim_drafts()  # they may hold shards that need no second scan
    usable = finished_segments(plan, workspace.index) if plan.options.segment_samples else leftovers
    plan = resumed_from(plan, usable, access) if usable else plan
    for shard in plan.unknown if plan.options.on_error == "fail" else ():
        require_present(shard)
    scanned = len(plan.unknown)
    if plan.options.segment_samples:
        plan, workers = _with_new_segments(plan, workspace, workers, access, root), Workers()
    path, build_id = workspace.new_draft(), _new_build_id()
    resumable = {leftover.path: len(leftover) for leftover in leftovers}  # with their samples
    try:
        with closing(Draft(path, workspace.index, plan.options, build_id)) as draft:
            try:
                _start(draft, plan)
                _fill(draft, plan, workers, access, root)
                _check_columns_or_label(draft, plan)
                tables = write_tables(draft, plan.tables, plan.options)
                draft.finish()
            except BaseException as error:
                if draft.has_checkpoint and not isinstance(error, WriteFailure) and plan.unknown:
                    resumable[path] = draft.samples
                raise
        workspace.publish(path, build_id, plan.previous.database if plan.previous else None)
        resumable.clear()
    finally:
        for leftover in leftovers:
            leftover.close()
        # Only the fullest stays, or retrying on one bad shard would fill the disk.
        kept = max(resumable, key=resumable.__getitem__, default=None)
        for draft_file in [path, *(leftover.path for leftover in leftovers)]:
            if draft_file != kept:
                workspace.discard(draft_file)
    return scanned, tables


def _new_build_id() -> str:
    return uuid.uuid4().hex[:16]


def _with_new_segments(
    plan: Plan, workspace: Workspace, workers: Workers, access: Access, root: str | None
) -> Plan:
    """Has the workers write them. Gives a plan in which every shard has a segment."""
    options, plans = replace(plan.options, segment_samples=0), list(plan.shards)

    def count_samples(shard: FoundShard) -> int:
        (count,) = workers.run(iter([partial(_count_samples, shard, options, access)]), [shard])
        return count

    def task(places: list[int]) -> Callable[[], Path]:
        own = [plan.shards[place] for place in places]
        scans = {w.location: plan.scans[w.location] for w, _ in own if w.location in plan.scans}
        donors = plan.donors if options.hashes else []
        part = Plan(own, options, [], [], None, donors, scans=scans)
        return partial(_write_segment, part, workspace, access, root)

    groups, done = list(new_segments(plan, count_samples)), 0
    folder_for_segments(workspace.index).mkdir(exist_ok=True)
    with closing(workers.run(map(task, groups), [plans[own[0]].wanted for own in groups])) as paths:
        for places, path in zip(groups, paths, strict=True):
            with closing(Catalog(path, folder=str(workspace.index.parent))) as segment:
                for place, shard in zip(places, outer_shards(segment), strict=True):
                    plans[place] = ShardPlan(plans[place].wanted, shard)
            workers.progress(done := done + len(places), sum(map(len, groups)))
    if plan.unknown:
        _ColumnSets().add_known(plans)
    return replace(plan, shards=plans)


def _count_samples(shard: FoundShard, options: BuildOptions, access: Access) -> int:
    scanned = scan_shard(shard, replace(options, columns={}, hashes=False), access)
    return sum(scan.row.samples for scan in [scanned, *scanned.inner])


def _write_segment(plan: Plan, workspace: Workspace, access: Access, root: str | None) -> Path:
    """This runs in a worker, which needs the index's folder."""
    path = folder_for_segments(workspace.index) / f"{(build_id := _new_build_id())}.draft"
    try:
        with closing(Draft(path, workspace.index, plan.options, build_id)) as draft:
            _start(draft, plan)
            _fill(draft, plan, Workers(1), access, root, is_segment=True)
            draft.finish()
        return workspace.publish_segment(path)
    except (OSError, WriteFailure) as error:
        raise IndexFileError(f"cannot write a segment: {reason(error)}", index=path) from None
    finally:
        path.unlink(missing_ok=True)


def _start(draft: Draft, plan: Plan) -> None:
    """From a copy of the previous file if most of it stays, which is far quicker than its rows."""
    previous = plan.previous
    used = [one for wanted, known in plan.shards if known for _, one in known.with_inner(wanted)]
    kept = {known.shard: known.row.samples for known in used if known.catalog is previous}
    is_alike = previous and bool(previous.segments) == bool(draft.segments)
    is_extended = previous and is_alike and 2 * sum(kept.values()) > len(previous)
    used_donors = {known.catalog for known in used} | {planned.donor for planned in plan.tables}
    for donor in used_donors.intersection(plan.donors):
        if donor and not (is_extended and donor is previous):  # which is checked as it is copied
            donor.database.check_intact()
    for segment in () if draft.segments else {one.catalog.segment_of(one.shard) for one in used}:
        if isinstance(segment, Segment):  # whose rows are about to be copied
            segment.check_intact()
    if previous and is_extended:
        draft.start_from(previous, kept)
    else:
        draft.start()


def _fill(
    draft: Draft,
    plan: Plan,
    workers: Workers,
    access: Access,
    root: str | None,
    *,
    is_segment: bool = False,
) -> None:
    unscanned = [shard for shard in plan.unknown if shard.location not in plan.scans]
    scans = workers.scan(unscanned, plan.options, access)
    hashed = _hashed_shards([] if plan.options.asks_for_hashes else plan.donors)
    open_shards = cache(lambda catalog: OpenShards(catalog, root, access))
    has_seen_fields = bool(plan.part_label) or len(plan.unknown) < len(plan.shards) or is_segment
    column_sets = _ColumnSets()
    with closing(scans):
        for done, (wanted, known) in enumerate(plan.shards):
            workers.progress(done, len(plan.shards))
            if known:
                for shard, indexed in known.with_inner(wanted):
                    _copy(draft, plan, shard, indexed, open_shards)
            else:
                scanned = plan.scans.get(wanted.location) or next(scans)
                if not has_seen_fields and (fields := _fields_of(scanned)):
                    has_seen_fields = True
                    _check_columns_early(plan, fields, access)
                column_sets.add(wanted, scanned.row, scanned.fields)
                outer = _with_earlier_hashes(scanned, hashed.get(scanned.row.location))
                for scan in [outer, *scanned.inner]:
                    draft.add_scan(scan)
            draft.checkpoint()
    if column_sets:
        column_sets.add_known(plan.shards)
    workers.progress(len(plan.shards), len(plan.shards))


def _check_columns_or_label(draft: Draft, plan: Plan) -> None:
    """Only the whole of a source is sure to have a column's field."""
    if plan.part_label:
        draft.set(**{PART_SETTING: plan.part_label})
    elif plan.options.columns:
        fields = draft.fields()
        for name, spec in unknown_columns(plan.options.columns, fields).items():
            raise no_such_field(name, spec, fields)


class _ColumnSets(dict[frozenset[object], str]):
    """Each set of columns, with a shard that has it. Two that share none are not one dataset."""

    def add_known(self, plans: Iterable[ShardPlan]) -> None:
        for wanted, known in plans:
            if known and not known.row.awaits_scan and self._is_table(wanted, known.row):
                self.add(wanted, known.row, known.catalog.fields_of(known.shard))

    @staticmethod
    def _is_table(shard: FoundShard, row: ShardRow) -> bool:
        return not shard.is_indexed and bool(row.samples) and format_named(row.format).is_table

    def add(self, shard: FoundShard, row: ShardRow, fields: Iterable[Field]) -> None:
        if not self._is_table(shard, row):
            return
        columns = frozenset[object](field.path[0] for field in fields if field.path)
        if columns and columns not in self:
            for other in (self[known] for known in self if known.isdisjoint(columns)):
                raise SourceError(
                    f"{other} and {shard.location} share no column, so they are not one dataset",
                    remedy="Move one away, or leave it out with `tdfs index --exclude`.",
                )
            self[columns] = shard.location


def _hashed_shards(donors: Iterable[Catalog]) -> dict[str, IndexedShard]:
    """By location, each from the first donor that has it."""
    each = [as_indexed(donor) for donor in donors if donor.options.hashes]
    return {at: one for own in reversed(each) for at, one in own.items() if not one.row.error}


def _with_earlier_hashes(scan: Scanned, known: IndexedShard | None) -> Scanned:
    """Keeps a shard's hashes through a rescan, or a damaged copy would vouch for itself.

    A shard of the same size and sampled blocks is taken for the same shard.
    """
    row = scan.row
    if not known or (known.row.size, known.row.fingerprint) != (row.size, row.fingerprint):
        return scan
    stored = known.catalog.hashes(known.shard)
    if scan.digests is None or stored in (None, scan.digests):
        return scan
    oddities = row.oddity_counts() + Counter([HASHES_DIFFER])
    return replace(scan, row=row.with_oddities(oddities), digests=stored)


def _copy(
    draft: Draft,
    plan: Plan,
    wanted: FoundShard,
    known: IndexedShard,
    open_shards: Callable[[Catalog], OpenShards],
) -> None:
    row, values = known.row_for(wanted), []
    if not plan.options.has_columns_of(known.catalog.options):
        shards, specs = open_shards(known.catalog), plan.options.stored_columns.values()
        columns = [indexed_column(shards, known.shard, spec) for spec in specs]
        shards[known.shard].close()
        row = row._replace(value_kinds=json.dumps([column.kinds for column in columns]))
        values = [column.values for column in columns]
    draft.copy_shard(known.catalog, known.shard, row, values)


def _check_columns_early(plan: Plan, fields: list[Field], access: Access) -> None:
    """A column that the first shard lacks may be mistyped, or its field may come in a later one.

    A few shards from all over the source say which is likelier, long before the last is scanned.
    """
    columns, last = plan.options.columns, len(plan.shards) - 1
    if last < _PROBED_SHARDS or not unknown_columns(columns, fields):
        return
    fields = [*fields, *(field for donor in plan.donors for field in donor.fields)]
    quick = replace(plan.options, columns={}, hashes=False, on_error="skip")
    for probe in range(_PROBED_SHARDS, 1, -1):
        if not unknown_columns(columns, fields):
            return
        shard = plan.shards[last * probe // _PROBED_SHARDS].wanted
        fields += _fields_of(scan_shard(shard, quick, access))
    where = f" in {_PROBED_SHARDS} shards from the first to the last"
    for name, spec in unknown_columns(columns, fields).items():
        error = no_such_field(name, spec, fields, where)
        if near_miss(spec, fields):
            raise error
        warnings.warn(
            f"{error} Indexing goes on, in case another has it", TdfsWarning, stacklevel=1
        )


def _fields_of(scanned: Scanned) -> list[Field]:
    return [field for scan in [scanned, *scanned.inner] for field in scan.fields]
