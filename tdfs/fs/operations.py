"""The tree as FUSE operations, for both fusepy and mfusepy.

Paths cross as Latin-1, the one encoding under which both bindings pass any bytes through.
There is no `flush`, `release` or `getxattr`: each would cost a round trip for every file.
"""

import ctypes
import errno
import functools
import logging
import os
import threading
from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import Any, ParamSpec, TypeVar

from indexer.errors import TdfsError
from indexer.names import to_bytes, to_text
from tdfs.fs.nodes import File, Node, Symlink
from tdfs.fs.tree import Tree

_P = ParamSpec("_P")
_R = TypeVar("_R")

_LONGEST_NAME = 1024  # one longer would fail the kernel's whole listing
_BLOCK = 512
_MOST_KEPT_THREADS = 1024
_READDIRPLUS_AUTO = 1 << 14

_log = logging.getLogger("tdfs.mount")


_thread = threading.local()
_kept_threads = count()


def _keep_thread_state() -> None:
    """Python makes and destroys a thread state for each call from libfuse, unless one is held.

    A state outlives its thread, and libfuse starts new threads now and then, hence the bound.
    """
    if next(_kept_threads) < _MOST_KEPT_THREADS:
        ctypes.pythonapi.PyGILState_Ensure()
        _thread.is_kept = True


def _answers(operation: Callable[_P, _R]) -> Callable[_P, _R]:
    """The one place where errors become errno. Left alone, the bindings would say EINVAL."""

    @functools.wraps(operation)
    def answer(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if not hasattr(_thread, "is_kept"):
            _keep_thread_state()
        try:
            return operation(*args, **kwargs)
        except TdfsError as error:
            _log.error("%s", error)
        except Exception as error:
            if isinstance(error, OSError) and error.errno:
                raise
            _log.exception("unexpected error in %s", operation.__name__)
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    return answer


class _Cursor:
    """A listing that the kernel takes a page at a time."""

    def __init__(self, entries: Iterator[tuple[bytes, Node]], position: int) -> None:
        self.entries, self.position = islice(entries, position, None), position
        self.refused: tuple[bytes, Node] | None = None  # the entry that did not fit the last page


class Operations:
    use_ns = True

    def __init__(self, tree: Tree, on_ready: Callable[[], None]) -> None:
        self._tree, self._on_ready = tree, on_ready
        self.uid, self.gid = os.getuid(), os.getgid()
        self._handles = count(1)
        self._cursors: dict[int, _Cursor] = {}

    def init(self, path: str) -> None:
        self._on_ready()

    def init_with_config(self, connection: Any, config: Any) -> None:
        # Send attributes with every page of a listing, not only the first.
        connection.want &= ~_READDIRPLUS_AUTO
        self._on_ready()

    @_answers
    def getattr(self, path: str, handle: int | None = None) -> dict[str, int]:
        node = self._tree.lookup(_text(path))
        nanoseconds = node.mtime * 10**9
        return {
            "st_mode": node.mode,
            "st_size": node.size,
            "st_blocks": -(-node.size // _BLOCK),
            "st_nlink": 1,  # for a directory, this tells `find` that the count is unknown
            "st_uid": self.uid,
            "st_gid": self.gid,
            "st_mtime": nanoseconds,
            "st_ctime": nanoseconds,
            "st_atime": nanoseconds,
        }

    @_answers
    def readlink(self, path: str) -> str:
        node = self._tree.lookup(_text(path))
        if not isinstance(node, Symlink):
            raise OSError(errno.EINVAL, "not a symbolic link")
        return to_bytes(node.text).decode("latin-1")

    @_answers
    def open(self, path: str, flags: int) -> int:
        self._file(path).open()
        return 0

    @_answers
    def read(self, path: str, size: int, offset: int, handle: int) -> bytes:
        file = self._file(path)
        return file.read(offset, min(size, file.size - offset)) if offset < file.size else b""

    def statfs(self, path: str) -> dict[str, int]:
        return {"f_bsize": _BLOCK, "f_frsize": _BLOCK, "f_namemax": _LONGEST_NAME}

    def opendir(self, path: str) -> int:
        return next(self._handles)

    def releasedir(self, path: str, handle: int) -> int:
        self._cursors.pop(handle, None)
        return 0

    @_answers
    def readdir(self, path: str, handle: int) -> list[tuple[str, dict[str, int], int]]:
        """The whole listing, as libfuse 2 wants it."""
        return [
            (name.decode("latin-1"), {"st_mode": node.mode}, 0)
            for name, node in self._entries(path)
        ]

    @_answers
    def read_page(
        self, path: str, handle: int, offset: int, add: Callable[[bytes, Node, int], bool]
    ) -> None:
        """Give `add` each entry from `offset`, with the offset of the next, until it refuses."""
        cursor = self._cursors.pop(handle, None)
        if cursor is None or cursor.position != offset:
            cursor = _Cursor(self._entries(path), offset)
        entry = cursor.refused or next(cursor.entries, None)
        while entry and add(*entry, cursor.position + 1):
            cursor.position += 1
            entry = next(cursor.entries, None)
        cursor.refused = entry
        self._cursors[handle] = cursor

    def _entries(self, path: str) -> Iterator[tuple[bytes, Node]]:
        path = _text(path)
        yield b".", self._tree.lookup(path)
        yield b"..", self._tree.lookup(path.rpartition("/")[0] or "/")
        for name, node in self._tree.entries(path):
            raw = to_bytes(name)
            if len(raw) <= _LONGEST_NAME:
                yield raw, node
            else:
                _log.warning("%s: a name is too long for FUSE; `tdfs ls` shows it", path)

    def _file(self, path: str) -> File:
        node = self._tree.lookup(_text(path))
        if not isinstance(node, File):
            raise OSError(errno.EACCES, "not a regular file")
        return node


def _text(path: str) -> str:
    return path if path.isascii() else to_text(path.encode("latin-1"))
