"""Carrying out a plan: scanning what it must, and publishing the next build."""

import json
import re
import uuid
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from indexer.building import parts
from indexer.building.attaching import Attachment, TableStep, TablesWritten, write_tables
from indexer.building.columns import (
    check_names,
    indexed_column,
    near_miss,
    no_such_field,
    unknown_columns,
)
from indexer.building.discover import (
    FoundShard,
)
from indexer.building.plan import (
    EarlierHashes,
    IndexedShard,
    Planned,
    make_plan,
)
from indexer.building.scan import require_present, scan_shard
from indexer.building.workers import scan_all
from indexer.database.catalog import Catalog
from indexer.database.draft import Draft, WriteFailure
from indexer.database.rows import Scanned
from indexer.database.workspace import Workspace
from indexer.errors import IndexFileError, QueryError, TdfsWarning
from indexer.options import BuildOptions
from indexer.reading.shards import OpenShards
from indexer.schema import Field
from indexer.storage.locations import Access

Progress: TypeAlias = Callable[[int, int], None]  # shards done, and shards in all

_PROBED_SHARDS = 8
_CHOICES = {"split": ("first", "last"), "on_error": ("fail", "skip"), "order": ("name", "arrival")}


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
    checks_index: bool = False  # whether to read all of an index that seems to be current
    is_for_a_reader: bool = False  # who would rather wait for an unfinished shard than fail on it
    is_in_order: bool = False  # the shards are, whatever order the index has
    attachment: Attachment | None = None
    root: str | None = None  # where the shards are, for an attachment's columns

    def __post_init__(self) -> None:
        self.options = {name: value for name, value in self.options.items() if value is not None}
        for name, allowed in _CHOICES.items():
            if self.options.get(name, allowed[0]) not in allowed:
                raise ValueError(f"{name} must be one of {allowed}, not {self.options[name]!r}")
        if self.jobs is not None and self.jobs < 1:
            raise ValueError(f"jobs must be at least 1, not {self.jobs}")
        check_column_names(BuildOptions(**self.options))

    def target(self) -> Path:
        assert self.output
        if re.match(r"\w\w+:/", str(self.output)) and not self.output.parent.exists():
            raise IndexFileError("an index is written to a local file; upload it afterwards")
        if self.output.is_dir():
            raise IndexFileError(f"{self.output}: this is a folder; name a file for the index")
        return self.output.resolve()


def check_column_names(options: BuildOptions) -> None:
    """Also compiles `--key`, whose groups are among them."""
    for name in options.columns.keys() & options.key_columns.keys():
        raise QueryError(f"{name!r} is both a column and a group of --key; rename one")
    check_names(options.stored_columns)


class Job(NamedTuple):
    """A plan, and what it was made from."""

    steps: list[Planned]
    options: BuildOptions
    tables: list[TableStep]
    part_label: str | None
    previous: Catalog | None  # the index that it would replace
    donors: list[Catalog]
    current: Catalog | None  # an index that already is what it would build
    remarks: Sequence[str]  # on the source
    damage: str | None  # what to say of the file that it would replace
    dropped_columns: Sequence[str]
    scans: Mapping[str, Scanned] = {}  # those that have been made already, by location


def build(job: Job, request: Request, workspace: Workspace) -> tuple[int, TablesWritten]:
    """With the lock held. Says how many shards were scanned, and how new tables fit."""
    if leftovers := workspace.claim_drafts():  # they may hold shards that need no second scan
        rehashes = bool(request.options.get("hashes"))
        resumed = iter(
            make_plan(_unknown(job), leftovers, job.options, request.access, rehashes=rehashes)
        )
        job = job._replace(steps=[step if step.known else next(resumed) for step in job.steps])
    for shard in _unknown(job) if job.options.on_error == "fail" else ():
        require_present(shard)
    path, build_id = workspace.new_draft(), uuid.uuid4().hex[:16]
    resumable = {leftover.path: len(leftover) for leftover in leftovers}  # with their samples
    try:
        with closing(Draft(path, workspace.index.parent, job.options, build_id)) as draft:
            try:
                _start(draft, job)
                _fill(draft, job, request)
                tables = write_tables(draft, job.tables, job.options)
                draft.finish()
            except BaseException as error:
                if draft.has_checkpoint and not isinstance(error, WriteFailure) and _unknown(job):
                    resumable[path] = draft.samples
                raise
        workspace.publish(path, build_id, job.previous.build_id if job.previous else None)
        resumable.clear()
    finally:
        for leftover in leftovers:
            leftover.close()
        # Only the fullest stays, or retrying on one bad shard would fill the disk.
        kept = max(resumable, key=resumable.__getitem__, default=None)
        for draft_file in [path, *(leftover.path for leftover in leftovers)]:
            if draft_file != kept:
                workspace.discard(draft_file)
    return len(_unknown(job)), tables


def _unknown(job: Job) -> list[FoundShard]:
    return [shard for shard, known in job.steps if not known]


def _start(draft: Draft, job: Job) -> None:
    """From a copy of the previous file if most of it stays, which is far quicker than its rows."""
    previous = job.previous
    used = [one for wanted, known in job.steps if known for _, one in known.with_inner(wanted)]
    kept = {known.shard: known.row.samples for known in used if known.catalog is previous}
    is_extended = previous and 2 * sum(kept.values()) > len(previous)
    givers = {known.catalog for known in used} | {step.donor for step in job.tables}
    for donor in givers.intersection(job.donors):
        if donor and not (is_extended and donor is previous):  # which is checked as it is copied
            donor.database.check_whole()
    if previous and is_extended:
        draft.start_from(previous, kept)
    else:
        draft.start()


def _fill(draft: Draft, job: Job, request: Request) -> None:
    report = request.progress or (lambda done, total: None)
    unscanned = [shard for shard in _unknown(job) if shard.location not in job.scans]
    scans = scan_all(
        unscanned, job.options, request.access, jobs=request.jobs, executor=request.executor
    )
    earlier = EarlierHashes([] if request.options.get("hashes") else job.donors)
    open_shards = cache(lambda catalog: OpenShards(catalog, request.root, request.access))
    has_seen_fields = bool(job.part_label) or len(_unknown(job)) < len(job.steps)
    with closing(scans):
        for done, (wanted, known) in enumerate(job.steps):
            report(done, len(job.steps))
            if known:
                for shard, indexed in known.with_inner(wanted):
                    _copy(draft, job, shard, indexed, open_shards)
            else:
                scanned = job.scans.get(wanted.location) or next(scans)
                if not has_seen_fields and (fields := _fields_of(scanned)):
                    has_seen_fields = True
                    _check_columns_early(job, fields, request.access)
                for scan in [earlier.kept_in(scanned), *scanned.inner]:
                    draft.add_scan(scan)
            draft.checkpoint()
    report(len(job.steps), len(job.steps))
    if job.part_label:
        draft.set(**{parts.SETTING: job.part_label})
    elif job.options.columns:
        fields = draft.fields()
        for name, spec in unknown_columns(job.options.columns, fields).items():
            raise no_such_field(name, spec, fields)


def _copy(
    draft: Draft,
    job: Job,
    wanted: FoundShard,
    known: IndexedShard,
    open_shards: Callable[[Catalog], OpenShards],
) -> None:
    row, values = known.row_for(wanted), []
    if not job.options.has_columns_of(known.catalog.options):
        shards, specs = open_shards(known.catalog), job.options.stored_columns.values()
        columns = [indexed_column(shards, known.shard, spec) for spec in specs]
        shards[known.shard].close()
        row = row._replace(value_kinds=json.dumps([column.kinds for column in columns]))
        values = [column.values for column in columns]
    draft.copy_shard(known.catalog, known.shard, row, values)


def _check_columns_early(job: Job, fields: list[Field], access: Access) -> None:
    """A column that the first shard lacks may be mistyped, or its field may come in a later one.

    A few shards from all over the source say which is likelier, long before the last is scanned.
    """
    columns, last = job.options.columns, len(job.steps) - 1
    if last < _PROBED_SHARDS or not unknown_columns(columns, fields):
        return
    fields = [*fields, *(field for donor in job.donors for field in donor.fields)]
    quick = replace(job.options, columns={}, hashes=False, on_error="skip")
    for probe in range(_PROBED_SHARDS, 1, -1):
        if not unknown_columns(columns, fields):
            return
        shard = job.steps[last * probe // _PROBED_SHARDS].wanted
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
    used = (s.layouts[layout] for s in [scanned, *scanned.inner] for layout in +s.samples_by_layout)
    return [part.field for layout in used for part in layout if part.field]
