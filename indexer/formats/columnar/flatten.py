"""From an Arrow array to the bytes of its cells, as `codecs/cells.py` reads them.

A cell's bytes depend on its own value alone, so a column gives the same bytes however pyarrow cuts
it into arrays.
"""

from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from indexer.decoders import cells
from indexer.decoders.signatures import SIGNATURE_BYTES, extension_by_content
from indexer.formats.columnar.leaves import Leaf, stored, stored_type
from indexer.formats.columnar.python_values import fixed_width_bytes, packed_values, scalar_kind_of
from indexer.schema import Integers

CellKind: TypeAlias = tuple[str, tuple[int, ...]]  # a field's dtype and shape
Bytes: TypeAlias = NDArray[np.uint8]

MISSING = -1
_TEXT_TYPES = ("string", "large_string", "string_view")
_BINARY_TYPES = ("binary", "large_binary", "binary_view")


class Cells(NamedTuple):
    """The cells of one leaf, for some rows."""

    kinds: list[CellKind]
    which: Integers  # each row's place in `kinds`, or MISSING
    sizes: Integers
    data: Bytes  # one cell after another; the array's own memory, where it has them so

    def each(self) -> list[Bytes]:
        return [self.data[a:b] for a, b in pairwise([0, *self.sizes.cumsum().tolist()])]


def cells_of(leaf: Leaf, array: Any) -> Cells:
    array = _expanded(array)
    if leaf.media:
        return _files(stored(array), leaf.media)
    if leaf.lists_images:
        return _image_lists(array)
    if kind := scalar_kind_of(array.type):
        return _fixed_width(array, (kind, ()))
    shape = _tensor_shape(array.type)
    array = stored(array)
    if str(array.type) in _TEXT_TYPES:
        return _strings(array, cells.TEXT)
    if str(array.type) in _BINARY_TYPES or pa.types.is_fixed_size_binary(array.type):
        return _strings(array, cells.BYTES)
    if dtype := _number_dtype(array.type):
        return _fixed_width(array, (dtype, ()))
    if _is_list_of_numbers(array.type):
        found = _lists(array)
        kinds = [(dtype, shape if shape and dims else dims) for dtype, dims in found.kinds]
        return found._replace(kinds=kinds)
    return _values(array)


def _expanded(array: Any) -> Any:
    if pa.types.is_dictionary(array.type):
        return _expanded(array.dictionary_decode())
    return _expanded(pc.run_end_decode(array)) if pa.types.is_run_end_encoded(array.type) else array


def _tensor_shape(kind: Any) -> tuple[int, ...]:
    is_tensor = isinstance(kind, pa.FixedShapeTensorType)
    is_in_order = is_tensor and sorted(order := kind.permutation or []) == order
    return tuple(kind.shape) if is_in_order else ()


def _number_dtype(kind: Any) -> str | None:
    if pa.types.is_floating(kind):
        return f"float{kind.bit_width}"
    return str(kind) if pa.types.is_integer(kind) or pa.types.is_boolean(kind) else None


def _is_list(kind: Any) -> bool:
    return str(kind).startswith(("list", "large_list", "fixed_size_list"))


def _is_list_of_numbers(kind: Any) -> bool:
    if not _is_list(kind):
        return False
    items = stored_type(kind.value_type)
    return bool(_number_dtype(items)) or _is_list_of_numbers(items)


def _is_present(array: Any) -> NDArray[np.bool_]:
    if not array.null_count:
        return np.ones(len(array), bool)
    return fixed_width_bytes(array.is_valid()).view(bool)


def _of_one_kind(array: Any, kind: CellKind, sizes: Integers, data: Bytes) -> Cells:
    return Cells([kind], np.where(_is_present(array), 0, MISSING), sizes, data)


def _fixed_width(array: Any, kind: CellKind) -> Cells:
    array = stored(array)
    sizes = _is_present(array) * np.int64(max(1, array.type.bit_width // 8))
    present = array.drop_null() if array.null_count else array
    return _of_one_kind(array, kind, sizes, fixed_width_bytes(present))


def _strings(array: Any, kind: str) -> Cells:
    array = array.cast(pa.large_binary())  # which shares the values' memory
    if not len(array):
        return _from_rows([], [])
    _, offsets, data = array.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
    sizes = np.diff(bounds)
    if sizes[~_is_present(array)].any():  # a null that hides bytes
        return _strings(pa.array(array.to_pylist(), pa.large_binary()), kind)
    values = np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]]
    return _of_one_kind(array, (kind, ()), sizes, values)


def _files(array: Any, fallback: str) -> Cells:
    """A row that only names a file elsewhere gives that name."""
    parts = dict(zip((field.name for field in array.type), array.flatten(), strict=True))
    files = _strings(_expanded(parts["bytes"]), cells.BYTES)
    contents: list[Any] = files.each()
    kinds: list[CellKind | None] = [
        (f".{extension_by_content(data[:SIGNATURE_BYTES].tobytes()) or fallback}", ())
        for data in contents
    ]
    has_names = False
    for row in np.flatnonzero(files.which == MISSING).tolist():
        path = parts["path"][row].as_py()
        kinds[row] = None if path is None else (cells.TEXT, ())
        if path is not None:
            contents[row], has_names = str(path).encode(), True
    return _from_rows(kinds, contents) if has_names else Cells(*_numbered(kinds), *files[2:])


def _image_lists(array: Any) -> Cells:
    """A row that lacks the bytes of any of its images gives its Python value."""
    kinds: list[CellKind | None] = []
    contents = []
    for row in array.to_pylist():
        files = [item and item["bytes"] for item in row or ()]
        kind = cells.IMAGES if all(files) else cells.VALUE
        kinds.append(None if row is None else (kind, ()))
        packed = cells.pack_images(files) if all(files) else cells.pack_value(row)
        contents.append(b"" if row is None else packed)
    return _from_rows(kinds, contents)


def _lists(array: Any) -> Cells:
    """A row that is no tensor, being ragged or having nulls, gives its Python value."""
    bounds, level = np.arange(len(array) + 1), array  # each row's items at the level so far
    is_tensor, dims = _is_present(array), []
    while _is_list(level.type):
        lengths = fixed_width_bytes(pc.list_value_length(level).cast(pa.int64())).view(np.int64)
        lengths = lengths * _is_present(level)
        first = np.append(lengths, 0)[bounds[:-1]]
        usual = getattr(level.type, "list_size", 0)
        dims.append(np.where(np.diff(bounds) > 0, first, usual))
        is_tensor &= ~_any_in_each(lengths != np.repeat(first, np.diff(bounds)), bounds)
        bounds, level = np.append(0, lengths.cumsum())[bounds], stored(level.flatten())
        if level.null_count:
            is_tensor &= ~_any_in_each(~_is_present(level), bounds)
    shapes = np.column_stack(dims)
    if not pa.types.is_fixed_size_list(array.type):
        shapes[shapes[:, 1:].all(axis=1), 0] = cells.ANY_LENGTH
    distinct, which = _distinct_rows(shapes)
    kinds: list[CellKind] = [(str(_number_dtype(level.type)), tuple(dims)) for dims in distinct]
    sizes = np.diff(bounds) * max(1, level.type.bit_width // 8)
    found = Cells(kinds, np.where(is_tensor, which, MISSING), sizes, fixed_width_bytes(level))
    others = np.flatnonzero(_is_present(array) & ~is_tensor)
    return _with_values(found, others, array) if len(others) else found


def _any_in_each(flags: NDArray[np.bool_], bounds: Integers) -> NDArray[np.bool_]:
    found: NDArray[np.bool_] = np.diff(np.append(0, flags.cumsum())[bounds]) > 0
    return found


def _distinct_rows(matrix: Integers) -> tuple[list[list[int]], Integers]:
    if (matrix == matrix[:1]).all():
        return matrix[:1].tolist(), np.zeros(len(matrix), np.int64)
    distinct, which = np.unique(matrix, axis=0, return_inverse=True)
    return distinct.tolist(), which.reshape(-1)


def _with_values(found: Cells, rows: Integers, array: Any) -> Cells:
    kinds = [None if at == MISSING else found.kinds[at] for at in found.which.tolist()]
    contents: list[Any] = found.each()
    for row, value in zip(rows.tolist(), packed_values(array.take(rows)), strict=True):
        kinds[row], contents[row] = (cells.VALUE, ()), value
    return _from_rows(kinds, contents)


def _values(array: Any) -> Cells:
    values = packed_values(array)
    kinds: list[CellKind | None] = [
        None if value is None else (cells.VALUE, ()) for value in values
    ]
    return _from_rows(kinds, [value or b"" for value in values])


def _from_rows(kinds: list[CellKind | None], contents: list[Any]) -> Cells:
    sizes = np.fromiter(map(len, contents), np.int64, len(contents))
    return Cells(*_numbered(kinds), sizes, np.frombuffer(b"".join(contents), np.uint8))


def _numbered(kinds: list[CellKind | None]) -> tuple[list[CellKind], Integers]:
    distinct = list(filter(None, dict.fromkeys(kinds)))
    places = {None: MISSING} | {kind: place for place, kind in enumerate(distinct)}
    return distinct, np.fromiter(map(places.__getitem__, kinds), np.int64, len(kinds))
