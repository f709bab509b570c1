"""Which folders are tdfs's own mounts. The kernel's table says, since a dead mount cannot."""

import os
import re
from typing import NamedTuple

from indexer.names import FILESYSTEM_TYPE, IMAGE_NAME


class _Mount(NamedTuple):
    source: str
    point: str
    filesystem: str

    @property
    def is_kernel_mount(self) -> bool:
        return self.filesystem == "erofs" and bool(
            re.fullmatch(rf"/proc/\d+/fd/\d+/{re.escape(IMAGE_NAME)}", self.source)
        )


def mount_points() -> set[str]:
    return {
        line.point
        for line in _mount_table()
        if line.filesystem == FILESYSTEM_TYPE or line.is_kernel_mount
    }


def kernel_mounts() -> dict[str, str]:
    """For each mount point that EROFS serves, the path that its image was mounted from."""
    return {line.point: line.source for line in _mount_table() if line.is_kernel_mount}


def _mount_table() -> list[_Mount]:
    try:
        with open("/proc/self/mounts", "rb") as table:
            return [_Mount(*map(_unescaped, line.split(b" ")[:3])) for line in table]
    except OSError:
        return []


def _unescaped(word: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), word))
