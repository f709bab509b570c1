"""`split_path` of thousands of paths at once."""

from collections.abc import Hashable
from itertools import count
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from indexer.layout import Integers
from indexer.names import Split, split_path, to_bytes, to_text

_T = TypeVar("_T", bound=Hashable)


class Interned(NamedTuple, Generic[_T]):
    """A list as its distinct values, by first appearance, and each item's place among them."""

    values: list[_T]
    numbers: Integers

    def at(self, positions: Integers | slice = slice(None)) -> list[_T]:
        return list(map(self.values.__getitem__, self.numbers[positions].tolist()))


def intern(values: list[_T]) -> Interned[_T]:
    first_seen: dict[_T, int] = {}
    firsts = np.fromiter(map(first_seen.setdefault, values, count()), np.int64, len(values))
    return Interned(list(first_seen), np.cumsum(firsts == np.arange(len(values)))[firsts] - 1)


def split_paths(paths: list[str], split: Split) -> tuple[Interned[str], Interned[str]]:
    """Keys and suffixes.

    Most shards repeat one run of suffixes, so that only a path of each run needs splitting.
    """
    first_key = split_path(paths[0], split)[0] if paths else ""
    period = next((n for n, p in enumerate(paths) if split_path(p, split)[0] != first_key), 1)
    cycle = [split_path(path, split)[1] for path in paths[:period]]
    # Directories come last, unless the archive lists them.
    end = len(paths) - next((n for n, p in enumerate(reversed(paths)) if "." in p), len(paths))
    leaders = _keys(paths[:end:period], cycle[0], split) if all(cycle) and end else []
    is_cyclic = leaders and all(
        f"{suffix}\0".join([*leaders, ""]) == "\0".join([*paths[at:end:period], ""])
        for at, suffix in enumerate(cycle)
    )
    if not is_cyclic:
        keys, suffixes = map(intern, _split_each(paths, split))
        return keys, suffixes
    runs, places = np.divmod(np.arange(end), period)
    return (
        _spread(leaders, runs, then=paths[end:]),
        _spread(cycle, places, then=[""] * (len(paths) - end)),
    )


def _keys(paths: list[str], likely_suffix: str, split: Split) -> list[str]:
    """If all end in the suffix and have no other dot, either way of splitting cuts there."""
    joined = "\0".join([*paths, ""])
    keys = joined.split(f"{likely_suffix}\0")[:-1]
    is_sure = len(keys) == len(paths) and joined.count(".") == len(paths) * likely_suffix.count(".")
    return keys if is_sure else _split_each(paths, split)[0]


def _spread(values: list[str], positions: Integers, then: list[str]) -> Interned[str]:
    """The values at these positions, followed by `then`."""
    distinct, numbers = intern(values + then)
    return Interned(distinct, np.concatenate([numbers[positions], numbers[len(values) :]]))


def _split_each(paths: list[str], split: Split) -> tuple[list[str], list[str]]:
    """By putting a separator into all of them at once."""
    text = np.frombuffer(to_bytes("\0".join(["", *paths, ""])), np.uint8)
    ends = np.flatnonzero(text == 0)[1:]
    borders = np.flatnonzero((text == 0) | (text == ord("/")))
    name_starts = borders[borders.searchsorted(ends) - 1]
    dots = np.concatenate([[-1], np.flatnonzero(text == ord(".")), [len(text)]])
    cuts = dots[dots.searchsorted(name_starts) if split == "first" else dots.searchsorted(ends) - 1]
    cuts = np.where((name_starts < cuts) & (cuts < ends), cuts, ends)
    pieces = to_text(np.insert(text, cuts, 0).tobytes()).split("\0")
    return pieces[1:-1:2], pieces[2:-1:2]
