"""Finding nodes by path."""

import errno
import os

from indexer.reading.catalog import Catalog
from tdfs.fs.nodes import Directory, Entries, Node, Symlink
from tdfs.fs.views import View, top_of

_REMEMBERED_NODES = 65_536
_MOST_LINK_HOPS = 40


class PathError(OSError):
    """What a file system would say of a path that leads nowhere, or to the wrong kind of node."""


class Tree:
    def __init__(self, catalog: Catalog, view: View) -> None:
        self._top = top_of(catalog, view)
        self._recent: dict[str, Node] = {}

    def lookup(self, path: str) -> Node:
        """For a path as the kernel gives it: absolute, tidy, and through no symbolic link."""
        node = self._recent.get(path)
        if node is None:
            if path == "/":
                return self._top
            parent, _, name = path.rpartition("/")
            node = _child(self.lookup(parent or "/"), name)
            self._remember(path, node)
        return node

    def entries(self, path: str) -> Entries:
        """Remembers them, because a listing is usually followed by a look at each entry."""
        prefix = path.rstrip("/") + "/"
        for name, node in _directory(self.lookup(path)).children():
            self._remember(prefix + name, node)
            yield name, node

    def resolve(self, path: str, *, follow_last: bool = True) -> Node:
        """For a path as people type it. Symbolic links are followed within their shard."""
        trail: list[Node] = [self._top]
        pending = path.split("/")[::-1]
        hops = 0
        while pending:
            name = pending.pop()
            if name == "..":
                if len(trail) == 1:
                    raise PathError(
                        errno.ENOENT, "Leads out of its shard" if hops else "Not in the tree"
                    )
                trail.pop()
            elif name not in ("", "."):
                trail.append(node := _child(trail[-1], name))
                if isinstance(node, Symlink) and (pending or follow_last):
                    hops += 1
                    if node.text.startswith("/"):
                        raise PathError(errno.ENOENT, "Leads out of its shard")
                    if hops > _MOST_LINK_HOPS:
                        raise _error(errno.ELOOP)
                    trail = [node.shard_top]
                    pending += [*node.path.split("/")[:-1], *node.text.split("/")][::-1]
        return trail[-1]

    def _remember(self, path: str, node: Node) -> None:
        if len(self._recent) >= _REMEMBERED_NODES:
            self._recent = {}
        self._recent[path] = node


def _child(parent: Node, name: str) -> Node:
    node = _directory(parent).child(name)
    if node is None:
        raise _error(errno.ENOENT)
    return node


def _directory(node: Node) -> Directory:
    if not isinstance(node, Directory):
        raise _error(errno.ENOTDIR)
    return node


def _error(code: int) -> PathError:
    return PathError(code, os.strerror(code))
