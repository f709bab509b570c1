"""A read-only connection to one build of an index, safe across threads, forks and overwrites.

SQLite has mutexes for the whole process. A child that inherits one while it is held hangs at its
first query. So each thread holds a gate of its own around its calls, and a fork takes all of them.
"""

import os
import sqlite3
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import xxhash

from indexer.errors import IndexFileError, StaleIndexError, reason
from indexer.names import SIDE_FOLDER, to_bytes, to_text
from indexer.storage.local import Descriptor, State, state_of
from indexer.storage.locks import hold

SQLITE_MAGIC = b"SQLite format 3\0"
APPLICATION_ID = int.from_bytes(b"tdfs", "big")
FORMAT_VERSION = 3
STEPS_BETWEEN_PAUSES = 100_000  # of SQLite's virtual machine: a few milliseconds

_HEADER_BYTES = 100
_CHANGE_COUNTER, _USER_VERSION, _APPLICATION = slice(24, 28), slice(60, 64), slice(68, 72)
_FIRST_PAGES_BYTES = 16 << 10  # which hold the build's id
_COPIED_BYTES = 1 << 20


def is_index(head: bytes) -> bool:
    return head.startswith(SQLITE_MAGIC) and head[_APPLICATION] == APPLICATION_ID.to_bytes(4, "big")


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
    """The index is intact, but from a later tdfs."""


class OlderIndexError(IndexFileError):
    """The index has to be opened through `upgrade.open_catalog`."""


class DamagedIndexError(IndexFileError):
    """The file is an index, but not as it was written."""


def _damaged_index(path: Path, cause: object) -> DamagedIndexError:
    remedy = "Run `tdfs index` on the shards again."
    return DamagedIndexError(f"the index is damaged ({cause})", index=path, remedy=remedy)


def file_checksum(
    connection: sqlite3.Connection, fd: int, copy: Callable[[bytes], object] = len
) -> bytes:
    """A hash of all but the file's header and the page that holds this hash.

    `copy` is given the whole file on the way.
    """
    (start, page_bytes) = connection.execute(
        "SELECT (rootpage - 1) * page_size, page_size FROM sqlite_master, pragma_page_size "
        "WHERE name = 'checksum'"
    ).fetchone()
    digest, offset = xxhash.xxh3_128(), 0
    while chunk := os.pread(fd, _COPIED_BYTES, offset):
        copy(chunk)
        view, skipped = memoryview(chunk), start - offset
        if 0 <= skipped < len(chunk):
            digest.update(view[0 if offset else _HEADER_BYTES : skipped])
            digest.update(view[skipped + page_bytes :])
        else:
            digest.update(view[0 if offset else _HEADER_BYTES :])
        offset += len(chunk)
    return digest.digest()


def commits_made(fd: int) -> int:
    """How many times SQLite has written to a file."""
    return int.from_bytes(os.pread(fd, _HEADER_BYTES, 0)[_CHANGE_COUNTER], "big")


class Connection:
    """SQLite's connection to a file, with a descriptor of the same file to notice writes by.

    SQLite is told that the file never changes, so after `cp` has written another index over it, it
    would answer from a mix of old pages and new. Use it only inside the `fork_gate`.
    """

    sqlite: sqlite3.Connection
    _state: State
    _first: bytes

    def __init__(self, path: Path, shown: Path, oldest: int, page_cache_kib: int) -> None:
        try:
            while not self._open(path, shown, oldest):
                self.close()
        except (OSError, sqlite3.Error) as error:
            raise IndexFileError(f"cannot open the index: {reason(error)}", index=shown) from None
        try:
            self.sqlite.text_factory = to_text
            self.sqlite.execute(f"PRAGMA cache_size = -{page_cache_kib}")
            self.cursor = self.sqlite.cursor()  # making one takes a tenth as long as a look-up
            found = self.sqlite.execute("SELECT value FROM settings WHERE name = 'build'")
            self.build_id = str(found.fetchall()[0][0])
        except (sqlite3.DatabaseError, IndexError, UnicodeDecodeError) as error:
            self.close()
            raise _damaged_index(shown, error) from None

    def is_unchanged(self) -> bool:
        """Whether every answer so far was from the build that was opened."""
        try:
            state = state_of(os.fstat(self.file.fd))
            if state == self._state:
                return True
            # A refresh adds and removes hard links, which moves the time of the last change alone.
            if state[:2] == self._state[:2] and self._head() == self._first:
                self._state = state
        except OSError:  # as on NFS, once another machine has deleted it
            return False
        return state == self._state

    def close(self) -> None:
        self.sqlite.close()

    def _open(self, path: Path, shown: Path, oldest: int) -> bool:
        """False if a refresh replaced the file between the two openings."""
        self.file = Descriptor(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
        status = os.fstat(self.file.fd)
        self._state, self._first = state_of(status), self._head()
        _check_format(self._first, shown, oldest)
        self.sqlite = sqlite3.connect(uri(path), uri=True, check_same_thread=False)
        return os.path.samestat(status, os.stat(path))

    def _head(self) -> bytes:
        return os.pread(self.file.fd, _FIRST_PAGES_BYTES, 0)


def _check_format(head: bytes, shown: Path, oldest: int) -> None:
    if not is_index(head):
        what = "another program's database" if head.startswith(SQLITE_MAGIC) else "not SQLite"
        raise IndexFileError(f"not a tdfs index (it is {what})", index=shown)
    version = int.from_bytes(head[_USER_VERSION], "big")
    if version > FORMAT_VERSION:
        raise NewerIndexError(
            f"the index is from a newer version of tdfs (format {version}; this version reads "
            f"{FORMAT_VERSION})",
            index=shown,
            remedy="Upgrade tdfs, or index to another file with -o.",
        )
    if version < oldest:
        raise OlderIndexError(f"the index is in the older format {version}", index=shown)


class Database:
    """The SQLite file of one build: the one that `path` holds now, or the one with `build_id`.

    No refresh removes the build while this object lives. `copy` is the file that stands in for an
    index that could not be upgraded where it is.
    """

    oldest_format = FORMAT_VERSION
    page_cache_kib = 16 << 10
    shift = 0  # by which the ids of its records are higher in the index that it is a segment of

    def __init__(self, path: Path, build_id: str | None = None, copy: Path | None = None) -> None:
        self.path, self.copy, self._file = path, copy, copy or path
        self._lock = threading.Lock()
        self._connection: Connection | None = None
        self._held: Descriptor | None = None  # outlasts `close`, since a later read opens it again
        _live.add(self)
        if build_id is None:
            with fork_gate():
                build_id = self._share(self._connect_to(self._file)).build_id
        else:  # as when it is unpickled, which may be long before its first read
            with suppress(OSError):
                self._held = Descriptor(os.open(pinned_path(self._file, build_id), os.O_RDONLY))
                hold(self._held.fd)
        self.build_id = build_id

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._connection and not is_exiting():  # by when this module's names may be gone
            with fork_gate():
                self._connection.close()

    @property
    def is_open(self) -> bool:
        return self._connection is not None

    def status(self) -> os.stat_result:
        with fork_gate(), self._lock:
            return os.fstat(self._shared().file.fd)

    def is_original(self) -> bool:
        """Whether this is the very file that was written, and not a copy."""
        inode = self.rows("SELECT value FROM settings WHERE name = 'home'")
        return inode == [(str(self.status().st_ino),)]

    def rows(self, sql: str, *parameters: Any) -> list[Any]:
        with fork_gate(), self._lock:
            for _attempt in (1, 2):  # the file may only have been touched
                connection = self._connection or self._shared()
                try:
                    found = connection.cursor.execute(sql, parameters).fetchall()
                    if connection.is_unchanged():
                        return found
                except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
                    if connection.is_unchanged():
                        raise self.damaged(error) from None
                connection.close()
                self._connection = None
        raise self.gone()

    def connect(self) -> Connection:
        """A new connection to this build, wherever it now is."""
        failure: Exception | None = None
        for path in filter(Path.exists, self.paths()):
            try:
                connection = self._connect_to(path)
            except OlderIndexError:
                continue
            except IndexFileError as error:
                failure = failure or error
                continue
            if connection.build_id == self.build_id:
                return connection
            connection.close()
        raise failure or self.gone()

    def paths(self) -> Iterator[Path]:
        yield self._file
        yield pinned_path(self._file.resolve(), self.build_id)

    def close(self) -> None:
        with fork_gate(), self._lock:
            if self._connection:
                self._connection.close()
            self._connection = None

    def check_pages(self, *, deep: bool) -> None:
        """Raises if SQLite finds its own structures damaged."""
        answer = self.rows("PRAGMA integrity_check(1)" if deep else "PRAGMA quick_check(1)")[0][0]
        if answer != "ok":
            raise self.damaged(answer)

    def check_intact(self, copy: Callable[[bytes], object] = len) -> None:
        """Raises unless the file is as it was written. `copy` is given all of it on the way."""
        stored = self.rows("SELECT digest, commits FROM checksum")
        with fork_gate(), closing(self.connect()) as connection:
            digest = file_checksum(connection.sqlite, connection.file.fd, copy)
            commits = commits_made(connection.file.fd)
            if not connection.is_unchanged():
                raise self.gone()
        if stored and stored[0][1] != commits:  # someone has run SQL on it, such as ANALYZE
            self.check_pages(deep=False)
        elif stored != [(digest, commits)]:
            raise self.damaged("it fails its checksum")

    @contextmanager
    def parsing(self, what: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, LookupError, OverflowError):
            raise self.damaged(f"{what} cannot be read") from None

    def damaged(self, cause: object) -> DamagedIndexError:
        return _damaged_index(self.path, cause)

    def gone(self) -> StaleIndexError:
        return StaleIndexError(
            f"{self.path}: the build of the index that this reader opened is gone; "
            "open the index again to use the current one"
        )

    def _connect_to(self, file: Path) -> Connection:
        return Connection(file, self.path, self.oldest_format, self.page_cache_kib)

    def _shared(self) -> Connection:
        return self._connection or self._share(self.connect())

    def _share(self, connection: Connection) -> Connection:
        hold(connection.file.fd)
        connection.cursor.execute("BEGIN")  # takes no lock, and spares each query its own
        self._connection, self._held = connection, connection.file
        return connection


def attach_as(db: sqlite3.Connection, name: str, other: Database) -> Path:
    """Commits, and makes another build's tables readable as `NAME.TABLE`. Gives its file."""
    db.commit()
    for path in filter(Path.exists, other.paths()):
        if db.execute("SELECT 1 FROM pragma_database_list WHERE name = ?", (name,)).fetchall():
            db.execute(f"DETACH {name}")
        db.execute(f"ATTACH ? AS {name}", (uri(path),))
        builds = db.execute(f"SELECT value FROM {name}.settings WHERE name = 'build'").fetchall()
        if builds == [(other.build_id,)]:
            return path
    raise other.gone()


# Forks

_live: weakref.WeakSet[Database] = weakref.WeakSet()
_inherited: list[Connection | None] = []
_thread = threading.local()
_gates: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet()
_forking = threading.RLock()
_taken: "list[threading.RLock] | None" = None


def fork_gate() -> "threading.RLock":
    """Hold this around every call into SQLite. It makes no thread wait for another."""
    gate: threading.RLock | None = getattr(_thread, "gate", None)
    if gate is None:
        with _forking:
            gate = _thread.gate = threading.RLock()
            _gates.add(gate)
    return gate


def pause_for_forks() -> int:
    """A progress handler for long statements. It also gives Python a chance to handle Ctrl-C."""
    if _taken is not None:
        gate = fork_gate()
        gate.release()
        with _forking:
            gate.acquire()
    return 0


@contextmanager
def outside_the_gate() -> Iterator[None]:
    """For a function that SQLite calls, while it waits for threads that have gates of their own."""
    gate = fork_gate()
    gate.release()
    try:
        yield
    finally:
        gate.acquire()


def _take_gates() -> None:
    global _taken
    _forking.acquire()
    _taken = []
    for gate in list(_gates):
        gate.acquire()
        _taken.append(gate)


def _release_gates() -> None:
    global _taken
    for gate in _taken or ():
        gate.release()
    _taken = None
    _forking.release()


def _start_child() -> None:
    """A child may neither use nor close its parent's connections."""
    _release_gates()
    for database in _live:
        _inherited.append(database._connection)
        database._connection, database._lock = None, threading.Lock()


os.register_at_fork(before=_take_gates, after_in_parent=_release_gates, after_in_child=_start_child)
