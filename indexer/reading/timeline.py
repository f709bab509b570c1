"""An index's samples as steps in time, however many steps each of them holds."""

from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from itertools import count, pairwise
from math import prod

import numpy as np

from indexer.database.catalog import Catalog
from indexer.database.rows import ShardRow
from indexer.formats.base import EPISODE_STARTS, STEP_COUNTS
from indexer.names import NEW_EPISODE_NOTE
from indexer.reading.locate import Located, SpanGroup, merged_groups
from indexer.reading.shards import OpenShards
from indexer.records import Layout
from indexer.schema import Field, FieldName, Integers, Kind

Shape = tuple[int, ...]


class Timeline:
    """Numbers the steps of an index, so that those that follow each other in time are neighbours.

    A sample with no batch dimensions is one step, and a row of [B, T] data is T of them. A replay
    buffer is taken one environment at a time, from its oldest row. This holds a few numbers for
    each shard, and for each row whose length differs from that of the row before.

    Attributes:
        declared: For each shard whose format says so, the first row of each of its episodes.
    """

    # The fields or columns that usually mark episodes.
    USUAL_IDS: tuple[str | FieldName, ...] = (("collector", "traj_ids"), "episode", "episode_index")
    USUAL_END: FieldName = ("next", "done")

    def __init__(self, shards: OpenShards) -> None:
        catalog, shapes = shards.catalog, defaultdict[Shape, int](count().__next__)
        step_counts = {shard: counts for shard, _, counts in catalog.scan_arrays(STEP_COUNTS)}
        stretches = [
            _stretches_of(catalog, number, row, step_counts.get(number), shapes)
            for number, row in enumerate(catalog.shards())
            if row.samples
        ]
        columns = np.concatenate([np.zeros((5, 0), np.int64), *stretches], axis=1)
        self._firsts, self._rows, self._kinds, self._is_ring, self._oldest = columns
        self._shapes = list(shapes)
        self._widths = np.array(list(map(prod, shapes)), np.int64)[self._kinds]
        self._starts = np.concatenate([[0], (self._rows * self._widths).cumsum()])
        self.shard_starts: Integers = self._starts[self._firsts.searchsorted(catalog.starts)]
        notes = (row.oddities or "" for row in catalog.shards())
        self._marked = [n for n, own in enumerate(notes) if NEW_EPISODE_NOTE in own]
        self.declared = {shard: starts for shard, _, starts in catalog.scan_arrays(EPISODE_STARTS)}
        self.has_wide_rows = any(self._shapes)
        self.steps_are_samples = not self.has_wide_rows and not self._oldest.any()

    def __len__(self) -> int:
        return int(self._starts[-1])

    def place(self, steps: Integers) -> tuple[Integers, Integers]:
        """The sample that each step is in, and its place among that sample's steps."""
        if self.steps_are_samples:
            return steps, np.zeros(len(steps), np.int64)
        own = self._starts.searchsorted(steps, "right") - 1
        within = steps - self._starts[own]
        rows, places = np.divmod(within, self._widths[own])
        if (is_ring := self._is_ring[own].astype(bool)).any():
            lanes, ages = np.divmod(within, self._rows[own])
            rows = np.where(is_ring, (ages + self._oldest[own]) % self._rows[own], rows)
            places = np.where(is_ring, lanes, places)
        return self._firsts[own] + rows, places

    def shape_of(self, number: int) -> Shape:
        """The batch size of a sample."""
        return self._shapes[int(self._kinds[self._firsts.searchsorted(number, "right") - 1])]

    def breaks(self) -> Integers:
        """The steps that cannot follow the one before, whatever their values are."""
        last_sizes = np.array([shape[-1] if shape else 0 for shape in self._shapes], np.int64)
        periods = np.where(self._is_ring, self._rows, last_sizes[self._kinds]).tolist()
        bounds = zip(periods, pairwise(self._starts.tolist()), strict=True)
        found = [np.arange(a, b + 1, period) for period, (a, b) in bounds if period]
        for shard, starts in self.declared.items():
            found += [self.shard_starts[shard] + starts, self.shard_starts[shard + 1 : shard + 2]]
        return np.concatenate([np.zeros(1, np.int64), self.shard_starts[self._marked], *found])


def _stretches_of(
    catalog: Catalog,
    number: int,
    row: ShardRow,
    step_counts: Integers | None,
    kinds: Mapping[Shape, int],
) -> Integers:
    """Runs of one batch size: the first sample, how many, that size's kind, and of any ring."""
    first = int(catalog.starts[number])
    shapes = {at: _batch_size(layout) for at, layout in catalog.sample_layouts(number).items()}
    if step_counts is not None:
        own = np.array([kinds[(steps,)] for steps in step_counts.tolist()])
    elif len(distinct := sorted(set(shapes.values()))) > 1:
        own = np.zeros(row.samples, np.int64)
        for shape in distinct:
            layouts = [layout for layout in shapes if shapes[layout] == shape]
            own[catalog.rows_with_layouts(number, range(row.samples), layouts)] = kinds[shape]
    else:
        # A buffer of one dimension may hold whole rollouts, and time then runs along each of those.
        ring = ring if (ring := row.as_ring) and (ring.ndim > 1 or prod(distinct[0]) == 1) else None
        stretch = first, row.samples, kinds[distinct[0]], bool(ring), ring.oldest if ring else 0
        return np.array(stretch, np.int64)[:, None]
    edges = np.flatnonzero(np.diff(own, prepend=-1, append=-1))
    no_ring = np.zeros((2, len(edges) - 1), np.int64)
    return np.vstack([first + edges[:-1], np.diff(edges), own[edges[:-1]], no_ring])


@lru_cache(1024)
def _batch_size(layout: Layout, path: tuple[int, ...] = ()) -> Shape:
    branches = {part.field.path: part.field for part in layout if part.field}
    root = branches.get(path)
    if root is None or root.kind != Kind.STACK:
        return root.shape if root and root.is_branch else ()
    count = sum(len(other) == len(path) + 1 and other[:-1] == path for other in branches)
    member, (dim,) = _batch_size(layout, (*path, 0)), root.shape
    return (*member[:dim], count, *member[dim:])


def one_step_each(located: Located, places: Integers) -> Located | None:
    """With each sample's tensors cut down to one of its steps, or None if they cannot be.

    A list with a value for each step is left whole, and keeps its shape.
    """
    groups = []
    for fields, positions, offsets, sizes in located.groups:
        if (cut := _fields_of_a_step(fields)) is None:
            return None
        step_fields, parts = cut
        step_sizes = sizes // parts
        starts = offsets + places[positions, None] * (step_sizes * (parts > 1))
        groups.append(SpanGroup(step_fields, positions, starts, step_sizes))
    return located._replace(groups=merged_groups(groups))


@lru_cache(1024)
def _fields_of_a_step(fields: tuple[Field, ...]) -> tuple[tuple[Field, ...], Integers] | None:
    """And into how many steps the bytes of each divide."""
    batch = next((field.shape for field in fields if not field.path), ())
    dims, cut, parts = len(batch), [], []
    for field in fields:
        is_cut = field.kind in (Kind.TENSOR, Kind.NODE) and field.shape[:dims] == batch
        is_kept = not field.shape or (field.shape == batch and field.kind != Kind.STACK)
        if dims and not is_cut and not is_kept:
            return None
        names = field.dim_names[dims:] if any(field.dim_names[dims:]) else ()
        cut.append(field._replace(shape=field.shape[dims:], dim_names=names) if is_cut else field)
        parts.append(prod(batch) if is_cut else 1)
    return tuple(cut), np.array(parts, np.int64)
