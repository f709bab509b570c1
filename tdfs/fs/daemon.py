"""Serving a tree until it is unmounted. Run as a module, this is the background process."""

import gc
import logging
import os
import pickle
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from indexer.errors import MountError, TdfsError
from indexer.mounts import FILESYSTEM_TYPE
from indexer.reading.catalog import Catalog
from tdfs.fs.libfuse import Library
from tdfs.fs.nodes import Directory
from tdfs.fs.operations import CALLBACKS, Operations, answer
from tdfs.fs.views import View, top_of

READY = b"tdfs is ready\n"

_FOREVER = 365 * 24 * 3600  # a mount shows one build, so the kernel may keep what it learns
_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # listings make many nodes, and no cycles
_MOST_IDLE_THREADS = 64
_OPTIONS = {
    "foreground": True,
    "encoding": "latin-1",  # lets any bytes of the mount point through
    "ro": True,
    "kernel_cache": True,
    "fsname": "tdfs",
    "subtype": FILESYSTEM_TYPE.removeprefix("fuse."),
    "entry_timeout": _FOREVER,
    "attr_timeout": _FOREVER,
    "negative_timeout": _FOREVER,
}


class Job(NamedTuple):
    catalog: Catalog
    view: View
    mountpoint: Path
    library: Library


def serve(job: Job, on_ready: Callable[[], None]) -> None:
    """Returns once unmounted, which libfuse also does itself on SIGINT and SIGTERM."""
    catalog, view, mountpoint, library = job
    has_started = threading.Event()

    def started() -> None:
        has_started.set()
        on_ready()

    os.environ["FUSE_LIBRARY_PATH"] = library.path
    run = _run_on_libfuse3 if library.major_version == 3 else _run_on_libfuse2
    try:
        run(top_of(catalog, view), started, os.fsencode(mountpoint).decode("latin-1"))
    except RuntimeError:  # libfuse 3 counts a signal as a failure
        if not has_started.is_set():
            raise MountError(
                f"{mountpoint}: libfuse could not mount. In a container, that needs `--device "
                "/dev/fuse --cap-add SYS_ADMIN --security-opt apparmor:unconfined`."
            ) from None


def _run_on_libfuse2(top: Directory, on_ready: Callable[[], None], mountpoint: str) -> None:
    import fuse

    operations = Operations(top, fuse.c_stat, on_ready)
    names = {name: name for name in (*CALLBACKS, "init")} | {"fgetattr": "getattr"}
    _run(fuse.FUSE, operations, names, mountpoint)


def _run_on_libfuse3(top: Directory, on_ready: Callable[[], None], mountpoint: str) -> None:
    import mfusepy

    operations = Operations(top, mfusepy.c_stat, on_ready)
    names = {n if hasattr(mfusepy.FUSE, n) else f"{n}_fuse_3": n for n in CALLBACKS}
    # Left unset, this draws a complaint from libfuse 3.14.
    _run(mfusepy.FUSE, operations, names, mountpoint, max_idle_threads=_MOST_IDLE_THREADS)


def _run(
    binding: type, operations: Operations, names: dict[str, str], mountpoint: str, **options: int
) -> None:
    """Puts the operations in place of the binding's own methods, whose `names` differ a little."""
    methods = {theirs: getattr(operations, ours) for theirs, ours in names.items()}
    direct = type("Direct", (binding,), {"_wrapper": staticmethod(answer), **methods})
    direct(operations, mountpoint, **_OPTIONS, **options)


def serve_in_background(job: Job) -> None:
    """Says `READY` on stdout once the mount answers, and explains errors on stderr."""

    def tell_parent() -> None:
        os.write(1, READY)
        os.dup2(2, 1)

    logging.basicConfig(format="%(asctime)s %(message)s")
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        serve(job, tell_parent)
    except TdfsError as error:
        print(error, file=sys.stderr, flush=True)


if __name__ == "__main__":
    serve_in_background(Job(*pickle.load(sys.stdin.buffer)))
