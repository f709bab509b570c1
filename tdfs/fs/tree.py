"""Finding nodes by path, with the errors that a file system would give."""

import errno
import os

from tdfs.fs.nodes import Directory, Node, Symlink

_MOST_LINK_HOPS = 40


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
                    raise _error(errno.ELOOP)
                trail = [node.shard_top]
                pending += [*node.path.split("/")[:-1], *node.text.split("/")][::-1]
    return trail[-1]


def child_of(parent: Node, name: str) -> Node:
    node = as_directory(parent).child(name)
    if node is None:
        raise _error(errno.ENOENT)
    return node


def as_directory(node: Node) -> Directory:
    if not isinstance(node, Directory):
        raise _error(errno.ENOTDIR)
    return node


def _error(code: int) -> PathError:
    return PathError(code, os.strerror(code))
