"""Serving a plain mount with fusepy, which binds libfuse 2. `server` serves all others."""

import ctypes
import os
import threading
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

from tdfs.mounting.files import (
    BLOCK,
    FOREVER,
    LONGEST_NAME,
    Files,
    as_file,
    blocks_in,
    errno_of,
    link_text,
    read_exactly,
)
from tdfs.mounting.libfuse import Library, mount_options, refusal
from tdfs.mounting.nodes import Node

_ANY_BYTES = "latin-1"  # as fusepy's encoding, it lets any name through
_MOST_KEPT_THREADS = 1024  # a thread's state outlives it, and libfuse starts new ones now and then


def serve_with_fusepy(
    library: Library,
    files: Files,
    mountpoint: Path,
    on_ready: Callable[[], None],
    *,
    allow_other: bool,
) -> None:
    """Mounts with libfuse 2, and serves one tree until it is unmounted."""
    os.environ["FUSE_LIBRARY_PATH"] = library.path  # read when fusepy is imported
    import fuse

    class Binding(fuse.FUSE):  # type: ignore[misc]
        """Setting attributes one by one from a dict, as fusepy does, is a fifth of `ls -l`."""

        def fgetattr(self, path: bytes, status: Any, _: Any) -> None:  # its `getattr` calls this
            status[0] = status_of(self.operations("getattr", path.decode(_ANY_BYTES)))

        def readdir(self, path: bytes, buffer: Any, add: Any, *_: Any) -> None:
            for name, node in self.operations("readdir", path.decode(_ANY_BYTES)):
                if add(buffer, name, shared_status(node.mode, 0), 0):
                    break

    @lru_cache(1024)
    def shared_status(mode: int, mtime: int) -> Any:
        times = dict.fromkeys(["st_atimespec", "st_mtimespec", "st_ctimespec"], (mtime, 0))
        return fuse.c_stat(st_mode=mode, st_nlink=1, **times)

    def status_of(node: Node) -> Any:
        status = fuse.c_stat.from_buffer_copy(shared_status(node.mode, node.mtime))
        status.st_size, status.st_blocks = node.size, blocks_in(node.size)
        return status

    timeouts = dict.fromkeys(["entry_timeout", "attr_timeout", "negative_timeout"], FOREVER)
    options = mount_options(allow_other) | timeouts | {"kernel_cache": True, "foreground": True}
    options |= {"uid": os.getuid(), "gid": os.getgid()}
    path = os.fsencode(mountpoint).decode(_ANY_BYTES)
    try:
        Binding(_Operations(files, on_ready), path, encoding=_ANY_BYTES, **options)
    except RuntimeError:
        raise refusal(mountpoint) from None


class _Operations:
    """`Files` as fusepy's operations. Its base class would add a round trip to every `close`."""

    use_ns = True

    def __init__(self, files: Files, on_ready: Callable[[], None]) -> None:
        self._files, self._on_ready = files, on_ready
        self._thread, self._room_for_threads = threading.local(), _MOST_KEPT_THREADS

    def __call__(self, operation: str, path: str, *arguments: Any) -> Any:
        if not hasattr(self._thread, "is_kept") and self._room_for_threads > 0:
            # Or Python would make and destroy a thread state for each call from libfuse.
            ctypes.pythonapi.PyGILState_Ensure()
            self._thread.is_kept = True
            self._room_for_threads -= 1
        try:
            return getattr(self, operation)(path.encode(_ANY_BYTES), *arguments)
        except Exception as error:  # noqa: BLE001  (fusepy would say EINVAL for most)
            raise OSError(errno_of(error, operation), operation) from None

    def init(self, path: bytes) -> None:
        self._on_ready()

    def getattr(self, path: bytes) -> Node:
        return self._files[path]

    def readdir(self, path: bytes) -> list[tuple[bytes, Node]]:
        return list(self._files.listing(path))

    def readlink(self, path: bytes) -> str:
        return link_text(self._files[path]).decode(_ANY_BYTES)

    def open(self, path: bytes, flags: int) -> int:
        as_file(self._files[path]).open()
        return 0

    def read(self, path: bytes, size: int, offset: int, handle: int) -> bytes:
        return read_exactly(as_file(self._files[path]), path, offset, size)

    def statfs(self, path: bytes) -> dict[str, int]:
        blocks = blocks_in(self._files.size)
        return {"f_bsize": BLOCK, "f_frsize": BLOCK, "f_namemax": LONGEST_NAME, "f_blocks": blocks}
