"""Serving a tree that is replaced while it is mounted.

libfuse's path interface has one inode for each path. A file that is open and its successor would
then share the kernel's pages and size, and each would be given the other's bytes. So a watching
mount has libfuse only to mount, and answers the kernel itself.
"""

import errno
import os
import time
from contextlib import suppress
from itertools import count

from indexer import to_bytes
from tdfs.mounting.fuse import protocol
from tdfs.mounting.fuse.inodes import Inodes
from tdfs.mounting.fuse.operations import ListingCursor, Paths, as_file, read_exactly
from tdfs.mounting.fuse.protocol import Message
from tdfs.mounting.fuse.server import Server
from tdfs.mounting.tree import Tree
from tdfs.mounting.tree.nodes import Directory, File, Node, PathError, Symlink

_MOST_CACHE_SECONDS = 1.0


class _Shown:
    """The tree of one build, and how long the kernel may cache what it learns of that."""

    def __init__(self, tree: Tree, cache_seconds: float) -> None:
        self.paths, self.size, self.cache_seconds = Paths(tree.top), tree.size, cache_seconds


class _Listing:
    """An open directory, which stays with one build until it is rewound."""

    def __init__(self, shown: _Shown, path: bytes) -> None:
        self.shown, self.path = shown, path
        self.cursor = ListingCursor(shown.paths.listing(path), 0)


class LiveTree(Server):
    """A method for each `Operation`. Only open files and listings keep an old build alive."""

    def __init__(self, tree: Tree, watch_seconds: float) -> None:
        super().__init__()
        self._cache_seconds = min(watch_seconds, _MOST_CACHE_SECONDS)
        self._shown, self._inodes = _Shown(tree, self._cache_seconds), Inodes(tree.top)
        self._handles = count(1)
        self._files: dict[int, File] = {}
        self._listings: dict[int, _Listing] = {}

    def show(self, tree: Tree) -> None:
        """First lets the names that the kernel has cached expire, so that all change at once."""
        self._shown.cache_seconds = 0
        time.sleep(self._cache_seconds)
        self._shown = _Shown(tree, self._cache_seconds)

    def lookup(self, message: Message) -> bytes:
        shown = self._shown
        path = _join(self._inodes[message.inode].path, message.body.rstrip(b"\0"))
        node = shown.paths[path]
        return protocol.entry(self._inodes.look_up(path, node), node, shown.cache_seconds)

    def forget(self, message: Message) -> None:
        self._inodes.forget(message.inode, message.number)

    def batch_forget(self, message: Message) -> None:
        for inode, lookups in message.forgotten:
            self._inodes.forget(inode, lookups)

    def getattr(self, message: Message) -> bytes:
        shown = self._shown
        node = self._current(shown, message.inode) or self._inodes[message.inode]
        return protocol.attributes(message.inode, node, shown.cache_seconds)

    def readlink(self, message: Message) -> bytes:
        node = self._current(self._shown, message.inode)
        if not isinstance(node, Symlink):
            raise _superseded()
        return to_bytes(node.text)

    def open(self, message: Message) -> bytes:
        node = self._current(self._shown, message.inode)
        if node is None:
            raise _superseded()
        file, handle = as_file(node), next(self._handles)
        file.open()
        self._files[handle] = file
        return protocol.opened(handle, protocol.KEEP_CACHE)

    def read(self, message: Message) -> bytes:
        handle, offset, size = message.span
        return read_exactly(self._files[handle], self._inodes[message.inode].path, offset, size)

    def release(self, message: Message) -> bytes:
        del self._files[message.number]
        return b""

    def statfs(self, message: Message) -> bytes:
        return protocol.usage(self._shown.size)

    def opendir(self, message: Message) -> bytes:
        shown, handle = self._shown, next(self._handles)
        if not isinstance(self._current(shown, message.inode), Directory):
            raise _superseded()
        self._listings[handle] = _Listing(shown, self._inodes[message.inode].path)
        return protocol.opened(handle)

    def readdirplus(self, message: Message) -> bytes:
        handle, offset, size = message.span
        listing = self._listings[handle]
        if offset == 0:
            listing = self._listings[handle] = _Listing(self._shown, listing.path)
        elif offset != listing.cursor.position:
            listing.cursor = ListingCursor(listing.shown.paths.listing(listing.path), offset)
        page = bytearray()

        def add(name: bytes, node: Node, next_offset: int) -> bool:
            if len(page) + protocol.listed_size(name) > size:
                return False
            is_child = name not in (b".", b"..")
            inode = self._inodes.look_up(_join(listing.path, name), node) if is_child else 0
            page.extend(
                protocol.listed(name, inode, node, listing.shown.cache_seconds, next_offset)
            )
            return True

        listing.cursor.fill(add)
        return bytes(page)

    def releasedir(self, message: Message) -> bytes:
        del self._listings[message.number]
        return b""

    def _current(self, shown: _Shown, number: int) -> Node | None:
        """None if the inode's path is gone from this build, or means something else in it."""
        inode = self._inodes[number]
        with suppress(PathError):
            node = shown.paths[inode.path]
            if inode.stands_for(node):
                return node
        return None


def _superseded() -> PathError:
    """On ESTALE the kernel looks the path up again, and the caller sees no error."""
    return PathError(errno.ESTALE, os.strerror(errno.ESTALE))


def _join(folder: bytes, name: bytes) -> bytes:
    return folder.rstrip(b"/") + b"/" + name
