"""What the cells of a TFRecord mean.

Their kind is a form and a dtype, as in `values:int64`. The form says what the bytes are:

    values    the values alone: one string of bytes, raw floats, or protobuf's varints
    feature   a feature's whole entry, since its values are in several pieces
    steps     a feature list's whole entry

The shape says how lists are given: `()` drops the list around a single value, and `RAGGED` is a
Python list with an item for each step.
"""

import json
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from indexer.content import Content, InMemory, peek
from indexer.decoders import cells, examples
from indexer.decoders.cells import ANY_LENGTH
from indexer.decoders.dtypes import npy_header
from indexer.decoders.examples import BYTES, FLOATS, INTEGERS, Feature
from indexer.decoders.files import Files, of_cell_numbers
from indexer.decoders.mds_columns import ArrayHeader
from indexer.decoders.signatures import SIGNATURE_BYTES, extension_of_string
from indexer.decoders.values import Branch, FileBytes, Opaque, RawTensor, Shape, Typed
from indexer.schema import Field, FieldName, Kind

VALUES, FEATURE, STEPS = "values", "feature", "steps"
LIST, RAGGED = (ANY_LENGTH,), (ANY_LENGTH, ANY_LENGTH)


def kind(form: str, dtype: str) -> str:
    return f"{form}:{dtype}"


KINDS = {
    kind(form, dtype): (form, dtype)
    for form in (VALUES, FEATURE, STEPS)
    for dtype in (BYTES, FLOATS, INTEGERS)
}


def is_feature(field: Field) -> bool:
    return field.kind == Kind.CELL and field.dtype in KINDS


def is_string(field: Field) -> bool:
    """Whether its stored bytes are its value."""
    return field.dtype == kind(VALUES, BYTES) and not field.shape


def shape_of_list(dtype: str | None, length: int) -> Shape:
    return () if length == 1 else LIST if dtype == BYTES else (length,)


def shape_of_steps(steps: list[Feature]) -> Shape:
    """Of a feature list that has steps."""
    (dtype, length), *others = {(step.dtype, step.length) for step in steps}
    return RAGGED if others or not dtype else (ANY_LENGTH, *shape_of_list(dtype, length))


def common_shape(shapes: Collection[Shape], *, has_steps: bool) -> Shape:
    """The one in which values of all these distinct shapes can be given."""
    return next(iter(shapes)) if len(shapes) == 1 else RAGGED if has_steps else LIST


def widened(fields: Iterable[Field]) -> dict[Field, Field]:
    """The features that other shards have in other shapes, each in the one that fits them all."""
    alike: dict[tuple[FieldName, bool], list[Field]] = {}
    for field in filter(is_feature, fields):
        alike.setdefault((field.name, KINDS[field.dtype][0] == STEPS), []).append(field)
    found: dict[Field, Field] = {}
    for (_, has_steps), own in alike.items():
        shape = common_shape({field.shape for field in own}, has_steps=has_steps)
        found |= {field: field._replace(shape=shape) for field in own if field.shape != shape}
    return found


def describe(field: Field) -> tuple[str, Shape | None]:
    return KINDS[field.dtype][1], None if is_string(field) else field.shape


def fixed_header(field: Field) -> ArrayHeader | None:
    is_raw = field.dtype == kind(VALUES, FLOATS)
    return cells.fixed_header(field._replace(dtype=FLOATS)) if is_raw else None


def read(field: Field, item: Callable[[Any], Any], raw: bytes) -> Any:
    """An array, bytes or a list. `item` is applied to each string, and to each array in a list."""
    form, dtype = KINDS[field.dtype]
    if form == STEPS:
        return _read_steps(field, item, raw)
    pieces = [raw] if form == VALUES else _pieces(raw, examples.feature_in(raw)[1])
    if dtype == BYTES:
        return list(map(item, pieces)) if field.shape else item(raw)
    return _numbers(dtype, pieces).reshape(field.shape)


def unparsed(field: Field, raw: bytes) -> Any:
    """Its value, with strings left as bytes."""
    return read(field, lambda item: item, raw)


def as_text(item: Any) -> Any:
    """TFRecord has no type for text, but a column or a key is of more use as that."""
    if not isinstance(item, bytes):
        return item.tolist()
    try:
        return item.decode()
    except UnicodeDecodeError:
        return item


def length(field: Field, content: Content) -> int:
    """How many values or steps it has."""
    form, dtype = KINDS[field.dtype]
    if form == VALUES and dtype != INTEGERS:
        return 1 if dtype == BYTES else content.size // 4
    raw = content.read(0, content.size)
    if form == STEPS:
        return len(examples.steps_in(raw)[1])
    return examples.count_varints(raw) if form == VALUES else examples.feature_in(raw)[1].length


def files(field: Field, stored: Content) -> Files:
    if is_string(field):
        return {f".{extension_of_string(peek(stored, 0, SIGNATURE_BYTES)) or 'bin'}": stored}
    if field.dtype == kind(VALUES, FLOATS):
        return of_cell_numbers(field._replace(dtype=FLOATS), stored)
    try:
        value = copy(field, stored.read(0, stored.size))
    except ValueError:  # damaged since it was indexed
        return {".bin": stored}
    return {ending: InMemory(data) for ending, data in _contents(value).items()}


def copy(field: Field, raw: bytes, *_: object) -> Typed:
    return _typed(unparsed(field, raw))


def _typed(value: Any) -> Typed:
    """Lists are JSON if they can be, and otherwise have an entry for each item."""
    if isinstance(value, np.ndarray):
        return RawTensor(value.dtype.name, value.shape, value.tobytes())
    if isinstance(value, bytes):
        extension = extension_of_string(value)
        return FileBytes(value, extension) if extension else Opaque(value)
    try:
        return Opaque(_as_json(value))
    except UnicodeDecodeError:
        return Branch({str(number): _typed(item) for number, item in enumerate(value)})


def _as_json(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_json, value))
    return value.decode() if isinstance(value, bytes) else value.tolist()


def _contents(value: Typed) -> dict[str, bytes]:
    """By the ending of each file's name."""
    if isinstance(value, Branch):
        children = value.children.items()
        return {f".{n}{end}": data for n, item in children for end, data in _contents(item).items()}
    if isinstance(value, FileBytes):
        return {f".{value.extension}": value.data}
    if isinstance(value, RawTensor):
        if value.shape:
            return {".npy": npy_header(np.dtype(value.dtype), value.shape) + value.data}
        return {".txt": f"{np.frombuffer(value.data, value.dtype)[0]!s}\n".encode()}
    assert isinstance(value, Opaque)
    if isinstance(value.value, bytes):
        return {".bin": value.value}
    return {".json": json.dumps(value.value, ensure_ascii=False).encode()}


def _read_steps(field: Field, item: Callable[[Any], Any], raw: bytes) -> Any:
    dtype, steps = KINDS[field.dtype][1], examples.steps_in(raw)[1]
    if field.shape == RAGGED:
        return [
            list(map(item, _pieces(raw, step)))
            if (own := step.dtype or dtype) == BYTES
            else item(_numbers(own, _pieces(raw, step)))
            for step in steps
        ]
    pieces = [piece for step in steps for piece in _pieces(raw, step)]
    if dtype == BYTES:
        return list(map(item, pieces))
    return _numbers(dtype, pieces).reshape(len(steps), *field.shape[1:])


def _pieces(entry: bytes, feature: Feature) -> list[bytes]:
    return [entry[start:end] for start, end in feature.pieces]


def _numbers(dtype: str, pieces: list[bytes]) -> NDArray[Any]:
    packed = b"".join(pieces)
    return np.frombuffer(packed, "<f4") if dtype == FLOATS else _varints(packed)


def _varints(packed: bytes) -> NDArray[np.int64]:
    """Each has seven bits to a byte, lowest first, and ends with a byte below 128."""
    if examples.count_varints(packed) == 1:  # as labels are, for which NumPy is slow to start
        value = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(packed))
        return np.array([(value + (1 << 63)) % (1 << 64) - (1 << 63)], np.int64)
    codes = np.frombuffer(packed, np.uint8)
    if packed.isascii():
        return codes.astype(np.int64)
    ends = np.flatnonzero(codes < 0x80) + 1
    starts = np.concatenate([[0], ends[:-1]])
    places = np.arange(len(codes)) - np.repeat(starts, ends - starts)
    values: NDArray[np.int64] = np.add.reduceat(
        (codes & 0x7F).astype(np.int64) << 7 * places, starts
    )
    return values
