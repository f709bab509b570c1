"""Inode numbers for a tree that changes."""

import threading
from itertools import count

from tdfs.mounting.fuse.protocol import ROOT
from tdfs.mounting.tree.nodes import Node


class Inode(Node):
    """One version of one path, as the kernel knows it. It holds on to no build."""

    __slots__ = ("key", "lookups")

    def __init__(self, key: tuple[bytes, int], node: Node) -> None:
        super().__init__(node.mode, node.size, node.mtime)
        self.key, self.lookups = key, 0

    @property
    def path(self) -> bytes:
        return self.key[0]

    def stands_for(self, node: Node) -> bool:
        return self.key[1] == node.version()


class Inodes:
    """The kernel caches pages and sizes by inode, so a path with new content gets a new number.

    No number is used twice, and each is kept until the kernel forgets it.
    """

    def __init__(self, top: Node) -> None:
        self._lock, self._unused = threading.Lock(), count(ROOT + 1)
        self._inodes = {ROOT: Inode((b"/", top.version()), top)}
        self._numbers: dict[tuple[bytes, int], int] = {}

    def __getitem__(self, number: int) -> Inode:
        return self._inodes[number]

    def look_up(self, path: bytes, node: Node) -> int:
        key = path, node.version()
        with self._lock:
            number = self._numbers.get(key)
            if number is None:
                number = self._numbers[key] = next(self._unused)
                self._inodes[number] = Inode(key, node)
            self._inodes[number].lookups += 1
        return number

    def forget(self, number: int, lookups: int) -> None:
        with self._lock:
            inode = self._inodes[number]
            inode.lookups -= lookups
            if number != ROOT and not inode.lookups:
                del self._inodes[number], self._numbers[inode.key]
