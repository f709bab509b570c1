"""Starting and ending mounts."""

import errno
import hashlib
import math
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import IO, Self, TypeVar

from indexer import (
    Index,
    Indexer,
    Source,
    StorageOptions,
    cache_folder,
    kernel_mounts,
    mount_points,
    open_snapshot,
)
from indexer.errors import MountError, reason
from tdfs.mounting.daemon import Job, spawn
from tdfs.mounting.kernel.linux import check_support
from tdfs.mounting.libfuse import find_library
from tdfs.mounting.tree import TreeView, check_view

_T = TypeVar("_T")

WATCH_SECONDS = 5.0
_EXIT_SECONDS = 5


class Mount:
    """A live mount. It stays until it is unmounted, which leaving a `with` block does."""

    def __init__(self, path: Path, daemon: "subprocess.Popen[bytes]") -> None:
        self.path, self._daemon = path, daemon

    def unmount(self) -> None:
        """Files that are still open or mapped stay readable until they are closed."""
        if str(self.path) in mount_points() and (
            self._daemon.poll() is None or _is_dead(self.path)
        ):
            try:
                unmount(self.path)
            except MountError:
                unmount(self.path, lazy=True)
                return
        with suppress(subprocess.TimeoutExpired):
            self._daemon.wait(_EXIT_SECONDS)

    def __fspath__(self) -> str:
        return str(self.path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.unmount()


def mount(
    source: Source | Index,
    mountpoint: str | os.PathLike[str],
    *,
    view: TreeView = "shards",
    root: str | os.PathLike[str] | None = None,
    storage_options: StorageOptions | None = None,
    watch: float | None = None,
    where: str | None = None,
    allow_other: bool = False,
    kernel: bool = False,
) -> Mount:
    """Mount shards or an index, read-only, and return once the mount answers.

    `watch` is the seconds between checks for new shards, or True for the usual interval.
    `where` is an SQL condition on the samples whose files are to be shown.
    `allow_other` lets other users read the mount, as far as modes allow.
    `kernel` has the kernel's EROFS serve the same tree, which is faster and needs root.
    """
    check_view(view)
    seconds = watch_seconds(watch)
    items = [] if isinstance(source, Index) else Indexer(source).items
    path = check_request(items, mountpoint, watches=bool(seconds), kernel=kernel)
    chosen = source if isinstance(source, Index) else items
    index = Index(chosen, root=root, storage_options=storage_options)
    job = Job(index, view, path, where, seconds, allow_other, kernel)
    make_mountpoint(path, index)
    return Mount(path, start_daemon(job, spawn))


def watch_seconds(watch: float | None) -> float | None:
    """What `watch=` means: True is the usual interval, and None or False is not to watch."""
    if watch is None or isinstance(watch, bool):
        return WATCH_SECONDS if watch else None
    if not isinstance(watch, Real) or not 0 < watch < math.inf:
        raise ValueError(f"watch must be a number of seconds above 0, not {watch!r}")
    return float(watch)


def check_request(
    sources: list[str], mountpoint: str | os.PathLike[str], *, watches: bool, kernel: bool
) -> Path:
    """The checks that need no index, so that they fail before a long build."""
    if kernel and watches:
        raise MountError("--kernel cannot be combined with --watch: its image never changes")
    if kernel:
        check_support()
    find_library()
    path = Path(os.path.realpath(os.path.expanduser(mountpoint)))
    if str(path) in mount_points():
        if not _is_dead(path):
            raise MountError(f"{path}: already mounted; run `tdfs unmount` on it first")
        unmount(path)
    for source in filter(os.path.exists, sources):
        _refuse_overlap(path, source)
    try:
        if path.exists() and any(path.iterdir()):
            raise MountError(f"{path}: the mount point is not empty")
    except OSError as error:
        raise MountError(f"{path}: cannot mount here: {reason(error)}") from None
    return path


def make_mountpoint(path: Path, index: Index) -> None:
    snapshot = open_snapshot(index)
    for shard in map(snapshot.location, snapshot.shards()):
        if f"{shard}/".startswith(f"{path}/") or f"{path}/".startswith(f"{shard}/"):
            _refuse_overlap(path, shard)
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MountError(f"{path}: cannot make the mount point: {reason(error)}") from None


def start_daemon(job: Job, launch: Callable[[Job, IO[bytes]], _T | None]) -> _T:
    path = job.mountpoint
    with _open_log(path) as log:
        daemon = launch(job, log)
        if not daemon or _is_dead(path):
            log.seek(0)
            raise MountError(log.read().decode(errors="replace").strip() or f"{path}: cannot mount")
    return daemon


def unmount(mountpoint: str | os.PathLike[str], *, lazy: bool = False) -> None:
    path = Path(os.path.realpath(os.path.expanduser(mountpoint)))
    if str(path) not in mount_points():
        raise MountError(f"{path}: not a tdfs mount")
    lazy = lazy or _is_dead(path)
    helper = shutil.which("fusermount3") or shutil.which("fusermount")
    command = ["umount", *["-l"] * lazy]
    if helper and str(path) not in kernel_mounts():
        command = [helper, "-uz" if lazy else "-u"]
    result = subprocess.run([*command, path], capture_output=True, check=False)
    if result.returncode and str(path) in mount_points():
        cause = result.stderr.decode(errors="replace").strip().rpartition(": ")[2]
        # A mount that cannot even be read is another user's, which only root may end.
        is_in_use = not lazy and (not os.geteuid() or os.access(path, os.R_OK))
        remedy = "Close what is using it, or pass --lazy." if is_in_use else ""
        raise MountError(f"{path}: cannot unmount: {cause.rstrip('.')}", remedy=remedy)


def log_path(mountpoint: Path) -> Path:
    """Where a background mount says why it answered EIO."""
    digest = hashlib.sha256(os.fsencode(mountpoint)).hexdigest()[:8]
    return cache_folder() / "logs" / f"{mountpoint.name[:100]}-{digest}.log"


def _open_log(mountpoint: Path) -> IO[bytes]:
    path = log_path(mountpoint)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("w+b")
    except OSError:
        return tempfile.TemporaryFile()


def _refuse_overlap(mountpoint: Path, source: str) -> None:
    real = Path(os.path.realpath(source))
    if mountpoint.is_relative_to(real) or real.is_relative_to(mountpoint):
        place = "inside" if mountpoint.is_relative_to(real) else "above"
        raise MountError(f"{mountpoint}: the mount point is {place} the source {source}")


def _is_dead(path: Path) -> bool:
    if image := kernel_mounts().get(str(path)):
        return _has_lost_its_daemon(image)
    try:
        os.statvfs(path)  # unlike `stat`, never answered from the kernel's cache
    except OSError as error:
        return error.errno in (errno.ENOTCONN, errno.ECONNABORTED)
    return False


def _has_lost_its_daemon(image: str) -> bool:
    """EROFS goes on answering, but its image's folder is a file descriptor of the daemon."""
    try:
        os.lstat(os.path.dirname(image))
    except OSError as error:
        return error.errno == errno.ENOENT
    return False
