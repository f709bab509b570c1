"""Choosing how a field's bytes become a value."""

import io
import pickle
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from math import prod
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch

from indexer.codecs import extensions, values
from indexer.codecs.mds_values import LIST_ITEMS, ArrayHeader, fixed_header, split_list
from indexer.codecs.values import Parse, PickleNeededError
from indexer.layout import Encoding, Field, FieldName
from tdfs.data import images
from tdfs.data.spawning import NamedFunction
from tdfs.data.tensors import from_bytes, node_of, to_tensor

Decode: TypeAlias = bool | Literal["pil"] | Mapping[str | tuple[str, ...], Callable[[bytes], Any]]


class FieldDecoder(NamedTuple):
    parse: Parse | None  # None leaves the bytes as they are
    makes_tensors: bool = False  # whether NumPy values that it gives are to be tensors
    stored_as: ArrayHeader | None = None  # if the bytes are nothing but the values of this array


class Decoder:
    def __init__(self, decode: Decode, allow_pickle: bool) -> None:
        if not isinstance(decode, bool | Mapping) and decode != "pil":
            raise ValueError(f"decode must be True, False, 'pil' or a mapping, not {decode!r}")
        self._decode, self._allow_pickle = decode, allow_pickle
        self._overrides = dict(decode) if isinstance(decode, Mapping) else {}
        for name, function in self._overrides.items():
            if not callable(function):
                raise TypeError(f"decode[{name!r}] must be a function of bytes, not {function!r}")

    def functions(self) -> list[NamedFunction]:
        return [(f"decode[{name!r}]", function) for name, function in self._overrides.items()]

    def unused_names(self, fields: Iterable[tuple[Field, FieldName]]) -> list[str]:
        """Those of the mapping, if not one is for any of the fields, each with its shown name."""
        names = (name for pair in fields for name in (*_own_names(*pair), *_kind_names(pair[0])))
        is_used = not self._overrides or any(name in self._overrides for name in names)
        return [] if is_used else list(map(repr, self._overrides))

    def for_field(self, field: Field, shown_as: FieldName) -> FieldDecoder:
        if override := self._override(_own_names(field, shown_as)):
            return override
        if override := self._override(_kind_names(field)):
            decoder = override
        elif field.is_flat and self._decode is False:
            decoder = FieldDecoder(None)
        elif field.encoding is Encoding.FILE:
            decoder = self._for_member(field)
        elif field.encoding is Encoding.MDS:
            decoder = self._for_mds(field)
        else:
            decoder = self._for_tensordict(field)
        if values.is_gzipped(field) and self._decode is not False:
            inner = decoder.parse or bytes
            return decoder._replace(parse=lambda raw: inner(values.gunzip(raw)))
        return decoder

    def _override(self, names: list[str | FieldName]) -> FieldDecoder | None:
        given = (self._overrides[name] for name in names if name in self._overrides)
        return next((FieldDecoder(function, makes_tensors=True) for function in given), None)

    def _for_member(self, field: Field) -> FieldDecoder:
        extension = values.extension(field)
        if extension in images.EXTENSIONS:
            return self._image()
        if extension in extensions.PICKLE:
            return FieldDecoder(self._unpickle)
        if extension in extensions.TORCH:
            return FieldDecoder(self._torch_load)
        parse = values.parser(field)
        if parse and extension in ("npy", "npz", *extensions.TENBIN):
            return FieldDecoder(lambda raw: self._arrays(parse, raw), makes_tensors=True)
        return FieldDecoder(parse, makes_tensors=True)

    def _for_mds(self, field: Field) -> FieldDecoder:
        encoding = field.dtype
        if encoding in ("jpeg", "png", "pil"):
            return self._image(is_raw_pixels=encoding == "pil")
        if item := LIST_ITEMS.get(encoding):
            parse = self._image(is_raw_pixels=item == "pil").parse or bytes
            return FieldDecoder(
                lambda raw: [to_tensor(parse(i)) for i in split_list(encoding, raw)]
            )
        if encoding == "pkl":
            return FieldDecoder(self._unpickle)
        return FieldDecoder(values.parser(field), True, fixed_header(encoding))

    def _for_tensordict(self, field: Field) -> FieldDecoder:
        if field.encoding is Encoding.NESTED:
            return FieldDecoder(lambda raw: _nested_tensor(field, raw))
        if field.encoding is Encoding.PICKLED_ROWS:
            return FieldDecoder(_unpickle_rows if self._allow_pickle else self._unpickle)
        if field.encoding is Encoding.PICKLED_DATA:
            return FieldDecoder(lambda raw: self._unpickle(raw)["data"])
        if field.encoding is Encoding.PICKLE:
            return FieldDecoder(self._unpickle)
        return FieldDecoder(values.parser(field) if field.encoding is Encoding.JSON else None)

    def _image(self, *, is_raw_pixels: bool = False) -> FieldDecoder:
        if self._decode == "pil":
            return FieldDecoder(images.from_mds_pixels if is_raw_pixels else images.to_pillow)
        if is_raw_pixels:
            return FieldDecoder(lambda raw: images.pixels_of(images.from_mds_pixels(raw)), True)
        return FieldDecoder(images.to_array, makes_tensors=True)

    def _arrays(self, parse: Parse, raw: bytes) -> Any:
        try:
            parsed = parse(raw)
        except PickleNeededError:
            if not self._allow_pickle:
                raise
            loaded = np.load(io.BytesIO(raw), allow_pickle=True)
            parsed = loaded if isinstance(loaded, np.ndarray) else dict(loaded)
        if isinstance(parsed, dict):
            return node_of({name: to_tensor(array) for name, array in parsed.items()})
        return list(map(to_tensor, parsed)) if isinstance(parsed, list) else parsed

    def _unpickle(self, raw: bytes) -> Any:
        if not self._allow_pickle:
            raise PickleNeededError
        return pickle.loads(raw)

    def _torch_load(self, raw: bytes) -> Any:
        try:
            return torch.load(io.BytesIO(raw), "cpu", weights_only=not self._allow_pickle)
        except pickle.UnpicklingError:
            if self._allow_pickle:
                raise
            raise PickleNeededError from None


def _own_names(field: Field, shown_as: FieldName) -> list[str | FieldName]:
    return [field.name, shown_as, "/".join(field.name), "/".join(shown_as)]


def _kind_names(field: Field) -> list[str | FieldName]:
    """A member's extension, or an MDS column's encoding."""
    if field.encoding is Encoding.FILE:
        return [values.extension(field), f".{values.extension(field)}"]
    return [field.dtype] if field.encoding is Encoding.MDS else []


# Every row of a shard is in the one pickle, so it is not loaded again for each.
_unpickle_rows = lru_cache(8)(pickle.loads)


def _nested_tensor(field: Field, raw: bytes) -> torch.Tensor:
    rank, *dims = field.shape
    shapes = [dims[start : start + rank] for start in range(0, len(dims), rank)]
    flat = from_bytes(
        np.frombuffer(bytearray(raw), np.uint8), field.dtype, (sum(map(prod, shapes)),)
    )
    parts = torch.split(flat, list(map(prod, shapes)))
    return torch.nested.nested_tensor([p.reshape(s) for p, s in zip(parts, shapes, strict=True)])
