"""Users' own SQL, which can only read.

It runs on a connection of its own, so that a slow query holds up no reader. There a view of just
the columns that it names stands in for `samples`.
"""

import sqlite3
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, reduce
from itertools import pairwise
from operator import or_
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from indexer.database import lists
from indexer.database.catalog import Catalog
from indexer.database.columns import BUILT_IN_COLUMNS, samples_view
from indexer.database.comparisons import (
    ChainedComparisonError,
    MixedTypesError,
    Term,
    Type,
    check_types,
    type_of_classes,
)
from indexer.database.connection import (
    STEPS_BETWEEN_PAUSES,
    Connection,
    fork_gate,
    pause_for_forks,
    uri,
)
from indexer.database.gathered import gathered_tables, members_view
from indexer.database.rows import ValueKind, quoted, stored_integer
from indexer.database.statement import (
    Token,
    columns_named,
    names_in,
    quoted_strings,
    spellings_in,
    tokens_of,
    values_of_parameters,
    with_large_integers_as_text,
)
from indexer.errors import QueryError, TdfsWarning
from indexer.schema import Kind

Parameters: TypeAlias = Sequence[Any] | Mapping[str, Any]
ReasonToStop: TypeAlias = Callable[[], str | None]  # None while the query may go on

_ALLOWED = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
}
_ALLOWED_PRAGMAS = ("table_info", "table_xinfo", "table_list", "user_version", "application_id")
_TYPES = {
    ValueKind.NUMBER: Type.NUMBER,
    ValueKind.LARGE_INTEGER: Type.NUMBER,
    ValueKind.NUMERIC_TEXT: Type.TEXT,
    ValueKind.TEXT: Type.TEXT,
    ValueKind.INTEGER_ARRAY: Type.TEXT,
    ValueKind.FLOAT_ARRAY: Type.TEXT,
    ValueKind.JSON: Type.TEXT,
    ValueKind.UNREADABLE: Type.UNKNOWN,
}
_ROWS_PER_FETCH = 4096
_ROWS_OF_EARLY_FETCHES = (64, 64, 128, 256, 512, 1024, 2048)
_LARGE_INTEGER_DIGITS = 19
_SECONDS_BETWEEN_CHECKS = 0.05
_LONGEST_VALUE = 64 << 20  # SQLite cannot be interrupted while it makes one


class Computed(NamedTuple):
    """A column that Python gives. `sql` calls the function, as `{}`, on built-in columns."""

    function: Callable[[Any], Any]
    sql: str
    type: Type = Type.UNKNOWN
    has_large_integers: bool = False


class Result(NamedTuple):
    """What a query gives: the names of its columns, and its rows a few thousand at a time."""

    names: list[str]
    chunks: Iterator[list[Any]]

    def dicts(self) -> Iterator[dict[str, Any]]:
        """Each row by the names of its columns. A second column called `a` is `a_2`."""
        from sqlite_utils.utils import dedupe_keys

        names = dedupe_keys(self.names)
        return (dict(zip(names, row, strict=True)) for rows in self.chunks for row in rows)


@contextmanager
def run_query(
    catalog: Catalog,
    sql: str,
    parameters: Parameters = (),
    *,
    computed: Mapping[str, Computed] = {},
    must_compile: str | None = None,
    stop: ReasonToStop | None = None,
    samples: Mapping[str, Sequence[Any]] | None = None,
) -> Iterator[Result]:
    """`stop` is for a query that someone is watching, who also gets the first rows sooner.

    `samples` has columns, `number` among them, to stand in for those of the index.
    """
    # SQLite overlooks only the capitals of ASCII.
    spelled = {name.lower(): name for name in spellings_in(sql) if not name.isascii()}
    computed = {spelled.get(name, name): column for name, column in computed.items()}
    _check_types(catalog, sql, parameters, computed)
    sql, parameters = _with_stored_integers(catalog, sql, parameters, computed)
    named = [] if samples else columns_named(sql, [*BUILT_IN_COLUMNS, *catalog.columns, *computed])
    computed = {name: computed[name] for name in named if name in computed}
    calls = {name: c.sql.format(f"computed_{at}") for at, (name, c) in enumerate(computed.items())}
    stored = [name for name in named if name in BUILT_IN_COLUMNS or name in catalog.columns]
    arrays = [
        name
        for name in stored
        if name not in BUILT_IN_COLUMNS
        and lists.ARRAY_KINDS.intersection(catalog.value_kinds[name])
    ]
    gathered, has_records = gathered_tables(catalog, {*stored, *names_in(sql) & {"members"}})
    has_records = has_records or not catalog.segments
    view = samples_view(
        catalog.column_tables, [*stored, "number"], calls, arrays, has_records=has_records
    )
    failures: list[BaseException] = []
    with ExitStack() as stack:
        connection = stack.enter_context(own_connection(catalog))
        database, sizes = connection.sqlite, iter(_ROWS_OF_EARLY_FETCHES if stop else ())
        guard = partial(explaining, catalog, connection, failures)
        if stop:
            stack.enter_context(_stoppable(database, catalog.path, stop))
        with guard():
            for at, column in enumerate(computed.values()):
                function = _keeping(failures, column.function)
                database.create_function(f"computed_{at}", 1, function, deterministic=True)
            database.create_function("as_json", 1, lists.as_json, deterministic=True)
            if gathered:
                database.execute("ATTACH ? AS gathered", (uri(gathered),))
                database.execute(members_view())
            if samples:
                _make_table(database, {spelled.get(name, name): v for name, v in samples.items()})
            else:
                database.execute(f"CREATE TEMP VIEW samples AS {view}")
            database.set_authorizer(_authorise)
            if must_compile:
                database.execute(f"EXPLAIN {must_compile}", parameters).close()
            _check_quotes(catalog, sql, partial(_compiles, database, parameters))
            cursor = database.execute(sql, parameters)
        stack.callback(_close, cursor)

        def next_rows() -> list[Any]:
            with guard():
                return cursor.fetchmany(next(sizes, _ROWS_PER_FETCH))

        yield Result([column[0] for column in cursor.description or ()], iter(next_rows, []))


@contextmanager
def own_connection(catalog: Catalog) -> Iterator[Connection]:
    with fork_gate():
        connection = catalog.database.connect()
        connection.sqlite.set_progress_handler(pause_for_forks, STEPS_BETWEEN_PAUSES)
    try:
        yield connection
    finally:
        _close(connection)


@contextmanager
def explaining(
    catalog: Catalog, connection: Connection, failures: Sequence[BaseException] = ()
) -> Iterator[None]:
    """Around calls into SQLite. `failures` are those of functions that it called."""
    try:
        with fork_gate():
            yield
    except (sqlite3.Error, UnicodeEncodeError, OverflowError) as error:
        code = getattr(error, "sqlite_errorcode", None)
        if failures:
            raise failures[0] from None
        if code == sqlite3.SQLITE_INTERRUPT:
            raise KeyboardInterrupt from None
        if code == sqlite3.SQLITE_FULL:
            cause = "the query needs more room than the temporary folder has; set TMPDIR to another"
            raise QueryError(f"{catalog.path}: {cause}") from None
        if code != sqlite3.SQLITE_CORRUPT:
            raise QueryError(f"{catalog.path}: {_explain(error, catalog)}") from None
        if connection.is_unchanged():
            raise catalog.database.damaged(error) from None
    if not connection.is_unchanged():
        raise catalog.database.gone()


def no_such_column(catalog: Catalog, name: str, hint: str = "") -> QueryError:
    return QueryError(f"{catalog.path}: no such column: {name}. {_columns(catalog)}{hint}")


def _make_table(database: sqlite3.Connection, columns: Mapping[str, Sequence[Any]]) -> None:
    names, marks = ", ".join(map(quoted, columns)), ", ".join("?" * len(columns))
    database.execute(f"CREATE TEMP TABLE samples ({names}, PRIMARY KEY (number)) WITHOUT ROWID")
    rows = zip(*columns.values(), strict=True)
    database.execute("BEGIN")
    database.executemany(f"INSERT INTO samples VALUES ({marks})", rows)


def _close(opened: Connection | sqlite3.Cursor) -> None:
    with fork_gate():
        opened.close()


def _keeping(failures: list[BaseException], function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """sqlite3 says only that a function failed, and not how."""

    def call(argument: Any) -> Any:
        try:
            return function(argument)
        except BaseException as error:
            failures.append(error)
            raise

    return call


@contextmanager
def _stoppable(database: sqlite3.Connection, index: Path, why: ReasonToStop) -> Iterator[None]:
    """A statement within ends in a `QueryError` as soon as `why` gives a reason."""
    is_over, reason = threading.Event(), None

    def watch() -> None:
        nonlocal reason
        # Again and again, since an interrupt that comes between two statements is lost.
        while not is_over.wait(_SECONDS_BETWEEN_CHECKS):
            if reason := reason or why():
                database.interrupt()

    with fork_gate():
        database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _LONGEST_VALUE)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    except KeyboardInterrupt:  # which is what an interrupted query raises
        if reason is None:
            raise
        raise QueryError(f"{index}: the query was stopped, because {reason}") from None
    finally:
        is_over.set()
        watcher.join()


def _with_stored_integers(
    catalog: Catalog, sql: str, parameters: Parameters, computed: Mapping[str, Computed]
) -> tuple[str, Parameters]:
    """Integers too large for SQLite are text in a column, so they must be text to equal it."""

    def stored(value: Any) -> Any:
        return stored_integer(value) if isinstance(value, int) and has_large_integers() else value

    def has_large_integers() -> bool:
        stored = (ValueKind.LARGE_INTEGER in kinds for kinds in catalog.value_kinds.values())
        return any(stored) or any(column.has_large_integers for column in computed.values())

    if sum(map(str.isdigit, sql)) >= _LARGE_INTEGER_DIGITS and has_large_integers():
        sql = with_large_integers_as_text(sql)
    if isinstance(parameters, Mapping):
        return sql, {name: stored(value) for name, value in parameters.items()}
    return sql, list(map(stored, parameters))


def _check_types(
    catalog: Catalog, sql: str, parameters: Parameters, computed: Mapping[str, Computed]
) -> None:
    tokens = tokens_of(sql)
    words = [token.name.lower() for token in tokens]
    names = {name.lower(): name for name in [*BUILT_IN_COLUMNS, *catalog.columns, *computed]}
    # An alias may hide a column, and `typeof` tells its kinds of value apart.
    guarded = {word for last, word in pairwise(words) if last == "as"}
    guarded |= {word for call, word in zip(words, words[2:], strict=False) if call == "typeof"}
    given = values_of_parameters(sql, parameters)

    def type_of(name: str) -> Type:
        if name in computed and name not in BUILT_IN_COLUMNS:
            return computed[name].type
        if name in BUILT_IN_COLUMNS:
            return Type.TEXT if name in ("key", "shard") else Type.NUMBER
        return reduce(or_, map(_TYPES.__getitem__, catalog.value_kinds[name]), Type.UNKNOWN)

    def term(token: Token, word: str) -> Term:
        if token.kind in ("name", "quoted") and word in names and word not in guarded:
            return Term(word if token.text[0].isalpha() else "", type_of(names[word]), names[word])
        if token.kind == "number" or word in ("true", "false"):
            return Term("", Type.NUMBER)
        if token in given:
            return Term("", type_of_classes([type(given[token])]))
        return Term("", Type.TEXT) if token.text[0] == "'" else Term(word)

    try:
        with suppress(RecursionError):  # SQLite refuses so many brackets
            check_types(list(map(term, tokens, words)))
    except ChainedComparisonError as error:
        cause = "SQL takes a < b < c for a comparison of the truth of a < b with c"
        remedy = f"Join two comparisons of {error.args[0]} with AND."
        raise QueryError(f"{catalog.path}: {cause}", remedy=remedy) from None
    except MixedTypesError as error:
        raise _mixed_types(catalog, error.args[0], type_of(error.args[0])) from None


def _mixed_types(catalog: Catalog, name: str, held: Type) -> QueryError:
    kinds = catalog.value_kinds.get(name, {})
    text = kinds.get(ValueKind.TEXT) or kinds.get(ValueKind.NUMERIC_TEXT)
    example = f", such as {text.example!r} in {text.shard}," if text else ""
    if held == Type.NUMBER:
        cause, remedy = "holds numbers, and is compared with text", "Leave out the quotes."
    elif held == Type.TEXT:
        cause = f"holds text{example} and is used as a number"
        remedy = (
            "Put text in single quotes. For numbers, mend the source or write "
            f"CAST({name} AS REAL), in which a word is 0."
        )
    else:
        cause = f"holds text{example} among its numbers"
        remedy = f"Mend the source, or add typeof({name}) <> 'text' to the condition."
    return QueryError(f"{catalog.path}: the column {name} {cause}", remedy=remedy)


def _check_quotes(catalog: Catalog, sql: str, compiles: Callable[[str], bool]) -> None:
    strings = quoted_strings(sql, compiles) if '"' in sql and compiles(sql) else []
    for text, is_matched in strings:
        if not is_matched:
            raise no_such_column(catalog, text, " Text goes in single quotes.")
    if strings:
        warnings.warn(
            f'{catalog.path}: "{strings[0][0]}" is no column, so it is taken as text. '
            "In SQL, text goes in single quotes and names in double quotes",
            TdfsWarning,
            stacklevel=1,
        )


def _compiles(database: sqlite3.Connection, parameters: Parameters, sql: str) -> bool:
    try:
        database.execute(f"EXPLAIN {sql}", parameters).close()
    except sqlite3.Error:
        return False
    return True


def _columns(catalog: Catalog) -> str:
    columns = ", ".join([*BUILT_IN_COLUMNS, *catalog.columns])
    if any(field.kind != Kind.FILE for field in catalog.fields):
        columns += ", and each field that is one number or one text, with a dotted name in quotes"
    return f"Samples have {columns}; `tdfs attach SOURCE --column NAME=FIELD` makes a field one."


def _authorise(action: int, name: str | None, *_: str | None) -> int:
    is_allowed = (
        action in _ALLOWED
        or (action == sqlite3.SQLITE_PRAGMA and name in _ALLOWED_PRAGMAS)
        # SQLite asks this when it first sets up `json_each`; the file is read-only regardless.
        or (action == sqlite3.SQLITE_UPDATE and name == "sqlite_master")
    )
    return sqlite3.SQLITE_OK if is_allowed else sqlite3.SQLITE_DENY


def _explain(error: Exception, catalog: Catalog) -> str:
    text = str(error)
    if any(sign in text for sign in ("authoriz", "readonly", "cannot modify")):
        return "the index is read-only; only SELECT can be run on it"
    if "type 'list' is not supported" in text or "type 'tuple' is not supported" in text:
        return f"{text}. For a list, write `IN (SELECT value FROM json_each(?))` and pass its JSON."
    if text.startswith("no such table"):
        return f"{text}. The views are shards, samples and members."
    if text.startswith("no such column"):
        return f"{text}. {_columns(catalog)}"
    return f"bad SQL: {text}"
