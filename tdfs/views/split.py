"""`split`: parts that follow from a hash. A change to it would leak test data into training."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xxhash

from indexer import Subset, parts_by_hash, scramble
from indexer.errors import QueryError
from indexer.schema import Integers
from tdfs.arguments import integer, proportion
from tdfs.views.base import View
from tdfs.views.boundaries import EpisodeMarks
from tdfs.views.filter import Filter
from tdfs.views.steps import Steps
from tdfs.views.table import Array, Ranges, Table


class _Part(NamedTuple):
    """`chosen` has stored samples, or else the runs of a table of episodes or slices."""

    whole: Table
    chosen: Subset

    @property
    def table(self) -> Table:
        deeper, ranges = replace(self.whole, splits=self.whole.splits + 1), _episodes(self.whole)
        if ranges is None:
            return deeper.starting_in(self.chosen)
        kept = (numbers[self.chosen.holds(ranges.runs(numbers))] for numbers in deeper.chunks())
        return deeper.within(Subset.of(deeper.total, kept))

    def places(self) -> tuple[Integers, Integers, Array]:
        """Where each sample or run begins, as a stored sample and a step, and if it is chosen."""
        if ranges := _episodes(self.whole):
            samples, steps = self.whole.snapshot.timeline.place(ranges.starts)
            return samples, steps, self.chosen.holds(np.arange(len(samples)))
        samples = self.whole.stored.numbers()
        return samples, np.zeros_like(samples), self.chosen.holds(samples)


def split(view: View, fractions: Mapping[str, Any], seed: int, by: str | None) -> dict[str, View]:
    if not isinstance(by, str | None):
        raise TypeError(f"by= takes the name of a column, not {by!r}; no part can be called 'by'")
    fractions = {name: proportion(name, value) for name, value in fractions.items()}
    if not math.isclose(sum(fractions.values()), 1, abs_tol=1e-6):
        raise ValueError(f"the fractions of a split must add up to 1, not {fractions}")
    options = fractions, integer("seed", seed), by
    return {name: _view(view, options, name, part) for name, part in _parts(view, *options).items()}


def _view(view: View, options: Any, name: str, part: _Part) -> View:
    return Filter(view, partial(_refreshed, options, name, part), part.table)


def _refreshed(options: Any, name: str, before: _Part, view: View) -> View:
    part = _parts(view, *options)[name]
    old, new = before.whole.snapshot, part.whole.snapshot
    (samples, steps, was_in), (new_samples, new_steps, is_in) = before.places(), part.places()
    # A shard that is saved again may have other episodes in the same rows.
    now = new.numbers_of(old, rewritten_rows=_episodes(part.whole) is None)[samples]
    width = max(steps.max(initial=0), new_steps.max(initial=0)) + 1
    _, then, later = np.intersect1d(
        now * width + steps, new_samples * width + new_steps, return_indices=True
    )
    if len(moved := then[was_in[then] != is_in[later]]):
        raise QueryError(
            f"refreshing would move it and {len(moved) - 1:,} more into or out of the part "
            f"{name!r}, since a shard's name, or a value that the split goes by, has changed",
            **new.error_place(int(now[moved[0]])),
            remedy="Undo that change, or make a new split and train from the start.",
        )
    return _view(view, options, name, part)


def _episodes(table: Table) -> Ranges | None:
    return table.ranges if table.ranges and table.ranges.kind != "steps" else None


def _parts(view: View, fractions: dict[str, float], seed: int, by: str | None) -> dict[str, _Part]:
    table, names = view.table_for("split"), sorted(fractions)  # in whatever order they are given
    shares, ranges = [fractions[name] for name in names], _episodes(table)
    if by is None or (table.has_column(by) and table.column(by).is_built_in):
        _check_no_copies(table)
    has_steps = by is None and ranges is None and EpisodeMarks(table)
    if has_steps and (table.ranges or EpisodeMarks(Steps(view).table).span_samples()):
        raise QueryError(
            f"{table.index.path}: the data has episodes, and this split would put steps of one "
            "in several parts. Use episodes().split(...), or by= with a column such as 'shard'"
        )
    if by is None and ranges:
        subsets = _deal_episodes(table, ranges, shares, seed)
    else:
        values = None if by is None else _values(table, by)
        is_of_index = by and by.lower() not in {*table.stored.added, "size"}
        named = (by, table.stored.subset) if by and is_of_index else None
        subsets = table.snapshot.partition(shares, seed, table.splits, by=values, by_column=named)
        if ranges:  # all the pieces of an episode go by the first
            _, firsts, owners = np.unique(
                ranges.marks.names(ranges.starts)[0], return_index=True, return_inverse=True
            )
            samples = table.snapshot.timeline.place(ranges.starts[firsts][owners])[0]
            subsets = [Subset.of_mask(subset.holds(samples)) for subset in subsets]
    return {name: _Part(table, subsets[names.index(name)]) for name in fractions}


def _check_no_copies(table: Table) -> None:
    snapshot, names = table.snapshot, dict[tuple[int, int, bytes], str]()
    for row, used in zip(snapshot.shards(), np.diff(table.stored.shard_starts()), strict=True):
        content = row.samples, row.size, row.fingerprint
        is_comparable = row.fingerprint and not row.is_loose  # which has only their names
        if used and is_comparable and names.setdefault(content, row.name) != row.name:
            raise QueryError(
                f"it is a copy of {names[content]}, so a split could put a sample in two parts",
                shard=snapshot.location(row),
                remedy="Remove one of them, or leave it out with --exclude or where().",
            )


def _values(table: Table, by: str) -> Any:
    stored = table.stored
    if table.has_column(by) and not stored.has_column(by):
        raise QueryError(f"split(by={by!r}) needs a column of the rows, not an added array")
    if stored.has_column(by):
        stored.snapshot.columns.check_unambiguous({by.lower()})
    return _checked_chunks(stored, by)


def _checked_chunks(stored: Table, by: str) -> Iterator[tuple[Integers, Sequence[Any]]]:
    column = stored.column(by)
    for numbers in stored.chunks():
        for number in numbers[column.lacks_row(numbers)][:1].tolist():
            raise QueryError(
                f"the table with the column {by!r} has no row for it, so its part is not known yet",
                **stored.snapshot.error_place(number),
                remedy=f"Add its row, or put where('{by} IS NOT NULL') before the split.",
            )
    yield from column.chunks(stored)


def _deal_episodes(table: Table, ranges: Ranges, shares: list[float], seed: int) -> list[Subset]:
    firsts, names = ranges.marks.names(ranges.starts)
    if len(np.unique(firsts)) > 2 and len(np.unique(names)) == 1:
        raise QueryError(
            f"{table.index.path}: all the episodes have one id, so they would be in one part. "
            "Find them with end=, or with by='shard' if each shard is an episode"
        )
    salt = np.uint64(xxhash.xxh64_intdigest(f"{seed}/{table.splits}".encode()))
    hashes = scramble(names.astype(np.uint64) ^ salt)
    return parts_by_hash(len(names), shares, [(np.arange(len(names)), hashes)])
