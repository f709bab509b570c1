"""Columns as arrays, and what about their values deserves a warning."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from indexer.database import query
from indexer.database.catalog import Catalog
from indexer.database.rows import ValueKind
from indexer.layout import Integers
from indexer.reading.subsets import Subset
from indexer.units import counted

_INTEGER, _FLOAT, _NULL, _UNSIGNED, _OBJECT = range(5)
_TAGS = {int: _INTEGER, float: _FLOAT, type(None): _NULL}
_MOST_SHARED_TEXTS = 1 << 16


def read_column(
    catalog: Catalog, name: str, subset: Subset | None, extra: query.KeyColumns
) -> NDArray[Any]:
    """int64 or uint64 for integers; float64 for other numbers, with NaN for NULL; else objects."""
    values = _Values(len(catalog if subset is None else subset), _text_is_integer(catalog, name))
    for places, chunk in query.column_chunks(catalog, name, extra):
        if subset is not None:
            kept = subset.holds(places)
            places, chunk = subset.count_below(places[kept]), np.array(chunk, object)[kept].tolist()
        values.put(places, chunk)
    return values.array()


def holds_text(catalog: Catalog, name: str, extra: query.KeyColumns) -> bool:
    """Whether `read_column` would make Python objects of it. It stops at the first."""
    chunks = query.column_chunks(catalog, name, extra)
    return not _text_is_integer(catalog, name) and any(
        set(map(type, chunk)) - _TAGS.keys() for _, chunk in chunks
    )


def _text_is_integer(catalog: Catalog, name: str) -> bool:
    kinds = next((k for n, k in catalog.value_kinds.items() if n.lower() == name.lower()), {})
    return kinds.keys() - {ValueKind.NUMBER} == {ValueKind.LARGE_INTEGER}


class _Values:
    """Values whose common type is known only at the end. A number takes 9 bytes, not an object."""

    def __init__(self, length: int, text_is_integer: bool) -> None:
        self._bits, self._tags = np.zeros(length, np.int64), np.zeros(length, np.uint8)
        self._objects: NDArray[Any] | None = None
        self._text_is_integer = text_is_integer
        self._shared: dict[Any, Any] = {}  # so that a million labels are a few strings

    def put(self, places: Integers, chunk: Sequence[Any]) -> None:
        if set(map(type, chunk)) <= {int}:
            self._bits[places] = chunk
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
            if self._objects is None:
                self._objects = np.empty(len(self._tags), object)
            if len(self._shared) > _MOST_SHARED_TEXTS:
                self._shared.clear()
            self._objects[places[tags == _OBJECT]] = list(
                map(self._shared.setdefault, others, others)
            )

    def array(self) -> NDArray[Any]:
        tags = self._tags
        present = {tag for tag in range(_OBJECT + 1) if (tags == tag).any()}
        if present <= {_INTEGER}:
            return self._bits
        if present <= {_INTEGER, _UNSIGNED} and not ((self._bits < 0) & (tags == _INTEGER)).any():
            return self._bits.view(np.uint64)
        if present <= {_INTEGER, _FLOAT, _NULL}:
            floats = self._bits.view(np.float64)
            floats[tags == _INTEGER] = self._bits[tags == _INTEGER]
            floats[tags == _NULL] = np.nan
            return floats
        objects = np.empty(len(tags), object) if self._objects is None else self._objects
        for tag, numbers in self._numbers().items():
            objects[tags == tag] = numbers[tags == tag]
        return objects

    def _numbers(self) -> dict[int, NDArray[Any]]:
        bits = self._bits
        return {_INTEGER: bits, _FLOAT: bits.view(np.float64), _UNSIGNED: bits.view(np.uint64)}


def column_advice(catalog: Catalog) -> list[str]:
    specs, empty = catalog.options.stored_columns, catalog.empty_columns() if len(catalog) else []
    advice = [f"no sample has a value for the column {name}={specs[name]}" for name in empty]
    for name, kinds in catalog.value_kinds.items():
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
