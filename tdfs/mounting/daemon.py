"""The process that serves a mount until it is unmounted, and watches its source."""

import gc
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO

from indexer import Index, Subset, cache_folder, latest_build, open_snapshot
from indexer.errors import TdfsError, TdfsWarning
from tdfs.mounting.files import FOREVER, Files, log
from tdfs.mounting.fusepy import serve_with_fusepy
from tdfs.mounting.kernel.image import image_files
from tdfs.mounting.kernel.linux import serve_image
from tdfs.mounting.libfuse import find_library, mounted
from tdfs.mounting.server import Server
from tdfs.mounting.tree import Tree, TreeView

_READY = b"tdfs is ready\n"
_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # listings make many nodes, and no cycles
_START = "from tdfs.mounting.daemon import serve_from_stdin; serve_from_stdin()"
_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_MOST_CACHE_SECONDS = 1.0  # that the kernel may go on showing an old build for
_SWITCH_SECONDS = 0.0002  # the longest that a refresh keeps a read waiting for the interpreter
_REST_PER_SECOND_OF_WORK = 19  # so checks that find nothing take at most a twentieth of a core
_REMEMBERED_WARNINGS = 1024


@dataclass
class Job:
    """All that a daemon needs to serve one mount.

    Attributes:
        index: The build that is shown. A watching mount replaces it, which lets the old one go.
        chosen: The samples of that build for which `where` holds.
        watch: The seconds between checks for a new build.
        kernel: Whether the kernel's EROFS shows the tree.
    """

    index: Index
    view: TreeView
    mountpoint: Path
    where: str | None = None
    watch: float | None = None
    allow_other: bool = False
    kernel: bool = False
    chosen: Subset | None = None

    def __post_init__(self) -> None:
        self.move_to(self.index)

    def move_to(self, index: Index) -> None:
        """Raises, and changes nothing, if `where` cannot be run on this build."""
        if self.where is not None:
            self.chosen = open_snapshot(index).columns.where(self.where)
            if not len(self.chosen):
                warnings.warn(f"no sample matches {self.where}", TdfsWarning, stacklevel=1)
        self.index = index

    def tree(self) -> Tree:
        return Tree(self.index, self.view, self.chosen)

    def files(self) -> Files:
        tree = self.tree()
        return Files(tree.top, tree.size)


def serve(job: Job, on_ready: Callable[[], None]) -> None:
    """Returns once unmounted, which SIGINT and SIGTERM also do."""
    library, path, allow_other = find_library(), job.mountpoint, job.allow_other
    if library.major_version == 2 and not (job.watch or job.kernel):  # fusepy binds no other
        serve_with_fusepy(library, job.files(), path, on_ready, allow_other=allow_other)
        return
    _interrupt_on_signals()
    with suppress(KeyboardInterrupt):
        if job.kernel:
            serve_image(Server(image_files(job.tree(), is_private=not allow_other)), path, on_ready)
            return
        server = Server(job.files(), min(job.watch, _MOST_CACHE_SECONDS) if job.watch else FOREVER)
        with mounted(library, path, allow_other=allow_other) as device:
            if job.watch:
                sys.setswitchinterval(_SWITCH_SECONDS)
                watcher = Watcher(job, server.show)
                threading.Thread(target=watcher.run, args=(job.watch,), daemon=True).start()
            server.serve(device, on_ready)


class Watcher:
    """Gives `show` the files of each new build. Whatever goes wrong, the last one stays."""

    def __init__(self, job: Job, show: Callable[[Files], None]) -> None:
        self._job, self._show, self._shown = job, show, job.index
        self._warn_once = lru_cache(_REMEMBERED_WARNINGS)(lambda text: log.warning("%s", text))
        self._failure: str | None = None
        self._last_warnings: list[str] = []

    def run(self, seconds: float) -> None:
        rest = seconds
        while True:
            time.sleep(min(rest, FOREVER))
            started = time.thread_time()
            work = 0.0 if self.check() else time.thread_time() - started
            rest = max(seconds, work * _REST_PER_SECOND_OF_WORK)

    def check(self) -> bool:
        """Whether a new build is now shown."""
        is_new, failure = False, None
        with warnings.catch_warnings(record=True, action="always", category=TdfsWarning) as caught:
            try:
                is_new = self._show_latest()
            except TdfsError as error:
                failure = str(error)
            except Exception as error:  # noqa: BLE001  (the mount must go on watching)
                failure = repr(error)
        texts = [str(warning.message) for warning in caught or ()]
        for text in texts:
            # A shard that is being copied is cut short at another place at each check.
            if is_new or not self._last_warnings or text in self._last_warnings:
                self._warn_once(text)
        self._last_warnings = texts
        if failure and failure != self._failure:
            log.warning("the mount stays as it is for now: %s", failure)
        self._failure = failure
        return is_new

    def _show_latest(self) -> bool:
        latest = latest_build(self._shown)
        if latest is self._shown:
            return False
        self._job.move_to(latest)
        self._show(self._job.files())
        self._shown = latest
        return True


def _interrupt_on_signals() -> None:
    for ending in _ENDINGS:
        if signal.getsignal(ending) != signal.SIG_IGN:  # as under nohup
            signal.signal(ending, signal.default_int_handler)


def serve_from_stdin() -> None:
    _serve_in_background(pickle.load(sys.stdin.buffer))


def _serve_in_background(job: Job) -> None:
    """Says `_READY` on stdout once the mount answers, and explains errors on stderr."""

    def tell_parent() -> None:
        os.write(1, _READY)
        os.dup2(2, 1)

    logging.basicConfig(format="%(asctime)s %(message)s")
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        serve(job, tell_parent)
    except TdfsError as error:
        print(error, file=sys.stderr, flush=True)


def spawn(job: Job, log_file: IO[bytes]) -> "subprocess.Popen[bytes] | None":
    """In a new interpreter, which holds on to nothing of the caller's. None if it failed."""
    search_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    daemon = subprocess.Popen(
        [sys.executable, "-P", "-c", _START],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=log_file,
        cwd="/",
        env=os.environ | {"PYTHONPATH": search_path, "TDFS_CACHE_DIR": str(cache_folder())},
        start_new_session=True,
    )
    assert daemon.stdin is not None
    assert daemon.stdout is not None
    try:
        with suppress(BrokenPipeError), daemon.stdin:
            pickle.dump(job, daemon.stdin)
        with daemon.stdout:
            if _says_ready(daemon.stdout):
                return daemon
    except BaseException:
        daemon.terminate()
        raise
    daemon.wait()
    return None


def fork(job: Job, log_file: IO[bytes]) -> bool:
    """For a process that is about to exit: this spares importing everything a second time."""
    # Another thread may hold a lock, and a forked child could never let go of its first build.
    if threading.active_count() > 1 or job.watch:
        return spawn(job, log_file) is not None
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            _detach(writer, log_file.fileno())
            _serve_in_background(job)
        except BaseException:  # noqa: BLE001  (it must not return into the command)
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(writer)
    try:
        with open(reader, "rb") as answers:
            return _says_ready(answers)
    except BaseException:
        os.kill(child, signal.SIGTERM)
        raise


def _says_ready(stdout: IO[bytes]) -> bool:
    return any(line.endswith(_READY) for line in stdout)  # a site's start-up code may print first


def _detach(stdout: int, stderr: int) -> None:
    os.setsid()
    os.environ["TDFS_CACHE_DIR"] = str(cache_folder())
    os.chdir("/")
    for target, fd in enumerate((os.open(os.devnull, os.O_RDONLY), stdout, stderr)):
        os.dup2(fd, target)
    # Whoever handed the command a pipe would otherwise wait for the mount to end.
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if fd > 2 and (fd == stdout or os.get_inheritable(fd)):
                os.close(fd)
