"""A directory that is one shard."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from indexer import limits
from indexer.errors import ShardError, stale
from indexer.names import INDEX_SUFFIXES, SIDE_FOLDER, to_bytes
from indexer.storage.local import LocalFile, State, state_of, unreadable
from indexer.storage.stream import Origin, Stamp

_SAMPLED_FILES = 32


class FolderFile(NamedTuple):
    path: str
    status: os.stat_result


class LocalFolder(Origin):
    """It has no bytes of its own, only files."""

    size = 0

    def __init__(self, path: str) -> None:
        self.name = path
        files = self.files()
        self._identities = np.sort([_identity(file.path, state_of(file.status)) for file in files])
        self.stamp = Stamp(
            size=sum(file.status.st_size for file in files),
            mtime_ns=max((file.status.st_mtime_ns for file in files), default=0),
            version=str(max((file.status.st_ctime_ns for file in files), default=0)),
            fingerprint=self._fingerprint(files),
        )

    def files(self) -> list[FolderFile]:
        try:
            return sorted(self._walk("", depth=0), key=lambda file: file.path)
        except OSError as error:
            raise unreadable(self.name, error) from None

    def open_file(self, path: str, size: int) -> LocalFile:
        file = LocalFile(os.path.join(self.name, path))
        identity = _identity(path, file.state)
        nearest = self._identities[self._identities.searchsorted(identity) :][:1]
        if file.size != size or identity not in nearest:
            raise stale(self.name, f"its file {path} changed")
        return file

    def read_many(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        if any(sizes):
            raise stale(self.name, "the shard was a file and is now a directory")
        return [b""] * len(sizes)

    def check(self) -> None:
        """Each file is checked as it is read."""

    def _walk(self, prefix: str, depth: int) -> Iterator[FolderFile]:
        if depth > 2 * limits.KEY_DEPTH:
            raise ShardError(f"{self.name}: folders nest more than {2 * limits.KEY_DEPTH} deep")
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
