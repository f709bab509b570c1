"""Serving a tree until it is unmounted. Run as a module, this is the background process."""

import gc
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import IO

from indexer import MountError, TdfsError, cache_folder
from tdfs.mounting.fuse.bindings import mounted, run
from tdfs.mounting.fuse.job import Job
from tdfs.mounting.fuse.live import LiveTree
from tdfs.mounting.fuse.watching import Watcher

_READY = b"tdfs is ready\n"
_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # listings make many nodes, and no cycles
_SWITCH_SECONDS = 0.0002  # the longest that a refresh keeps a read waiting for the interpreter
_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def serve(job: Job, on_ready: Callable[[], None]) -> None:
    """Returns once unmounted, which SIGINT and SIGTERM also do."""
    has_started = threading.Event()

    def started() -> None:
        has_started.set()
        on_ready()

    try:
        if job.kernel:
            _serve_image(job, started)
        elif job.watch:
            _serve_and_watch(job, job.watch, started)
        else:
            run(job.library, job.tree(), job.mountpoint, started, allow_other=job.allow_other)
    except RuntimeError:  # libfuse 3 counts a signal as a failure
        if not has_started.is_set():
            raise MountError(
                f"{job.mountpoint}: libfuse could not mount. In a container, that needs `--device "
                "/dev/fuse --cap-add SYS_ADMIN --security-opt apparmor:unconfined`."
            ) from None


def _serve_and_watch(job: Job, seconds: float, on_ready: Callable[[], None]) -> None:
    live, stop = LiveTree(job.tree(), seconds), threading.Event()
    watcher = Watcher(job, live.show)
    sys.setswitchinterval(_SWITCH_SECONDS)
    _interrupt_on_signals()
    with (
        suppress(KeyboardInterrupt),
        mounted(job.library, job.mountpoint, allow_other=job.allow_other) as device,
    ):
        threading.Thread(target=watcher.run, args=(seconds, stop), daemon=True).start()
        live.serve(device, on_ready)
    stop.set()


def _serve_image(job: Job, on_ready: Callable[[], None]) -> None:
    from tdfs.mounting.kernel.image import Image
    from tdfs.mounting.kernel.serving import serve_image

    _interrupt_on_signals()
    with suppress(KeyboardInterrupt):
        serve_image(Image(job.tree(), is_private=not job.allow_other), job.mountpoint, on_ready)


def _interrupt_on_signals() -> None:
    for ending in _ENDINGS:
        if signal.getsignal(ending) != signal.SIG_IGN:  # as under nohup
            signal.signal(ending, signal.default_int_handler)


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


def spawn(job: Job, log: IO[bytes]) -> "subprocess.Popen[bytes] | None":
    """In a new interpreter, which holds on to nothing of the caller's. None if it failed."""
    search_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    daemon = subprocess.Popen(
        [sys.executable, "-P", "-m", "tdfs.mounting.fuse.daemon"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=log,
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


def fork(job: Job, log: IO[bytes]) -> bool:
    """For a process that is about to exit: this spares importing everything a second time."""
    # Another thread may hold a lock, and a forked child could never let go of its first build.
    if threading.active_count() > 1 or job.watch:
        return spawn(job, log) is not None
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            _detach(writer, log.fileno())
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


if __name__ == "__main__":
    _serve_in_background(pickle.load(sys.stdin.buffer))
