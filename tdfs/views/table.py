"""`Table`: which samples a view has, and their columns. Nothing here reads a shard.

A sample's *position* is its place in the view. Its *number* is its place before any filter: in
the whole index, or among all the steps, episodes or slices.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np
import xxhash
from numpy.typing import NDArray

from indexer import Index, Snapshot, Subset, open_snapshot
from indexer.cached import cached_property
from indexer.errors import QueryError
from indexer.schema import FieldName, Integers
from tdfs.batches.columns import Name, flat_key, spelled
from tdfs.decoding.nesting import nested_names

Array: TypeAlias = NDArray[Any]

_CHUNK = 1 << 16
# Saved loader states have these words in their identities.
_IDENTITY_WORDS = {"steps": "StepScope", "episodes": "EpisodeScope", "slices": "SliceScope"}


@dataclass(frozen=True, eq=False)
class Table:
    """A row for each sample of a view.

    Attributes:
        nested: Whether stored fields may be named as under `nested=True`.
        added: The columns that the index lacks, by their names in lower case.
        subset: The numbers that the view has, if not all.
        ranges: What the numbers count, if not the index's samples.
        splits: How many came before. Each needs a hash of its own, or it would not be even.
        joined: The identity of the right side of each join.
    """

    index: Index
    nested: bool = False
    added: Mapping[str, "TableColumn"] = field(default_factory=dict)
    subset: Subset | None = None
    ranges: "Ranges | None" = None
    splits: int = 0
    joined: tuple[str, ...] = ()

    @property
    def snapshot(self) -> Snapshot:
        return open_snapshot(self.index)

    # Rows

    @property
    def total(self) -> int:
        """How many numbers there are."""
        return len(self.index if self.ranges is None else self.ranges)

    def __len__(self) -> int:
        return self.total if self.subset is None else len(self.subset)

    def __bool__(self) -> bool:
        return True

    def numbers(self, positions: Integers | None = None) -> Integers:
        """Of all its samples by default."""
        positions = np.arange(len(self)) if positions is None else positions
        return positions if self.subset is None else self.subset[positions]

    def positions(self, numbers: Integers) -> Integers:
        """For a number that the view lacks, how many of its samples come before."""
        return numbers if self.subset is None else self.subset.count_below(numbers)

    def chunks(self) -> Iterator[Integers]:
        """All its numbers, some at a time."""
        return map(self.numbers, chunks_of(len(self)))

    def within(self, subset: Subset | None) -> "Table":
        if subset is None:
            return self
        both = subset if self.subset is None else subset & self.subset
        return replace(self, subset=both if len(both) < self.total else None)

    @property
    def stored(self) -> "Table":
        """Itself, or the table of stored samples that its steps are taken from."""
        return self if self.ranges is None else self.ranges.parent.stored

    def starting_in(self, stored: Subset | None) -> "Table":
        """With the samples that are, or that begin in, these of the index."""
        if self.ranges is None or stored is None:
            return self.within(stored)
        stored_numbers = self.ranges.stored_numbers
        kept = (numbers[stored.holds(stored_numbers(numbers))] for numbers in self.chunks())
        return self.within(Subset.of(self.total, kept))

    def shard_starts(self) -> Integers:
        """The position of each shard's first sample, and then the length."""
        if self.ranges is None:
            return self.positions(self.snapshot.starts)
        bounds = self.snapshot.timeline.shard_starts
        before = np.zeros(len(bounds), np.int64)
        for numbers in self.chunks():
            before += self.ranges.first_steps(numbers).searchsorted(bounds)
        return before

    def check_has_keys(self, method: str) -> None:
        if self.ranges is not None:
            raise TypeError(
                "steps, episodes and slices have no keys of their own, so "
                f"{method} comes before them"
            )

    # Columns, whose names SQL takes in any case

    def column_names(self) -> list[str]:
        below = self.ranges.parent.column_names() if self.ranges else self.snapshot.columns.names
        added = (name for name, column in self.added.items() if not column.is_field)
        return list(dict.fromkeys([*below, *added]))

    def has_column(self, name: str) -> bool:
        return name.lower() in map(str.lower, self.column_names())

    def column(self, name: str) -> "TableColumn":
        if added := self.added.get(name.lower()):
            return added
        if self.ranges is not None:
            return _FirstStepColumn(self.ranges, self.ranges.parent.column(name))
        own = (own for own in self.column_names() if own.lower() == name.lower())
        return _StoredColumn(self.snapshot, next(own, name))

    def array(self, name: str) -> Array:
        return self.column(name).array(self)

    def with_columns(self, columns: Mapping[str, "TableColumn"]) -> "Table":
        """A name that is taken goes on meaning what it did."""
        taken = set(map(str.lower, self.column_names()))
        if self.snapshot.columns.has_split and "split" not in self.added:
            taken.remove("split")  # since the user's own replaces it
        new = {name.lower(): new for name, new in columns.items() if name.lower() not in taken}
        return replace(self, added={**self.added, **new})

    # Fields as they are stored, whatever `fields=` and the views make of them

    def stored_names(self, name: Name) -> frozenset[FieldName]:
        """The field with this name, or all that are below it. It is an error if there is none."""
        if not name or not isinstance(name, str | tuple):
            raise TypeError(f"a field is named like 'episode' or ('next', 'done'), not {name!r}")
        schema = self.snapshot.schema
        renamed = nested_names(schema.fields) if self.nested else {}
        try:
            return schema.select([flat_key(name)], renamed) or frozenset()
        except QueryError as error:
            named = QueryError(f"{self.index.path}: {error}")
            named.field = spelled(name)
            raise named from None

    def is_stored(self, name: Name) -> bool:
        try:
            return bool(self.stored_names(name))
        except QueryError:
            return False

    # Identities. Loader states hold them, so they never change once released.

    def identity(self) -> str:
        """From the shards' content, so that it outlives a move or a rebuild of the index."""
        if self.ranges is not None:
            return self._identity_of_ranges(self.ranges, len(self))
        return self._identity_of_shards(len(self.snapshot.starts) - 1, len(self))

    def earlier_identities(self, length: int) -> Iterator[str]:
        """What `identity` may have been at this length. Some shards add nothing to a view."""
        counts = np.flatnonzero(self.shard_starts() == length).tolist()
        if self.ranges is not None:
            is_same = not counts or any(map(self._is_as_before, counts))
            return iter([self._identity_of_ranges(self.ranges, length)] if is_same else [])
        return (self._identity_of_shards(n, length) for n in counts if self._is_as_before(n))

    def _is_as_before(self, shard_count: int) -> bool:
        stored, count = self.stored, int(self.snapshot.starts[shard_count])
        return all(column.is_as_before(stored, count) for column in stored.added.values())

    def _identity_of_shards(self, count: int, length: int) -> str:
        parts, total = self._contents(count), int(self.snapshot.starts[count])
        if self.subset is not None and length < total:
            words = self.subset.words[: total // 64 + 1].copy()
            words.view("<u8")[-1] &= np.uint64((1 << total % 64) - 1)
            parts.append(words.tobytes())
        return digest(*parts, *self.joined)

    def _identity_of_ranges(self, ranges: "Ranges", length: int) -> str:
        """From where they begin, so it stays the same when later shards bring more."""
        hashed, last = xxhash.xxh3_128(), -1
        for positions in chunks_of(length):
            steps = ranges.first_steps(self.numbers(positions))
            hashed.update(steps.astype("<i8").tobytes())
            last = int(steps[-1])
        used = self._contents(int(self.snapshot.timeline.shard_starts.searchsorted(last, "right")))
        return digest(_IDENTITY_WORDS[ranges.kind], hashed.digest(), *used, *self.joined)

    def _contents(self, shard_count: int) -> list[bytes | int]:
        shards = (shard for shard in self.snapshot.shards()[:shard_count] if shard.samples)
        return [part for s in shards for part in (s.samples, s.size, s.fingerprint)]


@dataclass(frozen=True, eq=False)
class Ranges:
    """Samples that begin at some steps, and that have the columns of those.

    Attributes:
        parent: The table that has the steps, or the stored samples that they are in.
        starts: The first step of each run, on the index's timeline.
        lengths: How many steps each run has.
        reach: A sample begins at every step that has this many left in its run. With None, each
            run is one sample.
        marks: The `EpisodeMarks` by which the episodes were found.
    """

    kind: Literal["steps", "episodes", "slices"]
    parent: Table
    starts: Integers
    lengths: Integers
    reach: int | None = None
    marks: Any = None

    def __len__(self) -> int:
        return len(self.starts) if self.reach is None else int(self._before[-1])

    def __bool__(self) -> bool:
        return True

    def table(self, splits: int) -> Table:
        return replace(self.parent, added={}, subset=None, ranges=self, splits=splits)

    def runs(self, numbers: Integers) -> Integers:
        """Which run each sample is in."""
        return numbers if self.reach is None else self._before.searchsorted(numbers, "right") - 1

    def first_steps(self, numbers: Integers) -> Integers:
        runs = self.runs(numbers)
        return self.starts[runs] + (0 if self.reach is None else numbers - self._before[runs])

    def stored_numbers(self, numbers: Integers) -> Integers:
        """Of the index's samples that they begin in."""
        return self.parent.snapshot.timeline.place(self.first_steps(numbers))[0]

    def parent_numbers(self, numbers: Integers) -> Integers:
        has_steps = self.parent.ranges is not None
        return self.first_steps(numbers) if has_steps else self.stored_numbers(numbers)

    @cached_property
    def _before(self) -> Integers:
        """How many samples come before each run's, and then how many there are."""
        counts = np.maximum(self.lengths - (self.reach or 1) + 1, 0)
        return np.concatenate([[0], counts.cumsum()])


class TableColumn:
    """A value for each number. A subclass needs only `at`."""

    is_built_in = False  # whether every index has it, as it has `row`
    is_field = False  # and so is a column only when it is named

    def at(self, numbers: Integers) -> Array:
        """For a few samples. Integers keep every digit, and a missing value is None."""
        raise NotImplementedError

    def array(self, table: Table) -> Array:
        """For all of a table, in one type."""
        return self.at(table.numbers())

    def chunks(self, table: Table) -> Iterator[tuple[Integers, Sequence[Any]]]:
        """Numbers with their exact values, for at least the samples of a table."""
        return ((numbers, self.at(numbers).tolist()) for numbers in table.chunks())

    def holds_text(self) -> bool:
        return False

    def lacks_row(self, numbers: Integers) -> Array:
        """Whether each is absent from the attached or joined table that the column comes from."""
        return np.zeros(len(numbers), bool)

    def is_as_before(self, table: Table, count: int) -> bool:
        """Whether the index's first samples had these values when they were all that it had."""
        return True

    def reader(self, table: Table) -> Callable[[Integers], Array]:
        """Like `at`, for every batch. Numbers are kept in an array, and text stays in the index."""
        return self.at if self.holds_text() else ArrayColumn(self.array(table), table.subset).at


@dataclass(frozen=True, eq=False)
class ArrayColumn(TableColumn):
    """An array with a row for each number of a subset, or for all."""

    rows: Array
    subset: Subset | None = None

    def at(self, numbers: Integers) -> Array:
        return self.rows[numbers if self.subset is None else self.subset.count_below(numbers)]

    def reader(self, table: Table) -> Callable[[Integers], Array]:
        return self.at


class _StoredColumn(TableColumn):
    def __init__(self, snapshot: Snapshot, name: str) -> None:
        self._snapshot, self._name = snapshot, name
        self.is_built_in = name not in snapshot.columns.declared

    def at(self, numbers: Integers) -> Array:
        return self._snapshot.columns.restored(self._name, numbers)

    def array(self, table: Table) -> Array:
        if not self._snapshot.columns.holds_lists(self._name):
            return self._snapshot.columns.array(self._name, table.subset)
        cells = np.concatenate([np.empty(0, object), *map(self.at, table.chunks())])
        shapes = {getattr(cell, "shape", None) for cell in cells}
        return np.stack(list(cells)) if len(shapes) == 1 and None not in shapes else cells

    def chunks(self, table: Table) -> Iterator[tuple[Integers, Sequence[Any]]]:
        return self._snapshot.columns.chunks(self._name)

    def holds_text(self) -> bool:
        columns = self._snapshot.columns
        return columns.holds_lists(self._name) or columns.holds_text(self._name)

    def lacks_row(self, numbers: Integers) -> Array:
        return self._snapshot.columns.lacks_row(self._name, numbers)


class _FirstStepColumn(TableColumn):
    def __init__(self, ranges: Ranges, column: TableColumn) -> None:
        self._ranges, self._column, self.is_built_in = ranges, column, column.is_built_in

    def at(self, numbers: Integers) -> Array:
        return self._read(self._column.at, numbers)

    def array(self, table: Table) -> Array:
        parent, numbers = self._ranges.parent, self._ranges.parent_numbers(table.numbers())
        return self._column.array(parent)[parent.positions(numbers)]

    def reader(self, table: Table) -> Callable[[Integers], Array]:
        return partial(self._read, self._column.reader(self._ranges.parent))

    def _read(self, read: Callable[[Integers], Array], numbers: Integers) -> Array:
        distinct, owners = np.unique(self._ranges.parent_numbers(numbers), return_inverse=True)
        return read(distinct)[owners]


def chunks_of(count: int, size: int = _CHUNK) -> Iterator[Integers]:
    """The integers below `count`, some at a time."""
    return (np.arange(first, min(first + size, count)) for first in range(0, count, size))


def digest(*parts: bytes | str | int) -> str:
    hashed = hashlib.blake2b(digest_size=12)
    for part in parts:
        raw = part if isinstance(part, bytes) else str(part).encode()
        hashed.update(b"%d:" % len(raw))
        hashed.update(raw)
    return hashed.hexdigest()
