"""Arrow values that are neither tensors, text nor bytes, stored to come back as pyarrow's."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from indexer.decoders import cells
from indexer.formats.columnar.leaves import stored


def scalar_kind_of(kind: Any) -> str | None:
    """For the types of fixed width whose Python values are objects, such as dates."""
    name = str(kind).partition("[")[0].partition("(")[0]
    if pa.types.is_timestamp(kind):
        return cells.scalar_kind(name, kind.unit, kind.tz)
    if pa.types.is_time(kind) or pa.types.is_duration(kind):
        return cells.scalar_kind(name, kind.unit)
    if pa.types.is_decimal(kind):
        return cells.scalar_kind(name, kind.precision, kind.scale)
    if pa.types.is_date(kind) or pa.types.is_interval(kind):
        return cells.scalar_kind(name)
    is_uuid = getattr(kind, "extension_name", "") == "arrow.uuid"
    return cells.scalar_kind("uuid") if is_uuid else None


def fixed_width_bytes(array: Any) -> NDArray[np.uint8]:
    """The values as they lie in memory, with a byte for each boolean."""
    if pa.types.is_boolean(array.type):
        array = array.cast(pa.uint8())
    width = array.type.bit_width // 8
    values = np.frombuffer(array.buffers()[1] or b"", np.uint8)
    return values[width * array.offset : width * (array.offset + len(array))]


def packed_values(array: Any) -> list[bytes | None]:
    values = array.to_pylist() if _is_plain(array.type) else _packable(array)
    return [None if value is None else cells.pack_value(value) for value in values]


def _is_plain(kind: Any) -> bool:
    """Whether msgpack holds its Python values as they are."""
    if pa.types.is_dictionary(kind):
        return _is_plain(kind.value_type)
    if scalar_kind_of(kind) or pa.types.is_map(kind) or isinstance(kind, pa.BaseExtensionType):
        return False
    return all(_is_plain(kind.field(n).type) for n in range(kind.num_fields))


def _packable(array: Any) -> list[Any]:
    return [_packable_scalar(scalar) for scalar in array]


def _packable_scalar(scalar: Any) -> Any:
    if not scalar.is_valid:
        return None
    if kind := scalar_kind_of(scalar.type):
        is_extension = isinstance(scalar, pa.ExtensionScalar)
        alone = pa.repeat(scalar.value if is_extension else scalar, 1)
        return cells.packed_scalar(kind, fixed_width_bytes(stored(alone)).tobytes())
    if isinstance(scalar, pa.MapScalar):
        keys, items = map(_packable, scalar.values.flatten())
        return list(map(cells.packed_pair, keys, items))
    if isinstance(scalar, pa.ListScalar):
        return _packable(scalar.values)
    if isinstance(scalar, pa.StructScalar):
        return {field.name: _packable_scalar(scalar[n]) for n, field in enumerate(scalar.type)}
    wrappers = pa.DictionaryScalar, pa.ExtensionScalar, pa.RunEndEncodedScalar, pa.UnionScalar
    return _packable_scalar(scalar.value) if isinstance(scalar, wrappers) else scalar.as_py()
