"""One size-bounded cache on disk, shared by every process of a user on this machine.

An entry appears by rename and never changes, so readers need no lock. Any entry may vanish at
any time: callers treat an `OSError` from here as a miss.
"""

import errno
import fcntl
import hashlib
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import xxhash

from indexer.errors import TdfsError
from indexer.names import to_bytes
from indexer.units import parse_size

_DEFAULT_LIMIT = "32GB"
_PARTIAL = ".partial"
_ABANDONED_AFTER_SECONDS = 600
_CHECKSUM_BYTES = 8


def cache_folder() -> Path:
    if chosen := os.environ.get("TDFS_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tdfs").expanduser()


class CacheEntry(NamedTuple):
    """A file in the cache."""

    last_used: float
    size: int
    path: str


class Cache:
    """Files by key. The least recently used make room for new ones."""

    def __init__(self) -> None:
        self.folder = cache_folder() / "data"
        self._locks = cache_folder() / "locks"
        try:
            self.limit = parse_size(os.environ.get("TDFS_CACHE_SIZE") or _DEFAULT_LIMIT)
        except ValueError as error:
            raise TdfsError(f"TDFS_CACHE_SIZE: {error}") from None

    def path(self, key: str) -> Path:
        return self.folder / hashlib.sha256(to_bytes(key)).hexdigest()[:40]

    def ensure(self, key: str, chunks: Iterable[bytes]) -> Path:
        """The entry's file. Of the processes that miss together, one consumes its `chunks`.

        A key's first word is its kind. `chunks` may itself read entries of other kinds.
        """
        path = self.path(key)
        with self._locked(f"{key.split()[0]}-{path.name[:2]}"):
            try:
                os.utime(path)
            except FileNotFoundError:
                self._write(path, chunks)
        return path

    def get(self, key: str) -> bytes | None:
        """What `put` stored, if it is still there and whole."""
        try:
            with open(self.path(key), "rb", buffering=0) as file:
                checksum, data = file.read(_CHECKSUM_BYTES), file.readall()
                os.utime(file.fileno())
        except OSError:
            return None
        return data if checksum == xxhash.xxh3_64_digest(data) else None

    def put(self, entries: Mapping[str, bytes]) -> None:
        """Store small entries if there is room. A checksum stands in for the cost of an fsync."""
        size = sum(map(len, entries.values())) + _CHECKSUM_BYTES * len(entries)
        if not 0 < size <= self.limit:
            return
        with suppress(OSError):
            self._reserve(size)
            for key, data in entries.items():
                with self._new_entry(self.path(key)) as file:
                    file.write(xxhash.xxh3_64_digest(data) + data)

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

    def _write(self, path: Path, chunks: Iterable[bytes]) -> None:
        with self._new_entry(path) as file:
            for chunk in chunks:
                if file.tell() + len(chunk) > self.limit:
                    raise OSError(errno.EFBIG, "larger than the cache")
                self._reserve(len(chunk))
                file.write(chunk)
                file.flush()
            os.fsync(file.fileno())  # after a crash, a whole-looking entry must be whole

    @contextmanager
    def _new_entry(self, path: Path) -> Iterator[BinaryIO]:
        partial = f"{path}.{os.urandom(8).hex()}{_PARTIAL}"
        fd = _create(partial, os.O_WRONLY | os.O_EXCL)
        try:
            with open(fd, "wb") as file:
                yield file
            os.rename(partial, path)
        except BaseException:
            Path(partial).unlink(missing_ok=True)
            raise

    def _reserve(self, size: int) -> None:
        """Count `size` more bytes. The running total may be too high, which costs a recount."""
        with self._locked("usage") as fd:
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

    @contextmanager
    def _locked(self, name: str) -> Iterator[int]:
        fd = _create(f"{self._locks}/{name}", os.O_RDWR)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            try:
                yield fd
            finally:
                fcntl.flock(fd, fcntl.LOCK_UN)  # a child forked meanwhile shares the descriptor
        finally:
            os.close(fd)


def _create(path: str, flags: int) -> int:
    """Opens a private file, making it and its folder if need be."""
    try:
        return os.open(path, flags | os.O_CREAT, 0o600)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        return os.open(path, flags | os.O_CREAT, 0o600)
