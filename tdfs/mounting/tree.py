"""An index as files and folders, in one of four views. It needs no FUSE."""

import stat
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from indexer import Index, Location, Member, Members, Snapshot, Subset, open_snapshot
from indexer.cached import cached_property
from indexer.content import Content
from indexer.decoders.stored_value import StoredValue
from indexer.names import escape_key, to_bytes
from indexer.schema import Field
from tdfs.mounting.nodes import (
    DIRECTORY_MODE,
    DerivedFile,
    Directory,
    Entries,
    FixedDirectory,
    Node,
    StoredFile,
    Symlink,
    numbered,
    resolve,
)

TreeView: TypeAlias = Literal["shards", "raw", "merged", "samples"]

_BUCKET = 1000  # samples in a folder of the `samples` view
_LARGEST_HELD, _REMEMBERED_SAMPLES = 1024, 16


class Tree:
    """An index as files and folders, in one view. It reads only what is asked for.

    With `chosen`, it has only those samples' files.

    Attributes:
        top: The directory that a mount shows at its mountpoint.
        size: The bytes that the shards behind it take where they are stored.
    """

    def __init__(
        self, index: Index | Snapshot, view: TreeView = "shards", chosen: Subset | None = None
    ) -> None:
        check_view(view)
        self.view, self.chosen = view, chosen
        self.snapshot = snapshot = open_snapshot(index)
        members = snapshot.members if chosen is None else snapshot.members.of_samples(chosen)
        shards = {
            number: shard
            for number, shard in enumerate(snapshot.shards())
            if shard.error is None and members.has_shard(shard.name)
        }
        self.size = sum(shard.size for shard in shards.values() if not shard.inside)
        times = {number: shard.mtime_ns // 10**9 for number, shard in shards.items()}
        samples, latest = _Samples(snapshot, chosen), max(times.values(), default=0)
        starts = snapshot.starts.tolist()
        tables = {
            number: _Rows(samples, range(shard.samples), starts[number], times[number])
            for number, shard in shards.items()
            if shard.samples and not shard.members
        }
        self.top: Directory
        if view == "samples":
            self.top = _Buckets(samples, latest)
        elif view == "merged":
            archives = _Folder(members, None, False, latest)
            self.top = _Overlay(archives, list(tables.values())) if tables else archives
        else:
            self.top = top = FixedDirectory(latest)
            for number, shard in shards.items():
                if not shard.inside:  # or it is found in the shard that holds it
                    rows = tables.get(number)
                    folder = rows or _Folder(members, number, view == "shards", times[number])
                    top.add(shard.name.split("/"), folder)

    def find(self, path: str, *, follow_last: bool = True) -> Node:
        """The node at a path as people type it. Raises `PathError` if there is none."""
        return resolve(self.top, path, follow_last=follow_last)


def check_view(view: str) -> None:
    if view not in get_args(TreeView):
        raise ValueError(f"view must be one of {get_args(TreeView)}, not {view!r}")


def sample_path(location: Location) -> str:
    """Where a sample is in the `samples` view."""
    return f"{location.index - location.index % _BUCKET}/{location.index}"


# Archives


class _Folder(Directory):
    """A folder inside an archive. `shard` is None for the overlay of all of them."""

    def __init__(
        self,
        members: Members,
        shard: int | None,
        has_added_files: bool,
        mtime: int,
        path: str = "",
        mode: int = DIRECTORY_MODE,
    ) -> None:
        super().__init__(mtime, mode)
        self._members, self._shard, self._has_added_files = members, shard, has_added_files
        self._path, self._prefix = path, f"{path}/" if path else ""

    def child(self, name: str) -> Node | None:
        if member := self._find(name):
            return self._node(member)
        stem, dot, extension = name.rpartition(".")
        if not (dot and self._has_added_files):
            return None
        tensor = self._members.find_tensor(self._shard, self._prefix + stem)
        return self._added_files(tensor).get(dot + extension) if tensor else None

    def children(self) -> Entries:
        start = len(self._prefix)
        for member in self._members.in_folder(self._shard, self._path):
            name = member.path[start:]
            yield name, self._node(member)
            if self._has_added_files and member.is_tensor:
                for extension, file in self._added_files(member).items():
                    if not self._find(added := name.rpartition(".")[0] + extension):
                        yield added, file

    def _find(self, name: str) -> Member | None:
        return self._members.find(self._shard, self._prefix + name)

    def _node(self, member: Member) -> Node:
        if stat.S_ISREG(member.mode):
            return self._file(member)
        members, adds, mtime = self._members, self._has_added_files, member.mtime
        if (inner := members.inner_shard(member)) is not None:
            return _Folder(members, inner, adds, mtime)
        if stat.S_ISDIR(member.mode):
            return _Folder(members, self._shard, adds, mtime, member.path, member.mode)
        if stat.S_ISLNK(member.mode):
            text, top = member.link_text, _Folder(members, member.shard, adds, mtime)
            return Symlink(text, len(to_bytes(text)), mtime, member.path, top)
        return Node(member.mode, 0, mtime)

    def _file(self, member: Member) -> StoredFile:
        place = member.shard, member.row, member.offset
        return StoredFile(self._members, place, member.size, member.mtime, member.mode)

    def _added_files(self, tensor: Member) -> dict[str, Node]:
        """Those that its decoder shows beside a tensor's bytes, by extension."""
        assert tensor.field
        stored = self._file(tensor)
        return {
            ending: DerivedFile(stored, file.size, file.read)
            for ending, file in StoredValue(tensor.field, stored).files().items()
            if file is not stored
        }


# Samples, and the rows of tables


class _Samples:
    """The chosen samples of a build, each as a directory with its nested keys as folders."""

    def __init__(self, snapshot: Snapshot, chosen: Subset | None) -> None:
        self._snapshot, self._chosen, self.count = snapshot, chosen, len(snapshot)
        self._recent_files = lru_cache(_REMEMBERED_SAMPLES)(partial(_files_of, snapshot))

    def has(self, number: int) -> bool:
        return self._chosen is None or self._chosen.position_of(number) is not None

    def has_any(self, numbers: range) -> bool:
        return self._chosen is None or bool(self._chosen.holds(np.array(numbers)).any())

    def directory(self, number: int, mtime: int) -> Directory:
        members, directory = self._snapshot.members, FixedDirectory(mtime)
        for at, (path, value, file) in enumerate(self._recent_files(number)):
            node: Node
            if file is None:
                node = FixedDirectory(mtime)
            elif place := members.place_of(value):
                stored = StoredFile(members, place, value.size, mtime)
                node = stored if file is value else DerivedFile(stored, file.size, file.read)
            else:
                # A reader gave the value, so it may be in memory, and a mount keeps many nodes.
                shard, row = (int(n[0]) for n in self._snapshot.place(np.array([number])))
                is_held = file.size <= _LARGEST_HELD
                read = file.read if is_held else partial(self._read_again, number, at)
                node = DerivedFile(StoredFile(members, (shard, row, 0), 0, mtime), file.size, read)
            directory.add(path, node)
        return directory

    def _read_again(self, number: int, at: int, offset: int, size: int) -> bytes:
        file = self._recent_files(number)[at][2]
        assert file
        return file.read(offset, size)


def _files_of(snapshot: Snapshot, number: int) -> list[tuple[list[str], Any, Content | None]]:
    """The path, stored value and content of each of a sample's files. A folder has no content."""
    (sample,) = snapshot.read_lazily(np.array([number])).samples()
    found: list[tuple[list[str], Any, Content | None]] = []
    for field, value in sample:
        if field.path:
            *folders, name = _file_names(field)
            files = {"": None} if field.is_branch else StoredValue(field, value).files()
            found += [([*folders, name + ending], value, file) for ending, file in files.items()]
    return found


def _file_names(field: Field) -> Iterator[str]:
    keys = list(map(str, field.path))
    for key in keys[0].split("/") if field.slashes_nest and len(keys) == 1 else keys:
        is_usable = key.strip(".") and "/" not in key and "\0" not in key
        yield key if is_usable and field.is_flat else escape_key(key)


class _Sample(Directory):
    """It is read only when it is looked into."""

    def __init__(self, samples: _Samples, number: int, mtime: int) -> None:
        super().__init__(mtime)
        self._samples, self._number = samples, number

    def child(self, name: str) -> Node | None:
        return self._content.child(name)

    def children(self) -> Entries:
        return self._content.children()

    @cached_property
    def _content(self) -> Directory:
        return self._samples.directory(self._number, self.mtime)


class _Rows(Directory):
    """Samples named by number. The one named n is sample `base + n`."""

    def __init__(self, samples: _Samples, names: range, base: int, mtime: int) -> None:
        super().__init__(mtime)
        self._samples, self.names, self._base = samples, names, base

    def child(self, name: str) -> Node | None:
        number = numbered(name, self.names)
        return None if number is None else self._sample(self._base + number)

    def children(self) -> Entries:
        return ((str(n), sample) for n in self.names if (sample := self._sample(self._base + n)))

    def _sample(self, number: int) -> Node | None:
        return _Sample(self._samples, number, self.mtime) if self._samples.has(number) else None


class _Buckets(Directory):
    """The top of the `samples` view."""

    def __init__(self, samples: _Samples, mtime: int) -> None:
        super().__init__(mtime)
        self._samples, self._firsts = samples, range(0, samples.count, _BUCKET)

    def child(self, name: str) -> Node | None:
        first = numbered(name, self._firsts)
        return None if first is None else self._bucket(first)

    def children(self) -> Entries:
        return ((str(first), bucket) for first in self._firsts if (bucket := self._bucket(first)))

    def _bucket(self, first: int) -> Node | None:
        numbers = range(first, min(first + _BUCKET, self._samples.count))
        is_shown = self._samples.has_any(numbers)
        return _Rows(self._samples, numbers, 0, self.mtime) if is_shown else None


class _Overlay(Directory):
    """The top of the `merged` view when some shards are tables, whose rows clash by number."""

    def __init__(self, archives: Directory, tables: list[_Rows]) -> None:
        super().__init__(archives.mtime)
        self._archives, self._tables = archives, tables[::-1]
        self._rows = range(max(len(table.names) for table in tables))

    def child(self, name: str) -> Node | None:
        own = self._archives.child(name)
        row = numbered(name, self._rows)
        if row is None or isinstance(own, Directory):
            return own
        return next(filter(None, (table.child(name) for table in self._tables)), own)

    def children(self) -> Entries:
        for name, node in self._archives.children():
            if numbered(name, self._rows) is None:
                yield name, node
        for name in map(str, self._rows):
            if row := self.child(name):
                yield name, row
