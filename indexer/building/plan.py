"""What the next build of an index will hold: its options, its shards and its tables."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

from indexer.building.attaching import (
    Attachment,
    TableStep,
    are_current,
    check_clashes,
    inherited_tables,
    with_attachment,
    with_changed_files,
)
from indexer.building.columns import check_names, no_such_field, unknown_columns
from indexer.building.discover import Found, FoundShard, shards_in
from indexer.building.index_files import sound_index_at
from indexer.building.merge import PART_SETTING, SourcePart
from indexer.building.passed_over import SourceWarning
from indexer.building.reuse import Planned, in_order_of_arrival, plan_steps
from indexer.database.catalog import Catalog
from indexer.database.connection import DamagedIndexError
from indexer.database.scans import Scanned
from indexer.database.upgrade import open_catalog
from indexer.errors import IndexFileError, SourceError
from indexer.formats.base import Priority
from indexer.formats.detect import format_by_name
from indexer.formats.registry import check_format_options, format_named
from indexer.options import BuildOptions
from indexer.storage.locations import Access, is_local
from indexer.units import counted

Discover: TypeAlias = Callable[[BuildOptions], Found]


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

    steps: list[Planned]
    options: BuildOptions
    tables: list[TableStep]
    own: list[Catalog]
    previous: Catalog | None
    donors: list[Catalog]
    part_label: str | None = None
    scans: Mapping[str, Scanned] = field(default_factory=dict)
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    dropped_columns: Sequence[str] = ()

    @property
    def unknown(self) -> list[FoundShard]:
        """The shards that no index vouches for."""
        return [shard for shard, known in self.steps if not known]

    @cached_property
    def current(self) -> Catalog | None:
        return next(filter(self._is_fulfilled_by, self.own), None)

    def _is_fulfilled_by(self, index: Catalog) -> bool:
        rows = [row for row in index.shards() if not row.inside]
        return (
            (index.options, index.setting(PART_SETTING)) == (self.options, self.part_label)
            and len(rows) == len(self.steps)
            and all(
                known and (row.name, index.location(row)) == wanted[:2] and row[2:] == known.row[2:]
                for row, (wanted, known) in zip(rows, self.steps, strict=True)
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
) -> Plan:
    """For an index that goes in the last of `paths`. The rows of `damaged` builds are not used."""

    def usable(index: Catalog | None) -> Catalog | None:
        return None if index and index.build_id in damaged else index

    # The index is opened first, so that it cannot be newer than the listing.
    previous, *read_only = (usable(sound_index_at(path)) for path in reversed(paths))
    own = list(filter(None, [previous, *read_only]))
    remains = None if previous else _remains_of(paths[-1])
    last = remains or next(iter(own), None)
    found = discover(asked.over(last.options) if last else asked)
    earlier = last.options if last else _options_of_named(found)
    options = asked.over(earlier)
    check_names(options.stored_columns)
    check_format_options(options)

    named = [index for index in found.indexes if usable(index)]
    is_merge = all(shard.is_indexed for shard in found.shards) and named[1:]
    tables = inherited_tables(own[0] if own and not is_merge else None, named)
    tables = tables or [TableStep(table) for table in (remains.tables if remains else ())]
    tables = tables if is_merge else with_changed_files(tables, access)
    check_clashes([step.table for step in tables if step.donor], options)

    found = without_tables(found, tables, last)
    shards = part.of(found.shards) if part else found.shards
    steps = plan_steps(shards, own + named, options, access)
    if options.order == "arrival" and last and not found.is_in_order:
        with suppress(DamagedIndexError):  # then the order is lost with the rest
            steps = in_order_of_arrival(steps, last)
    is_damaged = not previous and paths[-1].exists() and paths[-1].stat().st_size > 0
    return Plan(
        steps,
        options,
        tables,
        own,
        previous,
        donors=own + named,
        part_label=part.label(found.shards) if part else None,
        notes=found.notes + (_about_displaced(found, last) if last and not options.format else []),
        warnings=[_about_rebuilding(paths[-1], remains)] if is_damaged else [],
        dropped_columns=[name for name in earlier.columns if name not in options.columns],
    )


def plan_attachment(path: Path, change: Attachment, access: Access) -> Plan:
    """The index's word is taken for its shards, and so for the fields that a column may name."""
    index = open_catalog(path)
    tables, columns = with_attachment(
        inherited_tables(index, []), index.options.columns, change, access
    )
    options = index.options.changed(columns=columns)
    check_names(options.stored_columns)
    for name, spec in unknown_columns(columns, index.fields).items():
        raise no_such_field(name, spec, index.fields)
    check_clashes([step.table for step in tables if step.donor], options)
    found = without_tables(Found(shards_in(index, is_believed=True), [index]), tables, index)
    steps = plan_steps(found.shards, [index], index.options, access)
    return Plan(steps, options, tables, [index], index, [index], index.setting(PART_SETTING))


def without_tables(found: Found, tables: Sequence[TableStep], last: Catalog | None) -> Found:
    """A file that is attached is no shard, unless all the shards are attached to themselves."""
    files = {file.name for step in tables for file in step.files}
    files |= {file.location for step in tables for file in step.table.files if file.location}
    names = {file.rpartition("/")[2] for file in files}
    files = set(map(_real, files))
    attached = {
        shard.location
        for shard in found.shards
        if shard.location.rpartition("/")[2] in names and _real(shard.location) in files
    }
    if not attached:
        return found
    if others := [shard for shard in found.shards if shard.location not in attached]:
        note = f"passed over files that are attached as tables: {len(attached):,}"
        return replace(found, shards=others, notes=[*found.notes, note])
    if last and attached.isdisjoint(map(last.location, last.shards())):
        raise SourceError(f"{min(attached)}: an attached table, and no shards are left beside it")
    return found


def _options_of_named(found: Found) -> BuildOptions:
    """A new index starts from the options of the first one in its source, for any format."""
    return found.indexes[0].options.changed(format="") if found.indexes else BuildOptions()


def _about_displaced(found: Found, last: Catalog) -> list[str]:
    """One zip must not take the place of a whole dataset in silence."""
    known = {last.location(row): row.format for row in last.shards() if row.format}
    if not known or any(shard.location in known for shard in found.shards):
        return []
    formats = list(map(format_named, set(known.values())))
    first, highest = found.shards[0], max(formats, key=lambda one: one.priority)
    promised = format_by_name(first.name)
    if (promised.priority if promised else Priority.SHARD) <= highest.priority:
        return []
    return [
        SourceWarning(
            f"{first.location} is a shard of another format, so the {counted(len(known), 'shard')} "
            f"of {highest.label} no longer count. To keep them, move it away or index with "
            f"--exclude, or with --format {highest.name}"
        )
    ]


def _remains_of(path: Path) -> Catalog | None:
    """A damaged index, if its options and the names of its tables can still be read."""
    with suppress(IndexFileError):
        remains = open_catalog(path)
        _ = remains.options, remains.tables
        return remains
    return None


def _about_rebuilding(path: Path, remains: Catalog | None) -> str:
    how = "with the options that it had" if remains else "without any columns or hashes it had"
    return f"{path}: the index is damaged, so it is built afresh, {how}"


def _real(location: str) -> str:
    return os.path.realpath(location) if is_local(location) else location
