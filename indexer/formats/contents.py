"""The result of scanning a shard, in columns that go into the index without further work."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from indexer.layout import Integers, Layout, layout_id, seals


class Grid(NamedTuple):
    """Fields that every row of a shard has at evenly spaced offsets, so they need no records."""

    layout: int
    starts: list[int]
    strides: list[int]
    sizes: list[int]


@dataclass
class Records:
    """Consecutive records, by column of the `records` table."""

    first_row: int
    columns: dict[str, Sequence[Any]]


@dataclass
class Contents:
    """Rows below `samples` are samples; later rows are members that belong to none."""

    samples: int = 0
    members: int = 0
    records: list[Records] = field(default_factory=list)
    grid: Grid | None = None
    layouts: dict[int, Layout] = field(default_factory=dict)
    samples_by_layout: Counter[int] = field(default_factory=Counter)
    base_mtime: int = 0
    oddities: Counter[str] = field(default_factory=Counter)

    def add_layout(self, layout: Layout) -> int:
        identifier = layout_id(layout)
        self.layouts[identifier] = layout
        return identifier

    def add_records(
        self,
        first_row: int,
        layouts: Integers,
        counts: Integers,
        spans: Integers,
        **columns: Sequence[Any],
    ) -> None:
        """Add records of `counts` parts each. `spans` has an offset and a size for each part."""
        rows = first_row + np.arange(len(counts))
        texts = np.empty(len(counts), object)
        sizes = np.empty(len(counts), np.int64)
        for chosen, parts in by_count(counts):
            matrix = spans[parts].reshape(len(chosen), -1)
            sealed = np.column_stack([matrix, seals(rows[chosen], layouts[chosen], matrix)])
            texts[chosen] = _joined_rows(sealed)
            sizes[chosen] = matrix[:, 1::2].sum(axis=1)
        identifiers = layouts.tolist()
        self.samples_by_layout.update(identifiers[: max(0, self.samples - first_row)])
        columns |= {"layout": identifiers, "spans": texts.tolist(), "size": sizes.tolist()}
        self.records.append(Records(first_row, columns))


def packed_runs(values: Integers, counts: Integers) -> list[int | str]:
    """Each run of `counts` values as the one value they share, or as comma-separated text."""
    packed = np.empty(len(counts), object)
    for chosen, parts in by_count(counts):
        runs = values[parts]
        varies = (runs != runs[:, :1]).any(axis=1)
        packed[chosen] = runs[:, 0]
        packed[chosen[varies]] = _joined_rows(runs[varies])
    return list(packed.tolist())


def by_count(counts: Integers) -> list[tuple[Integers, Integers]]:
    """For each count: the records that have it, and a matrix of their parts' positions."""
    if len(counts) and counts.min() == counts.max():
        return [(np.arange(len(counts)), np.arange(counts.sum()).reshape(len(counts), -1))]
    starts = np.cumsum(counts) - counts
    groups = []
    for count in np.unique(counts):
        chosen = np.flatnonzero(counts == count)
        groups.append((chosen, starts[chosen, None] + np.arange(count)))
    return groups


def _joined_rows(matrix: Integers) -> list[str]:
    """Each row as comma-separated text, a digit at a time: twice as fast as formatting."""
    if not matrix.size or matrix.min() < 0:
        return [",".join(map(str, row)) for row in matrix.tolist()]
    rest = matrix.ravel().astype(np.min_scalar_type(matrix.max()))
    text = np.empty((len(str(rest.max())) + 1, *matrix.shape), np.uint8)
    text[-1], text[-1, :, -1] = ord(","), ord("\n")
    for place, digits in enumerate(text.reshape(len(text), -1)[-2::-1]):
        higher = rest // 10
        digits[:] = (rest - higher * 10 + ord("0")) * (rest > 0 if place else True)
        rest = higher
    return text.transpose(1, 2, 0).tobytes().translate(None, b"\0").decode().splitlines()
