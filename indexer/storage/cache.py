"""One size-bounded cache on disk, shared by every process of a user on this machine.

An entry appears by rename and never changes, so readers need no lock. Any entry may vanish at
any time, and all that is read is checked: callers treat an `OSError` from here as a miss.
"""

import errno
import hashlib
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

from indexer.errors import TdfsError, TdfsWarning
from indexer.names import to_bytes
from indexer.storage.cache_file import (
    CheckedFile,
    HeldFile,
    checked_data,
    stored_size,
    with_checksums,
)
from indexer.storage.locks import locked
from indexer.units import format_size, parse_size

_DEFAULT_LIMIT = "32GB"
_PARTIAL = ".partial"
_ABANDONED_AFTER_SECONDS = 600
_FORMAT = b"3 "  # so that versions with other formats can share the folder
_REMEMBERED_ENTRIES = 16384
_CHUNK_BYTES = 8 << 20
_TALLY_UNIT = 4096


def cache_folder() -> Path:
    if chosen := os.environ.get("TDFS_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tdfs").expanduser()


class CacheEntry(NamedTuple):
    """A file in the cache."""

    last_used: float
    size: int
    path: str


@dataclass
class _History:
    """What this process has done to one cache, to notice that the cache is too small."""

    written: set[int] = field(default_factory=set)  # hashes of the first keys, as a sample
    has_evicted: bool = False
    has_warned: bool = False


_histories: dict[Path, _History] = {}


class Cache:
    """Entries by key. The least recently used make room for new ones.

    Of the processes that miss an entry together, one makes it and the others wait. A `section`
    with a `limit` of its own keeps small entries that the data must not evict.
    """

    def __init__(self, section: str = "data", limit: int | None = None) -> None:
        self.folder = cache_folder() / section
        self._locks = cache_folder() / "locks"
        self._history = _histories.setdefault(self.folder, _History())
        self.limit = _limit_from_environment() if limit is None else limit

    @classmethod
    def for_results(cls) -> "Cache":
        """For what takes a pass over the samples, and which the data would soon push out."""
        return cls("results")

    def path(self, key: str) -> Path:
        return self.folder / hashlib.sha256(_FORMAT + to_bytes(key)).hexdigest()[:40]

    # Entries that are read whole

    def get(self, key: str) -> bytes | None:
        """None if it is gone or damaged."""
        try:
            with open(self.path(key), "rb", buffering=0) as file:
                os.utime(file.fileno())
                return checked_data(file.readall(), key)
        except OSError:
            return None

    def put(self, entries: Mapping[str, bytes]) -> None:
        """Store them if there is room. A checksum stands in for the cost of an fsync."""
        size = sum(stored_size(len(data)) for data in entries.values())
        if not 0 < size <= self.limit:
            return
        with suppress(OSError):
            self._reserve(size)
            for key, data in entries.items():
                with self._new_entry(partial(str, key)) as file:
                    file.writelines(with_checksums([data], partial(str, key)))

    def get_or_make(
        self,
        key: str,
        make: Callable[[], bytes],
        is_usable: Callable[[bytes], bool] = lambda _: True,
    ) -> bytes:
        if (data := self.get(key)) is not None and is_usable(data):
            return data
        with ExitStack() as stack:
            with suppress(OSError):
                stack.enter_context(self._making(key))
            if (data := self.get(key)) is None or not is_usable(data):
                self.put({key: (data := make())})
            return data

    def mapped(self, key: str, make: Callable[[], bytes | memoryview]) -> memoryview:
        """Read-only, and holding no descriptor. If the cache fails, it is in memory."""
        made = cache(lambda: memoryview(make()).cast("B").toreadonly())

        def chunks() -> Iterator[bytes]:
            for start in range(0, len(made()), _CHUNK_BYTES):
                yield bytes(made()[start : start + _CHUNK_BYTES])

        for _attempt in range(2):  # a damaged entry is gone after the first
            with suppress(OSError):
                return self.ensure(key, chunks()).mapped()
        if stored_size(len(made())) > self.limit:
            self.warn_too_small(f"an entry needs {format_size(len(made()))}")
        return made()

    # Entries that are read in part

    def open(self, key: str) -> CheckedFile:
        os.utime(path := self.path(key))
        return CheckedFile(str(path), key)

    def ensure(self, key: str, chunks: Iterable[bytes]) -> CheckedFile:
        """Open it, after making it of `chunks` if it is missing."""
        with suppress(OSError):
            return self.open(key)
        with self._making(key):
            with suppress(OSError):
                return self.open(key)
            self.add(chunks, lambda: key)
        return self.open(key)

    def hold(self, key: str, chunks: Callable[[], Iterable[bytes]]) -> HeldFile:
        """Like `ensure`, but it cannot vanish. If the cache fails, it is a temporary file."""
        import tempfile  # slow to import, and seldom needed

        with suppress(OSError):
            return HeldFile(self.ensure(key, chunks()).path, key)
        with tempfile.NamedTemporaryFile() as file:
            file.writelines(with_checksums(chunks(), lambda: key))
            file.flush()
            return HeldFile(file.name, key)

    def add(self, chunks: Iterable[bytes], key: Callable[[], str]) -> None:
        """Store an entry whose key may depend on its contents."""
        with self._new_entry(key) as file:
            for chunk in with_checksums(chunks, key):
                if file.tell() + len(chunk) > self.limit:
                    raise OSError(errno.EFBIG, "larger than the cache")
                self._reserve(len(chunk))
                file.write(chunk)
                file.flush()

    # Upkeep

    def entries(self) -> list[CacheEntry]:
        found = []
        with suppress(FileNotFoundError), os.scandir(self.folder) as listing:
            for item in listing:
                with suppress(FileNotFoundError):
                    status = item.stat()
                    found.append(CacheEntry(status.st_mtime, status.st_size, item.path))
        return found

    def clear(self) -> None:
        for entry in self.entries():
            Path(entry.path).unlink(missing_ok=True)

    def warn_too_small(self, cause: str) -> None:
        """Once in a process, and not of a cache that is turned off."""
        if self.limit and not self._history.has_warned:
            self._history.has_warned = True
            size = format_size(self.limit)
            message = f"the cache of {size} is too small: {cause}. Raise TDFS_CACHE_SIZE"
            warnings.warn(message, TdfsWarning, stacklevel=1)

    def _making(self, key: str) -> AbstractContextManager[None]:
        if not self.limit:
            raise OSError(errno.EFBIG, "the cache is turned off")
        return locked(self._locks / f"{self.path(key).name}.lease")

    @contextmanager
    def _new_entry(self, key: Callable[[], str]) -> Iterator[BinaryIO]:
        draft = f"{self.folder}/{os.urandom(16).hex()}{_PARTIAL}"
        fd = _create(draft, os.O_WRONLY | os.O_EXCL)
        try:
            with open(fd, "wb") as file:
                yield file
            self._note_written(key())
            os.rename(draft, self.path(key()))
        except BaseException:
            Path(draft).unlink(missing_ok=True)
            raise

    def _note_written(self, key: str) -> None:
        written = self._history.written
        if self._history.has_evicted and hash(key) in written and not self.path(key).exists():
            self.warn_too_small("data that it dropped is being downloaded or decompressed again")
        if len(written) < _REMEMBERED_ENTRIES:
            written.add(hash(key))

    def _reserve(self, size: int) -> None:
        """Count `size` more bytes. The running total may be too high, which costs a recount.

        The total is the length of a file, since appending to that needs no lock.
        """
        units = -(-size // _TALLY_UNIT)
        tally = self._locks / f"{self.folder.name}.tally"
        with open(_create(str(tally), os.O_WRONLY | os.O_APPEND), "ab", buffering=0) as file:

            def needs_recount() -> bool:
                counted = os.fstat(file.fileno()).st_size
                return not counted or (counted + units) * _TALLY_UNIT > self.limit

            if needs_recount():
                with locked(tally.with_suffix(".lease")):
                    if needs_recount():
                        file.truncate(self._evict(size) // _TALLY_UNIT + 1)
            file.write(bytes(units))

    def _evict(self, wanted: int) -> int:
        entries = sorted(self.entries())
        used = sum(entry.size for entry in entries)
        if used + wanted <= self.limit:
            return used
        self._history.has_evicted = True
        for entry in entries:
            if used + wanted <= 0.9 * self.limit:  # the slack keeps recounts rare
                break
            being_written = time.time() - entry.last_used < _ABANDONED_AFTER_SECONDS
            if not (entry.path.endswith(_PARTIAL) and being_written):
                Path(entry.path).unlink(missing_ok=True)
                used -= entry.size
        if used + wanted > self.limit:
            raise OSError(errno.ENOSPC, "the cache is full of entries being written")
        return used


def _limit_from_environment() -> int:
    try:
        return parse_size(os.environ.get("TDFS_CACHE_SIZE") or _DEFAULT_LIMIT)
    except ValueError as error:
        raise TdfsError(f"TDFS_CACHE_SIZE: {error}") from None


def _create(path: str, flags: int) -> int:
    """Opens a private file, making it and its folder if need be."""
    try:
        return os.open(path, flags | os.O_CREAT, 0o600)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        return os.open(path, flags | os.O_CREAT, 0o600)
