"""Which tables the next build has, and which of them must be read again."""

import glob
import os
import re
import uuid
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from indexer import tables
from indexer.batch import in_chunks
from indexer.database.catalog import Catalog
from indexer.database.columns import BUILT_IN_COLUMNS
from indexer.database.connection import DamagedIndexError
from indexer.database.key_join import checksum_of
from indexer.database.rows import Attached, TableFile
from indexer.errors import (
    IndexFileError,
    MissingShardError,
    QueryError,
    SourceError,
    StaleShardError,
    TdfsWarning,
)
from indexer.limits import MAX_COLUMNS
from indexer.options import BuildOptions
from indexer.reading.column_values import KEYWORDS
from indexer.reading.snapshot import Snapshot
from indexer.schema import Integers
from indexer.storage.listing import SourcePath, absolute, is_pattern, matches, named_path
from indexer.storage.locations import Access, is_local, public
from indexer.storage.stream import Origin, thread_map
from indexer.tables import Chunk, spelling_of
from indexer.units import counted

_FILE_NAME = "file_name"


@dataclass
class Attachment:
    """A change to an index's columns: a table to attach, fields to add, names to drop."""

    table: Any = None
    on: str = "key"
    prefix: str = ""
    to: str = ""
    many: bool = False
    names: Sequence[str] = ()
    columns: Mapping[str, str] = field(default_factory=dict)
    drop: Sequence[str] = ()
    reads_again: bool = False  # even if its files are unchanged
    packed: Collection[str] = ()  # shards that a pack has written, whose older tables go
    carried: Sequence["TablePlan"] = ()  # their new ones


class TablePlan(NamedTuple):
    """One table of the next build: as a donor has it, read afresh, or some files of each."""

    table: Attached
    donor: Catalog | None = None  # which has `table`
    files: Sequence[Origin] = ()  # to read
    chunks: Callable[[], Iterator[Chunk]] | None = None  # of a table in memory
    is_asked_for: bool = False
    earlier: Attached | None = None  # the donor's table, whose other rows stay
    is_salvaged: bool = False  # the rest of the donor is damaged
    last_folder: str = ""  # that the same file's paths were below when it was last attached

    @property
    def is_fresh(self) -> bool:
        return bool(self.files) or self.chunks is not None

    @property
    def changed_files(self) -> list[Origin]:
        """Those to read that `table` has not, or has in another version."""
        known = {(file.location, file.version) for file in self.table.files}
        return [file for file in self.files if (file.name, version_of(file)) not in known]

    def without(self, files: Collection[Origin]) -> "TablePlan":
        """These files are not read, so their rows stay as the donor has them."""
        rest = self._replace(files=[file for file in self.files if file not in files])
        return rest if rest.changed_files else self._replace(files=())


def inherited_tables(
    own: Catalog | None, named: Sequence[Catalog], access: Access, damaged: Collection[str] = ()
) -> list[TablePlan]:
    """Those of the index that is being replaced, and those of the indexes that its source names."""

    def plan_for(table: Attached, index: Catalog) -> TablePlan:
        is_intact = index.build_id not in damaged
        return TablePlan(table, index) if is_intact else _salvaged(table, index, access)

    named = [index for index in named if not own or index.build_id != own.build_id]
    holders: dict[str, list[Catalog]] = {}
    for index in named:
        held = [(_identity(table._replace(shards=None)), table.owners) for table in index.tables]
        holders.setdefault(repr(held), []).append(index)
    carried = []
    for indexes in holders.values():
        for alike in zip(*(index.tables for index in indexes), strict=True):
            table = alike[0]._replace(is_carried=True)
            if len(holders) > 1 or any(one.shards is not None for one in alike):
                # Another index may use the same keys for other samples.
                pairs = zip(indexes, alike, strict=True)
                shards = (t.shards or map(i.location, i.shards()) for i, t in pairs)
                table = table._replace(shards=list(chain.from_iterable(shards)))
            carried.append(plan_for(table, indexes[0]))
    if not own:
        return carried
    theirs = {index.location(row) for index in named for row in index.shards()}
    kept = (t for t in own.tables if not (t.is_carried and theirs.intersection(t.shards or theirs)))
    return _carried_last(plan_for(table, own) for table in kept) + carried


def _carried_last(plans: Iterable[TablePlan]) -> list[TablePlan]:
    """Of the tables that share a column, the first one that has a value gives it.

    A table that is matched by a column comes after any that this may be from.
    """
    return sorted(plans, key=lambda plan: (bool(plan.table.to), plan.table.is_carried))


def with_changed_files(plans: list[TablePlan], access: Access) -> list[TablePlan]:
    """Marks the tables that must be read again, and warns of files that are gone."""
    checked = []
    for plan in plans:
        if plan.table.source and not (plan.is_fresh or plan.is_salvaged or plan.table.is_found):
            files = _present_files(plan.table, access)
            present = {file.name for file in files}
            if gone := [file.location for file in plan.table.files if file.location not in present]:
                more = f" and {counted(len(gone) - 1, 'other file')}" if gone[1:] else ""
                message = "missing or unreachable; the values attached from it are kept"
                warnings.warn(f"{gone[0]}{more}: {message}", TdfsWarning, stacklevel=1)
            plan = plan._replace(files=files).without(())
        checked.append(plan)
    return checked


def with_metadata(plans: list[TablePlan], found: Mapping[SourcePath, str]) -> list[TablePlan]:
    """The tables among loose files are one, which follows them. Each comes with its folder."""
    own = {file.location for s in plans if not s.table.is_found for file in s.table.files}
    opened = ((path.open(), folder) for path, folder in found.items() if path.location not in own)
    files = {file: folder for file, folder in opened if tables.has_column(file, _FILE_NAME)}
    others = [plan for plan in plans if not plan.table.is_found]
    if not files:
        return others
    stamps = [TableFile(file.name, version_of(file), folder=files[file]) for file in files]
    table = Attached(stamps[0].location, _FILE_NAME, "", stamps, is_found=True)
    for old in (plan.table for plan in plans if plan.table.is_found):
        table = table._replace(dropped=old.dropped)
        if _is_same(old._replace(checksum="", is_many=False), table):
            return plans
    return [TablePlan(table, files=list(files), is_asked_for=True), *others]


def with_attachment(
    plans: list[TablePlan], options: BuildOptions, change: Attachment, access: Access
) -> tuple[list[TablePlan], dict[str, str]]:
    """The tables, and the columns of fields, after a change."""
    columns, packed = dict(options.columns), set(change.packed)
    for name in change.drop:
        plans = _without(name, plans, is_column=columns.pop(name, None) is not None)
    plans = [
        s for s in plans if not (s.table.is_by_row and packed.intersection(s.table.shards or ()))
    ]
    if change.table is not None:
        new = _new_table(change, access)
        old = [plan for plan in plans if _is_replaced(plan.table, new.table)]
        if old and not new.table.source:
            new = new._replace(donor=old[0].donor, earlier=old[0].table)
        elif old:
            new = new._replace(last_folder=old[0].table.folder)
        if not old:
            plans = [*plans, new]
        elif change.reads_again or not _is_same(old[0].table._replace(checksum=""), new.table):
            plans = [new if plan is old[0] else plan for plan in plans if plan not in old[1:]]
    columns |= change.columns
    known = {*BUILT_IN_COLUMNS, *columns, *(name for plan in plans for name in plan.table.names)}
    if change.to and change.to.lower() not in map(str.lower, [*known, *options.key_columns]):
        columns[name := re.sub(r"\W", "_", change.to)] = change.to  # a field, which must be kept
        plans = [
            s._replace(table=s.table._replace(to=name)) if s.table.to == change.to else s
            for s in plans
        ]
    return _carried_last([*plans, *change.carried]), columns


def are_current(plans: list[TablePlan], index: Catalog) -> bool:
    return len(plans) == len(index.tables) and all(
        not plan.is_fresh and _is_same(plan.table, table)
        for plan, table in zip(plans, index.tables, strict=True)
    )


def taken_names(options: BuildOptions) -> dict[str, str]:
    """In lower case, those that no attached column may have, each with what has it."""
    stored = options.stored_columns.items()
    return (
        dict.fromkeys(BUILT_IN_COLUMNS, "every index")
        | dict.fromkeys(KEYWORDS, "an SQL keyword")
        | {name.lower(): f"the column {name}={spec}" for name, spec in stored}
    )


def check_clashes(attached: Sequence[Attached], options: BuildOptions) -> None:
    """A carried table may share its names with others of its kind, or with one that updates it."""
    owners = taken_names(options)
    holders: dict[str, Attached] = {}
    for table in attached:
        for name in (names := table.names):
            first = holders.get(name.lower())
            is_shared = first and first is not table and table.is_carried and name in first.names
            if first and is_shared and (first.is_carried or names.keys() <= first.names.keys()):
                continue
            if name.lower() in owners:
                raise QueryError(
                    f"{table.label}: its column {name!r} has a name that {owners[name.lower()]} "
                    "has too. Attach it with a prefix, or drop the other with `tdfs attach --drop`"
                )
            owners[name.lower()], holders[name.lower()] = table.label, table
    if len(owners) - len(KEYWORDS) > MAX_COLUMNS:
        raise QueryError(f"{attached[-1].label}: over the limit of {MAX_COLUMNS} columns in all")


def _salvaged(table: Attached, index: Catalog, access: Access) -> TablePlan:
    """From its files if they are unchanged, or else from the index if those rows are intact."""
    files = _present_files(table, access)
    if {(file.name, version_of(file)) for file in files} == {file[:2] for file in table.files}:
        return TablePlan(table, files=files)
    with suppress(DamagedIndexError):
        if table.checksum in (checksum_of(index.database.rows, table), ""):
            return TablePlan(table, index, is_salvaged=True)
    raise IndexFileError(
        f"the index is damaged, and so is its only copy of the columns {', '.join(table.names)}",
        index=index.path,
        remedy="Restore it from a backup, or move it away, index again and `attach` them anew.",
    )


def _present_files(table: Attached, access: Access) -> list[Origin]:
    with suppress(SourceError, StaleShardError):  # also if one changes as it is opened
        return _open(table.source, access) if table.source else []
    return []


def _identity(table: Attached) -> object:
    files = [(file.location, file.version, file.folder) for file in table.files if file.version]
    options = table.on, table.to, table.is_many, [*table.header], table.prefix, [*table.dropped]
    return table.source, options, files, table.shards, table.checksum


def _is_same(one: Attached, other: Attached) -> bool:
    return _identity(one) == _identity(other)


def _is_replaced(old: Attached, new: Attached) -> bool:
    """A table from memory has no name, so it is known by its columns."""
    if old.source or new.source or old.is_carried:
        return bool(old.source) and old.source == new.source
    return (old.to, old.is_many) == (new.to, new.is_many) and set(new.names) in (
        set(old.names),
        {old.prefix + column for column in old.columns},
    )


def _without(name: str, plans: list[TablePlan], *, is_column: bool) -> list[TablePlan]:
    """`name` is that of a column, or the source of a whole table."""
    kept = []
    for plan in plans:
        table = plan.table
        if name in table.names:
            table, is_column = table._replace(dropped=[*table.dropped, name]), True
        if table.source == _absolute(name):
            is_column = True
        elif table.names or not table.dropped:
            kept.append(plan._replace(table=table))
    if not is_column:
        raise QueryError(f"there is no column or table {name!r} to drop; `tdfs info` lists them")
    return kept


def _absolute(source: str) -> str:
    return absolute(os.path.expanduser(source)) if is_local(source) else public(source)


def _new_table(change: Attachment, access: Access) -> TablePlan:
    to = "" if change.to.lower() == "key" else change.to
    table = Attached(None, change.on, change.prefix, [], to=to, is_many=bool(change.many))
    if not isinstance(change.table, str | os.PathLike):
        data = tables.InMemory(change.table)
        key = spelling_of(change.on, data.columns)
        columns = [c for c in data.columns if c != key and not tables.is_unnamed(c)]
        table = table._replace(files=[TableFile("", data.digest)], columns=columns)
        chunks = partial(data.read, table.label, table.on)
        return TablePlan(table, chunks=chunks, is_asked_for=True)
    source = os.fspath(change.table)
    try:
        files = _open(os.path.expanduser(source), access)
    except MissingShardError as error:
        raise SourceError(f"{error.shard}: there is no such table") from None
    stamps = [TableFile(file.name, version_of(file)) for file in files]
    table = table._replace(source=_absolute(source), files=stamps, header=list(change.names))
    return TablePlan(table, files=files, is_asked_for=True)


def _open(source: str, access: Access) -> list[Origin]:
    if not is_pattern(source):
        paths = [named_path(source, access, may_be_folder=False)]
    else:
        # The folder that a relative glob started from is no part of the pattern.
        folder, rest = source, ""
        while is_local(source) and folder and not os.path.isdir(folder):
            folder, name = os.path.split(folder)
            rest = os.path.join(name, rest).rstrip("/")
        pattern = os.path.join(glob.escape(folder), rest) if rest else access.url(source)
        paths = [path for path in matches(pattern, access)[0] if not path.is_folder]
    if not paths or paths[0].is_folder:
        raise SourceError(f"{public(source)}: names no file; for a folder, write FOLDER/*.parquet")
    return thread_map(lambda path: path.open(), paths, when=paths[0].is_remote)


def version_of(file: Origin) -> str:
    """The same for a copy that kept its time."""
    size, mtime_ns, tag, fingerprint = file.stamp
    return f"{size} {tag if file.is_remote else mtime_ns} {fingerprint.hex()}"


def packed_tables(
    source: Snapshot, numbers: Callable[[Integers], Integers], target: Catalog, paths: Sequence[str]
) -> list[TablePlan]:
    """The attached values of packed samples, as tables for their new shards.

    `numbers` gives the source's samples for places in the shards at `paths`, which are real.
    """
    rows = {os.path.realpath(target.location(row)): row for row in target.shards()}
    if missing := [path for path in paths if path not in rows]:
        raise SourceError(
            f"{missing[0]}: {target.path} leaves it out, so it has no attached values"
        )
    shards, columns = [rows[path] for path in paths], source.columns

    def chunks(names: Sequence[str]) -> Iterator[Chunk]:
        start = 0
        for shard in shards:
            for own in in_chunks(np.arange(shard.samples), tables.ROWS_PER_CHUNK):
                keys, some = [f"{shard.name}/{row}" for row in own.tolist()], numbers(start + own)
                yield {"key": keys} | {name: list(columns.restored(name, some)) for name in names}
            start += shard.samples

    files, locations = [TableFile("", uuid.uuid4().hex)], list(map(target.location, shards))
    table = Attached(None, "key", "", files, shards=locations, is_carried=True, is_by_row=True)
    groups = {tuple(own.names): own.is_many for own in source._catalog.tables}
    return [
        TablePlan(table._replace(is_many=is_many), chunks=partial(chunks, names), is_asked_for=True)
        for names, is_many in groups.items()
    ]
