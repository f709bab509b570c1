"""Shards and tables that are still being written, which must not stop a reader."""

import json
import os
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from indexer import tables
from indexer.building.attach import TablePlan
from indexer.building.plan import Plan, ShardPlan, as_indexed
from indexer.building.workers import Workers
from indexer.database.catalog import Catalog
from indexer.database.rows import Attached
from indexer.errors import SourceError, StaleShardError, TdfsWarning
from indexer.formats.base import may_be_cut
from indexer.formats.registry import format_named
from indexer.names import DRAFTS_PREFIX, REPLACING
from indexer.storage.locations import Access, is_local
from indexer.storage.stream import Origin
from indexer.units import counted

# A file that fails is taken to be unfinished for this long after its last change.
_PATIENCE_SECONDS = 600
# A tar that is cut between two members reads well, as do some that will never have an end mark.
# So it is with a CSV file and the end of its last line.
_PATIENCE_FOR_AN_END_SECONDS = 30
_NO_END = "it does not end as a finished shard does"
_MOST_HELD_SAMPLES = 1_000_000  # in scans that wait in memory; later ones are made again


def require_settled(plan: Plan, access: Access) -> Plan:
    """For a reader's first build, which has no earlier state to go on with."""
    fresh, causes = _without_unfinished_shards(plan, None, access)
    for location, cause in causes.items():
        remedy = "Try again when it is whole, or run `tdfs index` to take it as it is."
        raise SourceError(f"it may still be being written ({cause})", shard=location, remedy=remedy)
    return fresh


def require_all_there(plan: Plan) -> None:
    """Raises if shards are absent because a writer was stopped, or a disk is not mounted."""
    wanted = {shard.location for shard, _ in plan.shards}
    files = (file for shard, _ in plan.shards for file in shard.files)
    for folder in set(map(os.path.dirname, filter(is_local, files))):
        for file in Path(folder).glob(f"{DRAFTS_PREFIX}*/{REPLACING}"):
            with suppress(FileNotFoundError):
                listed = json.loads(file.read_bytes())
                if wanted & {f"{folder}/{name}" for name in (*listed["old"], *listed["new"])}:
                    raise SourceError(
                        f"{listed['pattern']}: a writer has not finished replacing these shards",
                        remedy="If it was stopped, the next writer with this pattern finishes.",
                    )
    if (last := next(iter(plan.own), None)) and last.options.exclude == plan.options.exclude:
        gone = (path for path in as_indexed(last) if path not in wanted and is_local(path))
        for shard in {os.path.dirname(path): Path(path) for path in gone}.values():
            place = next(path for path in shard.parents if os.path.lexists(path))
            if _is_unmounted(place, last):
                raise SourceError(
                    f"{place}: it leads to nothing, but had shards such as {shard.name}",
                    remedy="Mount its disk, or remove it to go on without them.",
                )


def _is_unmounted(folder: Path, index: Catalog) -> bool:
    """A link to nothing, or an empty folder from which nothing was deleted since indexing."""
    if not folder.is_dir():
        return not folder.exists()
    is_unchanged = folder.stat().st_ctime_ns < index.database.status().st_mtime_ns
    return is_unchanged and not os.listdir(folder)


def without_unfinished(plan: Plan, previous: Catalog, access: Access) -> Plan:
    """What is unfinished stays as `previous` has it, with a warning."""
    plan, causes = _without_unfinished_shards(plan, previous, access)
    kept = []
    for planned in plan.tables:
        tried = {file: _why_unfinished(file, planned.table) for file in _recent_files(planned)}
        unfinished = {file: cause for file, cause in tried.items() if cause}
        kept.append(planned.without(unfinished) if unfinished else planned)
        causes |= {file.name: cause for file, cause in unfinished.items()}
    for location, cause in causes.items():
        warnings.warn(_left_for_later(location, cause), TdfsWarning, stacklevel=1)
    return replace(plan, tables=kept)


def without_recent_tables(plan: Plan, cause: str) -> tuple[Plan, list[str]]:
    """After a build failed: a file may change once it was tried, or be at odds with the others.

    Gives a warning for each table that has such files.
    """
    recent = [(planned, _recent_files(planned)) for planned in plan.tables]
    messages = [_left_for_later(planned.table.label, cause) for planned, files in recent if files]
    return replace(plan, tables=[planned.without(files) for planned, files in recent]), messages


def possible_cuts(plan: Plan, built: Catalog) -> Iterator[str]:
    """A warning of the shards that were scanned and taken in, though they may be cut short."""
    scanned = {shard.location for shard in plan.unknown}
    rows = (row for row in built.shards() if built.location(row) in scanned)
    if cut := [row for row in rows if may_be_cut(row.oddity_counts())]:
        more = f" (as with {counted(len(cut) - 1, 'other shard')})" if cut[1:] else ""
        yield (
            f"{built.location(cut[0])}: taken in, though {_NO_END}{more}. If it was cut short, "
            "it lacks samples, and its last sample may lack fields"
        )


def _without_unfinished_shards(
    plan: Plan, previous: Catalog | None, access: Access
) -> tuple[Plan, dict[str, str]]:
    """Scans the shards that changed lately. Says why each one must wait, by location."""
    ages = {shard: _seconds_since_change(shard.files) for shard in plan.unknown}
    patience = _PATIENCE_SECONDS if previous else _PATIENCE_FOR_AN_END_SECONDS
    recent = [shard for shard, age in ages.items() if age < patience]
    nested = _nested_keys(plan) if recent else set()
    lenient = replace(plan.options, on_error="skip")
    scans, causes, room = {}, {}, _MOST_HELD_SAMPLES
    with closing(Workers().scan(recent, lenient, access)) as results:
        for shard, scan in zip(recent, results, strict=True):
            is_fresh = ages[shard] < _PATIENCE_FOR_AN_END_SECONDS
            if scan.row.error is not None:
                if not previous:
                    continue  # the build raises its own error
                causes[shard.location] = scan.row.error
            elif is_fresh and may_be_cut(scan.row.oddity_counts()):
                causes[shard.location] = _NO_END
            elif cause := format_named(scan.row.format).why_unfinished(shard.location):
                causes[shard.location] = cause
            elif os.path.basename(shard.location) in nested:
                causes[shard.location] = "in other shards, a folder of this name is a nested key"
            elif room > 0 and not any(inner.row.error for inner in scan.inner):
                scans[shard.location] = scan
                room -= sum(each.row.samples for each in (scan, *scan.inner))
    earlier = as_indexed(previous) if previous and causes else {}
    plans = [
        ShardPlan(wanted, earlier[wanted.location] if wanted.location in causes else known)
        for wanted, known in plan.shards
        if wanted.location not in causes or wanted.location in earlier
    ]
    return replace(plan, shards=plans, scans=scans), causes


def _nested_keys(plan: Plan) -> set[str]:
    """The names of the folders inside shards that are folders. One of each parent's is asked."""
    shards = [Path(shard.location) for shard, _ in plan.shards if is_local(shard.location)]
    return {
        name
        for shard in {shard.parent: shard for shard in reversed(shards)}.values()
        for _, names, _ in os.walk(shard)
        for name in names
        if name != shard.name and not name.isdigit()  # as the members of a stack are called
    }


def _recent_files(planned: TablePlan) -> list[Origin]:
    """Those of a table that may still be being written, if there are values to go on with."""
    changed = planned.changed_files if planned.donor else []
    return [file for file in changed if _seconds_since_change([file.name]) < _PATIENCE_SECONDS]


def _left_for_later(place: str, cause: str) -> str:
    return f"{place}: left for later, as it may still be being written ({cause})"


def _why_unfinished(file: Origin, table: Attached) -> str | None:
    try:
        rows = sum(
            len(c[table.on]) for c in next(tables.read_files([file], table.on, table.header))
        )
        if _seconds_since_change([file.name]) >= _PATIENCE_FOR_AN_END_SECONDS:
            return None
        if tables.may_end_within_a_value(file):
            return "its last line has no line break"
    except (SourceError, StaleShardError) as error:
        return error.cause.removeprefix(f"{file.name}: ")
    return None if rows else "it has no rows"


def _seconds_since_change(locations: Iterable[str]) -> float:
    """An object in a store appears whole or not at all. A part of an archive may be yet to come."""
    ages = [float("inf")]
    for location in filter(is_local, locations):
        with suppress(OSError):
            ages.append(abs(time.time() - os.stat(location).st_ctime))
    return min(ages)
