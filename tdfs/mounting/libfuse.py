"""Finding a usable libfuse, or saying exactly what is missing, and mounting with it."""

import ctypes
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from indexer.errors import MountError
from indexer.names import FILESYSTEM_TYPE

DEVICE = "/dev/fuse"
_FILE_NAMES = {3: ("libfuse3.so.4", "libfuse3.so.3"), 2: ("libfuse.so.2",)}
_HELPERS = {3: "fusermount3", 2: "fusermount"}
_INSTALL = "install the package fuse3, as with `sudo apt-get install fuse3`"
_WITHOUT_FUSE = "`tdfs ls`, `tdfs cat` and the Dataset work without FUSE."

_MOUNT_OPTIONS = {"ro": True, "fsname": "tdfs", "subtype": FILESYSTEM_TYPE.removeprefix("fuse.")}
# Without the second, the kernel would let every user read every file.
_FOR_OTHERS = {"allow_other": True, "default_permissions": True}


class Library(NamedTuple):
    """A libfuse that can be loaded."""

    major_version: int
    path: str


def find_library() -> Library:
    """libfuse 3 if it is there, unless TDFS_LIBFUSE says 2."""
    if sys.platform != "linux":
        raise MountError(f"mounting needs Linux. {_WITHOUT_FUSE}")
    wanted = os.environ.get("TDFS_LIBFUSE")
    if wanted not in (None, "", "2", "3"):
        raise MountError(f"TDFS_LIBFUSE must be 2 or 3, not {wanted!r}")
    found = [lib for lib in _libraries() if not wanted or lib.major_version == int(wanted)]
    if not found:
        remedy = "install libfuse2" if wanted == "2" else _INSTALL
        raise MountError(
            f"libfuse {wanted or '2 or 3'} is not installed: {remedy}. {_WITHOUT_FUSE}"
        )
    usable = [lib for lib in found if not os.geteuid() or shutil.which(_HELPERS[lib.major_version])]
    if not usable:
        raise MountError(f"fusermount is not installed: {_INSTALL}. {_WITHOUT_FUSE}")
    _check_device()
    return usable[0]


def _libraries() -> list[Library]:
    chosen = os.environ.get("FUSE_LIBRARY_PATH")  # fusepy's own setting
    names = [name for names in _FILE_NAMES.values() for name in names]
    in_environment = [str(Path(sys.prefix, "lib", name)) for name in names]  # conda's
    found = []
    for path in [chosen] if chosen else names + in_environment:
        with suppress(OSError, AttributeError):
            found.append(Library(int(str(ctypes.CDLL(path).fuse_version())[0]), path))
    return found


def _check_device() -> None:
    if not os.path.exists(DEVICE):
        raise MountError(
            f"{DEVICE} does not exist. Start the container with `--device {DEVICE} --cap-add "
            f"SYS_ADMIN --security-opt apparmor:unconfined`, or on a host run "
            f"`sudo modprobe fuse`. {_WITHOUT_FUSE}"
        )
    if not os.access(DEVICE, os.R_OK | os.W_OK):
        raise MountError(
            f"you may not use {DEVICE}: run `sudo chmod 666 {DEVICE}`. {_WITHOUT_FUSE}"
        )


class _Arguments(ctypes.Structure):
    """libfuse's `fuse_args`."""

    _fields_ = (
        ("argc", ctypes.c_int),
        ("argv", ctypes.POINTER(ctypes.c_char_p)),
        ("allocated", ctypes.c_int),
    )


@contextmanager
def mounted(library: Library, mountpoint: Path, *, allow_other: bool) -> Iterator[int]:
    """Only mounts, and gives the descriptor that the kernel's requests come on."""
    libfuse, path = ctypes.CDLL(library.path), os.fsencode(mountpoint)
    options = mount_options(allow_other).items()
    text = ",".join(name if value is True else f"{name}={value}" for name, value in options)
    words = (ctypes.c_char_p * 4)(b"tdfs", b"-o", text.encode(), None)
    arguments = ctypes.byref(_Arguments(3, words, 0))
    if library.major_version == 3:
        libfuse.fuse_session_new.restype = ctypes.c_void_p
        no_operations = ctypes.create_string_buffer(8)
        made = libfuse.fuse_session_new(arguments, no_operations, ctypes.c_size_t(8), None)
        session = ctypes.c_void_p(made)
        if not session or libfuse.fuse_session_mount(session, path):
            raise refusal(mountpoint)
        device = libfuse.fuse_session_fd(session)
        unmount = partial(libfuse.fuse_session_unmount, session)
    else:
        libfuse.fuse_mount.restype = ctypes.c_void_p
        channel = ctypes.c_void_p(libfuse.fuse_mount(path, arguments))
        if not channel:
            raise refusal(mountpoint)
        device = libfuse.fuse_chan_fd(channel)
        unmount = partial(libfuse.fuse_unmount, path, channel)
    try:
        yield os.dup(device)  # unmounting closes libfuse's, which threads may be about to use
    finally:
        unmount()


def refusal(mountpoint: Path) -> MountError:
    return MountError(
        f"{mountpoint}: libfuse could not mount. In a container, that needs `--device {DEVICE} "
        "--cap-add SYS_ADMIN --security-opt apparmor:unconfined`."
    )


def mount_options(allow_other: bool) -> dict[str, object]:
    return {**_MOUNT_OPTIONS, **(_FOR_OTHERS if allow_other else {})}
