"""tdfs's side of each row in two checkouts, each in a process of its own.

This module must not import tdfs, even indirectly: a process imports it before it knows its side.
"""

import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from benchmarks.results import AGAINST, CHECKOUT, Cost, Result, commit, summarise
from benchmarks.workloads import Workloads

MIN_PAIRS = 8
SECONDS_A_ROW = 8  # quick rows go on for this long, since more pairs narrow the interval

_state = SimpleNamespace()  # in a side's process: its workloads, group and current row


class Side(ProcessPoolExecutor):
    """A process that runs this checkout's benchmarks on `checkout`'s tdfs."""

    def __init__(self, checkout: Path, workloads: Workloads) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"), _become, (checkout, workloads))
        self.name = commit(checkout)

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        return self.submit(function, *arguments).result()


def compare(group: str, ours: Side, theirs: Side, pairs: int | None) -> Iterator[Result]:
    """Only one side works at a time, also while they prepare, so the first writes the data."""
    sides = ours, theirs
    try:
        for side in sides:
            side.call(_start_group, group)
        while row := [side.call(_next_row) for side in sides][0]:  # noqa: RUF015 - both must move
            work, count, own_pairs = row
            if not own_pairs:
                _pair(ours, theirs, 0)  # warms both
            costs = _pairs(ours, theirs, pairs or own_pairs)
            yield from summarise(AGAINST, work, theirs.name, count, costs)
    finally:
        for side in sides:
            side.call(_end_group)


def _pairs(ours: Side, theirs: Side, wanted: int | None) -> list[tuple[Cost, Cost]]:
    costs: list[tuple[Cost, Cost]] = []
    end = time.monotonic() + (0 if wanted else SECONDS_A_ROW)
    while len(costs) < (wanted or MIN_PAIRS) or time.monotonic() < end:
        costs.append(_pair(ours, theirs, len(costs)))
    return costs


def _pair(ours: Side, theirs: Side, number: int) -> tuple[Cost, Cost]:
    """The sides go first in turn, so that a machine that is speeding up favours neither."""
    order = (theirs, ours) if number % 2 else (ours, theirs)
    costs = {side: side.call(_measure) for side in order}
    return costs[ours], costs[theirs]


def _become(checkout: Path, workloads: Workloads) -> None:
    """Makes this process, and every Python that it starts, import tdfs from `checkout`."""
    # The checkout itself cannot go on the path: it has benchmarks of its own.
    packages = workloads.scratch("packages")
    for name, root in {"tdfs": checkout, "indexer": checkout, "benchmarks": CHECKOUT}.items():
        (packages / name).symlink_to(root / name)
    sys.path.insert(0, str(packages))
    os.environ["PYTHONPATH"] = str(packages)
    os.chdir(packages)
    if "tdfs" in sys.modules:
        raise RuntimeError("tdfs was imported before its checkout was chosen")
    multiprocessing.set_start_method(None, force=True)  # or DataLoader workers would be spawned too
    workloads.prepare_process()
    _state.workloads, _state.rows = workloads, None


def _start_group(name: str) -> None:
    from benchmarks.groups import GROUPS

    _state.rows = GROUPS[name](_state.workloads)


def _next_row() -> tuple[str, int, int | None] | None:
    if shared := next(_state.workloads.data.glob("*/tdfs.sqlite"), None):
        raise RuntimeError(f"both sides would use {shared}: give build_index an output")
    row = _state.row = next(_state.rows, None)
    return row and (row.work, row.count, row.pairs)


def _measure() -> Cost:
    return _state.row.ours()


def _end_group() -> None:
    if _state.rows:
        _state.rows.close()
    _state.rows = _state.row = None
