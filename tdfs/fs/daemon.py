"""Serving a tree until it is unmounted. Run as a module, this is the background process."""

import logging
import os
import pickle
import sys
import threading
from collections.abc import Callable
from typing import Any

from indexer.errors import MountError, TdfsError
from indexer.mounts import FILESYSTEM_TYPE
from indexer.reading.catalog import Catalog
from tdfs.fs.libfuse import Library
from tdfs.fs.nodes import Node
from tdfs.fs.operations import Operations
from tdfs.fs.tree import Tree
from tdfs.fs.views import View

READY = b"ready"

_FOREVER = 365 * 24 * 3600  # a mount shows one build, so the kernel may keep what it learns
_FILL_ATTRIBUTES = 2
_OPTIONS = {
    "foreground": True,
    "encoding": "latin-1",
    "ro": True,
    "kernel_cache": True,
    "fsname": "tdfs",
    "subtype": FILESYSTEM_TYPE.removeprefix("fuse."),
    "entry_timeout": _FOREVER,
    "attr_timeout": _FOREVER,
    "negative_timeout": _FOREVER,
}


def serve(
    catalog: Catalog, view: View, mountpoint: str, library: Library, on_ready: Callable[[], None]
) -> None:
    """Returns once unmounted, which libfuse also does itself on SIGINT and SIGTERM."""
    has_started = threading.Event()

    def started() -> None:
        has_started.set()
        on_ready()

    os.environ["FUSE_LIBRARY_PATH"] = library.path
    run = _run_on_libfuse3 if library.major_version == 3 else _run_on_libfuse2
    try:
        run(Tree(catalog, view), started, os.fsencode(mountpoint).decode("latin-1"))
    except RuntimeError:  # libfuse 3 counts a signal as a failure
        if not has_started.is_set():
            raise MountError(
                f"{mountpoint}: libfuse could not mount. In a container, that needs `--device "
                "/dev/fuse --cap-add SYS_ADMIN --security-opt apparmor:unconfined`."
            ) from None


def _run_on_libfuse2(tree: Tree, on_ready: Callable[[], None], mountpoint: str) -> None:
    import fuse

    class Dispatching(Operations):
        def __call__(self, operation: str, *arguments: Any) -> Any:
            return getattr(self, operation)(*arguments)

    fuse.FUSE(Dispatching(tree, on_ready), mountpoint, **_OPTIONS)


def _run_on_libfuse3(tree: Tree, on_ready: Callable[[], None], mountpoint: str) -> None:
    import mfusepy

    operations = Operations(tree, on_ready)

    class ListingAttributes(mfusepy.FUSE):  # type: ignore[misc]
        """mfusepy lists names alone, which leaves `ls -l` a round trip for every file."""

        def readdir_fuse_3(
            self, path: bytes, buffer: Any, filler: Any, offset: int, info: Any, flags: int
        ) -> int:
            status = mfusepy.c_stat(st_nlink=1, st_uid=operations.uid, st_gid=operations.gid)
            times = status.st_mtimespec, status.st_ctimespec, status.st_atimespec

            def add(name: bytes, node: Node, next_offset: int) -> bool:
                status.st_mode, status.st_size = node.mode, node.size
                status.st_blocks = -(-node.size // 512)
                times[0].tv_sec = times[1].tv_sec = times[2].tv_sec = node.mtime
                return not filler(buffer, name, status, next_offset, _FILL_ATTRIBUTES)

            operations.read_page(path.decode("latin-1"), info.contents.fh, offset, add)
            return 0

    ListingAttributes(operations, mountpoint, **_OPTIONS)


def _main() -> None:
    def tell_parent() -> None:
        os.write(1, READY)
        os.dup2(2, 1)

    logging.basicConfig(format="%(asctime)s %(message)s")
    catalog, view, mountpoint, library = pickle.load(sys.stdin.buffer)
    try:
        serve(catalog, view, mountpoint, library, tell_parent)
    except TdfsError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main()
