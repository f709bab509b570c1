"""The table of codecs. A new kind of value is one entry in it.

An archive's member is looked up by its extension, an MDS column by its encoding,
and anything else by its `Encoding`, unless a user asks for a decoder by name.
The entries for files are in `file_codecs.py`.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal
from functools import partial
from typing import Any

import numpy as np

from indexer.decoders import files, mds_columns, measures, serial, sounds
from indexer.decoders.codec import (
    OTHER_COLUMN,
    Codec,
    by,
    by_maker,
    by_name,
    column,
)
from indexer.decoders.dtypes import to_array
from indexer.decoders.file_codecs import FILE_CODECS, OTHER_FILE, file_codec, file_column
from indexer.decoders.lfs import naming_pointers
from indexer.decoders.values import (
    Branch,
    Opaque,
    Parse,
    RawNestedTensor,
    RawTensor,
    Stack,
    Typed,
    ValueMaker,
)
from indexer.schema import Field, Kind

_PILLOW = ValueMaker(keeps_images=True)


def _list_column(item_encoding: str) -> Codec:
    """An MDS column that holds several values of another encoding."""
    item = Field((), Kind.MDS, item_encoding)

    def parser(field: Field, maker: ValueMaker) -> Parse:
        parse = codec_of(item).parser(field, maker) or bytes
        return lambda raw: [maker.item(parse(i)) for i in mds_columns.split_list(field.dtype, raw)]

    def copy(field: Field, raw: bytes, row: int, maker: ValueMaker) -> Typed:
        items = enumerate(mds_columns.split_list(field.dtype, raw))
        children = {str(n): codec_of(item).copy(item, data, row, maker) for n, data in items}
        return Branch(children) if children else Opaque([])

    return column(".bin", parser, is_plain=False, gives_arrays=False, holds_images=True, copy=copy)


def _mds_pixels(field: Field, maker: ValueMaker) -> Parse:
    from indexer.decoders.images import from_mds_pixels, mds_array, mds_stored

    if maker.keeps_images:
        return from_mds_pixels
    if maker.keeps_channels:
        return mds_stored
    return partial(mds_array, warn=partial(maker.warn, field))


def _images_as(**form: bool) -> Codec:
    """Images in another form, from any field that holds them."""

    def parser(field: Field, maker: ValueMaker) -> Parse | None:
        codec = codec_of(field) if codec_of(field).holds_images else FILE_CODECS["image"]
        return codec.parser(field, replace(maker, **form))

    return file_codec(parser)


def _non_tensor(dtype: str, parser: Callable[[Field, ValueMaker], Parse], **more: Any) -> Codec:
    """Non-tensor data of a TensorDict: a pickle, unless `more` says otherwise."""

    def copy(field: Field, raw: bytes, row: int, maker: ValueMaker) -> Typed:
        value = parser(field, maker)(raw)
        return Opaque(value[row] if field.kind == Kind.PICKLED_ROWS else value, field.shape)

    codec = Codec(lambda _: (dtype, None), lambda _, stored: {".pkl": stored}, copy, parser)
    return codec._replace(**{"is_plain": False, "gives_arrays": False, **more})


def _no_bytes(copy: Callable[[Field], Typed]) -> Codec:
    return Codec(
        lambda field: (str(field.kind), None),
        lambda *_: {},
        lambda field, *_: copy(field),
        gives_arrays=False,
    )


def _refuse_lost(field: Field) -> Typed:
    raise ValueError(field.dtype)


# What `decode=` takes in place of a function.
NAMED_CODECS = {
    "pil": _images_as(keeps_images=True),
    "stored": _images_as(keeps_channels=True),
    "audio": file_codec(lambda *_: sounds.parser(), gives_sound=True),
    "jsonl": file_codec(by(serial.read_json_lines)),
    "safetensors": file_codec(lambda _, maker: serial.safetensors_parser(maker)),
}
# The extensions that each is meant for, of those that stay bytes unless it is asked for.
EXTENSIONS_BY_DECODER = {
    "audio": ("wav", "flac", "ogg", "oga", "opus", "mp3", "aif", "aiff", "au", "caf", "w64", "sph"),
    "jsonl": ("jsonl", "ndjson"),
    "safetensors": ("safetensors",),
}

_MDS_CODECS = by_name(
    {
        "str": column(".txt", by(serial.read_utf8)),
        "str_int": column(".txt", by(mds_columns.read_whole_number)),
        "str_float": column(".txt", by(lambda raw: np.float64(raw.decode()))),
        "str_decimal": column(".txt", by(lambda raw: Decimal(raw.decode()))),
        " ".join(["ndarray", *mds_columns.SCALARS]): column(
            ".npy",
            lambda field, _: partial(mds_columns.read_array, field.dtype),
            header=lambda field: mds_columns.fixed_header(field.dtype),
            files=files.of_mds_array,
            measures=measures.OF_MDS_ARRAY,
        ),
        "json": file_column("json"),
        "pkl": file_column("pkl"),
        "jpeg": file_column("jpg"),
        "png": file_column("png"),
        "pil": column(
            ".bin",
            _mds_pixels,
            holds_images=True,
            measures=measures.OF_MDS_PIXELS,
            is_plain=False,
            copy=lambda field, raw, *_: Opaque(_mds_pixels(field, _PILLOW)(raw)),
        ),
        "list[jpeg] jpeg_array jpegarray": _list_column("jpeg"),
        "list[png]": _list_column("png"),
        "list[pil]": _list_column("pil"),
    }
)
_BY_ENCODING = {
    Kind.TENSOR: Codec(
        describe=lambda field: (field.dtype, field.shape),
        files=files.of_tensor,
        copy=lambda field, raw, *_: RawTensor(field.dtype, field.shape, raw),
        parser=lambda field, _: lambda raw: to_array(raw, field.dtype).reshape(field.shape),
        measures=measures.OF_TENSOR,
    ),
    Kind.NESTED: Codec(
        describe=lambda field: (field.dtype, None),
        files=files.of_nested_tensor,
        measures=measures.OF_NESTED,
        copy=lambda field, raw, *_: RawNestedTensor(field.dtype, field.shape, raw),
        parser=lambda field, maker: (
            lambda raw: maker.nested_tensor(RawNestedTensor(field.dtype, field.shape, raw))
        ),
        is_plain=False,
        gives_arrays=False,
    ),
    Kind.JSON: _non_tensor("json", by(json.loads), is_plain=True, files=files.of_json),
    Kind.PICKLE: _non_tensor("pickle", by_maker(serial.read_pickle)),
    Kind.PICKLED_DATA: _non_tensor("pickle", by_maker(serial.read_pickled_data)),
    Kind.PICKLED_ROWS: _non_tensor("pickle", by_maker(serial.read_pickled_rows)),
    Kind.NODE: _no_bytes(lambda field: Branch({}, field.shape, field.dim_names)),
    Kind.STACK: _no_bytes(lambda field: Stack([], field.shape[0], field.dim_names[0])),
    Kind.LOST: _no_bytes(_refuse_lost),
}


def codec_of(field: Field) -> Codec:
    if field.kind == Kind.FILE:
        return FILE_CODECS.get(extension_of(field), OTHER_FILE)
    if field.kind == Kind.MDS:
        name = "ndarray" if field.dtype.startswith("ndarray:") else field.dtype
        return _MDS_CODECS.get(name, OTHER_COLUMN)
    return _BY_ENCODING[field.kind]


def extension_of(field: Field) -> str:
    """What says how a file is decoded: the last dotted part, before any `.gz`. Else empty."""
    if field.kind == Kind.FILE:
        return field.name[-1].removesuffix(".gz").rpartition(".")[2]
    return ""


def is_json(field: Field) -> bool:
    json_codecs = FILE_CODECS["json"], _MDS_CODECS["json"], _BY_ENCODING[Kind.JSON]
    return codec_of(field) in json_codecs


def is_gzipped(field: Field) -> bool:
    return field.kind == Kind.FILE and field.name[-1].endswith(".gz")


def from_stored(field: Field, parse: Parse) -> Parse:
    """`parse` for the bytes as stored, which may be gzipped, or only a Git LFS pointer."""
    return naming_pointers(inflating(field, parse))


def inflating(field: Field, parse: Parse) -> Parse:
    return (lambda raw: parse(serial.gunzip(raw))) if is_gzipped(field) else parse


def plain_parser(field: Field) -> Parse | None:
    """From stored bytes to Python and NumPy values, if that needs no pickle, Pillow or torch."""
    codec = codec_of(field)
    parse = codec.parser(field, ValueMaker()) if codec.is_plain else None
    return parse and inflating(field, parse)
