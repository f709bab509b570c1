"""A pool of forked processes, any of which may be killed at any moment.

`ProcessPoolExecutor`'s workers share one pipe, and it hangs if one dies while writing its result.
"""

import multiprocessing
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from queue import SimpleQueue
from typing import Any, TypeVar

_T = TypeVar("_T")


class ProcessPool(ThreadPoolExecutor):
    """Each thread waits for one process. Shutting down ends the work under way."""

    def __init__(self, jobs: int) -> None:
        super().__init__(jobs)
        self._idle: SimpleQueue[Connection] = SimpleQueue()
        self._processes = [self._fork() for _ in range(jobs)]

    def submit(self, function: Callable[..., _T], /, *arguments: Any) -> Future[_T]:  # type: ignore[override]
        return super().submit(self._call, function, arguments)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        for process in self._processes:
            process.kill()
            process.join()
        super().shutdown(wait, cancel_futures=cancel_futures)

    def _fork(self) -> BaseProcess:
        # Forked, because spawned workers would run the caller's script again from its top.
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, os.getpid()), daemon=True)
        with theirs, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*multi-threaded.*fork", DeprecationWarning)
            process.start()
        self._idle.put(ours)
        return process

    def _call(self, function: Callable[..., _T], arguments: tuple[Any, ...]) -> _T:
        connection = self._idle.get()
        try:
            connection.send((function, arguments))
            outcome: _T | Exception = connection.recv()
        except (EOFError, OSError):
            raise BrokenExecutor from None
        finally:
            self._idle.put(connection)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


def _serve(connection: Connection, parent: int) -> None:
    """Leaves Ctrl-C to the parent, and does not outlive it."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=watch, daemon=True).start()
    while True:
        function, arguments = connection.recv()
        try:
            connection.send(function(*arguments))
        except Exception as error:  # noqa: BLE001  (it is raised again in the parent)
            connection.send(error)
