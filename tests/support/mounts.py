"""What the machine shows of mounts."""

import errno
import os
import re
from pathlib import Path

import pytest

from tdfs import MountError, mount

AS_NOBODY = {"user": 65534, "group": 65534, "extra_groups": [], "check": False}


def mounts_below(folder):
    """The source of each tdfs mount at or below a folder, by its mount point."""
    found = {}
    for line in Path("/proc/self/mounts").read_bytes().splitlines():
        source, escaped, kind = line.split(b" ")[:3]
        point = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), escaped)
        if kind in (b"fuse.tdfs", b"erofs") and Path(os.fsdecode(point)).is_relative_to(folder):
            found[Path(os.fsdecode(point))] = source.decode()
    return found


def mount_log():
    """What this test's mounts have logged."""
    logs = Path(os.environ["TDFS_CACHE_DIR"]).glob("logs/*.log")
    return "".join(log.read_text() for log in logs)


def read_or_eio(path):
    try:
        return path.read_bytes()
    except OSError as error:
        return errno.errorcode[error.errno]


def skip_without_erofs(file):
    """The machine is checked before the mount point, for which a file will not do."""
    file.touch()
    with pytest.raises(MountError) as refusal:
        mount(file.with_name("no shards"), file, kernel=True)
    if "--kernel" in str(refusal.value):
        pytest.skip(str(refusal.value))
