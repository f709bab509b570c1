"""TFRecord shards. An Example's features are fields, and any other record is one field of bytes.

A record is framed as its length, that length's checksum, its data, and the data's checksum. The
index keeps each record's offset and checksum, and protobuf parses a record when it is read.

That would double the cost of a large record, such as an image with its label. So the index also
keeps the features that are one value in every record, if they are a small share of the file: a
number itself, and a string as its span. Reading only those parses nothing.
"""

import re
import struct
from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from itertools import count
from types import SimpleNamespace
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from indexer.batch import Column, Spans
from indexer.decoders.arrays import Numbers
from indexer.decoders.base import Decoder, Shape
from indexer.decoders.media import AnyBytes
from indexer.decoders.registry import register_decoder
from indexer.errors import damaged, stale, unsupported
from indexer.extras import import_extra
from indexer.formats.base import (
    Format,
    Priority,
    ReadRanges,
    RecordReader,
    Scan,
    ScanStream,
    bounds_of,
)
from indexer.limits import MAX_FIELD_BYTES, MAX_SHARD_ROWS
from indexer.options import BuildOptions
from indexer.schema import ANY_BYTES, ANY_LENGTH, Field, Integers, Kind
from indexer.storage.extents import ShardStream
from indexer.storage.stream import Stream

Message: TypeAlias = Any
_Typed: TypeAlias = tuple[str, Sequence[Any]]  # a feature's dtype, if it has one, and its values
_Found: TypeAlias = tuple[str, str, str, Shape | None]  # a feature's kind, name, dtype and shape
_Places: TypeAlias = Sequence[tuple["_Reader", int]]  # the shard and row of some samples

_NUMBERED = re.compile(r"(?:^[^.]*|\.tfrec(?:ords?)?)-[0-9]{3,}-of-[0-9]{3,}\Z")

_HEADER, _TRAILER = struct.Struct("<QI"), struct.Struct("<I")
_FRAMING_BYTES = _HEADER.size + _TRAILER.size
_CASTAGNOLI = 0x82F63B78
_KEPT_SHARE = 0.01

_FEATURE, _FEATURE_LIST = Kind.FEATURE, "feature-list"  # the kinds of field
_RECORD = Field(("record",), Kind.BYTES)
_LIST, _RAGGED = (ANY_LENGTH,), (ANY_LENGTH, ANY_LENGTH)  # the second has a list for each step
_DTYPES = {"bytes_list": ANY_BYTES, "float_list": "float32", "int64_list": "int64"}

# The fields of TensorFlow's messages, numbered from 1. An Example is stored as a SequenceExample
# with only a context, and a map as a list of entries, in which the last of a name counts.
_MESSAGES = {
    "SequenceExample": ["Features context", "FeatureLists feature_lists"],
    "Features": ["repeated FeatureEntry entries"],
    "FeatureEntry": ["string name", "Feature value"],
    "FeatureLists": ["repeated FeatureListEntry entries"],
    "FeatureListEntry": ["string name", "FeatureList value"],
    "FeatureList": ["repeated Feature steps"],
    "Feature": ["BytesList bytes_list", "FloatList float_list", "Int64List int64_list"],
    "BytesList": ["repeated bytes values"],
    "FloatList": ["repeated float values"],
    "Int64List": ["repeated int64 values"],
}


class TfRecord(Format):
    """Records one after another, with no header before them and no mark after."""

    name, label = "tfrecord", "TFRecord"
    suffixes = (".tfrecord", ".tfrecords", ".tfrec")
    priority = Priority.TABLE
    bookkeeping = re.compile(r"\.tfevents\.[^/]*\Z")  # TensorBoard's logs
    reads_in_blocks = True

    def is_named(self, name: str) -> bool:
        """TensorFlow's own are like `train-00000-of-01024` or `x.tfrecord-00000-of-01024`."""
        return name.endswith(self.suffixes) or ("-of-" in name and bool(_NUMBERED.search(name)))

    def recognises(self, head: bytes) -> bool:
        """Every file of a source is asked, with the extra or without, so this needs no library."""
        if len(head) < _HEADER.size:
            return False
        size, checksum = _HEADER.unpack_from(head)
        crc = size ^ 0xFFFFFFFF
        for _bit in range(64):
            crc = crc >> 1 ^ _CASTAGNOLI * (crc & 1)
        return bool(_masked(crc ^ 0xFFFFFFFF) == checksum)

    def scan(self, stream: ScanStream, options: BuildOptions) -> Scan:
        scanner = _Scanner(stream.size)
        for frame in frames(stream):
            scanner.add(*frame)
        return scanner.finish()

    def open(self, stream: ShardStream, scan: Scan) -> "_Reader":
        return _Reader(stream, scan)

    def reconcile(self, fields: Collection[Field]) -> Mapping[Field, Field]:
        """A feature that is a list in any shard is one in all."""
        own = [field for field in fields if field.kind in (_FEATURE, _FEATURE_LIST)]
        shapes = defaultdict(set)
        for field in own:
            shapes[field.path, field.kind].add(field.shape)
        return {f: f._replace(shape=_common_shape(f.kind, shapes[f.path, f.kind])) for f in own}


# Frames


def frames(stream: Stream) -> Iterator[tuple[int, bytes, int]]:
    """Each record's offset, data and checksum, in one pass, so that remote ranges are large."""
    crc, offset, row = _crc32c().value, 0, 0
    file = stream.as_file()
    while offset < stream.size:
        header = file.read(_HEADER.size)
        if len(header) < _HEADER.size:
            raise damaged(stream.name, offset, f"truncated in the length of record {row}")
        size, checksum = _HEADER.unpack(header)
        if _masked(crc(header[:8])) != checksum:
            raise damaged(stream.name, offset, f"the length of record {row} fails its checksum")
        end = offset + size + _FRAMING_BYTES
        if end > stream.size:
            cause = f"truncated: record {row} runs past the end ({stream.size})"
            raise damaged(stream.name, offset, cause)
        if size > MAX_FIELD_BYTES or row >= MAX_SHARD_ROWS:
            limits = f"{MAX_FIELD_BYTES} bytes or of {MAX_SHARD_ROWS:,} records"
            raise unsupported(stream.name, offset, f"record {row} is over the limit of {limits}")
        data, trailer = file.read(size), file.read(_TRAILER.size)
        if _TRAILER.pack(checksum := _masked(crc(data))) != trailer:
            raise damaged(stream.name, offset, f"the data of record {row} fails its checksum")
        yield offset + _HEADER.size, data, checksum
        offset, row = end, row + 1


def _crc32c() -> Any:
    return import_extra("google_crc32c", "tfrecord")


def _masked(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


# Examples


@cache
def _protobuf() -> SimpleNamespace:
    """The classes of `_MESSAGES`, in a private pool, where TensorFlow's cannot clash."""
    descriptor_pb2, descriptor_pool, message, message_factory = (
        import_extra(f"google.protobuf.{module}", "tfrecord")
        for module in ("descriptor_pb2", "descriptor_pool", "message", "message_factory")
    )
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, lines in _MESSAGES.items():
        described = file.message_type.add(name=name)
        for number, line in enumerate(lines, 1):
            *is_repeated, type_name, field_name = line.split()
            label = "LABEL_REPEATED" if is_repeated else "LABEL_OPTIONAL"
            field = described.field.add(name=field_name, number=number, label=label)
            if type_name in _MESSAGES:
                field.type_name = type_name
            else:
                field.type = field.Type.Value(f"TYPE_{type_name.upper()}")
            if name == "Feature":
                field.oneof_index = 0
        if name == "Feature":
            described.oneof_decl.add(name="list")
    classes = message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
    return SimpleNamespace(**classes, DecodeError=message.DecodeError)


def _as_example(data: bytes) -> Message | None:
    """Protobuf passes over fields that it does not know, so nearly any message would parse."""
    try:
        example = _protobuf().SequenceExample.FromString(data)
    except _protobuf().DecodeError:
        return None
    size = example.ByteSize()
    example.DiscardUnknownFields()
    return example if example.ByteSize() == size else None


def _typed(feature: Message) -> _Typed:
    kind = feature.WhichOneof("list")
    return (_DTYPES[kind], getattr(feature, kind).values) if kind else ("", ())


def _feature_lists(example: Message) -> dict[str, list[_Typed]]:
    return {e.name: list(map(_typed, e.value.steps)) for e in example.feature_lists.entries}


def _dtype_of(steps: list[_Typed]) -> str:
    """Of steps that mix strings and numbers, a number's, since only that decoder makes tensors."""
    return max((dtype for dtype, _ in steps), default="")


def _shape(dtype: str, length: int) -> Shape:
    return () if length == 1 else _LIST if dtype == ANY_BYTES else (length,)


def _shape_of_steps(steps: list[_Typed]) -> Shape | None:
    """None if there are none, which fits any shape."""
    if not steps:
        return None
    (dtype, length), *others = {(dtype, len(values)) for dtype, values in steps}
    return _RAGGED if others or not dtype else (ANY_LENGTH, *_shape(dtype, length))


def _common_shape(kind: str, shapes: Collection[Shape]) -> Shape:
    """The one in which values of all these distinct shapes can be given."""
    return next(iter(shapes)) if len(shapes) == 1 else _LIST if kind == _FEATURE else _RAGGED


# Scanning


class _Scanner:
    """Whether records are Examples, and which features are lists, is known only at the end."""

    def __init__(self, size: int) -> None:
        self._size, self._offsets, self._checksums = size, array("q"), array("I")
        self._other_rows, self._with_features = array("q"), 0
        self._found: Counter[_Found] = Counter()
        self._kept: dict[str, array[Any]] = {}

    def add(self, offset: int, data: bytes, checksum: int) -> None:
        row, example = len(self._offsets), _as_example(data)
        self._offsets.append(offset)
        self._checksums.append(checksum)
        if example is None:
            self._other_rows.append(row)
            self._kept.clear()
            return
        features = {entry.name: _typed(entry.value) for entry in example.context.entries}
        found: list[_Found] = [
            (_FEATURE, name, dtype, _shape(dtype, len(values)))
            for name, (dtype, values) in features.items()
            if dtype
        ]
        for name, steps in _feature_lists(example).items():
            found.append((_FEATURE_LIST, name, _dtype_of(steps), _shape_of_steps(steps)))
        self._found.update(found)
        self._with_features += any(dtype for _, _, dtype, _ in found)
        if self._kept or not row:
            self._keep(row, offset, data, features)

    def finish(self) -> Scan:
        rows, others, end = len(self._offsets), len(self._other_rows), self._size + _HEADER.size
        offsets = np.append(self._offsets, end).astype(np.min_scalar_type(end))
        scan = Scan(rows, arrays={"offsets": offsets, "checksums": np.array(self._checksums)})
        if self._with_features <= others:  # other data can pass for an Example by chance
            scan.fields = {_RECORD: rows} if rows else {}
            return scan
        fields, renamed = self._fields()
        scan.fields |= fields
        scan.arrays |= {name: np.array(values) for name, values in self._kept.items()}
        if renamed:
            scan.arrays["renamed"] = np.array(list(renamed.items()))
        if others:
            scan.fields[_RECORD] = others
            scan.arrays["others"] = np.isin(np.arange(rows), self._other_rows)
        return scan

    def _keep(self, row: int, offset: int, data: bytes, features: dict[str, _Typed]) -> None:
        """Of the features that have been one value in every record: it, or a string's span."""
        kept = {}
        for name, (dtype, values) in features.items():
            if len(values) == 1 and ((key := _kept_name(name, dtype)) in self._kept or not row):
                kept[key] = self._kept.get(key) or array("f" if dtype == "float32" else "q")
                value = values[0]
                is_string = dtype == ANY_BYTES
                kept[key].extend(
                    (offset + _find(value, data), len(value)) if is_string else [value]
                )
        size = sum(len(values) * values.itemsize for values in kept.values())
        self._kept = kept if size <= self._size * _KEPT_SHARE else {}

    def _fields(self) -> tuple[Counter[Field], dict[str, str]]:
        """With the new names of feature lists whose own are also in the context."""
        shapes: defaultdict[tuple[str, str], set[Shape]] = defaultdict(set)
        dtypes: dict[tuple[str, str], str] = {}
        for kind, name, dtype, shape in self._found:
            if shape is not None:
                shapes[kind, name].add(shape)
            if dtype:
                dtypes[kind, name] = min(dtype, dtypes.get((kind, name), dtype))
        taken = {name for _, name in dtypes}
        renamed = {
            name: next(other for n in count(2) if (other := f"{name}~{n}") not in taken)
            for kind, name in sorted(dtypes)
            if kind == _FEATURE_LIST and (_FEATURE, name) in dtypes
        }
        fields: Counter[Field] = Counter()
        for (kind, name, dtype, _), rows in self._found.items():
            if (kind, name) in dtypes:  # a feature list that never has a type is left out
                shape = _common_shape(kind, shapes[kind, name])
                shown = renamed.get(name, name) if kind == _FEATURE_LIST else name
                fields[Field((shown,), kind, dtype or dtypes[kind, name], shape)] += rows
        return Counter(dict(sorted(fields.items()))), renamed


def _kept_name(name: str | int, dtype: str) -> str:
    return f"{dtype} {name}"


def _find(string: bytes, data: bytes) -> int:
    """Protobuf tells no offsets, but any place that has the same bytes will do."""
    start = data.find(string[:64])  # preparing to search for all of it takes far longer
    return start if data.startswith(string, start) else data.index(string)


# Reading


class _Reader(RecordReader):
    def __init__(self, stream: ShardStream, scan: Scan) -> None:
        super().__init__(stream)
        self._arrays = scan.arrays
        self._offsets, self._checksums = scan.arrays["offsets"], scan.arrays["checksums"]
        self._others = scan.arrays.get("others")
        self._kept = frozenset(scan.arrays)
        self._has_examples = set(scan.fields) != {_RECORD}
        self._renamed = dict(scan.arrays["renamed"].tolist()) if "renamed" in scan.arrays else {}
        # An empty feature list stores no type, so it takes one from the rest of the shard.
        lists = sorted((f for f in scan.fields if f.kind == _FEATURE_LIST), reverse=True)
        self._list_dtypes = {field.path[0]: field.dtype for field in lists}

    @classmethod
    def take_together(
        cls, readers: Sequence[Self], rows: Integers, fields: Sequence[Field], read: ReadRanges
    ) -> Iterable[Column]:
        places, distinct = list(zip(readers, rows.tolist(), strict=True)), set(readers)
        if _are_kept(fields, {reader._kept for reader in distinct}):
            if any(reader.stream.is_copy for reader in distinct):
                ends = np.array([reader._offsets.item(row + 1) for reader, row in places])
                trailers = read(ends - _FRAMING_BYTES, np.full(len(rows), _TRAILER.size))
                cls._check(places, [int.from_bytes(trailer, "little") for trailer in trailers])
            elif all(field.dtype != ANY_BYTES for field in fields):  # so no read will check them
                for reader in distinct:
                    reader.stream.origin.check()
            return [Column(field, cls._kept_values(places, field)) for field in fields]
        starts, ends = bounds_of([reader._offsets for reader in readers], rows)
        records = read(starts, ends - starts - _FRAMING_BYTES)
        cls._check(places, list(map(_masked, map(_crc32c().value, records))))
        return cls._parsed_columns(places, records, fields)

    @staticmethod
    def _check(places: _Places, checksums: list[int]) -> None:
        for (reader, row), checksum in zip(places, checksums, strict=True):
            if checksum != reader._checksums.item(row):
                cause = f"record {row} has changed, or is no longer where it was indexed"
                raise stale(reader.stream.name, cause)

    @staticmethod
    def _kept_values(places: _Places, field: Field) -> Spans | NDArray[Any]:
        name = _kept_name(field.path[0], field.dtype)
        if field.dtype != ANY_BYTES:
            return np.array([reader._arrays[name].item(row) for reader, row in places], field.dtype)
        return Spans(
            np.array([reader._arrays[name].item(2 * row) for reader, row in places]),
            np.array([reader._arrays[name].item(2 * row + 1) for reader, row in places]),
        )

    @staticmethod
    def _parsed_columns(
        places: _Places, records: list[bytes], fields: Sequence[Field]
    ) -> Iterator[Column]:
        names = {field.path[0] for field in fields}
        found: defaultdict[tuple[Any, ...], dict[int, Any]] = defaultdict(dict)
        for position, ((reader, row), record) in enumerate(zip(places, records, strict=True)):
            for key, values in reader._parse(row, record, names):
                found[key][position] = values
        for field in fields:
            if own := found.get((field.kind, field.path[0], field.dtype)):
                positions = None if len(own) == len(records) else np.array(list(own))
                yield Column(field, _values(field, own.values()), positions)

    def _parse(
        self, row: int, record: bytes, names: Collection[str | int]
    ) -> Iterator[tuple[tuple[Any, ...], Any]]:
        """The kind, name and dtype of each of these features that it has, with its values."""
        if not self._has_examples or (self._others is not None and self._others[row]):
            yield (_RECORD.kind, *_RECORD.path, _RECORD.dtype), record
            return
        example = _protobuf().SequenceExample.FromString(record)
        wanted = {name: e.value for e in example.context.entries if (name := e.name) in names}
        for name, feature in wanted.items():
            if kind := feature.WhichOneof("list"):
                yield (_FEATURE, name, _DTYPES[kind]), getattr(feature, kind).values
        for stored, steps in _feature_lists(example).items() if self._list_dtypes else ():
            name = self._renamed.get(stored, stored)
            yield (_FEATURE_LIST, name, _dtype_of(steps) or self._list_dtypes.get(name)), steps


def _are_kept(fields: Sequence[Field], arrays: Collection[frozenset[str]]) -> bool:
    """Whether every shard, given the names of its arrays, has these fields in the index."""
    return all(
        field.kind == _FEATURE and not field.shape and _kept_name(field.path[0], field.dtype) in own
        for field in fields
        for own in arrays
    )


def _values(field: Field, found: Collection[Any]) -> Any:
    """A column, from the values or the steps of each record."""
    if field == _RECORD:
        return list(found)
    if field.kind == _FEATURE_LIST:
        return [_steps(field, steps) for steps in found]
    if not field.shape:
        single = [values[0] for values in found]
        return single if field.dtype == ANY_BYTES else np.array(single, field.dtype)
    lists = [_as_list(field.dtype, values) for values in found]
    return lists if field.shape == _LIST else np.stack(lists)


def _steps(field: Field, steps: list[_Typed]) -> Any:
    if field.shape == _RAGGED:
        return [_as_list(dtype or field.dtype, values) for dtype, values in steps]
    if field.dtype == ANY_BYTES:
        return [values[0] for _, values in steps]
    numbers = [_as_list(field.dtype, values) for _, values in steps]
    return np.array(numbers, field.dtype).reshape(len(steps), *field.shape[1:])


def _as_list(dtype: str, values: Sequence[Any]) -> list[bytes] | NDArray[Any]:
    return list(values) if dtype == ANY_BYTES else np.array(values, dtype)


# Decoding. Features are like any numbers or bytes, but `Index.read` gives protobuf's encoding.


class _Numbers(Numbers):
    name = "tfrecord"
    kinds = (_FEATURE, _FEATURE_LIST)

    def for_field(self, field: Field) -> Decoder:
        return _STRINGS if field.dtype == ANY_BYTES else self

    def measure(self, name: str, stored: Any, field: Field) -> int:
        return len(stored) if field.shape else 1

    def to_bytes(self, value: Any, field: Field) -> bytes:
        if field.kind == _FEATURE_LIST:
            return _entry(field, value)
        if field.dtype == "float32":
            return bytes(value.tobytes())
        return _varints(value.tolist()) if field.shape else _varint(int(value))


class _Strings(AnyBytes):
    def to_bytes(self, value: Any, field: Field) -> bytes:
        return _entry(field, value) if field.shape else bytes(value)


def _varints(numbers: list[int]) -> bytes:
    """Packed numbers are stored as one string is."""
    packed = _protobuf().Int64List(values=numbers).SerializeToString()
    return b"".join(_protobuf().BytesList.FromString(packed).values)


@lru_cache(1 << 15)  # labels come again and again
def _varint(number: int) -> bytes:
    return _varints([number])


def _entry(field: Field, value: Any) -> bytes:
    """A feature's or a feature list's name and values."""

    def feature(values: Any) -> dict[str, Any]:
        if isinstance(values, bytes | list):
            return {"bytes_list": {"values": values if isinstance(values, list) else [values]}}
        kind = "int64_list" if values.dtype == np.int64 else "float_list"
        return {kind: {"values": values.ravel().tolist()}}

    if field.kind == _FEATURE:
        entry = _protobuf().FeatureEntry(name=field.path[0], value=feature(value))
    else:
        entry = _protobuf().FeatureListEntry(
            name=field.path[0], value={"steps": map(feature, value)}
        )
    return bytes(entry.SerializeToString())


_STRINGS = _Strings()
register_decoder(_Numbers)
