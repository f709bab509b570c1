"""A read-only connection to one build of an index, safe across threads, forks and pickling."""

import json
import os
import sqlite3
import threading
import weakref
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote

from indexer.database.rows import (
    APPLICATION_ID,
    FORMAT_VERSION,
    SHARD_COLUMNS,
    Options,
    ShardRow,
    row_seal,
)
from indexer.errors import IndexFileError, StaleIndexError, reason
from indexer.names import SIDE_FOLDER, to_bytes, to_text
from indexer.storage import locations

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
    """`folder` is what shards' locations start from, where that is not the index's own."""

    def __init__(self, path: Path, build_id: str | None = None, folder: str | None = None) -> None:
        self.path, self._given_folder = path, folder
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        _live.add(self)
        if build_id is None:
            self._connection, build_id = self._open(path)
        self.build_id = build_id

    def __reduce__(self) -> tuple[Any, ...]:
        return Database, (self.path, self.build_id, self._given_folder)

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

    def setting(self, name: str) -> Any:
        found = self.rows("SELECT value FROM settings WHERE name = ?", name)
        return found[0][0] if found else None

    def locate(self, stored: str) -> str:
        """A shard's whole location, from the one in its row."""
        return locations.join(self._given_folder or str(self._folder), stored)

    @cached_property
    def _folder(self) -> Path:
        real, beside_link = self.path.resolve().parent, self.path.parent.resolve()
        if real != beside_link:  # in a Hugging Face cache, the shards are beside the link
            first = self.rows("SELECT location FROM shard_files LIMIT 1")
            if first and (beside_link / first[0][0]).exists():
                return beside_link
        return real

    @cached_property
    def options(self) -> Options:
        try:
            return Options(**json.loads(self.setting("options")))
        except (ValueError, TypeError):
            raise self.damaged("its options are unreadable") from None

    def shard_rows(self, condition: str = "1", *parameters: Any) -> dict[int, ShardRow]:
        query = f"SELECT id, seal, {SHARD_COLUMNS} FROM shard_files WHERE {condition} ORDER BY id"
        found = {}
        for shard, seal, *values in self.rows(query, *parameters):
            if row_seal(values) != seal:
                raise self.damaged(f"the entry of shard {shard} fails its checksum")
            found[shard] = ShardRow(*values)
        return found

    def damaged(self, cause: str) -> IndexFileError:
        return IndexFileError(
            f"{self.path}: the index is damaged ({cause}). Delete it and run `tdfs index` again."
        )

    def _open(self, path: Path) -> tuple[sqlite3.Connection, str]:
        self._check_header(path)
        try:
            connection = sqlite3.connect(uri(path), uri=True, check_same_thread=False)
        except sqlite3.Error as error:
            raise IndexFileError(f"{self.path}: cannot open the index: {error}") from None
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
            raise IndexFileError(f"{self.path}: cannot open the index: {reason(error)}") from None
        if not is_index(head):
            what = "another program's database" if head.startswith(SQLITE_MAGIC) else "not SQLite"
            raise IndexFileError(f"{self.path}: not a tdfs index (it is {what})")
        version = int.from_bytes(head[60:64], "big")
        if version > FORMAT_VERSION:
            raise NewerIndexError(
                f"{self.path}: the index is from a newer version of tdfs (format {version}; this "
                f"version reads {FORMAT_VERSION}). Upgrade tdfs, or index to another file with -o."
            )


_live: weakref.WeakSet[Database] = weakref.WeakSet()
_inherited: list[sqlite3.Connection | None] = []


def _disown_connections() -> None:
    """A child may neither use nor close its parent's connections."""
    for database in _live:
        _inherited.append(database._connection)
        database._connection, database._lock = None, threading.Lock()


os.register_at_fork(after_in_child=_disown_connections)
