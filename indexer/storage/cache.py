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
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import xxhash

from indexer.errors import TdfsError, TdfsWarning
from indexer.names import to_bytes
from indexer.storage.checked import (
    CHECKSUM_BYTES,
    CheckedFile,
    HeldFile,
    stored_size,
    with_checksums,
)
from indexer.storage.locks import create, locked
from indexer.units import format_size, parse_size

_DEFAULT_LIMIT = "32GB"
_PARTIAL = ".partial"
_ABANDONED_AFTER_SECONDS = 600
_FORMAT = b"2 "  # so that versions with other formats can share the folder
_REMEMBERED_ENTRIES = 16384
_CHUNK_BYTES = 8 << 20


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
    """Files by key. The least recently used make room for new ones."""

    def __init__(self) -> None:
        self.folder = cache_folder() / "data"
        self._locks = cache_folder() / "locks"
        self._history = _histories.setdefault(self.folder, _History())
        try:
            self.limit = parse_size(os.environ.get("TDFS_CACHE_SIZE") or _DEFAULT_LIMIT)
        except ValueError as error:
            raise TdfsError(f"TDFS_CACHE_SIZE: {error}") from None

    def path(self, key: str) -> Path:
        return self.folder / hashlib.sha256(_FORMAT + to_bytes(key)).hexdigest()[:40]

    def open(self, key: str) -> CheckedFile:
        """What `ensure` or `add` stored."""
        os.utime(path := self.path(key))
        return CheckedFile(str(path), key)

    def ensure(self, key: str, chunks: Iterable[bytes]) -> CheckedFile:
        """A large entry. Of the processes that miss together, one consumes its `chunks`.

        A key's first word is its kind. `chunks` may itself read entries of other kinds.
        """
        with suppress(OSError):
            return self.open(key)
        with locked(f"{self._locks}/{key.split()[0]}-{self.path(key).name[:2]}") as lock:
            with suppress(OSError):
                return self.open(key)
            self.add(_showing_progress(chunks, lock), lambda: key)
        return self.open(key)

    def mapped(self, key: str, make: Callable[[], bytes | memoryview]) -> memoryview:
        """A whole entry, read-only and holding no descriptor. If the cache fails, from memory."""
        made = cache(lambda: memoryview(make()).cast("B").toreadonly())

        def chunks() -> Iterator[bytes]:
            for start in range(0, len(made()), _CHUNK_BYTES):
                yield bytes(made()[start : start + _CHUNK_BYTES])

        for _attempt in range(2 if self.limit else 0):  # a damaged entry is gone after the first
            with suppress(OSError):
                return self.ensure(key, chunks()).mapped()
        if stored_size(len(made())) > self.limit:
            self.warn_too_small(f"an entry needs {format_size(len(made()))}")
        return made()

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
        """Store a large entry, whose key may depend on its contents."""
        with self._new_entry(key) as file:
            for chunk in with_checksums(chunks, key):
                if file.tell() + len(chunk) > self.limit:
                    raise OSError(errno.EFBIG, "larger than the cache")
                self._reserve(len(chunk))
                file.write(chunk)
                file.flush()

    def get(self, key: str) -> bytes | None:
        """What `put` stored, if it is still there and whole."""
        try:
            with open(self.path(key), "rb", buffering=0) as file:
                checksum, data = file.read(CHECKSUM_BYTES), file.readall()
                os.utime(file.fileno())
        except OSError:
            return None
        return data if checksum == _checksum(key, data) else None

    def put(self, entries: Mapping[str, bytes]) -> None:
        """Store small entries if there is room. A checksum stands in for the cost of an fsync."""
        size = sum(map(len, entries.values())) + CHECKSUM_BYTES * len(entries)
        if not 0 < size <= self.limit:
            return
        with suppress(OSError):
            self._reserve(size)
            for key, data in entries.items():
                with self._new_entry(partial(str, key)) as file:
                    file.write(_checksum(key, data) + data)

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

    @contextmanager
    def _new_entry(self, key: Callable[[], str]) -> Iterator[BinaryIO]:
        draft = f"{self.folder}/{os.urandom(16).hex()}{_PARTIAL}"
        fd = create(draft, os.O_WRONLY | os.O_EXCL)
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
        """Count `size` more bytes. The running total may be too high, which costs a recount."""
        with locked(f"{self._locks}/usage") as fd:
            recorded = os.pread(fd, 20, 0)
            used = int(recorded) if recorded.isdigit() else self.limit
            if used + size > self.limit:
                used = self._evict(size)
            os.pwrite(fd, b"%020d" % (used + size), 0)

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


def _checksum(key: str, data: bytes) -> bytes:
    return xxhash.xxh3_64_digest(data, seed=xxhash.xxh3_64_intdigest(to_bytes(key)))


def _showing_progress(chunks: Iterable[bytes], lock: int) -> Iterator[bytes]:
    for chunk in chunks:
        os.utime(lock)
        yield chunk
