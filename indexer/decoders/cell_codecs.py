"""The codecs of the cells of Parquet and Arrow, and of the features of TFRecord."""

from functools import cache, partial
from typing import Any

from indexer.content import InMemory
from indexer.decoders import cells, features, files, mds_columns, measures, serial
from indexer.decoders.codec import OTHER_COLUMN, Codec, by, by_name, column
from indexer.decoders.dtypes import ITEM_SIZES
from indexer.decoders.file_codecs import FILE_CODECS, OTHER_FILE, file_column
from indexer.decoders.signatures import extension_of_string
from indexer.decoders.values import (
    Branch,
    FileBytes,
    Opaque,
    Parse,
    Typed,
    ValueMaker,
)
from indexer.schema import Field


def _split_images(field: Field, raw: bytes) -> list[bytes]:
    return mds_columns.split_list(field.dtype, raw)


def _images_parser(field: Field, maker: ValueMaker) -> Parse:
    parse = FILE_CODECS["image"].parser(field, maker) or bytes
    return _CELL_CODECS[cells.IMAGES].for_each_file(field, parse, maker)


def _copy_images(field: Field, raw: bytes, *_: object) -> Typed:
    found = enumerate(cells.image_files(InMemory(raw)))
    children = {str(n): FileBytes(file.read(0, file.size), ending) for n, (ending, file) in found}
    return Branch(children) if children else Opaque([])


def _feature_parser(field: Field, maker: ValueMaker) -> Parse:
    """Nothing in a TFRecord says that bytes are images, so they stay bytes until a user asks."""

    def item(value: Any) -> Any:
        if not isinstance(value, bytes):
            return maker.item(value)
        if maker.keeps_images or maker.keeps_channels:
            file = FILE_CODECS.get(extension_of_string(value) or "", OTHER_FILE)
            return maker.item((file.parser(field, maker) or bytes)(value))
        return value

    return partial(features.read, field, item)


_CELL_CODECS = by_name(
    {
        cells.TEXT: column(".txt", by(serial.read_utf8)),
        cells.BYTES: OTHER_COLUMN,
        cells.IMAGES: column(
            ".bin",
            _images_parser,
            is_plain=False,
            gives_arrays=False,
            holds_images=True,
            is_named_by_content=True,
            files=files.of_cell_images,
            copy=_copy_images,
            strings=_split_images,
        ),
        cells.VALUE: column(
            ".json", by(cells.read_value), files=files.of_cell_value, is_always_parsed=True
        ),
        " ".join(ITEM_SIZES): column(
            ".npy",
            lambda field, _: partial(cells.read_numbers, field),
            describe=lambda field: (field.dtype, field.shape),
            header=cells.fixed_header,
            files=files.of_cell_numbers,
            measures=measures.OF_CELL_NUMBERS,
            is_always_parsed=True,
        ),
    }
)
_FEATURE = Codec(
    features.describe,
    features.files,
    features.copy,
    _feature_parser,
    header=features.fixed_header,
    is_always_parsed=True,
    measures={"length": features.length},
)
_STRINGS_FEATURE = _FEATURE._replace(
    holds_images=True, strings=features.unparsed, is_named_by_content=True
)
_STRING_FEATURE = Codec(
    features.describe,
    features.files,
    features.copy,
    lambda field, maker: _feature_parser(field, maker) if maker.keeps_images else None,
    is_named_by_content=True,
    measures={**measures.OF_BYTES, **_FEATURE.measures},
)
_SCALAR_CELL = column(
    ".txt",
    lambda field, _: cells.scalar_reader(field.dtype),
    files=files.of_cell_scalar,
    copy=lambda field, raw, *_: Opaque(str(cells.scalar_reader(field.dtype)(raw))),
    is_always_parsed=True,
)


@cache
def _media(extension: str) -> Codec:
    return file_column(extension)._replace(is_named_by_content=True)


def cell_codec(field: Field) -> Codec:
    if field.dtype.startswith("."):
        return _media(field.dtype[1:])
    if features.is_string(field):
        return _STRING_FEATURE
    if features.is_feature(field):
        return _STRINGS_FEATURE if field.dtype.endswith(cells.BYTES) else _FEATURE
    return _CELL_CODECS.get(field.dtype, _SCALAR_CELL)
