"""What was measured: as a line of a table, and as a line of the results file."""

import json
import math
import statistics
import subprocess
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple, TypeAlias

CHECKOUT = Path(__file__).resolve().parent.parent
FILE = CHECKOUT / "build" / "benchmarks.jsonl"
HEADER = "| Work | Beside | tdfs | Peer | Ratio (range) |\n|---|---|---|---|---|"
AGAINST = "against"  # the table of the results of --against, which the docs do not show

# Seconds; or several figures, each named with its unit last, such as "Peak memory, MB".
Cost: TypeAlias = float | dict[str, float]


class Result(NamedTuple):
    """One cost on both sides, pair by pair. A ratio above 1 means that ours is the smaller."""

    table: str
    work: str
    figure: str  # empty where the cost is plain seconds
    beside: str
    count: int
    ours: list[float]
    theirs: list[float]

    @property
    def ratios(self) -> list[float]:
        return sorted(theirs / ours for ours, theirs in zip(self.ours, self.theirs, strict=True))

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    def interval(self) -> tuple[float, float] | None:
        """Holds the true median 9 times in 10, whatever the noise's shape (the sign test)."""
        ratios, pairs = self.ratios, len(self.ours)
        outside = 0
        while 20 * sum(math.comb(pairs, below) for below in range(outside + 1)) <= 2**pairs:
            outside += 1
        return (ratios[outside - 1], ratios[-outside]) if outside else None

    def medians(self) -> list[str]:
        return [self._shown(statistics.median(side)) for side in (self.ours, self.theirs)]

    def line(self) -> str:
        ratio = f"**{self.ratio:.2f}x** ({self.ratios[0]:.2f} to {self.ratios[-1]:.2f})"
        if self.table == AGAINST and (interval := self.interval()):
            ratio += f"; {len(self.ours)} pairs put it in {interval[0]:.2f} to {interval[1]:.2f}"
        work = f"{self.work}: {self.figure}" if self.figure else self.work
        return table_line(work, self.beside, *self.medians(), ratio)

    def _shown(self, cost: float) -> str:
        if self.figure:
            return f"{cost:,.1f}"
        if not self.count:
            return f"{cost:.2f} s" if cost >= 0.1 else f"{cost:.3f} s"
        rate = self.count / cost
        return f"{rate / 1000:,.1f}k/s" if rate >= 1000 else f"{rate:.0f}/s"


def table_line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def summarise(
    table: str, work: str, beside: str, count: int, pairs: Sequence[tuple[Cost, Cost]]
) -> Iterator[Result]:
    """A result for each figure of the costs."""
    named = [[cost if isinstance(cost, dict) else {"": cost} for cost in pair] for pair in pairs]
    for figure in named[0][0]:
        ours, theirs = ([pair[side][figure] for pair in named] for side in (0, 1))
        yield Result(table, work, figure, beside, count, ours, theirs)


class Log:
    """Appends to the results file at once, so that a run that is killed loses no finished row."""

    def __init__(self, path: Path, trial: bool) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        self._path = path
        started = datetime.now(UTC).isoformat(timespec="seconds")
        self._run = {"started": started, "commit": commit(CHECKOUT), "trial": trial}

    def append(self, group: str, result: Result) -> None:
        summary = {
            "ratio": result.ratio,
            "range": (result.ratios[0], result.ratios[-1]),
            "interval": result.interval(),
        }
        with self._path.open("a") as file:
            print(json.dumps(self._run | {"group": group} | result._asdict() | summary), file=file)


def latest(path: Path) -> list[Result]:
    """The last result of each row in a results file, leaving trials out."""
    found = {}
    for record in map(json.loads, path.read_text().splitlines()):
        if not record["trial"]:
            result = Result(*(record[name] for name in Result._fields))
            found[result.table, result.work, result.figure, result.beside] = result
    return list(found.values())


def commit(checkout: Path) -> str:
    """Or the folder's name, where it is not a git checkout."""
    if not (checkout / ".git").exists():
        return checkout.name
    command = ["git", "-C", checkout, "describe", "--always", "--dirty"]
    return subprocess.check_output(command, text=True).strip()
