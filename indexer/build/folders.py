"""Searching a folder for shards."""

import os
from collections.abc import Iterator
from contextlib import suppress

from indexer.errors import SourceError, reason
from indexer.formats import FORMATS, detect
from indexer.formats.base import HEAD_BYTES, Format
from indexer.mounts import mount_points
from indexer.names import natural_key
from indexer.storage.cache import cache_folder


def read_head(path: str) -> bytes:
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.read(HEAD_BYTES)
    return b""


def is_shard_file(path: str) -> bool:
    return detect.promised_format(path) is not None or detect.is_shard(path, read_head(path))


def is_shard_folder(path: str, names: set[str] | None = None) -> bool:
    names = _list(path) if names is None else names
    return any(shard_format.folder_is_shard(path, names) for shard_format in FORMATS.values())


class FolderWalker:
    """Visits each real folder once, however many symbolic links lead to it."""

    def __init__(self) -> None:
        self._off_limits = mount_points() | {os.path.realpath(cache_folder())}
        self._visited: set[str] = set()

    def walk(self, root: str) -> Iterator[str]:
        real = os.path.realpath(root)
        if real not in self._visited:
            self._visited.add(real)
            yield from self._walk(root, _list(root), real)

    def _walk(self, folder: str, names: set[str], real_root: str) -> Iterator[str]:
        listed_formats: list[Format] = []
        for shard_format in FORMATS.values():
            if (listed := shard_format.listed_shards(folder, names)) is not None:
                listed_formats.append(shard_format)
                yield from listed
        for name in sorted((name for name in names if name[0] != "."), key=natural_key):
            path = os.path.join(folder, name)
            promised = detect.promised_format(name)
            if path in self._off_limits:
                continue
            if os.path.isdir(path):
                yield from self._enter(path, real_root)
            elif promised:
                if promised not in listed_formats:  # else the manifest has had its say
                    yield path
            elif os.path.isfile(path) and is_shard_file(path):
                yield path

    def _enter(self, folder: str, real_root: str) -> Iterator[str]:
        real = os.path.realpath(folder)
        leads_up = os.path.commonpath([real, real_root]) == real
        is_recovery_folder = os.path.basename(folder) == "lost+found"
        if real in self._visited or real in self._off_limits or leads_up or is_recovery_folder:
            return
        self._visited.add(real)
        names = _list(folder)
        if is_shard_folder(folder, names):
            yield folder
        else:
            yield from self._walk(folder, names, real_root)


def _list(folder: str) -> set[str]:
    try:
        return set(os.listdir(folder))
    except OSError as error:
        raise SourceError(f"{folder}: cannot list the folder: {reason(error)}") from None
