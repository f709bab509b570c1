"""Conditions on one column, written as a user would write them, and how many samples meet each."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from indexer.database.catalog import Catalog
from indexer.database.query import ReasonToStop, run_query
from indexer.database.rows import quoted
from indexer.errors import QueryError
from indexer.names import to_bytes

LONGEST_COMPARED = 200  # characters or bytes; a condition has to fit in an address

_BARE_NAME = re.compile(r"(?!null$|current_)[a-z_][a-z0-9_]*", re.IGNORECASE)


class Conditions:
    """Writes conditions on a column of the `samples` view."""

    def __init__(self, catalog: Catalog, column: str) -> None:
        self._catalog, self._name = catalog, quoted(column)
        if _BARE_NAME.fullmatch(column):  # and then only SQLite knows whether it is a keyword
            with suppress(QueryError), run_query(catalog, f"SELECT {column} FROM samples LIMIT 0"):
                self._name = column

    def equals(self, value: Any) -> str:
        """A text of `LONGEST_COMPARED` stands for all that start with it."""
        if value is None:
            return f"{self._name} IS NULL"
        if isinstance(value, str | bytes) and len(value) >= LONGEST_COMPARED:
            return f"substr({self._name}, 1, {len(value)}) = {_literal(value)}"
        return f"{self._name} = {_literal(value)}"

    def between(self, low: float | None, high: float | None) -> str:
        """From `low` up to just below `high`."""
        bounds = {">=": low, "<": high}
        tests = [f"{self._name} {sign} {at!r}" for sign, at in bounds.items() if at is not None]
        return " AND ".join(tests) or f"{self._name} IS NOT NULL"

    def count(self, conditions: Sequence[str], stop: ReasonToStop) -> list[int]:
        """In one pass."""
        counts = ", ".join(f"count(CASE WHEN {condition} THEN 1 END)" for condition in conditions)
        # Without the LIMIT, SQLite would look a sample's value up again for each condition.
        query = f"SELECT {counts} FROM (SELECT {self._name} FROM samples LIMIT -1)"
        with run_query(self._catalog, query, stop=stop) as result:
            return list(next(result.chunks)[0])


def _literal(value: str | bytes | float) -> str:
    if isinstance(value, bytes):
        return f"x'{value.hex()}'"
    if not isinstance(value, str):
        return repr(value).replace("inf", "9e999")
    if not value.isprintable():  # which a box for one line of text would lose
        return f"CAST({_literal(to_bytes(value))} AS TEXT)"
    return "'" + value.replace("'", "''") + "'"
