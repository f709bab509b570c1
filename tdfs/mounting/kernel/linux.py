"""Mounting the image, and whether this machine allows it."""

import ctypes
import errno
import os
import re
import signal
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from indexer import kernel_mounts
from indexer.errors import MountError, reason
from indexer.names import IMAGE_NAME
from tdfs.mounting.libfuse import DEVICE
from tdfs.mounting.server import Server

FILESYSTEM = b"erofs"
PACKED_NAME = "packed"  # the file beside the image that is its second device

_FIRST_WITH_FILES = 6, 12, 0
_FIRST_SAFE = 6, 12, 2  # before that, blocks smaller than a page crash the kernel
_FIRST_TO_REPORT_SHORT_READS = 7, 0, 1  # a kernel called 7.0.0 may be from before the fix
_FSOPEN, _FSCONFIG, _FSMOUNT = 430, 431, 432  # the C library has them only since glibc 2.36
_SET_FLAG, _SET_STRING, _CREATE = 0, 1, 6
_CLOSE_ON_EXEC = 1
_READ_ONLY, _NO_SUID, _NO_DEVICES = 1, 2, 4
_DETACH = 2
_WITHOUT_KERNEL = "The mount works without --kernel."


def check_support() -> None:
    if sys.platform != "linux":
        raise MountError("--kernel needs Linux")
    if os.geteuid():
        raise MountError("--kernel needs root", remedy=_WITHOUT_KERNEL)
    if (found := _version()) < _FIRST_SAFE:
        cause = f"--kernel needs Linux 6.12.2 or later, and this kernel is {os.uname().release}"
        if found >= _FIRST_WITH_FILES:
            cause += ", which such a mount may crash (CVE-2024-56750)"
        raise MountError(cause, remedy=_WITHOUT_KERNEL)
    try:
        os.close(_call(_FSOPEN, FILESYSTEM, _CLOSE_ON_EXEC))  # this loads the module if need be
    except OSError as error:
        raise _refusal(error.errno or 0) from None


def reports_short_reads() -> bool:
    """Whether it is an error to EROFS when a read of its image gives fewer bytes than it wants."""
    return _version() >= _FIRST_TO_REPORT_SHORT_READS


def _refusal(code: int) -> MountError:
    """What an error number from mounting EROFS means."""
    causes = {
        errno.ENODEV: "--kernel needs EROFS, which this kernel does not have",
        errno.ENOTBLK: "--kernel needs EROFS built with CONFIG_EROFS_FS_BACKED_BY_FILE",
        errno.EPERM: "--kernel needs the host's root, with CAP_SYS_ADMIN",
    }
    other = f"the kernel cannot mount the EROFS image: {os.strerror(code)}"
    return MountError(causes.get(code, other), remedy=_WITHOUT_KERNEL)


def serve_image(server: Server, mountpoint: Path, on_ready: Callable[[], None]) -> None:
    """Mounts EROFS on the server's two files. Returns once unmounted, and unmounts if interrupted.

    The FUSE layer has no mount point, and only EROFS holds it open. So no one else can reach it,
    and it ends by itself when EROFS is unmounted or fails to mount.
    """
    try:
        device = os.open(DEVICE, os.O_RDWR)
        layer = _mount_fuse_nowhere(device)
    except OSError as error:
        raise MountError(f"{mountpoint}: cannot mount FUSE: {reason(error)}") from None
    folder = f"/proc/{os.readlink('/proc/self')}/fd/{layer}"
    # An interrupt that came during a fork's hooks would be swallowed.
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    mounter = _Mounter(folder, mountpoint, device)

    def finish_mounting() -> None:
        if code := mounter.wait():
            raise _refusal(code)
        # This lets go of the layer, while `folder` goes on showing that the daemon lives.
        os.dup2(device, layer, inheritable=False)
        on_ready()

    try:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        server.serve(device, finish_mounting)
    finally:
        mounter.stop()
        if kernel_mounts().get(str(mountpoint)) == f"{folder}/{IMAGE_NAME}":
            _libc().umount2(os.fsencode(mountpoint), _DETACH)


class _Mounter:
    """A child process that mounts EROFS.

    Mounting waits for the daemon's answers. A thread of the daemon would wait for ever if the
    daemon were killed just then, because it would itself keep the FUSE device open.
    """

    def __init__(self, folder: str, mountpoint: Path, device: int) -> None:
        self._code: int | None = None
        self._child = os.fork()
        if not self._child:
            code = errno.EINTR
            try:
                os.close(device)
                paths = f"{folder}/{IMAGE_NAME}", f"{folder}/{PACKED_NAME}"
                code = _mount_erofs(*paths, mountpoint)
            finally:
                os._exit(code)

    def wait(self) -> int:
        """0, or the error's number."""
        if self._code is None:
            status = os.waitpid(self._child, 0)[1]
            self._code = os.WEXITSTATUS(status) if os.WIFEXITED(status) else errno.EINTR
        return self._code

    def stop(self) -> None:
        """After this, it has either mounted or never will."""
        with suppress(ChildProcessError):  # an interrupted `wait` had already reaped it
            if self._code is None and not os.waitpid(self._child, os.WNOHANG)[0]:
                os.kill(self._child, signal.SIGKILL)
                self.wait()


def _mount_fuse_nowhere(device: int) -> int:
    """The descriptor of a FUSE mount that has no mount point, and ends with its last open file."""
    options = {
        "fd": device,
        "rootmode": f"{stat.S_IFDIR:o}",
        "user_id": os.getuid(),
        "group_id": os.getgid(),
    }
    context = _call(_FSOPEN, b"fuse", _CLOSE_ON_EXEC)
    try:
        for name, value in options.items():
            _call(_FSCONFIG, context, _SET_STRING, name.encode(), str(value).encode(), 0)
        _call(_FSCONFIG, context, _SET_FLAG, b"allow_other", 0, 0)  # EROFS decides who may read
        _call(_FSCONFIG, context, _CREATE, 0, 0, 0)
        return _call(_FSMOUNT, context, _CLOSE_ON_EXEC, _READ_ONLY)
    finally:
        os.close(context)


def _mount_erofs(image: str, second_device: str, mountpoint: Path) -> int:
    """0, or the error's number. The `mount` command might set up a loop device, which is slow."""
    flags = ctypes.c_ulong(_READ_ONLY | _NO_SUID | _NO_DEVICES)
    options = f"device={second_device}".encode()
    failed = _libc().mount(image.encode(), os.fsencode(mountpoint), FILESYSTEM, flags, options)
    return ctypes.get_errno() if failed else 0


def _version() -> tuple[int, ...]:
    numbers = re.match(r"(\d+)\.(\d+)(?:\.(\d+))?", os.uname().release)
    return tuple(map(int, numbers.groups("0"))) if numbers else ()


def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _call(*arguments: int | bytes) -> int:
    words = [ctypes.c_long(word) if isinstance(word, int) else word for word in arguments]
    result: int = _libc().syscall(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
