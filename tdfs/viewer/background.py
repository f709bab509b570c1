"""Work that may outlast a request. A page waits a moment, and asks again for what is not done."""

import math
import threading
import time
from collections.abc import Callable, Hashable
from typing import Generic, TypeAlias, TypeVar

from indexer import ReasonToStop
from tdfs.rendering.panels import explained

_Value = TypeVar("_Value")
Work: TypeAlias = Callable[[ReasonToStop], _Value]

ABANDONED_SECONDS = 5.0  # an open page asks far more often
ERROR_SECONDS = 10.0  # after which it is tried again, since the cause may have passed


class Task(Generic[_Value]):
    """One piece of work. Once it is over it has a `value` or an `error`."""

    def __init__(self) -> None:
        self.value: _Value | None = None
        self.error = ""
        self.progress: object = None  # whatever its caller wants to watch meanwhile
        self.asked_at, self.ended_at = time.monotonic(), math.inf
        self.is_abandoned = False
        self.ended = threading.Event()

    @property
    def is_pending(self) -> bool:
        return self.value is None and not self.error

    def wait(self, deadline: float) -> "Task[_Value]":
        self.ended.wait(max(0, deadline - time.monotonic()))
        return self


class Tasks(Generic[_Value]):
    """Tasks of one kind, by key. One that no page waits for any more is stopped.

    Args:
        at_once: How many may run.
        kept: How many are remembered.
        fresh_seconds: How long a result stands for.
        most_seconds: How long one may run, if it can be stopped.
    """

    def __init__(
        self,
        at_once: int,
        kept: int,
        fresh_seconds: float = math.inf,
        most_seconds: float = math.inf,
    ) -> None:
        self._kept, self._fresh_seconds, self._most_seconds = kept, fresh_seconds, most_seconds
        self._turns, self._lock = threading.Semaphore(at_once), threading.Lock()
        self._tasks: dict[Hashable, Task[_Value]] = {}  # the latest asked for comes last

    def ask(self, key: Hashable, work: Work[_Value], progress: object = None) -> Task[_Value]:
        """The task with this key, which is started if there is none."""
        with self._lock:
            task, now = self._tasks.pop(key, None), time.monotonic()
            lasts = ERROR_SECONDS if task and task.error else self._fresh_seconds
            if not task or task.is_abandoned or now - task.ended_at > lasts:
                task = Task()
                task.progress = progress
                # A pool's threads would keep Ctrl-C waiting for the work to end.
                threading.Thread(target=self._run, args=(task, work), daemon=True).start()
            self._tasks[key], task.asked_at = task, now
            if len(self._tasks) > self._kept:
                del self._tasks[next(iter(self._tasks))]
            return task

    def _run(self, task: Task[_Value], work: Work[_Value]) -> None:
        def reason_to_stop() -> str | None:
            now = time.monotonic()
            if now - task.asked_at > ABANDONED_SECONDS:
                task.is_abandoned = True
                return "its page was left"
            is_late = now - start > self._most_seconds
            return f"it ran for more than {self._most_seconds:.0f} seconds" if is_late else None

        with self._turns:
            start = time.monotonic()
            try:
                task.value = None if reason_to_stop() else work(reason_to_stop)
            except Exception as error:  # noqa: BLE001  (the page shows it)
                task.error = "" if task.is_abandoned else explained(error)
        task.ended_at = time.monotonic()
        task.ended.set()
