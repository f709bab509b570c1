"""Users' own SQL, which can only read."""

import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from types import MappingProxyType
from typing import Any, TypeAlias

from indexer.database.connection import Database
from indexer.database.rows import quoted
from indexer.errors import QueryError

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
def run(
    database: Database, sql: str, parameters: Parameters = (), *, functions: KeyColumns = NO_COLUMNS
) -> Iterator[sqlite3.Cursor]:
    """On a connection of its own, so that a slow query holds up no reader."""
    with closing(database.connect()) as connection:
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
                raise database.damaged(str(error)) from None
            raise QueryError(f"{database.path}: {_explain(error, database)}") from None


def sample_rows(
    database: Database,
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
    with run(database, f"EXPLAIN {query} {condition}", parameters, functions=extra) as cursor:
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


def _explain(error: Exception, database: Database) -> str:
    text = str(error)
    if any(sign in text for sign in ("authoriz", "readonly", "cannot modify")):
        return "the index is read-only; only SELECT can be run on it"
    if "type 'list' is not supported" in text or "type 'tuple' is not supported" in text:
        return f"{text}. For a list, write `IN (SELECT value FROM json_each(?))` and pass its JSON."
    if text.startswith("no such table"):
        return f"{text}. The views are shards, samples and members."
    if text.startswith("no such column"):
        columns = ", ".join(["number", "shard", "row", "key", "size", *database.options.columns])
        return f"{text}. Samples have {columns}; `tdfs index --column` adds more."
    return f"bad SQL: {text}"
