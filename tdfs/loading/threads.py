"""`threads=`: batches that are read ahead in this process, and handed out in order."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from itertools import count, islice
from typing import Any

import torch
from threadpoolctl import ThreadpoolController

_LONGEST_WAIT = 5.0  # seconds; the garbage collector may run under a lock that a thread wants
_pool_numbers = count()


class ReadAhead(Iterator[Any]):
    """The results of some jobs, of which at most `depth` are begun before they are asked for.

    The threads end with the last job, with an error, and when this is dropped. If the caller goes
    on after an error, they start again.
    """

    def __init__(self, jobs: Iterator[Callable[[], Any]], threads: int, depth: int) -> None:
        self._jobs, self._threads, self._depth = jobs, threads, depth
        self._pending: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._start()

    def __next__(self) -> Any:
        try:
            if not self._stop.alive:
                self._start()
            if not self._pending:
                raise StopIteration
            wait([self._pending[0][1]])  # an interrupt here must not lose the batch
            result = self._pending.popleft()[1].result()
            self._fill()
        except BaseException:
            self._stop()  # the traceback may keep this iterator alive for long
            raise
        if not self._pending:
            self._stop()
        return result

    def _start(self) -> None:
        name = f"tdfs-loader-{next(_pool_numbers)}"
        self._pool = ThreadPoolExecutor(self._threads, name, _use_one_core, (_open_mp(),))
        self._stop = weakref.finalize(self, _end_threads, self._pool, name)
        self._pending = deque(
            (job, self._pool.submit(job) if future.cancelled() else future)
            for job, future in self._pending
        )
        self._fill()

    def _fill(self) -> None:
        for job in islice(self._jobs, self._depth - len(self._pending)):
            self._pending.append((job, self._pool.submit(job)))


def _end_threads(pool: ThreadPoolExecutor, name: str) -> None:
    pool.shutdown(wait=False, cancel_futures=True)
    for thread in threading.enumerate():
        if thread.name.startswith(f"{name}_") and thread is not threading.current_thread():
            thread.join(_LONGEST_WAIT)


@cache
def _open_mp() -> Any:
    return ThreadpoolController().select(user_api="openmp")


def _use_one_core(open_mp: Any) -> None:
    """As a worker does. Otherwise each thread would start a team of its own for a torch operation.

    OpenMP's limit is for the calling thread alone, whereas `torch.set_num_threads` would also
    change the default for the user's later threads.
    """
    torch.get_num_threads()  # torch sets a thread's limit on first use, and would undo ours
    open_mp.limit(limits=1)
