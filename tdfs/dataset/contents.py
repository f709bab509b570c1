"""`fields` and `to_pandas`: what a view's samples hold."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from tensordict import LazyStackedTensorDict, is_non_tensor

from indexer.errors import DecodeError
from indexer.extras import import_extra
from indexer.schema import EXACT_IN_A_FLOAT, KEY_FIELD
from tdfs.batches.samples import below, is_node, parts_of
from tdfs.views.base import View
from tdfs.views.mix import Mix
from tdfs.views.table import Array, Table

_MOST_TRIES = 64  # to find a sample that decodes


def field_names(view: View) -> list[str]:
    if (schema := view.schema) is not None:
        return sorted(map("/".join, schema))
    # The first sample of a mix is from only one of its sources.
    others = (field_names(source) for source in view.parents if isinstance(view, Mix))
    return sorted({*_names_in_first(view)}.union(*others))


def _names_in_first(view: View) -> Iterator[str]:
    tries = min(len(view), _MOST_TRIES)
    for number in range(tries):
        try:
            sample = view.take_one(number, None)
        except DecodeError:
            if number == tries - 1:
                raise
        else:
            yield from _names_in(sample, "")
            return


def _names_in(node: Any, name: str) -> Iterator[str]:
    """A dict that is a field's value, such as parsed JSON, is one field."""
    if isinstance(node, LazyStackedTensorDict):
        for member in node.tensordicts:
            yield from _names_in(member, name)
        return
    for key, value in parts_of(node).items():
        if is_node(value) or (hasattr(value, "batch_size") and not is_non_tensor(value)):
            yield from _names_in(value, below(name, key))
        elif key != KEY_FIELD:
            yield below(name, key)


def frame_of(table: Table) -> Any:
    pandas = import_extra("pandas", "pandas")
    columns = ((name, _for_pandas(table, name)) for name in table.column_names())
    return pandas.DataFrame({name: pandas.Series(a, dtype=kind) for name, (a, kind) in columns})


def _for_pandas(table: Table, name: str) -> tuple[Any, Any]:
    """The values and their dtype, which keeps every digit of an integer."""
    column = table.column(name)
    array = column.array(table)
    if array.dtype.kind != "O" and not _may_hide_integers(array):
        return array, array.dtype
    pieces = [array] if array.dtype.kind == "O" else map(column.at, table.chunks())
    exact = [value for piece in pieces for value in piece.tolist()]
    integers = [value for value in exact if type(value) is int]
    low, high = min(integers, default=0), max(integers, default=0)
    if integers and set(map(type, exact)) <= {int, type(None)}:
        for dtype, limits in (("Int64", np.iinfo(np.int64)), ("UInt64", np.iinfo(np.uint64))):
            if limits.min <= low and high <= limits.max:
                return exact, dtype
    # Text stays objects too, since pandas' own type for it refuses a key that is not UTF-8.
    return (exact, object) if max(-low, high) > EXACT_IN_A_FLOAT else (array, array.dtype)


def _may_hide_integers(array: Array) -> bool:
    """Whether its floats may be integers that stood beside a NULL, or that have been rounded."""
    if array.dtype != np.float64:
        return False
    known = array[~np.isnan(array)]
    is_whole = 0 < len(known) < len(array) and (known == known.round()).all()
    return bool(is_whole or (np.abs(known) >= EXACT_IN_A_FLOAT).any())
