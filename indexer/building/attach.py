"""Which tables the next build has, and getting their rows into it."""

import glob
import os
import warnings
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, chain
from typing import Any, NamedTuple

from indexer import tables
from indexer.building.columns import RESERVED_NAMES, add_kinds, stored_values
from indexer.database.catalog import Catalog
from indexer.database.connection import fork_gate
from indexer.database.draft import Draft
from indexer.database.key_join import RepeatedKeyError, TableWriter
from indexer.database.rows import Attached, TableFile, ValueKind
from indexer.errors import (
    MissingShardError,
    QueryError,
    SourceError,
    StaleShardError,
    TdfsError,
    TdfsWarning,
)
from indexer.limits import MAX_COLUMNS
from indexer.names import without_dot_slash
from indexer.options import BuildOptions
from indexer.storage.listing import absolute, is_pattern, matches, named_path
from indexer.storage.locations import Access, is_local, public
from indexer.storage.stream import Origin, at_once, in_turn
from indexer.tables import Chunk, TextSurvey, spelling_of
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

    @property
    def changed_files(self) -> list[Origin]:
        """Those to read that `table` has not, or has in another version."""
        known = {(file.location, file.version) for file in self.table.files}
        return [file for file in self.files if (file.name, _version(file)) not in known]

    def without(self, files: Collection[Origin]) -> "TableStep":
        """These files are not read, so their rows stay as the donor has them."""
        rest = self._replace(files=[file for file in self.files if file not in files])
        return rest if rest.changed_files else self._replace(files=())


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


class TablesWritten(NamedTuple):
    """What there is to say once a build has its tables."""

    partners: list[Partners]  # of each table that was read
    concerns: list[str]  # each is a warning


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
            with suppress(SourceError, StaleShardError):  # also if one changes as it is opened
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


def write_tables(draft: Draft, steps: list[TableStep], options: BuildOptions) -> TablesWritten:
    """Once the draft has all its shards."""
    written: list[tuple[TableStep, Attached, TableWriter]] = []
    concerns: list[str] = []
    for step in steps:
        with fork_gate():
            if step.donor and not step.is_fresh:
                table, writer = draft.keep_table(step.table, step.donor)
            else:
                table, writer = _read(draft, step, concerns)
        written.append((step, table, writer))
    check_clashes([table for _, table, _ in written], options)
    draft.set_tables([(table, writer) for _, table, writer in written])
    with fork_gate():
        partners = [_report(draft, *one) for one in written if one[0].is_fresh]
    for step, table, writer in written:
        if not step.is_asked_for:  # else its partners are reported in full
            concerns += [*_useless_files(step, table, writer), *_lone_samples(step, writer)]
    return TablesWritten(partners, concerns)


def check_clashes(attached: Sequence[Attached], options: BuildOptions) -> None:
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
        key = spelling_of(change.on, arrow.column_names)
        columns = [c for c in arrow.column_names if c != key and not tables.is_unnamed(c)]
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


def _read(draft: Draft, step: TableStep, concerns: list[str]) -> tuple[Attached, TableWriter]:
    table, writer = step.table, draft.new_table()
    files, kinds, has_paths = [], dict[str, Any](), False
    surveys, spellings = defaultdict[str, TextSurvey](TextSurvey), dict[str, tuple[str, str]]()
    for file, chunks in _files_and_rows(step):
        rows = 0
        for chunk in chunks:
            values = chunk.pop(table.on)
            joined = "".join(filter(None, values))
            if "./" in joined:
                values = [value and without_dot_slash(value) for value in values]
                joined = "".join(filter(None, values))
            has_paths |= "." in joined
            cells = {}
            for column in (column for column in chunk if not tables.is_unnamed(column)):
                _check_spelling(column, file.location, spellings)
                cells[column], found = stored_values(chunk[column], column)
                add_kinds(kinds.setdefault(column, {}), found)
                if ValueKind.TEXT in found or ValueKind.NUMERIC_TEXT in found:
                    surveys[column].see(chunk[column])
            if len(kinds) > MAX_COLUMNS:
                raise QueryError(f"{table.label}: over the limit of {MAX_COLUMNS} columns")
            writer.add(values if joined.isascii() else stored_values(values, table.on)[0], cells)
            rows += len(values)
        files.append(file._replace(rows=rows))
    try:
        writer.index_values()
    except RepeatedKeyError as error:
        raise _repeated(table, files, *error.args) from None
    concerns += _misleading_text(table, kinds, surveys)
    if step.donor:
        gone = list(_copy_missing_files(step, writer, {file.location for file in files}))
        files, has_paths = files + gone, has_paths or (bool(gone) and table.has_paths)
    return table._replace(
        id=writer.id,
        files=files,
        columns=writer.columns,
        kinds=[kinds.get(column, {}) for column in writer.columns],
        has_paths=has_paths,
    ), writer


def _check_spelling(column: str, file: str, spellings: dict[str, tuple[str, str]]) -> None:
    """`spellings` has the first of each name in any capitals, with its file."""
    first, first_file = spellings.setdefault(column.lower(), (column, file))
    if first != column and first_file != file:
        raise QueryError(
            f"{file}: its column {column!r} is called {first!r} in {first_file}. "
            "Spell it alike in every file"
        )


def _misleading_text(
    table: Attached, kinds: Mapping[str, Any], surveys: Mapping[str, TextSurvey]
) -> Iterator[str]:
    for column, survey in surveys.items():
        counts = Counter({kind: count for kind, (count, _) in kinds[column].items()})
        # `column_advice` speaks of these, at every attach.
        is_plain = (
            counts[ValueKind.NUMBER] or counts[ValueKind.NUMERIC_TEXT] > counts[ValueKind.TEXT]
        )
        name, examples = table.prefix + column, survey.misleading_examples()
        if examples and not is_plain and name not in table.dropped:
            yield (
                f"{table.label}: the column {name} is text, with values such as "
                f"{' and '.join(map(repr, examples))}, so a filter that takes it for numbers keeps "
                "the wrong samples. If it is meant to be numbers, write them as in 1234.5, and "
                "leave missing ones out"
            )


def _files_and_rows(step: TableStep) -> Iterable[tuple[TableFile, Iterator[Chunk]]]:
    table = step.table
    if step.arrow is not None:
        return [(table.files[0], tables.read_arrow(step.arrow, table.label, table.on))]
    stamps = (TableFile(file.name, _version(file)) for file in step.files)
    return zip(stamps, tables.read_files(step.files, table.on), strict=True)


def _copy_missing_files(
    step: TableStep, writer: TableWriter, present: set[str]
) -> Iterator[TableFile]:
    assert step.donor
    files = step.table.files
    for file, first in zip(files, accumulate((f.rows for f in files), initial=1), strict=False):
        if file.location not in present:
            rows = writer.copy(step.donor.database, step.table, first, file.rows)
            if rows:  # none if it was only renamed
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
    samples, rows, total = writer.matched_samples, int(writer.has_sample.sum()), table.rows
    if step.is_asked_for and not total:
        raise QueryError(f"{table.label}: it has a header, but no rows")
    if step.is_asked_for and not samples:
        value, key = writer.examples()
        if value is None:
            raise QueryError(f"{table.label}: its column {table.on!r} is empty in every row")
        raise QueryError(
            f"{table.label}: no row matches a sample. Its column {table.on!r} has values such as "
            f"{value!r}, and the samples have keys such as {key!r}. A value must equal a key or "
            "a member's path as text, with any leading zeros"
        )
    return Partners(table.label, list(table.names), samples, total - rows, draft.samples - samples)


def _useless_files(step: TableStep, table: Attached, writer: TableWriter) -> Iterator[str]:
    """Those that are new or changed, and give no sample a row."""
    changed = {file.name for file in step.changed_files}
    useless = [
        file
        for file, end in zip(table.files, accumulate(f.rows for f in table.files), strict=True)
        if file.location in changed and not writer.has_sample[end - file.rows : end].any()
    ]
    if useless:
        cause = "none of its rows matches a sample" if useless[0].rows else "it has no rows"
        more = f"; {counted(len(useless), 'file')} give no sample a row" if useless[1:] else ""
        yield f"{useless[0].location}: {cause}{more}"


def _lone_samples(step: TableStep, writer: TableWriter) -> Iterator[str]:
    """Of a table that stays as it was, only those in new shards are news."""
    lone = writer.lone_samples
    if lone and step.donor and not step.is_fresh:
        known = {(step.donor.location(row), row.fingerprint) for row in step.donor.shards()}
        lone = [(row, count) for row, count in lone if (row.location, row.fingerprint) not in known]
    if lone:
        samples = counted(sum(n for _, n in lone), "sample" if step.is_fresh else "new sample")
        yield (
            f"{step.table.label}: {samples} found no row, such as in {lone[-1][0].name}. Its "
            "columns are NULL there, so a filter on them leaves those samples out"
        )
