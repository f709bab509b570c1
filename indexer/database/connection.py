"""A read-only connection to one build of an index, safe across threads, forks and pickling."""

import os
import sqlite3
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from indexer.database.rows import (
    APPLICATION_ID,
    FORMAT_VERSION,
)
from indexer.errors import IndexFileError, StaleIndexError, reason
from indexer.names import SIDE_FOLDER, to_bytes, to_text

SQLITE_MAGIC = b"SQLite format 3\0"
_PAGE_CACHE_KIB = 16 << 10


def is_index(head: bytes) -> bool:
    return head.startswith(SQLITE_MAGIC) and head[68:72] == APPLICATION_ID.to_bytes(4, "big")


def uri(path: Path, parameters: str = "immutable=1") -> str:
    """Published indexes never change, so they need none of the locks that fail on NFS."""
    return f"file://{quote(os.fsencode(path.absolute()))}?{parameters}"


def pinned_path(index: Path, build_id: str) -> Path:
    """The hard link that keeps a build reachable after the next one replaces it."""
    return index.parent / SIDE_FOLDER / f"{index.name}.build-{build_id}"


def text_parameter(text: str) -> str | bytes:
    """Bind this as `CAST(? AS TEXT)`: sqlite3 refuses a `str` for a name that is not UTF-8."""
    return text if text.isascii() else to_bytes(text)


class NewerIndexError(IndexFileError):
    """The index is sound, but from a later tdfs."""


class Database:
    """The SQLite file of one build: the one that `path` holds now, or the one with `build_id`."""

    def __init__(self, path: Path, build_id: str | None = None) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        _live.add(self)
        if build_id is None:
            self._connection, build_id = self._open(path)
        self.build_id = build_id

    def __del__(self) -> None:
        if self._connection:
            self._connection.close()

    def rows(self, sql: str, *parameters: Any) -> list[Any]:
        with self._lock:
            self._connection = self._connection or self.connect()
            try:
                return self._connection.execute(sql, parameters).fetchall()
            except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
                raise self.damaged(str(error)) from None

    def connect(self) -> sqlite3.Connection:
        """A new connection to this build, wherever it now is."""
        for path in self.paths():
            if path.exists():
                connection, build_id = self._open(path)
                if build_id == self.build_id:
                    return connection
                connection.close()
        raise StaleIndexError(
            f"{self.path}: the build of the index that this reader opened is gone; "
            "open the index again to use the current one"
        )

    def paths(self) -> Iterator[Path]:
        yield self.path
        yield pinned_path(self.path.resolve(), self.build_id)

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
            self._connection = None

    def check_pages(self, *, deep: bool) -> None:
        """Raises if SQLite finds its own structures damaged."""
        ((verdict,),) = self.rows("PRAGMA integrity_check(1)" if deep else "PRAGMA quick_check(1)")
        if verdict != "ok":
            raise self.damaged(verdict)

    def damaged(self, cause: str) -> IndexFileError:
        return IndexFileError(
            f"the index is damaged ({cause})",
            index=self.path,
            remedy="Delete it and run `tdfs index` again.",
        )

    def _open(self, path: Path) -> tuple[sqlite3.Connection, str]:
        self._check_header(path)
        try:
            connection = sqlite3.connect(uri(path), uri=True, check_same_thread=False)
        except sqlite3.Error as error:
            raise IndexFileError(f"cannot open the index: {error}", index=self.path) from None
        try:
            connection.text_factory = to_text
            connection.execute(f"PRAGMA cache_size = -{_PAGE_CACHE_KIB}")
            (build_id,) = connection.execute(
                "SELECT value FROM settings WHERE name = 'build'"
            ).fetchone()
        except (sqlite3.DatabaseError, TypeError, UnicodeDecodeError) as error:
            connection.close()
            raise self.damaged(str(error)) from None
        return connection, str(build_id)

    def _check_header(self, path: Path) -> None:
        try:
            with open(path, "rb") as file:
                head = file.read(100)
        except OSError as error:
            raise IndexFileError(
                f"cannot open the index: {reason(error)}", index=self.path
            ) from None
        if not is_index(head):
            what = "another program's database" if head.startswith(SQLITE_MAGIC) else "not SQLite"
            raise IndexFileError(f"not a tdfs index (it is {what})", index=self.path)
        version = int.from_bytes(head[60:64], "big")
        if version > FORMAT_VERSION:
            raise NewerIndexError(
                f"the index is from a newer version of tdfs (format {version}; this "
                f"version reads {FORMAT_VERSION})",
                index=self.path,
                remedy="Upgrade tdfs, or index to another file with -o.",
            )


_live: weakref.WeakSet[Database] = weakref.WeakSet()
_inherited: list[sqlite3.Connection | None] = []


def _disown_connections() -> None:
    """A child may neither use nor close its parent's connections."""
    for database in _live:
        _inherited.append(database._connection)
        database._connection, database._lock = None, threading.Lock()


os.register_at_fork(after_in_child=_disown_connections)
