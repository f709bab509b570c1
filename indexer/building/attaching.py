"""Which tables the next build has, and getting their rows into it."""

import glob
import os
import warnings
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, chain
from typing import Any, NamedTuple

from indexer.building import tables
from indexer.building.columns import RESERVED_NAMES, add_kinds, stored_values
from indexer.database.attached import Attached, TableFile, TableWriter
from indexer.database.catalog import Catalog
from indexer.database.draft import Draft
from indexer.database.forking import fork_gate
from indexer.database.rows import Options
from indexer.errors import MissingShardError, QueryError, SourceError, TdfsError, TdfsWarning
from indexer.limits import MAX_COLUMNS
from indexer.names import without_dot_slash
from indexer.storage.listing import absolute, is_pattern, matches, named_path
from indexer.storage.locations import Access, is_local, public
from indexer.storage.stream import Origin, at_once, in_turn
from indexer.units import counted


@dataclass
class Attachment:
    """A change to an index's columns: a table to attach, fields to add, names to drop."""

    table: Any = None
    on: str = "key"
    prefix: str = ""
    columns: Mapping[str, str] = field(default_factory=dict)
    drop: Sequence[str] = ()


class TableStep(NamedTuple):
    """One table of the next build: as a donor has it, read afresh, or some files of each."""

    table: Attached
    donor: Catalog | None = None  # which has `table`
    files: Sequence[Origin] = ()  # to read
    arrow: Any = None
    is_asked_for: bool = False

    @property
    def is_fresh(self) -> bool:
        return bool(self.files) or self.arrow is not None


class Partners(NamedTuple):
    """How the rows of a table and the samples of an index found each other."""

    table: str
    columns: list[str]
    samples: int  # that have a row
    lone_rows: int
    lone_samples: int

    def __str__(self) -> str:
        rows, samples = counted(self.lone_rows, "row"), counted(self.lone_samples, "sample")
        attached = f"{counted(len(self.columns), 'column')} for {counted(self.samples, 'sample')}"
        return f"{self.table}: {attached}; {rows} and {samples} found no partner"


def inherited_tables(own: Catalog | None, named: Sequence[Catalog]) -> list[TableStep]:
    """Those of the index that is being replaced, and those of the indexes that its source names."""
    steps = {_identity(table): TableStep(table, own) for table in (own.tables if own else ())}
    holders: dict[object, list[tuple[Catalog, Attached]]] = {}
    for index in named:
        for table in index.tables:
            holders.setdefault(_identity(table), []).append((index, table))
    for identity, held in holders.items():
        index, table = held[0]
        if len(held) < len(named) or any(t.shards is not None for _, t in held):
            # Another index may use the same keys for other samples.
            shards = (t.shards or map(i.location, i.shards()) for i, t in held)
            table = table._replace(shards=list(chain.from_iterable(shards)))
        if identity not in steps or not _is_same(steps[identity].table, table):
            steps[identity] = TableStep(table, index)
    return list(steps.values())


def with_changed_files(steps: list[TableStep], access: Access) -> list[TableStep]:
    """Marks the tables that must be read again, and warns of files that are gone."""
    checked = []
    for step in steps:
        table, files = step.table, list[Origin]()
        if table.source:
            with suppress(SourceError, MissingShardError):
                files = _open(table.source, access)
        now = {file.name: _version(file) for file in files}
        then = {file.location: file.version for file in table.files if file.location}
        missing = [location for location in then if location not in now]
        if missing or not (step.donor or files):
            fate = "kept" if step.donor else "lost with the damaged index"
            more = f" and {counted(len(missing) - 1, 'other file')}" if missing[1:] else ""
            what = f"{missing[0]}{more}: missing or unreachable" if missing else table.label
            warnings.warn(
                f"{what}; the values attached from it are {fate}", TdfsWarning, stacklevel=1
            )
        if not step.donor or not now.items() <= then.items():
            step = step._replace(files=files)
        checked += [step] if step.donor or files else []
    return checked


def with_attachment(
    steps: list[TableStep], columns: Mapping[str, str], change: Attachment, access: Access
) -> tuple[list[TableStep], dict[str, str]]:
    """The tables, and the columns of fields, after a change."""
    columns = dict(columns)
    for name in change.drop:
        steps = _without(name, steps, is_column=columns.pop(name, None) is not None)
    if change.table is not None:
        new = _new_table(change, access)
        old = next((step for step in steps if _is_replaced(step.table, new.table)), None)
        if not old:
            steps = [*steps, new]
        elif not _is_same(old.table, new.table):
            steps = [new if step is old else step for step in steps]
    return steps, columns | dict(change.columns)


def are_current(steps: list[TableStep], index: Catalog) -> bool:
    return len(steps) == len(index.tables) and all(
        not step.is_fresh and _is_same(step.table, table)
        for step, table in zip(steps, index.tables, strict=True)
    )


def write_tables(draft: Draft, steps: list[TableStep], options: Options) -> list[Partners]:
    """Once the draft has all its shards. Says what found no partner in each table that was read."""
    written: list[tuple[TableStep, Attached, TableWriter]] = []
    for step in steps:
        with fork_gate():
            table, writer = _read(draft, step) if step.is_fresh else draft.keep_table(*step[:2])
        written.append((step, table, writer))
    check_clashes([table for _, table, _ in written], options)
    draft.set_tables([(table, writer) for _, table, writer in written])
    with fork_gate():
        return [_report(draft, *one) for one in written if one[0].is_fresh]


def check_clashes(attached: Sequence[Attached], options: Options) -> None:
    """Tables may share a name only if a merge has made them tables of different shards."""
    owners = dict.fromkeys(RESERVED_NAMES, "every index")
    owners |= {
        name.lower(): f"the column {name}={spec}" for name, spec in options.stored_columns.items()
    }
    merged: set[str] = set()
    for table in attached:
        for name in table.names:
            if name.lower() in owners and (table.shards is None or name.lower() not in merged):
                raise QueryError(
                    f"{table.label}: its column {name!r} has a name that {owners[name.lower()]} "
                    "has too. Attach it with a prefix, or drop the other with `tdfs attach --drop`"
                )
            owners[name.lower()] = table.label
            merged |= set() if table.shards is None else {name.lower()}
    if len(owners) > MAX_COLUMNS:
        raise QueryError(f"{attached[-1].label}: over the limit of {MAX_COLUMNS} columns in all")


def _identity(table: Attached) -> object:
    return table.source or table.files[0].version


def _is_same(one: Attached, other: Attached) -> bool:
    def essence(table: Attached) -> object:
        files = [file[:2] for file in table.files]
        return table.source, table.on, table.prefix, files, list(table.dropped), table.shards

    return essence(one) == essence(other)


def _is_replaced(old: Attached, new: Attached) -> bool:
    """A table from memory has no name, so it is known by its columns."""
    if old.source or new.source:
        return old.source == new.source
    return {old.prefix + column for column in old.columns} == set(new.names)


def _without(name: str, steps: list[TableStep], *, is_column: bool) -> list[TableStep]:
    """`name` is that of a column, or the source of a whole table."""
    kept = []
    for step in steps:
        table = step.table
        if name in table.names:
            table, is_column = table._replace(dropped=[*table.dropped, name]), True
        if table.source == _whole(name):
            is_column = True
        elif table.names or not table.dropped:
            kept.append(step._replace(table=table))
    if not is_column:
        raise QueryError(f"there is no column or table {name!r} to drop; `tdfs info` lists them")
    return kept


def _whole(source: str) -> str:
    return absolute(os.path.expanduser(source)) if is_local(source) else public(source)


def _new_table(change: Attachment, access: Access) -> TableStep:
    if not isinstance(change.table, str | os.PathLike):
        arrow, digest = tables.in_memory(change.table)
        columns = [c for c in arrow.column_names if c != change.on and not tables.is_unnamed(c)]
        table = Attached(None, change.on, change.prefix, [TableFile("", digest)], columns)
        return TableStep(table, arrow=arrow, is_asked_for=True)
    source = os.fspath(change.table)
    try:
        files = _open(os.path.expanduser(source), access)
    except MissingShardError as error:
        raise SourceError(f"{error.shard}: there is no such table") from None
    stamps = [TableFile(file.name, _version(file)) for file in files]
    table = Attached(_whole(source), change.on, change.prefix, stamps)
    return TableStep(table, files=files, is_asked_for=True)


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
    return (at_once if paths[0].is_remote else in_turn)(lambda path: path.open(), paths)


def _version(file: Origin) -> str:
    """The same for a copy that kept its time."""
    size, mtime_ns, tag, fingerprint = file.stamp
    return f"{size} {tag if file.is_remote else mtime_ns} {fingerprint.hex()}"


def _read(draft: Draft, step: TableStep) -> tuple[Attached, TableWriter]:
    table, writer = step.table, draft.new_table()
    files, kinds, has_paths = [], dict[str, Any](), False
    for file, chunks in _files_and_rows(step):
        rows = 0
        for chunk in chunks:
            values = [value and without_dot_slash(value) for value in chunk.pop(table.on)]
            has_paths |= "." in "".join(filter(None, values))
            cells = {}
            for column in (column for column in chunk if not tables.is_unnamed(column)):
                cells[column], found = stored_values(chunk[column], column)
                add_kinds(kinds.setdefault(column, {}), found)
            if len(kinds) > MAX_COLUMNS:
                raise QueryError(f"{table.label}: over the limit of {MAX_COLUMNS} columns")
            writer.add(stored_values(values, table.on)[0], cells)
            rows += len(values)
        files.append(file._replace(rows=rows))
    with draft.sorting_here():
        if repeated := writer.index_values():
            raise _repeated(table, files, *repeated)
    if step.donor:
        gone = list(_copy_missing_files(draft, step, writer, {file.location for file in files}))
        files, has_paths = files + gone, has_paths or (bool(gone) and table.has_paths)
    return table._replace(
        id=writer.id,
        files=files,
        columns=writer.columns,
        kinds=[kinds.get(column, {}) for column in writer.columns],
        has_paths=has_paths,
    ), writer


def _files_and_rows(step: TableStep) -> Iterable[tuple[TableFile, Iterator[tables.Chunk]]]:
    table = step.table
    if step.arrow is not None:
        return [(table.files[0], tables.read_arrow(step.arrow, table.label, table.on))]
    stamps = (TableFile(file.name, _version(file)) for file in step.files)
    return zip(stamps, tables.read_files(step.files, table.on), strict=True)


def _copy_missing_files(
    draft: Draft, step: TableStep, writer: TableWriter, present: set[str]
) -> Iterator[TableFile]:
    assert step.donor
    files = step.table.files
    for file, first in zip(files, accumulate((f.rows for f in files), initial=1), strict=False):
        if file.location not in present:
            draft.attach(step.donor)
            if rows := writer.copy(step.table, first, file.rows):  # none if it was only renamed
                yield file._replace(rows=rows)


def _repeated(table: Attached, files: list[TableFile], value: str, *rows: int) -> TdfsError:
    ends = list(accumulate(file.rows for file in files))

    def place(row: int) -> str:
        at = bisect_left(ends, row)
        inside = f" of {files[at].location}" if files[1:] else ""
        return f"row {row - ends[at] + files[at].rows}{inside}"

    return QueryError(
        f"{table.label}: the value {value!r} is repeated in the column {table.on!r}, in "
        f"{' and '.join(map(place, rows))}. A sample can have only one row"
    )


def _report(draft: Draft, step: TableStep, table: Attached, writer: TableWriter) -> Partners:
    with draft.sorting_here():
        samples, rows = writer.matched()
    if step.is_asked_for and not samples:
        value, key = writer.examples()
        raise QueryError(
            f"{table.label}: no row matches a sample. Its column {table.on!r} has values such as "
            f"{value!r}, and the samples have keys such as {key!r}. A value must equal a key or "
            "a member's path as text, with any leading zeros"
        )
    total = sum(file.rows for file in table.files)
    return Partners(table.label, list(table.names), samples, total - rows, draft.samples - samples)
