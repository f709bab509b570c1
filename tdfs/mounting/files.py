"""A tree as a mount asks about it: by the bytes of a path, with errors as errno."""

import errno
import logging
from collections.abc import Iterator

from indexer.errors import TdfsError
from indexer.names import to_bytes, to_text
from tdfs.mounting.nodes import (
    Directory,
    File,
    Node,
    PathError,
    Symlink,
    as_directory,
    child_of,
    path_error,
)

LONGEST_NAME = 1024  # one longer would fail the kernel's whole listing
BLOCK = 512
FOREVER = 365 * 24 * 3600  # where a mount shows one build, the kernel may keep what it learns
_MOST_REMEMBERED = 65_536

log = logging.getLogger("tdfs.mount")


class Files(dict[bytes, Node]):
    """The nodes of one tree by path, of which the recent ones are kept.

    Attributes:
        size: What `df` shows.
    """

    def __init__(self, top: Directory, size: int = 0) -> None:
        super().__init__()
        self._top, self.size = top, size

    def __missing__(self, path: bytes) -> Node:
        names, known = [], path
        while (node := self._top if known == b"/" else self.get(known)) is None:
            names.append(known.rpartition(b"/")[2])
            known = _parent_of(known)
        for name in reversed(names):
            node, known = child_of(node, to_text(name)), joined(known, name)
            self._keep(known, node)
        return node

    def listing(self, path: bytes) -> Iterator[tuple[bytes, Node]]:
        """The entries that the kernel can take."""
        yield b".", self[path]
        yield b"..", self[_parent_of(path)]
        prefix = joined(path, b"")
        for text, node in as_directory(self[path]).children():
            if len(name := to_bytes(text)) <= LONGEST_NAME:
                self._keep(prefix + name, node)
                yield name, node
            else:
                log.warning("%s: a name is too long for FUSE; `tdfs ls` shows it", to_text(path))

    def _keep(self, path: bytes, node: Node) -> None:
        if len(self) >= _MOST_REMEMBERED:
            self.clear()
        self[path] = node


def as_file(node: Node) -> File:
    if not isinstance(node, File):
        raise path_error(errno.EACCES)
    return node


def link_text(node: Node) -> bytes:
    if not isinstance(node, Symlink):
        raise path_error(errno.EINVAL)
    return to_bytes(node.text)


def read_exactly(file: File, path: bytes, offset: int, size: int) -> bytes:
    """As far as the file goes. The kernel would take anything shorter for its end."""
    size = min(size, file.size - offset)
    if size <= 0:
        return b""
    data = file.read(offset, size)
    if len(data) != size:
        raise TdfsError(f"{to_text(path)}: read {len(data)} bytes in place of {size}")
    return data


def errno_of(error: Exception, operation: str) -> int:
    """The one place where errors become errno. The cause of an EIO goes to the log."""
    if isinstance(error, PathError):
        return error.errno or errno.EIO
    if isinstance(error, TdfsError):
        log.error("%s", error)
    else:
        log.error("unexpected error in %s", operation, exc_info=error)
    return errno.EIO


def blocks_in(size: int) -> int:
    return -(-size // BLOCK)


def joined(folder: bytes, name: bytes) -> bytes:
    return folder.rstrip(b"/") + b"/" + name


def _parent_of(path: bytes) -> bytes:
    return path.rpartition(b"/")[0] or b"/"
