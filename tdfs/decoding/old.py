"""Choosing how a field's bytes become a value: by the user's function, or by its codec."""

import io
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from dataclasses import field as dataclass_field
from functools import partial
from math import prod
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import PIL.Image  # noqa: F401  (so that forked workers do not each import it)
import torch
from numpy.typing import NDArray

from indexer import (
    NAMED_CODECS,
    ArrayHeader,
    Field,
    FieldName,
    Kind,
    Parse,
    RawNestedTensor,
    RawTensor,
    TdfsWarning,
    ValueMaker,
    codec_of,
    extension_of,
    inflating,
    is_gzipped,
)
from tdfs.decoding.image_decoder import FieldImages, ImageDecoder, is_random
from tdfs.decoding.tensors import TorchOptions, from_bytes, to_tensor

Decode: TypeAlias = bool | Literal["pil"] | Mapping[str | tuple[str, ...], str | Parse]

_ANY_FIELD = Field(("",), Kind.FILE)


class FieldDecoder(NamedTuple):
    """How to decode one field."""

    parse: Parse | None  # None leaves the bytes as they are
    makes_tensors: bool = False  # whether NumPy values that it gives are to be tensors
    stored_as: ArrayHeader | None = None  # if the bytes are nothing but the values of this array


class _UnknownDecoderError(ValueError, TypeError):
    """Also a TypeError, as for anything else that is no function."""


class Decoder:
    """A dataset's `decode=` and `allow_pickle=`, which choose a decoder for each field."""

    def __init__(self, decode: Decode, allow_pickle: bool) -> None:
        if not isinstance(decode, bool | Mapping) and decode != "pil":
            raise ValueError(f"decode must be True, False, 'pil' or a mapping, not {decode!r}")
        self._decode = decode
        self._maker = _TensorMaker(allow_pickle, keeps_images=decode == "pil")
        self._overrides = dict(decode) if isinstance(decode, Mapping) else {}
        for name, choice in self._overrides.items():
            if isinstance(choice, str) and choice in NAMED_CODECS:
                NAMED_CODECS[choice].parser(_ANY_FIELD, self._maker)  # names a missing extra now
            elif not callable(choice):
                raise (_UnknownDecoderError if isinstance(choice, str) else TypeError)(
                    f"decode[{name!r}] must be a function of bytes or one of "
                    f"{', '.join(map(repr, NAMED_CODECS))}, not {choice!r}"
                )

    def functions(self) -> list[tuple[str, Any]]:
        return [(f"decode[{name!r}]", f) for name, f in self._overrides.items() if callable(f)]

    @property
    def is_random(self) -> bool:
        """Whether decoding needs a seed for each sample."""
        return any(map(is_random, self._overrides.values()))

    def unused_names(self, fields: Iterable[tuple[Field, FieldName]]) -> list[str]:
        """Those of the mapping, if not one is for any of the fields, each with its shown name."""
        names = (name for pair in fields for name in (*_own_names(*pair), *_kind_names(pair[0])))
        is_used = not self._overrides or any(name in self._overrides for name in names)
        return [] if is_used else list(map(repr, self._overrides))

    def for_field(self, field: Field, shown_as: FieldName) -> FieldDecoder:
        """A function given for the field by name gets its bytes as stored, even if gzipped."""
        own = self._override(_own_names(field, shown_as))
        override = own or self._override(_kind_names(field))
        if isinstance(override, ImageDecoder):
            images = FieldImages(override, field, partial(self._maker.warn, field))
            return FieldDecoder(images, makes_tensors=True)
        codec = codec_of(field)
        if callable(own):
            return FieldDecoder(codec.applying(field, own, self._maker), makes_tensors=True)
        if field.is_flat and self._decode is False and not codec.is_always_parsed:
            return FieldDecoder(partial(codec.strings, field) if codec.strings else None)
        if isinstance(override, str):
            one_file = field._replace(dtype="bytes", shape=()) if codec.strings else field
            parse = NAMED_CODECS[override].parser(one_file, self._maker)
            override = parse and codec.for_each_file(field, parse, self._maker)
        elif override:
            override = codec.applying(field, override, self._maker)
        decoder = FieldDecoder(override, makes_tensors=True) if override else self._by_codec(field)
        if decoder.parse or is_gzipped(field):
            return decoder._replace(parse=inflating(field, decoder.parse or bytes))
        return decoder

    def sounds(self, fields: Iterable[tuple[Field, FieldName]]) -> set[FieldName]:
        """The shown names of those that decode to a `Sound`."""
        found = set()
        for field, shown_as in fields if self._overrides else ():
            choice = self._override([*_own_names(field, shown_as), *_kind_names(field)])
            if isinstance(choice, str) and NAMED_CODECS[choice].gives_sound and not field.is_branch:
                found.add(shown_as)
        return found

    def asks_for_images(self, field: Field, shown_as: FieldName) -> bool:
        choice = self._override(_own_names(field, shown_as))
        return isinstance(choice, ImageDecoder) or choice in ("pil", "stored")

    def _override(self, names: list[str | FieldName]) -> str | Parse | None:
        return next((self._overrides[name] for name in names if name in self._overrides), None)

    def _by_codec(self, field: Field) -> FieldDecoder:
        if field.kind == Kind.TENSOR:  # whose bytes are a tensor's already
            return FieldDecoder(None)
        codec = codec_of(field)
        return FieldDecoder(
            codec.parser(field, self._maker), codec.gives_arrays, codec.header(field)
        )


@dataclass(frozen=True)
class _TensorMaker(ValueMaker):
    """Makes a dataset's values, and gives each warning about them once."""

    _warned: set[tuple[FieldName, str]] = dataclass_field(default_factory=set, compare=False)

    def warn(self, about: Field, message: str) -> None:
        if (about.name, message) not in self._warned:
            self._warned.add((about.name, message))
            warnings.warn(
                f"field {'/'.join(about.name)!r}: {message}. To decode it another way, pass a "
                "function in decode=",
                TdfsWarning,
                stacklevel=2,
            )

    def item(self, value: Any) -> Any:
        return to_tensor(value)

    def group(self, arrays: dict[str, NDArray[Any]]) -> Any:
        return TorchOptions().group(arrays)

    def tensor(self, value: RawTensor) -> torch.Tensor:
        return from_bytes(np.frombuffer(bytearray(value.data), np.uint8), value.dtype, value.shape)

    def nested_tensor(self, value: RawNestedTensor) -> torch.Tensor:
        rank, *dims = value.table
        shapes = [dims[start : start + rank] for start in range(0, len(dims), rank)]
        sizes = list(map(prod, shapes))
        flat = from_bytes(
            np.frombuffer(bytearray(value.data), np.uint8), value.dtype, (sum(sizes),)
        )
        parts = zip(torch.split(flat, sizes), shapes, strict=True)
        return torch.nested.nested_tensor([part.reshape(shape) for part, shape in parts])

    def torch_load(self, raw: bytes, *, weights_only: bool) -> Any:
        return torch.load(io.BytesIO(raw), "cpu", weights_only=weights_only)


def _own_names(field: Field, shown_as: FieldName) -> list[str | FieldName]:
    return [field.name, shown_as, "/".join(field.name), "/".join(shown_as)]


def _kind_names(field: Field) -> list[str | FieldName]:
    """A file's extension, an MDS column's encoding or a cell's kind."""
    if field.kind == Kind.FILE or extension_of(field):
        return [extension_of(field), f".{extension_of(field)}"]
    return [field.dtype] if field.is_flat else []
