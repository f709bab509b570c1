"""The pass over a dataset: which fields and columns it takes, and how it reads them."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from indexer.decoders.base import PickleNeededError
from indexer.errors import DecodeError, QueryError, TdfsWarning
from indexer.schema import Integers
from indexer.units import counted
from tdfs.stats.blocks import as_array, blocks_in
from tdfs.stats.tally import Block, Tally
from tdfs.views.base import Request, View
from tdfs.views.table import chunks_of

_BYTES_PER_READ = 16 << 20  # both as stored and as decoded
_SIZES_PER_READ = 64  # that are looked up, to stand for the others
_MOST_PER_READ = 4096
_MOST_PER_READ_FOR_A_FUNCTION = 64  # which may make little of much
_GROWTH = 8  # from one read to the next
_COLUMN_VALUES_PER_READ = 1 << 15
_MOST_NAMES = 4096  # JSON may have new keys in every sample
_MOST_WARNINGS = 20
_LISTED_IN_ERRORS = 20


class StatsScan:
    """One pass over a dataset. With no `names`, it takes all that is numeric but stored images.

    Attributes:
        fields: A tally for each, by name, once `run` has returned.
        columns: The same, for the columns that no numeric field shares its name with.
        skipped: How many samples were left out of `fields` because they would not decode.
    """

    def __init__(self, view: View, names: Sequence[str]) -> None:
        self._view, self._table, self._schema = view, view.table, view.schema
        self._known = {"/".join(name): info for name, info in (self._schema or {}).items()}
        self._names = list(map(self._with_slashes, names))
        self._column_names = self._choose_columns()
        self._chosen = self._choose_fields()
        self._has_too_many_names = False
        self.fields: dict[str, Tally] = {}
        self.columns: dict[str, Tally] = {}
        self.skipped = 0

    @property
    def unread_images(self) -> list[str]:
        return sorted({name for name, info in self._known.items() if info.is_image} - self._chosen)

    def run(self, progress: Callable[[int, int], None] = lambda done, total: None) -> None:
        """`progress` is called with the number of samples done and the number in all."""
        total = len(self._view)
        reads_fields = self._schema is None or bool(self._chosen)
        for done in self._scan_fields() if reads_fields else ():
            progress(done, total)
        self._column_names = [name for name in self._column_names if name not in self.fields]
        for done in self._scan_columns():
            progress(done, total)
        self.fields = dict(sorted(self.fields.items()))
        if self.skipped > _MOST_WARNINGS:
            _warn(
                f"stats left out {counted(self.skipped, 'sample')} that would not decode. "
                "`tdfs verify --decode` lists such samples"
            )
        self._check_all_were_found()

    def _with_slashes(self, name: str) -> str:
        """`json.n`, as a column is defined, is `json/n`, unless something has that very name."""
        fields, table = self._known, self._table
        if any(_overlap(name, field) for field in fields) or (table and table.has_column(name)):
            return name
        for field in sorted(fields, key=len, reverse=True):
            spelled = field[: len(name)] + name[len(field) :].replace(".", "/")
            if spelled.replace(".", "/") == name.replace(".", "/") and _overlap(spelled, field):
                return spelled
        return name

    def _choose_columns(self) -> list[str]:
        if (table := self._table) is None:
            return []
        if not self._names:
            return [name for name in table.column_names() if not table.column(name).is_built_in]
        return list(filter(table.has_column, dict.fromkeys(self._names)))

    def _choose_fields(self) -> set[str]:
        if not self._names:
            return {
                n for n, info in self._known.items() if info.may_be_numeric and not info.is_image
            }
        chosen: set[str] = set()
        for name in self._names:
            found = {field for field in self._known if _overlap(field, name)}
            if self._schema is not None and not found and name not in self._column_names:
                known = sorted(self._known) + (self._table.column_names() if self._table else [])
                raise QueryError(
                    f"no field or column is called {name!r}. There are: {_some(known)}"
                )
            chosen |= found
        return chosen

    def _is_wanted(self, name: str) -> bool:
        return not self._names or any(_is_in(name, wanted) for wanted in self._names)

    def _scan_fields(self) -> Iterator[int]:
        """Each read is sized by the one before. A new shard may hold larger samples."""
        view = self._view
        most = _MOST_PER_READ_FOR_A_FUNCTION if self._schema is None else _MOST_PER_READ
        most = 1 if view.fills else most  # a sample that is read alone is not padded
        starts = self._table.shard_starts().tolist() if self._table else [0]
        for done, stop in pairwise([*(at for at in starts if at < len(view)), len(view)]):
            count = 1
            while done < stop:
                numbers = self._fitting_as_stored(np.arange(done, min(done + count, stop)))
                size = self._take(numbers)
                fitting = _BYTES_PER_READ * len(numbers) // max(size, 1)
                count, done = max(1, min(fitting, count * _GROWTH, most)), done + len(numbers)
                yield done

    def _fitting_as_stored(self, numbers: Integers) -> Integers:
        """The first of them. The index has the sizes of rows, but not of steps or episodes."""
        if (table := self._table) is None or table.ranges:
            return numbers
        stride = -(-len(numbers) // _SIZES_PER_READ)
        sizes = table.snapshot.likely_sizes(table.numbers(numbers[::stride]))
        return numbers[: max(1, int((sizes.repeat(stride).cumsum() <= _BYTES_PER_READ).sum()))]

    def _take(self, numbers: Integers) -> int:
        """Tallies these samples, and says how many bytes they took once decoded."""
        fields = frozenset(n for n in self._schema or () if "/".join(n) in self._chosen)
        try:
            batch = self._view.take(
                Request(numbers, fields=None if self._schema is None else fields)
            )
            found = blocks_in(batch, numbers, self._is_wanted)
        except DecodeError as error:
            if len(numbers) == 1 and not self._gives_up_pickles(error):
                self._skip(int(numbers[0]), error)
                return 0
        else:
            for name, blocks in found.blocks.items():
                if name in self.fields or self._has_room_for(name):
                    _add(self.fields, name, blocks)
            return found.size
        return sum(map(self._take, np.array_split(numbers, min(len(numbers), _GROWTH))))

    def _gives_up_pickles(self, error: DecodeError) -> bool:
        """A field that may not be unpickled would otherwise cost every sample its other fields."""
        if not isinstance(error.__cause__, PickleNeededError):
            return False
        names = {n for n in self._chosen if "/".join(self._known[n].stored_as) == error.field}
        if not names:
            raise error
        _warn(f"stats leaves out the field {error.field!r}, whose pickles could run any code")
        self._chosen -= names
        self.fields = {n: t for n, t in self.fields.items() if not any(_is_in(n, o) for o in names)}
        return True

    def _skip(self, number: int, error: DecodeError) -> None:
        self.skipped += 1
        if self.skipped == len(self._view):
            error.add_note("no sample of the dataset would decode")
            raise error
        if self.skipped <= _MOST_WARNINGS:
            place = f"{self._view.describe(number)}: " if error.key is None else ""
            _warn(f"stats left out a bad sample: {place}{error}")

    def _has_room_for(self, name: str) -> bool:
        if len(self.fields) >= _MOST_NAMES and not self._has_too_many_names:
            self._has_too_many_names = True
            _warn(f"stats takes {_MOST_NAMES:,} fields, and leaves out {name!r} and any later ones")
        return not self._has_too_many_names

    def _scan_columns(self) -> Iterator[int]:
        if (table := self._table) is None:
            return
        columns = {name: table.column(name) for name in self._column_names}
        for positions in chunks_of(len(table) if columns else 0, _COLUMN_VALUES_PER_READ):
            for name, column in list(columns.items()):
                values = column.at(table.numbers(positions))
                if block := _numbers_among(values, positions):
                    _add(self.columns, name, [block])
                elif name not in {*self.columns, *self._names} and any(values.tolist()):
                    del columns[name]  # it is text, which is slow to read
            yield int(positions[-1]) + 1

    def _check_all_were_found(self) -> None:
        found = [*self.fields, *self.columns]
        lacking = [name for name in self._names if not any(_is_in(n, name) for n in found)]
        if lacking and len(self._view):
            message = f"no sample has a number in {_some(map(repr, lacking))}"
            if not found:
                raise QueryError(message)
            _warn(message)


def _numbers_among(values: Any, positions: Integers) -> Block | None:
    """Of a column. NULL and text are no values."""
    if values.dtype.kind == "O":
        is_number = np.array([isinstance(value, int | float) for value in values.tolist()])
        values, positions = values[is_number].tolist(), positions[is_number]
    array = as_array(values)
    return None if array is None or not array.size else Block(positions, array)


def _add(tallies: dict[str, Tally], name: str, blocks: list[Block]) -> None:
    new = Tally.of(blocks)
    if tallies.setdefault(name, new) is not new:
        tallies[name].add(new)


def _is_in(name: str, subtree: str) -> bool:
    return name == subtree or name.startswith(f"{subtree}/")


def _overlap(first: str, second: str) -> bool:
    return _is_in(first, second) or _is_in(second, first)


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:_LISTED_IN_ERRORS]) + (", ..." if listed[_LISTED_IN_ERRORS:] else "")


def _warn(message: str) -> None:
    warnings.warn(message, TdfsWarning, stacklevel=1)
