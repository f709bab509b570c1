"""`Indexer`: bringing the index of a source up to date, merging indexes, and attaching to one."""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from indexer.building import unfinished
from indexer.building.attach import Attachment, TablePlan, packed_tables, with_changed_files
from indexer.building.discover import find_shards, indexes_in, shards_of_indexes, sole_index
from indexer.building.found import Found, FoundShard, without_tables
from indexer.building.index_files import (
    cached_index,
    index_before_move,
    index_paths,
    intact_index_at,
    is_index_file,
    manifest_at,
    note_attached_values,
)
from indexer.building.merge import SourcePart, in_merging_order, merged_options
from indexer.building.passed_over import SourceWarning
from indexer.building.plan import Discover, Plan, plan_attachment, plan_refresh
from indexer.building.sources import Source, from_any_folder, items_of
from indexer.building.verify import Problem, verify
from indexer.building.workers import Progress, Workers
from indexer.building.write import write_build
from indexer.building.write_tables import Matches
from indexer.database.catalog import Catalog
from indexer.database.connection import DamagedIndexError
from indexer.database.draft import WriteFailure
from indexer.database.segments import MANIFEST
from indexer.database.upgrade import open_catalog, with_scans
from indexer.database.workspace import Workspace
from indexer.errors import (
    ChangedValueError,
    IndexFileError,
    QueryError,
    ShardError,
    SourceError,
    StaleIndexError,
    StaleShardError,
    TdfsWarning,
    reason,
)
from indexer.options import AS_BEFORE, BuildOptions
from indexer.reading.column_values import check_names
from indexer.reading.shards import OpenShards
from indexer.reading.snapshot import Snapshot
from indexer.schema import Integers
from indexer.storage.locations import Access, is_local

_Planner: TypeAlias = Callable[[set[str]], Plan]  # is told which builds are damaged


class Report(NamedTuple):
    """The build that an index now has, and the work that it took."""

    snapshot: Snapshot
    is_new: bool = False
    scanned: int = 0
    notes: Sequence[str] = ()  # on the files that were passed over
    dropped_columns: Sequence[str] = ()
    partners: Sequence[Matches] = ()  # of each table that was read

    @property
    def warnings(self) -> list[str]:
        """The notes on what looked like shards. Opening a current index says none of them."""
        return [note for note in self.notes if self.is_new and isinstance(note, SourceWarning)]


class _Built(NamedTuple):
    catalog: Catalog
    plan: Plan
    scanned: int = 0
    partners: Sequence[Matches] = ()


class Indexer:
    """A source, and all that can be done to its index. Making one touches no shard.

    Args:
        source: Shards, or index files.
        output: The index file, if it does not follow from the source.
        root: Where the shards are now, if they have moved without the index.
        access: The credentials of stores.
        jobs: How many processes scan, or how many scans the executor can take.
        executor: Scans in place of local processes.
        progress: Is called with the number of shards done and the number in all.

    Attributes:
        items: The paths, patterns and URLs that the source lists.
    """

    def __init__(
        self,
        source: Source,
        *,
        output: str | os.PathLike[str] | None = None,
        root: str | os.PathLike[str] | None = None,
        access: Access | None = None,
        jobs: int | None = None,
        executor: Executor | None = None,
        progress: Progress | None = None,
    ) -> None:
        self.items, self.output = items_of(source), None if output is None else Path(output)
        self._root, self._access = None if root is None else os.fspath(root), access or Access()
        self._workers = Workers(jobs, executor, progress or (lambda done, total: None))

    # Without changing the index

    def at_hand(self) -> Snapshot | None:
        """A local source's index as it stands, if it has one. Nothing is scanned or fetched."""
        catalog = self._existing() if all(map(is_local, self.items)) else None
        return Snapshot(OpenShards(catalog, self._root, self._access)) if catalog else None

    def as_it_stands(self) -> Snapshot:
        """The index, however the shards have changed. It is built only if there is none."""
        catalog = self._existing()
        return self._snapshot(catalog) if catalog else self.update().snapshot

    def verify(self, snapshot: Snapshot, *, deep: bool) -> Iterator[Problem]:
        """The shards that differ from the index, and then those that it lacks."""
        shards, new = snapshot._shards, []
        catalog = shards.catalog
        # First, since it learns the source's credentials. That all are gone is reported below.
        with suppress(SourceError):
            found = find_shards(self.items, shards.access, catalog.options)
            tables = [TablePlan(table, catalog) for table in catalog.tables]
            found = without_tables(found, with_changed_files(tables, shards.access), catalog)
            known = {(catalog.location(row), tuple(row.part_stamps)) for row in catalog.shards()}
            new = [s for s in found.shards if (s.location, s.endings) not in known]
        yield from verify(shards, deep=deep, progress=self._workers.progress)
        for shard in new:
            if not shard.is_indexed:
                yield Problem(shard.name, "new", "not in the index; run `tdfs index`")

    # Changing it. Nothing is written if it already is what it would become.

    def open(self, config: str | None = None) -> Report:
        """Updates it for a reader, who would rather wait for an unfinished shard than fail."""
        return self._update(BuildOptions.of(config=config), for_reader=True)

    def reopen(self, snapshot: Snapshot) -> Report:
        """Opens it for a reader that has an earlier build, whose options it keeps.

        If another job has given the index other options, the reader gets one of its own.
        """
        own = snapshot._catalog
        if len(self.items) == 1 and is_index_file(self.items[0]) and not self.output:
            report = self.open()
            _require_options_of(own, report.snapshot._catalog)
            return report
        shared = next(filter(None, map(intact_index_at, reversed(self._paths()))), None)
        if not shared or shared.options.includes(own.options):
            report = self._update(AS_BEFORE if shared else own.options.in_full(), for_reader=True)
            if report.snapshot.options.includes(own.options):
                return report
        path = cached_index([*map(from_any_folder, self.items), own.options.to_json()])
        return self._refresh(
            lambda options: find_shards(self.items, self._access, options),
            [path],
            own.options.in_full(),
            elsewhere=own,
            for_reader=True,
        )

    def update(
        self,
        options: BuildOptions = AS_BEFORE,
        *,
        part: tuple[int, int] | None = None,
        checks_index: bool = False,
    ) -> Report:
        """`part` is K of N. With `checks_index`, a current index is read all through as well."""
        check_names(options.stored_columns)
        return self._update(options, part and SourcePart(*part), checks_index=checks_index)

    def merge(self, segment_samples: int | None = None) -> Report:
        """Joins the indexes that the source names into `output`, without reading any shard."""
        indexes = in_merging_order(indexes_in(self.items, self._access))
        paths = self._paths(is_segmented=bool(segment_samples))
        if segment_samples is None:
            before = intact_index_at(paths[-1])
            segment_samples = before.options.segment_samples if before else 0
        options = replace(merged_options(indexes), segment_samples=segment_samples).in_full()
        return self._refresh(lambda _: shards_of_indexes(indexes, AS_BEFORE), paths, options)

    def copy_build(self, shards: list[FoundShard]) -> Report:
        """Makes the index hold just these shards, in this order, as another machine's does."""
        return self._refresh(
            lambda _: Found(shards, [], is_in_order=True), self._paths(), AS_BEFORE
        )

    def attach(self, snapshot: Snapshot, table: Any, **how: Any) -> Report:
        """Changes the columns of the snapshot's index as it now is, and scans no shard.

        `how` has the other attributes of an `Attachment`.
        """
        change = Attachment(table, **how)
        if snapshot._catalog.is_downloaded:
            raise IndexFileError(
                "an index behind a URL cannot be changed; attach to a local copy of it"
            )
        path, self._access = snapshot.path.resolve(), snapshot._shards.access.unpinned()
        _require_options_of(snapshot._catalog, open_catalog(path))
        return self._publish(lambda _: plan_attachment(path, change, self._access), path)

    def attach_anew(self, table: str, **how: Any) -> Report:
        """Refreshes the index in the same build, which the table as it was attached may forbid."""
        return self._update(AS_BEFORE, change=Attachment(table, reads_again=True, **how))

    def after_pack(
        self,
        paths: Sequence[Path],
        update: Callable[[], Snapshot],
        source: Snapshot | None,
        numbers: Callable[[Integers], Integers],
    ) -> Snapshot:
        """Indexes new shards with `update`, and gives them the attached values of their source.

        What an earlier pack gave to the shards that they replace goes first.
        """
        packed = list(map(os.path.realpath, paths))
        with suppress(IndexFileError):
            if before := self.at_hand():
                self.attach(before, None, packed=packed)
        snapshot = update()
        carried = source and packed_tables(source, numbers, snapshot._catalog, packed)
        return self.attach(snapshot, None, carried=carried).snapshot if carried else snapshot

    def _update(self, options: BuildOptions, part: SourcePart | None = None, **how: Any) -> Report:
        """Decides where the index is and how the shards are found, and then refreshes it."""
        self._access = self._access.unpinned()
        given = sole_index(self.items, self._access)
        if given and options.config not in ("", given.options.config):
            raise SourceError(f"{given.path}: not an index of the configuration {options.config!r}")
        if given and not (self.output or options.given - {"config"} or part):
            return Report(self._snapshot(given))
        is_own_index = given and is_local(self.items[0]) and not self.output
        paths = (
            [given.path.resolve()]
            if given and is_own_index
            else self._paths(options.config, is_segmented=bool(options.segment_samples))
        )
        if part and not self.output:
            paths = [paths[-1].with_suffix(".part-{}-of-{}.sqlite".format(*part))]

        def discover(options: BuildOptions) -> Found:
            if given:  # opened again, as another build may have replaced it
                return shards_of_indexes([sole_index(self.items, self._access) or given], options)
            return find_shards(self.items, self._access, options)

        is_new = not (self.items[1:] or self.output or any(path.exists() for path in paths))
        moved = index_before_move(self.items[0]) if is_new else None
        try:
            return self._refresh(discover, paths, options, part, elsewhere=moved, **how)
        except (SourceError, ShardError, StaleShardError):
            may_be_index = not given and len(self.items) == 1
            if not (may_be_index and (manifest := manifest_at(self.items[0], self._access))):
                raise
        self.items = [manifest]
        return self._update(options, part, **how)

    def _refresh(
        self,
        discover: Discover,
        paths: list[Path],
        options: BuildOptions,
        part: SourcePart | None = None,
        *,
        change: Attachment | None = None,
        elsewhere: Catalog | None = None,
        **how: bool,
    ) -> Report:
        def plan(damaged: set[str]) -> Plan:
            self._access = self._access.unpinned()
            access = self._access
            return plan_refresh(discover, paths, options, part, access, damaged, change, elsewhere)

        return self._publish(plan, paths[-1], **how)

    def _publish(
        self,
        planner: _Planner,
        target: Path,
        *,
        for_reader: bool = False,
        checks_index: bool = False,
    ) -> Report:
        """The first plan takes no lock, so that all ranks can open a current index at once.

        It is carried out only if, under the lock, the index is still the one it was made against.
        """
        damaged = set[str]()
        plan = planner(damaged)
        if plan.current and checks_index and not _is_intact(plan.current, damaged):
            plan = planner(damaged)
        if plan.current:
            return Report(self._snapshot(plan.current), notes=plan.notes)
        workspace = Workspace(target)
        carry_out = partial(self._build_for_reader if for_reader else self._build, workspace)
        try:
            with workspace.locked():
                if _build_id(intact_index_at(target)) not in {_build_id(plan.previous), *damaged}:
                    plan = planner(damaged)
                try:
                    built = carry_out(plan)
                except DamagedIndexError:
                    if all(_is_intact(donor, damaged) for donor in plan.donors):
                        raise
                    built = carry_out(planner(damaged))
        except (OSError, WriteFailure) as error:
            raise IndexFileError(f"cannot write the index: {reason(error)}", index=target) from None
        catalog, plan, scanned, partners = built
        note_attached_values(catalog)
        is_new = plan.current is None
        dropped = plan.dropped_columns if is_new else ()
        return Report(self._snapshot(catalog), is_new, scanned, plan.notes, dropped, partners)

    def _build(self, workspace: Workspace, plan: Plan) -> _Built:
        if plan.current:
            return _Built(plan.current, plan)
        unfinished.require_all_there(plan)
        _warn(plan.warnings)
        scanned, tables = write_build(plan, workspace, self._workers, self._access, self._root)
        _warn(tables.concerns)
        return _Built(open_catalog(workspace.index), plan, scanned, tables.partners)

    def _build_for_reader(self, workspace: Workspace, plan: Plan) -> _Built:
        """Without the shards and tables that are still being written."""
        if plan.current:
            return self._build(workspace, plan)
        if plan.previous:
            plan = unfinished.without_unfinished(plan, plan.previous, self._access)
        else:
            plan = unfinished.require_settled(plan, self._access)
        try:
            built = self._build(workspace, plan)
        except (QueryError, SourceError, StaleShardError) as error:
            plan, left_for_later = unfinished.without_recent_tables(plan, str(error))
            if not left_for_later or isinstance(error, ChangedValueError):
                raise
            built = self._build(workspace, plan)
            _warn(left_for_later)
        _warn(unfinished.possible_cuts(plan, built.catalog))
        return built

    def _paths(self, config: str = "", *, is_segmented: bool = False) -> list[Path]:
        """A current index at any of them will do; a new one goes in the last."""
        if not self.output:
            return index_paths(self.items, config)
        if re.match(r"\w\w+:/", str(self.output)) and not self.output.parent.exists():
            raise IndexFileError("an index is written to a local file; upload it afterwards")
        if (is_segmented and not self.output.is_file()) or (self.output / MANIFEST).exists():
            return [self.output.resolve() / MANIFEST]
        if self.output.is_dir():
            cause = "this is a folder; name a file for the index, or give --segment-samples"
            raise IndexFileError(f"{self.output}: {cause}")
        return [self.output.resolve()]

    def _existing(self) -> Catalog | None:
        found = (open_catalog(path) for path in reversed(self._paths()) if path.exists())
        return sole_index(self.items, self._access) or next(found, None)

    def _snapshot(self, catalog: Catalog) -> Snapshot:
        return snapshot_of(catalog, self._root, self._access)


def snapshot_of(catalog: Catalog, root: str | os.PathLike[str] | None, access: Access) -> Snapshot:
    """The shards are reached now if the upgrade of an older index still needs them."""
    catalog = with_scans(catalog, OpenShards(catalog, root, access).location, access)
    return Snapshot(OpenShards(catalog, root, access))


def _require_options_of(own: Catalog, now: Catalog) -> None:
    if not now.options.includes(own.options):
        raise StaleIndexError(
            f"{now.path}: the index has been built again with other options since it was opened",
            remedy="Give each job an index of its own with output=, or open this one again.",
        )


def _warn(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(message, TdfsWarning, stacklevel=1)


def _is_intact(index: Catalog, damaged: set[str]) -> bool:
    """Adds the builds of those of its files that are not."""
    try:
        index.database.check_intact()
        segments = index.segments.all if index.segments else []
    except DamagedIndexError:
        damaged.add(index.build_id)
        return False
    for segment in segments:
        try:
            segment.check_intact()
        except IndexFileError:  # also one that is no index at all
            damaged.add(segment.build_id)
    return damaged.isdisjoint(file.build_id for file in [index.database, *segments])


def _build_id(index: Catalog | None) -> str | None:
    return index.build_id if index else None
