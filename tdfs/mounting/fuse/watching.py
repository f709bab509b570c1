"""Looking for new builds while a mount is served."""

import logging
import threading
import time
import warnings
from collections.abc import Callable
from functools import lru_cache

from indexer import TdfsError, TdfsWarning, latest_build
from tdfs.mounting.fuse.job import Job
from tdfs.mounting.tree import Tree

_REST_PER_SECOND_OF_WORK = 19  # so looks that find nothing take at most a twentieth of a core
_REMEMBERED_WARNINGS = 1024

_log = logging.getLogger("tdfs.mount")


class Watcher:
    """Gives `show` the tree of each new build. Whatever goes wrong, the last one stays."""

    def __init__(self, job: Job, show: Callable[[Tree], None]) -> None:
        self._job, self._show, self._shown = job, show, job.source
        self._warn_once = lru_cache(_REMEMBERED_WARNINGS)(lambda text: _log.warning("%s", text))
        self._failure: str | None = None
        self._last_warnings: list[str] = []

    def run(self, seconds: float, stop: threading.Event) -> None:
        rest = seconds
        while not stop.wait(min(rest, threading.TIMEOUT_MAX)):
            started = time.thread_time()
            work = 0.0 if self.look() else time.thread_time() - started
            rest = max(seconds, work * _REST_PER_SECOND_OF_WORK)

    def look(self) -> bool:
        """Whether a new build is now shown."""
        is_new, failure = False, None
        with warnings.catch_warnings(record=True, action="always", category=TdfsWarning) as caught:
            try:
                is_new = self._take_in()
            except TdfsError as error:
                failure = str(error)
            except Exception as error:  # noqa: BLE001  (the mount must go on watching)
                failure = repr(error)
        texts = [str(warning.message) for warning in caught or ()]
        for text in texts:
            # A shard that is being copied is cut short at another place at each look.
            if is_new or not self._last_warnings or text in self._last_warnings:
                self._warn_once(text)
        self._last_warnings = texts
        if failure and failure != self._failure:
            _log.warning("the mount stays as it is for now: %s", failure)
        self._failure = failure
        return is_new

    def _take_in(self) -> bool:
        latest = latest_build(self._shown)
        if latest is self._shown:
            return False
        self._job.move_to(latest)
        self._show(self._job.tree())
        self._shown = latest
        return True
