"""Finding a usable libfuse, or saying exactly what is missing, and running operations on it.

fusepy binds libfuse 2 and mfusepy libfuse 3. Every private name of theirs that tdfs replaces is
here, in `run`.
"""

import ctypes
import os
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from indexer import FILESYSTEM_TYPE, MountError
from tdfs.fuse.operations import CALLBACKS, Operations, answer
from tdfs.tree.nodes import Directory

DEVICE = "/dev/fuse"
_FILE_NAMES = {3: ("libfuse3.so.4", "libfuse3.so.3"), 2: ("libfuse.so.2",)}
_HELPERS = {3: "fusermount3", 2: "fusermount"}
_INSTALL_COMMANDS = {
    "apt-get": "apt-get install fuse3",
    "dnf": "dnf install fuse3 fuse3-libs",
    "yum": "yum install fuse3 fuse3-libs",
    "zypper": "zypper install fuse3",
    "pacman": "pacman -S fuse3",
    "apk": "apk add fuse3",
}
_WITHOUT_FUSE = "`tdfs ls`, `tdfs cat` and the Dataset work without FUSE."

_FOREVER = 365 * 24 * 3600  # a mount shows one build, so the kernel may keep what it learns
_MOST_IDLE_THREADS = 64
_OPTIONS = {
    "foreground": True,
    "encoding": "latin-1",  # lets any bytes of the mount point through
    "ro": True,
    "kernel_cache": True,
    "fsname": "tdfs",
    "subtype": FILESYSTEM_TYPE.removeprefix("fuse."),
    "entry_timeout": _FOREVER,
    "attr_timeout": _FOREVER,
    "negative_timeout": _FOREVER,
}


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
        remedy = "install libfuse2" if wanted == "2" else _install_command()
        raise MountError(
            f"libfuse {wanted or '2 or 3'} is not installed: {remedy}. {_WITHOUT_FUSE}"
        )
    usable = [lib for lib in found if not os.geteuid() or shutil.which(_HELPERS[lib.major_version])]
    if not usable:
        raise MountError(f"fusermount is not installed: {_install_command()}. {_WITHOUT_FUSE}")
    _check_device()
    return usable[0]


def _libraries() -> list[Library]:
    chosen = os.environ.get("FUSE_LIBRARY_PATH")  # the bindings' own setting
    names = [name for names in _FILE_NAMES.values() for name in names]
    in_environment = [str(Path(sys.prefix, "lib", name)) for name in names]  # conda's
    found = []
    for path in [chosen] if chosen else names + in_environment:
        with suppress(OSError, AttributeError):
            found.append(Library(int(str(ctypes.CDLL(path).fuse_version())[0]), path))
    return found


def _install_command() -> str:
    command = next((c for tool, c in _INSTALL_COMMANDS.items() if shutil.which(tool)), None)
    return f"run `{'sudo ' if os.geteuid() else ''}{command}`" if command else "install fuse3"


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


def run(library: Library, top: Directory, mountpoint: Path, on_ready: Callable[[], None]) -> None:
    """Serves `top` until it is unmounted. The bindings raise `RuntimeError` if libfuse fails.

    The operations take the place of the binding's own methods, and `answer` that of its wrapper.
    """
    os.environ["FUSE_LIBRARY_PATH"] = library.path  # read when a binding is imported
    if library.major_version == 3:
        import mfusepy as binding

        names = {n if hasattr(binding.FUSE, n) else f"{n}_fuse_3": n for n in CALLBACKS}
        # Left unset, this draws a complaint from libfuse 3.14.
        options = _OPTIONS | {"max_idle_threads": _MOST_IDLE_THREADS}
    else:
        import fuse as binding

        names = {name: name for name in (*CALLBACKS, "init")} | {"fgetattr": "getattr"}
        options = _OPTIONS
    operations = Operations(top, binding.c_stat, on_ready)
    methods = {theirs: getattr(operations, ours) for theirs, ours in names.items()}
    direct = type("Direct", (binding.FUSE,), {"_wrapper": staticmethod(answer), **methods})
    direct(operations, os.fsencode(mountpoint).decode("latin-1"), **options)
