"""A column's Arrow array as the cache has it, and getting a row's value from that.

The cache has few of Arrow's types, so that a value is a slice of a mapped buffer:

    text, bytes     large_binary
    numbers         themselves, with uint8 for bool, in a large_list for each level of lists
    media           struct<bytes, path>, in a large_list for each level of lists
    value           whatever the shard has, or struct<micros, nanos> for Parquet's INT96 times

In place of values that are read where they lie it has struct<place>.

Slicing buffers costs a tenth of a call of pyarrow's `take`, which counts when a batch has a few
rows from each of many shards. Arrays are made from buffers too, since `pa.array` imports pandas.
"""

import json
from collections.abc import Callable, Iterator
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from indexer.errors import DecodeError, reason
from indexer.formats.columnar.leaves import Leaf, dimensions, is_list, is_uuid, stored, tensor_order
from indexer.schema import ANY_LENGTH, Field, Integers, Kind, dicts_with

Flags: TypeAlias = NDArray[np.bool_]
# A row's value; None for a null, and a tuple for the `Place` of one that is unread.
Getter: TypeAlias = Callable[[int], Any]

_TIME_UNITS, _YEARS_IN_NANOS = ["micros", "nanos"], range(1678, 2262)


def cached_form(leaf: Leaf, array: Any) -> Any:
    array = _expanded(array)
    if leaf.field.kind == Kind.VALUE:
        return array if is_uuid(array.type) else stored(array)
    if leaf.field.kind == Kind.NUMBERS:
        return _in_large_lists(array, _without_bits)
    if leaf.field.kind == Kind.MEDIA:
        return _in_large_lists(array, _files)
    return _large_binary(stored(array))


def parts_of_files(array: Any) -> tuple[Any, Any]:
    """Their bytes and their paths."""
    array = stored(array)
    parts = array.flatten()
    return parts[array.type.get_field_index("bytes")], parts[array.type.get_field_index("path")]


def files_array(contents: Any, paths: Any) -> Any:
    return pa.StructArray.from_arrays([contents, _large_binary(paths)], ["bytes", "path"])


def places_array(numbers: Integers, lengths: Integers, is_present: Flags) -> Any:
    """`numbers` are each row's `Place`, end to end."""
    lists = _large_list(lengths, is_present, _integers(numbers))
    return pa.StructArray.from_arrays([lists], ["place"])


def times_array(micros: Any, nanos: Any) -> Any:
    """One column as read in each unit, since nanoseconds wrap round outside `_YEARS_IN_NANOS`."""
    if micros.type == nanos.type or not pa.types.is_timestamp(micros.type):
        return micros
    return pa.StructArray.from_arrays([micros, nanos], _TIME_UNITS)


def serialised(arrays: list[Any]) -> memoryview:
    batch = pa.RecordBatch.from_arrays(arrays, list(map(str, range(len(arrays)))))
    file = pa.BufferOutputStream()
    with pa.ipc.new_stream(file, batch.schema) as writer:
        writer.write_batch(batch)
    return memoryview(file.getvalue())


def deserialised(data: memoryview) -> list[Any]:
    return list(pa.ipc.open_stream(data).read_next_batch().columns)


def is_valid(array: Any) -> Flags:
    if not array.null_count:
        return np.ones(len(array), bool)
    flags = np.unpackbits(np.frombuffer(array.buffers()[0], np.uint8), bitorder="little")
    return flags[array.offset : array.offset + len(array)].view(bool)


def strings_in(array: Any) -> Iterator[memoryview | None]:
    data = memoryview(array.buffers()[2] or b"")
    ranges = zip(is_valid(array).tolist(), pairwise(_offsets(array).tolist()), strict=True)
    return (data[start:end] if is_present else None for is_present, (start, end) in ranges)


def _expanded(array: Any) -> Any:
    if pa.types.is_dictionary(array.type):
        values = array.dictionary
        is_view = pa.types.is_string_view(values.type) or pa.types.is_binary_view(values.type)
        return _expanded((_large_binary(values) if is_view else values).take(array.indices))
    if pa.types.is_run_end_encoded(array.type):
        import pyarrow.compute as pc

        return _expanded(pc.run_end_decode(array))
    return array


def _large_binary(array: Any) -> Any:
    return array.cast(pa.large_binary())


def _without_bits(array: Any) -> Any:
    return array.cast(pa.uint8()) if pa.types.is_boolean(array.type) else array


def _files(array: Any) -> Any:
    contents, paths = parts_of_files(array)
    return files_array(_large_binary(contents), paths)


def _in_large_lists(array: Any, convert: Callable[[Any], Any]) -> Any:
    kind, array = array.type, stored(array)
    if not is_list(array.type):
        return convert(array)
    import pyarrow.compute as pc

    is_present = is_valid(array)
    lengths = _numbers(pc.list_value_length(array).cast(pa.int64()), "int64") * is_present
    items, shape = array.flatten(), dimensions(kind)
    if len(shape) > 1:  # a tensor, which is stored as one list
        rows = int(is_present.sum())
        if order := tensor_order(kind):
            places = np.arange(len(items)).reshape(rows, *kind.shape)
            items = items.take(_integers(places.transpose(0, *(at + 1 for at in order))))
        items, lengths = convert(items), shape[0] * is_present
        for depth in range(len(shape) - 1, 0, -1):
            count = rows * prod(shape[:depth])
            items = _large_list(np.full(count, shape[depth]), np.ones(count, bool), items)
        return _large_list(lengths, is_present, items)
    return _large_list(lengths, is_present, _in_large_lists(items, convert))


def _integers(numbers: Integers) -> Any:
    return pa.Array.from_buffers(pa.int64(), numbers.size, [None, pa.py_buffer(numbers.ravel())])


def _large_list(lengths: Integers, is_present: Flags, items: Any) -> Any:
    bitmap = None if is_present.all() else pa.py_buffer(np.packbits(is_present, bitorder="little"))
    buffers = [bitmap, pa.py_buffer(np.append(0, lengths.cumsum()))]
    return pa.Array.from_buffers(pa.large_list(items.type), len(lengths), buffers, children=[items])


def _numbers(array: Any, dtype: str) -> NDArray[Any]:
    start = array.offset * np.dtype(dtype).itemsize
    return np.frombuffer(array.buffers()[1] or b"", dtype, len(array), start)


def _offsets(array: Any) -> Integers:
    if not len(array):
        return np.zeros(1, np.int64)
    return np.frombuffer(array.buffers()[1], np.int64, len(array) + 1, 8 * array.offset)


class Values(NamedTuple):
    """A column that has come from the cache. No value that it gives refers to the cache."""

    get: Getter
    tensor: NDArray[Any] | None = None  # of all the rows, if they are numbers of one shape
    bitmap: NDArray[np.uint8] | None = None  # of the rows of `tensor`, if some are null


def values_of(array: Any, field: Field, shard: str) -> Values:
    if field.kind == Kind.VALUE:
        return Values(_python_getter(array, field, shard))
    if field.kind != Kind.NUMBERS or pa.types.is_struct(array.type):
        return Values(_getter(array))
    if field.shape:
        return _lists_of_numbers(array, field)
    numbers = _numbers(array, field.dtype)
    bitmap = np.frombuffer(array.buffers()[0], np.uint8) if array.null_count else None
    return Values(_or_null(array, numbers.__getitem__), numbers, bitmap)


def _getter(array: Any) -> Getter:
    """For anything but numbers and Python values."""
    if pa.types.is_large_binary(array.type):
        bounds, data = _offsets(array).data, memoryview(array.buffers()[2] or b"")
        return _or_null(array, lambda row: data[bounds[row] : bounds[row + 1]].tobytes())
    if pa.types.is_large_list(array.type):
        bounds, item = _offsets(array).data, _getter(array.values)
        return _or_null(array, lambda row: list(map(item, range(bounds[row], bounds[row + 1]))))
    first = array.field(0)
    if array.type[0].name == "place":
        bounds, numbers = _offsets(first).data, _numbers(first.values, "int64").data
        return _or_null(first, lambda row: tuple(numbers[bounds[row] : bounds[row + 1]]))
    return _file_getter(_getter(first), _getter(array.field(1)))


def _file_getter(content: Getter, path: Getter) -> Getter:
    """A row that only names a file elsewhere gives that name."""

    def get(row: int) -> Any:
        if (found := content(row)) is None and (name := path(row)) is not None:
            return name.decode(errors="surrogateescape")
        return found

    return get


def _python_getter(array: Any, field: Field, shard: str) -> Getter:
    inner, above = field.inner, len(field.path) - 1
    is_time = pa.types.is_struct(array.type) and array.type.names == _TIME_UNITS

    def time(row: int) -> Any:
        found = array[row][0].as_py()
        return array[row][1].as_py() if found and found.year in _YEARS_IN_NANOS else found

    def with_features(row: int) -> Any:
        whole = {field.path[-1]: array[row].as_py()}
        for path, kind, *_ in inner:
            for holder in dicts_with(path[above:], whole):
                holder[path[-1]] = _feature_value(holder[path[-1]], kind)
        return whole[field.path[-1]]

    def get(row: int) -> Any:
        try:
            return time(row) if is_time else with_features(row) if inner else array[row].as_py()
        except (ValueError, OverflowError, LookupError, pa.ArrowException) as error:
            cause = f"it has no Python value: {reason(error)}"
            raise DecodeError(cause, shard=shard, field="/".join(field.name)) from None

    return get


def _feature_value(value: Any, kind: str) -> Any:
    """JSON is parsed, and a file is its bytes or else its path."""
    if isinstance(value, list):
        return [None if item is None else _feature_value(item, kind) for item in value]
    if kind != Kind.MEDIA:
        return json.loads(value)
    return value["path"] if value["bytes"] is None else value["bytes"]


def _or_null(array: Any, get: Getter) -> Getter:
    if not array.null_count:
        return get
    bitmap = memoryview(array.buffers()[0])
    return lambda row: get(row) if bitmap[row >> 3] >> (row & 7) & 1 else None


def _lists_of_numbers(array: Any, field: Field) -> Values:
    levels = [array]
    while pa.types.is_large_list(levels[-1].type):
        levels.append(levels[-1].values)
    numbers = _numbers(levels[-1], field.dtype)
    fixed = zip(field.shape, map(_common_length, levels[:-1]), strict=True)
    lengths: list[Any] = [found if size == ANY_LENGTH else size for size, found in fixed]
    is_regular = None not in lengths[1:] and not any(level.null_count for level in levels[1:])
    if is_regular and lengths[0] is not None and not array.null_count:
        tensor = numbers.reshape(len(array), *lengths)
        return Values(lambda row: tensor[row].copy(), tensor)
    if is_regular:
        bounds, items = _offsets(array).data, numbers.reshape(len(levels[1]), *lengths[1:])
        return Values(_or_null(array, lambda row: items[bounds[row] : bounds[row + 1]].copy()))
    return Values(_or_null(array, _ragged_getter(levels, lengths, field)))


def _common_length(lists: Any) -> int | None:
    lengths = np.diff(_offsets(lists))
    return int(lengths[:1].sum()) if (lengths == lengths[:1]).all() else None


def _ragged_getter(levels: list[Any], lengths: list[int | None], field: Field) -> Getter:
    """A row that is no tensor, being ragged or holding nulls, gives a Python list."""
    offsets, numbers = list(map(_offsets, levels[:-1])), _numbers(levels[-1], field.dtype)
    as_stored = pa.bool_() if field.dtype == "bool" else levels[-1].type
    for _ in offsets:
        as_stored = pa.large_list(as_stored)

    def get(row: int) -> Any:
        start, end, shape = row, row + 1, []
        for own, usual, inner in zip(offsets, lengths, levels[1:], strict=True):
            found = set(np.diff(own[start : end + 1]).tolist())
            start, end = own.item(start), own.item(end)
            if len(found) > 1 or (inner.null_count and inner.slice(start, end - start).null_count):
                return levels[0].slice(row, 1).cast(as_stored)[0].as_py()
            shape.append(found.pop() if found else usual or 0)
        return numbers[start:end].reshape(shape).copy()

    return get
