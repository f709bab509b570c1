"""The tree as libfuse's callbacks, for both fusepy and mfusepy.

They take libfuse's own arguments. The bindings' conversions would cost more than the work, and
would list names alone, which leaves `ls -l` a round trip for every file. For the same reason there
is no `flush`, `release` or `getxattr`.
"""

import ctypes
import errno
import logging
import os
import threading
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from itertools import count, islice
from typing import Any

from indexer import TdfsError, to_bytes, to_text
from tdfs.mounting.tree import Tree
from tdfs.mounting.tree.nodes import (
    Directory,
    File,
    Node,
    PathError,
    Symlink,
    as_directory,
    child_of,
)

CALLBACKS = ("getattr", "readlink", "open", "read", "statfs", "opendir", "readdir", "releasedir")

LONGEST_NAME = 1024  # one longer would fail the kernel's whole listing
BLOCK = 512
FOREVER = 365 * 24 * 3600  # where a mount shows one build, the kernel may keep what it learns
_CACHED_STATUSES = 1024
_MOST_REMEMBERED = 65_536
_MOST_KEPT_THREADS = 1024
_READDIRPLUS_AUTO = 1 << 14
_FILL_ATTRIBUTES = 2
_Buffer = ctypes.c_char * (1 << 30)  # laid over libfuse's own: twice as fast as `ctypes.memmove`

_log = logging.getLogger("tdfs.mount")
_thread = threading.local()
_kept_threads = count()


def answering(callback: Callable[..., int | None]) -> Callable[..., int | None]:
    """Returns errors as errno. Left alone, the bindings would say EINVAL for most of them."""

    def answer(*arguments: Any) -> int | None:
        if not hasattr(_thread, "is_kept"):
            _keep_thread_state()
        try:
            return callback(*arguments)
        except Exception as error:  # noqa: BLE001  (the daemon must live on)
            return -errno_of(error, callback.__name__)

    return answer


def errno_of(error: Exception, operation: str) -> int:
    """The one place where errors become errno. The cause of an EIO goes to the log."""
    if isinstance(error, PathError):
        return error.errno or errno.EIO
    if isinstance(error, TdfsError):
        _log.error("%s", error)
    else:
        _log.error("unexpected error in %s", operation, exc_info=error)
    return errno.EIO


def as_file(node: Node) -> File:
    if not isinstance(node, File):
        raise PathError(errno.EACCES, "not a regular file")
    return node


def read_exactly(file: File, path: bytes, offset: int, size: int) -> bytes:
    """As far as the file goes. The kernel would take anything shorter for its end."""
    size = min(size, file.size - offset)
    if size <= 0:
        return b""
    data = file.read(offset, size)
    if len(data) != size:
        raise TdfsError(f"{to_text(path)}: read {len(data)} bytes in place of {size}")
    return data


def blocks_in(size: int) -> int:
    return -(-size // BLOCK)


def _keep_thread_state() -> None:
    """Python makes and destroys a thread state for each call from libfuse, unless one is held.

    A state outlives its thread, and libfuse starts new threads now and then, hence the bound.
    """
    if next(_kept_threads) < _MOST_KEPT_THREADS:
        ctypes.pythonapi.PyGILState_Ensure()
        _thread.is_kept = True


class Operations:
    """A method for each of `CALLBACKS`.

    `stat_type` is the binding's `struct stat`, and `info` a pointer to `fuse_file_info`.
    """

    use_ns = True  # or the bindings warn

    def __init__(self, tree: Tree, stat_type: Any, on_ready: Callable[[], None]) -> None:
        self._tree, self._stat_type, self._on_ready = tree, stat_type, on_ready
        self._shared_status = lru_cache(_CACHED_STATUSES)(self._new_status)
        self._handles = count(1)
        self._cursors: dict[int, ListingCursor] = {}

    @cached_property
    def _paths(self) -> "Paths":
        return Paths(self._tree.top)

    def init(self, connection: Any) -> None:
        self._on_ready()

    def init_with_config(self, connection: Any, config: Any) -> None:
        """mfusepy's. Asks for attributes to go with every page of a listing, not only the first."""
        connection.want &= ~_READDIRPLUS_AUTO
        self._on_ready()

    def getattr(self, path: bytes, status: Any, info: Any = None) -> None:
        status[0] = self._status(self._paths[path])

    def readlink(self, path: bytes, buffer: Any, size: int) -> None:
        node = self._paths[path]
        if not isinstance(node, Symlink):
            raise PathError(errno.EINVAL, "not a symbolic link")
        text = to_bytes(node.text)[: size - 1]
        ctypes.memmove(buffer, text + b"\0", len(text) + 1)

    def open(self, path: bytes, info: Any) -> None:
        as_file(self._paths[path]).open()

    def read(self, path: bytes, buffer: Any, size: int, offset: int, info: Any) -> int:
        data = read_exactly(as_file(self._paths[path]), path, offset, size)
        _Buffer.from_address(ctypes.addressof(buffer.contents)).raw = data
        return len(data)

    def statfs(self, path: bytes, status: Any) -> None:
        limits = status.contents
        limits.f_bsize, limits.f_frsize, limits.f_namemax = BLOCK, BLOCK, LONGEST_NAME
        limits.f_blocks = blocks_in(self._tree.size)

    def opendir(self, path: bytes, info: Any) -> None:
        info.contents.fh = next(self._handles)

    def releasedir(self, path: bytes, info: Any) -> None:
        self._cursors.pop(info.contents.fh, None)

    def readdir(
        self, path: bytes, buffer: Any, add: Any, offset: int, info: Any, *libfuse3_flags: int
    ) -> None:
        cursor = self._cursors.pop(info.contents.fh, None)
        if cursor is None or cursor.position != offset:
            cursor = ListingCursor(self._paths.listing(path), offset)
        flags = [_FILL_ATTRIBUTES] if libfuse3_flags else []
        cursor.fill(
            lambda name, node, after: not add(buffer, name, self._status(node), after, *flags)
        )
        self._cursors[info.contents.fh] = cursor

    def _status(self, node: Node) -> Any:
        status = self._stat_type.from_buffer_copy(self._shared_status(node.mode, node.mtime))
        status.st_size, status.st_blocks = node.size, -(-node.size // BLOCK)
        return status

    def _new_status(self, mode: int, mtime: int) -> bytes:
        # For a directory, one link tells `find` that the count is unknown.
        status = self._stat_type(st_mode=mode, st_nlink=1, st_uid=os.getuid(), st_gid=os.getgid())
        status.st_mtimespec.tv_sec = status.st_ctimespec.tv_sec = status.st_atimespec.tv_sec = mtime
        return bytes(status)


class ListingCursor:
    """A listing that the kernel takes a page at a time."""

    def __init__(self, entries: Iterator[tuple[bytes, Node]], position: int) -> None:
        self._entries, self.position = islice(entries, position, None), position
        self._refused: tuple[bytes, Node] | None = None  # the entry that did not fit the last page

    def fill(self, add: Callable[[bytes, Node, int], bool]) -> None:
        """Gives `add` each entry with the position of the next, until it says that it is full."""
        position, self.position = self.position, -1  # after an error, it fits no offset
        entry = self._refused or next(self._entries, None)
        while entry and add(entry[0], entry[1], position + 1):
            entry, position = next(self._entries, None), position + 1
        self.position, self._refused = position, entry


class Paths(dict[bytes, Node]):
    """Nodes by path. Recent ones are kept, since libfuse names a file by its path in every call."""

    def __init__(self, top: Directory) -> None:
        super().__init__()
        self._top = top

    def __missing__(self, path: bytes) -> Node:
        names, known = [], path
        while (node := self._top if known == b"/" else self.get(known)) is None:
            names.append(known.rpartition(b"/")[2])
            known = _parent_of(known)
        for name in reversed(names):
            node, known = child_of(node, to_text(name)), known.rstrip(b"/") + b"/" + name
            self._make_room()
            self[known] = node
        return node

    def entries(self, path: bytes) -> Iterator[tuple[bytes, Node]]:
        yield b".", self[path]
        yield b"..", self[_parent_of(path)]
        prefix = path.rstrip(b"/") + b"/"
        for text, node in as_directory(self[path]).children():
            name = to_bytes(text)
            self._make_room()
            self[prefix + name] = node
            yield name, node

    def listing(self, path: bytes) -> Iterator[tuple[bytes, Node]]:
        """The entries that the kernel can take."""
        for entry in self.entries(path):
            if len(entry[0]) <= LONGEST_NAME:
                yield entry
            else:
                _log.warning("%s: a name is too long for FUSE; `tdfs ls` shows it", to_text(path))

    def _make_room(self) -> None:
        if len(self) >= _MOST_REMEMBERED:
            self.clear()


def _parent_of(path: bytes) -> bytes:
    return path.rpartition(b"/")[0] or b"/"
