"""Users' own SQL, which can only read."""

import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import chain
from types import MappingProxyType
from typing import Any, TypeAlias

import numpy as np

from indexer.database.catalog import Catalog
from indexer.database.rows import quoted
from indexer.errors import QueryError
from indexer.layout import Integers

Parameters: TypeAlias = Sequence[Any] | Mapping[str, Any]
KeyColumns: TypeAlias = Mapping[str, Callable[[bytes], Any]]  # each computed from a sample's key

NO_COLUMNS: KeyColumns = MappingProxyType({})

_ALLOWED = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
}
_ALLOWED_PRAGMAS = ("table_info", "table_xinfo", "table_list", "user_version", "application_id")
_STEPS_BETWEEN_SIGNALS = 100_000
_ROWS_PER_FETCH = 16_384


@contextmanager
def run_query(
    catalog: Catalog, sql: str, parameters: Parameters = (), *, functions: KeyColumns = NO_COLUMNS
) -> Iterator[sqlite3.Cursor]:
    """On a connection of its own, so that a slow query holds up no reader."""
    with closing(catalog.database.connect()) as connection:
        for name, function in functions.items():
            connection.create_function(name, 1, function, deterministic=True)
        connection.set_authorizer(_authorise)
        # Python handles Ctrl-C only while it runs Python code.
        connection.set_progress_handler(lambda: 0, _STEPS_BETWEEN_SIGNALS)
        try:
            yield connection.execute(sql, parameters)
        except (sqlite3.Error, UnicodeEncodeError, OverflowError) as error:
            code = getattr(error, "sqlite_errorcode", None)
            if code == sqlite3.SQLITE_INTERRUPT:
                raise KeyboardInterrupt from None
            if code == sqlite3.SQLITE_CORRUPT:
                raise catalog.database.damaged(str(error)) from None
            raise QueryError(f"{catalog.path}: {_explain(error, catalog)}") from None


def query_dicts(
    catalog: Catalog, sql: str, parameters: Parameters = ()
) -> Iterator[dict[str, Any]]:
    """Each row by the names of its columns. A second column called `a` is `a_2`."""
    from sqlite_utils.utils import dedupe_keys

    with run_query(catalog, sql, parameters) as cursor:
        names = dedupe_keys(column[0] for column in cursor.description or ())
        yield from (dict(zip(names, row, strict=True)) for row in cursor)


def matching_numbers(
    catalog: Catalog, condition: str, parameters: Parameters = (), extra: KeyColumns = NO_COLUMNS
) -> Iterator[Integers]:
    """The samples for which a condition on the `samples` view holds, in chunks and in no order."""
    for rows in _sample_rows(catalog, "number", condition, parameters, extra=extra):
        yield np.fromiter(chain.from_iterable(rows), np.int64, len(rows))


def column_chunks(
    catalog: Catalog, name: str, extra: KeyColumns = NO_COLUMNS
) -> Iterator[tuple[Integers, Sequence[Any]]]:
    """Sample numbers, and their values in a column of the `samples` view."""
    # Without its table, SQLite would take an unknown quoted name for a string.
    for rows in _sample_rows(catalog, f"number, samples.{quoted(name)}", extra=extra):
        numbers, values = zip(*rows, strict=True)
        yield np.array(numbers), values


def one_key_of_each_folder(catalog: Catalog) -> Iterator[tuple[str, str]]:
    """With its shard's name."""
    # `rtrim` takes off every character but `/`, which leaves the key's folder.
    query = "SELECT shard, key FROM samples GROUP BY rtrim(key, replace(key, '/', ''))"
    with run_query(catalog, query) as cursor:
        yield from cursor


def _sample_rows(
    catalog: Catalog,
    selected: str,
    condition: str = "1",
    parameters: Parameters = (),
    *,
    extra: KeyColumns = NO_COLUMNS,
) -> Iterator[list[Any]]:
    """Rows of the `samples` view, in chunks and in no set order. `extra` hides its columns."""
    computed = "".join(f"{name}(CAST(key AS BLOB)) AS {name}, " for name in map(quoted, extra))
    table = f"(SELECT {computed}* FROM samples) AS samples" if extra else "samples"
    query = f"SELECT {selected} FROM {table} WHERE"
    # Only one whole condition makes sense both with brackets and without.
    with run_query(catalog, f"EXPLAIN {query} {condition}", parameters, functions=extra) as cursor:
        cursor.execute(f"{query} ({condition}\n)", parameters)  # it may end in a comment
        while rows := cursor.fetchmany(_ROWS_PER_FETCH):
            yield rows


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
        columns = ", ".join(["number", "shard", "row", "key", "size", *catalog.options.columns])
        return f"{text}. Samples have {columns}; `tdfs index --column` adds more."
    return f"bad SQL: {text}"
