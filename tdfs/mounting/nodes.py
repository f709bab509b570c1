"""What the tree is made of, and finding a node by its path."""

import errno
import os
import stat
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import TypeAlias

from indexer import Members

Entries: TypeAlias = Iterator[tuple[str, "Node"]]
Place: TypeAlias = tuple[int, int, int]  # a shard's number, a row, and an offset

DIRECTORY_MODE = stat.S_IFDIR | 0o755
FILE_MODE = stat.S_IFREG | 0o444

_MOST_LINK_HOPS = 40


class Node:
    """By itself, something with no content: a device or a FIFO."""

    __slots__ = ("mode", "mtime", "size")

    def __init__(self, mode: int, size: int, mtime: int) -> None:
        self.mode, self.size, self.mtime = mode, size, mtime

    def version(self) -> int:
        """The same for a path in two builds only if it holds the same in both."""
        return hash((self.mode, self.size, self.mtime))


class File(Node):
    """A node with bytes to read."""

    __slots__ = ()

    is_cached = True  # whether the kernel may keep its pages
    place: Place | None = None  # of its bytes, unless they are generated

    def open(self) -> None:
        """Raise unless the shard still holds this file."""

    @abstractmethod
    def read(self, offset: int, size: int) -> bytes:
        """A range that lies within the file."""


class StoredFile(File):
    """A span of a shard."""

    __slots__ = ("_members", "place")  # a mount holds many
    place: Place

    def __init__(
        self, members: Members, place: Place, size: int, mtime: int, mode: int = FILE_MODE
    ) -> None:
        self.mode, self.size, self.mtime = mode, size, mtime
        self._members, self.place = members, place

    def open(self) -> None:
        self._members.check(self.place, self.size)

    def read(self, offset: int, size: int) -> bytes:
        return self._members.read(self.place, offset, size)

    def version(self) -> int:
        shard, row, offset = self.place
        return hash((self._members.version(shard), row, offset, self.size, self.mode, self.mtime))


class DerivedFile(File):
    """What a decoder makes of a stored value, such as a tensor behind a `.npy` header."""

    __slots__ = ("_read", "_source")

    def __init__(self, source: File, size: int, read: Callable[[int, int], bytes]) -> None:
        super().__init__(FILE_MODE, size, source.mtime)
        self._source, self._read = source, read

    def open(self) -> None:
        self._source.open()

    def read(self, offset: int, size: int) -> bytes:
        return self._read(offset, size)

    def version(self) -> int:
        return hash((self._source.version(), self.size))


class Directory(Node):
    """A node with named children, which are made when they are asked for."""

    def __init__(self, mtime: int, mode: int = DIRECTORY_MODE) -> None:
        super().__init__(mode, 0, mtime)

    def version(self) -> int:
        return 0  # it stays the same directory as its entries come and go

    @abstractmethod
    def child(self, name: str) -> Node | None: ...

    @abstractmethod
    def children(self) -> Entries:
        """Always in the same order, and never all in memory at once."""


class FixedDirectory(Directory):
    """A directory small enough to hold."""

    def __init__(self, mtime: int) -> None:
        super().__init__(mtime)
        self._entries: dict[str, Node] = {}

    def add(self, path: list[str], node: Node) -> None:
        """Makes the directories on the way. An entry that is already there stays."""
        directory: Node = self
        for position, name in enumerate(path, 1):
            if isinstance(directory, FixedDirectory):
                entry = node if position == len(path) else FixedDirectory(self.mtime)
                directory = directory._entries.setdefault(name, entry)

    def child(self, name: str) -> Node | None:
        return self._entries.get(name)

    def children(self) -> Entries:
        return iter(self._entries.items())


class Symlink(Node):
    """A link at `path` in a shard, whose `text` is followed from the top of that shard."""

    def __init__(self, text: str, size: int, mtime: int, path: str, shard_top: Directory) -> None:
        super().__init__(stat.S_IFLNK | 0o777, size, mtime)
        self.text, self.path, self.shard_top = text, path, shard_top

    def version(self) -> int:
        return hash((self.text, self.mtime))


def numbered(name: str, allowed: range) -> int | None:
    """The number that a directory entry is named after, if it is one of these."""
    is_canonical = name.isascii() and name.isdigit() and len(name) < 20 and str(int(name)) == name
    return int(name) if is_canonical and int(name) in allowed else None


class PathError(OSError):
    """What a file system would say of a path that leads nowhere, or to the wrong kind of node."""


def resolve(top: Directory, path: str, *, follow_last: bool = True) -> Node:
    """For a path as people type it. Symbolic links are followed within their shard."""
    trail: list[Node] = [top]
    pending = path.split("/")[::-1]
    hops = 0
    while pending:
        name = pending.pop()
        if name == "..":
            if len(trail) == 1:
                cause = "Leads out of its shard" if hops else "Not in the tree"
                raise PathError(errno.ENOENT, cause)
            trail.pop()
        elif name not in ("", "."):
            trail.append(node := child_of(trail[-1], name))
            if isinstance(node, Symlink) and (pending or follow_last):
                hops += 1
                if node.text.startswith("/"):
                    raise PathError(errno.ENOENT, "Leads out of its shard")
                if hops > _MOST_LINK_HOPS:
                    raise path_error(errno.ELOOP)
                trail = [node.shard_top]
                pending += [*node.path.split("/")[:-1], *node.text.split("/")][::-1]
    return trail[-1]


def child_of(parent: Node, name: str) -> Node:
    node = as_directory(parent).child(name)
    if node is None:
        raise path_error(errno.ENOENT)
    return node


def as_directory(node: Node) -> Directory:
    if not isinstance(node, Directory):
        raise path_error(errno.ENOTDIR)
    return node


def path_error(code: int) -> PathError:
    return PathError(code, os.strerror(code))
