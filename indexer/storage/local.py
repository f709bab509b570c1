"""Shards on a local or network file system, with a process-wide bound on open descriptors."""

import hashlib
import os
import resource
import weakref
import zlib
from array import array
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import repeat
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from indexer.errors import (
    MissingShardError,
    ShardError,
    TdfsError,
    TouchedShardError,
    reason,
    stale,
)
from indexer.limits import MAX_KEY_DEPTH
from indexer.names import INDEX_SUFFIXES, SIDE_FOLDER, to_bytes
from indexer.storage.stream import Folder, Origin, Stamp, fingerprint

if TYPE_CHECKING:
    import ctypes

_MOST_DESCRIPTORS = 4096
_FLAGS = os.O_RDONLY | os.O_NONBLOCK  # or a FIFO in place of the file would hang the reader
State: TypeAlias = tuple[int, int, int, int]  # what `stat` says that any write would change
state_of: Callable[[os.stat_result], State] = attrgetter(
    "st_size", "st_mtime_ns", "st_ctime_ns", "st_ino"
)

_SAMPLED_FILES = 32


class Descriptor:
    """Closes with its last reference, so eviction never pulls it from under a reading thread."""

    __slots__ = ("fd",)

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __del__(self, close=os.close) -> None:  # type: ignore[no-untyped-def]
        close(self.fd)  # `os` may be gone at interpreter exit

    def read_many(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        """Raises `EOFError` if the file ends before a range does."""
        pieces = list(map(os.pread, repeat(self.fd), sizes, offsets))
        if sum(map(len, pieces)) != sum(sizes):
            pieces = list(map(self._finish, pieces, offsets, sizes))
        return pieces

    def mapped(self, size: int) -> "ctypes.Array[ctypes.c_ubyte]":
        """Read-only, for as long as the array lasts. Python's `mmap` would keep a descriptor."""
        import ctypes  # slow to import, and seldom needed
        import mmap

        libc, pointer, length = ctypes.pythonapi, ctypes.c_void_p, ctypes.c_size_t
        map_file = ctypes.CFUNCTYPE(pointer, pointer, length, *[ctypes.c_int] * 3, ctypes.c_int64)
        unmap = ctypes.CFUNCTYPE(ctypes.c_int, pointer, length)
        address = map_file(("mmap", libc))(None, size, mmap.PROT_READ, mmap.MAP_SHARED, self.fd, 0)
        if address == pointer(-1).value:
            raise OSError("the file cannot be mapped")
        memory = (ctypes.c_ubyte * size).from_address(address)
        weakref.finalize(memory, unmap(("munmap", libc)), address, size).atexit = False
        return memory

    def _finish(self, piece: bytes, offset: int, size: int) -> bytes:
        # One call returns at most 2 GiB.
        while len(piece) < size:
            more = os.pread(self.fd, size - len(piece), offset + len(piece))
            if not more:
                raise EOFError
            piece += more
        return piece


class PooledFile:
    """A path whose descriptor is opened on demand and closed when newer ones need the room."""

    __slots__ = ("__weakref__", "_descriptor", "path")

    def __init__(self, path: str) -> None:
        self.path = os.fsencode(path)
        self._descriptor: Descriptor | None = None

    def descriptor(self) -> Descriptor:
        return self._descriptor or self.reopen()

    def reopen(self) -> Descriptor:
        _make_room()
        descriptor = Descriptor(os.open(self.path, _FLAGS))
        self._descriptor = descriptor
        _open_files.append(weakref.ref(self))
        return descriptor

    def close(self) -> None:
        self._descriptor = None


_open_files: deque[weakref.ref[PooledFile]] = deque()


def borrow(files: Iterable[PooledFile]) -> list[Descriptor]:
    """Evicts nothing, since a shuffle would miss no less. Hold `most_borrowed` at a time."""
    return [file._descriptor or Descriptor(os.open(file.path, _FLAGS)) for file in files]


def statuses(files: Iterable[PooledFile]) -> list[os.stat_result]:
    return [os.stat(held.fd if (held := file._descriptor) else file.path) for file in files]


def most_borrowed() -> int:
    return capacity() // 4 + 1


def capacity() -> int:
    soft_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MOST_DESCRIPTORS if soft_limit < 0 else max(1, min(soft_limit // 3, _MOST_DESCRIPTORS))


def _make_room() -> None:
    room = capacity()
    while len(_open_files) >= room:
        with suppress(IndexError):  # another thread took the last one
            if oldest := _open_files.popleft()():
                oldest.close()


def sync(path: os.PathLike[str]) -> None:
    """Waits until a file or a folder is on the disk."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def unreadable(path: str, error: OSError) -> TdfsError:
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        cause = "the shard is missing (if the shards have moved, pass root= or --root)"
        return stale(path, cause, MissingShardError)
    return ShardError(f"cannot read: {reason(error)}", shard=path)


def is_same_inode(version: str, other: str) -> bool:
    return version.partition(":")[0] == other.partition(":")[0]


def differs_in_attributes(then: str, now: str) -> bool:
    """Whether two versions are of one file, and a chmod, a chown or a new link lies between them.

    Those move a file's change time just as writing does. A version that is not known is empty.
    """
    before, after = then.split(":"), now.split(":")
    return before[0] == after[0] and before[-1] != after[-1]


def _attributes(files: Iterable[os.stat_result]) -> str:
    values = [(file.st_mode, file.st_uid, file.st_gid, file.st_nlink) for file in files]
    return f"{zlib.crc32(repr(values).encode()):08x}"


class LocalFile(Origin):
    """A file that is checked after every read, so no bytes come from a changed one."""

    def __init__(self, path: str, known: Stamp | None = None) -> None:
        self.name = path
        self.handle = PooledFile(path)
        self.stamp, self.state = self._inspect(known)
        self.size = self.stamp.size

    def read(self, offset: int, size: int) -> bytes:
        """The usual case without `read_many`'s layers, which the mount would pay for every file."""
        try:
            descriptor = self.handle.descriptor()
            data = os.pread(descriptor.fd, size, offset)
            is_intact = len(data) == size and state_of(os.fstat(descriptor.fd)) == self.state
        except OSError:
            is_intact = False
        return data if is_intact else super().read(offset, size)

    def read_many(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        try:
            descriptor = self.handle.descriptor()
            pieces = descriptor.read_many(offsets, sizes)
            self._require_untouched(descriptor)
            return pieces
        except EOFError:
            raise stale(self.name, "the shard is shorter than when it was opened") from None
        except OSError as error:
            raise unreadable(self.name, error) from None

    def quick_reader(self) -> Callable[[memoryview, int], int]:
        descriptor = self._descriptor()

        def read_into(buffer: memoryview, offset: int) -> int:
            try:
                return os.preadv(descriptor.fd, (buffer,), offset)
            except OSError as error:
                raise unreadable(self.name, error) from None

        return read_into

    def check(self) -> None:
        try:
            self._require_untouched(self.handle.descriptor())
        except OSError as error:
            raise unreadable(self.name, error) from None

    def is_warm(self, offset: int) -> bool:
        try:
            os.preadv(self._descriptor().fd, [bytearray(1)], offset, os.RWF_NOWAIT)
        except (OSError, AttributeError):
            return False
        return True

    def prefetch(self, offsets: Sequence[int], sizes: Sequence[int]) -> None:
        if hasattr(os, "posix_fadvise"):
            descriptor = self._descriptor()
            for offset, size in zip(offsets, sizes, strict=True):
                if size:  # 0 would mean the rest of the file
                    os.posix_fadvise(descriptor.fd, offset, size, os.POSIX_FADV_WILLNEED)

    def _descriptor(self) -> Descriptor:
        try:
            return self.handle.descriptor()
        except OSError as error:
            raise unreadable(self.name, error) from None

    def _require_untouched(self, descriptor: Descriptor) -> None:
        if state_of(os.fstat(descriptor.fd)) == self.state:
            return
        if self._inspect(None)[0]._replace(version="") == self.stamp._replace(version=""):
            raise stale(self.name, "the shard was touched while it was read", TouchedShardError)
        raise stale(
            self.name,
            "the shard changed while it was open (if only its time did, open the index again)",
        )

    def _inspect(self, known: Stamp | None) -> tuple[Stamp, State]:
        try:
            descriptor = self.handle.reopen()
            status = os.fstat(descriptor.fd)
            state = size, mtime_ns, ctime_ns, inode = state_of(status)
            version = f"{inode}:{ctime_ns}:{_attributes([status])}"
            if known and known[:3] == (size, mtime_ns, version):
                return known, state
            return Stamp(size, mtime_ns, version, fingerprint(descriptor.read_many, size)), state
        except EOFError:
            raise stale(self.name, "the shard shrank while it was being opened") from None
        except OSError as error:
            raise unreadable(self.name, error) from None


class FolderFile(NamedTuple):
    """A file of a directory shard, by its path from the shard's top."""

    path: str
    status: os.stat_result


class LocalFolder(Folder):
    """It remembers each file's size, time and inode."""

    def __init__(self, path: str) -> None:
        self.name = path
        files = self.files()
        changed = max((file.status.st_ctime_ns for file in files), default=0)
        inode = min((file.status.st_ino for file in files), default=0)
        version = f"{inode}:{changed}:{_attributes(file.status for file in files)}"
        states = (_identity(file.path, state_of(file.status)) for file in files)
        self._identities = array("q", sorted([*states, *(hash(file.path) for file in files)]))
        self.stamp = Stamp(
            size=sum(file.status.st_size for file in files),
            mtime_ns=max((file.status.st_mtime_ns for file in files), default=0),
            version=version,
            fingerprint=self._fingerprint(files),
        )

    def files(self) -> list[FolderFile]:
        try:
            return sorted(self._walk("", depth=0), key=lambda file: file.path)
        except OSError as error:
            raise unreadable(self.name, error) from None

    def open_file(self, path: str, size: int) -> LocalFile:
        file = LocalFile(os.path.join(self.name, path))
        if file.size != size or not self._knows(_identity(path, file.state)):
            raise stale(self.name, f"its file {path} changed")
        return file

    def paths(self) -> list[str]:
        return [file.path for file in self.files()]

    def read_file(self, path: str) -> bytes | None:
        if not self._knows(hash(path)):
            return None
        try:
            with open(os.path.join(self.name, path), "rb", buffering=0) as file:
                data, state = file.readall(), state_of(os.fstat(file.fileno()))
        except FileNotFoundError:
            raise stale(self.name, f"its file {path} is gone") from None
        except OSError as error:
            raise unreadable(self.name, error) from None
        if not self._knows(_identity(path, state)):
            raise stale(self.name, f"its file {path} changed")
        return data

    def _knows(self, identity: int) -> bool:
        at = bisect_left(self._identities, identity)
        return identity in self._identities[at : at + 1]

    def _walk(self, prefix: str, depth: int) -> Iterator[FolderFile]:
        if depth > 2 * MAX_KEY_DEPTH:
            cause = f"folders nest more than {2 * MAX_KEY_DEPTH} deep"
            raise ShardError(cause, shard=self.name)
        with os.scandir(os.path.join(self.name, prefix)) as listing:
            entries = list(listing)
        for entry in entries:
            if entry.name == SIDE_FOLDER or (not prefix and entry.name.endswith(INDEX_SUFFIXES)):
                continue  # an index that someone chose to keep here
            if entry.is_dir(follow_symlinks=False):
                yield from self._walk(f"{prefix}{entry.name}/", depth + 1)
            elif entry.is_file():
                yield FolderFile(prefix + entry.name, entry.stat())

    def _fingerprint(self, files: list[FolderFile]) -> bytes:
        digest = hashlib.sha256()
        for file in files:
            digest.update(to_bytes(f"{file.path}\0{file.status.st_size}\0"))
        for file in files[:: len(files) // _SAMPLED_FILES + 1]:
            digest.update(LocalFile(os.path.join(self.name, file.path)).stamp.fingerprint)
        return digest.digest()[:16]


def _identity(path: str, state: State) -> int:
    """Less the time of the last change, which chmod moves too."""
    size, mtime_ns, _, inode = state
    return hash((path, size, mtime_ns, inode))
