"""Getting the rows of a build's tables into it, and saying how they fit its samples."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain, repeat
from typing import Any, NamedTuple

from indexer import tables
from indexer.building import binding
from indexer.building.attach import TablePlan, check_clashes, taken_names, version_of
from indexer.database import lists
from indexer.database.connection import fork_gate
from indexer.database.draft import Draft
from indexer.database.key_join import RepeatedKeyError, TableWriter, checksum_of
from indexer.database.rows import Attached, TableFile
from indexer.errors import QueryError, TdfsError
from indexer.limits import MAX_COLUMNS
from indexer.names import without_dot_slash
from indexer.options import BuildOptions
from indexer.reading.column_values import add_kinds, sql_values
from indexer.tables import Chunk
from indexer.units import counted


class Matches(NamedTuple):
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

    partners: list[Matches]  # of each table that was read
    concerns: list[str]  # each is a warning


def write_tables(draft: Draft, plans: list[TablePlan], options: BuildOptions) -> TablesWritten:
    """Once the draft has all its shards."""
    written: list[tuple[TablePlan, Attached, TableWriter]] = []
    for plan in plans:
        with fork_gate():
            written.append((plan, *_write(draft, plan)))
            draft.tables.append(written[-1][1])
    check_clashes([table for _, table, _ in written], options)
    draft.set_tables([table for _, table, _ in written])
    with fork_gate():
        partners = [_report(draft, *one) for one in written if one[0].is_fresh]
    concerns: list[str] = []
    for plan, table, writer in written:
        # Of a table that was asked for, `partners` says all this.
        if table.is_found or not (plan.is_asked_for or plan.is_salvaged):
            concerns += [*_useless_files(plan, table, writer), *_lone_samples(plan, writer)]
    return TablesWritten(partners, concerns)


def _write(draft: Draft, plan: TablePlan) -> tuple[Attached, TableWriter]:
    donor, table = plan.donor, plan.table
    must_keep_values = donor and not (plan.is_asked_for or plan.is_salvaged)
    if donor and must_keep_values:
        table = binding.followed(table, donor, draft)
    if donor and not plan.is_fresh:
        table, writer = draft.keep_table(table, donor)
    else:
        table, writer = _read(draft, plan._replace(table=table))
        table = table._replace(checksum=checksum_of(draft.rows, table))
    table = binding.bind(table, writer, draft)
    if (
        plan.is_asked_for
        and not (table.folder or table.to or table.is_found)
        and (folder := _folder_of_paths(plan, table, writer))
    ):
        writer.drop()
        return _write(draft, plan._replace(table=plan.table._replace(folder=folder)))
    if donor and must_keep_values:
        if plan.is_fresh:
            binding.check_values(table, writer, draft, donor, plan.table)
        if not table.to:
            binding.check_samples(table, writer, draft, donor, plan.table)
    return table, writer


def _folder_of_paths(plan: TablePlan, table: Attached, writer: TableWriter) -> str:
    """If no row matches a sample as it is: the one folder under which some do."""
    rows = _own_rows(plan, table)
    folders = [] if writer.has_sample[:rows].any() else sorted(writer.folders_that_fit(rows))
    if plan.last_folder in folders:
        return plan.last_folder
    if len(folders) > 1:
        raise QueryError(
            f"{table.label}: its column {table.on!r} names files in several folders, such as "
            f"{folders[0]} and {folders[1]}. Give each value its whole path"
        )
    return "".join(folders)


def _own_rows(plan: TablePlan, table: Attached) -> int:
    """Without those that an update keeps of the earlier table."""
    return table.files[0].rows if plan.earlier else table.rows


def _read(draft: Draft, plan: TablePlan) -> tuple[Attached, TableWriter]:
    table, writer = plan.table, draft.new_table()
    files, kinds, has_paths = [], dict[str, Any](), False
    spellings = dict[str, tuple[str, str]]()
    for file, chunks in _files_and_rows(plan):
        rows = 0
        for chunk in chunks:
            values = chunk.pop(table.on)
            joined = "".join(filter(None, values))
            if (folder := file.folder or table.folder) or ("./" in joined and not table.to):
                values = [value and folder + without_dot_slash(value) for value in values]
                joined = "".join(filter(None, values))
            has_paths |= "." in joined
            cells = {}
            for column in (column for column in chunk if not tables.is_unnamed(column)):
                _check_spelling(column, file.location, spellings)
                blobs, of_lists = lists.with_blobs(chunk[column])
                cells[column], found = sql_values(blobs, column)
                add_kinds(kinds.setdefault(column, {}), found | of_lists)
            if len(kinds) > MAX_COLUMNS:
                raise QueryError(f"{table.label}: over the limit of {MAX_COLUMNS} columns")
            writer.add(values if joined.isascii() else sql_values(values, table.on)[0], cells)
            rows += len(values)
        files.append(file._replace(rows=rows))
    try:
        writer.index_values()
    except RepeatedKeyError as error:
        if not table.is_found:
            raise _repeated(table, files, *error.args) from None
        writer.drop()  # nobody could have asked for `many`, nor for a prefix below
        return _read(draft, plan._replace(table=table._replace(is_many=True)))
    table = _without_clashes(table, writer.columns, draft.options) if table.is_found else table
    old, kept = plan.earlier or table, []
    if plan.donor and plan.earlier:
        shards, owners = binding.renamed(binding.followed(old, plan.donor, draft), draft)
        table = table._replace(owners=owners)
        columns = {name.removeprefix(table.prefix): at for name, at in old.names.items()}
        rows = writer.copy(plan.donor.database, old, range(1, old.rows + 1), columns, shards)
        kept = [TableFile("", "", rows)] if rows else []
    elif plan.donor and not table.is_many:
        columns = {column: at for at, column in enumerate(old.columns)}
        kept = list(_copy_missing_files(plan, writer, {file.location for file in files}))
    if kept:
        files, has_paths = files + kept, has_paths or old.has_paths
        for column, at in columns.items():
            kinds[column] = {**old.kinds[at], **kinds.get(column, {})}
    return table._replace(
        id=writer.id,
        files=files,
        columns=writer.columns,
        kinds=[kinds.get(column, {}) for column in writer.columns],
        has_paths=has_paths,
    ), writer


def _without_clashes(table: Attached, columns: Iterable[str], options: BuildOptions) -> Attached:
    taken = taken_names(options)
    clashes = (column for column in columns if column.lower() in taken)
    return table._replace(dropped=sorted({*table.dropped, *clashes}))


def _check_spelling(column: str, file: str, spellings: dict[str, tuple[str, str]]) -> None:
    """`spellings` has the first of each name in any capitals, with its file."""
    first, first_file = spellings.setdefault(column.lower(), (column, file))
    if first != column and first_file != file:
        raise QueryError(
            f"{file}: its column {column!r} is called {first!r} in {first_file}. "
            "Spell it alike in every file"
        )


def _files_and_rows(plan: TablePlan) -> Iterable[tuple[TableFile, Iterator[Chunk]]]:
    table, folders = plan.table, {file.location: file.folder for file in plan.table.files}
    stamps = [TableFile(f.name, version_of(f), folder=folders.get(f.name, "")) for f in plan.files]
    rows = (
        iter([plan.chunks()])
        if plan.chunks
        else tables.read_files(plan.files, table.on, table.header)
    )
    if table.is_many and not table.is_by_row:  # the first file is charged with them all
        rows = chain([tables.grouped(chain.from_iterable(rows), table.on)], repeat(iter(())))
    return zip(stamps or table.files[:1], rows, strict=False)


def _copy_missing_files(
    plan: TablePlan, writer: TableWriter, present: set[str]
) -> Iterator[TableFile]:
    assert plan.donor
    files = plan.table.files
    for file, first in zip(files, accumulate((f.rows for f in files), initial=1), strict=False):
        if file.location not in present:
            rows = writer.copy(plan.donor.database, plan.table, range(first, first + file.rows))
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
        f"{' and '.join(map(place, rows))}. To give a sample all its rows, pass many=True (--many)"
    )


def _report(draft: Draft, plan: TablePlan, table: Attached, writer: TableWriter) -> Matches:
    total = _own_rows(plan, table)
    samples, rows = sum(writer.matched_in.values()), int(writer.has_sample[:total].sum())
    must_match = plan.is_asked_for and not table.is_found
    if must_match and not total:
        raise QueryError(f"{table.label}: it has a header, but no rows")
    if must_match and not rows:
        value, key = writer.examples()
        if value is None:
            raise QueryError(f"{table.label}: its column {table.on!r} is empty in every row")
        cause = f"no row matches a sample. Its column {table.on!r} has values such as {value!r}"
        if table.to:
            raise QueryError(f"{table.label}: {cause}, and no sample has one as its {table.to!r}")
        is_deeper = value.count("/") > (key or "").count("/")
        raise QueryError(
            f"{table.label}: {cause}, and the samples have keys such as {key!r}. A value must "
            "equal a key or a member's path as text, with any leading zeros"
            + (
                ". These have folders that the keys lack; cut those off, and attach a DataFrame"
                if is_deeper
                else ". To match a column of the samples instead, name it with to= (--to)"
            )
        )
    lone = 0 if table.is_many else draft.samples - samples  # which get empty lists
    return Matches(table.label, list(table.names), samples, total - rows, lone)


def _useless_files(plan: TablePlan, table: Attached, writer: TableWriter) -> Iterator[str]:
    """Those that are new or changed, and give no sample a row."""
    changed = {file.name for file in plan.changed_files}
    useless = [
        file
        for file, end in zip(table.files, accumulate(f.rows for f in table.files), strict=True)
        if file.location in changed and not writer.has_sample[end - file.rows : end].any()
    ]
    if useless and not table.is_many:
        cause = "none of its rows matches a sample" if useless[0].rows else "it has no rows"
        more = f"; {counted(len(useless), 'file')} give no sample a row" if useless[1:] else ""
        yield f"{useless[0].location}: {cause}{more}"


def _lone_samples(plan: TablePlan, writer: TableWriter) -> Iterator[str]:
    """Of a table that stays as it was, only those in new shards are news."""
    lone = writer.lone_samples
    if lone and plan.donor and not plan.is_fresh:
        known = {(plan.donor.location(row), row.fingerprint) for row in plan.donor.shards()}
        lone = [(row, count) for row, count in lone if (row.location, row.fingerprint) not in known]
    if lone and not plan.table.is_many:
        samples = counted(sum(n for _, n in lone), "sample" if plan.is_fresh else "new sample")
        yield (
            f"{plan.table.label}: {samples} found no row, such as in {lone[-1][0].name}. Its "
            "columns are NULL there, so a filter on them leaves those samples out"
        )
