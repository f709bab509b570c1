"""Holding back Ctrl-C, so that it never leaves half a sample in a shard."""

import signal
from collections.abc import Callable
from contextlib import suppress
from threading import get_ident
from types import FrameType
from typing import Any


class Interrupts:
    """Inside `with`, Python's handlers of SIGINT and SIGTERM wait, unless a second signal comes.

    They stay wrapped until `close`, since swapping them for each sample would slow writing.
    """

    def __init__(self) -> None:
        self._handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
        self._busy_thread: int | None = None
        self._waiting = 0
        for number in (signal.SIGINT, signal.SIGTERM):
            if callable(handler := signal.getsignal(number)):
                self._handlers[number] = handler
                with suppress(ValueError):  # in another thread than the main one
                    signal.signal(number, self._handle)

    def __enter__(self) -> None:
        self._busy_thread = get_ident()

    def __exit__(self, *_: object) -> None:
        self._busy_thread = None
        if number := self._waiting:
            self._handle(number, None)

    def close(self) -> None:
        for number in self._handlers:
            # Writers may close in any order, and the program may have set a handler meanwhile.
            later, current = None, signal.getsignal(number)
            while isinstance(owner := getattr(current, "__self__", None), Interrupts):
                if owner is self and later:
                    later._handlers[number] = self._handlers[number]
                elif owner is self:
                    with suppress(ValueError):
                        signal.signal(number, self._handlers[number])
                later, current = owner, owner._handlers[number]

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._busy_thread == get_ident() and not self._waiting:
            self._waiting = number
        else:
            self._waiting = 0
            self._handlers[number](number, frame)
