"""Keeping a fork from happening while another thread is inside SQLite.

SQLite has mutexes for the whole process. A child that inherits one while it is held hangs at its
first query. So each thread holds a gate of its own around its calls, and a fork takes all of them.
"""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

STEPS_BETWEEN_PAUSES = 100_000  # of SQLite's virtual machine: a few milliseconds

_thread = threading.local()
_gates: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet()
_forking = threading.RLock()
_taken: "list[threading.RLock] | None" = None


def fork_gate() -> "threading.RLock":
    """Hold this around every call into SQLite. It makes no thread wait for another."""
    gate: threading.RLock | None = getattr(_thread, "gate", None)
    if gate is None:
        with _forking:
            gate = _thread.gate = threading.RLock()
            _gates.add(gate)
    return gate


def pause_for_forks() -> int:
    """A progress handler for long statements. It also gives Python a chance to handle Ctrl-C."""
    if _taken is not None:
        gate = fork_gate()
        gate.release()
        with _forking:
            gate.acquire()
    return 0


@contextmanager
def outside_the_gate() -> Iterator[None]:
    """For a function that SQLite calls, while it waits for threads that have gates of their own."""
    gate = fork_gate()
    gate.release()
    try:
        yield
    finally:
        gate.acquire()


def _take_gates() -> None:
    global _taken
    _forking.acquire()
    _taken = []
    for gate in list(_gates):
        gate.acquire()
        _taken.append(gate)


def _release_gates() -> None:
    global _taken
    for gate in _taken or ():
        gate.release()
    _taken = None
    _forking.release()


os.register_at_fork(
    before=_take_gates, after_in_parent=_release_gates, after_in_child=_release_gates
)
