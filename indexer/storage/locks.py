"""A lock between processes, and marking a file as in use.

The lock is a lease on a file, which needs nothing of the file system and so also works between
machines on NFS and Lustre. A mark is an `flock`, which nobody waits for.
"""

import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from filelock import SoftFileLease

_LEASE_SECONDS = 30.0  # every process must agree on it, so another length needs other file names
_POLL_SECONDS = 0.02
_SECONDS_TO_WRITE = 2.0  # between making a lock's file and naming its holder there

_held: set[tuple[int, int, Path]] = set()  # by process and thread


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait for the lock, unless this thread has it. A forked child does not inherit it.

    It is taken from a holder that has died, or has been stopped for half a minute. Such a holder
    may go on afterwards, so the lock can save duplicate work but cannot prevent it.
    """
    holder = os.getpid(), threading.get_ident(), path
    if holder in _held:
        yield
        return
    lease = _acquire(path)
    _held.add(holder)
    try:
        yield
    finally:
        _held.discard(holder)
        lease.release()


def _acquire(path: Path) -> "SoftFileLease":
    from filelock import SoftFileLease, Timeout  # as slow to import as all of `tdfs ls` is to run

    lease = SoftFileLease(path, lease_duration=_LEASE_SECONDS, poll_interval=_POLL_SECONDS)
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        before = _time_and_size(path)
        is_empty = before and not before[1]
        try:
            lease.acquire(timeout=_SECONDS_TO_WRITE if is_empty else 2 * _LEASE_SECONDS)
        except FileNotFoundError:  # the last holder has removed the folder
            continue
        except Timeout:
            # filelock waits for ever on a file that a crash left empty, or that it may not read.
            if _time_and_size(path) == before:
                path.unlink(missing_ok=True)
        else:
            return lease


def _time_and_size(path: Path) -> tuple[int, int] | None:
    with suppress(FileNotFoundError):
        status = path.lstat()
        return status.st_mtime_ns, status.st_size
    return None


def hold(fd: int) -> None:
    """Mark a file as in use until `fd` is closed, here and in forked workers. It writes nothing."""
    with suppress(OSError):
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)


def hold_alone(fd: int) -> bool:
    """Raises `BlockingIOError` if the file is in use. False if the file system cannot tell."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


def remove_unless_held(path: Path) -> None:
    # NFS grants an exclusive lock only to a descriptor that may write.
    with suppress(OSError), open(path, "r+b" if os.access(path, os.W_OK) else "rb") as file:
        hold_alone(file.fileno())
        path.unlink()
