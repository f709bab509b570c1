"""`episodes` and `slices`: views of ranges, whose samples are each a run of steps."""

from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from indexer.batch import Batch, Column
from indexer.errors import QueryError
from indexer.schema import Field, FieldName, Integers, Kind, is_within
from tdfs.arguments import integer, positive
from tdfs.batches.collate import collated_as_sample, stack_column
from tdfs.batches.columns import (
    Name,
    branch_around,
    extended,
    flat_key,
    moved,
    path_in,
    paths_of,
    replaced,
    spelled,
    suffixed,
    top_branches,
    unpacked,
    with_fields,
    with_nulls,
)
from tdfs.batches.samples import DICT, MADE, RETURNED, ROW, batch_of, is_full
from tdfs.decoding.seeds import Seeds
from tdfs.views.base import FieldInfo, Origin, Request, View, ViewSchema, overlaps
from tdfs.views.boundaries import EpisodeMarks
from tdfs.views.steps import StepField, Steps
from tdfs.views.table import Array, Ranges, Table, chunks_of

_IS_PAD = Field(("is_pad",), Kind.TENSOR)
_REMEDY = "rename it or leave it out"


class _RangeView(View):
    """Reads from `steps`, whose numbers are those of the timeline."""

    table: Table

    def __init__(self, parent: View, steps: View, ranges: Ranges) -> None:
        super().__init__(parent)
        self.steps, self._ranges = steps, ranges
        self.table = ranges.table(parent.table_for(self.name).splits)
        self.fills = {}  # or a mix would pad the steps' fields along time

    def __len__(self) -> int:
        return len(self._ranges)

    def origins(self, number: int) -> list[Origin]:
        numbers = np.array([number])
        first, run = self._ranges.first_steps(numbers), self._ranges.runs(numbers)
        stop = (self._ranges.starts[run] + self._ranges.lengths[run]).item()
        steps = range(first.item(), stop)[: self._most_steps]
        origins = self.steps.origins(self._ranges.parent.positions(first).item())
        return [origin._replace(steps=steps) for origin in origins]

    _most_steps: int | None = None  # in a sample

    def _read(self, steps: Integers, seeds: Seeds, fields: frozenset[FieldName] | None) -> Batch:
        return self.steps.take(Request(self._ranges.parent.positions(steps), seeds, fields))

    def _around(self, numbers: Integers, offsets: Integers) -> tuple[Integers, torch.Tensor]:
        """A row of steps for each sample, and which of them would have been outside its run."""
        ranges = self._ranges
        runs = ranges.runs(numbers)[:, None]
        wanted, first = ranges.first_steps(numbers)[:, None] + offsets, ranges.starts[runs]
        steps = wanted.clip(first, first + ranges.lengths[runs] - 1)
        return steps, torch.from_numpy(steps != wanted)


class EpisodeView(_RangeView):
    """A sample for each episode, with a row for each of its steps."""

    name = "episodes()"

    def __init__(self, parent: View, by: Name | None, end: Name | None) -> None:
        steps, self._marks = Steps(parent, "episodes"), (by, end)
        marks = EpisodeMarks(steps.table, by, end)
        ranges = Ranges("episodes", steps.table, *marks.episodes(), marks=marks)
        super().__init__(parent, steps, ranges)

    def take(self, request: Request) -> Batch:
        starts = self._ranges.starts[request.numbers]
        lengths = self._ranges.lengths[request.numbers]
        shifts = (starts - (lengths.cumsum() - lengths)).repeat(lengths)
        seeds = _seeds(request).repeated(lengths)
        return in_runs(self._read(shifts + np.arange(len(shifts)), seeds, request.fields), lengths)

    def over(self, *parents: View) -> View:
        return EpisodeView(parents[0], *self._marks)


def runs_of(episodes: View) -> tuple[Integers, Integers]:
    """The first step and the length of each, for an `EpisodeView` or a filter of one."""
    table = episodes.table_for("episodes")
    assert table.ranges is not None
    return table.ranges.starts[table.numbers()], table.ranges.lengths[table.numbers()]


def totals(episodes: View, key: Name) -> Array:
    """Each one's sum of a stored field or a column."""
    steps, (starts, lengths) = _steps_under(episodes).table, runs_of(episodes)
    ends = lengths.cumsum()
    shifts, count = starts - (ends - lengths), int(lengths.sum())
    if isinstance(key, str) and steps.has_column(key) and not steps.is_stored(key):
        read, chunks = steps.column(key).reader(steps), chunks_of(count)
    else:
        field = StepField(steps, key)
        read, chunks = field.numbers, field.chunks(count)
    sums: Array | None = None
    for chunk in chunks:
        owners = ends.searchsorted(chunk, "right")
        values = read(chunk + shifts[owners])
        if sums is None:
            sums = np.zeros((len(lengths), *values.shape[1:]), np.int64)
        if values.dtype.kind not in "biuf" or values.shape[1:] != sums.shape[1:]:
            raise QueryError(f"total({spelled(key)!r}) needs numbers of one shape at each step")
        if values.dtype.kind == "f":
            sums = sums.astype(np.float64, copy=False)
        firsts = np.flatnonzero(np.diff(owners, prepend=-1))
        sums[owners[firsts]] += np.add.reduceat(values.astype(sums.dtype), firsts)
    return np.zeros(0) if sums is None else sums


def _steps_under(episodes: View) -> Steps:
    unfiltered: Any = episodes if isinstance(episodes, EpisodeView) else episodes.parent
    steps: Steps = unfiltered.steps
    return steps


class _SliceView(_RangeView):
    """A sample begins at every step that has `reach` steps left in its episode."""

    def __init__(self, episodes: View, reach: int) -> None:
        steps = _steps_under(episodes)
        whole = episodes.table_for("slices").ranges
        ranges = Ranges("slices", steps.table, *runs_of(episodes), reach, whole and whole.marks)
        super().__init__(episodes, steps, ranges)


class Slices(_SliceView):
    """A sample for each run of some steps within an episode."""

    def __init__(self, episodes: View, length: int, pad: bool) -> None:
        self._length = self._most_steps = length = positive("the length of a slice", length)
        self.name, self._pad = f"slices({length})", pad
        super().__init__(episodes, 1 if pad else length)
        if pad:
            self.check_new_fields([_IS_PAD.name], _REMEDY)
        elif len(episodes) and not len(self):
            raise QueryError(
                f"{self.table.index.path}: no episode has {length:,} steps; the longest has "
                f"{self._ranges.lengths.max():,}. Take shorter slices, or pass pad=True"
            )

    @property
    def schema(self) -> ViewSchema | None:
        before = self.parent.schema
        return {**before, _IS_PAD.name: FieldInfo()} if before and self._pad else before

    def take(self, request: Request) -> Batch:
        numbers, length = request.numbers, self._length
        if self._pad:
            steps, is_pad = self._around(numbers, np.arange(length))
        else:
            steps = self._ranges.first_steps(numbers)[:, None] + np.arange(length)
        batch = self._read(steps.ravel(), _seeds(request).repeated(length), request.fields)
        if self._pad and len(batch):
            with self.naming_samples(numbers.repeat(length)):
                batch = extended(batch, [Column(_IS_PAD, is_pad.ravel())], _REMEDY)
        return in_runs(batch, np.full(len(numbers), length))

    def over(self, *parents: View) -> View:
        return Slices(parents[0], self._length, self._pad)


class OffsetSlices(_SliceView):
    """A sample for each step, in which some fields hold the steps around it."""

    _most_steps = 1

    def __init__(self, episodes: View, offsets: Mapping[Name, Iterable[int]]) -> None:
        self._offsets = {flat_key(key): _offsets_for(key, own) for key, own in offsets.items()}
        if not offsets:
            raise ValueError("slices needs the offsets of at least one field")
        self.name = f"slices({', '.join(map(spelled, self._offsets))})"
        super().__init__(episodes, 1)
        self.check_new_fields([(f"{spelled(key)}_is_pad",) for key in self._offsets], _REMEDY)
        for key in self._offsets:  # an unknown field is an error now, not in a worker
            if self._fields_for(key) == frozenset():
                self.table.stored_names(key)  # says what there is instead
                raise QueryError(
                    f"slices has offsets for {spelled(key)!r}, which fields= or a view leaves out"
                )

    @property
    def schema(self) -> ViewSchema | None:
        before = self.parent.schema
        if before is None:
            return None
        paths = (p for p in paths_of(self._offsets) if any(overlaps(p, name) for name in before))
        return {**before, **{suffixed(path, "_is_pad"): FieldInfo() for path in paths}}

    def take(self, request: Request) -> Batch:
        numbers, seeds, schema = request.numbers, _seeds(request), self.parent.schema
        paths, rest = frozenset(paths_of(self._offsets)), None
        if schema is not None:  # each field is then read only at the steps that it is wanted at
            rest = frozenset(n for n in schema if request.wants(n) and not is_within(n, paths))
        batch = self._read(self._ranges.first_steps(numbers), seeds.repeated(1), rest)
        if not len(batch):
            return batch
        with self.naming_samples(numbers):
            batch = with_fields(batch, self._offsets)
        for key, offsets in self._offsets.items():
            steps, is_pad = self._around(numbers, offsets)
            around = self._read(steps.ravel(), seeds.repeated(len(offsets)), self._fields_for(key))
            with self.naming_samples(numbers.repeat(len(offsets))):
                around = with_fields(around, [key])
                alone = Batch(len(around), [*top_branches(around), *moved(around, [key], ("",))])
            runs, path = in_runs(alone, np.full(len(numbers), len(offsets))), path_in(around, key)
            with self.naming_samples(numbers):
                batch = replaced(batch, path, moved(with_fields(runs), [("",)], path))
            flags = Column(_IS_PAD._replace(path=suffixed(path, "_is_pad")), is_pad)
            batch = replaced(batch, flags.field.path, [flags])
        return batch

    def over(self, *parents: View) -> View:
        return OffsetSlices(parents[0], self._offsets)

    def _fields_for(self, key: Name) -> frozenset[FieldName] | None:
        return None if self.parent.schema is None else self.parent.fields_for([key])


def _offsets_for(key: Name, offsets: Any) -> Integers:
    if not isinstance(key, str | tuple) or not isinstance(offsets, Iterable):
        raise TypeError(f"offsets are given like {{'action': [0, 1]}}, not {key!r}: {offsets!r}")
    listed = [integer(f"an offset of {spelled(key)!r}", offset) for offset in offsets]
    if not listed:
        raise ValueError(f"slices needs at least one offset for {spelled(key)!r}")
    return np.array(listed, np.int64)


def _seeds(request: Request) -> Seeds:
    """Always some, since the steps of a sample share its crop."""
    count = len(request.numbers)
    return Seeds.drawn(count) if request.seeds is None else request.seeds.take(count)


def in_runs(steps: Batch, lengths: Integers) -> Batch:
    """A sample for each run of steps, with a first dimension for time."""
    if not len(steps):
        return steps
    steps = with_nulls(unpacked(steps))
    folded = _folded(steps, lengths) if is_full(steps) else None
    if folded is not None:
        return folded
    runs = (np.arange(start, stop) for start, stop in pairwise([0, *lengths.cumsum().tolist()]))
    return batch_of(collated_as_sample(steps.take(run)) for run in runs)


def _folded(steps: Batch, lengths: Integers) -> Batch | None:
    """Without copying a tensor. None for steps that a function has made, or that do not stack."""
    count, sizes = len(lengths), lengths.tolist()
    is_even = sizes.count(sizes[0]) == count
    paths = (column.field.path for column in steps.columns)
    nodes = {path[:at]: Field(path[:at], Kind.NODE) for path in paths for at in range(len(path))}
    columns = []
    for column in steps.columns:
        field, values, _ = column
        if field.kind == Kind.NODE and not field.dtype:
            nodes[field.path] = field
        elif field.is_branch and field.dtype in (DICT, ROW):
            columns += [column] if field.dtype == DICT else []
        elif field.is_branch or field.kind in (MADE, RETURNED):
            return None
        elif type(values) is torch.Tensor:
            even_shape = count, sizes[0], *values.shape[1:]
            values = values.reshape(even_shape) if is_even else list(torch.split(values, sizes))
            columns.append(Column(Field(field.path, Kind.TENSOR), values))
        else:
            shape = branch_around(steps, field.path).shape
            runs = pairwise([0, *lengths.cumsum().tolist()])
            stacks = [stack_column(field, values[a:b], shape) for a, b in runs]
            if any(stack is None for stack in stacks):
                return None
            columns.append(Column(Field(field.path, Kind.TENSOR), stacks))
    for length in set(sizes):
        positions = None if is_even else np.flatnonzero(lengths == length)
        for node in nodes.values():
            names = (None, *node.dim_names) if node.dim_names else ()
            timed = node._replace(shape=(length, *node.shape), dim_names=names)
            columns.append(Column(timed, (), positions))
    return Batch(count, columns)
