"""`where`, `having`, `select` and `exclude`: some of a view's samples, in their order."""

import json
import warnings
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np

from indexer import Subset
from indexer.batch import Batch, to_numbers
from indexer.errors import QueryError, SampleKeyError, TdfsWarning
from indexer.names import mixes_training, split_in
from indexer.schema import Integers
from indexer.units import counted
from tdfs.arguments import plain
from tdfs.batches.columns import Choice, Name, alternatives
from tdfs.decoding.seeds import Seeds
from tdfs.views.base import Origin, Request, View, cannot_refresh
from tdfs.views.table import Array, Table, chunks_of

Rule: TypeAlias = Callable[[View], Table]  # gives the view's table, with fewer samples

ALL_SPLITS = "all"
_LEFT_BY_TEXT_FILES = "\ufeff \t\r\n"  # around the keys of a list that was read from one


class Filter(View):
    """The samples of a table. `again` makes the same filter of newer data.

    A filter of a filter is one filter, which costs one look-up and one subset.
    """

    table: Table

    def __init__(self, parent: View, again: Callable[[View], View], table: Table) -> None:
        self._again: tuple[Callable[[View], View], ...] = (again,)
        if isinstance(parent, Filter):
            self._again, parent = (*parent._again, again), parent.parent
        super().__init__(parent)
        self._unfiltered, self.table = parent.table_for("filter"), table

    def __len__(self) -> int:
        return len(self.table)

    def take(self, request: Request) -> Batch:
        return self.parent.take(self._for_parent(request))

    def over(self, *parents: View) -> View:
        return reduce(lambda view, again: again(view), self._again, *parents)

    def take_one(self, number: int, seeds: Seeds | None) -> Any:
        return self.parent.take_one(self._in_parent(number), seeds)

    def take_steps(self, request: Request, places: Integers) -> Batch | None:
        return self.parent.take_steps(self._for_parent(request), places)

    def origins(self, number: int) -> list[Origin]:
        return self.parent.origins(self._in_parent(number))

    def _for_parent(self, request: Request) -> Request:
        numbers = self.table.numbers(request.numbers)
        return request._replace(numbers=self._unfiltered.positions(numbers))

    def _in_parent(self, position: int) -> int:
        own, parents = self.table.subset, self._unfiltered.subset
        number = position if own is None else own.number_at(position)
        return number if parents is None else parents.position_of(number) or 0


def filtered(view: View, rule: Rule) -> View:
    return Filter(view, partial(filtered, rule=rule), rule(view))


def where(view: View, condition: str, values: Sequence[Any] | Mapping[str, Any]) -> View:
    # sqlite3 would bind a NumPy number as its bytes, which equal nothing.
    if isinstance(values, Mapping):
        values = {name: _parameter(value) for name, value in values.items()}
    else:
        values = list(map(_parameter, values))
    return filtered(view, partial(_matching, condition, values))


def having(view: View, fields: Sequence[Choice]) -> View:
    if not fields:
        raise TypeError("having needs at least one field")
    return filtered(view, partial(_having, list(map(alternatives, fields))))


def declared_split(view: View, name: str | None) -> View:
    """`split=`. Without it, training samples must not come with those of another split."""
    snapshot = view.table_for("split=").snapshot
    splits = snapshot.splits
    if name == ALL_SPLITS or (name is None and not mixes_training(splits)):
        return view
    locations = map(snapshot.location, snapshot.shards() if name and not splits else ())
    if name == "train" and not splits and all(map(_is_plain_hub_file, locations)):
        return view  # as `datasets` calls the one split of a repository that names none
    if name in splits:
        return filtered(view, partial(_in_split, name))
    known = f"the splits {', '.join(splits)}" if splits else "no splits"
    remedy = f"Choose one, as with split={splits[0]!r}, or all with split='all'." if splits else ""
    raise QueryError(
        f"{snapshot.path}: the source has {known}" + (f", so not {name!r}" if name else ""),
        remedy=remedy or "Leave split= out.",
    )


def _is_plain_hub_file(location: str) -> bool:
    return location.startswith("hf://") and not split_in(location.split("/", 5)[-1])


def _in_split(name: str, view: View) -> Table:
    table = view.table_for("split=")
    return table.within(table.snapshot.in_split(name))


def choose(view: View, method: str, which: Any) -> View:
    """`select` or `exclude`, by keys, or by positions in any form that a batch is asked for in."""
    table = view.table_for(method)
    if isinstance(which, str | int) or getattr(which, "ndim", None) == 0:
        which = [plain(which)]
    elif isinstance(which, Iterable) and not hasattr(which, "__array__"):
        which = list(which)
    listed: Any = which if isinstance(which, list | slice) else np.asarray(which)
    is_empty_list = isinstance(listed, list) and not listed
    if is_empty_list or (
        not isinstance(listed, slice) and len(listed) and isinstance(listed[0], str)
    ):
        for odd in (key for key in listed if not isinstance(key, str)):
            raise TypeError(f"{method} takes keys or numbers, but not both: {odd!r} is no key")
        # As one value, because a view may hold no Python object for each sample.
        packed = zlib.compress(json.dumps(list(listed)).encode(), 1)
        return _with_keys(method, packed, None, view)
    positions = to_numbers(listed, len(table))
    pieces = (table.numbers(positions[chunk]) for chunk in chunks_of(len(positions)))
    chosen = _chosen(table, method, Subset.of(table.total, pieces))
    return Filter(view, partial(_with_numbers, method), chosen)


def position_of_key(view: View, key: str, shard: str | None) -> int:
    """Of the one sample in the view that has it."""
    table = view.table_for("get")
    table.check_has_keys("get")
    snapshot, subset = table.snapshot, table.subset
    if subset is None:
        return snapshot.find(key, shard).index
    found = [subset.position_of(at.index) for at in snapshot.find_all(key, shard)]
    inside = [position for position in found if position is not None]
    if found and not inside:
        raise _key_error(table, key, f"the sample with the key {key!r} is not in this view")
    if len(inside) != 1:
        snapshot.find(key, shard)  # says that it is absent or ambiguous
    return inside[0]


def _parameter(value: Any) -> Any:
    """As it is now, since the caller may change it before a refresh."""
    value = plain(value)
    return value.copy() if isinstance(value, bytearray | np.ndarray) else value


def _matching(condition: str, parameters: Any, view: View) -> Table:
    table = view.table_for("where")
    stored = table.stored
    named = stored.snapshot.columns.named_in(condition).intersection(stored.added)
    added = {name: _for_whole_index(stored, name) for name in named}
    try:
        return table.starting_in(table.snapshot.columns.where(condition, parameters, added=added))
    except QueryError as error:
        if table.ranges and table.added:
            error.add_note("to filter by an array of steps or episodes, pass select a mask")
        raise


def _for_whole_index(table: Table, name: str) -> Array:
    """A column in which the samples that the table lacks have any value."""
    values = table.array(name)
    spread = np.full(table.total, None if values.dtype == object else 0, values.dtype)
    spread[table.numbers()] = values
    return spread


def _having(choices: Sequence[Sequence[Name]], view: View) -> Table:
    return reduce(Table.starting_in, map(view.having, choices), view.table_for("having"))


def _with_keys(method: str, packed: bytes, before: tuple[Table, Subset] | None, view: View) -> View:
    """`before` has the samples that the keys named before a refresh."""
    table, keys = view.table_for(method), json.loads(zlib.decompress(packed))
    if not keys:
        nothing = Subset.of(table.total, ())
        return Filter(
            view, partial(_with_keys, method, packed, None), _chosen(table, method, nothing)
        )
    table.check_has_keys(f"{method} by key")
    subset, unknown = table.snapshot.with_keys(keys)
    tidied = [key.strip(_LEFT_BY_TEXT_FILES) for key in unknown]
    if tidied != unknown:
        more, unknown = table.snapshot.with_keys(tidied)
        subset |= more
    if before and unknown:
        now = table.snapshot.numbers_of(before[0].snapshot, rewritten_rows=True)
        now = now[before[1][np.arange(len(before[1]))]]
        for number in now[(now >= 0) & ~subset.holds(now.clip(0))][:1].tolist():
            cause = f"{method} was given its old key, which changed with its shard's name"
            remedy = "Undo that change, or give the new keys."
            raise QueryError(cause, **table.snapshot.error_place(number), remedy=remedy)
    if unknown and (method == "select" or not len(subset)):  # a list to block is often wider
        cause = f"no sample has {counted(len(unknown), 'key')} given to {method}"
        error = _key_error(table, unknown[0], f"{cause}, such as {unknown[0]!r}")
        if method == "select" and not len(subset):
            raise error
        warnings.warn(str(error), TdfsWarning, stacklevel=4)
    again = partial(_with_keys, method, packed, (table, subset))
    return Filter(view, again, _chosen(table, method, subset))


def _with_numbers(method: str, view: View) -> View:
    raise cannot_refresh(view, method, "numbers or a mask")


def _chosen(table: Table, method: str, named: Subset) -> Table:
    if method == "select":
        return table.within(named)
    return table.within(Subset.of_mask(np.ones(table.total, bool)) - named)


def _key_error(table: Table, key: str, cause: str) -> SampleKeyError:
    error = SampleKeyError(f"{table.index.path}: {cause}")
    error.key = key
    return error
