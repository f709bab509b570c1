"""Groups of samples that a condition cannot tell apart, so that SQLite need judge only one of each.

SQLite takes about a microsecond for each sample that it judges, and NumPy a hundredth of that to
group one. Samples are alike in a column if they have the same value. If the condition only compares
the column with constants, it is enough that no constant lies between their values.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from indexer.database.columns import SAMPLES_PER_RUN, Values
from indexer.schema import Integers

# Given some samples' columns, `number` among them, the numbers of those that meet the condition.
Judge: TypeAlias = Callable[[Mapping[str, list[Any]]], Iterable[Integers]]

_LARGEST_BLOCK = 1 << 20
_FEW_GROUPS = 1024


def judged_blocks(
    columns: Mapping[str, Iterable[Values]], constants: Mapping[str, Sequence[float]], judge: Judge
) -> Iterator[NDArray[np.bool_]]:
    """Whether each sample meets the condition, in order. It ends early if too few are alike.

    The runs of all `columns` are equally long. `constants` has those that are only compared.
    """
    first = 0
    for block in _blocks(columns):
        keys = (key for name in block for key in block[name].keys(constants.get(name)))
        groups, examples = _grouped(keys)
        if len(present := examples[examples >= 0]) > max(_FEW_GROUPS, len(groups) // 4):
            return
        rows = {name: values.at(present).tolist() for name, values in block.items()}
        is_met = np.zeros(len(examples), bool)
        for numbers in judge(rows | {"number": (first + present).tolist()}):
            is_met[groups[numbers - first]] = True
        yield is_met[groups]
        first += len(groups)


def _blocks(columns: Mapping[str, Iterable[Values]]) -> Iterator[dict[str, Values]]:
    """The first are small, so that the first matches come soon."""
    runs, wanted = zip(*columns.values(), strict=True), SAMPLES_PER_RUN
    while True:
        taken, count = [], 0
        while count < wanted and (run := next(runs, None)):
            taken.append(run)
            count += len(run[0].tags)
        if not taken:
            return
        yield dict(zip(columns, map(Values.joined, zip(*taken, strict=True)), strict=True))
        wanted = min(4 * wanted, _LARGEST_BLOCK)


def _grouped(keys: Iterator[Integers]) -> tuple[Integers, Integers]:
    """The group of each sample, in which all keys agree; and a sample of each group, or -1."""
    groups, count = _renumbered(next(keys))
    for own, own_count in map(_renumbered, keys):
        groups, count = _renumbered(groups * own_count + own)
    examples = np.full(count, -1)
    examples[groups] = np.arange(len(groups))
    return groups, examples


def _renumbered(keys: Integers) -> tuple[Integers, int]:
    """From 0, and below a bound that is at most their count. Sorting is the slow way."""
    least, greatest = int(keys.min()), int(keys.max())
    if greatest - least < len(keys):
        return keys - least, greatest - least + 1
    distinct, places = np.unique(keys, return_inverse=True)
    return places, len(distinct)
