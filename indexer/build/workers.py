"""Scanning shards in parallel, in order, with few results waiting at a time."""

import multiprocessing
import os
import signal
import threading
import time
import warnings
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from contextlib import contextmanager, suppress

from indexer.build.scan import Scan, scan_shard
from indexer.build.sources import Wanted
from indexer.errors import TdfsError
from indexer.tables import Options

_WORTH_PROCESSES_BYTES = 8 << 20
_MOST_DEFAULT_JOBS = 16  # one process inserts, and cannot keep up with more


def scan_all(
    shards: list[Wanted], options: Options, jobs: int | None
) -> Generator[Scan, None, None]:
    if jobs is None:
        jobs = min(_usable_cores(), _MOST_DEFAULT_JOBS) if _is_much_work(shards) else 1
    jobs = min(jobs, len(shards))
    # A DataLoader worker may not have children.
    if jobs <= 1 or multiprocessing.current_process().daemon:
        yield from (scan_shard(shard, options) for shard in shards)
        return
    with _process_pool(jobs) as pool:
        yield from _scan_on(pool, shards, options, window=2 * jobs)


def _scan_on(
    executor: Executor, shards: list[Wanted], options: Options, window: int
) -> Iterator[Scan]:
    pending: deque[Future[Scan]] = deque()
    done = 0
    try:
        for done in range(len(shards)):
            while len(pending) < min(window, len(shards) - done):
                pending.append(executor.submit(scan_shard, shards[done + len(pending)], options))
            yield pending.popleft().result()
    except BrokenExecutor:
        raise TdfsError(
            f"{shards[done].location}: a worker died while scanning this shard or one just after "
            "it. If memory ran out, use fewer jobs."
        ) from None
    finally:
        for future in pending:
            future.cancel()


@contextmanager
def _process_pool(jobs: int) -> Iterator[Executor]:
    # Forked, because spawned workers would run the caller's script again from its top.
    others = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("fork"), _adopt, (os.getpid(),))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*multi-threaded.*fork", DeprecationWarning)
        pool.submit(int)  # forks every worker
    workers = set(multiprocessing.active_children()) - others
    try:
        yield pool
    except BaseException:
        # Waiting for scans that nobody wants could take minutes, and so could a clean shutdown.
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.terminate()
        raise
    pool.shutdown()


def _adopt(parent: int) -> None:
    """Leave Ctrl-C to the parent, and do not outlive it."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=watch, daemon=True).start()


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _is_much_work(shards: list[Wanted]) -> bool:
    total = 0
    for shard in shards:
        with suppress(OSError):
            total += os.path.getsize(shard.location)
        if total > _WORTH_PROCESSES_BYTES:
            return True
    return False
