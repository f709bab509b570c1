"""Serving the image's devices as FUSE files, with EROFS mounted on them.

The FUSE layer has no mount point, and only EROFS holds it open. So no one else can reach it, and it
ends by itself when EROFS is unmounted or fails to mount.
"""

import errno
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from indexer import IMAGE_NAME, MountError, kernel_mounts, reason
from tdfs.mounting.fuse import protocol
from tdfs.mounting.fuse.bindings import DEVICE
from tdfs.mounting.fuse.operations import FOREVER
from tdfs.mounting.fuse.protocol import ROOT, Message
from tdfs.mounting.fuse.server import Server
from tdfs.mounting.kernel import linux
from tdfs.mounting.kernel.image import MOST_PAGES, Image
from tdfs.mounting.tree.nodes import DIRECTORY_MODE, FILE_MODE, Node, PathError

_PACKED_NAME = "packed"
_MAIN, _PACKED = ROOT + 1, ROOT + 2
_INODES = {IMAGE_NAME.encode(): _MAIN, _PACKED_NAME.encode(): _PACKED}


def serve_image(image: Image, mountpoint: Path, on_ready: Callable[[], None]) -> None:
    """Returns once unmounted, and unmounts if it is interrupted."""
    try:
        device = os.open(DEVICE, os.O_RDWR)
        layer = linux.mount_fuse_nowhere(device)
    except OSError as error:
        raise MountError(f"{mountpoint}: cannot mount FUSE: {reason(error)}") from None
    folder = f"/proc/{os.readlink('/proc/self')}/fd/{layer}"
    # An interrupt that came during a fork's hooks would be swallowed.
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    mounter = _Mounter(folder, mountpoint, device)

    def finish_mounting() -> None:
        if code := mounter.wait():
            raise linux.refusal(code)
        # This lets go of the layer, while `folder` goes on showing that the daemon lives.
        os.dup2(device, layer, inheritable=False)
        on_ready()

    try:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        _Devices(image).serve(device, finish_mounting)
    finally:
        mounter.stop()
        if kernel_mounts().get(str(mountpoint)) == f"{folder}/{IMAGE_NAME}":
            linux.detach(mountpoint)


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
                paths = f"{folder}/{IMAGE_NAME}", f"{folder}/{_PACKED_NAME}"
                code = linux.mount_erofs(*paths, mountpoint)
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


class _Devices(Server):
    """A folder with a file for each device."""

    most_pages = MOST_PAGES

    def __init__(self, image: Image) -> None:
        super().__init__()
        self._readers = {_MAIN: image.read_main, _PACKED: image.packed.read}
        self._nodes = {
            ROOT: Node(DIRECTORY_MODE, 0, 0),
            _MAIN: Node(FILE_MODE, image.main.size, 0),
            _PACKED: Node(FILE_MODE, image.packed.size, 0),
        }

    def lookup(self, message: Message) -> bytes:
        inode = _INODES.get(message.body.rstrip(b"\0"))
        if inode is None:
            raise PathError(errno.ENOENT, os.strerror(errno.ENOENT))
        return protocol.entry(inode, self._nodes[inode], FOREVER)

    def forget(self, message: Message) -> None:
        """Its inodes never change."""

    batch_forget = forget

    def getattr(self, message: Message) -> bytes:
        return protocol.attributes(message.inode, self._nodes[message.inode], FOREVER)

    def open(self, message: Message) -> bytes:
        is_cached = message.inode == _PACKED
        return protocol.opened(0, protocol.KEEP_CACHE if is_cached else protocol.DIRECT_IO)

    def read(self, message: Message) -> bytes:
        _, offset, size = message.span
        return self._readers[message.inode](offset, size)

    def release(self, message: Message) -> bytes:
        return b""
