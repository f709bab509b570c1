"""Answering the kernel's FUSE messages without libfuse."""

import errno
import threading
from collections.abc import Callable
from contextlib import suppress

from tdfs.mounting.fuse import protocol
from tdfs.mounting.fuse.operations import errno_of
from tdfs.mounting.fuse.protocol import Message, Operation

_THREADS = 16


class Server:
    """A subclass has a method named after each `Operation` that it answers.

    The method returns the reply, or None where the kernel expects none.
    """

    most_pages = 32  # in one read

    def __init__(self) -> None:
        self._methods: dict[int, Callable[[Message], bytes | None] | None] = {
            operation: getattr(self, operation.name.lower(), None) for operation in Operation
        }

    def serve(self, device: int, on_ready: Callable[[], None]) -> None:
        """Returns once the mount has ended. `on_ready` may use the mount."""
        if not (first := protocol.receive(device)):
            return
        protocol.send(device, first, protocol.greeting(first, self.most_pages))
        for _ in range(_THREADS - 1):
            threading.Thread(target=self._answer_all, args=(device,), daemon=True).start()
        on_ready()
        self._answer_all(device)

    def _answer_all(self, device: int) -> None:
        while message := protocol.receive(device):
            reply, code = self._answer(message)
            if reply is not None:
                with suppress(OSError):  # its sender gave up, or the mount has ended
                    protocol.send(device, message, reply, code)

    def _answer(self, message: Message) -> tuple[bytes | None, int]:
        method = self._methods.get(message.operation)
        if method is None:
            return b"", errno.ENOSYS
        try:
            return method(message), 0
        except Exception as error:  # noqa: BLE001  (the daemon must live on)
            return b"", errno_of(error, method.__name__)
