"""Which samples or episodes a grid shows, and in what order. All of it is in the page's address."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np
from werkzeug.datastructures import MultiDict

from indexer import Index, ReasonToStop, Snapshot, Subset, Timeline, open_snapshot
from indexer.schema import Integers
from tdfs.permutation import Permutation

PAGE_SIZE = 48

_MOST_EARLY_MATCHES = 1 << 16
_STEPS_AT_ONCE = 1 << 18


class Address(NamedTuple):
    """The state of a grid. An empty value is left out of its address."""

    where: str = ""
    seed: str = ""  # of a shuffle
    to: str = ""  # a number or key that was jumped to
    sort: str = ""  # a column, with a minus before it for the greatest first
    split: str = ""

    @classmethod
    def of(cls, arguments: MultiDict[str, str]) -> "Address":
        to = arguments.get("to", "")
        stripped = cls(*(arguments.get(name, "").strip() for name in cls._fields))
        return stripped._replace(to=to) if stripped.to else stripped  # a key may end in a space

    @property
    def condition(self) -> str:
        in_split = self.split and "split = '{}'".format(self.split.replace("'", "''"))
        return (
            f"{in_split} AND ({self.where}\n)"
            if in_split and self.where
            else in_split or self.where
        )

    def arguments(self, **changes: object) -> dict[str, str]:
        return {
            name: str(v) for name, v in (self._asdict() | changes).items() if v not in ("", None)
        }


@dataclass
class Listing:
    """Numbers in an order. While a search runs, only the first `length` of `found` are known."""

    length: int
    numbers: Callable[[Integers], Integers] = lambda positions: positions
    found: int | None = None
    error: str = ""

    @classmethod
    def of(cls, numbers: Integers, found: int | None = None) -> "Listing":
        return cls(len(numbers), numbers.take, found)

    @property
    def is_whole(self) -> bool:
        return self.found is None

    @property
    def pages(self) -> int:
        return max(1, -(-self.length // PAGE_SIZE))

    def shuffled(self, seed: str) -> "Listing":
        if not seed or self.error:
            return self
        if not self.is_whole:  # a shuffle needs them all
            return Listing(0, found=self.found)
        order = Permutation(self.length, "viewer", seed)
        return Listing(self.length, lambda positions: self.numbers(order[positions]))

    def at(self, position: int) -> int | None:
        is_known = 0 <= position < self.length
        return int(self.numbers(np.array([position]))[0]) if is_known else None

    @staticmethod
    def page_of(position: int) -> int:
        return position // PAGE_SIZE + 1

    def page(self, page: int) -> dict[int, int] | None:
        """The number at each position, or None if they are not known yet. The first page is 1."""
        start, stop = (page - 1) * PAGE_SIZE, page * PAGE_SIZE
        if stop > self.length and not self.is_whole:
            return None
        positions = np.arange(start, min(stop, self.length))
        return dict(zip(positions.tolist(), self.numbers(positions).tolist(), strict=True))


class Search:
    """The samples that meet a condition. One thread runs it, and others may look on.

    Attributes:
        found: How many match so far.
        first: The lowest numbers that match, as far as they are certain yet.
    """

    def __init__(self, snapshot: Snapshot, condition: str) -> None:
        self._snapshot, self._condition = snapshot, condition
        self.found = 0
        self.first: Integers = np.zeros(0, np.int64)

    def run(self, stop: ReasonToStop) -> Subset:
        return Subset.of(len(self._snapshot), self._matches(stop))

    def _matches(self, stop: ReasonToStop) -> Iterator[Integers]:
        columns = self._snapshot.columns
        is_in_order = columns.matches_are_in_order
        for numbers in columns.matches(self._condition, stop=stop):
            if is_in_order and self.found < _MOST_EARLY_MATCHES:
                self.first = np.concatenate([self.first, numbers])
            self.found += len(numbers)
            yield numbers


def in_order_of(snapshot: Snapshot, sort: str, subset: Subset | None) -> Integers:
    """As SQL sorts: numbers and then text. Samples with no value come last either way."""
    values = snapshot.columns.array(sort.removeprefix("-"), subset)
    numbers = np.arange(len(values)) if subset is None else subset[np.arange(len(values))]
    if values.dtype == object:
        ordered = sorted(set(values) - {None}, key=lambda v: (type(v) is bytes, type(v) is str, v))
        ranks = dict(zip(ordered, count())) | {None: np.nan}
        values = np.fromiter(map(ranks.__getitem__, values), float, len(values))
    if sort.startswith("-"):
        values = -values if values.dtype.kind == "f" else ~values
    return numbers[np.argsort(values, kind="stable")]


class EpisodeList(NamedTuple):
    """Where on the timeline each episode of `IndexedShardDataset.episodes` lies."""

    timeline: Timeline
    starts: Integers
    lengths: Integers

    def steps(self, number: int) -> range:
        return range(int(self.starts[number]), int(self.starts[number] + self.lengths[number]))

    def starting_in(self, samples: Subset) -> Integers:
        return np.flatnonzero(samples.holds(self.timeline.place(self.starts)[0]))

    def holding(self, shard: int, sample: int) -> int:
        """The first episode with a step in a sample of a shard."""
        first, end = self.timeline.shard_starts[shard : shard + 2].tolist()
        for start in range(first, end, _STEPS_AT_ONCE):
            steps = np.arange(start, min(start + _STEPS_AT_ONCE, end))
            if len(own := steps[self.timeline.place(steps)[0] == sample]):
                return int(self.starts.searchsorted(own[0], "right")) - 1
        raise LookupError(f"sample {sample} has no steps")


def has_episodes(snapshot: Snapshot) -> bool:
    """Transitions with nothing to mark their episodes are taken to have one in each shard."""
    has_next = any(field.name[:-1] == ("next",) for field in snapshot.schema.fields)
    return has_next or _is_marked(snapshot)


def list_episodes(index: Index) -> EpisodeList:
    from tdfs.dataset.dataset import IndexedShardDataset  # torch takes seconds to load

    snapshot = open_snapshot(index)
    by = None if _is_marked(snapshot) else "shard"
    lengths = IndexedShardDataset(index, split="all").episodes(by=by).lengths
    assert lengths.sum() == len(snapshot.timeline)  # they follow one another, with no gaps
    return EpisodeList(snapshot.timeline, lengths.cumsum() - lengths, lengths)


def _is_marked(snapshot: Snapshot) -> bool:
    names = {field.name for field in snapshot.schema.fields}
    names |= {(name,) for name in snapshot.columns.shown}
    usual = (
        (key,) if isinstance(key, str) else key for key in (*Timeline.USUAL_IDS, Timeline.USUAL_END)
    )
    return bool(snapshot.timeline.declared) or any({key, (".".join(key),)} & names for key in usual)
