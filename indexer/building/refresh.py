"""Bringing an index up to date with its source."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple, TypeAlias

from indexer.building import parts
from indexer.building.attaching import (
    Attachment,
    Partners,
    TableStep,
    are_current,
    check_clashes,
    inherited_tables,
    with_attachment,
    with_changed_files,
)
from indexer.building.columns import no_such_field, unknown_columns
from indexer.building.discover import (
    Found,
    FoundShard,
    find_shards,
    indexes_in,
    shards_of_indexes,
    sole_index,
)
from indexer.building.giving_way import warn_of_displaced, without_tables
from indexer.building.index_files import index_paths, sound_index_at
from indexer.building.jobs import Job, Progress, Request, build, check_column_names
from indexer.building.plan import (
    in_order_of_arrival,
    is_fulfilled,
    make_plan,
)
from indexer.building.spellings import Source, items_of
from indexer.building.unfinished import (
    possible_cuts,
    recent_files,
    sift_unfinished,
    sift_unfinished_tables,
)
from indexer.database.catalog import Catalog
from indexer.database.connection import DamagedIndexError
from indexer.database.draft import WriteFailure
from indexer.database.upgrade import open_catalog, with_scans
from indexer.database.workspace import Workspace
from indexer.errors import (
    IndexFileError,
    QueryError,
    SourceError,
    StaleShardError,
    TdfsWarning,
    reason,
)
from indexer.options import BuildOptions
from indexer.reading.shards import OpenShards
from indexer.storage.locations import Access, is_local

_Discover: TypeAlias = Callable[[Sequence[str]], Found]  # is told what to exclude


class Outcome(NamedTuple):
    """The index that a refresh left, and the work that it took."""

    catalog: Catalog
    is_new: bool = False
    scanned: int = 0
    remarks: Sequence[str] = ()  # on the source, from discovery
    dropped_columns: Sequence[str] = ()
    partners: Sequence[Partners] = ()  # of each table that was read


def refresh(source: Source, request: Request) -> Outcome:
    """Discover, plan, scan and publish. Writes nothing if the index is already current."""
    items = items_of(source)
    request.access = request.access.unpinned()
    given = sole_index(items, request.access)
    if given and not request.output and not request.options and not request.part:
        return Outcome(given)
    if request.output:
        paths = [request.target()]
    else:
        paths = [given.path.resolve()] if given and is_local(items[0]) else index_paths(items)
        if request.part:
            paths = [paths[-1].with_suffix(".part-{}-of-{}.sqlite".format(*request.part))]

    def discover(exclude: Sequence[str]) -> Found:
        if given:
            return shards_of_indexes([sole_index(items, request.access) or given], exclude)
        return find_shards(items, request.access, exclude)

    return _fulfil(discover, request, paths)


def merge(source: Source, request: Request) -> Outcome:
    """Joins indexes into one, without reading any shard."""
    indexes = parts.in_merging_order(indexes_in(items_of(source), request.access))
    has_skips = any(index.options.on_error == "skip" for index in indexes)
    options = replace(indexes[0].options, on_error="skip" if has_skips else "fail")
    request = replace(request, options=asdict(options))
    return _fulfil(lambda _: shards_of_indexes(indexes), request, [request.target()])


def attach(shards: OpenShards, change: Attachment, progress: Progress | None = None) -> Outcome:
    """Changes the columns of the index as it now is. Its word is taken for the shards."""
    path = shards.catalog.path
    if shards.catalog.is_downloaded:
        raise IndexFileError(
            "an index behind a URL cannot be changed; attach to a local copy of it"
        )

    def discover(_exclude: Sequence[str]) -> Found:
        index = open_catalog(path)
        return Found(shards_in(index, is_believed=True), [index])

    request = Request(progress=progress, access=shards.access, attachment=change, root=shards.root)
    return _fulfil(discover, request, [path.resolve()])


def build_of(shards: list[FoundShard], path: Path, access: Access) -> Catalog:
    """The index at `path`, made to hold just these shards, as another machine's does."""
    request = Request(access=access, is_in_order=True)
    return _fulfil(lambda _: Found(shards, []), request, [path.resolve()]).catalog


def shards_in(index: Catalog, *, is_believed: bool) -> list[FoundShard]:
    rows = [row for row in index.shards() if not row.inside]
    return [FoundShard(r.name, index.location(r), is_believed, tuple(r.part_stamps)) for r in rows]


def existing_index(source: Source, access: Access) -> Catalog:
    """A source's index as it stands, however its shards have changed."""
    items = items_of(source)
    if given := sole_index(items, access):
        return given
    for path in reversed(index_paths(items)):
        if path.exists():
            return open_catalog(path)
    return refresh(items, Request(access=access)).catalog


def shards_of(catalog: Catalog, root: str | os.PathLike[str] | None, access: Access) -> OpenShards:
    """The shards are reached now if the upgrade of an older index still needs them."""
    catalog = with_scans(catalog, OpenShards(catalog, root, access).location, access)
    return OpenShards(catalog, root, access)


def _fulfil(discover: _Discover, request: Request, paths: list[Path]) -> Outcome:
    """A current index at any of `paths` will do; a new one goes in the last.

    The first plan takes no lock, so that every rank of a job can open a current index at once. It
    is carried out only if, under the lock, the index is still the one that it was made against.
    """
    target, damaged = paths[-1], set[str]()
    job = _plan(discover, request, paths, damaged)
    if job.current and request.checks_index and not _is_whole(job.current, damaged):
        job = _plan(discover, request, paths, damaged)
    if job.current:
        return Outcome(job.current, remarks=job.remarks)
    workspace = Workspace(target)
    try:
        with workspace.locked():
            if _build_id(sound_index_at(target)) not in {_build_id(job.previous), *damaged}:
                job = _plan(discover, request, paths, damaged)
            try:
                return _carry_out(job, request, workspace)
            except DamagedIndexError:
                if all(_is_whole(donor, damaged) for donor in job.donors):
                    raise
            return _carry_out(_plan(discover, request, paths, damaged), request, workspace)
    except (OSError, WriteFailure) as error:
        raise IndexFileError(f"cannot write the index: {reason(error)}", index=target) from None


def _plan(discover: _Discover, request: Request, paths: list[Path], damaged: set[str]) -> Job:
    """`damaged` are the builds that open, but whose rows must not be used."""

    def usable(index: Catalog | None) -> Catalog | None:
        return None if _build_id(index) in damaged else index

    request.access = request.access.unpinned()
    # The index is opened first, so that it cannot be newer than the listing.
    previous, *read_only = (usable(sound_index_at(path)) for path in reversed(paths))
    own = list(filter(None, [previous, *read_only]))
    remains = None if previous else _remains_of(paths[-1])
    last = remains or next(iter(own), None)
    found = discover(request.options.get("exclude", last.options.exclude if last else ()))
    named = [index for index in found.indexes if usable(index)]
    earlier = next(
        (index.options for index in [remains, *own, *found.indexes] if index), BuildOptions()
    )
    options = replace(earlier, **request.options)
    check_column_names(options)

    is_merge = all(shard.is_indexed for shard in found.shards) and named[1:]
    tables = inherited_tables(own[0] if own and not is_merge else None, named)
    tables = tables or [TableStep(table) for table in (remains.tables if remains else ())]
    scanned_with = options  # a column that is attached needs no scan
    if request.attachment:
        tables, columns = with_attachment(
            tables, options.columns, request.attachment, request.access
        )
        options = _with_columns(options, columns, found)
    elif not is_merge:
        tables = with_changed_files(tables, request.access)
    check_clashes([step.table for step in tables if step.donor], options)

    found = warn_of_displaced(without_tables(found, tables, last), last)
    label = request.part.label(found.shards) if request.part else None
    if request.attachment:
        label = found.indexes[0].setting(parts.SETTING)
    shards = request.part.of(found.shards) if request.part else found.shards
    is_asked_to_hash = bool(request.options.get("hashes"))
    steps = make_plan(shards, own + named, scanned_with, request.access, rehashes=is_asked_to_hash)
    if options.order == "arrival" and last and not request.is_in_order:
        with suppress(DamagedIndexError):  # then the order is lost with the rest
            steps = in_order_of_arrival(steps, last)

    def is_current(index: Catalog) -> bool:
        has_label = index.setting(parts.SETTING) == label
        return has_label and is_fulfilled(steps, index, options) and are_current(tables, index)

    is_damaged = not previous and paths[-1].exists() and paths[-1].stat().st_size > 0
    return Job(
        steps,
        options,
        tables,
        label,
        previous,
        donors=own + named,
        current=next(filter(is_current, own), None),
        remarks=found.remarks,
        damage=_rebuilding(has_options=remains is not None) if is_damaged else None,
        dropped_columns=[name for name in earlier.columns if name not in options.columns],
    )


def _with_columns(options: BuildOptions, columns: dict[str, str], found: Found) -> BuildOptions:
    """The index knows every field, so a column that names none is refused before any is read."""
    check_column_names(replace(options, columns=columns))
    fields = found.indexes[0].fields
    for name, spec in unknown_columns(columns, fields).items():
        raise no_such_field(name, spec, fields)
    return replace(options, columns=columns)


def _remains_of(path: Path) -> Catalog | None:
    """A damaged index, if its options and the names of its tables can still be read."""
    with suppress(IndexFileError):
        remains = open_catalog(path)
        _ = remains.options, remains.tables
        return remains
    return None


def _carry_out(job: Job, request: Request, workspace: Workspace) -> Outcome:
    if request.is_for_a_reader and job.previous and not job.current:
        return _build_what_is_finished(job, job.previous, request, workspace)
    return _build(job, request, workspace)


def _build(job: Job, request: Request, workspace: Workspace) -> Outcome:
    if job.current:
        return Outcome(job.current, remarks=job.remarks)
    if job.damage:
        _warn([f"{workspace.index}: {job.damage}"])
    scanned, tables = build(job, request, workspace)
    _warn(tables.concerns)
    return Outcome(
        Catalog(workspace.index), True, scanned, job.remarks, job.dropped_columns, tables.partners
    )


def _build_what_is_finished(
    job: Job, previous: Catalog, request: Request, workspace: Workspace
) -> Outcome:
    steps, scans, put_off = sift_unfinished(job.steps, previous, job.options, request.access)
    tables, put_off_files = sift_unfinished_tables(job.tables)
    put_off |= put_off_files
    _warn_of_waiting(put_off)

    def build_with(tables: list[TableStep], *, may_be_current: bool) -> Outcome:
        is_current = is_fulfilled(steps, previous, job.options) and are_current(tables, previous)
        current = previous if may_be_current and is_current else None
        sifted = job._replace(steps=steps, scans=scans, tables=tables, current=current)
        return _build(sifted, request, workspace)

    try:
        outcome = build_with(tables, may_be_current=bool(put_off))
    except (QueryError, SourceError, StaleShardError) as error:
        # A table's file may change after it was tried, or be at odds with the other files.
        recent = [recent_files(step) for step in tables]
        if not any(recent):
            raise
        settled = [step.without(files) for step, files in zip(tables, recent, strict=True)]
        outcome = build_with(settled, may_be_current=True)
        labels = (step.table.label for step, files in zip(tables, recent, strict=True) if files)
        _warn_of_waiting(dict.fromkeys(labels, str(error)))
    _warn(possible_cuts(steps, outcome.catalog))
    return outcome


def _warn_of_waiting(causes: Mapping[str, str]) -> None:
    _warn(
        f"{location}: left for later, as it may still be being written ({cause})"
        for location, cause in causes.items()
    )


def _warn(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(message, TdfsWarning, stacklevel=1)


def _rebuilding(*, has_options: bool) -> str:
    how = "with the options that it had" if has_options else "without any columns or hashes it had"
    return f"the index is damaged, so it is built afresh, {how}"


def _is_whole(index: Catalog, damaged: set[str]) -> bool:
    try:
        index.database.check_whole()
    except DamagedIndexError:
        damaged.add(index.build_id)
    return index.build_id not in damaged


def _build_id(index: Catalog | None) -> str | None:
    return index.build_id if index else None
