"""Paired timing: both sides take turns in one run, and only their ratio is trusted."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

ROUNDS = 5

Measure: TypeAlias = Callable[[], float]  # seconds


class Result(NamedTuple):
    work: str
    beside: str
    ours: str
    theirs: str
    ratio: float
    spread: tuple[float, float]

    def row(self) -> str:
        ratio = f"**{self.ratio:.2f}x** ({self.spread[0]:.2f} to {self.spread[1]:.2f})"
        return f"| {self.work} | {self.beside} | {self.ours} | {self.theirs} | {ratio} |"


Results: TypeAlias = Iterator[Result]


def timed(work: Callable[[], object], before: Callable[[], object] = lambda: None) -> Measure:
    def measure() -> float:
        before()
        gc.collect()
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return measure


def averaged(measure: Measure, runs: int) -> Measure:
    """For a side so much quicker than the other that one run would be mostly noise."""
    return lambda: statistics.mean(measure() for _ in range(runs))


def compare(
    work: str, beside: str, ours: Measure, theirs: Measure, count: int = 0, rounds: int = ROUNDS
) -> Result:
    """The median ratio of `rounds` pairs, after one pair that warms both sides."""
    pairs = [(ours(), theirs()) for _ in range(rounds + 1)][1:]
    ratios = [peer / tdfs for tdfs, peer in pairs]
    medians = map(statistics.median, zip(*pairs, strict=True))
    mine, peers = (_rate(count / seconds) if count else f"{seconds:.2f} s" for seconds in medians)
    return Result(work, beside, mine, peers, statistics.median(ratios), (min(ratios), max(ratios)))


def _rate(per_second: float) -> str:
    return f"{per_second / 1000:,.1f}k/s" if per_second >= 1000 else f"{per_second:.0f}/s"


def require_equal(ours: object, theirs: object, what: str) -> None:
    if ours != theirs:
        raise SystemExit(f"tdfs and its peer disagree about {what}")
