"""Zarr v2 and v3, as a folder or a zip. The library sees either as a mapping, and cannot write."""

import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from indexer.cached import cached_property
from indexer.extras import import_extra
from indexer.formats.arrays.rows import ArrayReader, Arrays, single_run
from indexer.formats.base import Format, Priority, Scan, ScanStream
from indexer.options import BuildOptions
from indexer.storage.extents import ShardStream
from indexer.storage.listing import SourcePath
from indexer.storage.stream import Folder

_GROUP_FILES, _ARRAY_FILES = (".zgroup", "zarr.json"), (".zarray", "zarr.json")


class Zarr(Format):
    name, label = "zarr", "Zarr"
    suffixes = (".zarr.zip",)
    priority = Priority.LAST
    options = ("rows",)

    def recognises(self, head: bytes) -> bool:
        """A zip whose first member is Zarr's own, or is in a folder that is named so."""
        name = head[30 : 30 + int.from_bytes(head[26:28], "little")].decode(errors="replace")
        is_own = name.endswith((".zattrs", *_GROUP_FILES, *_ARRAY_FILES)) or ".zarr/" in name
        return head.startswith(b"PK\3\4") and is_own

    def claim(self, folder: SourcePath, options: BuildOptions) -> list[SourcePath] | None:
        return [folder] if any((folder / name).exists() for name in _GROUP_FILES) else None

    def scan(self, stream: ScanStream, options: BuildOptions) -> Scan:
        store, arrays = _Store(stream), {}
        for path, _, name in (path.rpartition("/") for path in store.files):
            if path and name in _ARRAY_FILES and hasattr(node := store.array(path), "dtype"):
                arrays[path] = node
        run, episode_starts = single_run(stream.name, arrays, options.format_options.get("rows"))
        return store.scan([run], episode_starts)

    def open(self, stream: ShardStream, scan: Scan) -> ArrayReader:
        return ArrayReader(_Store(stream), scan)


class _Store(Arrays):
    def __init__(self, stream: ShardStream) -> None:
        super().__init__(stream)
        self._zarr = import_extra("zarr", "zarr", shard=stream.name)
        self._nodes: dict[str, Any] = {}

    @cached_property
    def files(self) -> "_Files":
        buffer = self._zarr.core.buffer.default_buffer_prototype().buffer.from_bytes
        if isinstance(folder := self.stream.origin, Folder):
            return _Files(folder.paths, folder.read_file, buffer)
        archive = zipfile.ZipFile(self.stream.as_file(1 << 10))
        groups = (path for path in archive.namelist() if path.rpartition("/")[2] in _GROUP_FILES)
        top = min((path[: path.rfind("/") + 1] for path in groups), key=len, default="")

        def read(path: str) -> bytes | None:
            with suppress(KeyError):
                return archive.read(top + path)
            return None

        def paths() -> list[str]:
            return sorted({path[len(top) :] for path in archive.namelist() if path.startswith(top)})

        return _Files(paths, read, buffer)

    def array(self, path: str) -> Any:
        """Or the group, if the path is one's."""
        if path not in self._nodes:
            store = self._zarr.storage.MemoryStore(self.files, read_only=True)
            self._nodes[path] = self._zarr.open(store, path=path, mode="r")
        return self._nodes[path]


class _Files(Mapping[str, Any]):
    def __init__(
        self,
        paths: Callable[[], list[str]],
        read: Callable[[str], bytes | None],
        as_buffer: Callable[[bytes], Any],
    ) -> None:
        self._paths, self._read, self._as_buffer = paths, read, as_buffer

    def __getitem__(self, path: str) -> Any:
        if (data := self._read(path)) is None:
            raise KeyError(path)
        return self._as_buffer(data)

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths())

    def __len__(self) -> int:
        return len(self._paths())
