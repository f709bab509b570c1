"""Bringing an index up to date with its source."""

import hashlib
import os
import re
import sqlite3
import uuid
import warnings
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from indexer.building import discover, parts
from indexer.building.columns import check_fields, check_names
from indexer.building.discover import read_head
from indexer.building.parts import in_merging_order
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
from indexer.database.connection import NewerIndexError, is_index
from indexer.database.draft import Draft
from indexer.database.rows import Options
from indexer.database.workspace import Workspace
from indexer.errors import IndexFileError, TdfsWarning, reason
from indexer.storage.cache import cache_folder
from indexer.storage.locations import PIPE, Access, is_local, public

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
    catalog: Catalog
    is_new: bool = False
    scanned: int = 0


def refresh(source: discover.Source, request: Request) -> Outcome:
    items = discover.items_of(source)
    given = discover.sole_index(items, request.access)
    if given and not request.output and not request.options and not request.part:
        return Outcome(given)
    found = discover.of_indexes([given]) if given else discover.find(items, request.access)
    if request.output:
        return fulfil(found, request, [request.target()])
    paths = [given.path.resolve()] if given and is_local(items[0]) else _index_paths(items)
    if request.part:
        paths = [paths[-1].with_suffix(".part-{}-of-{}.sqlite".format(*request.part))]
    return fulfil(found, request, paths)


def fulfil(found: discover.Found, request: Request, paths: list[Path]) -> Outcome:
    """A current index at any of `paths` will do; a new one goes in the last."""
    *read_only, target = paths
    job = _Job(found, request, target, [db for path in read_only if (db := _existing(path))])
    if current := job.current():
        return Outcome(current)
    workspace = Workspace(target)
    try:
        with workspace.locked():
            if current := job.current():  # built by whoever had the lock
                return Outcome(current)
            return job.build(workspace)
    except (OSError, sqlite3.Error) as error:
        raise IndexFileError(f"{target}: cannot write the index: {reason(error)}") from None


def existing_index(source: discover.Source, access: Access) -> Catalog:
    """A source's index as it stands, however its shards have changed."""
    items = discover.items_of(source)
    if given := discover.sole_index(items, access):
        return given
    for path in reversed(_index_paths(items)):
        if path.exists():
            return Catalog(path)
    return refresh(items, Request(access=access)).catalog


class _Job:
    def __init__(
        self, found: discover.Found, request: Request, target: Path, read_only: list[Catalog]
    ) -> None:
        self._indexes, self._request, self._target = found.indexes, request, target
        self._shards = request.part.of(found.shards) if request.part else found.shards
        self._part_label = request.part and request.part.label(found.shards)
        self._read_only = read_only
        self._is_asked_to_hash = bool(request.options.get("hashes"))
        self._previous: Catalog | None = None
        self._options = Options()

    def current(self) -> Catalog | None:
        """An index that needs no change, if there is one."""
        self._previous = _existing(self._target)
        donors = self._donors()
        self._options = replace(donors[0].options if donors else Options(), **self._request.options)
        for index in filter(None, [self._previous, *self._read_only]):
            is_same_part = index.setting(parts.SETTING) == self._part_label
            if is_same_part and is_fulfilled(
                self._plan([index, *self._indexes]), index, self._options
            ):
                return index
        return None

    def build(self, workspace: Workspace) -> Outcome:
        if not self._previous and self._target.exists() and self._target.stat().st_size:
            warnings.warn(f"{self._target}: {_REBUILDING}", TdfsWarning, stacklevel=1)
        leftovers = workspace.claim_drafts()
        plan = self._plan([*leftovers, *self._donors()])
        if self._options.on_error == "fail":
            for step in plan:
                if not step.known:
                    require_present(step.wanted.location)
        path, build_id = workspace.new_draft(), uuid.uuid4().hex[:16]
        is_worth_keeping = False
        try:
            with closing(Draft(path, self._target.parent, self._options, build_id)) as draft:
                try:
                    self._fill(draft, plan)
                except BaseException as error:
                    is_worth_keeping = draft.has_checkpoint and not isinstance(error, sqlite3.Error)
                    raise
            workspace.publish(path, build_id, self._previous.build_id if self._previous else None)
        finally:
            if not is_worth_keeping:
                workspace.discard(path)
        for leftover in leftovers:
            leftover.close()
            workspace.discard(leftover.path)
        scanned = sum(not step.known for step in plan)
        return Outcome(Catalog(self._target), is_new=True, scanned=scanned)

    def _plan(self, donors: list[Catalog]) -> list[Planned]:
        plan = make_plan(self._shards, donors, self._options, self._request.access)
        return list(map(hashed_again_if_in_doubt, plan)) if self._is_asked_to_hash else plan

    def _donors(self) -> list[Catalog]:
        return [*filter(None, [self._previous]), *self._read_only, *self._indexes]

    def _fill(self, draft: Draft, plan: list[Planned]) -> None:
        request = self._request
        report = request.progress or (lambda done, total: None)
        unknown = [wanted for wanted, known in plan if not known]
        scans = scan_all(
            unknown, self._options, request.access, jobs=request.jobs, executor=request.executor
        )
        earlier = EarlierHashes([] if self._is_asked_to_hash else self._donors())
        with closing(scans):
            for done, (wanted, known) in enumerate(plan):
                report(done, len(plan))
                if known:
                    row = known.row._replace(name=wanted.name, location=wanted.location)
                    draft.copy_shard(known.catalog, known.shard, row)
                else:
                    draft.add_scan(earlier.kept_in(next(scans)))
        report(len(plan), len(plan))
        if self._part_label:
            draft.set(**{parts.SETTING: self._part_label})
        else:
            check_fields(self._options.columns, draft.fields())
        draft.finish()


def _index_paths(items: list[str]) -> list[Path]:
    """Where a source's index may be, when nobody names a file for it."""
    folder = discover.sole_folder(items)
    if folder and os.access(folder, os.W_OK):
        return [folder / discover.FOLDER_INDEX]
    names = [str(folder)] if folder else list(map(_lasting_name, items))
    digest = hashlib.sha256(os.fsencode("\0".join(names))).hexdigest()[:24]
    cached = (cache_folder() / "indexes" / digest).resolve() / discover.FOLDER_INDEX
    return [folder / discover.FOLDER_INDEX, cached] if folder else [cached]


def _lasting_name(item: str) -> str:
    """The same from any folder, and after a signature is renewed."""
    if item.startswith(PIPE):
        return f"{os.getcwd()} {item}"
    return discover.absolute(item) if is_local(item) else public(item)


def _existing(path: Path) -> Catalog | None:
    """The index at `path`. A damaged one is as good as none, but no other file is overwritten."""
    if not path.exists() or not path.stat().st_size:
        return None
    try:
        catalog = Catalog(path)
        catalog.shards()
    except IndexFileError as error:
        if isinstance(error, NewerIndexError) or not is_index(read_head(str(path))):
            raise
        return None
    return catalog


def merge(source: discover.Source, request: Request) -> Outcome:
    assert request.output
    indexes = in_merging_order(discover.indexes_in(discover.items_of(source), request.access))
    has_skips = any(index.options.on_error == "skip" for index in indexes)
    options = replace(indexes[0].options, on_error="skip" if has_skips else "fail")
    found = discover.of_indexes(indexes)
    return fulfil(found, replace(request, options=asdict(options)), [request.target()])
