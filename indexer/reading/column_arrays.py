"""Columns as arrays, and what about their values deserves a warning."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from indexer.database import query
from indexer.database.catalog import Catalog
from indexer.database.packed import Packed, Tag
from indexer.database.packed_columns import packed_column
from indexer.database.rows import ValueKind, stored_integer
from indexer.reading.subsets import Subset
from indexer.schema import Integers
from indexer.units import counted

_NULL, _INTEGER, _FLOAT, _OBJECT, _UNSIGNED = *map(int, Tag), len(Tag)
_TAGS = {int: _INTEGER, float: _FLOAT, type(None): _NULL}
_MOST_SHARED_TEXTS = 1 << 16


def read_column(
    catalog: Catalog, name: str, subset: Subset | None, extra: query.KeyColumns
) -> NDArray[Any]:
    """int64 or uint64 for integers; float64 for other numbers, with NaN for NULL; else objects."""
    text_is_integer = _text_is_integer(catalog, name)
    values = _Values(len(catalog if subset is None else subset), text_is_integer)
    packed = None if name in extra or text_is_integer else packed_column(catalog, name)
    for places, part in packed or ():
        if subset is not None:
            kept = subset.holds(places)
            places, part = _positions(subset, places[kept]), part.at(kept)
        values.put_packed(places, part)
    for places, chunk in () if packed else query.column_chunks(catalog, name, extra):
        if subset is not None:
            kept = subset.holds(places)
            places, chunk = subset.count_below(places[kept]), np.array(chunk, object)[kept].tolist()
        values.put(places, chunk)
    return values.array()


def _positions(subset: Subset, numbers: Integers) -> Integers:
    """Of ascending samples of the subset. Where none between them is left out, two look-ups do."""
    if len(numbers):
        first, last = subset.count_below(numbers[[0, -1]])
        if last - first + 1 == len(numbers):
            return np.arange(first, last + 1)
    return subset.count_below(numbers)


def holds_text(catalog: Catalog, name: str, extra: query.KeyColumns) -> bool:
    """Whether `read_column` would make Python objects of it. It stops at the first."""
    chunks = query.column_chunks(catalog, name, extra)
    return not _text_is_integer(catalog, name) and any(
        set(map(type, chunk)) - _TAGS.keys() for _, chunk in chunks
    )


def with_large_integers(catalog: Catalog, name: str, values: NDArray[Any]) -> NDArray[Any]:
    """Some stored values of a column, with the integers that are stored as text restored."""
    if ValueKind.LARGE_INTEGER not in _kinds_in(catalog, name):
        return values
    return np.array(list(map(_restored, values.tolist())), object)


def _restored(value: Any) -> Any:
    with suppress(ValueError):
        if isinstance(value, str) and stored_integer(int(value)) == value:
            return int(value)
    return value


def _text_is_integer(catalog: Catalog, name: str) -> bool:
    return _kinds_in(catalog, name) - {ValueKind.NUMBER} == {ValueKind.LARGE_INTEGER}


def _kinds_in(catalog: Catalog, name: str) -> set[ValueKind]:
    return next(
        (set(k) for n, k in catalog.value_kinds.items() if n.lower() == name.lower()), set()
    )


class _Values:
    """Values whose common type is known only at the end. A number takes 9 bytes, not an object."""

    def __init__(self, length: int, text_is_integer: bool) -> None:
        self._bits, self._tags = np.zeros(length, np.int64), np.zeros(length, np.uint8)
        self._objects: NDArray[Any] | None = None
        self._text_is_integer = text_is_integer
        self._shared: dict[Any, Any] = {}  # so that a million labels are a few strings

    def put(self, places: Integers, chunk: Sequence[Any]) -> None:
        if set(map(type, chunk)) <= {int}:
            self._tags[places], self._bits[places] = _INTEGER, chunk
            return
        tags = np.array([_TAGS.get(type(value), _OBJECT) for value in chunk], np.uint8)
        values = np.array(chunk, object)
        if self._text_is_integer:
            values[tags == _OBJECT] = list(map(int, values[tags == _OBJECT]))
            fits = np.array([isinstance(value, int) and value < 1 << 64 for value in values])
            tags[(tags == _OBJECT) & fits] = _UNSIGNED
        self._tags[places] = tags
        for tag, numbers in self._numbers().items():
            numbers[places[tags == tag]] = values[tags == tag]
        if len(others := values[tags == _OBJECT]):
            if len(self._shared) > _MOST_SHARED_TEXTS:
                self._shared.clear()
            self._object_array()[places[tags == _OBJECT]] = list(
                map(self._shared.setdefault, others, others)
            )

    def put_packed(self, places: Integers, part: Packed) -> None:
        self._tags[places], self._bits[places] = part.tags, part.bits
        if part.texts:
            is_text = part.tags == _OBJECT
            texts = [part.texts[place] for place in part.bits[is_text].tolist()]
            self._object_array()[places[is_text]] = np.array(texts, object)

    def array(self) -> NDArray[Any]:
        tags = self._tags
        present = {tag for tag in range(_UNSIGNED + 1) if (tags == tag).any()}
        if present <= {_INTEGER}:
            return self._bits
        if present <= {_INTEGER, _UNSIGNED} and not ((self._bits < 0) & (tags == _INTEGER)).any():
            return self._bits.view(np.uint64)
        if present <= {_INTEGER, _FLOAT, _NULL}:
            floats = self._bits.view(np.float64)
            floats[tags == _INTEGER] = self._bits[tags == _INTEGER]
            floats[tags == _NULL] = np.nan
            return floats
        objects = self._object_array()
        for tag, numbers in self._numbers().items():
            objects[tags == tag] = numbers[tags == tag]
        return objects

    def _object_array(self) -> NDArray[Any]:
        if self._objects is None:
            self._objects = np.empty(len(self._tags), object)
        return self._objects

    def _numbers(self) -> dict[int, NDArray[Any]]:
        bits = self._bits
        return {_INTEGER: bits, _FLOAT: bits.view(np.float64), _UNSIGNED: bits.view(np.uint64)}


def column_advice(catalog: Catalog) -> list[str]:
    specs, empty = catalog.options.stored_columns, catalog.empty_columns() if len(catalog) else []
    advice = [f"no sample has a value for the column {name}={specs[name]}" for name in empty]
    for name, kinds in catalog.value_kinds.items():
        if bad := kinds.get(ValueKind.UNREADABLE):
            advice.append(
                f"the column {name} is NULL for {counted(bad.samples, 'sample')} whose header "
                f"cannot be read, such as in {bad.shard}, {bad.example}"
            )
        text, numeric = kinds.get(ValueKind.TEXT), kinds.get(ValueKind.NUMERIC_TEXT)
        if text and ValueKind.NUMBER in kinds:
            advice.append(
                f"the column {name} holds text among its numbers, in "
                f"{counted(text.samples, 'sample')}, such as {text.example!r} in {text.shard}. SQL "
                f"puts text above every number; add typeof({name}) <> 'text' to a filter"
            )
        elif numeric and (not text or text.samples < numeric.samples):
            advice.append(
                f"the column {name} holds numbers written as text, in "
                f"{counted(numeric.samples, 'sample')}, such as {numeric.example!r} in "
                f"{numeric.shard}. To compare them as numbers, write CAST({name} AS REAL)"
            )
    return advice
