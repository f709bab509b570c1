"""Finding a usable libfuse, or saying exactly what is missing, and mounting with it."""

import ctypes
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from indexer.errors import MountError
from indexer.names import FILESYSTEM_TYPE
from tdfs.mounting.files import (
    BLOCK,
    FOREVER,
    LONGEST_NAME,
    Files,
    as_file,
    blocks_in,
    errno_of,
    link_text,
    read_exactly,
)
from tdfs.mounting.nodes import Node

DEVICE = "/dev/fuse"
_FILE_NAMES = {3: ("libfuse3.so.4", "libfuse3.so.3"), 2: ("libfuse.so.2",)}
_HELPERS = {3: "fusermount3", 2: "fusermount"}
_INSTALL = "install the package fuse3, as with `sudo apt-get install fuse3`"
_WITHOUT_FUSE = "`tdfs ls`, `tdfs cat` and the Dataset work without FUSE."

_MOUNT_OPTIONS = {"ro": True, "fsname": "tdfs", "subtype": FILESYSTEM_TYPE.removeprefix("fuse.")}
# Without the second, the kernel would let every user read every file.
_FOR_OTHERS = {"allow_other": True, "default_permissions": True}
_ANY_BYTES = "latin-1"  # as fusepy's encoding, it lets any name through
_MOST_KEPT_THREADS = 1024  # a thread's state outlives it, and libfuse starts new ones now and then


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
            raise _refusal(mountpoint)
        device = libfuse.fuse_session_fd(session)
        unmount = partial(libfuse.fuse_session_unmount, session)
    else:
        libfuse.fuse_mount.restype = ctypes.c_void_p
        channel = ctypes.c_void_p(libfuse.fuse_mount(path, arguments))
        if not channel:
            raise _refusal(mountpoint)
        device = libfuse.fuse_chan_fd(channel)
        unmount = partial(libfuse.fuse_unmount, path, channel)
    try:
        yield os.dup(device)  # unmounting closes libfuse's, which threads may be about to use
    finally:
        unmount()


def serve_with_fusepy(
    library: Library,
    files: Files,
    mountpoint: Path,
    on_ready: Callable[[], None],
    *,
    allow_other: bool,
) -> None:
    """Mounts with libfuse 2, and serves one tree until it is unmounted."""
    os.environ["FUSE_LIBRARY_PATH"] = library.path  # read when fusepy is imported
    import fuse

    class Binding(fuse.FUSE):  # type: ignore[misc]
        """Setting attributes one by one from a dict, as fusepy does, is a fifth of `ls -l`."""

        def fgetattr(self, path: bytes, status: Any, _: Any) -> None:  # its `getattr` calls this
            status[0] = status_of(self.operations("getattr", path.decode(_ANY_BYTES)))

        def readdir(self, path: bytes, buffer: Any, add: Any, *_: Any) -> None:
            for name, node in self.operations("readdir", path.decode(_ANY_BYTES)):
                if add(buffer, name, shared_status(node.mode, 0), 0):
                    break

    @lru_cache(1024)
    def shared_status(mode: int, mtime: int) -> Any:
        times = dict.fromkeys(["st_atimespec", "st_mtimespec", "st_ctimespec"], (mtime, 0))
        return fuse.c_stat(st_mode=mode, st_nlink=1, **times)

    def status_of(node: Node) -> Any:
        status = fuse.c_stat.from_buffer_copy(shared_status(node.mode, node.mtime))
        status.st_size, status.st_blocks = node.size, blocks_in(node.size)
        return status

    timeouts = dict.fromkeys(["entry_timeout", "attr_timeout", "negative_timeout"], FOREVER)
    options = _mount_options(allow_other) | timeouts | {"kernel_cache": True, "foreground": True}
    options |= {"uid": os.getuid(), "gid": os.getgid()}
    path = os.fsencode(mountpoint).decode(_ANY_BYTES)
    try:
        Binding(_Operations(files, on_ready), path, encoding=_ANY_BYTES, **options)
    except RuntimeError:
        raise _refusal(mountpoint) from None


class _Operations:
    """`Files` as fusepy's operations. Its base class would add a round trip to every `close`."""

    use_ns = True

    def __init__(self, files: Files, on_ready: Callable[[], None]) -> None:
        self._files, self._on_ready = files, on_ready
        self._thread, self._room_for_threads = threading.local(), _MOST_KEPT_THREADS

    def __call__(self, operation: str, path: str, *arguments: Any) -> Any:
        if not hasattr(self._thread, "is_kept") and self._room_for_threads > 0:
            # Or Python would make and destroy a thread state for each call from libfuse.
            ctypes.pythonapi.PyGILState_Ensure()
            self._thread.is_kept = True
            self._room_for_threads -= 1
        try:
            return getattr(self, operation)(path.encode(_ANY_BYTES), *arguments)
        except Exception as error:  # noqa: BLE001  (fusepy would say EINVAL for most)
            raise OSError(errno_of(error, operation), operation) from None

    def init(self, path: bytes) -> None:
        self._on_ready()

    def getattr(self, path: bytes) -> Node:
        return self._files[path]

    def readdir(self, path: bytes) -> list[tuple[bytes, Node]]:
        return list(self._files.listing(path))

    def readlink(self, path: bytes) -> str:
        return link_text(self._files[path]).decode(_ANY_BYTES)

    def open(self, path: bytes, flags: int) -> int:
        as_file(self._files[path]).open()
        return 0

    def read(self, path: bytes, size: int, offset: int, handle: int) -> bytes:
        return read_exactly(as_file(self._files[path]), path, offset, size)

    def statfs(self, path: bytes) -> dict[str, int]:
        blocks = blocks_in(self._files.size)
        return {"f_bsize": BLOCK, "f_frsize": BLOCK, "f_namemax": LONGEST_NAME, "f_blocks": blocks}


def _refusal(mountpoint: Path) -> MountError:
    return MountError(
        f"{mountpoint}: libfuse could not mount. In a container, that needs `--device {DEVICE} "
        "--cap-add SYS_ADMIN --security-opt apparmor:unconfined`."
    )


def _mount_options(allow_other: bool) -> dict[str, object]:
    return {**_MOUNT_OPTIONS, **(_FOR_OTHERS if allow_other else {})}
