"""Users' own SQL, which can only read."""

import sqlite3
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, islice
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from indexer.database.catalog import Catalog
from indexer.database.connection import Connection
from indexer.database.forking import STEPS_BETWEEN_PAUSES, fork_gate, pause_for_forks
from indexer.database.quoting import quoted_strings, with_large_integers_as_text
from indexer.database.rows import ValueKind, quoted, stored_integer
from indexer.database.samples_view import samples_view
from indexer.database.stopping import ReasonToStop, stoppable
from indexer.errors import QueryError, TdfsWarning
from indexer.schema import Integers

Parameters: TypeAlias = Sequence[Any] | Mapping[str, Any]
KeyColumns: TypeAlias = Mapping[str, Callable[[bytes], Any]]  # each computed from a sample's key
NumberColumns: TypeAlias = Mapping[str, Callable[[int], Any]]  # and these from its number
NO_COLUMNS: Mapping[str, Any] = MappingProxyType({})

_ALLOWED = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
}
_ALLOWED_PRAGMAS = ("table_info", "table_xinfo", "table_list", "user_version", "application_id")
_ROWS_PER_FETCH = 4096
_ROWS_OF_EARLY_FETCHES = (64, 64, 128, 256, 512, 1024, 2048)
_LARGE_INTEGER_DIGITS = 19


class Result(NamedTuple):
    """What a query gives: the names of its columns, and its rows a few thousand at a time."""

    names: list[str]
    chunks: Iterator[list[Any]]


@contextmanager
def run_query(
    catalog: Catalog,
    sql: str,
    parameters: Parameters = (),
    *,
    functions: Mapping[str, Callable[[Any], Any]] = NO_COLUMNS,
    must_compile: str | None = None,
    stop: ReasonToStop | None = None,
) -> Iterator[Result]:
    """On a connection of its own, so that a slow query holds up no reader.

    `stop` is for a query that someone is watching, who also gets the first rows sooner.
    """
    sql, parameters = _with_stored_integers(catalog, sql, parameters)
    options = catalog.options
    with fork_gate():
        connection = catalog.database.connect()
    database, sizes = connection.sqlite, iter(_ROWS_OF_EARLY_FETCHES if stop else ())
    with ExitStack() as stack:
        stack.callback(_close, connection)
        if stop:
            with fork_gate():
                stack.enter_context(stoppable(database, catalog.path, stop))
        with _explaining(catalog, connection):
            if connection.version == 1:  # whose own view can take minutes over `label = 3`
                database.execute(f"CREATE TEMP VIEW samples AS {samples_view(options)}")
            for name, function in functions.items():
                database.create_function(name, 1, function, deterministic=True)
            database.set_authorizer(_authorise)
            database.set_progress_handler(pause_for_forks, STEPS_BETWEEN_PAUSES)
            if must_compile:
                database.execute(f"EXPLAIN {must_compile}", parameters).close()
            _check_quotes(catalog, sql, partial(_compiles, database, parameters))
            cursor = database.execute(sql, parameters)
        stack.callback(_close, cursor)

        def next_rows() -> list[Any]:
            with _explaining(catalog, connection):
                return cursor.fetchmany(next(sizes, _ROWS_PER_FETCH))

        yield Result([column[0] for column in cursor.description or ()], iter(next_rows, []))


def _close(opened: Connection | sqlite3.Cursor) -> None:
    with fork_gate():
        opened.close()


def query_dicts(
    catalog: Catalog, sql: str, parameters: Parameters = ()
) -> Iterator[dict[str, Any]]:
    """Each row by the names of its columns. A second column called `a` is `a_2`."""
    from sqlite_utils.utils import dedupe_keys

    with run_query(catalog, sql, parameters) as result:
        names = dedupe_keys(result.names)
        yield from (
            dict(zip(names, row, strict=True)) for row in chain.from_iterable(result.chunks)
        )


def matching_numbers(
    catalog: Catalog,
    condition: str,
    parameters: Parameters = (),
    extra: KeyColumns = NO_COLUMNS,
    added: NumberColumns = NO_COLUMNS,
    stop: ReasonToStop | None = None,
) -> Iterator[Integers]:
    """The samples for which a condition on the `samples` view holds, in chunks and in no order."""
    query = f"SELECT number FROM {_samples_with(extra, added)} WHERE"
    functions: dict[str, Any] = {f"added_{at}": read for at, read in enumerate(added.values())}
    functions |= extra
    # Only one whole condition makes sense both with brackets and without.
    bare, bracketed = f"{query} {condition}", f"{query} ({condition}\n)"  # it may end in a comment
    with run_query(
        catalog, bracketed, parameters, functions=functions, must_compile=bare, stop=stop
    ) as result:
        for rows in result.chunks:
            yield np.fromiter(chain.from_iterable(rows), np.int64, len(rows))


def column_chunks(
    catalog: Catalog, name: str, extra: KeyColumns = NO_COLUMNS
) -> Iterator[tuple[Integers, Sequence[Any]]]:
    """Sample numbers, and their values in a column of the `samples` view."""
    query = f"SELECT number, samples.{quoted(name)} FROM {_samples_with(extra)}"
    with run_query(catalog, query, functions=extra) as result:
        for rows in result.chunks:
            numbers, values = zip(*rows, strict=True)
            yield np.array(numbers), values


def key_chunks(catalog: Catalog, size: int) -> Iterator[tuple[Integers, Sequence[bytes]]]:
    """Sample numbers and their keys, `size` at a time."""
    with run_query(catalog, "SELECT number, CAST(key AS BLOB) FROM samples") as result:
        everything = chain.from_iterable(result.chunks)
        while rows := list(islice(everything, size)):
            yield np.array([number for number, _ in rows]), [key for _, key in rows]


def one_key_of_each_folder(catalog: Catalog) -> Iterator[tuple[str, str]]:
    """With its shard's name."""
    # `rtrim` takes off every character but `/`, which leaves the key's folder.
    query = "SELECT shard, key FROM samples GROUP BY rtrim(key, replace(key, '/', ''))"
    with run_query(catalog, query) as result:
        yield from chain.from_iterable(result.chunks)


def _samples_with(extra: KeyColumns, added: NumberColumns = NO_COLUMNS) -> str:
    """The `samples` view. `extra` hides its columns."""
    computed = "".join(f"{name}(CAST(key AS BLOB)) AS {name}, " for name in map(quoted, extra))
    computed += "".join(f"added_{at}(number) AS {quoted(name)}, " for at, name in enumerate(added))
    return f"(SELECT {computed}* FROM samples) AS samples" if computed else "samples"


def _with_stored_integers(
    catalog: Catalog, sql: str, parameters: Parameters
) -> tuple[str, Parameters]:
    """Integers too large for SQLite are text in a column, so they must be text to equal it."""

    def stored(value: Any) -> Any:
        return stored_integer(value) if isinstance(value, int) and has_large_integers() else value

    def has_large_integers() -> bool:
        return any(ValueKind.LARGE_INTEGER in kinds for kinds in catalog.value_kinds.values())

    if sum(map(str.isdigit, sql)) >= _LARGE_INTEGER_DIGITS and has_large_integers():
        sql = with_large_integers_as_text(sql)
    if isinstance(parameters, Mapping):
        return sql, {name: stored(value) for name, value in parameters.items()}
    return sql, list(map(stored, parameters))


def _check_quotes(catalog: Catalog, sql: str, compiles: Callable[[str], bool]) -> None:
    strings = list(quoted_strings(sql, compiles)) if '"' in sql and compiles(sql) else []
    for text, is_matched in strings:
        if not is_matched:
            raise QueryError(
                f"{catalog.path}: no such column: {text}. {_columns(catalog)} "
                "Text goes in single quotes."
            )
    if strings:
        warnings.warn(
            f'{catalog.path}: "{strings[0].text}" is no column, so it is taken as text. '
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


@contextmanager
def _explaining(catalog: Catalog, connection: Connection) -> Iterator[None]:
    """Around calls into SQLite."""
    try:
        with fork_gate():
            yield
    except (sqlite3.Error, UnicodeEncodeError, OverflowError) as error:
        code = getattr(error, "sqlite_errorcode", None)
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


def _columns(catalog: Catalog) -> str:
    columns = ", ".join(["number", "shard", "row", "key", "size", *catalog.columns])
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
