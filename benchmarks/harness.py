"""How a row is declared, and how it is measured beside its peers."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from benchmarks.results import Cost, Result, summarise

Measure: TypeAlias = Callable[[], Cost]


class Peer(NamedTuple):
    """Another way to do a row's work."""

    name: str
    prepare: Callable[[], Measure]  # opens the peer, and checks that it gives tdfs's bytes
    table: str = "peers"  # of docs/benchmarks.md
    pairs: int = 5
    warm_up: bool = True  # False where the check has already done the work on both sides
    our_runs: int = 1  # averaged, where tdfs is so much quicker that one run would be mostly noise


class Row(NamedTuple):
    """One piece of work: how tdfs does it, and who else does.

    Its group is suspended while it is measured, so `try` or `with` around the `yield` holds for
    that long. Whatever only a peer needs belongs in `Peer.prepare`, which `--against` never calls.
    """

    work: str
    ours: Measure
    peers: Sequence[Peer]
    count: int = 0  # of samples or the like, to show a rate in place of seconds
    pairs: int | None = None  # for a long run in a new process: this many, with no warm-up


Rows: TypeAlias = Iterator[Row]


def timed(
    work: Callable[[], object], before: Callable[[], object] = lambda: None
) -> Callable[[], float]:
    def measure() -> float:
        before()
        gc.collect()
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return measure


def require_equal(ours: object, theirs: object, what: str) -> None:
    if ours != theirs:
        raise AssertionError(f"tdfs and its peer disagree about {what}")


def beside_peers(rows: Rows, pairs: int | None) -> Iterator[Result]:
    """Both sides take turns in this process, and only their ratio is trusted."""
    for row in rows:
        for peer in row.peers:
            ours, theirs = _averaged(row.ours, peer.our_runs), peer.prepare()
            if peer.warm_up and not row.pairs:
                row.ours()
                theirs()
            costs = [(ours(), theirs()) for _ in range(pairs or row.pairs or peer.pairs)]
            yield from summarise(peer.table, row.work, peer.name, row.count, costs)


def _averaged(measure: Measure, runs: int) -> Measure:
    return measure if runs == 1 else lambda: statistics.mean(measure() for _ in range(runs))
