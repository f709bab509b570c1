"""Scanning shards in parallel, in order, with few results waiting at a time."""

import multiprocessing
import os
import signal
import threading
import time
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from itertools import islice
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from queue import SimpleQueue
from typing import Any, TypeAlias, TypeVar

from indexer.building.found import FoundShard
from indexer.building.scan import scan_shard
from indexer.database.scans import Scanned
from indexer.errors import TdfsError
from indexer.options import BuildOptions
from indexer.storage.locations import Access, is_local
from indexer.units import core_count

_WORTH_PROCESSES_BYTES = 8 << 20
_BYTES_LIKE_A_FOLDER = 128 << 10  # of a tar that takes as long to scan
_MOST_DEFAULT_JOBS = 16  # one process inserts, and cannot keep up with more
_ASSUMED_CLUSTER_JOBS = 32
_SECONDS_TO_DRAIN = 5

Progress: TypeAlias = Callable[[int, int], None]  # shards done, and shards in all
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Workers:
    """Who scans the shards of a build, and who is told how far it has come.

    With an `executor`, `jobs` says how many scans it can take. Otherwise it counts processes.
    """

    jobs: int | None = None
    executor: Executor | None = None
    progress: Progress = lambda done, total: None

    def __post_init__(self) -> None:
        if self.jobs is not None and self.jobs < 1:
            raise ValueError(f"jobs must be at least 1, not {self.jobs}")

    def scan(
        self, shards: list[FoundShard], options: BuildOptions, access: Access
    ) -> Generator[Scanned, None, None]:
        tasks = (
            partial(scan_shard, s, options, access if s.endings else access.only(s.location))
            for s in shards
        )
        return self.run(tasks, shards, is_much_work=lambda: _is_much_work(shards))

    def run(
        self,
        tasks: Iterator[Callable[[], _Result]],
        shards: list[FoundShard],
        is_much_work: Callable[[], bool] = lambda: True,
    ) -> Generator[_Result, None, None]:
        """In order. Each task has a shard, which is named if its worker fails."""
        jobs = self.jobs
        if self.executor:
            yield from _in_order(self.executor, shards, tasks, 2 * (jobs or _ASSUMED_CLUSTER_JOBS))
            return
        if jobs is None:
            jobs = min(core_count(), _MOST_DEFAULT_JOBS) if is_much_work() else 1
        jobs = min(jobs, len(shards))
        # A DataLoader worker may not have children.
        if jobs <= 1 or multiprocessing.current_process().daemon:
            yield from (task() for task in tasks)
            return
        with ProcessPool(jobs) as pool:
            yield from _in_order(pool, shards, tasks, window=2 * jobs)


def _in_order(
    executor: Executor,
    shards: list[FoundShard],
    tasks: Iterator[Callable[[], _Result]],
    window: int,
) -> Iterator[_Result]:
    pending: deque[Future[_Result]] = deque()
    try:
        for shard in shards:
            try:
                for task in islice(tasks, window - len(pending)):
                    pending.append(executor.submit(_run, task, uuid.uuid4().hex))
                scan = pending.popleft().result()
            except TdfsError:
                raise
            except BrokenExecutor:
                raise TdfsError(
                    "a worker died while scanning this shard or one just after "
                    "it. If memory ran out, use fewer jobs.",
                    shard=shard.location,
                ) from None
            except Exception as error:  # each executor has errors of its own
                cause = f"{type(error).__name__}: {error}"
                raise TdfsError(f"its scan failed ({cause})", shard=shard.location) from error
            yield scan
    except (TdfsError, GeneratorExit):
        # Dask logs a traceback for any result that is on its way when the caller closes the client.
        wait(pending, timeout=0 if isinstance(executor, ProcessPool) else _SECONDS_TO_DRAIN)
        raise
    finally:
        for future in pending:
            future.cancel()


def _run(task: Callable[[], _Result], _unique: str) -> _Result:
    """Dask would answer a call that it has seen before from memory, though the shard changed."""
    return task()


def _is_much_work(shards: list[FoundShard]) -> bool:
    total = 0
    for shard in shards:
        total += shard.local_size() or _BYTES_LIKE_A_FOLDER
        if not is_local(shard.location) or total > _WORTH_PROCESSES_BYTES:
            return True
    return False


class ProcessPool(ThreadPoolExecutor):
    """Each thread waits for one process. Shutting down ends the work under way."""

    def __init__(self, jobs: int) -> None:
        super().__init__(jobs)
        self._idle: SimpleQueue[Connection] = SimpleQueue()
        self._processes = [self._fork() for _ in range(jobs)]

    def submit(self, function: Callable[..., _Result], /, *arguments: Any) -> Future[_Result]:  # type: ignore[override]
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

    def _call(self, function: Callable[..., _Result], arguments: tuple[Any, ...]) -> _Result:
        connection = self._idle.get()
        try:
            connection.send((function, arguments))
            outcome: _Result | Exception = connection.recv()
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
