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
from functools import lru_cache
from itertools import count, islice
from typing import Any

from indexer import TdfsError, to_bytes, to_text
from tdfs.tree.nodes import Directory, File, Node, PathError, Symlink, as_directory, child_of

CALLBACKS = ("getattr", "readlink", "open", "read", "statfs", "opendir", "readdir", "releasedir")

_LONGEST_NAME = 1024  # one longer would fail the kernel's whole listing
_BLOCK = 512
_CACHED_STATUSES = 1024
_MOST_REMEMBERED = 65_536
_MOST_KEPT_THREADS = 1024
_READDIRPLUS_AUTO = 1 << 14
_FILL_ATTRIBUTES = 2
_Buffer = ctypes.c_char * (1 << 30)  # laid over libfuse's own: twice as fast as `ctypes.memmove`

_log = logging.getLogger("tdfs.mount")
_thread = threading.local()
_kept_threads = count()


def answer(callback: Callable[..., int | None], *arguments: Any) -> int:
    """The one place where errors become errno. Left alone, the bindings would say EINVAL."""
    if not hasattr(_thread, "is_kept"):
        _keep_thread_state()
    try:
        return callback(*arguments) or 0
    except PathError as error:
        return -(error.errno or errno.EIO)
    except TdfsError as error:
        _log.error("%s", error)
    except Exception:  # noqa: BLE001  (the daemon must live on)
        _log.exception("unexpected error in %s", callback.__name__)
    return -errno.EIO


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

    def __init__(self, top: Directory, stat_type: Any, on_ready: Callable[[], None]) -> None:
        self._paths, self._stat_type, self._on_ready = Paths(top), stat_type, on_ready
        self._shared_status = lru_cache(_CACHED_STATUSES)(self._new_status)
        self._handles = count(1)
        self._cursors: dict[int, _ListingCursor] = {}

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
        self._file(path).open()

    def read(self, path: bytes, buffer: Any, size: int, offset: int, info: Any) -> int:
        file = self._file(path)
        size = min(size, file.size - offset)
        if size <= 0:
            return 0
        data = file.read(offset, size)
        if len(data) != size:
            raise TdfsError(f"{to_text(path)}: read {len(data)} bytes in place of {size}")
        _Buffer.from_address(ctypes.addressof(buffer.contents)).raw = data
        return size

    def statfs(self, path: bytes, status: Any) -> None:
        limits = status.contents
        limits.f_bsize, limits.f_frsize, limits.f_namemax = _BLOCK, _BLOCK, _LONGEST_NAME

    def opendir(self, path: bytes, info: Any) -> None:
        info.contents.fh = next(self._handles)

    def releasedir(self, path: bytes, info: Any) -> None:
        self._cursors.pop(info.contents.fh, None)

    def readdir(
        self, path: bytes, buffer: Any, add: Any, offset: int, info: Any, *libfuse3_flags: int
    ) -> None:
        """Gives `add` each entry from `offset`, with the offset of the next, until it is full."""
        cursor = self._cursors.pop(info.contents.fh, None)
        if cursor is None or cursor.position != offset:
            cursor = _ListingCursor(self._entries(path), offset)
        flags = [_FILL_ATTRIBUTES] if libfuse3_flags else []
        entry = cursor.refused or next(cursor.entries, None)
        while entry and not add(buffer, entry[0], self._status(entry[1]), offset + 1, *flags):
            entry, offset = next(cursor.entries, None), offset + 1
        cursor.position, cursor.refused = offset, entry
        self._cursors[info.contents.fh] = cursor

    def _status(self, node: Node) -> Any:
        status = self._stat_type.from_buffer_copy(self._shared_status(node.mode, node.mtime))
        status.st_size, status.st_blocks = node.size, -(-node.size // _BLOCK)
        return status

    def _new_status(self, mode: int, mtime: int) -> bytes:
        # For a directory, one link tells `find` that the count is unknown.
        status = self._stat_type(st_mode=mode, st_nlink=1, st_uid=os.getuid(), st_gid=os.getgid())
        status.st_mtimespec.tv_sec = status.st_ctimespec.tv_sec = status.st_atimespec.tv_sec = mtime
        return bytes(status)

    def _entries(self, path: bytes) -> Iterator[tuple[bytes, Node]]:
        for entry in self._paths.entries(path):
            if len(entry[0]) <= _LONGEST_NAME:
                yield entry
            else:
                _log.warning("%s: a name is too long for FUSE; `tdfs ls` shows it", to_text(path))

    def _file(self, path: bytes) -> File:
        node = self._paths[path]
        if not isinstance(node, File):
            raise PathError(errno.EACCES, "not a regular file")
        return node


class _ListingCursor:
    """A listing that the kernel takes a page at a time."""

    def __init__(self, entries: Iterator[tuple[bytes, Node]], position: int) -> None:
        self.entries, self.position = islice(entries, position, None), position
        self.refused: tuple[bytes, Node] | None = None  # the entry that did not fit the last page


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

    def _make_room(self) -> None:
        if len(self) >= _MOST_REMEMBERED:
            self.clear()


def _parent_of(path: bytes) -> bytes:
    return path.rpartition(b"/")[0] or b"/"
