"""`split_path` of thousands of paths at once."""

from collections.abc import Hashable
from itertools import count
from typing import NamedTuple, TypeVar

import numpy as np

from indexer.layout import Integers
from indexer.names import Split, split_path, to_bytes, to_text

_T = TypeVar("_T", bound=Hashable)


class SplitPaths(NamedTuple):
    keys: list[str]
    suffixes: list[str]  # the distinct ones
    suffix_numbers: Integers


def split_paths(paths: list[str], split: Split) -> SplitPaths:
    """Most shards repeat one run of suffixes, so that only a path of each run needs splitting."""
    first_key = split_path(paths[0], split)[0] if paths else ""
    period = next((n for n, p in enumerate(paths) if split_path(p, split)[0] != first_key), 1)
    cycle = [split_path(path, split)[1] for path in paths[:period]]
    # Directories come last, unless the archive lists them.
    end = len(paths) - next((n for n, p in enumerate(reversed(paths)) if "." in p), len(paths))
    leaders = _split_each(paths[:end:period], split)[0] if all(cycle) and end else []
    is_cyclic = leaders and all(
        f"{suffix}\0".join([*leaders, ""]) == "\0".join([*paths[at:end:period], ""])
        for at, suffix in enumerate(cycle)
    )
    if not is_cyclic:
        keys, suffixes = _split_each(paths, split)
        return SplitPaths(keys, *intern(suffixes))
    keys = np.array(leaders, object).repeat(period).tolist()
    suffixes, numbers = intern(cycle + [""] * (len(paths) - end))
    numbers = np.concatenate([np.tile(numbers[:period], len(leaders)), numbers[period:]])
    return SplitPaths(keys + paths[end:], suffixes, numbers)


def intern(values: list[_T]) -> tuple[list[_T], Integers]:
    """The distinct values by first appearance, and each value's place among them."""
    first_seen: dict[_T, int] = {}
    firsts = np.fromiter(map(first_seen.setdefault, values, count()), np.int64, len(values))
    return list(first_seen), np.cumsum(firsts == np.arange(len(values)))[firsts] - 1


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
