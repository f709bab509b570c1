"""Finding a usable libfuse, or saying exactly what is missing, and running operations on it.

fusepy binds libfuse 2 and mfusepy libfuse 3. Only `run` imports either.
"""

import ctypes
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from indexer import FILESYSTEM_TYPE, MountError
from tdfs.mounting.fuse.operations import CALLBACKS, FOREVER, Operations, answering
from tdfs.mounting.tree import Tree

DEVICE = "/dev/fuse"
CONFIGURATION = Path("/etc/fuse.conf")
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

_MOST_IDLE_THREADS = 64
_MOUNT_OPTIONS = {"ro": True, "fsname": "tdfs", "subtype": FILESYSTEM_TYPE.removeprefix("fuse.")}
# Without the second, the kernel would let every user read every file.
_FOR_OTHERS = {"allow_other": True, "default_permissions": True}
_PATH_OPTIONS = {
    "foreground": True,
    "encoding": "latin-1",  # lets any bytes of the mount point through
    "kernel_cache": True,
    "entry_timeout": FOREVER,
    "attr_timeout": FOREVER,
    "negative_timeout": FOREVER,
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


def check_others_allowed() -> None:
    """fusermount reads the file as root, so one that this user cannot read is left to it."""
    if not os.geteuid():
        return
    try:
        lines = CONFIGURATION.read_bytes().splitlines()
    except FileNotFoundError:
        lines = []
    except OSError:
        return
    if not any(line.partition(b"#")[0].strip() == b"user_allow_other" for line in lines):
        raise MountError(
            f"only root may let other users in, unless {CONFIGURATION} has the line "
            f"user_allow_other: run `echo user_allow_other | sudo tee -a {CONFIGURATION}`"
        )


def run(
    library: Library,
    tree: Tree,
    mountpoint: Path,
    on_ready: Callable[[], None],
    *,
    allow_other: bool = False,
) -> None:
    """Serves `tree` until it is unmounted. The bindings raise `RuntimeError` if libfuse fails.

    The operations take the place of the binding's methods that libfuse calls, whose arguments
    libfuse fixes. Its private methods change between releases, so none is replaced.
    """
    os.environ["FUSE_LIBRARY_PATH"] = library.path  # read when a binding is imported
    options = _mount_options(allow_other) | _PATH_OPTIONS
    if library.major_version == 3:
        import mfusepy as binding

        names = {n if hasattr(binding.FUSE, n) else f"{n}_fuse_3": n for n in CALLBACKS}
        # Left unset, this draws a complaint from libfuse 3.14.
        options |= {"max_idle_threads": _MOST_IDLE_THREADS}
    else:
        import fuse as binding

        names = {name: name for name in (*CALLBACKS, "init")} | {"fgetattr": "getattr"}
    operations = Operations(tree, binding.c_stat, on_ready)
    methods = {
        theirs: staticmethod(answering(getattr(operations, ours))) for theirs, ours in names.items()
    }
    direct = type("Direct", (binding.FUSE,), methods)
    direct(operations, os.fsencode(mountpoint).decode("latin-1"), **options)


class _Arguments(ctypes.Structure):
    """libfuse's `fuse_args`."""

    _fields_ = (
        ("argc", ctypes.c_int),
        ("argv", ctypes.POINTER(ctypes.c_char_p)),
        ("allocated", ctypes.c_int),
    )


@contextmanager
def mounted(library: Library, mountpoint: Path, *, allow_other: bool) -> Iterator[int]:
    """Only mounts, and gives the descriptor that the kernel's requests come on.

    Like the bindings, it raises `RuntimeError` if libfuse fails.
    """
    libfuse, path = ctypes.CDLL(library.path), os.fsencode(mountpoint)
    options = _mount_options(allow_other).items()
    text = ",".join(name if value is True else f"{name}={value}" for name, value in options)
    words = (ctypes.c_char_p * 4)(b"tdfs", b"-o", text.encode(), None)
    arguments = ctypes.byref(_Arguments(3, words, 0))
    if library.major_version == 3:
        libfuse.fuse_session_new.restype = ctypes.c_void_p
        no_operations = ctypes.create_string_buffer(8)
        made = libfuse.fuse_session_new(arguments, no_operations, ctypes.c_size_t(8), None)
        session = ctypes.c_void_p(made)
        if not session or libfuse.fuse_session_mount(session, path):
            raise RuntimeError
        device = libfuse.fuse_session_fd(session)
        unmount = partial(libfuse.fuse_session_unmount, session)
    else:
        libfuse.fuse_mount.restype = ctypes.c_void_p
        channel = ctypes.c_void_p(libfuse.fuse_mount(path, arguments))
        if not channel:
            raise RuntimeError
        device = libfuse.fuse_chan_fd(channel)
        unmount = partial(libfuse.fuse_unmount, path, channel)
    try:
        yield os.dup(device)  # unmounting closes libfuse's, which threads may be about to use
    finally:
        unmount()


def _mount_options(allow_other: bool) -> dict[str, object]:
    return {**_MOUNT_OPTIONS, **(_FOR_OTHERS if allow_other else {})}
