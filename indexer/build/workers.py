"""Scanning shards in parallel, in order, with few results waiting at a time."""

import multiprocessing
import os
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import suppress
from functools import partial
from itertools import islice

from indexer.build.processes import ProcessPool
from indexer.build.scan import Scan, scan_shard
from indexer.build.sources import Wanted
from indexer.errors import TdfsError
from indexer.storage.access import Access
from indexer.storage.locations import is_local
from indexer.tables import Options

_WORTH_PROCESSES_BYTES = 8 << 20
_MOST_DEFAULT_JOBS = 16  # one process inserts, and cannot keep up with more
_ASSUMED_CLUSTER_JOBS = 32


def scan_all(
    shards: list[Wanted],
    options: Options,
    access: Access,
    *,
    jobs: int | None,
    executor: Executor | None,
) -> Generator[Scan, None, None]:
    tasks = (partial(scan_shard, s, options, access.only(s.location)) for s in shards)
    if executor:
        yield from _scan_on(executor, shards, tasks, 2 * (jobs or _ASSUMED_CLUSTER_JOBS))
        return
    if jobs is None:
        jobs = min(_usable_cores(), _MOST_DEFAULT_JOBS) if _is_much_work(shards) else 1
    jobs = min(jobs, len(shards))
    # A DataLoader worker may not have children.
    if jobs <= 1 or multiprocessing.current_process().daemon:
        yield from (task() for task in tasks)
        return
    with ProcessPool(jobs) as pool:
        yield from _scan_on(pool, shards, tasks, window=2 * jobs)


def _scan_on(
    executor: Executor, shards: list[Wanted], tasks: Iterator[Callable[[], Scan]], window: int
) -> Iterator[Scan]:
    pending: deque[Future[Scan]] = deque()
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
                    f"{shard.location}: a worker died while scanning this shard or one just after "
                    "it. If memory ran out, use fewer jobs."
                ) from None
            except Exception as error:  # each executor has errors of its own
                cause = f"{type(error).__name__}: {error}"
                raise TdfsError(f"{shard.location}: its scan failed ({cause})") from error
            yield scan
    finally:
        for future in pending:
            future.cancel()


def _run(task: Callable[[], Scan], _unique: str) -> Scan:
    """Dask would answer a call that it has seen before from memory, though the shard changed."""
    return task()


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _is_much_work(shards: list[Wanted]) -> bool:
    total = 0
    for shard in shards:
        with suppress(OSError):
            total += os.path.getsize(shard.location)
        if not is_local(shard.location) or total > _WORTH_PROCESSES_BYTES:
            return True
    return False
