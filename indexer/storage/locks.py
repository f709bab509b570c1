"""File locks that save duplicate work, and that a stopped process cannot keep."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_PATIENCE_SECONDS = 10.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.0002, 0.05


@contextmanager
def locked(path: str) -> Iterator[int]:
    """The lock file's descriptor. A holder with long work shows progress by `os.utime` on it.

    Whoever sees no progress for a while replaces the file, and the holder is left with the old one.
    """
    while True:
        fd = create(path, os.O_RDWR)
        try:
            if _acquire(path, fd):
                yield fd
                return
        finally:
            fcntl.flock(fd, fcntl.LOCK_UN)  # a child forked meanwhile shares the descriptor
            os.close(fd)


def _acquire(path: str, fd: int) -> bool:
    """False if the file is no longer the lock."""
    progress, deadline, pause = None, 0.0, _FIRST_PAUSE_SECONDS
    while (status := os.fstat(fd)).st_nlink:
        with suppress(BlockingIOError):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if status.st_mtime_ns != progress:
            progress, deadline = status.st_mtime_ns, time.monotonic() + _PATIENCE_SECONDS
        elif time.monotonic() > deadline:
            with suppress(FileNotFoundError):
                os.unlink(path)
            break
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
    return False


def create(path: str, flags: int) -> int:
    """Opens a private file, making it and its folder if need be."""
    try:
        return os.open(path, flags | os.O_CREAT, 0o600)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        return os.open(path, flags | os.O_CREAT, 0o600)
