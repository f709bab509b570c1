"""The codecs of files, by extension."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from indexer.decoders import measures, serial
from indexer.decoders.codec import (
    Codec,
    Parser,
    by,
    by_maker,
    by_name,
    column,
    nothing,
)
from indexer.decoders.values import (
    FileBytes,
    Parse,
    Typed,
    ValueMaker,
)
from indexer.schema import Field


def file_codec(parser: Parser = nothing, **more: Any) -> Codec:
    """A member of an archive, which is shown and copied as it is."""

    def copy(field: Field, raw: bytes, *_: object) -> Typed:
        name = field.name[0]
        stem = name[:-3] if name.lower().endswith(".gz") else name
        return FileBytes(raw, name[stem.rfind(".") + 1 :])

    return Codec(lambda _: (None, None), lambda _, stored: {"": stored}, copy, parser, **more)


def _pickled_file(read: Callable[[ValueMaker, bytes], Any]) -> Codec:
    return file_codec(by_maker(read), is_plain=False, gives_arrays=False)


def _image_file() -> Codec:
    """Any image is read whatever its extension."""

    def parser(field: Field, maker: ValueMaker) -> Parse:
        from indexer.decoders import images

        to_array = images.to_stored if maker.keeps_channels else images.to_array
        read = images.to_pillow if maker.keeps_images else to_array
        return partial(read, warn=partial(maker.warn, field))

    return file_codec(parser, is_plain=False, holds_images=True, measures=measures.OF_IMAGE)


# WebDataset's extensions.
FILE_CODECS = by_name(
    {
        "txt text transcript": file_codec(by(serial.read_text)),
        "cls cls2 index inx id": file_codec(by(serial.read_integer)),
        "json jsn": file_codec(by(serial.read_json)),
        "mp msg msgpack": file_codec(by(serial.read_msgpack)),
        "cbor": file_codec(by(serial.read_cbor)),
        "npy": file_codec(by_maker(serial.read_npy), measures=measures.OF_NPY),
        "npz": file_codec(by_maker(serial.read_npz)),
        "ten tb": file_codec(by_maker(serial.read_ten)),
        "pkl pickle pyd": _pickled_file(serial.read_pickle),
        "pt pth": _pickled_file(serial.read_torch),
        "jpg jpeg jfif png img image tif tiff ppm pgm pbm pnm bmp webp jp2 gif avif": _image_file(),
    }
)
OTHER_FILE = file_codec(measures=measures.OF_BYTES)


@cache
def file_column(extension: str) -> Codec:
    """A column that holds a file of this kind."""
    file = FILE_CODECS.get(extension, OTHER_FILE)
    return column(
        f".{extension}",
        file.parser,
        is_plain=file.is_plain,
        gives_arrays=file.gives_arrays,
        holds_images=file.holds_images,
        measures=file.measures,
        copy=lambda field, raw, *_: FileBytes(raw, extension),
    )
