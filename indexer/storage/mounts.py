"""Which tdfs mounts this machine has."""

import os
import re

FILESYSTEM_TYPE = "fuse.tdfs"


def mount_points() -> set[str]:
    """Read from the kernel's table, because a dead mount cannot be asked."""
    try:
        with open("/proc/self/mounts", "rb") as table:
            lines = [line.split() for line in table]
    except OSError:
        return set()
    return {
        os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), line[1]))
        for line in lines
        if line[2] == FILESYSTEM_TYPE.encode()
    }
