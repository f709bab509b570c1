"""An index's samples as steps in time, however many steps each of them holds."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from math import prod
from typing import NamedTuple

import numpy as np

from indexer.database.catalog import Catalog
from indexer.database.rows import ShardRow
from indexer.formats.offset_tables import Ring
from indexer.names import NEW_EPISODE_NOTE
from indexer.reading.locate import Located, SpanGroup, merged_groups
from indexer.reading.shards import OpenShards
from indexer.records import Layout
from indexer.schema import Field, FieldName, Integers, Kind

Shape = tuple[int, ...]


class _Stretch(NamedTuple):
    """Neighbouring samples of one shard that have the same batch size."""

    first: int  # its number in the index
    rows: int
    shape: Shape
    ring: Ring | None = None  # if time runs down the rows of a replay buffer

    @property
    def period(self) -> int:
        """After how many steps time starts afresh, or 0 if it may go on into the next shard."""
        return self.rows if self.ring else self.shape[-1] if self.shape else 0


class Timeline:
    """Numbers the steps of an index, so that those that follow each other in time are neighbours.

    A sample with no batch dimensions is one step, and a row of [B, T] data is T of them. A replay
    buffer is taken one environment at a time, from its oldest row. This holds a few numbers for
    each shard, and for each row whose length differs from that of the row before.
    """

    # The fields or columns that usually mark episodes.
    USUAL_IDS: tuple[str | FieldName, ...] = (("collector", "traj_ids"), "episode", "episode_index")
    USUAL_END: FieldName = ("next", "done")

    def __init__(self, shards: OpenShards) -> None:
        catalog = shards.catalog
        self._stretches = [
            stretch
            for number, row in enumerate(catalog.shards())
            if row.samples
            for stretch in _stretches_of(catalog, number, row, row.as_ring)
        ]
        table = [
            (s.first, s.rows, prod(s.shape), bool(s.ring), s.ring.oldest if s.ring else 0)
            for s in self._stretches
        ]
        columns = np.array(table, np.int64).reshape(-1, 5).T.copy()
        self._firsts, self._rows, self._widths, self._is_ring, self._oldest = columns
        self._starts = np.concatenate([[0], (self._rows * self._widths).cumsum()])
        self.shard_starts: Integers = self._starts[self._firsts.searchsorted(catalog.starts)]
        notes = (row.oddities or "" for row in catalog.shards())
        self._marked = [n for n, own in enumerate(notes) if NEW_EPISODE_NOTE in own]
        self.has_wide_rows = any(stretch.shape for stretch in self._stretches)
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
        return self._stretches[int(self._firsts.searchsorted(number, "right")) - 1].shape

    def breaks(self) -> Integers:
        """The steps that cannot follow the one before, whatever their values are."""
        bounds = zip(self._stretches, pairwise(self._starts.tolist()), strict=True)
        found = [np.arange(a, b + 1, each.period) for each, (a, b) in bounds if each.period]
        return np.concatenate([np.zeros(1, np.int64), self.shard_starts[self._marked], *found])


def _stretches_of(
    catalog: Catalog, number: int, row: ShardRow, ring: Ring | None
) -> Iterator[_Stretch]:
    first = int(catalog.starts[number])
    shapes = {at: _batch_size(layout) for at, layout in catalog.sample_layouts(number).items()}
    if len(distinct := list(set(shapes.values()))) > 1:
        yield from _uneven_stretches(catalog, number, row.samples, shapes)
        return
    # A buffer of one dimension may hold whole rollouts, and time then runs along each of those.
    runs_down = ring and (ring.ndim > 1 or prod(distinct[0]) == 1)
    yield _Stretch(first, row.samples, distinct[0], ring if runs_down else None)


def _uneven_stretches(
    catalog: Catalog, number: int, samples: int, shapes: dict[int, Shape]
) -> Iterator[_Stretch]:
    distinct, kinds = list(set(shapes.values())), np.zeros(samples, np.int64)
    for kind, shape in enumerate(distinct):
        layouts = [layout for layout, own in shapes.items() if own == shape]
        kinds[catalog.rows_with_layouts(number, range(samples), layouts)] = kind
    edges = np.flatnonzero(np.diff(kinds, prepend=-1, append=-1)).tolist()
    for start, stop in pairwise(edges):
        yield _Stretch(int(catalog.starts[number]) + start, stop - start, distinct[kinds[start]])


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
