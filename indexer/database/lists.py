"""Lists in the cells of a table: those of numbers as arrays in blobs, and others as JSON."""

import json
import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from indexer.database.rows import ValueKind
from indexer.schema import EXACT_IN_A_FLOAT

ARRAY_KINDS = frozenset((ValueKind.INTEGER_ARRAY, ValueKind.FLOAT_ARRAY))
_MARK = b"\x93arr"  # then NumPy's name for the dtype, the number of sides, the sides, the values


def with_blobs(values: Sequence[Any]) -> tuple[Sequence[Any], dict[str, tuple[int, str]]]:
    """Arrays become blobs. Gives a count and an example of each kind of list that is not empty."""
    if not {list, tuple, np.ndarray, dict} & set(map(type, values)):
        return values, {}
    cells, counts, examples = [], Counter[str](), dict[str, str]()
    for value in values:
        if isinstance(value, list | tuple | np.ndarray | dict):
            array = _as_array(value) if len(value) else None
            if array is not None:
                kind = ValueKind.FLOAT_ARRAY if array.dtype.kind == "f" else ValueKind.INTEGER_ARRAY
                examples.setdefault(kind, f"{array.dtype} {list(array.shape)}")
                counts[kind], value = counts[kind] + 1, _packed(array)
            else:
                counts[ValueKind.JSON] += bool(len(value))
                value = value.tolist() if isinstance(value, np.ndarray) else value
        cells.append(value)
    return cells, {str(kind): (n, examples.get(kind, "")) for kind, n in counts.items() if n}


def restored(cells: Sequence[Any], examples: Mapping[str, str], *, is_many: bool) -> list[Any]:
    """Arrays of one dtype if all the column's lists are such; else JSON, which `is_many` parses."""
    example = examples.get(ValueKind.FLOAT_ARRAY) or examples.get(ValueKind.INTEGER_ARRAY)
    if not example or ValueKind.JSON in examples:
        texts = map(as_json, cells)
        return [json.loads(text or "[]") for text in texts] if is_many else list(texts)
    dtype, shape = example.split(" ", 1)
    empty = np.empty((0, *json.loads(shape)[1:]), dtype)

    def one(cell: Any) -> Any:
        if _is_array(cell):
            array = _unpacked(cell)
            return array.astype(np.promote_types(array.dtype, dtype))
        return empty if cell == "[]" or (cell is None and is_many) else cell

    return list(map(one, cells))


def as_json(cell: Any) -> Any:
    """How SQL sees an array, so that its JSON functions work on any list."""
    return json.dumps(_unpacked(cell).tolist()) if _is_array(cell) else cell


def _as_array(value: Any) -> NDArray[Any] | None:
    with suppress(ValueError):  # its rows differ in length
        array = np.asarray(value)
        if array.dtype.kind in "biuf" and array.size:
            may_be_rounded = array.dtype == float and np.abs(array).max() >= EXACT_IN_A_FLOAT
            has_integers = may_be_rounded and int in map(type, np.array(value, object).flat)
            return None if has_integers else array
    return None


def _is_array(cell: Any) -> bool:
    return isinstance(cell, bytes) and cell.startswith(_MARK)


def _packed(array: NDArray[Any]) -> bytes:
    header = struct.pack(f"<3sB{array.ndim}I", array.dtype.str.encode(), array.ndim, *array.shape)
    return _MARK + header + array.tobytes()


def _unpacked(cell: bytes) -> NDArray[Any]:
    dtype, ndim = struct.unpack_from("<3sB", cell, len(_MARK))
    shape = struct.unpack_from(f"<{ndim}I", cell, 8)
    return np.frombuffer(cell, dtype.decode(), offset=8 + 4 * ndim).reshape(shape)
