"""Starting the daemon's process, in a session of its own."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from typing import IO

from indexer.storage.cache import cache_folder
from tdfs.fs.daemon import READY, Job, serve_in_background


def spawn(job: Job, log: IO[bytes]) -> "subprocess.Popen[bytes] | None":
    """In a new interpreter, which holds on to nothing of the caller's. None if it failed."""
    search_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    daemon = subprocess.Popen(
        [sys.executable, "-P", "-m", "tdfs.fs.daemon"],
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
            pickle.dump(tuple(job), daemon.stdin)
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
    if threading.active_count() > 1:  # one of them may hold a lock
        return spawn(job, log) is not None
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            _detach(writer, log.fileno())
            serve_in_background(job)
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
    return any(line.endswith(READY) for line in stdout)  # a site's start-up code may print first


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
