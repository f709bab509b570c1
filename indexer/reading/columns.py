"""The columns of an index, and SQL over them."""

import json
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from indexer.cached import cached_property
from indexer.database import lists
from indexer.database.catalog import Catalog
from indexer.database.columns import (
    BUILT_IN_COLUMNS,
    SAMPLES_PER_RUN,
    Readable,
    Values,
    built_in_values,
    cached_runs,
    declared_values,
    one_array,
    recorded_sizes,
    runs_of_shards,
)
from indexer.database.comparisons import Type, type_of_classes
from indexer.database.connection import outside_the_gate
from indexer.database.query import (
    Computed,
    Parameters,
    ReasonToStop,
    Result,
    no_such_column,
    run_query,
)
from indexer.database.rows import ROW_BITS, ValueKind, restored_integer, stored_integer
from indexer.database.statement import (
    decimals_in,
    functions_in,
    is_only_compared,
    names_in,
    stands_alone,
)
from indexer.errors import QueryError
from indexer.reading.alike import judged_blocks
from indexer.reading.column_values import KEYWORDS
from indexer.reading.field_columns import FieldColumn, field_columns
from indexer.reading.passes import remembered_subsets
from indexer.reading.shards import OpenShards
from indexer.reading.subsets import Subset
from indexer.schema import Integers, Kind
from indexer.units import counted

_T = TypeVar("_T")
SPLIT_COLUMN = "split"
_REMEMBERED_SHARDS = 4
_REMEMBERED_FIELDS = 8
_NOT_PLAIN = (Kind.MEDIA, Kind.BYTES)
_VARYING = {  # words of SQL that may give another answer next time
    *("random", "randomblob", "current_date", "current_time", "current_timestamp"),
    *("date", "time", "datetime", "julianday", "unixepoch", "strftime", "timediff"),
}


class Columns:
    """Names are matched as SQL does, in any capitals.

    `sizes` reads the sizes of samples that have a reader, which the index does not know.
    """

    def __init__(self, shards: OpenShards, sizes: Callable[[Integers], Integers]) -> None:
        self._shards, self._catalog, self._sizes = shards, shards.catalog, sizes

    @property
    def names(self) -> list[str]:
        """Every column of the `samples` view."""
        return [*BUILT_IN_COLUMNS, *[SPLIT_COLUMN] * self.has_split, *self._catalog.columns]

    @property
    def fields(self) -> list[str]:
        """The fields that are columns too, in lower case."""
        return list(filter(self._field, self._fields))

    @property
    def plain_fields(self) -> list[str]:
        """Those of `fields` that are worth offering, each in one spelling: no files or bytes."""
        plain = {".".join(f.name) for f in self._catalog.fields if f.kind not in _NOT_PLAIN}
        return sorted(name for name in plain if self._field(name))

    @property
    def has_split(self) -> bool:
        """Whether there is a column of the source's splits. One of the user's comes first."""
        is_taken = _named(SPLIT_COLUMN, self._catalog.columns) or SPLIT_COLUMN in self._fields
        return bool(self._catalog.splits) and not is_taken

    @property
    def shown(self) -> list[str]:
        """Those that are shown beside a sample."""
        return self.names[len(BUILT_IN_COLUMNS) :]

    @property
    def declared(self) -> dict[str, str]:
        """Those that are not built in, each with where it comes from."""
        return self._catalog.columns

    # Values

    def at(self, name: str, numbers: Integers) -> list[Any]:
        """For one batch, exactly as they are stored. A sample with no value has None."""
        name = self._spelling(name)
        if self._field(name):
            return list(self._whole_field(name)[numbers])
        values = self._stored(name, numbers)
        if name == "size" and None in values:
            unknown = np.flatnonzero([size is None for size in values])
            for position, size in zip(unknown, self._sizes(numbers[unknown]).tolist(), strict=True):
                values[position] = size
        return values

    def chunks(
        self, name: str, subset: Subset | None = None
    ) -> Iterator[tuple[Integers, Sequence[Any]]]:
        """Sample numbers in order, and their values exactly as they are stored."""
        name, size_of = self._spelling(name), self._by_number(self._sizes_in)
        field = self._field(name)
        value_of = field and self._by_number(partial(field.values_in, self._shards))
        for numbers in _in_runs(len(self._catalog), subset):
            values = [*map(value_of, numbers.tolist())] if value_of else self._stored(name, numbers)
            if name == "size" and None in values:
                pairs = zip(numbers.tolist(), values, strict=True)
                values = [size_of(number) if size is None else size for number, size in pairs]
            yield numbers, values

    def array(self, name: str, subset: Subset | None = None) -> NDArray[Any]:
        """int64 or uint64 for integers; float64, with NaN for NULL, for others; or objects."""
        length = len(self._catalog if subset is None else subset)
        return one_array(length, self._runs(name, subset))

    def holds_text(self, name: str) -> bool:
        """Whether `array` would make Python objects of it. It stops at the first."""
        is_integer = self._text_is_integer(name)
        return not is_integer and any(run.objects for run in self._runs(name, None))

    def lacks_row(self, name: str, numbers: Integers) -> NDArray[np.bool_]:
        """Whether each sample has no row in the attached table that a column comes from."""
        catalog, name = self._catalog, self._spelling(name)
        tables = [t.matches for t in catalog.column_tables if t.matches and name in t.places]
        if not tables:
            return np.zeros(len(numbers), bool)
        shards, rows = catalog.place(numbers)
        ids = catalog.arrays.ids[shards] << ROW_BITS | rows
        lacks = " AND ".join(f"value NOT IN (SELECT id FROM {table})" for table in tables)
        query = f"SELECT value FROM json_each(?) WHERE {lacks}"
        return np.isin(ids, [one for (one,) in catalog.database.rows(query, str(ids.tolist()))])

    def holds_lists(self, name: str) -> bool:
        """Whether `restored` gives lists or arrays for it."""
        kinds = _named(name, self._catalog.value_kinds) or {}
        return self._is_many(name) or not lists.ARRAY_KINDS.isdisjoint(kinds)

    def restored(self, name: str, numbers: Integers) -> NDArray[Any]:
        """As `at`, but with the column's lists and its large integers as they were."""
        values = np.array(self.at(name, numbers), object)
        kinds = _named(name, self._catalog.value_kinds) or {}
        if self.holds_lists(name):
            examples = {str(kind): count.example for kind, count in kinds.items()}
            cells = lists.restored(values.tolist(), examples, is_many=self._is_many(name))
            return np.fromiter(cells, object, len(cells))
        if ValueKind.LARGE_INTEGER not in kinds and not self._text_is_integer(name):
            return values
        return np.array(list(map(restored_integer, values.tolist())), object)

    def advice(self) -> list[str]:
        """Warnings of values that are missing."""
        return column_advice(self._catalog)

    # SQL

    def query(
        self, sql: str, parameters: Parameters = (), *, stop: ReasonToStop | None = None
    ) -> AbstractContextManager[Result]:
        """A SELECT over the public views. It ends with an error once `stop` gives a reason."""
        self.check_unambiguous(names_in(sql, after="where"))
        return run_query(self._catalog, sql, parameters, computed=self._computed(sql), stop=stop)

    def query_dicts(self, sql: str, parameters: Parameters = ()) -> Iterator[dict[str, Any]]:
        with self.query(sql, parameters) as result:
            yield from result.dicts()

    def named_in(self, condition: str) -> set[str]:
        """The words that may be names of columns, in lower case."""
        return names_in(condition)

    def check_unambiguous(self, names: set[str]) -> None:
        """Raises if one, in lower case, is a field's and would be taken for something else."""
        for name in sorted(names.intersection([*BUILT_IN_COLUMNS, *KEYWORDS], self._fields)):
            field = self._fields[name].spec
            other = "an SQL keyword" if name in KEYWORDS else "a column of every index"
            if (name, field) != ("key", self._catalog.options.key_field):
                raise QueryError(
                    f"{self._catalog.path}: {name} is both a field and {other}",
                    remedy=f"Give the field a new name, as in columns={{'own_{name}': {field!r}}}.",
                )

    def where(
        self, condition: str, parameters: Parameters = (), added: Mapping[str, NDArray[Any]] = {}
    ) -> Subset:
        """`added` are more columns, each with a value for every sample of the index."""
        names, catalog = names_in(condition), self._catalog
        may_vary = added or names & _VARYING or ("size" in names and catalog.has_readers)
        return remembered_subsets(
            catalog,
            None if may_vary else ("where", condition, parameters),
            lambda: [Subset.of(len(catalog), self.matches(condition, parameters, added))],
        )[0]

    def matches(
        self,
        condition: str,
        parameters: Parameters = (),
        added: Mapping[str, NDArray[Any]] = {},
        stop: ReasonToStop | None = None,
    ) -> Iterator[Integers]:
        """The numbers of the samples that meet a condition, as they are found."""
        computed = {name: _as_computed(values) for name, values in added.items()}
        self.check_unambiguous(names_in(condition))
        for name in names_in(condition).intersection(KEYWORDS, added):
            raise QueryError(f"{name} is an SQL keyword, so give that column another name")
        select = "SELECT number FROM samples WHERE"
        query = partial(
            run_query,
            self._catalog,
            f"{select} ({condition}\n)",  # it may end in a comment
            parameters,
            computed=self._computed(condition) | computed,
            must_compile=f"{select} {condition}",  # only one whole condition makes sense both ways
            stop=stop,
        )

        def found(samples: Mapping[str, list[Any]] | None = None) -> Iterator[Integers]:
            with query(samples=samples) as result:
                for rows in result.chunks:
                    yield np.fromiter(chain.from_iterable(rows), np.int64, len(rows))

        done = 0
        if columns := self._runs_for(condition, added):
            constants = self._constants(condition, parameters, columns)
            for is_met in judged_blocks(columns, constants, found):
                yield np.flatnonzero(is_met) + done
                done += len(is_met)
                if stop and stop():  # the query below says why
                    break
        if not done or done < len(self._catalog):
            yield from (numbers[numbers >= done] for numbers in found())

    def _runs_for(self, condition: str, added: Collection[str]) -> dict[str, Iterator[Values]]:
        """Of each column that it names, if those decide it and all are quick to read."""
        words = names_in(condition)
        if not stands_alone(condition) or words & {*_VARYING, *map(str.lower, added)}:
            return {}
        stored = [name for name in self.names if name.lower() in words]
        fields = [word for word in words if word not in KEYWORDS and self._field(word)]
        in_shards = {*fields, *["size"] * ("size" in words and self._catalog.has_readers)}
        # SQLite reads a shard only if it must, which `split = 'test'` or a function's name spares.
        if in_shards and (set(stored) - in_shards or in_shards & functions_in(condition)):
            return {}
        runs = {name: own for name in stored + fields if (own := self._quick_runs(name))}
        return runs if len(runs) == len(stored + fields) else {}

    def _constants(
        self, condition: str, parameters: Parameters, names: Iterable[str]
    ) -> dict[str, list[float]]:
        """For each column that is only compared with numbers, all that those may be."""
        given = list(parameters.values() if isinstance(parameters, Mapping) else parameters)
        if not all(isinstance(value, int | float | str | None) for value in given):
            return {}
        # SQLite may read a decimal as a neighbour of the float that Python reads.
        query = "SELECT CAST(value AS REAL) FROM json_each(?)"
        written = self._catalog.database.rows(query, json.dumps(decimals_in(condition)))
        numbers = [
            n for n in chain(given, *written) if isinstance(n, int | float) and abs(n) < 1e300
        ]
        signed = [float(sign * number) for number in numbers for sign in (1, -1)]
        return {name: signed for name in names if is_only_compared(condition, name)}

    @property
    def matches_are_in_order(self) -> bool:
        """The view goes through the shards by id, and comes to rows without records last."""
        ids, starts, _, has_records, *_ = self._catalog.arrays
        return bool((np.diff(ids) > 0).all() and has_records[np.diff(starts) > 0].all())

    def _spelling(self, name: str) -> str:
        if name in BUILT_IN_COLUMNS or name in self._catalog.columns or self._field(name):
            return name
        if (own := _named(name, dict(zip(self.names, self.names, strict=True)))) is None:
            raise no_such_column(self._catalog, name)
        return own

    @cached_property
    def _fields(self) -> dict[str, FieldColumn]:
        return field_columns(self._catalog.fields)

    def _field(self, name: str) -> FieldColumn | None:
        """Any other column of that name comes first."""
        is_taken = name.lower() in BUILT_IN_COLUMNS or name in self._catalog.columns
        field = None if is_taken else self._fields.get(name.lower())
        return None if field and _named(name, self._catalog.columns) else field

    @cached_property
    def _whole_field(self) -> Callable[[str], NDArray[Any]]:
        """A batch may touch every shard, and a shard's values come only all together."""
        return lru_cache(_REMEMBERED_FIELDS)(
            lambda name: np.array([v for _, values in self.chunks(name) for v in values], object)
        )

    def _stored(self, name: str, numbers: Integers) -> list[Any]:
        catalog = self._catalog
        shards, rows = catalog.place(numbers)
        if name == SPLIT_COLUMN and self.has_split:
            return list(map(self._split_of, numbers.tolist()))
        ids = (catalog.arrays.ids[shards] << ROW_BITS | rows).tolist()
        index = Readable(catalog.database.rows, catalog.segments)
        if name in BUILT_IN_COLUMNS:
            return built_in_values(index, name, ids)
        return declared_values(index, catalog.column_tables, [name], ids)[name]

    def _runs(self, name: str, subset: Subset | None) -> Iterator[Values]:
        own = self._spelling(name)
        is_in_index = own in self._catalog.columns  # other columns may read shards that it lacks
        runs = self._quick_runs(own) if subset is None or is_in_index else None
        if runs is None:
            runs = (Values.of(values) for _, values in self.chunks(name, subset))
        elif subset is not None:
            runs = map(Values.at, runs, map(subset.holds, self._numbers_by_run()))
        is_integer = self._text_is_integer(name)
        return map(Values.with_text_as_integers, runs) if is_integer else runs

    def _quick_runs(self, name: str) -> Iterator[Values] | None:
        """One for each of `runs_of_shards`. None for a column that must come through SQL."""
        catalog, runs = self._catalog, runs_of_shards(self._catalog)
        if field := self._field(name):
            values_in = lru_cache(1)(partial(field.values_in, self._shards))
            return (Values.of(values_in(shard)[rows.start : rows.stop]) for shard, rows in runs)
        if name in catalog.columns:
            return cached_runs(catalog, catalog.column_tables, name)
        if name == "number":
            return map(Values.of_integers, self._numbers_by_run())
        if name == "row":
            return (Values.of_integers(np.arange(rows.start, rows.stop)) for _, rows in runs)
        if name == "size":
            return map(Values.of_integers, self._sizes_by_run())
        if name == "shard" or (name == SPLIT_COLUMN and not catalog.split_runs):
            of_shard = attrgetter("name" if name == "shard" else "declared_split")
            ones = ((Values.of([of_shard(catalog.shard(shard))]), rows) for shard, rows in runs)
            return (one.at(np.zeros(len(rows), int)) for one, rows in ones)
        return None

    def _numbers_by_run(self) -> Iterator[Integers]:
        for shard, rows in runs_of_shards(self._catalog):
            yield self._catalog.starts[shard] + np.arange(rows.start, rows.stop)

    def _sizes_by_run(self) -> Iterator[Integers]:
        sizes_in = lru_cache(1)(self._sizes_in)
        for shard, rows in runs_of_shards(self._catalog):
            if self._catalog.arrays.has_reader[shard]:
                yield sizes_in(shard)[rows.start : rows.stop]
            else:
                yield recorded_sizes(self._catalog, shard, rows)

    def _is_many(self, name: str) -> bool:
        return any(t.is_many and _named(name, t.names) is not None for t in self._catalog.tables)

    def _text_is_integer(self, name: str) -> bool:
        if field := self._field(name):
            return field.is_unsigned and field.type == Type.NUMBER
        kinds = set(_named(name, self._catalog.value_kinds) or ())
        return kinds - {ValueKind.NUMBER} == {ValueKind.LARGE_INTEGER}

    def _computed(self, sql: str) -> dict[str, Computed]:
        computed = {}
        for name in sorted(names_in(sql)):
            if name not in KEYWORDS and (field := self._field(name)):
                value_of = self._by_number(partial(field.values_in, self._shards), outside_the_gate)
                held = field.found_type(self._shards)
                computed[name] = Computed(value_of, "{}(number)", held, field.is_unsigned)
        if self._catalog.has_readers:
            size_of = self._by_number(self._sizes_in, outside_the_gate)
            computed["size"] = Computed(size_of, "coalesce(size, {}(number))")
        if self.has_split:
            computed[SPLIT_COLUMN] = Computed(self._split_of, "{}(number)")
        return computed

    @cached_property
    def _split_of(self) -> Callable[[int], str | None]:
        starts, runs = self._catalog.plain_arrays[1], self._catalog.split_runs
        of_shards = [row.declared_split for row in self._catalog.shards()]

        def split_of(number: int) -> str | None:
            at = bisect_right(runs, number, key=itemgetter(0))
            is_in_run = at and number < runs[at - 1][1]
            return runs[at - 1][2] if is_in_run else of_shards[bisect_right(starts, number) - 1]

        return split_of

    def _sizes_in(self, shard: int) -> Integers:
        """Of a shard that has a reader. It is read once, and its sizes are cached."""
        numbers = np.arange(*self._catalog.starts[shard : shard + 2])
        return self._shards[shard].found_once("sizes", partial(self._sizes, numbers))

    def _by_number(
        self,
        values_in: Callable[[int], list[Any] | Integers],
        while_reading: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> Callable[[int], Any]:
        """From a shard's values to a sample's, for a pass over many samples."""
        starts = self._catalog.plain_arrays[1]

        @lru_cache(_REMEMBERED_SHARDS)
        def getter_for(shard: int) -> Callable[[int], Any]:
            with while_reading():
                values = values_in(shard)
                return values.__getitem__ if isinstance(values, list) else values.item

        def value_of(number: int) -> Any:
            shard = bisect_right(starts, number) - 1
            return getter_for(shard)(number - starts[shard])

        return value_of


def column_advice(catalog: Catalog) -> list[str]:
    specs, empty = catalog.options.stored_columns, catalog.empty_columns() if len(catalog) else []
    advice = [f"no sample has a value for the column {name}={specs[name]}" for name in empty]
    for name, kinds in catalog.value_kinds.items():
        if bad := kinds.get(ValueKind.UNREADABLE):
            advice.append(
                f"the column {name} is NULL for {counted(bad.samples, 'sample')} whose field "
                f"cannot be read, such as in {bad.shard}, {bad.example}"
            )
    return advice


def _named(name: str, by_name: Mapping[str, _T]) -> _T | None:
    alike = (value for own, value in by_name.items() if own.lower() == name.lower())
    return by_name[name] if name in by_name else next(alike, None)


def _in_runs(total: int, subset: Subset | None) -> Iterator[Integers]:
    length = total if subset is None else len(subset)
    for first in range(0, length, SAMPLES_PER_RUN):
        positions = np.arange(first, min(first + SAMPLES_PER_RUN, length))
        yield positions if subset is None else subset[positions]


def _as_computed(values: NDArray[Any]) -> Computed:
    types = set(map(type, values)) if values.dtype == object else {values.dtype.type}
    return Computed(partial(_as_stored, values), "{}(number)", type_of_classes(types))


def _as_stored(values: NDArray[Any], number: int) -> Any:
    value = values.item(number)
    return stored_integer(value) if isinstance(value, int) else value
