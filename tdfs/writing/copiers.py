"""A `Batch` of stored values as samples to write, changed no more than the new format requires."""

import codecs
import json
from dataclasses import dataclass, replace
from datetime import date, time, timedelta
from decimal import Decimal
from functools import lru_cache
from itertools import chain
from typing import Any
from uuid import UUID

import numpy as np

from indexer.batch import Batch
from indexer.cached import cached_property
from indexer.decoders.base import DecodeOptions, PickleNeededError
from indexer.decoders.stored_value import StoredValue
from indexer.errors import ShardError
from indexer.schema import ANY_BYTES, KEY_FIELD, PER_STEP, Field, FieldName, Kind
from tdfs.decoding.nesting import check_distinct, nested_names
from tdfs.writing.base import MDS, NESTED, FieldPath, FieldValues, Sample, refusing
from tdfs.writing.encoders import ENCODERS, IMAGE_FORMATS, require_only_rgb
from tdfs.writing.flatten import flatten, is_torch
from tdfs.writing.mds import image_encoding, image_list

_WRITTEN_AS_TEXT = (date, time, timedelta, Decimal, UUID)


class Copier:
    """Makes samples for a tar, where a file keeps its bytes.

    With `nested`, dotted fields are renamed as the Dataset would rename them.
    """

    def __init__(self, *, nested: bool = False, allow_pickle: bool = False) -> None:
        self._nested, self._options = nested, DecodeOptions(allow_pickle, "pil")
        self._extensions: dict[tuple[FieldName, bool], str] = {}  # empty for plain bytes

    def sample(self, stored: FieldValues, number: int, row: int = 0) -> Sample:
        """From one item of `Batch.samples`."""
        renamed = _nested_names(tuple(field for field, _ in stored)) if self._nested else {}
        values: FieldValues = []
        key = own_key = None
        for field, data in stored:
            if field.kind == Kind.KEY:
                key = data
                continue
            copies = self.values(field, data, row, renamed.get(field.name) if renamed else None)
            if field.path == (KEY_FIELD,) and isinstance(copies[0][1], str):
                own_key = copies[0][1]
            else:
                values += copies
        return Sample(values, key if own_key is None else own_key, number, is_copy=True)

    def values(
        self, field: Field, data: Any, row: int, name: FieldName | None = None
    ) -> FieldValues:
        """What a stored value becomes, under its own name or another."""
        with refusing(field.path):
            try:
                return self._values(name or field.path, StoredValue(field, data), row)
            except PickleNeededError as error:
                raise ValueError(f"{error}. Pass --allow-pickle if you trust the shard.") from None
            except ShardError as error:  # as a refusal, it will be given the sample's name
                raise ValueError(error.cause) from None

    def lacks_extension(self, field: Field) -> bool:
        """Whether its files are named by their content, and `learn` has seen none of them yet."""
        return _is_named_by_content(field) and _column(field) not in self._extensions

    def learn(self, batch: Batch) -> None:
        """A column's files all get the extension of the first, so that they stay one field."""
        for field, values, _ in batch.columns:
            if self.lacks_extension(field):
                found = (_first_extension(StoredValue(field, value)) for value in values)
                if (extension := next((e for e in found if e is not None), None)) is not None:
                    self._extensions[_column(field)] = extension

    def _values(self, path: FieldPath, stored: StoredValue, row: int) -> FieldValues:
        field, data = stored
        if field.kind == Kind.FILE:
            return self._file(path, data, field.name[0])
        if field.is_branch or field.kind in (NESTED, Kind.TENSOR):
            return [(field, data)]
        if isinstance(data, np.ndarray | np.generic) and stored.decoder.gives == "array":
            dtype = field.dtype if data.dtype.kind == "V" else data.dtype.name
            return [(Field(path, Kind.TENSOR, dtype, data.shape), data)]
        if _is_named_by_content(field):
            extension = self._extensions.get(_column(field))
            if extension is None and isinstance(data, list) and _is_text(data):
                return _non_tensor(path, _for_json(data))
            return self._files(path, field, data, extension or "")
        if (items := stored.items()) is not None:
            parts = [self._values((*path, str(n)), item, row) for n, item in enumerate(items)]
            return _numbered(path, parts)
        if (extension := stored.extension()) not in (None, "txt"):
            return self._file(path, data, extension)
        return self._decoded(path, stored, row)

    def _decoded(self, path: FieldPath, stored: StoredValue, row: int) -> FieldValues:
        options = replace(self._options, row=row) if stored.decoder.needs_row else self._options
        value = stored.decode(options)
        if not stored.field.is_flat:  # a TensorDict's non-tensor data stays that, whatever it is
            return [(Field(path, Kind.VALUE, "", stored.field.shape), value)]
        if isinstance(value, np.ndarray | np.generic):
            return flatten(value, path)
        if stored.decoder.gives == "array":
            return _non_tensor(path, _for_json(value))
        return _non_tensor(path, str(value) if isinstance(value, _WRITTEN_AS_TEXT) else value)

    def _files(self, path: FieldPath, field: Field, data: Any, extension: str) -> FieldValues:
        if isinstance(data, list):
            parts = [self._files((*path, str(n)), field, i, extension) for n, i in enumerate(data)]
            return _numbered(path, parts)
        is_file = extension and isinstance(data, bytes)
        return self._file(path, data, extension) if is_file else _non_tensor(path, data)

    def _file(self, path: FieldPath, data: bytes, ending: str) -> FieldValues:
        """`ending` is an extension, or as much of the file's name as is known."""
        if not f".{path[-1]}".replace("/", ".").endswith(f".{ending}"):
            path = (*path[:-1], f"{path[-1]}.{ending}")
        return [(Field(path, Kind.FILE), data)]


class TdzCopier(Copier):
    """A file becomes what the Dataset would decode from it."""

    keeps_batch_sizes = True

    def sample(self, stored: FieldValues, number: int, row: int = 0) -> Sample:
        """A whole episode gets its steps as a batch size, with its other fields at every step."""
        steps = next((len(data) for field, data in stored if field.dim_names == PER_STEP), 0)
        if not (steps and self.keeps_batch_sizes and stored[0][0].is_flat):
            return super().sample(stored, number, row)
        key = [pair for pair in stored if pair[0].kind == Kind.KEY]
        values: FieldValues = [(Field((), Kind.NODE, "", (steps,)), None)]
        for field, data in (pair for pair in stored if pair[0].kind != Kind.KEY):
            value = StoredValue(field, data).decode()
            each = value if field.dim_names == PER_STEP else [value] * steps
            if isinstance(each[0], np.ndarray | np.generic):
                values += flatten(np.stack(each), field.path)
            else:
                values.append((Field(field.path, Kind.VALUE, "", (steps,)), each))
        return super().sample(key, number, row)._replace(values=values)

    @cached_property
    def _torch_options(self) -> DecodeOptions:
        from tdfs.decoding.tensors import TorchOptions  # a pack of images alone needs no torch

        return TorchOptions(self._options.allow_pickle)

    def _file(self, path: FieldPath, data: bytes, ending: str) -> FieldValues:
        file = _as_file(data, ending)
        if file.field.extension in IMAGE_FORMATS:
            require_only_rgb(file.decode(_WholeImages(images="pil")))
            return flatten(file.decode(_WholeImages()), path)
        value = file.decode(self._torch_options)
        is_tensor = is_torch(value) or hasattr(value, "dtype")
        return flatten(value, path) if is_tensor else _non_tensor(path, value)


class MdsCopier(TdzCopier):
    """A file or a column keeps its bytes if MDS has an encoding for them."""

    keeps_batch_sizes = False

    def _values(self, path: FieldPath, stored: StoredValue, row: int) -> FieldValues:
        field, data = stored
        if field.kind == MDS and field.path != (KEY_FIELD,):
            return [(Field(path, MDS, field.dtype), data)]
        return super()._values(path, stored, row)

    def _files(self, path: FieldPath, field: Field, data: Any, extension: str) -> FieldValues:
        if not isinstance(data, list):
            return super()._files(path, field, data, extension)
        is_flat = len(field.shape) < 2 and all(isinstance(item, bytes) for item in data)
        if is_flat and extension in IMAGE_FORMATS:
            encoding, data = image_list(extension, data)
            return [(Field(path, MDS, encoding), data)]
        return _non_tensor(path, data)

    def _file(self, path: FieldPath, data: bytes, ending: str) -> FieldValues:
        field = _as_file(data, ending).field
        encoder = ENCODERS.get(field.extension)
        if field.extension in IMAGE_FORMATS:
            encoding = image_encoding(field.extension)
        elif encoder in (ENCODERS["json"], ENCODERS["pkl"]):
            encoding = "json" if encoder is ENCODERS["json"] else "pkl"
        else:
            return super()._file(path, data, ending)
        data = _as_file(data, "gz").decode() if field.is_gzipped else data
        if encoding == "json":
            data = data.removeprefix(codecs.BOM_UTF8)
            json.loads(data.decode())  # or streaming would fail on it later
        return [(Field(path, MDS, encoding), data)]


@dataclass(frozen=True)
class _WholeImages(DecodeOptions):
    """Refuses an image of which the Dataset would only warn."""

    def warn(self, field: Field, message: str) -> None:
        raise TypeError(f"{message}; write them to a tar")


def _as_file(data: bytes, ending: str) -> StoredValue:
    return StoredValue(Field((f".{ending.lower()}",), Kind.FILE), data)


def _is_named_by_content(field: Field) -> bool:
    return field.kind == Kind.MEDIA or field.dtype == ANY_BYTES


def _column(field: Field) -> tuple[FieldName, bool]:
    return field.name, bool(field.shape)


def _first_extension(stored: StoredValue) -> str | None:
    """None if the value does not show what its column holds: it is empty, or a list of text."""
    if (items := stored.items()) is None:
        is_file = isinstance(stored.value, bytes) and stored.value
        return stored.extension() or "" if is_file else None
    if _is_text(stored.value):
        return None
    return next(filter(None, map(_first_extension, items)), "")


def _is_text(value: Any) -> bool:
    try:
        _for_json(value)
    except UnicodeDecodeError:
        return False
    return True


def _for_json(value: Any) -> Any:
    """Lists of arrays or of UTF-8, as JSON can hold them."""
    if isinstance(value, list):
        return list(map(_for_json, value))
    if isinstance(value, bytes):
        return value.decode()
    return value.tolist() if isinstance(value, np.ndarray) else value


def _non_tensor(path: FieldPath, value: Any) -> FieldValues:
    return [(Field(path, Kind.VALUE), value)]


def _numbered(path: FieldPath, items: list[FieldValues]) -> FieldValues:
    if not items:
        return _non_tensor(path, [])
    return [(Field(path, Kind.NODE), None), *chain.from_iterable(items)]


@lru_cache(1024)
def _nested_names(fields: tuple[Field, ...]) -> dict[FieldName, FieldName]:
    names = nested_names(field for field in fields if field.kind != Kind.KEY)
    check_distinct(names)
    return names
