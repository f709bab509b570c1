"""Shards on a local or network file system."""

import os
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TypeAlias

from indexer.errors import MissingShardError, ShardError, TdfsError, reason, stale
from indexer.storage.pool import Descriptor, PooledFile
from indexer.storage.stream import Origin, Stamp, fingerprint

State: TypeAlias = tuple[int, int, int, int]
state_of: Callable[[os.stat_result], State] = attrgetter(
    "st_size", "st_mtime_ns", "st_ctime_ns", "st_ino"
)


def unreadable(path: str, error: OSError) -> TdfsError:
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        cause = "the shard is missing (if the shards have moved, pass root= or --root)"
        return stale(path, cause, MissingShardError)
    return ShardError(f"{path}: cannot read: {reason(error)}")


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
            is_sound = len(data) == size and state_of(os.fstat(descriptor.fd)) == self.state
        except OSError:
            is_sound = False
        return data if is_sound else super().read(offset, size)

    def read_many(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        try:
            while True:
                descriptor = self.handle.descriptor()
                pieces = descriptor.read_many(offsets, sizes)
                if self._is_untouched(descriptor):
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
            self._is_untouched(self.handle.descriptor())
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

    def _is_untouched(self, descriptor: Descriptor) -> bool:
        """False after a harmless change, such as chmod or a new hard link. Raises after others."""
        if state_of(os.fstat(descriptor.fd)) == self.state:
            return True
        now, state = self._inspect(None)
        if now._replace(version="") != self.stamp._replace(version=""):
            raise stale(
                self.name,
                "the shard changed while it was open (if only its time did, open the index again)",
            )
        self.state = state
        return False

    def _inspect(self, known: Stamp | None) -> tuple[Stamp, State]:
        try:
            descriptor = self.handle.reopen()
            state = size, mtime_ns, ctime_ns, inode = state_of(os.fstat(descriptor.fd))
            version = f"{inode}:{ctime_ns}"
            if known and known[:3] == (size, mtime_ns, version):
                return known, state
            return Stamp(size, mtime_ns, version, fingerprint(descriptor.read_many, size)), state
        except EOFError:
            raise stale(self.name, "the shard shrank while it was being opened") from None
        except OSError as error:
            raise unreadable(self.name, error) from None
