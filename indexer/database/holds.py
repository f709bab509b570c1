"""Keeping a build for as long as any reader has it.

A reader takes a shared `flock` on the file of its build. That writes nothing, is inherited by
forked workers, and ends with the process, however it dies. A refresh removes only the builds that
it can lock for itself. Where locks are refused, no build is seen to be held.
"""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

from indexer.storage.pool import Descriptor


def hold(file: Descriptor) -> None:
    """Until the descriptor is closed."""
    with suppress(OSError):
        fcntl.flock(file.fd, fcntl.LOCK_SH | fcntl.LOCK_NB)


def remove_unless_held(path: Path) -> None:
    with suppress(OSError):
        # NFS grants an exclusive lock only to a descriptor that may write.
        file = Descriptor(os.open(path, os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY))
        try:
            fcntl.flock(file.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
    path.unlink(missing_ok=True)
