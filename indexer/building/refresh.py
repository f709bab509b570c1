"""Bringing an index up to date with its source."""

import re
import uuid
import warnings
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from indexer.building import parts
from indexer.building.columns import check_fields, check_names
from indexer.building.discover import (
    Found,
    FoundShard,
    Source,
    find_shards,
    indexes_in,
    items_of,
    shards_of_indexes,
    sole_index,
)
from indexer.building.index_files import index_paths, sound_index_at
from indexer.building.plan import (
    EarlierHashes,
    Planned,
    hashed_again_if_in_doubt,
    is_fulfilled,
    make_plan,
)
from indexer.building.scan import require_present
from indexer.building.workers import scan_all
from indexer.database.catalog import Catalog
from indexer.database.draft import Draft, WriteFailure
from indexer.database.rows import Options
from indexer.database.workspace import Workspace
from indexer.errors import IndexFileError, TdfsWarning, reason
from indexer.storage.locations import Access, is_local

Progress: TypeAlias = Callable[[int, int], None]  # shards done, and shards in all

_REBUILDING = "the index is damaged, so it is built afresh, without any columns or hashes it had"


@dataclass
class Request:
    """How to build. An option that is not in `options` stays as the index has it."""

    output: Path | None = None
    jobs: int | None = None
    options: dict[str, Any] = field(default_factory=dict)
    progress: Progress | None = None
    access: Access = field(default_factory=Access)
    executor: Executor | None = None
    part: parts.SourcePart | None = None

    def __post_init__(self) -> None:
        self.options = {name: value for name, value in self.options.items() if value is not None}
        for name, allowed in {"split": ("first", "last"), "on_error": ("fail", "skip")}.items():
            if self.options.get(name, allowed[0]) not in allowed:
                raise ValueError(f"{name} must be one of {allowed}, not {self.options[name]!r}")
        if self.jobs is not None and self.jobs < 1:
            raise ValueError(f"jobs must be at least 1, not {self.jobs}")
        check_names(self.options.get("columns", {}))

    def target(self) -> Path:
        assert self.output
        if re.match(r"\w\w+:/", str(self.output)) and not self.output.parent.exists():
            raise IndexFileError("an index is written to a local file; upload it afterwards")
        if self.output.is_dir():
            raise IndexFileError(f"{self.output}: this is a folder; name a file for the index")
        return self.output.resolve()


class Outcome(NamedTuple):
    """The index that a refresh left, and the work that it took."""

    catalog: Catalog
    is_new: bool = False
    scanned: int = 0


def refresh(source: Source, request: Request) -> Outcome:
    """Discover, plan, scan and publish. Writes nothing if the index is already current."""
    items = items_of(source)
    given = sole_index(items, request.access)
    if given and not request.output and not request.options and not request.part:
        return Outcome(given)
    if request.output:
        paths = [request.target()]
    else:
        paths = [given.path.resolve()] if given and is_local(items[0]) else index_paths(items)
        if request.part:
            paths = [paths[-1].with_suffix(".part-{}-of-{}.sqlite".format(*request.part))]

    def discover() -> Found:
        if given:
            return shards_of_indexes([sole_index(items, request.access) or given])
        return find_shards(items, request.access)

    return _fulfil(discover, request, paths)


def merge(source: Source, request: Request) -> Outcome:
    """Joins indexes into one, without reading any shard."""
    indexes = parts.in_merging_order(indexes_in(items_of(source), request.access))
    has_skips = any(index.options.on_error == "skip" for index in indexes)
    options = replace(indexes[0].options, on_error="skip" if has_skips else "fail")
    request = replace(request, options=asdict(options))
    return _fulfil(lambda: shards_of_indexes(indexes), request, [request.target()])


def existing_index(source: Source, access: Access) -> Catalog:
    """A source's index as it stands, however its shards have changed."""
    items = items_of(source)
    if given := sole_index(items, access):
        return given
    for path in reversed(index_paths(items)):
        if path.exists():
            return Catalog(path)
    return refresh(items, Request(access=access)).catalog


class _Job(NamedTuple):
    """A plan, and what it was made from."""

    steps: list[Planned]
    options: Options
    part_label: str | None
    previous: Catalog | None  # the index that it would replace
    donors: list[Catalog]
    current: Catalog | None  # an index that already is what it would build


def _fulfil(discover: Callable[[], Found], request: Request, paths: list[Path]) -> Outcome:
    """A current index at any of `paths` will do; a new one goes in the last.

    The first plan takes no lock, so that every rank of a job can open a current index at once. It
    is carried out only if, under the lock, the index is still the one that it was made against.
    """
    target = paths[-1]
    job = _plan(discover, request, paths)
    if job.current:
        return Outcome(job.current)
    workspace = Workspace(target)
    try:
        with workspace.locked():
            now = sound_index_at(target)
            if (now and now.build_id) != (job.previous and job.previous.build_id):
                job = _plan(discover, request, paths)
            return Outcome(job.current) if job.current else _build(job, request, workspace)
    except (OSError, WriteFailure) as error:
        raise IndexFileError(f"cannot write the index: {reason(error)}", index=target) from None


def _plan(discover: Callable[[], Found], request: Request, paths: list[Path]) -> _Job:
    # The index is opened first, so that it cannot be newer than the listing.
    previous, *read_only = map(sound_index_at, reversed(paths))
    found = discover()
    own = list(filter(None, [previous, *read_only]))
    donors = [*own, *found.indexes]
    options = replace(donors[0].options if donors else Options(), **request.options)
    shards = request.part.of(found.shards) if request.part else found.shards
    label = request.part.label(found.shards) if request.part else None
    steps = _steps(shards, donors, options, request)
    fitting = (
        i for i in own if i.setting(parts.SETTING) == label and is_fulfilled(steps, i, options)
    )
    return _Job(steps, options, label, previous, donors, next(fitting, None))


def _steps(
    shards: list[FoundShard], donors: list[Catalog], options: Options, request: Request
) -> list[Planned]:
    steps = make_plan(shards, donors, options, request.access)
    return list(map(hashed_again_if_in_doubt, steps)) if request.options.get("hashes") else steps


def _build(job: _Job, request: Request, workspace: Workspace) -> Outcome:
    target = workspace.index
    if not job.previous and target.exists() and target.stat().st_size:
        warnings.warn(f"{target}: {_REBUILDING}", TdfsWarning, stacklevel=1)
    if leftovers := workspace.claim_drafts():  # they may hold shards that need no second scan
        unknown = [shard for shard, known in job.steps if not known]
        resumed = iter(_steps(unknown, leftovers, job.options, request))
        job = job._replace(steps=[step if step.known else next(resumed) for step in job.steps])
    unknown = [shard for shard, known in job.steps if not known]
    for shard in unknown if job.options.on_error == "fail" else ():
        require_present(shard.location)
    path, build_id = workspace.new_draft(), uuid.uuid4().hex[:16]
    is_worth_keeping = False
    try:
        with closing(Draft(path, target.parent, job.options, build_id)) as draft:
            try:
                _fill(draft, job, unknown, request)
            except BaseException as error:
                is_worth_keeping = draft.has_checkpoint and not isinstance(error, WriteFailure)
                raise
        workspace.publish(path, build_id, job.previous.build_id if job.previous else None)
    finally:
        if not is_worth_keeping:
            workspace.discard(path)
    for leftover in leftovers:
        leftover.close()
        workspace.discard(leftover.path)
    return Outcome(Catalog(target), is_new=True, scanned=len(unknown))


def _fill(draft: Draft, job: _Job, unknown: list[FoundShard], request: Request) -> None:
    report = request.progress or (lambda done, total: None)
    scans = scan_all(
        unknown, job.options, request.access, jobs=request.jobs, executor=request.executor
    )
    earlier = EarlierHashes([] if request.options.get("hashes") else job.donors)
    with closing(scans):
        for done, (wanted, known) in enumerate(job.steps):
            report(done, len(job.steps))
            if known:
                row = known.row._replace(name=wanted.name, location=wanted.location)
                draft.copy_shard(known.catalog, known.shard, row)
            else:
                draft.add_scan(earlier.kept_in(next(scans)))
    report(len(job.steps), len(job.steps))
    if job.part_label:
        draft.set(**{parts.SETTING: job.part_label})
    else:
        check_fields(job.options.columns, draft.fields())
    draft.finish()
