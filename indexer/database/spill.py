"""Sorting more entries than fit in memory."""

import errno
import marshal
import sqlite3
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from operator import itemgetter
from typing import Any, Generic, TypeVar

from indexer.database.connection import fork_gate

_Entry = TypeVar("_Entry", bound=tuple[Any, ...])

_MOST_IN_MEMORY = 50_000
_ENTRIES_PER_QUERY = 4096


class SortedEntries(Generic[_Entry]):
    """Tuples of plain values, in the order of the bytes that each starts with. Ties keep theirs.

    A long list is kept in the temporary folder. Raises `OSError` if that is full.
    """

    def __init__(self, entries: Iterable[_Entry]) -> None:
        rest = iter(entries)
        first = list(islice(rest, _MOST_IN_MEMORY))
        self._length = len(first)
        self._in_memory = sorted(first, key=itemgetter(0)) if len(first) < _MOST_IN_MEMORY else None
        if self._in_memory is None:
            self._spill(chain(first, rest))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, position: int) -> _Entry:
        return self._some(position, 1)[0]

    def __iter__(self) -> Iterator[_Entry]:
        for first in range(0, self._length, _ENTRIES_PER_QUERY):
            yield from self._some(first, _ENTRIES_PER_QUERY)

    def _spill(self, entries: Iterator[_Entry]) -> None:
        with _in_sqlite():
            self._db = sqlite3.connect("", check_same_thread=False)
            weakref.finalize(self, self._db.close)
            self._db.execute("CREATE TABLE unsorted (name BLOB, entry BLOB)")
        while rows := [(e[0], marshal.dumps(e)) for e in islice(entries, _ENTRIES_PER_QUERY)]:
            with _in_sqlite():
                self._db.executemany("INSERT INTO unsorted VALUES (?, ?)", rows)
        with _in_sqlite():
            self._db.execute(
                "CREATE TABLE sorted AS SELECT entry FROM unsorted ORDER BY name, rowid"
            )
            (self._length,) = self._db.execute("SELECT max(rowid) FROM sorted").fetchone()

    def _some(self, first: int, count: int) -> list[_Entry]:
        if self._in_memory is not None:
            return self._in_memory[first : first + count]
        with _in_sqlite():
            query = "SELECT entry FROM sorted WHERE rowid > ? ORDER BY rowid LIMIT ?"
            return [marshal.loads(entry) for (entry,) in self._db.execute(query, (first, count))]


@contextmanager
def _in_sqlite() -> Iterator[None]:
    try:
        with fork_gate():
            yield
    except sqlite3.Error as error:
        cause = f"cannot keep a long list in the temporary folder (TMPDIR): {error}"
        raise OSError(errno.EIO, cause) from None
